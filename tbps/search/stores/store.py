"""A `Store` keeps an index, in a folder or in PostgreSQL. Both have the SQL tables files, sightings and erasures.

`Backend` lists all that each of the two has to supply, and `Store` builds the rest on that.
"""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from tbps.footage.clocks import local_time
from tbps.footage.tracks import Sighting
from tbps.inference.encoder import Arrays
from tbps.search.records import ErasureRow, File, Filter, IndexInfo, Match, TracksByFile
from tbps.utils import PathLike, UserError, did_you_mean

SaveModel = Callable[[Path], None]  # fills an empty folder
FeatureBatches = Iterable[tuple[Sequence[int], Arrays]]  # the numbers of some sightings, and a row for each

FILES_AT_ONCE = 20_000
MONTH = 30 * 86400  # for so long, a copy of someone is recognised after `forget --before` has erased them
IN_RANGE = "name >= ? AND name < ?"
FILE_COLUMNS = ", ".join(field.name for field in fields(File))


class StoreError(UserError):
    """The store cannot be read or written."""


class StoreAway(StoreError):
    """Its server does not answer, and may be restarting."""


class Sql(Protocol):
    """Runs queries on either database. Each `?` takes a value, and `IN ?` a list."""

    def run(self, query: str, *values: object) -> Iterable[Any]:
        """Runs a query, and gives its rows."""

    def column(self, query: str, *values: object) -> list[Any]:
        """Runs a query, and gives the first value of each row."""
        return [row[0] for row in self.run(query, *values)]

    def value(self, query: str, *values: object) -> Any:
        """Runs a query, and gives the first value of its first row, or None."""
        return next(iter(self.column(query, *values)), None)


Transaction = TypeVar("Transaction", bound=Sql)


class Backend(Protocol[Transaction]):
    """What a store supplies."""

    _joined: str  # SQL for the sightings beside their files. It has the columns `source`, `stop` and `seen`
    _mine: str  # the condition for a file or an erasure to belong to this part of the index
    _add_erasure: str  # inserts an `ErasureRow`

    def info(self) -> IndexInfo:
        """Says how the index was made. The paths say where things are now."""

    def revision(self) -> str:
        """Gives a text that changes whenever the index does."""

    def count(self) -> int:
        """Counts the sightings."""

    def features(self, numbers: Sequence[int]) -> Arrays:
        """Gives a row for each of these sightings. One that has gone meanwhile gets zeros."""

    def sample(self, count: int) -> np.ndarray:
        """Gives the embeddings of up to so many sightings, spread over the index."""

    def cameras(self) -> list[str]:
        """Lists the cameras, each by its `camera_of`."""

    def own_model(self) -> Path | None:
        """Gives the folder with the index's own copy of its model, if it keeps one."""

    def changing(self) -> AbstractContextManager[None]:
        """Keeps other writers away. All changes are made within it."""

    def is_wanted(self) -> bool:
        """Says whether another command is waiting for the update that is `changing` the index."""

    def set_info(self, info: IndexInfo, save_model: SaveModel | None = None) -> None:
        """Replaces the info, and with `save_model` also the index's copy of its model."""

    def add(self, files: TracksByFile, features: Arrays) -> None:
        """Adds files with a row of `features` for each sighting. A video that is there already gains the tracks."""

    def replace_features(self, info: IndexInfo, batches: FeatureBatches, save_model: SaveModel | None) -> None:
        """Changes to another model once all batches have come, and removes each file of which they lack a sighting."""

    def scrub(self, *, quickly: bool = False) -> None:
        """Overwrites whatever is left of erased sightings, or `quickly` their features, and the rest later."""

    def _reading(self) -> AbstractContextManager[Transaction]:
        """Opens a transaction that sees the index as it was at its start."""

    def _writing(self, *, erasing: bool = False) -> AbstractContextManager[Transaction]:
        """Opens a transaction for changes. After `erasing`, a `scrub` is due."""

    def _sources(self, sql: Transaction) -> Mapping[int, tuple[Path, str]]:
        """Says for each `source` where that indexed folder is now, and gives its `Match.site`."""

    def _top_k(self, sql: Transaction, vector: np.ndarray, count: int, where: Filter) -> dict[int, float]:
        """Gives the scores for `nearest`, by number and best first."""

    def _put_files(self, sql: Transaction, files: Mapping[bytes, File]) -> object:
        """Adds the files, or replaces those of these names, which they may swap."""

    def _remove_sightings(self, sql: Transaction, condition: str, value: object) -> list[int]:
        """Removes the sightings that meet the condition, and gives the id of each one's file."""


