"""The database of an index: its tables, connections and locks. No message about it ever holds the password."""

import json
import os
import re
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import psycopg
from pgvector.psycopg import register_vector
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tbps.search.records import IndexInfo
from tbps.search.stores.store import Sql, StoreError
from tbps.utils.errors import UserError, first_line

FORMAT_VERSION = 1
# `changed` and `erased` are revisions. Traces may be left on the disk until `scrubbed` has caught up with them.
# The planner's statistics hold sample values, which would outlive `forget`, so the personal columns have none.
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
ALTER TABLE sightings ALTER embedding SET STORAGE MAIN, ALTER embedding SET STATISTICS 0, ALTER place SET STATISTICS 0,
    ALTER other_features SET STATISTICS 0;
ALTER TABLE cells ALTER centre SET STORAGE MAIN, ALTER centre SET STATISTICS 0;
ALTER TABLE files ALTER name SET STATISTICS 0, ALTER progress SET STATISTICS 0, ALTER ending SET STATISTICS 0;
ALTER TABLE folders ALTER name SET STATISTICS 0, ALTER camera SET STATISTICS 0;
"""

# An advisory lock has two keys. The first is always this one, and the second is a source's id or one of the next three.
LOCK_SPACE = 0x74627073  # "tbps"
WHOLE_INDEX = 0
CREATING = -1
SORTING = -2
MOST_CONNECTIONS = 8  # of one process, so that many clients wait here and do not use up the server's
CLIENT_OPTIONS = {"connect_timeout": "10", "keepalives_idle": "30", "application_name": "tbps"}
# The queries are too short for compiling or for workers to pay. A machine that has died must not keep its locks.
SESSION = (
    "SELECT set_config('search_path', 'tbps,' || current_setting('search_path'), false);"
    "SET client_encoding = 'UTF8'; SET jit = off; SET max_parallel_workers_per_gather = 0; SET tcp_keepalives_idle = 60"
)


class Connection(psycopg.Connection[tuple[Any, ...]], Sql):
    """Psycopg's connection, which also takes locks. In a query, `%b` is a `?` whose value is sent in binary."""

    def run(self, query: str, *values: object) -> psycopg.Cursor[Any]:
        return self.execute(query.replace("IN ?", "= ANY(?)").replace("?", "%s"), values)

    def run_many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        self.cursor().executemany(query.replace("?", "%s"), rows)

    def take_lock(self, key: int, seconds: int = 0, *, shared: bool = False) -> None:
        """Takes an advisory lock until the session ends. With 0 seconds, it waits however long that takes."""
        with self.transaction():
            self.run("SELECT set_config('lock_timeout', ?, true)", f"{seconds}s")
            function = "pg_advisory_lock_shared" if shared else "pg_advisory_lock"
            self.run(f"SELECT {function}(?::int, ?::int)", LOCK_SPACE, key)


class Database:
    """Hands out connections. It keeps the idle ones, and replaces those that a restart of the server has broken."""

    def __init__(self, url: str) -> None:
        self._conninfo = _conninfo(url)
        self._idle: list[Connection] = []
        self._turns = threading.BoundedSemaphore(MOST_CONNECTIONS)
        self._writer: Connection | None = None
        self._writer_lock = threading.RLock()
        weakref.finalize(self, _close_all, self._idle, os.getpid())

    def __str__(self) -> str:
        host, port, name = (conninfo_to_dict(self._conninfo).get(key, "") for key in ("host", "port", "dbname"))
        return f"postgresql://{host}{port and f':{port}'}/{name}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.errors.LockNotAvailable:
            raise UserError(f"Another process is writing to {self}. Wait for it, and repeat the command.") from None
        except psycopg.Error as error:
            is_away = isinstance(error, psycopg.OperationalError)
            fix = "Check that the server is running and lets you in" if is_away else "Check the database's permissions"
            cause = first_line(error).rstrip(".")
            raise StoreError(f"Cannot use the index {self}: {cause}. {fix}, and repeat the command.") from None

    def _connect(self) -> Connection:
        connection = Connection.connect(self._conninfo, autocommit=True, prepare_threshold=None)
        connection.execute(SESSION)
        with suppress(psycopg.ProgrammingError):  # a database with no index may not have pgvector yet
            register_vector(connection)
        return connection

    def _begin_reading(self) -> Connection:
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        with suppress(IndexError):  # no idle connection is left
            while True:
                with suppress(psycopg.OperationalError):  # this one is broken
                    (connection := self._idle.pop()).execute(begin)
                    return connection
        (connection := self._connect()).execute(begin)
        return connection

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Opens one transaction, which sees the index as it was at its start."""
        with self._turns, self._explained():
            connection = self._begin_reading()
            try:
                yield connection
                connection.execute("COMMIT")
            except BaseException:
                connection.close()
                raise
            if connection.adapters.types.get("halfvec"):
                self._idle.append(connection)
            else:  # it was made before pgvector was there
                connection.close()

    @contextmanager
    def session(self) -> Iterator[Connection]:
        """Opens the connection for changes. Inner sessions share it, so nothing is written without its locks."""
        with self._explained():
            if self._writer:
                yield self._writer
                return
            self._writer = connection = self._connect()
            try:
                yield connection
            finally:
                self._writer = None
                connection.close()

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Opens one transaction for changes. Writers take turns at the header's row, and each gets a new revision."""
        with self._writer_lock, self.session() as connection, connection.transaction():
            connection.execute("UPDATE header SET revision = revision + 1")
            yield connection

    def has_index(self) -> bool:
        """Says whether the tables are there, and refuses those of a newer format."""
        with self.reading() as connection:
            if not connection.value("SELECT to_regclass('tbps.header')"):
                return False
            if (version := connection.value("SELECT format_version FROM header")) != FORMAT_VERSION:
                raise UserError(f"{self} has format version {version}, which needs a newer tbps.")
        return True

    def create_index(self, info: IndexInfo) -> None:
        """Makes the tables, unless another process has just done so."""
        with self.session() as connection:
            connection.take_lock(CREATING)
            if self.has_index():
                return
            try:
                connection.execute("CREATE EXTENSION IF NOT EXISTS vector; SELECT NULL::halfvec")
            except psycopg.Error as error:
                raise UserError(
                    f"{self} lacks pgvector 0.7 or newer: {first_line(error)}. "
                    "Ask its administrator to install that, and to run CREATE EXTENSION vector."
                ) from None
            with connection.transaction():
                connection.execute(TABLES)
                query = "INSERT INTO header (format_version, id, about) VALUES (?, ?, ?)"
                connection.run(query, FORMAT_VERSION, uuid.uuid4().hex, json.dumps(asdict(info)))


def _conninfo(url: str) -> str:
    """Reads a URL. One that could be split in the wrong place is refused, or its password could pass for the host."""
    rest = re.sub(r"^[^:]*:/?/?", "", url.strip())
    with suppress(psycopg.Error):
        if not re.search(r"[@/?#].*@", rest):
            return make_conninfo("", **CLIENT_OPTIONS | conninfo_to_dict(f"postgresql://{rest}"))
    raise UserError(
        "The database's URL cannot be read. Write it as postgresql://USER@HOST:PORT/DATABASE, and give the password in "
        "PGPASSWORD. Within a URL, @ / ? # and % have to be written as %40 %2F %3F %23 and %25."
    )


def _close_all(idle: list[Connection], owner: int) -> None:
    if os.getpid() == owner:  # a forked worker shares its parent's sockets
        for connection in idle:
            connection.close()
