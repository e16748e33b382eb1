"""Compares a folder's files with an index's. They are listed in a temporary database, so memory does not grow."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from tbps.errors import UserError
from tbps.footage.files import ImageFile
from tbps.search.store import Store

AT_ONCE = 20_000


class Listing:
    """The files that are `present` in the folder, and after `compare_with` those that are `known` to the index."""

    def __init__(self, database: sqlite3.Connection, present: Iterable[ImageFile]) -> None:
        self._database = database
        for table, more in (("present", ""), ("known", ", finished, dated")):
            database.execute(f"CREATE TABLE {table} (name BLOB PRIMARY KEY, size, modified{more}) WITHOUT ROWID")
        database.executemany("INSERT INTO present VALUES (?, ?, ?)", present)

    def compare_with(self, store: Store) -> None:
        """Takes the index's files as they are now."""
        self._database.execute("DELETE FROM known")
        with store.reading() as catalogue:
            files = catalogue.execute("SELECT name, size, modified, progress IS NULL, digest IS NOT NULL FROM files")
            self._database.executemany("INSERT INTO known VALUES (?, ?, ?, ?, ?)", files)

    def count(self, selection: str) -> int:
        """How many files one of this module's selections holds."""
        return self._database.execute(f"SELECT count(*) FROM {selection}").fetchone()[0]

    def parts(self, selection: str) -> Iterator[list[ImageFile]]:
        """The files of one of this module's selections, in the order of their names."""
        files = self._database.execute(f"SELECT a.name, a.size, a.modified FROM {selection} ORDER BY a.name")
        while part := files.fetchmany(AT_ONCE):
            yield [ImageFile(*file) for file in part]


PRESENT, KNOWN = "present a", "known a"
GONE = "known a LEFT JOIN present b USING (name) WHERE b.name IS NULL"
CHANGED = "present a JOIN known b USING (name) WHERE a.size != b.size OR a.modified != b.modified"
UNCHANGED = "present a JOIN known USING (name, size, modified) WHERE finished"
UNDATED = f"{UNCHANGED} AND NOT dated"  # by format 1
TO_DO = "present a LEFT JOIN known USING (name, size, modified) WHERE finished IS NOT 1"


@contextmanager
def listed(present: Iterable[ImageFile]) -> Iterator[Listing]:
    """A listing of these files, which SQLite deletes afterwards."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Listing(database, present)
    except sqlite3.Error as error:
        raise UserError(f"Cannot list the files: {error}. Free some space for temporary files.") from None
