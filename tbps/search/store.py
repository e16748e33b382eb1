"""An index on disk: a SQLite catalogue of files, and a flat fp32 array for each feature, one row an image."""

import json
import math
import os
import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbps.errors import UserError
from tbps.search.embedder import Arrays

FORMAT_VERSION = 1
CATALOGUE = "catalogue.sqlite"


class ImageFile(NamedTuple):
    """A file as it was when it was encoded."""

    name: bytes  # relative to the indexed folder, as the file system has it
    size: int
    modified: int  # nanoseconds


@contextmanager
def _transaction(file: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(file, timeout=30)) as catalogue, catalogue:
            yield catalogue
    except sqlite3.Error as error:
        fix = "Check the free space and the permissions. If it is damaged, make it again."
        raise UserError(f"Cannot use the index {file.parent}: {error}. {fix}") from None


class Store:
    """A row counts once the catalogue names it, which happens after its features are on disk.

    A dropped image leaves a row with no name, for a later image to take. The other rows keep their numbers.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not self.exists(folder):
            raise UserError(f"{folder} is not an index. Make one with `tbps index FOLDER --out {folder}`.")
        with self._catalogue() as catalogue:
            self.about: dict[str, Any] = json.loads(catalogue.execute("SELECT json FROM about").fetchone()[0])
        if self.about["format_version"] != FORMAT_VERSION:
            raise UserError(f"{folder} has format version {self.about['format_version']}, which needs a newer tbps.")
        self._mapped: Arrays = {}

    @staticmethod
    def exists(folder: Path) -> bool:
        """Whether `folder` is an index."""
        return (folder / CATALOGUE).is_file()

    @classmethod
    def create(cls, folder: Path, about: dict[str, Any]) -> "Store":
        """`about` holds at least `shapes`: the shape of one image's features, by name."""
        partial = folder / f".{CATALOGUE}.partial"
        partial.unlink(missing_ok=True)
        with _transaction(partial) as catalogue:
            catalogue.execute("CREATE TABLE about (json TEXT)")
            catalogue.execute("CREATE TABLE images (row INTEGER PRIMARY KEY, name BLOB UNIQUE, size INT, modified INT)")
            catalogue.execute("INSERT INTO about VALUES (?)", [json.dumps(about | {"format_version": FORMAT_VERSION})])
        for name in about["shapes"]:
            (folder / f"{name}.f32").touch()
        partial.replace(folder / CATALOGUE)
        return cls(folder)

    def _catalogue(self) -> AbstractContextManager[sqlite3.Connection]:
        return _transaction(self.folder / CATALOGUE)

    def locate(self, recorded: str) -> Path:
        """Where a path that the index recorded is now. If it is gone, it may have been moved along with the index."""
        try:
            moved = self.folder.resolve() / os.path.relpath(recorded, self.about["folder"])
        except ValueError:  # on another of Windows's drives, so it cannot have moved along
            return Path(recorded)
        return moved.resolve() if not Path(recorded).exists() and moved.exists() else Path(recorded)

    def update_about(self, changes: dict[str, Any]) -> None:
        """Changes what the index records about its images and its model."""
        self.about |= changes
        with self._catalogue() as catalogue:
            catalogue.execute("UPDATE about SET json = ?", [json.dumps(self.about)])

    def files(self) -> set[ImageFile]:
        """The files whose features are stored."""
        with self._catalogue() as catalogue:
            rows = catalogue.execute("SELECT name, size, modified FROM images WHERE name IS NOT NULL")
            return {ImageFile(*row) for row in rows}

    def rows(self) -> tuple[int, list[int]]:
        """How many rows there are, and which of them are vacant."""
        with self._catalogue() as catalogue:
            count = catalogue.execute("SELECT coalesce(max(row) + 1, 0) FROM images").fetchone()[0]
            return count, [row for (row,) in catalogue.execute("SELECT row FROM images WHERE name IS NULL")]

    def names(self, rows: Sequence[int]) -> list[str | None]:
        """Each row's file name, or None for a vacant row."""
        with self._catalogue() as catalogue:
            found = [catalogue.execute("SELECT name FROM images WHERE row = ?", [row]).fetchone() for row in rows]
        return [os.fsdecode(record[0]) if record and record[0] else None for record in found]

    def drop(self, files: set[ImageFile]) -> None:
        """Leaves these files' rows vacant."""
        with self._catalogue() as catalogue:
            catalogue.executemany("UPDATE images SET name = NULL WHERE name = ?", ([file.name] for file in files))

    def repair(self) -> int:
        """Vacates the rows whose features are missing from a truncated file, and says how many there were."""
        whole = []
        for name, shape in self.about["shapes"].items():
            (path := self.folder / f"{name}.f32").touch()
            whole.append(path.stat().st_size // (4 * math.prod(shape)))
        with self._catalogue() as catalogue:
            lost = catalogue.execute("SELECT count(name) FROM images WHERE row >= ?", [min(whole)]).fetchone()[0]
            catalogue.execute("DELETE FROM images WHERE row >= ?", [min(whole)])
        return lost

    def add(self, files: Sequence[ImageFile], features: Arrays) -> None:
        """Stores one row of each feature for each file, in vacant rows first."""
        with self._catalogue() as catalogue:
            vacant = catalogue.execute("SELECT row FROM images WHERE name IS NULL LIMIT ?", [len(files)]).fetchall()
            end = catalogue.execute("SELECT coalesce(max(row) + 1, 0) FROM images").fetchone()[0]
            rows = [row for (row,) in vacant] + list(range(end, end + len(files) - len(vacant)))
            for name, batch in features.items():
                with (self.folder / f"{name}.f32").open("r+b") as array:
                    for row, values in zip(rows, np.asarray(batch).astype("<f4"), strict=True):
                        array.seek(row * values.nbytes)
                        array.write(values.tobytes())
                    array.flush()
                    os.fsync(array.fileno())
            records = ((row, *file) for row, file in zip(rows, files, strict=True))
            catalogue.executemany("INSERT OR REPLACE INTO images VALUES (?, ?, ?, ?)", records)

    def features(self, count: int) -> dict[str, Any]:
        """`arrays` as PyTorch tensors, the form that was released. Nothing in tbps calls it."""
        with warnings.catch_warnings(action="ignore"):  # that the tensors are read-only
            return {name: import_module("torch").from_numpy(array) for name, array in self.arrays(count).items()}

    def arrays(self, count: int) -> Arrays:
        """The first `count` rows, memory-mapped."""
        if not self._mapped or len(self._mapped["embedding"]) != count:
            self._mapped = {name: self._map(name, (count, *shape)) for name, shape in self.about["shapes"].items()}
        return self._mapped

    def _map(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        path = self.folder / f"{name}.f32"
        if not path.is_file() or path.stat().st_size < 4 * math.prod(shape):
            raise UserError(f"{path} is missing or truncated. Run `tbps index` again to repair it.")
        return np.memmap(path, "<f4", "r", shape=shape)
