"""Describes a folder's crops batch by batch, so that it can be shared out, stopped and taken up again."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from tbps.adaptation.captioning.captioner import Captioner
from tbps.adaptation.captioning.cleaning import usable
from tbps.adaptation.captioning.crops import Crops
from tbps.adaptation.captioning.journal import Described, Journal
from tbps.adaptation.captioning.output import write_rows
from tbps.datasets.columns import SOURCE_COLUMN, Row
from tbps.datasets.images import load_image
from tbps.utils import distributed
from tbps.utils.errors import UnreadableImage, UserError
from tbps.utils.logs import progress
from tbps.utils.results import MODEL_LABELLED
from tbps.utils.seeds import derive

log = logging.getLogger(__name__)

LARGEST_SIDE = 512  # a larger picture would cost a captioner more time than it repays
NARROWEST = 50  # some captioners fail on a strip
LISTED_PROBLEMS = 20
BATCHES_IN_A_STRETCH = 50  # the processes then meet, so that none ever waits past the timeout of their launch


@dataclass
class Captioned:
    """What `caption` wrote."""

    table: Path
    images: int = 0  # that have a caption
    captions: int = 0
    dropped: int = 0  # answers that were empty, degenerate or repeated
    undescribed: int = 0  # images that are left out, since they are unreadable or none of their answers was usable
    messages: list[str] = field(default_factory=list)


def describe_crops(crops: Crops, captioner: Captioner, journal: Journal, count: int, seed: int) -> None:
    """Adds to the journal this process's share of the images that it lacks."""
    with distributed.shared_errors():  # all must have read the journal before any adds to it
        done, size = journal.places(), captioner.batch_size
    # The batches are cut from all the names, so they are the same after an interruption.
    batches = [crops.names[start : start + size] for start in range(0, len(crops.names), size)]
    left = [names for batch in batches if (names := [name for name in batch if name not in done])]
    if done:
        log.info("Going on: %s of %s images are still to do", f"{sum(map(len, left)):,}", f"{len(crops.names):,}")
    del done, batches
    started, stretch = time.perf_counter(), BATCHES_IN_A_STRETCH * distributed.world_size()
    with ThreadPoolExecutor(4) as pool, progress(None, "Captioning", total=len(distributed.my_share(left))) as bar:
        for start in range(0, len(left), stretch):
            with distributed.shared_errors():
                for names in distributed.my_share(left[start : start + stretch]):
                    opened = dict(zip(names, pool.map(_open, (crops.root / name for name in names)), strict=True))
                    journal.add(distributed.rank(), _described(opened, captioner, count, derive(seed, names[0])))
                    bar.update()
    if left:
        seconds = (time.perf_counter() - started) / sum(map(len, left))
        log.info("It took %.2f s an image, with %d answer(s) each", seconds, count)


def _described(opened: dict[str, Image.Image | str], captioner: Captioner, count: int, seed: int) -> list[Described]:
    images = {name: image for name, image in opened.items() if not isinstance(image, str)}
    answers = captioner.describe([*images.values()], count, seed) if images else []
    kept = {name: usable(own) for name, own in zip(images, answers, strict=True)}
    unreadable = [Described(name, [], 0, problem) for name, problem in opened.items() if isinstance(problem, str)]
    return [Described(name, captions, count - len(captions)) for name, captions in kept.items()] + unreadable


def _open(path: Path) -> Image.Image | str:
    """The image, or why it cannot be read."""
    try:
        image = load_image(path, enough=(LARGEST_SIDE, LARGEST_SIDE))
    except UnreadableImage as error:
        return str(error)
    if max(image.size) > NARROWEST * min(image.size):
        return f"The image {path} is {image.width} by {image.height} pixels, which is too narrow to show a person."
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return image


def write_captions(crops: Crops, journal: Journal, captioner: str, out: Path) -> Captioned:
    """Writes one row for each caption in the journal."""
    result, problems = Captioned(out, messages=list(crops.messages)), []
    for one in journal.read(crops.names):
        result.images += bool(one.captions)
        result.captions += len(one.captions)
        result.dropped += one.dropped
        problems += [one.problem] if one.problem else []
    result.undescribed = len(crops.names) - result.images
    result.messages += problems[:LISTED_PROBLEMS]
    if len(problems) > LISTED_PROBLEMS:
        result.messages.append(f"{len(problems) - LISTED_PROBLEMS:,} more images cannot be read.")
    if not result.captions:
        journal.delete()
        if len(problems) == len(crops.names):
            raise UserError(f"None of the images can be read. {problems[0]}")
        raise UserError(
            f"None of the answers of {captioner} describes a person's looks in English. Try another --captioner."
        )
    write_rows(out, _rows(crops, journal, captioner))
    journal.delete()
    return result


def _rows(crops: Crops, journal: Journal, captioner: str) -> Iterator[Row]:
    blank = dict.fromkeys(next(iter(crops.columns.values()), {}), "")
    for one in journal.read(crops.names):
        # A crop that was added by hand counts as a person of its own.
        known = crops.columns.get(one.name) or (blank and blank | {"id": one.name})
        for caption in one.captions:
            yield {"image": one.name, "caption": caption, **known, SOURCE_COLUMN: f"{MODEL_LABELLED} by {captioner}"}
