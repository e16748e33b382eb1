"""Erases items from an index for good."""

import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tbps.datasets.digests import digest
from tbps.errors import UserError
from tbps.footage.files import file_digest
from tbps.search import catalogue as tables
from tbps.search.exclusions import Exclusion, drop_if_empty, pixel_checksum
from tbps.search.items import Item, Match
from tbps.search.pictures import file_problem
from tbps.search.selection import WITHIN, name_range, relative_name, save_filter_table
from tbps.search.store import Store, find_items, vacate
from tbps.utils.directory import PathLike, exclusive

Files = dict[bytes, int | None]  # the digest of each, by its name


class Forgotten(NamedTuple):
    """What `forget` erased."""

    items: int
    files: list[str]  # the names of those that held them


def forget(index: PathLike, *targets: int | PathLike) -> Forgotten:
    """Erases matches by their numbers, and files or folders by their paths, as `tbps forget` does.

    A number stands for its whole track. Copies of a file, under other names, are erased with it. The pictures and
    videos themselves are not touched.
    """
    store = Store(Path(index))
    with exclusive(store.folder):
        # Leftovers go first, so that even a refused repeat completes a `forget` that was interrupted.
        _scrub(store)
        erased = _forget(store, store.locate(store.about["images"]), targets)
        _scrub(store)
        save_filter_table(store)
    return erased


def _scrub(store: Store) -> None:
    store.clear_unused()
    tables.compact(store.folder / tables.CATALOGUE)


def _forget(store: Store, root: Path, targets: Sequence[int | PathLike]) -> Forgotten:
    items, files = list[Item](), Files()
    for target in targets:  # all are checked before anything is erased
        if not isinstance(target, os.PathLike) and (number := str(target).removeprefix("#")).isdecimal():
            if isinstance(target, str) and target.isdecimal() and (root / target).exists():
                raise UserError(
                    f'{target} is both a number and a folder. Write "#{target}", or {target}/ for the folder.'
                )
            items += _numbered(store, int(number))
        else:
            files |= _named(store, root, str(target))
    files = {name: content or _digest_on_disk(root, name) for name, content in files.items()}
    exclusions = [Exclusion(digest(name), content) for name, content in files.items()]
    exclusions += [_exclusion(root, item) for item in items]
    files |= {
        item.file.name: item.digest or _digest_on_disk(root, item.file.name) for item in items if not item.place.box
    }

    with store.writing() as catalogue:
        files |= _copies(catalogue, root, files)
        items += _same_in_copies(catalogue, items)
        items += [item for name in files for item in find_items(catalogue, "name = ?", name)]
        rows, names = sorted({item.row for item in items}), sorted({item.file.name for item in items} | files.keys())
        store.clear(rows)  # first, so that no interruption can leave a vector that the catalogue has lost sight of
        vacate(catalogue, rows)
        catalogue.executemany("DELETE FROM files WHERE name = ?", ([name] for name in files))
        for exclusion in exclusions:
            exclusion.save(catalogue)
        for name in names:
            drop_if_empty(catalogue, name)
    return Forgotten(len(rows), [os.fsdecode(name) for name in names])


def _numbered(store: Store, number: int) -> list[Item]:
    if item := store.item(number):
        return store.sightings(item)
    raise UserError(
        f"{store.folder} has no item {number}, so nothing was erased. A file that is indexed again gets new numbers: "
        "search again to see whether that person is still there."
    )


def _named(store: Store, root: Path, path: str) -> Files:
    if not (name := relative_name(root, path)):
        raise UserError(f"{path} is the whole indexed folder. To erase all of it, delete {store.folder}.")
    with store.reading() as catalogue:
        found = dict(catalogue.execute(f"SELECT name, digest FROM files WHERE {WITHIN}", name_range(name)))
        found |= dict(catalogue.execute("SELECT name, digest FROM files WHERE name = ?", [name]))
    if not found and (file := root / os.fsdecode(name)).is_file() and file.resolve().is_relative_to(root):
        return {name: None}  # it has not been indexed yet, and now never will be
    if not found:
        raise UserError(f"{store.folder} holds no file or folder {path}. Give a path that `tbps search` printed.")
    return found


def _exclusion(root: Path, item: Item) -> Exclusion:
    name, path, (box, mark, *_) = item.file.name, root / os.fsdecode(item.file.name), item.place
    if mark:
        return Exclusion(digest(name), item.digest, mark.checksum, mark.frame, box)
    if file_problem(Match.of(item, str(path), 0)):  # then the name may already be that of another picture
        return Exclusion(None if item.digest else digest(name), item.digest, box=box)
    return Exclusion(digest(name), item.digest or file_digest(path), pixel_checksum(path), box=box)


def _digest_on_disk(root: Path, name: bytes) -> int | None:
    return file_digest(path) if (path := root / os.fsdecode(name)).is_file() else None


def _copies(catalogue: sqlite3.Connection, root: Path, files: Files) -> Files:
    """The indexed files that have the same bytes as any of these."""
    contents, found = set(filter(None, files.values())), Files()
    sizes = {size for name in files for (size,) in catalogue.execute("SELECT size FROM files WHERE name = ?", [name])}
    for name, size, content in catalogue.execute("SELECT name, size, digest FROM files") if contents else []:
        if content is None and size in sizes:  # format 1 kept no digests
            content = _digest_on_disk(root, name)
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
