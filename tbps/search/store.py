"""An index on disk: a catalogue of files and their items, and a flat fp32 array for each feature, one row an item."""

import json
import math
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from tbps import limits
from tbps.encoders.protocol import Arrays
from tbps.errors import UserError
from tbps.footage.detection import as_box
from tbps.footage.files import ImageFile
from tbps.footage.video import Mark
from tbps.search import catalogue as tables
from tbps.search.catalogue import CATALOGUE, FORMAT_VERSION
from tbps.search.items import Content, Item, Place

TAKEN = "coalesce(taken, modified / 1e9)"
VACANT = "number = NULL, file = NULL, track = NULL, place = NULL, time = NULL, start = NULL, end = NULL"


def find_items(catalogue: sqlite3.Connection, condition: str, *values: Any) -> list[Item]:
    """The items that meet an SQL condition."""
    columns = f"number, row, track, place, start, end, name, size, modified, digest, {TAKEN}"
    found = []
    for record in catalogue.execute(f"SELECT {columns} FROM items JOIN files ON file = id WHERE {condition}", values):
        number, row, track, place, start, end, *file, digest, taken = record
        box, mark = json.loads(place or "[null, null]")
        where = Place(box and as_box(box), mark and Mark(*mark), start, end)
        found.append(Item(number, row, track, where, ImageFile(*file), digest, taken))
    return found


def vacate(catalogue: sqlite3.Connection, rows: Iterable[int]) -> None:
    """Takes the items out of these rows."""
    catalogue.executemany(f"UPDATE items SET {VACANT} WHERE row = ?", ([row] for row in rows))


