"""Shows the catalogue of an earlier release as one of today's. No other file knows those formats."""

import json
import sqlite3

from tbps.utils.aliases import Plain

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


def todays_header(header: Plain) -> Plain:
    """The content of an earlier `about` table, with today's keys."""
    model = {"origin": header["model"], **{key: header.get(key) for key in MODEL_KEYS}}
    about = {"images": header["images"], "model": model, "detection": header.get("detection")}
    return {"id": header.get("id", ""), "folder": header["folder"], "edition": 0, "about": about}


def show_as_today(database: sqlite3.Connection, version: int) -> None:
    """Adds views that last only for this connection, so that a search never changes an index."""
    for table, query in QUERIES[version].items():
        database.execute(f"CREATE TEMP VIEW {table} AS {query.format(old='main.')}")


def convert(database: sqlite3.Connection, version: int, schema: tuple[str, ...], header: Plain) -> None:
    """Converts the tables within the open transaction, so an interruption leaves them as they were."""
    for table in TABLES[version]:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for statement in schema:
        database.execute(statement)
    for table, query in QUERIES[version].items():
        database.execute(f"INSERT INTO {table} {query.format(old='old_')}")
    for table in TABLES[version]:
        database.execute(f"DROP TABLE old_{table}")
    database.execute("UPDATE about SET json = ?", [json.dumps(header)])
