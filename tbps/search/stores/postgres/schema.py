"""The tables. Sightings lie in blocks of consecutive numbers, so that erasing one rewrites only its own block."""

import uuid
from collections.abc import Iterable

import psycopg

from tbps.search.stores.postgres.database import Connection, Database, lock, value
from tbps.utils.errors import UserError, first_line

FORMAT_VERSION = 1
BLOCK = 2**17
WHOLE_INDEX, CREATING, SORTING = 0, -1, -2  # keys of locks. A positive one is a source's id
# `changed` and `erased` are revisions. Traces may be left on the disk until `scrubbed` has caught up with them.
TABLES = """
CREATE SCHEMA IF NOT EXISTS tbps;
CREATE TABLE header (format_version int, id text, about text, next bigint DEFAULT 0, items bigint DEFAULT 0,
    revision bigint DEFAULT 0, erased bigint DEFAULT 0, scrubbed bigint DEFAULT 0, model_saved float8);
CREATE TABLE sources (id serial PRIMARY KEY, host text, root bytea, about text);
CREATE TABLE folders (id serial PRIMARY KEY, source int, name bytea, camera text, UNIQUE (source, name));
CREATE TABLE files (id bigserial PRIMARY KEY, source int, folder int, name bytea, size bigint, modified bigint,
    stamp bigint, digest bigint, taken float8, time_source text, length float8, progress text, ending text,
    problem text, is_held_back bool, UNIQUE (source, name));
CREATE INDEX ON files ((taken + length)) WHERE ending IS NOT NULL;
CREATE INDEX ON files (source) WHERE time_source = 'guess';
CREATE INDEX ON files (source) WHERE problem != '';
CREATE TABLE sightings (number bigint, file bigint, track bigint, time float8, start float8, stop float8,
    seen float8, seen_from float8, seen_to float8, folder int, cell int DEFAULT 0, embedding halfvec, place text,
    other_features bytea) PARTITION BY RANGE (number);
CREATE TABLE blocks (block int PRIMARY KEY, changed bigint DEFAULT 0, scrubbed bigint DEFAULT 0);
CREATE TABLE cells (id int PRIMARY KEY, centre halfvec);
CREATE TABLE erasures (source int, name bigint, content bigint, pixels bigint, frame bigint, box int[],
    region float8[], look bytea, whole_file bool, number bigint, person bigint);
CREATE TABLE model_files (name text, part int, content bytea, PRIMARY KEY (name, part));
ALTER TABLE model_files ALTER content SET STORAGE EXTERNAL;
ALTER TABLE sightings ALTER embedding SET STORAGE MAIN;
ALTER TABLE cells ALTER centre SET STORAGE MAIN;
"""
# A sighting repeats its file's folder and clock times, so that the first of these indexes can apply a filter alone.
# A block is attached in a second step, since that does not wait for a backup.
BLOCK_TABLE = """
CREATE TABLE {name} (LIKE sightings INCLUDING ALL);
ALTER TABLE sightings ATTACH PARTITION {name} FOR VALUES FROM ({first}) TO ({end});
CREATE INDEX {name}_by_cell ON {name} (cell, folder, seen_to, seen_from);
CREATE UNIQUE INDEX ON {name} (number);
CREATE INDEX ON {name} (file);
CREATE INDEX ON {name} (track) WHERE track IS NOT NULL;
"""
SIGHTINGS_CONTENT = ("embedding", "place", "other_features")


def has_index(database: Database) -> bool:
    """Refuses one of a newer format."""
    with database.reading() as connection:
        if not value(connection, "SELECT to_regclass('tbps.header')"):
            return False
        if (version := value(connection, "SELECT format_version FROM header")) != FORMAT_VERSION:
            raise UserError(f"{database} has format version {version}, which needs a newer tbps.")
    return True


def create(database: Database, about: str) -> None:
    """An empty index, unless another process has just made one."""
    with database.session() as connection:
        lock(connection, CREATING, 0)
        if has_index(database):
            return
        try:
            connection.execute("CREATE EXTENSION IF NOT EXISTS vector; SELECT NULL::halfvec")
        except psycopg.Error as error:
            raise UserError(
                f"{database} lacks pgvector 0.7 or newer: {first_line(error)}. "
                "Ask its administrator to install that, and to run CREATE EXTENSION vector."
            ) from None
        with connection.transaction():
            connection.execute(TABLES)
            _keep_out_of_statistics(connection, "sightings", SIGHTINGS_CONTENT)
            _keep_out_of_statistics(connection, "files", ("name", "progress", "ending"))
            _keep_out_of_statistics(connection, "folders", ("name", "camera"))
            _keep_out_of_statistics(connection, "cells", ("centre",))
            query = "INSERT INTO header (format_version, id, about) VALUES (%s, %s, %s)"
            connection.execute(query, [FORMAT_VERSION, uuid.uuid4().hex, about])


def _keep_out_of_statistics(connection: Connection, table: str, columns: Iterable[str]) -> None:
    """The planner's statistics hold sample values, which would outlive `forget`."""
    connection.execute(f"ALTER TABLE {table} " + ", ".join(f"ALTER {name} SET STATISTICS 0" for name in columns))


def block_table(block: int) -> str:
    """The name of a block's table."""
    return f"sightings_{block}"


def make_blocks(connection: Connection, numbers: Iterable[int]) -> None:
    """Makes those blocks for these sightings that do not exist yet."""
    for block in sorted({number // BLOCK for number in numbers}):
        if connection.execute("INSERT INTO blocks VALUES (%s) ON CONFLICT DO NOTHING", [block]).rowcount:
            name = block_table(block)
            connection.execute(BLOCK_TABLE.format(name=name, first=block * BLOCK, end=(block + 1) * BLOCK))
            _keep_out_of_statistics(connection, name, SIGHTINGS_CONTENT)


def note_removals(connection: Connection, numbers: Iterable[int]) -> None:
    """Marks the blocks of these sightings, to be scrubbed."""
    blocks = list({number // BLOCK for number in numbers})
    connection.execute("UPDATE blocks SET changed = (SELECT revision FROM header) WHERE block = ANY(%s)", [blocks])
