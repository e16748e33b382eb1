"""The index's copy of its model. It lies in the database, so that any machine can search, and in each one's cache."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tbps.search.stores.postgres.database import Connection, Database, value
from tbps.search.stores.store import SaveModel
from tbps.utils.cache import cache_entry

PART_BYTES = 2**24


@contextmanager
def saved(save: SaveModel | None) -> Iterator[Path | None]:
    """A temporary folder that holds the model, if there is one."""
    with TemporaryDirectory() as folder:
        if save:
            save(Path(folder))
        yield Path(folder) if save else None


def upload(connection: Connection, folder: Path | None) -> None:
    """Replaces the copy. With None, the index keeps none."""
    connection.execute("TRUNCATE model_files")
    for path in sorted(folder.iterdir()) if folder else ():
        with path.open("rb") as file:
            for part in range(path.stat().st_size // PART_BYTES + 1):
                connection.execute(
                    "INSERT INTO model_files VALUES (%s, %s, %b)", [path.name, part, file.read(PART_BYTES)]
                )
    connection.execute("UPDATE header SET model_saved = %s", [folder and time.time()])


def local_copy(database: Database) -> Path | None:
    """The folder in this machine's cache. Its modification time is when the model was saved."""
    with database.reading() as connection:
        if not (when := value(connection, "SELECT model_saved FROM header")):
            return None
        with cache_entry("models", (value(connection, "SELECT id FROM header"), when), []) as folder:
            if not folder.is_dir():
                shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
                partial.mkdir()
                query = "SELECT name, content FROM model_files ORDER BY name, part"
                for name, content in connection.cursor(binary=True).stream(query):
                    with (partial / Path(name).name).open("ab") as file:
                        file.write(content)
                os.utime(partial, (when, when))
                partial.rename(folder)
            return folder
