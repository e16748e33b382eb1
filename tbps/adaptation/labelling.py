"""Describes crops batch by batch, so that it can be shared out and resumed, and writes the captions as a table."""

import codecs
import csv
import io
import json
import logging
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image

from tbps.adaptation import Captioner
from tbps.adaptation.captioners import usable
from tbps.adaptation.crops import Crops
from tbps.datasets.columns import SOURCE_COLUMN, Row
from tbps.datasets.images import load_image
from tbps.utils import distributed
from tbps.utils.aliases import Plain
from tbps.utils.directory import atomic_file, makedir, read_json, write_json
from tbps.utils.errors import UnreadableImage, UserError
from tbps.utils.logs import progress
from tbps.utils.results import MODEL_LABELLED
from tbps.utils.seeds import derive
from tbps.utils.spreadsheets import as_text

FORMAT_VERSION = 1


class Described(NamedTuple):
    """What came of one image."""

    name: str
    captions: list[str]
    dropped: int  # answers that were no captions, or that repeated another
    problem: str = ""  # why it could not be read


class Journal:
    """A hidden folder beside the output. Each process adds a line to a file of its own for each of its batches."""

    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out.with_name(f".{out.name}.unfinished")

    def begin(self, options: Plain) -> None:
        """Refuses to go on with other options, which would mix two kinds of caption."""
        makedir(self.folder)
        file, options = self.folder / "options.json", {"format_version": FORMAT_VERSION, **options}
        earlier = read_json(file) if file.exists() and any(self.folder.glob("*.jsonl")) else options
        if changed := [name for name in options if options[name] != earlier.get(name)]:
            raise UserError(
                f"{self.out} was begun with the {changed[0]} {earlier.get(changed[0])}. Repeat that, or change --out."
            )
        write_json(options, file)

    def add(self, process: int, batch: list[Described]) -> None:
        """Records a finished batch. It starts a new line, in case a kill has cut the last one short."""
        with (self.folder / f"{process}.jsonl").open("a") as file:
            file.write(f"\n{json.dumps(batch)}")

    def places(self) -> dict[str, tuple[Path, int]]:
        """For each image that is done, the file and the position of its batch. The captions stay on the disk."""
        found: dict[str, tuple[Path, int]] = {}
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                position = 0
                for line in file:
                    found |= dict.fromkeys(_batch(line), (path, position))
                    position += len(line)
        return found

    def read(self, names: list[str]) -> Iterator[Described]:
        """What came of each of these images."""
        places, batch = self.places(), dict[str, Described]()
        with ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb")) for path in self.folder.glob("*.jsonl")}
            for name in names:
                if name not in batch:
                    if name not in places:
                        raise UserError(f"{self.folder} lacks {name}. Every process has to see that same folder.")
                    path, position = places[name]
                    files[path].seek(position)
                    batch = _batch(files[path].readline())
                yield batch[name]

    def delete(self) -> None:
        """Once the output is whole."""
        shutil.rmtree(self.folder, ignore_errors=True)


def _batch(line: bytes) -> dict[str, Described]:
    try:
        return {values[0]: Described(*values) for values in json.loads(line)}
    except ValueError:  # an empty line, or one that was cut short
        return {}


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


ROWS_AT_ONCE = 50_000


def write_rows(out: Path, rows: Iterator[Row]) -> None:
    """Writes at least one row, whole or not at all. The rows all have the same keys, and text for their values."""
    writers = {".jsonl": _write_lines, ".json": _write_list, ".csv": _write_csv, ".parquet": _write_parquet}
    with atomic_file(out) as file:
        writers[out.suffix.lower()](file, rows)


def _write_lines(file: IO[bytes], rows: Iterable[Row]) -> None:
    file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)


def _write_list(file: IO[bytes], rows: Iterable[Row]) -> None:
    file.writelines(f"{',' if number else '['}\n{json.dumps(row)}".encode() for number, row in enumerate(rows))
    file.write(b"\n]\n")


def _write_csv(file: IO[bytes], rows: Iterator[Row]) -> None:
    file.write(codecs.BOM_UTF8)  # or Excel would not take it for UTF-8
    first, text = next(rows), io.TextIOWrapper(file, "utf-8", newline="")  # type: ignore[type-var]
    writer = csv.DictWriter(text, first)
    writer.writeheader()
    for row in chain([first], rows):
        # An apostrophe would change a path. A leading "./" keeps it from being a formula, and names the same file.
        path = row["image"] if as_text(row["image"]) == row["image"] else f"./{row['image']}"
        writer.writerow({key: as_text(value) for key, value in row.items()} | {"image": path})
    text.detach()


def _write_parquet(file: IO[bytes], rows: Iterator[Row]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = map(pa.Table.from_pylist, iter(lambda: list(islice(rows, ROWS_AT_ONCE)), []))
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
