"""Opens the catalogues of formats 1 and 2 as those of format 3. No other file knows their tables."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from tbps.footage.video import Video, is_video
from tbps.search.records import CatalogueHeader
from tbps.utils import Plain, UnreadableVideo

IS_GUESS = "taken IS NULL OR abs(taken - modified / 1e9) < 1e-6"
# For each of today's tables, a query of the earlier ones. `{old}` stands before their names.
QUERIES = {
    1: {  # it had the one table images (row, name, size, modified), in which a vacant row had no name
        "files": "SELECT row AS id, name, size, modified, NULL AS stamp, NULL AS digest, modified / 1e9 AS taken,"
        " 'guess' AS time_source, NULL AS length, NULL AS progress, NULL AS ending, '' AS problem, 0 AS is_held_back"
        " FROM {old}images WHERE name IS NOT NULL",
        "sightings": "SELECT row, row AS number, row AS file, NULL AS track, NULL AS place, NULL AS time,"
        " NULL AS start, NULL AS end FROM {old}images WHERE name IS NOT NULL",
        "vacant": "SELECT row FROM {old}images WHERE name IS NULL",
        "counters": "SELECT rows AS next, rows, 0 AS revision"
        " FROM (SELECT coalesce((SELECT max(row) FROM {old}images) + 1, 0) AS rows)",
        "erasures": "SELECT NULL AS name, NULL AS content, NULL AS pixels, NULL AS frame, NULL AS box, NULL AS region,"
        " NULL AS look, NULL AS whole_file, NULL AS number, NULL AS person WHERE 0",
    },
    2: {
        "files": "SELECT id, name, size, modified, NULL AS stamp, digest, coalesce(taken, modified / 1e9) AS taken,"
        f" CASE WHEN {IS_GUESS} THEN 'guess' ELSE 'tag' END AS time_source, NULL AS length, progress, NULL AS ending,"
        " coalesce(damage, '') AS problem, 0 AS is_held_back FROM {old}files",
        "sightings": "SELECT * FROM {old}items WHERE file IS NOT NULL",
        "vacant": "SELECT row FROM {old}items WHERE file IS NULL",
        "counters": "SELECT next, coalesce((SELECT max(row) FROM {old}items) + 1, 0) AS rows, revision"
        " FROM {old}numbers",
        "erasures": "SELECT name, digest AS content, pixels, frame, box, NULL AS region, NULL AS look,"
        " box IS NULL AS whole_file, NULL AS number, NULL AS person FROM {old}forgotten",
    },
}
TABLES = {1: ("images",), 2: ("files", "items", "numbers", "forgotten")}
MODEL_KEYS = ("fingerprint", "tokenizer", "shapes", "settings")


def upgrade(database: sqlite3.Connection, old: Plain, schema: tuple[str, ...], *, for_good: bool) -> CatalogueHeader:
    """Gives an earlier catalogue today's tables, and turns its `old` header into today's.

    They are views that end with the connection, so that a search never changes an index. `for_good`, the tables are
    converted within the open transaction, so that an interruption leaves them as they were.
    """
    version = old["format_version"]
    model = {"origin": old["model"], **{key: old.get(key) for key in MODEL_KEYS}}
    info = {"images": old["images"], "model": model, "detection": old.get("detection")}
    header = CatalogueHeader(id=old.get("id", ""), folder=old["folder"], edition=0, about=info, format_version=3)
    if not for_good:
        for table, query in QUERIES[version].items():
            database.execute(f"CREATE TEMP VIEW {table} AS {query.format(old='main.')}")
        return header
    for table in TABLES[version]:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for statement in schema:
        database.execute(statement)
    for table, query in QUERIES[version].items():
        database.execute(f"INSERT INTO {table} {query.format(old='old_')}")
    for table in TABLES[version]:
        database.execute(f"DROP TABLE old_{table}")
    return header


def was_misread(path: Path) -> bool:
    """Says whether format 2 saw this video otherwise than a player shows it, so that it has to be scanned again."""
    if is_video(path.name):
        with suppress(UnreadableVideo), Video(path) as video:
            return not video.is_only_turned()
    return False