class Store:
    """An item counts once the catalogue names it, which happens after its features are on disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not self.exists(folder):
            raise UserError(f"{folder} is not an index. Make one with `tbps index FOLDER --out {folder}`.")
        with self.reading() as catalogue:
            self.about = tables.read_about(catalogue)
        if self.about["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{folder} has format version {self.about['format_version']}, which needs a newer tbps.")
        self._mapped: Arrays = {}

    @staticmethod
    def exists(folder: Path) -> bool:
        """Whether `folder` is an index."""
        return (folder / CATALOGUE).is_file()

    @classmethod
    def create(cls, folder: Path, about: dict[str, Any]) -> "Store":
        """`about` holds at least `shapes`: the shape of one item's features, by name."""
        for name in about["shapes"]:
            # A new file, since a server may still have the one of a deleted index mapped.
            (folder / f"{name}.f32").unlink(missing_ok=True)
            (folder / f"{name}.f32").touch()
        tables.create(folder / CATALOGUE, about | {"id": uuid.uuid4().hex})
        return cls(folder)

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        """The catalogue, to read."""
        return tables.reading(self.folder / CATALOGUE)

    def writing(self) -> AbstractContextManager[sqlite3.Connection]:
        """The catalogue, to change in one transaction."""
        return tables.writing(self.folder / CATALOGUE)

    def locate(self, recorded: str) -> Path:
        """Where a path that the index recorded is now. If it is gone, it may have been moved along with the index."""
        try:
            moved = self.folder.resolve() / os.path.relpath(recorded, self.about["folder"])
        except ValueError:  # on another of Windows's drives, so it cannot have moved along
            return Path(recorded)
        return moved.resolve() if not Path(recorded).exists() and moved.exists() else Path(recorded)

    def update_about(self, changes: dict[str, Any]) -> None:
        """Changes what the index records about its images and its model."""
        with self.writing() as catalogue:
            self.about = tables.read_about(catalogue) | changes
            catalogue.execute("UPDATE about SET json = ?", [json.dumps(self.about)])

    def rows(self) -> tuple[int, list[int]]:
        """How many rows there are, and which of them are vacant."""
        with self.reading() as catalogue:
            count = catalogue.execute("SELECT coalesce(max(row) + 1, 0) FROM items").fetchone()[0]
            vacant = "images WHERE name" if tables.is_format_1(catalogue) else "items WHERE file"  # as it is indexed
            return count, [row for (row,) in catalogue.execute(f"SELECT row FROM {vacant} IS NULL")]

    def next_number(self) -> int:
        """The number that the next item will get. Every item so far has a lower one."""
        with self.reading() as catalogue:
            return catalogue.execute("SELECT next FROM numbers").fetchone()[0]

    def items(self, rows: Sequence[int]) -> list[Item | None]:
        """Each row's item, or None for a vacant row."""
        with self.reading() as catalogue:
            return [next(iter(find_items(catalogue, "row = ?", row)), None) for row in rows]

    def item(self, number: int) -> Item | None:
        """The item with this number, if there is one."""
        if not 0 <= number < 2**63:
            return None
        with self.reading() as catalogue:
            column = "row" if tables.is_format_1(catalogue) else "number"
            return next(iter(find_items(catalogue, f"{column} = ?", number)), None)

    def sightings(self, item: Item) -> list[Item]:
        """The items of its track in the order of time, or itself alone."""
        if item.track is None:
            return [item]
        with self.reading() as catalogue:
            return find_items(catalogue, "name = ? AND track = ? ORDER BY number", item.file.name, item.track)

    def drop(self, files: set[ImageFile]) -> None:
        """Removes these files. Their items' rows are cleared, and left for later items to take."""
        rows = []
        with self.writing() as catalogue:
            for file in files:
                rows += [item.row for item in find_items(catalogue, "name = ?", file.name)]
                catalogue.execute("DELETE FROM files WHERE name = ?", [file.name])
            vacate(catalogue, rows)
        self.clear(rows)

    def repair(self) -> int:
        """Drops the files whose features are missing from a truncated array, and says how many there were."""
        whole = []
        for path, size in self._array_files():
            path.touch()
            whole.append(path.stat().st_size // size)
        with self.reading() as catalogue:
            lost = {item.file for item in find_items(catalogue, "row >= ?", min(whole))}
        self.drop(lost)
        with self.writing() as catalogue:
            catalogue.execute("DELETE FROM items WHERE row >= ?", [min(whole)])
        return len(lost)

    def add(self, files: Sequence[ImageFile], features: Arrays, contents: Sequence[Content] = ()) -> None:
        """Stores the files with their contents. `features` has a row for each place of each content, in order.

        Without `contents`, each file is one crop. A video that is there already gains the further items.
        """
        items = []
        with self.writing() as catalogue:
            number = catalogue.execute("SELECT next FROM numbers").fetchone()[0]
            for file, content in zip(files, contents or [Content()] * len(files), strict=True):
                file_id = _add_file(catalogue, file, content)
                for person in content.people:
                    track = number
                    for box, mark, start, end in person:
                        place = json.dumps([box, mark]) if box else None
                        items.append((number, file_id, mark and track, place, mark and mark.time, start, end))
                        number += 1
            rows = self._free_rows(catalogue, len(items))
            for name, batch in features.items():
                self._write(self.folder / f"{name}.f32", rows, np.asarray(batch).astype("<f4"))
            records = ((row, *item) for row, item in zip(rows, items, strict=True))
            catalogue.executemany("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)", records)
            catalogue.execute("UPDATE numbers SET next = ?", [number])

    def _free_rows(self, catalogue: sqlite3.Connection, count: int) -> list[int]:
        vacant = [row for (row,) in catalogue.execute("SELECT row FROM items WHERE file IS NULL LIMIT ?", [count])]
        end = catalogue.execute("SELECT coalesce(max(row) + 1, 0) FROM items").fetchone()[0]
        if end + count - len(vacant) > limits.INDEX_IMAGES:
            raise UserError(f"{self.folder} has reached the limit of {limits.INDEX_IMAGES:,} items. Index in parts.")
        return [*vacant, *range(end, end + count - len(vacant))]

    @staticmethod
    def _write(path: Path, rows: Sequence[int], values: Iterable[np.ndarray]) -> None:
        with path.open("r+b") as array:
            for row, one in zip(rows, values, strict=True):
                array.seek(row * one.nbytes)
                array.write(one.tobytes())
            array.flush()
            os.fsync(array.fileno())

    def _array_files(self) -> Iterator[tuple[Path, int]]:
        """Each feature's file, and the bytes of one of its rows."""
        return ((self.folder / f"{name}.f32", 4 * math.prod(shape)) for name, shape in self.about["shapes"].items())

    def clear(self, rows: Sequence[int]) -> None:
        """Overwrites the features in these rows with zeros."""
        for path, size in self._array_files():
            present = path.stat().st_size // size if path.is_file() else 0
            if inside := [row for row in rows if row < present]:
                self._write(path, inside, [np.zeros(size, np.uint8)] * len(inside))

    def clear_unused(self) -> None:
        """Erases the features that belong to no item, such as those of a batch that was interrupted."""
        count, vacant = self.rows()
        self.clear(vacant)
        for path, size in self._array_files():
            if path.is_file() and path.stat().st_size > count * size:
                os.truncate(path, count * size)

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


def _add_file(catalogue: sqlite3.Connection, file: ImageFile, content: Content) -> int:
    earlier = catalogue.execute("SELECT id, progress FROM files WHERE name = ?", [file.name]).fetchone()
    if earlier and not earlier[1]:  # it is replaced, and not continued
        catalogue.execute(f"UPDATE items SET {VACANT} WHERE file = ?", [earlier[0]])
    record = (earlier and earlier[0], *file, content.digest, content.taken, content.progress, content.damage or None)
    return catalogue.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", record).lastrowid or 0
