"""Opens the index in a folder, or at a database's URL."""

import os
import re
from pathlib import Path

from tbps.search.records import About
from tbps.search.stores.folder_store import FolderStore
from tbps.search.stores.store import Store
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError, require


def _is_url(place: PathLike) -> bool:
    if not re.match(r"\s*postgres(ql)?(\+\w+)?:/", os.fspath(place), re.IGNORECASE):
        return False
    require("An index in PostgreSQL", "psycopg", "pgvector")
    return True


def shown_place(place: PathLike) -> str:
    """For a message: a URL has no password."""
    if not _is_url(place):
        return str(Path(place))

    from tbps.search.stores.postgres.database import Database

    return str(Database(os.fspath(place)))


def open_store(place: PathLike) -> Store:
    """The whole index, which has to exist."""
    if not _is_url(place):
        return FolderStore(Path(place))

    from tbps.search.stores.postgres.store import PostgresStore

    if not (store := PostgresStore.find(os.fspath(place))):
        raise UserError("That database holds no index. Make one with `tbps index FOLDER --out URL`.")
    return store


def store_to_update(place: PathLike, indexed: Path) -> Store | None:
    """The part of the index that holds the folder or file `indexed`. None if the place is free for a new index."""
    if not _is_url(place):
        FolderStore.check_place(Path(place))
        return FolderStore(Path(place)) if FolderStore.exists(Path(place)) else None

    from tbps.search.stores.postgres.store import PostgresStore

    return PostgresStore.find(os.fspath(place), indexed)


def create_store(place: PathLike, indexed: Path, about: About) -> Store:
    """An empty index, unless another process has just made one there."""
    if not _is_url(place):
        return FolderStore.create(Path(place), about)

    from tbps.search.stores.postgres.store import PostgresStore

    return PostgresStore.create(os.fspath(place), indexed, about)
