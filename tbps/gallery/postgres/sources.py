"""Which indexed folder of which machine a command means. An update touches only the files of its own."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from tbps.errors import UserError
from tbps.footage.files import file_digest
from tbps.gallery.postgres.database import Connection, Database, value

COMPARED_FILES = 20


def roots_of(connection: Connection) -> dict[int, Path]:
    """Each source's folder, by its id."""
    return {
        one: Path(os.fsdecode(root)) for one, root in connection.execute("SELECT id, root FROM sources ORDER BY id")
    }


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
        if has_files and root != folder and (folder.is_relative_to(root) or root.is_relative_to(folder)):
            raise UserError(f"The index already has {root}, so {folder} would add some files twice. Give that folder.")
        found = (source, root) if root == folder else found
    return found


def _seen_elsewhere(connection: Connection, host: str, folder: Path) -> int | None:
    """A source with the same files: it has moved, or it is a shared drive, or this machine has a new name."""
    roots = roots_of(connection)
    for source, its_host in connection.execute("SELECT id, host FROM sources").fetchall():
        if its_host == host and roots[source].is_dir():
            continue
        query = "SELECT name, size, digest FROM files WHERE source = %s ORDER BY id DESC LIMIT %s"
        for name, size, digest in connection.execute(query, [source, COMPARED_FILES]).fetchall():
            with suppress(OSError):
                if (path := folder / os.fsdecode(name)).stat().st_size == size and file_digest(path) == digest:
                    return source
    return None
