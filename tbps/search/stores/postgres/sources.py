"""A source is one indexed folder of one machine. This finds the source or the camera that a command means."""

import os
import socket
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from tbps.footage.files import FoundFile
from tbps.search.stores.postgres.database import Connection, Database
from tbps.search.stores.store import relative_name, unknown_place
from tbps.utils import UserError, file_digest

COMPARED_FILES = 30
FILES = "SELECT name, size, stamp, digest FROM files WHERE source = ? AND digest != 0 ORDER BY {} LIMIT ?"
NEWEST = "taken DESC, name DESC"
HAS_FILES = "EXISTS (SELECT FROM folders WHERE source = sources.id)"


def sources_of(sql: Connection) -> dict[int, tuple[Path, str]]:
    """Gives each source's folder and site. If several have files, a site tells their cameras apart."""
    rows = sql.run(f"SELECT id, root, {HAS_FILES} FROM sources ORDER BY id").fetchall()
    names = {source: Path(root.decode(errors="replace")).name for source, root, has_files in rows if has_files}
    sites = {
        source: name if list(names.values()).count(name) == 1 else f"{name}@{source}"
        for source, name in names.items()
        if len(names) > 1
    }
    return {source: (Path(os.fsdecode(root)), sites.get(source, "")) for source, root, _ in rows}


def cameras_of(connection: Connection) -> list[str]:
    """Lists the cameras of all sources, named as by `Match.camera`."""
    sites = {source: site for source, (_, site) in sources_of(connection).items()}
    rows = connection.run("SELECT DISTINCT source, camera FROM folders")
    return sorted({f"{sites[source]}/{camera}".strip("/") for source, camera in rows} - {""})


def condition_within(connection: Connection, given: str) -> tuple[str, list[object]]:
    """Turns a filter's `within` into a condition on the sightings, with the values of its placeholders."""
    sources = sources_of(connection)
    first, _, rest = given.partition("/")
    named = [source for source, (_, site) in sources.items() if site and site == first]
    top_folders = []
    inner_folders = []
    files = []
    for source in named or sources:
        root, _ = sources[source]
        name = relative_name(root, root / rest if named else given)
        query = "SELECT id, position(? IN '/' || name || '/'), camera = ? FROM folders WHERE source = ?"
        folders = connection.run(query, b"/" + name + b"/", name.decode(errors="replace"), source).fetchall()
        top_folders += [folder for folder, position, is_camera in folders if position == 1 or is_camera or not name]
        inner_folders += [folder for folder, position, _ in folders if position > 1]
        files += connection.column("SELECT id FROM files WHERE source = ? AND name = ?", source, name)
    if files:
        return "(folder IN ? OR file IN ?)", [top_folders, files]
    if not top_folders and not inner_folders:
        raise unknown_place(given, cameras_of(connection))
    return "folder IN ?", [top_folders or inner_folders]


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
            connection.run("UPDATE sources SET host = ?, root = ? WHERE id = ?", host, os.fsencode(folder), source)
            return source, folder
        query = "INSERT INTO sources (host, root) VALUES (?, ?) RETURNING id"
        return connection.value(query, host, os.fsencode(folder)), folder


def twins_of(database: Database, source: int, folder: Path) -> list[int]:
    """Finds the other sources at this path whose newest files are mostly here. Earlier releases added such ones."""
    with database.reading() as connection:
        others = connection.column("SELECT id FROM sources WHERE root = ? AND id != ?", os.fsencode(folder), source)
        return [other for other in others if _share_in(folder, connection, other, NEWEST) > 0.5]


def _on_this_machine(connection: Connection, host: str, folder: Path, given: Path) -> tuple[int, Path] | None:
    found = None
    for source, stored, has_files in connection.run(f"SELECT id, root, {HAS_FILES} FROM sources WHERE host = ?", host):
        root = Path(os.fsdecode(stored))
        if has_files and given.is_file() and folder.is_relative_to(root):
            return source, root
        if has_files and _are_nested(root, folder):
            raise _overlap(root, folder)
        if root == folder:
            found = (source, root)
    return found


def _seen_elsewhere(connection: Connection, host: str, folder: Path) -> int | None:
    """Finds a source with the same files: it has moved, or it is a shared drive, or this machine has a new name."""
    for source, stored, its_host in connection.run("SELECT id, root, host FROM sources").fetchall():
        root = Path(os.fsdecode(stored))
        if its_host == host and root.is_dir():
            continue
        if _is_source(folder, connection, source, root, 0.5 if its_host == host or root == folder else 0.9):
            return source
        if _are_nested(root, folder) and _is_source(root, connection, source, root, 0.5):
            raise _overlap(root, folder)
    return None


def _is_source(folder: Path, connection: Connection, source: int, root: Path, share: float) -> bool:
    """Says whether a folder has this share of the source's files, or its newest, since a recorder deletes the oldest.

    Copies of the newest count only at its own path, `root`. Elsewhere, their update would drop all the other files.
    """
    newest = connection.run(FILES.format(NEWEST), source, COMPARED_FILES)
    found = accumulate(_has_file(folder, *file, or_a_copy=folder == root) for file in newest)
    has_newest = any(count > compared / 2 for compared, count in enumerate(found, 1))
    return has_newest or _share_in(folder, connection, source, "digest") > share  # that order is as good as random


def _share_in(folder: Path, connection: Connection, source: int, order: str) -> float:
    files = connection.run(FILES.format(order), source, COMPARED_FILES).fetchall()
    return sum(_has_file(folder, *file, or_a_copy=True) for file in files) / max(len(files), 1)


def _has_file(folder: Path, name: bytes, size: int, stamp: int, digest: int, *, or_a_copy: bool) -> bool:
    path = folder / os.fsdecode(name)
    with suppress(OSError):
        is_itself = FoundFile.of(name, path.lstat()).stamp == stamp
        return (is_itself or or_a_copy) and path.stat().st_size == size and file_digest(path) == digest
    return False


def _are_nested(one: Path, other: Path) -> bool:
    return one != other and (one.is_relative_to(other) or other.is_relative_to(one))


def _overlap(root: Path, folder: Path) -> UserError:
    return UserError(f"The index already has {root}, so {folder} would add some files twice. Give that folder.")
