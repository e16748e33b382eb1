"""Connections, transactions and locks. Every failure becomes one message, which never holds the password."""

import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from pgvector.psycopg import register_vector
from psycopg.conninfo import conninfo_to_dict

from tbps.search.stores.store import StoreError
from tbps.utils.errors import UserError, first_line

Connection = psycopg.Connection[tuple[Any, ...]]

MOST_CONNECTIONS = 8  # of one process, so that many clients wait here and do not use up the server's
REWRITE_WAIT = 5  # seconds
LOCK_SPACE = 0x74627073  # "tbps", the first key of every advisory lock
CLIENT_OPTIONS: dict[str, Any] = {"connect_timeout": 10, "keepalives_idle": 30, "application_name": "tbps"}
# The queries are too short for compiling or for workers to pay. A machine that has died must not keep its locks.
SESSION = (
    "SELECT set_config('search_path', 'tbps,' || current_setting('search_path'), false);"
    "SET client_encoding = 'UTF8'; SET jit = off; SET max_parallel_workers_per_gather = 0; SET tcp_keepalives_idle = 60"
)


def _options(url: str) -> dict[str, Any]:
    """A URL that could be split in the wrong place is refused, or a part of its password would be shown as the host."""
    rest = re.sub(r"^[^:]*:/?/?", "", url.strip())
    with suppress(psycopg.Error):
        if not re.search(r"[@/?#].*@", rest):
            return CLIENT_OPTIONS | conninfo_to_dict(f"postgresql://{rest}")
    raise UserError(
        "The database's URL cannot be read. Write it as postgresql://USER@HOST:PORT/DATABASE, and give the password in "
        "PGPASSWORD. Within a URL, @ / ? # and % have to be written as %40 %2F %3F %23 and %25."
    )


def _close_all(idle: list[Connection], owner: int) -> None:
    for connection in idle if os.getpid() == owner else ():  # a forked worker shares its parent's sockets
        connection.close()


class Database:
    """Keeps its idle connections, and replaces those that a restart of the server has broken."""

    def __init__(self, url: str) -> None:
        self._options, self._idle = _options(url), list[Connection]()
        self._turns, self._writer_lock = threading.BoundedSemaphore(MOST_CONNECTIONS), threading.RLock()
        self._writer: Connection | None = None
        weakref.finalize(self, _close_all, self._idle, os.getpid())

    def __str__(self) -> str:
        host, port, name = (self._options.get(key, "") for key in ("host", "port", "dbname"))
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
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
        connection.execute(SESSION)
        with suppress(psycopg.ProgrammingError):  # a database with no index may not have pgvector yet
            register_vector(connection)
        return connection

    def _begun(self, begin: str) -> Connection:
        with suppress(IndexError):
            while True:
                with suppress(psycopg.OperationalError):
                    (connection := self._idle.pop()).execute(begin)
                    return connection
        (connection := self._connect()).execute(begin)
        return connection

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """One transaction, which sees the index as it was at its start."""
        with self._turns, self._explained():
            connection = self._begun("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            try:
                yield connection
                connection.execute("COMMIT")
            except BaseException:
                connection.close()
                raise
            if connection.adapters.types.get("halfvec"):
                self._idle.append(connection)
            else:
                connection.close()

    @contextmanager
    def session(self) -> Iterator[Connection]:
        """The connection for changes. Within an outer session it is the same one, so nothing is written once that
        has lost its locks.
        """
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
        """One transaction. Writers take turns at the header's row, and each gets a new revision."""
        with self._writer_lock, self.session() as connection, connection.transaction():
            connection.execute("UPDATE header SET revision = revision + 1")
            yield connection


def lock(connection: Connection, key: int, seconds: int, *, shared: bool = False) -> None:
    """Takes an advisory lock until the session ends. With 0 seconds, it waits however long that takes."""
    with connection.transaction():
        connection.execute("SELECT set_config('lock_timeout', %s, true)", [f"{seconds}s"])
        function = "pg_advisory_lock_shared" if shared else "pg_advisory_lock"
        connection.execute(f"SELECT {function}(%s::int, %s::int)", [LOCK_SPACE, key])


def rewrite(connection: Connection, table: str, index: str) -> None:
    """Writes a table's living rows into new files. It does not wait long for its turn, as searches queue behind it."""
    try:
        with connection.transaction():
            connection.execute(f"SET LOCAL lock_timeout = '{REWRITE_WAIT}s'; CLUSTER {table} USING {index}")
    except psycopg.errors.LockNotAvailable:
        raise StoreError("A long transaction, such as a backup, is using the database's tables") from None


def column(connection: Connection, query: str, *values: object) -> list[Any]:
    """The first value of each row."""
    return [row[0] for row in connection.execute(query, values)]


def value(connection: Connection, query: str, *values: object) -> Any:
    """The first value of the first row, or None."""
    return next(iter(column(connection, query, *values)), None)
