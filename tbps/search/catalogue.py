"""The SQLite catalogue of an index: its tables, and those of format 1 seen as the same."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tbps.errors import UserError

FORMAT_VERSION = 2
CATALOGUE = "catalogue.sqlite"

TABLES = (
    # `taken` is in seconds since 1970. `progress` is set while a video is only partly scanned.
    "CREATE TABLE files (id INTEGER PRIMARY KEY, name BLOB UNIQUE, size INT, modified INT, digest INT, taken REAL,"
    " progress TEXT, damage TEXT)",
    # A row with no file is vacant. `place` is the JSON of the box and the frame; the times are seconds into a video.
    "CREATE TABLE items (row INTEGER PRIMARY KEY, number INT UNIQUE, file INT, track INT, place TEXT, time REAL,"
    " start REAL, end REAL)",
    "CREATE INDEX items_of_file ON items (file, track)",
    "CREATE INDEX files_by_digest ON files (digest)",
    "CREATE TABLE numbers (next INT, revision INT)",  # the latter counts the changes to the catalogue
    "CREATE TABLE forgotten (name INT, digest INT, pixels INT, frame INT, box TEXT)",  # see `Exclusion`
)
# Format 1 had the one table images (row, name, size, modified), in which a vacant row had no name.
FROM_FORMAT_1 = {
    "files": "SELECT row AS id, name, size, modified, NULL AS digest, NULL AS taken, NULL AS progress, NULL AS damage"
    " FROM images WHERE name IS NOT NULL",
    "items": "SELECT row, CASE WHEN name IS NOT NULL THEN row END AS number, CASE WHEN name IS NOT NULL THEN row END"
    " AS file, NULL AS track, NULL AS place, NULL AS time, NULL AS start, NULL AS end FROM images",
    "numbers": "SELECT coalesce(max(row) + 1, 0) AS next, 0 AS revision FROM images",
}


@contextmanager
def _connection(file: Path, mode: str = "rw") -> Iterator[sqlite3.Connection]:
    try:
        address = f"{file.absolute().as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, timeout=30, isolation_level=None, uri=True)) as catalogue:
            catalogue.execute("PRAGMA secure_delete = ON")
            yield catalogue
    except sqlite3.Error as error:
        fix = "Check the free space and the permissions. If it is damaged, make it again."
        raise UserError(f"Cannot use the index {file.parent}: {error}. {fix}") from None


def create(file: Path, about: dict[str, Any]) -> None:
    """Writes an empty catalogue, whole or not at all."""
    partial = file.with_name(f".{file.name}.partial")
    partial.unlink(missing_ok=True)
    with _connection(partial, "rwc") as catalogue:
        for statement in ("BEGIN", "CREATE TABLE about (json TEXT)", *TABLES, "INSERT INTO numbers VALUES (0, 0)"):
            catalogue.execute(statement)
        catalogue.execute("INSERT INTO about VALUES (?)", [json.dumps(about | {"format_version": FORMAT_VERSION})])
        catalogue.execute("COMMIT")
    partial.replace(file)


def read_about(catalogue: sqlite3.Connection) -> dict[str, Any]:
    """What the index records about its images and its model."""
    return json.loads(catalogue.execute("SELECT json FROM about").fetchone()[0])


def is_format_1(catalogue: sqlite3.Connection) -> bool:
    """Whether the first release wrote it, and nothing has changed it since."""
    return bool(catalogue.execute("SELECT 1 FROM sqlite_master WHERE name = 'images'").fetchone())


@contextmanager
def reading(file: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view. Format 1 is read through temporary views, so a search never changes an index."""
    with _connection(file) as catalogue:
        catalogue.execute("BEGIN")
        if is_format_1(catalogue):
            for name, query in FROM_FORMAT_1.items():
                catalogue.execute(f"CREATE TEMP VIEW {name} AS {query}")
        yield catalogue


@contextmanager
def writing(file: Path) -> Iterator[sqlite3.Connection]:
    """One transaction. Format 1 is migrated within it, so an interruption leaves the index as it was."""
    with _connection(file) as catalogue:
        catalogue.execute("BEGIN IMMEDIATE")
        if is_format_1(catalogue):
            _migrate(catalogue)
        yield catalogue
        catalogue.execute("UPDATE numbers SET revision = revision + 1")
        catalogue.execute("COMMIT")


def _migrate(catalogue: sqlite3.Connection) -> None:
    for statement in TABLES:
        catalogue.execute(statement)
    for name, query in FROM_FORMAT_1.items():
        catalogue.execute(f"INSERT INTO {name} {query}")
    catalogue.execute("DROP TABLE images")
    about = read_about(catalogue) | {"format_version": FORMAT_VERSION}
    catalogue.execute("UPDATE about SET json = ?", [json.dumps(about)])


def compact(file: Path) -> None:
    """Writes the catalogue anew, so that nothing deleted lingers in an unused part of it."""
    with _connection(file) as catalogue:
        catalogue.execute("VACUUM")
