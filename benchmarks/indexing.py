"""An index of a million items. A stand-in for the model gives random vectors, so only the index's own work counts."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.common import A_CROP, in_own_process, peak_gigabytes, seconds
from tbps.inference.encoder import Arrays, EmbeddedFiles, ModelRecord
from tbps.search.index import Index
from tbps.search.indexing import Indexer
from tbps.search.records import File, IndexInfo
from tbps.search.stores.folder import FolderStore

ITEMS = 1_000_000
BLOCK = 50_000
FIRST_SECOND = 1_700_000_000


class _RandomModel:
    unstored = ()
    look_alikes = False
    shortlist = 0
    rescores = False
    checks_outfits = False
    decoders = 2
    tokenizer = SimpleNamespace(count_cut=lambda *_: 0, unknown_words=lambda _: [])

    def __init__(self, width: int) -> None:
        self.width = width
        self.verdict_limits: dict[str, Any] = {}
        self.generator = np.random.default_rng(0)

    def rows(self, count: int) -> Arrays:
        return {"embedding": self.generator.random((count, self.width), np.float32)}

    def embed_texts(self, texts: Sequence[str]) -> Arrays:
        return self.rows(len(texts))

    def embed_files(self, folder: Path, names: Sequence[str]) -> Iterator[EmbeddedFiles]:
        yield EmbeddedFiles(list(range(len(names))), self.rows(len(names)), [])

    def record(self) -> ModelRecord:
        return ModelRecord({}, f"random {self.width}", "", {"embedding": [self.width]}, {})

    def __getattr__(self, name: str) -> Any:
        return lambda *_: ""  # no warnings, and nothing to record


def search(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Seconds from a query's vector to its ten matches. The items come from ten cameras in turn, one each second."""
    model: Any = _RandomModel(768)
    with tempfile.TemporaryDirectory() as folder:
        store = FolderStore.create(Path(folder), IndexInfo(folder, model.record()))
        with store.changing():
            for start in range(0, ITEMS, BLOCK):
                names = {n: b"camera_%d/%d.jpg" % (n % 10, n) for n in range(start, start + BLOCK)}
                files = [File(name, 1, 1, 1, 1, FIRST_SECOND + number, "tag") for number, name in names.items()]
                store.add(dict.fromkeys(files, A_CROP), model.rows(BLOCK))
        index = Index(folder, model)
        halfway = datetime.fromtimestamp(FIRST_SECOND + ITEMS / 2, UTC)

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
        update = Indexer(images, Path(folder, "index"), model).prepare()
        for _ in range(2):
            taken = seconds(update.run)
        return {"gb_beyond_the_start": peak_gigabytes() - before, "seconds_with_no_change": taken}


def update_memory(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    return {f"{count:,} files": in_own_process(update_peak, count) for count in (50_000, 500_000)}
