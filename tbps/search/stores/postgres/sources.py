"""A source is one indexed folder of one machine. This finds the source or the camera that a command means."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from tbps.footage.files import file_digest
from tbps.search.stores.postgres.database import Connection, Database
from tbps.search.stores.store import relative_name, unknown_place
from tbps.utils.errors import UserError

COMPARED_FILES = 30


def roots_of(connection: Connection) -> dict[int, Path]:
    """Gives each source's folder, by its id."""
    rows = connection.execute("SELECT id, root FROM sources ORDER BY id")
    return {source: Path(os.fsdecode(root)) for source, root in rows}


def sites_of(connection: Connection) -> dict[int, str]:
    """Names each source by its folder, if several have files. Each of them may have a camera of the same name."""
    query = "SELECT id, root FROM sources WHERE EXISTS (SELECT FROM folders WHERE source = sources.id)"
    sites = {source: Path(root.decode(errors="replace")).name for source, root in connection.execute(query)}
    return sites if len(sites) > 1 else {}


def cameras_of(connection: Connection) -> list[str]:
    """Lists the cameras of all sources, named as by `Match.camera`."""
    sites = sites_of(connection)
    rows = connection.execute("SELECT DISTINCT source, camera FROM folders")
    return sorted({f"{sites.get(source, '')}/{camera}".strip("/") for source, camera in rows} - {""})


def condition_within(connection: Connection, given: str) -> tuple[str, list[object]]:
    """Turns a filter's `within` into a condition on the sightings, with the values of its placeholders."""
    roots = roots_of(connection)
    site, _, rest = given.partition("/")
    named = {source: roots[source] for source, name in sites_of(connection).items() if name == site}
    top_folders = []
    inner_folders = []
    files = []
    for source, root in (named or roots).items():
        name = relative_name(root, root / rest if named else given)
        query = "SELECT id, position(%s IN '/' || name || '/') FROM folders WHERE source = %s"
        positions = connection.execute(query, [b"/" + name + b"/", source]).fetchall()
        top_folders += [folder for folder, position in positions if position == 1 or not name]
        inner_folders += [folder for folder, position in positions if position > 1]
        files += connection.column("SELECT id FROM files WHERE source = %s AND name = %s", source, name)
    if files:
        return "(folder = ANY(%s) OR file = ANY(%s))", [top_folders, files]
    if not top_folders and not inner_folders:
        raise unknown_place(given, cameras_of(connection))
    return "folder = ANY(%s)", [top_folders or inner_folders]


def source_for(database: Database, given: Path) -> tuple[int, Path]:
    """Gives the id and the folder of the source that this folder or file belongs to. If there is none, it is added."""
    host = socket.gethostname()
    folder = (given if given.is_dir() else given.parent).resolve()
    with database.reading() as connection:
        if found := _on_this_machine(connection, host, folder, given):
            return found
    with database.writing() as connection:
        if found := _on_this_machine(connection, host, folder, given):  # another process has just added it
            return found
        if source := _seen_elsewhere(connection, host, folder):
            query = "UPDATE sources SET host = %s, root = %s WHERE id = %s"
            connection.execute(query, [host, os.fsencode(folder), source])
            return source, folder
        query = "INSERT INTO sources (host, root) VALUES (%s, %s) RETURNING id"
        return connection.value(query, host, os.fsencode(folder)), folder


def _on_this_machine(connection: Connection, host: str, folder: Path, given: Path) -> tuple[int, Path] | None:
    roots = roots_of(connection)
    found = None
    query = "SELECT id, EXISTS (SELECT FROM files WHERE source = sources.id) FROM sources WHERE host = %s"
    for source, has_files in connection.execute(query, [host]).fetchall():
        root = roots[source]
        if has_files and given.is_file() and folder.is_relative_to(root):
            return source, root
        if has_files and _are_nested(root, folder):
            raise _overlap(root, folder)
        if root == folder:
            found = (source, root)
    return found


def _seen_elsewhere(connection: Connection, host: str, folder: Path) -> int | None:
    """Finds a source with the same files: it has moved, or it is a shared drive, or this machine has a new name.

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
    """Estimates which share of the source's files the folder has, from some that their digests draw at random."""
    query = "SELECT name, size, digest FROM files WHERE source = %s ORDER BY digest LIMIT %s"
    files = connection.execute(query, [source, COMPARED_FILES]).fetchall()
    found = 0
    for name, size, digest in files:
        with suppress(OSError):
            path = folder / os.fsdecode(name)
            found += path.stat().st_size == size and file_digest(path) == digest
    return found / max(len(files), 1)


def _are_nested(one: Path, other: Path) -> bool:
    return one != other and (one.is_relative_to(other) or other.is_relative_to(one))


def _overlap(root: Path, folder: Path) -> UserError:
    return UserError(f"The index already has {root}, so {folder} would add some files twice. Give that folder.")