class Store(Backend[Transaction]):
    """Keeps an index. Each call sees it as it is at that moment, and each change is whole or absent."""

    # Reading

    def parts(self) -> Sequence["Store"]:
        """Gives a store for each indexed folder. A database may have several, each with its own info and names."""
        return [self]

    def files_where(self, condition: str, *values: object) -> list[File]:
        """Lists the files that meet an SQL condition on the fields of `File`."""
        query = f"SELECT {FILE_COLUMNS} FROM files WHERE {self._mine} AND {condition}"
        with self._reading() as sql:
            return [File(*row) for row in sql.run(query, *values)]

    def files(self, within: bytes = b"") -> Iterator[File]:
        """Lists the file of that name or those below that folder, by name. The index may be changed meanwhile."""
        for first, end in (exactly(within), below(within)):
            while part := self.files_where(f"{IN_RANGE} ORDER BY name LIMIT ?", first, end, FILES_AT_ONCE):
                yield from part
                _, first = exactly(part[-1].name)

    def count_files(self, folder: bytes) -> int:
        """Counts the files below a folder."""
        with self._reading() as sql:
            return sql.value(f"SELECT count(*) FROM files WHERE {self._mine} AND {IN_RANGE}", *below(folder))

    def files_named(self, names: Collection[bytes]) -> list[File]:
        """Lists those of these files that the index has."""
        return self.files_where("name IN ?", list(names))

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> list[Match]:
        """Finds the sightings that pass the filter and have the highest dot products with `vector`, best first."""
        with self._reading() as sql:
            scores = self._top_k(sql, vector, count, where)
            found = {match.number: match for match in self._matches(sql, "number IN ?", list(scores))}
        return [replace(found[number], score=score) for number, score in scores.items()]

    def sightings_in(self, names: Collection[bytes]) -> list[Match]:
        """Lists every sighting in these files."""
        with self._reading() as sql:
            return self._matches(sql, "name IN ?", list(names))

    def seen_before(self, time: float, most: int) -> tuple[int, list[Match]]:
        """Counts the sightings before this time, and lists at `most` the latest so many."""
        query = f"SELECT number FROM {self._joined} WHERE {self._mine} AND seen < ? ORDER BY seen DESC"
        with self._reading() as sql:
            numbers = sql.column(query, time)
            return len(numbers), self._matches(sql, "number IN ?", numbers[:most])

    def track_of(self, number: int) -> list[Match]:
        """Lists the sighting with this number, if there is one, and the others of its track, in the order of time."""
        with self._reading() as sql:
            found = self._matches(sql, "number = ?", number) if 0 <= number < 2**63 else []
            return self._matches(sql, "track = ?", found[0].track) if found and found[0].track is not None else found

    def sighting(self, number: int, token: str = "") -> Match | None:
        """Finds the sighting with this number, unless a `Match.token` shows that it is now of another picture."""
        return next((one for one in self.track_of(number) if one.number == number and token in ("", one.token)), None)

    def match(self, earlier: Match | int) -> Match:
        """Finds the sighting that an earlier match or a number stands for, and refuses if it is no longer there."""
        number, token = (earlier.number, earlier.token) if isinstance(earlier, Match) else (int(earlier), "")
        if not (found := self.sighting(number, token)):
            raise UserError(f"The index has no match {number}, or no longer has it. Search again for its number.")
        return found

    def _matches(self, sql: Transaction, condition: str, value: object) -> list[Match]:
        """Reads the sightings that meet the condition, in the order of their numbers."""
        mine = f"FROM {self._joined} WHERE {self._mine}"
        columns = f"number, track, place, start, stop, source, {FILE_COLUMNS}"
        rows = sorted(sql.run(f"SELECT {columns} {mine} AND {condition}", value))
        tracks = list({track for _, track, *_ in rows} - {None})
        query = f"SELECT track, min(taken + start), max(taken + stop) {mine} AND track IN ? GROUP BY track"
        spans = sql.run(query, tracks) if tracks else []
        seen = {track: (local_time(first), local_time(last)) for track, first, last in spans}
        sources = self._sources(sql)
        matches = []
        for number, track, place, start, end, source, *record in rows:
            file = File(*record)
            root, site = sources[source]
            path = str(root / os.fsdecode(file.name))
            seen_from, seen_to = seen.get(track, (None, None))
            matches.append(
                Match(path, 0.0, number, file, Sighting.from_text(place), track, start, end, seen_from, seen_to, site)
            )
        return matches

    def erasures(self, *, with_expired: bool = False) -> list[ErasureRow]:
        """Lists what it keeps of all that has been forgotten. Those of other parts count by content, not by name."""
        query = f"SELECT CASE WHEN {self._mine} THEN name END, {', '.join(ErasureRow._fields[1:])} FROM erasures"
        query += "" if with_expired else " WHERE coalesce(person, 0) >= 0"  # see `PersonOrigin`
        with self._reading() as sql:  # SQLite keeps a list as JSON
            return [ErasureRow._make(json.loads(v) if isinstance(v, str) else v for v in row) for row in sql.run(query)]

    # Changing

    def repair(self) -> int:
        """Removes the files whose features have been lost, and counts them. Only a folder can lose any."""
        return 0

    def replace_files(self, files: Mapping[bytes, File], without: Collection[int] = ()) -> None:
        """Gives these files new records, and perhaps new names. Their sightings stay, `without` these numbers."""
        with self._writing() as sql:
            self._remove_sightings(sql, "number IN ?", list(without))
            self._put_files(sql, files)

    def erase(self, names: Iterable[bytes], numbers: Iterable[int] = (), erasures: Iterable[ErasureRow] = ()) -> None:
        """Removes these files and sightings, and adds the erasures. Traces may stay on the disk until `scrub`."""
        with self._writing(erasing=True) as sql:
            self._remove_files(sql, f"{self._mine} AND name IN ?", list(names))
            self._remove_sightings(sql, "number IN ?", list(numbers))
            for erasure in erasures:
                sql.run(self._add_erasure, *erasure)

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        """Erases the sightings before this time, and trackers' states of them. Gives their count and their files.

        The files that only an earlier call had cut lose their digests, so that the next update reads them again.
        """
        kept_from = self.info().kept_from or before
        with self._writing(erasing=True) as sql:
            files = self._remove_sightings(sql, "seen < ?", before)
            has_state = "coalesce(ending, progress) IS NOT NULL AND length > 0"
            sql.run(f"UPDATE files SET ending = NULL, progress = NULL WHERE {has_state} AND taken + length < ?", before)
            # A negative `person` is minus the time of the `forget --before` that left the erasure.
            sql.run("DELETE FROM erasures WHERE person < 0 AND ? + person NOT BETWEEN 0 AND ?", before, MONTH)
            if before < kept_from:
                was_cut = "taken < ? AND taken + coalesce(length, 0) >= ?"
                sql.run(f"UPDATE files SET stamp = 0, digest = 0, progress = NULL WHERE {was_cut}", kept_from, before)
            return len(files), set(sql.column("SELECT name FROM files WHERE id IN ?", list(set(files))))

    def _remove_files(self, sql: Transaction, condition: str, *values: object) -> int:
        """Removes the files that meet the condition with their sightings, and counts them."""
        files = sql.column(f"SELECT id FROM files WHERE {condition}", *values)
        self._remove_sightings(sql, "file IN ?", files)
        sql.run("DELETE FROM files WHERE id IN ?", files)
        return len(files)


