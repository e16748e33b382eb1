"""The database of an index: its tables, connections and locks. No message about it ever holds the password."""

import json
import math
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import psycopg
from pgvector.psycopg import register_vector
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tbps.search.records import IndexInfo
from tbps.search.stores.store import Sql, StoreAway, StoreError
from tbps.utils import UserError, check_format, first_line

FORMAT_VERSION = 2  # it has the tables of format 1, whose sightings had no `Appearance`
# `changed` and `erased` are revisions. Traces may be left on the disk until `scrubbed` has caught up with them.
# The planner's statistics hold sample values, which would outlive `forget`, so the personal columns have none.
# In a database that is published for replication, a table's rows can change only if it has a key.
TABLES = """
CREATE TABLE header (format_version int, id text PRIMARY KEY, about text, next bigint DEFAULT 0, items bigint DEFAULT 0,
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
ALTER TABLE erasures REPLICA IDENTITY FULL;
CREATE TABLE model_files (name text, part int, content bytea, PRIMARY KEY (name, part));
ALTER TABLE model_files ALTER content SET STORAGE EXTERNAL;
ALTER TABLE sightings ALTER embedding SET STORAGE MAIN, ALTER embedding SET STATISTICS 0, ALTER place SET STATISTICS 0,
    ALTER other_features SET STATISTICS 0;
ALTER TABLE cells ALTER centre SET STORAGE MAIN, ALTER centre SET STATISTICS 0;
ALTER TABLE files ALTER name SET STATISTICS 0, ALTER progress SET STATISTICS 0, ALTER ending SET STATISTICS 0;
ALTER TABLE folders ALTER name SET STATISTICS 0, ALTER camera SET STATISTICS 0;
"""

# An advisory lock has two keys. The first is one of these spaces, and the second a source's id or one of the rest.
LOCK_SPACE = 0x74627073  # "tbps"
QUEUE_SPACE = LOCK_SPACE + 1
WHOLE_INDEX = 0
CREATING = -1
SORTING = -2
# Whoever wants a lock alone first joins its queue, which is a second lock. Meanwhile, nobody gets a share of it.
EXCLUSIVE_LOCK = "SELECT pg_try_advisory_lock_shared({queue}, {key}) AND pg_try_advisory_lock({lock}, {key})"
SHARED_LOCK = "SELECT pg_try_advisory_xact_lock({queue}, {key}) AND pg_try_advisory_lock_shared({lock}, {key})"
MOST_CONNECTIONS = 8  # of one process, so that many clients wait here and do not use up the server's
CLIENT_OPTIONS = {"connect_timeout": "10", "keepalives_idle": "30", "application_name": "tbps"}
# The queries are too short for compiling or for workers to pay. A machine that has died must not keep its locks.
# A rewrite may take minutes, and writers have to see each other's changes, whatever the server's defaults are.
SESSION = """
SELECT set_config(name, '0', false) FROM pg_settings WHERE name ~ '^(statement|lock|transaction|idle.*session)_timeout';
SET client_encoding = 'UTF8'; SET jit = off; SET max_parallel_workers_per_gather = 0; SET tcp_keepalives_idle = 60;
SET default_transaction_isolation = 'read committed'
"""
PROCESS = "SELECT pg_backend_pid()"
OTHER_OWNER = "SELECT tableowner FROM pg_tables WHERE schemaname = 'tbps' AND NOT pg_has_role(tableowner, 'USAGE')"


class Connection(psycopg.Connection[tuple[Any, ...]], Sql):
    """Psycopg's connection, which also takes locks. In a query, `%b` is a `?` whose value is sent in binary."""

    def run(self, query: str, *values: object) -> psycopg.Cursor[Any]:
        return self.execute(query.replace("IN ?", "= ANY(?)").replace("?", "%s"), values)

    def __del__(self, *_: object) -> None:
        """Spares an idle connection psycopg's warning. It is closed all the same, though not by a forked worker."""

    def wait_until(self, query: str, *values: object, seconds: float, otherwise: Exception) -> None:
        """Repeats a query until it gives true. It polls, as a query that waits keeps erased rows alive."""
        deadline = time.monotonic() + seconds
        while not self.value(query, *values):
            if time.monotonic() > deadline:
                raise otherwise
            time.sleep(0.05)

    def take_lock(self, key: int, seconds: float = math.inf, *, shared: bool = False) -> None:
        """Takes an advisory lock until the session ends."""
        attempt = (SHARED_LOCK if shared else EXCLUSIVE_LOCK).format(lock=LOCK_SPACE, queue=QUEUE_SPACE, key=key)
        self.wait_until(attempt, seconds=seconds, otherwise=psycopg.errors.LockNotAvailable())

    def use_pgvector(self) -> None:
        """Makes the tables and pgvector's types known by their bare names. With no index, there may be no pgvector."""
        if schema := self.value("SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"):
            self.execute(f"SELECT NULL::{schema}.vector; SET search_path = tbps, {schema}")  # the cast tests our rights
            register_vector(self)


