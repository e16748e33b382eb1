"""Opens the index in a folder, or at the URL of a PostgreSQL database."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tbps.search.records import IndexInfo
from tbps.search.stores.catalogue import CATALOGUE
from tbps.search.stores.folder import FolderStore
from tbps.search.stores.store import Store
from tbps.utils import PathLike, UserError, require

if TYPE_CHECKING:
    from tbps.search.stores.postgres import PostgresStore


def _database_at(place: PathLike) -> "PostgresStore | None":
    """Gives None for a folder, which needs no driver. It does not connect yet."""
    if not re.match(r"\s*postgres(ql)?(\+\w+)?:/", os.fspath(place), re.IGNORECASE):
        other_address = r"\w\w://|(^|/)[a-zA-Z][\w+]+:.*@|(?i:password)\s*=|\b(host|dbname)=.* \w+="
        if re.search(other_address, os.fspath(place)) and not Path(place).exists():
            raise UserError("An index is a folder, or a database's URL such as postgresql://USER@HOST/DATABASE.")
        return None
    require("An index in PostgreSQL", "psycopg", "pgvector")

    from tbps.search.stores.postgres import Database, PostgresStore

    return PostgresStore(Database(os.fspath(place)))


def shown_place(place: PathLike) -> str:
    """Spells an index's place for a message, without the password of a URL."""
    return str(_database_at(place) or Path(place))


def open_store(place: PathLike) -> Store:
    """Opens the whole index, which has to exist."""
    store = _database_at(place)
    if store and not store.database.has_index():
        raise UserError("That database holds no index. Make one with `tbps index FOLDER --out URL`.")
    return store or FolderStore(Path(place))


def store_to_update(place: PathLike, indexed: Path) -> Store | None:
    """Opens the part of the index that holds the folder or file `indexed`. None if the place is free for an index."""
    if store := _database_at(place):
        return store.part_for(indexed) if store.database.has_index() else None
    is_used = (folder := Path(place)).is_file() or any(path.suffix != ".f32" for path in folder.glob("[!.]*"))
    if is_used and not (folder / CATALOGUE).is_file():  # in this order, as another process may be making it
        raise UserError(f"--out {folder} exists and is not an index. Choose a new or empty folder.")
    return FolderStore(folder) if is_used else None


def create_store(place: PathLike, indexed: Path, info: IndexInfo) -> Store:
    """Makes an empty index, unless another process has just made one there, and opens it for an update."""
    if store := _database_at(place):
        store.database.create_index(info)
        return store.part_for(indexed)
    return FolderStore.create(Path(place), info)
