"""The SQLite file of a folder index: its tables, its transactions, and the array that filters work on."""

import json
import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from tbps.footage.names import camera_folder, camera_of
from tbps.search.records import CatalogueHeader, Filter, IndexInfo
from tbps.search.stores import legacy
from tbps.search.stores.store import Sql, StoreError, below, exactly, relative_name, unknown_place
from tbps.utils import UserError, check_format, exclusive, write_bytes

CATALOGUE = "catalogue.sqlite"
FORMAT_VERSION = 4  # it has the tables of format 3, whose sightings had no `Appearance`
SCHEMA = (
    "CREATE TABLE files (id INTEGER PRIMARY KEY, name BLOB UNIQUE, size INT, modified INT, stamp INT, digest INT,"
    " taken REAL, time_source TEXT, length REAL, progress TEXT, ending TEXT, problem TEXT, is_held_back INT)",
    "CREATE INDEX files_by_end ON files (taken + length) WHERE ending IS NOT NULL",
    "CREATE INDEX guessed_files ON files (time_source) WHERE time_source = 'guess'",
    "CREATE INDEX files_with_problem ON files (name) WHERE problem != ''",
    # `row` is that of its features. For the other columns, see `SightingRow`.
    "CREATE TABLE sightings (row INTEGER PRIMARY KEY, number INT UNIQUE, file INT, track INT, place TEXT, time REAL,"
    " start REAL, end REAL)",
    "CREATE INDEX sightings_of_file ON sightings (file)",
    "CREATE INDEX sightings_of_track ON sightings (track) WHERE track IS NOT NULL",
    "CREATE TABLE vacant (row INTEGER PRIMARY KEY)",  # the rows that later sightings will take
    "CREATE TABLE counters (next INT, rows INT, revision INT)",  # the next number, and how often it has been changed
    "CREATE TABLE erasures (name INT, content INT, pixels INT, frame INT, box TEXT, region TEXT, look BLOB,"
    " whole_file INT, number INT, person INT)",
)
# A cross join makes SQLite go through the files first, and so in the order of their names.
BY_NAME = "files CROSS JOIN sightings ON file = id"
FILTER_TABLE = [("row", "<i8"), ("file", "<i8"), ("person", "<i8"), ("time", "<f8"), ("start", "<f8"), ("end", "<f8")]
FILTER_TIMES = "taken + coalesce(time, 0), taken + coalesce(start, 0), taken + coalesce(end, 0)"
FILTER_QUERY = f"SELECT row, file, coalesce(track, number), {FILTER_TIMES} FROM {BY_NAME} ORDER BY name"
NAMED_FILES = "SELECT id, name FROM files WHERE name >= ? AND name < ?"
YEARS = (b"198", b"21")  # the name of a date's folder lies between these. A camera may have a folder in each date's
LISTED_CAMERAS = 2000


