"""Erases items from an index for good, and keeps later updates from adding them again."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tbps.datasets.digests import digest
from tbps.errors import UserError
from tbps.footage.detection import Box, overlaps
from tbps.footage.files import file_digest
from tbps.search import catalogue as tables
from tbps.search.items import Item, Place
from tbps.search.selection import WITHIN, name_range, relative_name
from tbps.search.store import Store, find_items, vacate
from tbps.utils.directory import PathLike, exclusive

SAME_BOX = 0.5  # intersection over union


class Forgotten(NamedTuple):
    """What `forget` erased."""

    items: int
    files: int  # of which the index now holds nothing, not even the name


class Exclusions:
    """What has been forgotten. A file is recognised by a digest of its name, or of its bytes."""

    def __init__(self, store: Store) -> None:
        self._files: set[int] = set()
        self._boxes: dict[int | None, list[tuple[int | None, Box]]] = defaultdict(list)
        with store.reading() as catalogue:
            for *keys, frame, box in catalogue.execute("SELECT name, digest, frame, box FROM forgotten"):
                for key in filter(None, keys):
                    if box:
                        self._boxes[key].append((frame, json.loads(box)))
                    else:
                        self._files.add(key)

    def has_file(self, name: bytes, content: int | None = None) -> bool:
        """Whether the whole file must stay out."""
        return bool(self._files) and (digest(name) in self._files or content in self._files)

    def has_boxes(self, name: bytes, content: int | None) -> bool:
        """Whether anyone in the file has been forgotten."""
        return digest(name) in self._boxes or content in self._boxes

    def has_person(self, name: bytes, content: int | None, places: Sequence[Place]) -> bool:
        """Whether any of a person's places is one that was forgotten."""
        return any(
            overlaps(np.array([box]), np.array([place.box]))[0, 0] >= SAME_BOX
            for frame, box in (*self._boxes.get(digest(name), []), *self._boxes.get(content, []))
            for place in places
            if frame == (place.mark and place.mark.frame)
        )


def forget(index: PathLike, *targets: int | PathLike) -> Forgotten:
    """Erases matches by their numbers, and files or folders by their paths, as `tbps forget` does.

    A number stands for its whole track. Copies of a file, under other names, are erased with it. The pictures and
    videos themselves are not touched.
    """
    store = Store(Path(index))
    with exclusive(store.folder):
        root = store.locate(store.about["images"])
        items, files = dict[int, Item](), dict[bytes, int | None]()
        for target in targets:  # all are checked before anything is erased
            if not isinstance(target, os.PathLike) and (number := str(target).removeprefix("#")).isdecimal():
                found = _numbered(store, int(number))
                items |= {item.number: item for item in found}
                files |= {item.file.name: item.digest for item in found if not item.place.box}
            else:
                files |= _named(store, root, str(target))
        files = {name: content or _digest_on_disk(root / os.fsdecode(name)) for name, content in files.items()}
        with store.writing() as catalogue:
            files |= _copies(catalogue, root, files)
            items |= {item.number: item for item in _same_in_copies(catalogue, list(items.values()))}
            items |= {item.number: item for name in files for item in find_items(catalogue, "name = ?", name)}
            store.clear([item.row for item in items.values()])
            emptied = _erase(catalogue, list(items.values()), files)
        store.clear_unused()
        tables.compact(store.folder / tables.CATALOGUE)
    return Forgotten(len(items), emptied)


def _numbered(store: Store, number: int) -> list[Item]:
    if not 0 <= number < store.next_number():
        raise UserError(f"{store.folder} has no item {number}. Give a number that `tbps search` printed.")
    item = store.item(number)  # None if it is gone already, perhaps by a `forget` that was interrupted
    return store.sightings(item) if item else []


def _named(store: Store, root: Path, path: PathLike) -> dict[bytes, int | None]:
    if not (name := relative_name(root, path)):
        raise UserError(f"{path} is the whole indexed folder. To erase all of it, delete {store.folder}.")
    with store.writing() as catalogue:
        found = dict(catalogue.execute(f"SELECT name, digest FROM files WHERE {WITHIN}", name_range(name)))
        found |= dict(catalogue.execute("SELECT name, digest FROM files WHERE name = ?", [name]))
    if found:
        return found
    if (root / os.fsdecode(name)).is_file() or Exclusions(store).has_file(name):
        return {name: None}
    raise UserError(f"{store.folder} holds no file or folder {path}. Give a path that `tbps search` printed.")


def _digest_on_disk(path: Path) -> int | None:
    return file_digest(path) if path.is_file() else None


def _copies(catalogue: sqlite3.Connection, root: Path, files: dict[bytes, int | None]) -> dict[bytes, int | None]:
    """The indexed files that have the same bytes as any of these."""
    contents, found = set(filter(None, files.values())), dict[bytes, int | None]()
    sizes = {size for name in files for (size,) in catalogue.execute("SELECT size FROM files WHERE name = ?", [name])}
    for name, size, content in catalogue.execute("SELECT name, size, digest FROM files") if contents else []:
        if content is None and size in sizes:  # format 1 kept no digests
            content = _digest_on_disk(root / os.fsdecode(name))
        if content in contents:
            found[name] = content
    return found


def _same_in_copies(catalogue: sqlite3.Connection, items: list[Item]) -> list[Item]:
    """The same sightings, in any copies of their files."""
    wanted = {(item.digest, item.place) for item in items if item.place.box}
    copies = (
        one
        for content in {content for content, _ in wanted}
        for one in find_items(catalogue, "id IN (SELECT id FROM files WHERE digest = ?)", content)
    )
    return [item for item in copies if (item.digest, item.place) in wanted]


def _erase(catalogue: sqlite3.Connection, items: list[Item], files: dict[bytes, int | None]) -> int:
    vacate(catalogue, [item.row for item in items])
    sightings = [item for item in items if item.file.name not in files]
    for item in sightings:
        box, mark = item.place[:2]
        record = digest(item.file.name), item.digest, mark and mark.frame, json.dumps(box)
        catalogue.execute("INSERT INTO forgotten VALUES (?, ?, ?, ?)", record)
    for name, content in files.items():
        catalogue.execute("INSERT INTO forgotten VALUES (?, ?, NULL, NULL)", [digest(name), content])
    emptied = catalogue.executemany("DELETE FROM files WHERE name = ?", ([name] for name in files)).rowcount
    return emptied + sum(drop_if_empty(catalogue, name) for name in {item.file.name for item in sightings})


def drop_if_empty(catalogue: sqlite3.Connection, name: bytes) -> int:
    """Erases the name of a file in which only forgotten people were found. The same bytes are not scanned again."""
    empty = "files WHERE name = ? AND progress IS NULL AND NOT EXISTS (SELECT 1 FROM items WHERE file = id)"
    catalogue.execute(f"INSERT INTO forgotten SELECT NULL, digest, NULL, NULL FROM {empty}", [name])
    return catalogue.execute(f"DELETE FROM {empty}", [name]).rowcount