class SightingRow(NamedTuple):
    """A sighting as both stores keep it. Outside of videos, it has no track and no times."""

    number: int
    place: str  # see `Sighting.as_text`
    track: int | None = None
    time: float | None = None  # seconds into the video, like the track's start and end
    start: float | None = None
    end: float | None = None


def numbered(files: TracksByFile, number: int) -> Iterator[tuple[File, SightingRow]]:
    """Numbers the files' sightings from this number on. A new track takes the number of its first sighting."""
    for file, tracks in files.items():
        for track in tracks:
            first = number if track.continues is None else track.continues
            for sighting in track.sightings:
                in_video = (first, sighting.time, track.start, track.end) if sighting.frame_ref else ()
                yield file, SightingRow(number, sighting.as_text(), *in_video)
                number += 1


def write_folder(folder: Path, fill: SaveModel) -> None:
    """Makes or replaces a model's folder, which takes its name only once it is whole."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        fill(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def below(folder: bytes) -> tuple[bytes, bytes]:
    """Gives the half-open range of the names below a folder, or with b"" of all. In ASCII, 0 follows the slash."""
    return (folder + b"/", folder + b"0") if folder else (b"", b"\xff" * 300)


def exactly(name: bytes) -> tuple[bytes, bytes]:
    """Gives the half-open range that holds just this name."""
    return name, name + b"\0"


def relative_name(root: Path, path: PathLike) -> bytes:
    """Names a path as the index of `root` does. It may be absolute, or start from `root` or the current folder."""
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


def unknown_place(given: str, cameras: list[str]) -> UserError:
    """Makes the error for a filter whose `within` the index does not have."""
    hint = did_you_mean(given, cameras) or (f" It has: {', '.join(cameras[:20])}." if cameras else "")
    return UserError(f"The index has no folder or file {given}.{hint}")