@contextmanager
def connected(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens a catalogue's file, and turns SQLite's errors into a `StoreError`."""
    try:
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
            database.execute("PRAGMA secure_delete = ON")
            database.create_function("from_hex", 1, bytes.fromhex)
            yield database
    except sqlite3.Error as error:
        fix = "Check the free space and the permissions. If it is damaged, make it again."
        raise StoreError(f"Cannot use the index {path.parent}: {error}. {fix}") from None


def create_catalogue(folder: Path, info: IndexInfo) -> None:
    """Writes an empty catalogue, whole or not at all."""
    header = CatalogueHeader(
        id=uuid.uuid4().hex, edition=0, folder=str(folder.resolve()), about=asdict(info), format_version=FORMAT_VERSION
    )
    partial = folder / f".{CATALOGUE}.partial"
    partial.unlink(missing_ok=True)
    with connected(partial) as database:
        for statement in ("BEGIN", "CREATE TABLE about (json TEXT)", *SCHEMA, "INSERT INTO counters VALUES (0, 0, 0)"):
            database.execute(statement)
        database.execute("INSERT INTO about VALUES (?)", [json.dumps(header)])
        database.execute("COMMIT")
    partial.replace(folder / CATALOGUE)


@contextmanager
def transaction(folder: Path, *, writing: bool = False) -> Iterator["Catalogue"]:
    """Opens the catalogue for one transaction. While one reads, nobody else's changes take effect."""
    if not (folder / CATALOGUE).is_file():  # SQLite would make it
        raise UserError(f"{folder} is not an index. Make one with `tbps index FOLDER --out {folder}`.")
    with connected(folder / CATALOGUE) as database:
        database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
        header = json.loads(database.execute("SELECT json FROM about").fetchone()[0])
        check_format(folder, header["format_version"], FORMAT_VERSION)
        if header["format_version"] in legacy.QUERIES:
            header = legacy.upgrade(database, header, SCHEMA, for_good=writing)
        if writing and header["format_version"] < FORMAT_VERSION:
            header["format_version"] = FORMAT_VERSION
            database.execute("UPDATE about SET json = ?", [json.dumps(header)])
        yield Catalogue(folder, database, header)
        if writing:
            database.execute("UPDATE counters SET revision = revision + 1")
            database.execute("COMMIT")


class Catalogue(Sql):
    """An open transaction, with the header and the counters as they were at its start."""

    def __init__(self, folder: Path, database: sqlite3.Connection, header: CatalogueHeader) -> None:
        self.folder = folder
        self.database = database
        self.header = header
        self.edition = header["edition"]
        self.next_number, self.rows, self.revision = self.run("SELECT * FROM counters").fetchone()
        self.filter_file = folder / f".filters_{header['id']}_{self.revision}"

    def run(self, query: str, *values: object) -> sqlite3.Cursor:
        """Runs a query, in which `name IN ?` takes a list of names, and any other `IN ?` a list of numbers."""
        query = query.replace("name IN ?", "name IN (SELECT from_hex(value) FROM json_each(?))")
        query = query.replace("IN ?", "IN (SELECT value FROM json_each(?))")
        bound = [json.dumps(value, default=bytes.hex) if isinstance(value, list) else value for value in values]
        return self.database.execute(query, bound)

    def write_header(self, info: IndexInfo, edition: int) -> None:
        """Replaces the header, which also notes where the index is now."""
        self.header |= {"edition": edition, "folder": str(self.folder.resolve()), "about": asdict(info)}
        self.run("UPDATE about SET json = ?", json.dumps(self.header))

    def located(self, recorded: str) -> str:
        """Says where a recorded path is now. If it is gone, it may have been moved along with the index."""
        if Path(recorded).is_absolute() and not Path(recorded).exists():
            with suppress(ValueError):  # on another of Windows's drives, so it cannot have moved along
                if (moved := self.folder.resolve() / os.path.relpath(recorded, self.header["folder"])).exists():
                    return str(moved.resolve())
        return recorded

    def root(self) -> Path:
        """Says where the indexed folder is now."""
        return Path(self.located(self.header["about"]["images"]))

    def cameras(self) -> list[str]:
        """Lists the cameras, by jumping from the first name in each camera's folder to the next folder."""
        query = "SELECT name FROM files WHERE name >= ? AND instr(name, x'2f') ORDER BY name LIMIT 1"
        found = set[str]()
        after = b""
        while len(found) < LISTED_CAMERAS and (name := self.value(query, after)):
            found.add(camera_of(name))
            _, after = below(camera_folder(name))
        return sorted(found)


class FilterTable:
    """An array of each sighting's file and times, by name. SQLite would need seconds to filter a million rows.

    It belongs to one revision of a catalogue. The first search that needs it saves it, if it can.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        try:
            self._table = np.asarray(np.memmap(catalogue.filter_file, FILTER_TABLE, "r"))
        except (OSError, ValueError):  # there is none, or it is empty
            self._table = np.fromiter(catalogue.run(FILTER_QUERY), FILTER_TABLE)
            if catalogue.revision:  # format 1 counts none
                with suppress(UserError, OSError), exclusive(catalogue.folder, wait=False):
                    for earlier in catalogue.folder.glob(".filters_*"):
                        earlier.unlink()
                    write_bytes(catalogue.filter_file, self._table.tobytes())

    def rows(self, catalogue: Catalogue, where: Filter) -> np.ndarray:
        """Gives the rows of the sightings that pass the filter."""
        within = relative_name(catalogue.root(), where.within) if where.within else b""
        table = self._within(catalogue, within) if within else self._table
        if not where.spans:
            return table["row"]
        return table["row"][np.any([_in_span(table, *span) for span in where.spans], axis=0)]

    def _within(self, catalogue: Catalogue, name: bytes) -> np.ndarray:
        """Gives the part of the table for a camera, a top folder or a file, or else for the inner folders so named."""
        files = self._table["file"]
        below_dates = catalogue.run(f"{NAMED_FILES} AND instr(name, ?)", *YEARS, b"/" + name + b"/")
        if dated := [file for file, path in below_dates if camera_of(path) == os.fsdecode(name)]:
            return self._table[np.isin(files, dated + catalogue.column(NAMED_FILES, *below(name)))]
        for bounds in (below(name), exactly(name)):  # the table is in the order of the names, so these are slices
            query = f"SELECT file FROM {BY_NAME} WHERE name >= ? AND name < ? ORDER BY name"
            if first := catalogue.column(f"{query} LIMIT 1", *bounds):
                last = catalogue.column(f"{query} DESC LIMIT 1", *bounds)
                return self._table[np.flatnonzero(files == first[0])[0] : np.flatnonzero(files == last[0])[-1] + 1]
            if catalogue.column(f"{NAMED_FILES} LIMIT 1", *bounds):
                return self._table[:0]  # nobody was found there
        if not (inner := catalogue.column("SELECT id FROM files WHERE instr(name, ?)", b"/" + name + b"/")):
            raise unknown_place(os.fsdecode(name), catalogue.cameras())
        return self._table[np.isin(files, inner)]


def _in_span(table: np.ndarray, after: float, before: float) -> np.ndarray:
    """Marks the tracks that overlap the span. Where a track has sightings within it, only those are marked."""
    inside = (after <= table["time"]) & (table["time"] < before)
    others = np.flatnonzero(~inside & (after <= table["end"]) & (table["start"] < before))
    if len(others):
        inside[others[~np.isin(table["person"][others], table["person"][inside])]] = True
    return inside
