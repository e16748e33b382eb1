"""Compares a folder's files with an index's. They are listed in a temporary database, so memory does not grow."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from tbps.footage.files import FoundFile
from tbps.search.records import File
from tbps.utils.errors import UserError

AT_ONCE = 20_000
FOUND = "name, size, modified, stamp"
SCHEMA = (
    # `was` is the name under which the index has the same bytes, and `is_other` says that its record must change.
    f"CREATE TABLE present ({FOUND}, was, is_other DEFAULT 0, is_done DEFAULT 0, PRIMARY KEY (name)) WITHOUT ROWID",
    f"CREATE TABLE known ({FOUND}, digest, is_done, PRIMARY KEY (name)) WITHOUT ROWID",
    "CREATE TABLE unsure (name, modified, size, digest)",
)

Moves = dict[bytes, tuple[FoundFile, int]]  # by the name in the index: the file as it is now, and its digest


class Listing:
    """The files in a folder. After `compare`, it knows which of them the index has, under whatever name."""

    def __init__(self, database: sqlite3.Connection, present: Iterable[FoundFile]) -> None:
        self._database = database
        for statement in SCHEMA:
            database.execute(statement)
        database.executemany(f"INSERT INTO present ({FOUND}) VALUES (?, ?, ?, ?)", present)
        self.present, self.known = self._count("present"), 0

    def _count(self, selection: str) -> int:
        return self._database.execute(f"SELECT count(*) FROM {selection}").fetchone()[0]

    def compare(self, known: Iterable[File], digest_of: Callable[[bytes], int | None]) -> None:
        """A file whose record has changed in any way is known by its bytes. `digest_of` gives None to prevent that."""
        run = self._database.execute
        # A file that was held back is looked at again when anything about it changes.
        records = (
            (x.name, x.size, x.modified, x.stamp, 0 if x.is_held_back else x.digest, not x.is_unfinished) for x in known
        )
        self._database.executemany("INSERT INTO known VALUES (?, ?, ?, ?, ?, ?)", records)
        self.known = self._count("known")
        is_same = f"({FOUND}) = (present.name, present.size, present.modified, present.stamp)"
        run(f"UPDATE present SET (was, is_done) = (SELECT name, is_done FROM known WHERE {is_same})")
        run("DELETE FROM known WHERE name IN (SELECT was FROM present)")
        run("CREATE INDEX known_by_digest ON known (digest)")
        unsure = run("SELECT name, modified, size FROM present WHERE was IS NULL AND size IN (SELECT size FROM known)")
        self._database.executemany("INSERT INTO unsure VALUES (?, ?, ?, ?)", ((*x, digest_of(x[0])) for x in unsure))
        # The first release kept no digests, so there the time has to do.
        self._pair("name = ?1 AND size = ?3 AND (digest = ?4 OR (digest IS NULL AND modified = ?2))")
        self._pair("digest = ?4 AND size = ?3")

    def _pair(self, condition: str) -> None:
        run = self._database.execute
        for file in run("SELECT * FROM unsure WHERE digest IS NOT NULL ORDER BY name"):
            is_free = run("SELECT was IS NULL FROM present WHERE name = ?", file[:1]).fetchone()[0]
            if is_free and (same := run(f"SELECT name, is_done FROM known WHERE {condition}", file).fetchone()):
                run("UPDATE present SET was = ?, is_done = ?, is_other = 1 WHERE name = ?", (*same, file[0]))
                run("DELETE FROM known WHERE name = ?", same[:1])

    def lost(self) -> Iterator[list[bytes]]:
        """The names in the index whose bytes are no longer in the folder, in parts."""
        names = self._database.execute("SELECT name FROM known")
        while part := names.fetchmany(AT_ONCE):
            yield [name for (name,) in part]

    def grown(self) -> list[bytes]:
        """Those of the `lost` names that a larger file has now."""
        query = "SELECT name FROM known k JOIN present p USING (name) WHERE p.size > k.size AND was IS NULL"
        return [name for (name,) in self._database.execute(query)]

    def keep(self, name: bytes) -> None:
        """Counts this name no longer among the `lost`. Its file is still `to_do`."""
        self._database.execute("DELETE FROM known WHERE name = ?", [name])

    def count_gone(self) -> int:
        """How many of those names no file has any more."""
        return self._count("known WHERE name NOT IN (SELECT name FROM present)")

    def moves(self) -> Iterator[Moves]:
        """The files that were renamed, copied or touched. Those that take each other's names are in one part."""
        moved = "SELECT {} FROM present WHERE is_other AND was != name"
        is_chained = f"(was IN ({moved.format('name')}) OR name IN ({moved.format('was')}))"
        query = "SELECT was, name, p.size, p.modified, stamp, digest FROM unsure JOIN present p USING (name)"
        for condition, size in ((is_chained, self.present), (f"NOT {is_chained}", AT_ONCE)):
            rows = self._database.execute(f"{query} WHERE is_other AND {condition}")
            while part := rows.fetchmany(size or 1):
                yield {was: (FoundFile(*file), content) for was, *file, content in part}

    def read_again(self, name: bytes) -> None:
        """Counts this file among those `to_do`."""
        self._database.execute("UPDATE present SET is_done = 0 WHERE name = ?", [name])

    def count_to_do(self) -> int:
        """How many files are `to_do`."""
        return self._count("present WHERE is_done IS NOT 1")

    def to_do(self) -> Iterator[list[FoundFile]]:
        """The files that are new, changed or unfinished, in the order of their names."""
        files = self._database.execute(f"SELECT {FOUND} FROM present WHERE is_done IS NOT 1 ORDER BY name")
        while part := files.fetchmany(AT_ONCE):
            yield [FoundFile(*file) for file in part]


@contextmanager
def listed(present: Iterable[FoundFile]) -> Iterator[Listing]:
    """A listing of these files, which SQLite deletes afterwards."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Listing(database, present)
    except sqlite3.Error as error:
        raise UserError(f"Cannot list the files: {error}. Free some space for temporary files.") from None
