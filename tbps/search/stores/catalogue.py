"""The SQLite file of a folder index, and all of its SQL. A sighting's `row` is that of its features."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from tbps.footage.detection import as_box
from tbps.footage.times import local_time
from tbps.footage.tracks import Sighting
from tbps.search.records import KEPT, Entry, Erasure, File, Match
from tbps.search.stores import old_formats
from tbps.search.stores.store import Bounds, StoreError
from tbps.utils.aliases import Plain
from tbps.utils.errors import UserError

FORMAT_VERSION = 3
SCHEMA = (
    "CREATE TABLE files (id INTEGER PRIMARY KEY, name BLOB UNIQUE, size INT, modified INT, stamp INT, digest INT,"
    " taken REAL, time_source TEXT, length REAL, progress TEXT, ending TEXT, problem TEXT, is_held_back INT)",
    "CREATE INDEX files_by_end ON files (taken + length) WHERE ending IS NOT NULL",
    "CREATE INDEX guessed_files ON files (time_source) WHERE time_source = 'guess'",
    # `place` is `Sighting.as_text`. The times are seconds into a video.
    "CREATE TABLE sightings (row INTEGER PRIMARY KEY, number INT UNIQUE, file INT, track INT, place TEXT, time REAL,"
    " start REAL, end REAL)",
    "CREATE INDEX sightings_of_file ON sightings (file)",
    "CREATE INDEX sightings_of_track ON sightings (track) WHERE track IS NOT NULL",
    "CREATE TABLE vacant (row INTEGER PRIMARY KEY)",
    "CREATE TABLE counters (next INT, rows INT, revision INT)",  # the next number, and how often it has been changed
    "CREATE TABLE erasures (name INT, content INT, pixels INT, frame INT, box TEXT, region TEXT, look BLOB,"
    " whole_file INT, number INT, person INT)",
)
FILE = ", ".join(field.name for field in fields(File))
FILE_VALUES = ", ".join("?" for _ in fields(File))
ANY_OF = "IN (SELECT value FROM json_each(?))"
WITHIN = "name >= ? AND name < ?"
# A cross join makes SQLite go through the files first, and so in the order of their names.
BY_NAME = "files CROSS JOIN sightings ON file = id"


@contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
            database.execute("PRAGMA secure_delete = ON")
            yield database
    except sqlite3.Error as error:
        fix = "Check the free space and the permissions. If it is damaged, make it again."
        raise StoreError(f"Cannot use the index {path.parent}: {error}. {fix}") from None


def create(path: Path, header: Plain) -> None:
    """Writes an empty catalogue, whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with _connected(partial) as database:
        for statement in ("BEGIN", "CREATE TABLE about (json TEXT)", *SCHEMA, "INSERT INTO counters VALUES (0, 0, 0)"):
            database.execute(statement)
        database.execute("INSERT INTO about VALUES (?)", [json.dumps(header | {"format_version": FORMAT_VERSION})])
        database.execute("COMMIT")
    partial.replace(path)


def compact(path: Path) -> None:
    """Writes the catalogue anew, so that nothing deleted lingers in an unused part of it."""
    with _connected(path) as database:
        database.execute("VACUUM")


@contextmanager
def opened(path: Path, *, writing: bool = False) -> Iterator["Catalogue"]:
    """One transaction. While one reads, nobody else's changes take effect."""
    if not path.is_file():  # SQLite would make it
        raise UserError(f"{path.parent} is not an index. Make one with `tbps index FOLDER --out {path.parent}`.")
    with _connected(path) as database:
        database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
        header = json.loads(database.execute("SELECT json FROM about").fetchone()[0])
        if (version := header["format_version"]) in old_formats.QUERIES:
            header = old_formats.todays_header(header) | {"format_version": FORMAT_VERSION}
            if writing:
                old_formats.convert(database, version, SCHEMA, header)
            else:
                old_formats.show_as_today(database, version)
        elif version != FORMAT_VERSION:
            raise UserError(f"{path.parent} has format version {version}, which needs a newer tbps.")
        yield Catalogue(database, header)
        if writing:
            database.execute("UPDATE counters SET revision = revision + 1")
            database.execute("COMMIT")


