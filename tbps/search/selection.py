"""Which rows of an index a search may give: those of one camera, or from one span of time."""

import math
import os
import sqlite3
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tbps.errors import UserError, did_you_mean
from tbps.footage.times import parse_time
from tbps.search.catalogue import CATALOGUE, is_format_1
from tbps.search.store import TAKEN, Store
from tbps.utils.directory import PathLike, atomic_file

WITHIN = "name >= ? AND name < ?"
LISTED_FOLDERS = 500
COLUMNS = [("row", "<i8"), ("file", "<i8"), ("track", "<i8"), ("time", "<f8"), ("start", "<f8"), ("end", "<f8")]


class Filter(NamedTuple):
    """What the matches must meet."""

    within: str = ""  # a folder or a file
    after: float = -math.inf  # seconds since 1970
    before: float = math.inf

    @classmethod
    def parse(cls, within: PathLike | None, after: str | datetime | None, before: str | datetime | None) -> Self:
        """From what a user gave."""
        first = parse_time(after) if after else -math.inf
        last = parse_time(before) if before else math.inf
        if first >= last:
            raise UserError(f"The start, {after}, is not earlier than the end, {before}, so nothing could match.")
        return cls(os.fspath(within or ""), first, last)

    @property
    def has_times(self) -> bool:
        """Whether it limits the time."""
        return math.isfinite(self.after) or math.isfinite(self.before)


def relative_name(root: Path, path: PathLike) -> bytes:
    """A path as the index of `root` names it. It may be absolute, or start from `root` or from the current folder."""
    text = os.fspath(path)
    given = Path(text if (root / text).exists() else text.replace("\\", "/"))
    # Only its folder is resolved, since an indexed file may itself be a link to somewhere else.
    from_here = given.resolve() if given.is_dir() else given.parent.resolve() / given.name
    if from_here.is_relative_to(root) and (given.is_absolute() or not (root / given).exists()):
        given = from_here.relative_to(root)
    elif from_here.is_relative_to(root) and from_here.exists() and not from_here.samefile(root / given):
        raise UserError(f"{path} could mean {root / given} or {from_here}. Give the whole path.")
    name = Path(os.path.normpath(given)).as_posix()
    return b"" if name == "." else os.fsencode(name)


def name_range(folder: bytes) -> tuple[bytes, bytes]:
    """The values for `WITHIN` that select the files below a folder. In ASCII, 0 follows the slash."""
    return folder + b"/", folder + b"0"


def top_folders(store: Store) -> list[str]:
    """The indexed folder's own subfolders, which are usually its cameras."""
    found, after = list[str](), b""
    with store.reading() as catalogue:
        query = "SELECT name FROM files WHERE name >= ? AND instr(name, x'2f') ORDER BY name LIMIT 1"
        while len(found) < LISTED_FOLDERS and (first := catalogue.execute(query, [after]).fetchone()):
            folder = first[0].partition(b"/")[0]
            found.append(folder.decode(errors="replace"))
            after = name_range(folder)[1]
    return found


class Selector:
    """SQLite needs seconds to list a million rows, so filters work on an array of what they look at.

    An update saves that array. If the index has changed since then, it is made again in memory.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.undated = store, False  # the latter says that some times are those of the files, for now
        self._version: Any = None
        self._table = np.empty(0, COLUMNS)  # in the order of the files' names, so a folder is one range

    def rows(self, wanted: Filter, root: Path) -> np.ndarray | None:
        """The rows that pass the filter. None stands for all."""
        within = relative_name(root, wanted.within) if wanted.within else b""
        if not within and not wanted.has_times:
            return None
        with self.store.reading() as catalogue:
            self._refresh(catalogue)
            span = self._span(catalogue, within) if within else slice(None)
        if span is None:
            folders = top_folders(self.store)
            hint = did_you_mean(wanted.within, folders) or (f" It has: {', '.join(folders[:20])}." if folders else "")
            raise UserError(f"The index has no folder or file {wanted.within}.{hint}")
        table = self._table[span]
        return table["row"][_in_time(table, wanted)] if wanted.has_times else table["row"]

    def _refresh(self, catalogue: sqlite3.Connection) -> None:
        saved = _table_file(self.store, catalogue)
        version = saved, is_format_1(catalogue) and (self.store.folder / CATALOGUE).stat().st_mtime_ns
        if version != self._version:
            try:
                self._table = np.memmap(saved, COLUMNS, "r")
            except (OSError, ValueError):  # there is none, or it is empty
                self._table = np.fromiter(_table_rows(catalogue), COLUMNS)
            self._version = version
            self.undated = bool(catalogue.execute("SELECT 1 FROM files WHERE digest IS NULL LIMIT 1").fetchone())

    def _span(self, catalogue: sqlite3.Connection, name: bytes) -> slice | None:
        for bounds in (name_range(name), (name, name + b"\0")):  # a folder, or else one file
            if catalogue.execute(f"SELECT 1 FROM files WHERE {WITHIN} LIMIT 1", bounds).fetchone():
                query = f"SELECT file FROM {_by_name(catalogue)} WHERE {WITHIN} ORDER BY name {{}} LIMIT 1"
                first, last = (catalogue.execute(query.format(order), bounds).fetchone() for order in ("ASC", "DESC"))
                if not first:  # nobody was found there
                    return slice(0, 0)
                files = self._table["file"]
                return slice(np.flatnonzero(files == first[0])[0], np.flatnonzero(files == last[0])[-1] + 1)
        return None


def _table_rows(catalogue: sqlite3.Connection) -> sqlite3.Cursor:
    times = ", ".join(f"{TAKEN} + coalesce({column}, 0)" for column in ("time", "start", "end"))
    return catalogue.execute(
        f"SELECT row, file, coalesce(track, number), {times} FROM {_by_name(catalogue)} ORDER BY name"
    )


def _table_file(store: Store, catalogue: sqlite3.Connection) -> Path:
    (revision,) = catalogue.execute("SELECT revision FROM numbers").fetchone()
    return store.folder / f".filters_{store.about.get('id', '')}_{revision}"


def save_filter_table(store: Store) -> None:
    """Writes the array that filters work on, in place of any earlier one."""
    for earlier in store.folder.glob(".*filters_*"):
        earlier.unlink()
    with store.reading() as catalogue, atomic_file(_table_file(store, catalogue)) as file:
        rows = _table_rows(catalogue)
        while part := rows.fetchmany(20_000):
            file.write(np.array(part, COLUMNS).tobytes())


def _by_name(catalogue: sqlite3.Connection) -> str:
    """A cross join makes SQLite go through the files first, and so in the order of their names."""
    return f"files CROSS JOIN items ON {'row' if is_format_1(catalogue) else 'file'} = id"


def _in_time(table: np.ndarray, wanted: Filter) -> np.ndarray:
    """A track counts if it overlaps the span. Where it has sightings within the span, only those stand for it."""
    inside = (wanted.after <= table["time"]) & (table["time"] < wanted.before)
    others = np.flatnonzero(~inside & (wanted.after <= table["end"]) & (table["start"] < wanted.before))
    if len(others):
        inside[others[~np.isin(table["track"][others], table["track"][inside])]] = True
    return inside
