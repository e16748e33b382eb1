"""An index of a million items. A stand-in for the model gives random vectors, so only the index's own work counts."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import in_own_process, peak_gigabytes, seconds
from tbps.encoders.protocol import Arrays, EmbeddedFiles
from tbps.search.indexing import update_index
from tbps.search.items import Content
from tbps.search.searcher import Searcher
from tbps.search.selection import save_filter_table
from tbps.search.store import ImageFile, Store

ITEMS, BLOCK, FIRST_SECOND = 1_000_000, 50_000, 1_700_000_000


class _RandomModel:
    stamp, shortlist, rescores = "random", 0, False

    def __init__(self, width: int) -> None:
        self.width, self.origin, self.generator = width, dict[str, str](), np.random.default_rng(0)

    def rows(self, count: int) -> Arrays:
        return {"embedding": self.generator.random((count, self.width), np.float32)}

    def embed_text(self, text: str) -> Arrays:
        return self.rows(1)

    def embed_files(self, folder: Path, names: Sequence[str]) -> Iterator[EmbeddedFiles]:
        yield EmbeddedFiles(list(range(len(names))), self.rows(len(names)), [])

    def image_shapes(self) -> dict[str, tuple[int]]:
        return {"embedding": (self.width,)}

    def __getattr__(self, name: str) -> Any:
        return lambda *_: ""  # no warnings, and nothing to record


def search(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Seconds from a query's vector to its ten matches. The items come from ten cameras in turn, one each second."""
    model: Any = _RandomModel(768)
    with tempfile.TemporaryDirectory() as folder:
        about = {"shapes": model.image_shapes(), "stamp": model.stamp, "images": folder, "folder": folder}
        store = Store.create(Path(folder), about)
        for start in range(0, ITEMS, BLOCK):
            numbers = range(start, start + BLOCK)
            files = [ImageFile(b"camera_%d/%d.jpg" % (number % 10, number), 1, 1) for number in numbers]
            store.add(files, model.rows(BLOCK), [Content(1, FIRST_SECOND + number) for number in numbers])
        save_filter_table(store)  # as an update does
        index, halfway = Searcher(store, model), datetime.fromtimestamp(FIRST_SECOND + ITEMS / 2, UTC)

        def median(**query: Any) -> float:
            return statistics.median([seconds(lambda: index.search("red", **query)) for _ in range(11)][2:])

        return {
            "seconds": median(),
            "first_with_a_filter": seconds(lambda: index.search("red", within="camera_0", after=halfway)),
            "one_camera": median(within="camera_3"),
            "half_of_the_time": median(after=halfway),
            "both_and_an_example": median(within="camera_3", after=halfway, like=7),
        }


def update_peak(count: int) -> dict[str, float]:
    """Indexes this many empty files twice."""
    with tempfile.TemporaryDirectory() as folder:
        (images := Path(folder, "images")).mkdir()
        for number in range(count):
            (images / f"{number}.jpg").touch()
        model: Any = _RandomModel(8)
        before = peak_gigabytes()
        for _ in range(2):
            taken = seconds(lambda: update_index(images, Path(folder, "index"), model))
        return {"gb_beyond_the_start": peak_gigabytes() - before, "seconds_with_no_change": taken}


def update_memory(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    return {f"{count:,} files": in_own_process(update_peak, count) for count in (50_000, 500_000)}