class Catalogue:
    """The tables, within a transaction."""

    def __init__(self, database: sqlite3.Connection, header: Plain) -> None:
        self._database, self.header = database, header
        self._next, self.rows, self.revision = database.execute("SELECT * FROM counters").fetchone()

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._database.execute(query, values)]

    def _files(self, condition: str, *values: object) -> list[File]:
        return [File(*row) for row in self._database.execute(f"SELECT {FILE} FROM files WHERE {condition}", values)]

    def _ids(self, names: Iterable[bytes]) -> str:
        return json.dumps([one for name in names for one in self._column("SELECT id FROM files WHERE name = ?", name)])

    # Files

    def files(self, bounds: Bounds, most: int, *, with_problem: bool = False) -> list[File]:
        """The first files with such names."""
        return self._files(f"{WITHIN} AND (problem != '' OR NOT ?) ORDER BY name LIMIT ?", *bounds, with_problem, most)

    def files_of_size(self, sizes: Collection[int]) -> list[File]:
        """The files that have any of these sizes."""
        return self._files(f"size {ANY_OF}", json.dumps(list(sizes)))

    def files_ending(self, after: float, before: float) -> list[File]:
        """The videos that end between these times with someone in sight."""
        return self._files("ending IS NOT NULL AND taken + length BETWEEN ? AND ?", after, before)

    def guessed_file(self) -> bytes | None:
        """The name of one file whose time is a guess."""
        return next(iter(self._column("SELECT name FROM files WHERE time_source = 'guess' LIMIT 1")), None)

    def first_in_a_folder(self, bounds: Bounds) -> bytes | None:
        """The first such name that has a slash."""
        query = f"SELECT name FROM files WHERE {WITHIN} AND instr(name, x'2f') ORDER BY name LIMIT 1"
        return next(iter(self._column(query, *bounds)), None)

    def names_of_rows(self, rows: Sequence[int]) -> set[bytes]:
        """The files of the sightings in these rows."""
        return set(self._column(f"SELECT name FROM sightings JOIN files ON file = id WHERE row {ANY_OF}", str(rows)))

    # Sightings

    def vacant_rows(self) -> list[int]:
        """The rows that later sightings will take."""
        return self._column("SELECT row FROM vacant")

    def rows_of(self, numbers: Sequence[int]) -> dict[int, int]:
        """The row of each of these sightings that is there."""
        query = f"SELECT number, row FROM sightings WHERE number {ANY_OF}"
        return dict(self._database.execute(query, [json.dumps(list(numbers))]))

    def in_rows(self, root: Path, rows: Sequence[int]) -> dict[int, Match]:
        """The sightings in these rows, by row. Their paths start from `root`."""
        return self._matches(root, f"row {ANY_OF}", json.dumps(list(rows)))

    def in_files(self, root: Path, names: Iterable[bytes]) -> list[Match]:
        """The sightings in these files."""
        return list(self._matches(root, f"file {ANY_OF}", self._ids(names)).values())

    def of_track(self, root: Path, number: int) -> list[Match]:
        """The sighting with this number, and the others of its track."""
        found = list(self._matches(root, "number = ?", number).values())
        if found and found[0].track is not None:
            return list(self._matches(root, "track = ?", found[0].track).values())
        return found

    def _matches(self, root: Path, condition: str, value: object) -> dict[int, Match]:
        columns, both = f"row, number, track, place, start, end, {FILE}", "sightings CROSS JOIN files ON file = id"
        found = self._database.execute(f"SELECT {columns} FROM {both} WHERE {condition}", [value]).fetchall()
        query = f"SELECT track, min(taken + start), max(taken + end) FROM {both} WHERE track {ANY_OF} GROUP BY track"
        tracks = list({track for _, _, track, *_ in found} - {None})
        spans = self._database.execute(query, [json.dumps(tracks)]) if tracks else []
        seen = {track: (local_time(first), local_time(last)) for track, first, last in spans}
        matches = {}
        for row, number, track, place, start, end, *record in sorted(found, key=lambda one: one[1]):
            file, sighting = File(*record), Sighting.from_text(place)
            path = str(root / os.fsdecode(file.name))
            matches[row] = Match(path, 0.0, number, file, sighting, track, start, end, *seen.get(track, ()))
        return matches

    # What filters need

    def times(self) -> sqlite3.Cursor:
        """Each sighting's row, file and person, then its time and its track's span, in the order of the names."""
        times = ", ".join(f"taken + coalesce({column}, 0)" for column in ("time", "start", "end"))
        return self._database.execute(
            f"SELECT row, file, coalesce(track, number), {times} FROM {BY_NAME} ORDER BY name"
        )

    def outer_files(self, bounds: Bounds) -> list[int]:
        """The ids of the first and the last such file in which anyone was found."""
        query = f"SELECT file FROM {BY_NAME} WHERE {WITHIN} ORDER BY name {{}} LIMIT 1"
        return [file for order in ("ASC", "DESC") for file in self._column(query.format(order), *bounds)]

    def files_below_any(self, folder: bytes) -> list[int]:
        """The ids of the files below an inner folder of this name."""
        return self._column("SELECT id FROM files WHERE instr(name, ?)", b"/" + folder + b"/")

    # Erasures

    def erasures(self) -> list[Erasure]:
        """All of them."""
        return [
            Erasure(name, content, pixels, frame, box and as_box(json.loads(box)), region and json.loads(region), *rest)
            for name, content, pixels, frame, box, region, *rest in self._database.execute("SELECT * FROM erasures")
        ]

    def add_erasures(self, erasures: Iterable[Erasure]) -> None:
        """Adds these."""
        rows = ([json.dumps(x) if isinstance(x, tuple | list) else x for x in vars(one).values()] for one in erasures)
        self._database.executemany("INSERT INTO erasures VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    # Changes

    def write_header(self, header: Plain) -> None:
        """Changes these keys of the header."""
        self.header |= header
        self._database.execute("UPDATE about SET json = ?", [json.dumps(self.header)])

    def add(self, entries: Sequence[Entry]) -> list[int]:
        """Numbers the entries' sightings, and gives the rows that they have taken."""
        records = []
        for file, tracks in entries:
            values = self._column("SELECT id FROM files WHERE name = ?", file.name) or [None]
            query = f"INSERT OR REPLACE INTO files VALUES (?, {FILE_VALUES})"
            file_id = self._database.execute(query, [*values, *vars(file).values()]).lastrowid
            for track in tracks:
                first = self._next if track.continues is None else track.continues
                for one in track.sightings:
                    place = one.as_text()
                    timed = (first, place, one.time, track.start, track.end) if one.mark else (None, place, *[None] * 3)
                    records.append((self._next, file_id, *timed))
                    self._next += 1
        rows = self._column("SELECT row FROM vacant LIMIT ?", len(records))
        self._database.execute(f"DELETE FROM vacant WHERE row {ANY_OF}", [json.dumps(rows)])
        new_rows = range(self.rows, self.rows + len(records) - len(rows))
        rows, self.rows = [*rows, *new_rows], new_rows.stop
        self._database.executemany(
            "INSERT INTO sightings VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            ((row, *record) for row, record in zip(rows, records, strict=True)),
        )
        self._database.execute("UPDATE counters SET next = ?, rows = ?", [self._next, self.rows])
        return rows

    def replace_files(self, files: dict[bytes, File]) -> None:
        """Gives the files of these names new records. They may take each other's names."""
        ids = {name: self._column("SELECT id FROM files WHERE name = ?", name)[0] for name in files}
        self._database.execute(f"DELETE FROM files WHERE id {ANY_OF}", [json.dumps(list(ids.values()))])
        records = ([ids[name], *vars(file).values()] for name, file in files.items())
        self._database.executemany(f"INSERT INTO files VALUES (?, {FILE_VALUES})", records)

    def remove(self, names: Iterable[bytes], numbers: Collection[int] = ()) -> None:
        """Removes these files with their sightings, and these other sightings. Their rows become vacant."""
        files = self._ids(names)
        for column, values in (("file", files), ("number", json.dumps(list(numbers)))):
            self._database.execute(f"INSERT INTO vacant SELECT row FROM sightings WHERE {column} {ANY_OF}", [values])
            self._database.execute(f"DELETE FROM sightings WHERE {column} {ANY_OF}", [values])
        self._database.execute(f"DELETE FROM files WHERE id {ANY_OF}", [files])

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        """Removes the earlier sightings, and the trackers' states that may describe their people. The files stay."""
        run, expired = self._database.execute, "sightings JOIN files ON file = id WHERE taken + coalesce(time, 0) < ?"
        names = set(self._column(f"SELECT DISTINCT name FROM {expired}", before))
        count = run(f"INSERT INTO vacant SELECT row FROM {expired}", [before]).rowcount
        run("DELETE FROM sightings WHERE row IN (SELECT row FROM vacant)")
        run("UPDATE files SET ending = NULL WHERE ending IS NOT NULL AND taken + length < ?", [before])
        run(f"UPDATE files SET progress = NULL WHERE json_type(progress, '$.{KEPT}') NOTNULL AND taken < ?", [before])
        return count, names

    def shorten(self, rows: int) -> None:
        """Gives up the rows from this one on, which must be vacant."""
        self._database.execute("DELETE FROM vacant WHERE row >= ?", [rows])
        self._database.execute("UPDATE counters SET rows = ?", [rows])
