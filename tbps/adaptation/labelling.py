"""Describes crops batch by batch, so that it can be shared out and resumed, and writes the captions as a table."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tbps.adaptation.captioners import Captioner, usable
from tbps.adaptation.crops import Crops
from tbps.datasets.columns import SOURCE_COLUMN
from tbps.datasets.images import load_image
from tbps.utils import (
    MODEL_LABELLED,
    UnreadableImage,
    UserError,
    as_text,
    atomic_file,
    chunks,
    csv_bytes,
    distributed,
    log,
    progress,
)
from tbps.utils.jobs import Job
from tbps.utils.seeds import derive

LARGEST_SIDE = 512  # a larger picture would cost a captioner more time than it repays
NARROWEST = 50  # some captioners fail on a strip
LISTED_PROBLEMS = 20
ROWS_AT_ONCE = 50_000
BATCHES_IN_A_ROUND = 50  # the processes then meet, so that none ever waits past the timeout of their launch


class Described(NamedTuple):
    """What came of one image."""

    name: str
    captions: list[str]
    dropped: int  # answers that were no captions, or that repeated another
    problem: str = ""  # why it could not be read


CaptionJob = Job[list[Described]]  # it has a record for each batch
TextRow = dict[str, str]


@dataclass
class Captioned:
    """What `caption` wrote."""

    table: Path
    images: int = 0  # that have a caption
    captions: int = 0
    dropped: int = 0  # answers that were empty, degenerate or repeated
    undescribed: int = 0  # images that are left out, since they are unreadable or none of their answers was usable
    messages: list[str] = field(default_factory=list)


def caption_job(out: Path) -> CaptionJob:
    """The job that writes the table `out`. It works in a hidden folder beside it."""
    return Job(out, out.with_name(f".{out.name}.unfinished"))


def describe_crops(crops: Crops, captioner: Captioner, job: CaptionJob, count: int, seed: int) -> None:
    """Describes this process's share of the images that the job still lacks, with `count` answers for each."""
    with distributed.shared_errors():  # all must have read the journals before any adds to its own
        left = _batches_left(crops.names, captioner.batch_size, job)
    with ThreadPoolExecutor(4) as pool, progress(None, "Captioning", total=len(distributed.my_share(left))) as bar:
        for batches in chunks(left, BATCHES_IN_A_ROUND * distributed.world_size()):
            with distributed.shared_errors():
                for names in distributed.my_share(batches):
                    opened = dict(zip(names, pool.map(_open, (crops.root / name for name in names)), strict=True))
                    job.add(_describe_batch(opened, captioner, count, derive(seed, names[0])), distributed.rank())
                    bar.update()


def descriptions(job: CaptionJob, names: list[str]) -> Iterator[Described]:
    """Reads what came of each of these images. Only one batch of captions is in memory at a time."""
    lacking = set(names)
    for one in map(Described._make, chain.from_iterable(job.records())):
        if one.name in lacking:  # or it has been deleted since
            lacking.remove(one.name)
            yield one
    if lacking:
        raise UserError(f"{job.folder} lacks {min(lacking)}. Every process has to see that same folder.")


def _batches_left(names: list[str], size: int, job: CaptionJob) -> list[list[str]]:
    """Cuts the batches from all the names, so that they are the same after an interruption, and drops what is done."""
    done = {name for batch in job.records() for name, *_ in batch}
    left = [[name for name in batch if name not in done] for batch in chunks(names, size)]
    if done:
        log.info("Going on: %s of %s images are still to do", f"{sum(map(len, left)):,}", f"{len(names):,}")
    return [batch for batch in left if batch]


def _describe_batch(
    opened: dict[str, Image.Image | str], captioner: Captioner, count: int, seed: int
) -> list[Described]:
    images = {name: image for name, image in opened.items() if not isinstance(image, str)}
    answers = captioner.describe([*images.values()], count, seed) if images else []
    kept = {name: usable(own) for name, own in zip(images, answers, strict=True)}
    unreadable = [Described(name, [], 0, problem) for name, problem in opened.items() if isinstance(problem, str)]
    return [Described(name, captions, count - len(captions)) for name, captions in kept.items()] + unreadable


def _open(path: Path) -> Image.Image | str:
    """Opens an image, or says why it cannot be read."""
    try:
        image = load_image(path, enough=(LARGEST_SIDE, LARGEST_SIDE))
    except UnreadableImage as error:
        return str(error)
    if max(image.size) > NARROWEST * min(image.size):
        return f"The image {path} is {image.width} by {image.height} pixels, which is too narrow to show a person."
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return image


def write_captions(crops: Crops, job: CaptionJob, captioner: str) -> Captioned:
    """Writes one row for each caption of a finished job, and counts them."""
    result = Captioned(job.out, messages=list(crops.messages))
    problems = []
    for one in descriptions(job, crops.names):
        result.images += bool(one.captions)
        result.captions += len(one.captions)
        result.dropped += one.dropped
        problems += [one.problem] if one.problem else []
    result.undescribed = len(crops.names) - result.images
    result.messages += problems[:LISTED_PROBLEMS]
    if len(problems) > LISTED_PROBLEMS:
        result.messages.append(f"{len(problems) - LISTED_PROBLEMS:,} more images cannot be read.")
    if not result.captions:
        job.delete()
        if len(problems) == len(crops.names):
            raise UserError(f"None of the images can be read. {problems[0]}")
        raise UserError(
            f"None of the answers of {captioner} describes a person's looks in English. Try another --captioner."
        )
    write_rows(job.out, _rows(crops, job, captioner))
    job.delete()
    return result


def _rows(crops: Crops, job: CaptionJob, captioner: str) -> Iterator[TextRow]:
    blank = dict.fromkeys(next(iter(crops.columns.values()), {}), "")
    for one in descriptions(job, crops.names):
        # A crop that was added by hand counts as a person of its own.
        known = crops.columns.get(one.name) or (blank and blank | {"id": one.name})
        for caption in one.captions:
            yield {"image": one.name, "caption": caption, **known, SOURCE_COLUMN: f"{MODEL_LABELLED} by {captioner}"}


def write_rows(out: Path, rows: Iterator[TextRow]) -> None:
    """Writes at least one row, whole or not at all. The rows all have the same keys."""
    with atomic_file(out) as file:
        match out.suffix.lower():
            case ".jsonl":
                file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
            case ".json":
                file.writelines(f"{',' if n else '['}\n{json.dumps(row)}".encode() for n, row in enumerate(rows))
                file.write(b"\n]\n")
            case ".csv":
                first = next(rows)
                file.write(csv_bytes(chain([list(first)], map(_cells, chain([first], rows)))))
            case _:
                import pyarrow.parquet

                parts = iter(lambda: list(islice(rows, ROWS_AT_ONCE)), [])
                pyarrow.parquet.write_table(pyarrow.concat_tables(map(pyarrow.Table.from_pylist, parts)), file)


def _cells(row: TextRow) -> list[str]:
    """Gives a row's cells. A path that looks like a formula gets "./", since an apostrophe would name another file."""
    return [f"./{cell}" if key == "image" and as_text(cell) != cell else cell for key, cell in row.items()]