class Database:
    """Hands out connections. It keeps the idle ones, and replaces those that a restart of the server has broken."""

    def __init__(self, url: str) -> None:
        self._conninfo = _conninfo(url)
        self._idle: list[Connection] = []
        self._turns = threading.BoundedSemaphore(MOST_CONNECTIONS)
        self._writer: Connection | None = None
        self._writer_lock = threading.RLock()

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
            cause = f"Cannot use the index {self}: {first_line(error).rstrip('.')}."
            if isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(("08", "57P")):
                raise StoreAway(f"{cause} Check that the server is running and lets you in.") from None
            raise StoreError(f"{cause} {error.diag.message_hint or ''}".strip()) from None

    def _connect(self) -> Connection:
        connection = Connection.connect(self._conninfo, autocommit=True, prepare_threshold=None)
        if self._shares_its_session(connection):
            raise UserError(f"{self} is behind a pooler in transaction mode, which mixes up locks. Use session mode.")
        connection.execute(SESSION)
        connection.use_pgvector()
        return connection

    def _shares_its_session(self, connection: Connection) -> bool:
        """Says whether a pooler moves this connection to other server processes, or lends its process to others."""
        process = connection.value(PROCESS)
        if process == connection.info.backend_pid:  # a pooler makes this number up
            return False
        with Connection.connect(self._conninfo, autocommit=True, prepare_threshold=None) as other:
            return any(connection.value(PROCESS) != process or other.value(PROCESS) == process for _ in range(5))

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Opens one transaction, which sees the index as it was at its start."""
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        with self._turns, self._explained():
            try:
                (connection := self._idle.pop()).execute(begin)
            except (IndexError, psycopg.OperationalError):  # none is idle, or that one is broken
                (connection := self._connect()).execute(begin)
            try:
                yield connection
                connection.execute("COMMIT")
            except BaseException:
                connection.close()
                raise
            if connection.adapters.types.get("halfvec"):  # or it was made before pgvector was there
                self._idle.append(connection)

    @contextmanager
    def session(self) -> Iterator[Connection]:
        """Opens the connection for changes. Inner sessions share it, so nothing is written without its locks."""
        with self._explained():
            if self._writer:
                yield self._writer
                return
            self._writer = connection = self._connect()
            try:
                if owner := connection.value(OTHER_OWNER):
                    raise UserError(f"Only its tables' owner can change {self}. Connect as {owner}, or join that role.")
                yield connection
            finally:
                self._writer = None
                connection.close()

    @contextmanager
    def writing(self, *, erasing: bool = False) -> Iterator[Connection]:
        """Opens one transaction for changes. Writers take turns at the header's row, and each gets a new revision."""
        with self._writer_lock, self.session() as connection, connection.transaction():
            erased = "revision + 1" if erasing else "erased"
            query = f"UPDATE header SET revision = revision + 1, erased = {erased}, format_version = ?"
            connection.run(query, FORMAT_VERSION)
            yield connection

    def has_index(self) -> bool:
        """Says whether the tables are there, and refuses those of a newer format."""
        with self.reading() as connection:
            # `to_regclass` would also find a table that is newer than this transaction, which then sees it empty.
            if not connection.value("SELECT 1 FROM pg_tables WHERE schemaname = 'tbps' AND tablename = 'header'"):
                return False
            check_format(self, connection.value("SELECT format_version FROM tbps.header"), FORMAT_VERSION)
        return True

    def create_index(self, info: IndexInfo) -> None:
        """Makes the tables, unless another process has just done so."""
        with self.session() as connection:
            connection.take_lock(CREATING)
            if self.has_index():
                return
            connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
            connection.use_pgvector()
            if connection.info.server_version < 13_00_00 or not connection.adapters.types.get("halfvec"):
                raise UserError(f"{self} is too old. An index needs at least PostgreSQL 13 and pgvector 0.7.")
            with connection.transaction():
                if not connection.value("SELECT to_regnamespace('tbps')"):  # IF NOT EXISTS would need more rights
                    connection.execute("CREATE SCHEMA tbps")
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
