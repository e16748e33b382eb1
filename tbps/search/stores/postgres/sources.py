"""Which indexed folder of which machine a command means. An update touches only the files of its own."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from tbps.footage.files import file_digest
from tbps.search.stores.postgres.database import Connection, Database, value
from tbps.utils.errors import UserError

COMPARED_FILES = 30


def roots_of(connection: Connection) -> dict[int, Path]:
    """Each source's folder, by its id."""
    return {
        one: Path(os.fsdecode(root)) for one, root in connection.execute("SELECT id, root FROM sources ORDER BY id")
    }


def sites_of(connection: Connection) -> dict[int, str]:
    """The name of each source's folder, if several have files. Each of them may have a camera of the same name."""
    query = "SELECT id, root FROM sources WHERE EXISTS (SELECT FROM folders WHERE source = sources.id)"
    sites = {one: Path(root.decode(errors="replace")).name for one, root in connection.execute(query)}
    return sites if len(sites) > 1 else {}


def source_for(database: Database, given: Path) -> tuple[int, Path]:
    """The id and the folder of the source that this folder or file belongs to. If there is none, it is added."""
    host, folder = socket.gethostname(), (given if given.is_dir() else given.parent).resolve()
    with database.reading() as connection:
        if found := _on_this_machine(connection, host, folder, given):
            return found
    with database.writing() as connection:
        if found := _on_this_machine(connection, host, folder, given):
            return found
        if source := _seen_elsewhere(connection, host, folder):
            query = "UPDATE sources SET host = %s, root = %s WHERE id = %s"
            connection.execute(query, [host, os.fsencode(folder), source])
            return source, folder
        query = "INSERT INTO sources (host, root) VALUES (%s, %s) RETURNING id"
        return value(connection, query, host, os.fsencode(folder)), folder


def _on_this_machine(connection: Connection, host: str, folder: Path, given: Path) -> tuple[int, Path] | None:
    roots, found = roots_of(connection), None
    query = "SELECT id, EXISTS (SELECT FROM files WHERE source = sources.id) FROM sources WHERE host = %s"
    for source, has_files in connection.execute(query, [host]).fetchall():
        root = roots[source]
        if has_files and given.is_file() and folder.is_relative_to(root):
            return source, root
        if has_files and _are_nested(root, folder):
            raise _overlap(root, folder)
        found = (source, root) if root == folder else found
    return found


def _seen_elsewhere(connection: Connection, host: str, folder: Path) -> int | None:
    """A source with the same files: it has moved, or it is a shared drive, or this machine has a new name.

    A folder with copies of only some of them is not that source, or its update would drop the others.
    """
    roots = roots_of(connection)
    for source, its_host in connection.execute("SELECT id, host FROM sources").fetchall():
        root = roots[source]
        if its_host == host and root.is_dir():
            continue
        if _share_in(folder, connection, source) > (0.5 if its_host == host else 0.9):
            return source
        if _are_nested(root, folder) and _share_in(root, connection, source) > 0.5:
            raise _overlap(root, folder)
    return None


def _share_in(folder: Path, connection: Connection, source: int) -> float:
    """Of some of the source's files, which their digests draw at random."""
    query = "SELECT name, size, digest FROM files WHERE source = %s ORDER BY digest LIMIT %s"
    files, found = connection.execute(query, [source, COMPARED_FILES]).fetchall(), 0
    for name, size, digest in files:
        with suppress(OSError):
            found += (path := folder / os.fsdecode(name)).stat().st_size == size and file_digest(path) == digest
    return found / max(len(files), 1)


def _are_nested(one: Path, other: Path) -> bool:
    return one != other and (one.is_relative_to(other) or other.is_relative_to(one))


def _overlap(root: Path, folder: Path) -> UserError:
    return UserError(f"The index already has {root}, so {folder} would add some files twice. Give that folder.")
