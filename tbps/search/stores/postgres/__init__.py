"""An index in PostgreSQL with pgvector, which several machines can fill and search at once."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pgvector import HalfVector

from tbps.footage.clocks import Clocks
from tbps.footage.names import camera_of
from tbps.inference.encoder import Arrays
from tbps.search.records import File, Filter, IndexInfo, TracksByFile
from tbps.search.stores.postgres import blocks
from tbps.search.stores.postgres.database import QUEUE_SPACE, WHOLE_INDEX, Connection, Database
from tbps.search.stores.postgres.sources import cameras_of, condition_within, source_for, sources_of, twins_of
from tbps.search.stores.store import FILE_COLUMNS, FeatureBatches, SaveModel, Store, StoreError, numbered, write_folder
from tbps.utils import LOCK_SECONDS, UserError, limits
from tbps.utils.cache import cache_entry

WHOLE_LOCK_SECONDS = 120  # for every indexer to finish its update
MODEL_PART_BYTES = 2**24
# The columns of a `SightingRow`, then the times by the clock, and then the rest.
SIGHTING_TYPES = {
    **{"number": "bigint", "place": "text", "track": "bigint"},
    **dict.fromkeys(("time", "start", "stop", "seen", "seen_from", "seen_to"), "float8"),
    **{"file": "bigint", "folder": "int4", "embedding": "halfvec", "other_features": "bytea"},
}


class PostgresStore(Store[Connection]):
    """With a `source`, it shows and changes only the files of that indexed folder, which lies at `root`.

    All sources share the model, the way of finding people, and the retention period.
    """

    _joined = "sightings JOIN files ON file = id"
    _sources = staticmethod(sources_of)

    def __init__(self, database: Database, source: int | None = None, root: Path | None = None) -> None:
        self.database = database
        self._source = source
        self._root = root
        self._mine = f"source = {source}" if source else "true"
        self._add_erasure = f"INSERT INTO erasures VALUES ({source}, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"

    def __str__(self) -> str:
        return str(self.database)

    def part_for(self, indexed: Path) -> "PostgresStore":
        """Gives the part that holds this folder or file. If there is none, it is added. Any second one is emptied."""
        source, root = source_for(self.database, indexed)
        for twin in twins_of(self.database, source, root) if indexed.is_dir() else ():
            with PostgresStore(self.database, twin, root).changing(), self._writing(erasing=True) as connection:
                self._remove_files(connection, "source = ?", twin)
                connection.run("UPDATE erasures SET source = ? WHERE source = ?", source, twin)
                connection.run("UPDATE sources SET host = NULL WHERE id = ?", twin)
        return PostgresStore(self.database, source, root)

    def parts(self) -> list[Store]:
        with self._reading() as connection:
            return [PostgresStore(self.database, source, root) for source, (root, _) in sources_of(connection).items()]

    def _reading(self) -> AbstractContextManager[Connection]:
        return self.database.reading()

    def _writing(self, *, erasing: bool = False) -> AbstractContextManager[Connection]:
        return self.database.writing(erasing=erasing)

    # Reading

    def info(self) -> IndexInfo:
        with self._reading() as connection:
            shared = _shared_info(connection)
            if not self._source:
                return shared
            own = connection.value("SELECT about FROM sources WHERE id = ?", self._source)
        info = IndexInfo.from_json(json.loads(own)) if own else replace(shared, clocks=Clocks(), clocks_applied=True)
        model = info.model if info.model.is_same_as(shared.model) else shared.model
        return replace(info, images=str(self._root), model=model, kept_from=shared.kept_from)

    def revision(self) -> str:
        with self._reading() as connection:
            return connection.value("SELECT id || '-' || revision FROM header")

    def count(self) -> int:
        own = f"SELECT count(*) FROM sightings WHERE folder IN (SELECT id FROM folders WHERE {self._mine})"
        with self._reading() as connection:
            return connection.value(own if self._source else "SELECT items FROM header")

    def _top_k(self, connection: Connection, vector: np.ndarray, count: int, where: Filter) -> dict[int, float]:
        """Where a track has sightings within one of the filter's spans, only those pass."""
        in_place, place = condition_within(connection, where.within) if where.within else ("true", [])
        if self._source:
            in_place += f" AND folder IN (SELECT id FROM folders WHERE {self._mine})"
        inside = "seen >= ? AND seen < ?"
        others = f"SELECT FROM sightings other WHERE other.track = sightings.track AND {inside} AND {in_place}"
        in_span = f"(seen_to >= ? AND seen_from < ? AND ({inside} OR NOT EXISTS ({others})))"
        in_any_span = " OR ".join([in_span] * len(where.spans)) or "true"
        spans = [value for span in where.spans for value in (*span, *span, *span, *place)]
        return blocks.top_k(connection, vector, count, f"{in_place} AND ({in_any_span})", [*place, *spans])

    def features(self, numbers: Sequence[int]) -> Arrays:
        query = "SELECT number, embedding, other_features FROM sightings WHERE number = ANY(%s)"
        with self._reading() as connection:
            shapes = _shared_info(connection).model.shapes
            found = {number: row for number, *row in connection.execute(query, [list(map(int, numbers))], binary=True)}
        features = {name: np.zeros((len(numbers), *shape), np.float32) for name, shape in shapes.items()}
        for row, number in enumerate(numbers):
            if number in found:  # this reverses `_packed`
                embedding, packed = found[number]
                features["embedding"][row] = embedding.to_numpy()
                rest = np.frombuffer(packed or b"", "<f4")
                for name in sorted(shapes.keys() - {"embedding"}):
                    values, rest = np.split(rest, [math.prod(shapes[name])])
                    features[name][row] = values.reshape(shapes[name])
        return features

    def sample(self, count: int) -> np.ndarray:
        with self._reading() as connection:
            if connection.value("SELECT items FROM header") <= count:
                numbers = connection.column("SELECT number FROM sightings ORDER BY number")
            else:
                ((first, last),) = connection.run("SELECT min(number), max(number) FROM sightings")
                following = "SELECT number FROM sightings WHERE number >= one ORDER BY number LIMIT 1"
                places = np.linspace(first, last, count).astype(int).tolist() if last else []  # all just forgotten
                numbers = connection.column(f"SELECT DISTINCT ({following}) FROM unnest(?::bigint[]) one", places)
        return self.features(numbers)["embedding"]

    def cameras(self) -> list[str]:
        with self._reading() as connection:
            return cameras_of(connection)

    def own_model(self) -> Path | None:
        """Fetches the model into this machine's cache. The folder's modification time is when it was saved."""
        with self._reading() as connection:
            if not (when := connection.value("SELECT model_saved FROM header")):
                return None
            with cache_entry("models", (connection.value("SELECT id FROM header"), when), []) as folder:
                if not folder.is_dir():
                    write_folder(folder, lambda partial: _download_model(connection, partial, when))
                return folder

    # Changing

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Lets the updates of different sources run side by side. Whatever concerns them all waits for those."""
        with self.database.session() as connection:
            if self._source:
                connection.take_lock(self._source, LOCK_SECONDS)
                connection.take_lock(WHOLE_INDEX, shared=True)
            else:
                connection.take_lock(WHOLE_INDEX, WHOLE_LOCK_SECONDS)
            if connection.value("SELECT erased > scrubbed FROM header"):
                with suppress(StoreError):  # a long backup must not stop the indexing
                    self.scrub()
            yield

    def is_wanted(self) -> bool:
        locks = "pg_locks JOIN pg_database ON oid = database AND datname = current_database()"
        query = f"SELECT count(*) > 0 FROM {locks} WHERE classid = ? AND objid = ? AND mode = 'ShareLock'"
        with self._reading() as connection:
            return connection.value(query, QUEUE_SPACE, WHOLE_INDEX)

    def set_info(self, info: IndexInfo, save_model: SaveModel | None = None) -> None:
        if save_model and not self.own_model():  # the model's place may differ by machine, and one copy serves all
            with _saved(save_model) as files, self._writing() as connection:
                if not connection.value("SELECT model_saved FROM header"):
                    _upload_model(connection, files)
        if info != self.info():  # or the revision stays
            with self._writing() as connection:
                self._write_info(connection, info)

    def _write_info(self, connection: Connection, info: IndexInfo) -> None:
        text = json.dumps(asdict(info))
        connection.run("UPDATE header SET about = ?", text)
        connection.run("UPDATE sources SET about = ? WHERE id = ?", text, self._source)

    def add(self, files: TracksByFile, features: Arrays) -> None:
        count = sum(len(track.sightings) for tracks in files.values() for track in tracks)
        with self._writing() as connection:
            query = "UPDATE header SET next = next + ?, items = items + ? RETURNING next - ?, items"
            ((first, total),) = connection.run(query, count, count, count)
            if total > limits.DATABASE_IMAGES:
                limit = f"{limits.DATABASE_IMAGES:,}"
                raise UserError(f"The index has reached the limit of {limit} items. Use a second database.")
            blocks.make_blocks(connection, range(first, first + count))
            ids = self._put_files(connection, {file.name: file for file in files})
            vectors = _packed(features, _shared_info(connection))
            query = f"COPY sightings ({', '.join(SIGHTING_TYPES)}) FROM STDIN (FORMAT BINARY)"
            with connection.cursor().copy(query) as copy:
                copy.set_types(list(SIGHTING_TYPES.values()))
                for file, row in numbered(files, first):
                    seen = [file.taken + (seconds or 0) for seconds in (row.time, row.start, row.end)]
                    copy.write_row((*row, *seen, *ids[file.name], *next(vectors)))
        blocks.sort_new(self.database)

    def _put_files(self, connection: Connection, files: Mapping[bytes, File]) -> dict[bytes, tuple[int, int]]:
        """Gives the ids of each file and its folder, by its new name."""
        query = f"DELETE FROM files WHERE {self._mine} AND name IN ? RETURNING name, id"
        earlier = dict[bytes, int](connection.run(query, list(files)))
        folders = self._folder_ids(connection, [file.name.rpartition(b"/")[0] for file in files.values()])
        query = "SELECT nextval('files_id_seq') FROM generate_series(1, ?)"
        unused = iter(connection.column(query, len(files) - len(earlier)))
        ids = {}
        with connection.cursor().copy(f"COPY files (source, id, folder, {FILE_COLUMNS}) FROM STDIN") as copy:
            for (name, file), folder in zip(files.items(), folders, strict=True):
                ids[file.name] = (earlier.get(name) or next(unused), folder)
                copy.write_row((self._source, *ids[file.name], *vars(file).values()))
        if earlier:  # their sightings repeat the folder and the times
            now = "(f.folder, taken + coalesce(time, 0), taken + coalesce(start, 0), taken + coalesce(stop, 0))"
            stale = f"file = f.id AND file IN ? AND (s.folder, seen, seen_from, seen_to) != {now}"
            query = f"UPDATE sightings s SET (folder, seen, seen_from, seen_to) = {now} FROM files f WHERE {stale}"
            connection.run(query, list(earlier.values()))
        return ids

    def _folder_ids(self, connection: Connection, names: list[bytes]) -> list[int]:
        """Gives the id of each of these folders, and adds those that are new."""
        query = f"SELECT name, id FROM folders WHERE {self._mine} AND name IN ?"
        ids = dict[bytes, int](connection.run(query, list(set(names))))
        for name in set(names) - ids.keys():
            query = "INSERT INTO folders (source, name, camera) VALUES (?, ?, ?) RETURNING id"
            ids[name] = connection.value(query, self._source, name, camera_of(name + b"/file" if name else b""))
        return [ids[name] for name in names]

    def _remove_sightings(self, connection: Connection, condition: str, value: object) -> list[int]:
        """Also marks their blocks for `scrub`."""
        removed = connection.run(f"DELETE FROM sightings WHERE {condition} RETURNING number, file", value).fetchall()
        changed = list({number // blocks.BLOCK for number, _ in removed})
        connection.run("UPDATE blocks SET changed = (SELECT revision FROM header) WHERE block IN ?", changed)
        connection.run("UPDATE header SET items = items - ?", len(removed))
        return [file for _, file in removed]

    def replace_features(self, info: IndexInfo, batches: FeatureBatches, save_model: SaveModel | None) -> None:
        with self.database.session() as connection, _saved(save_model) as model_files:
            connection.take_lock(WHOLE_INDEX, WHOLE_LOCK_SECONDS)
            connection.run("CREATE TEMP TABLE encoded (own bigint, vector halfvec, others bytea)")
            for numbers, features in batches:
                rows = ((number, *packed) for number, packed in zip(numbers, _packed(features, info), strict=True))
                connection.cursor().executemany("INSERT INTO encoded VALUES (%s, %b, %b)", rows)
            with self._writing(erasing=True):
                lacking = "SELECT file FROM sightings WHERE NOT EXISTS (SELECT FROM encoded WHERE own = number)"
                self._remove_files(connection, f"id IN ({lacking})")
                query = "UPDATE sightings SET (embedding, other_features, cell) = (vector, others, ?) FROM encoded"
                connection.run(f"{query} WHERE own = number", blocks.UNSORTED)
                connection.run("UPDATE blocks SET changed = (SELECT revision FROM header)")
                connection.execute("DELETE FROM cells; DROP TABLE encoded")
                self._write_info(connection, info)
                _upload_model(connection, model_files)
            blocks.sort_new(self.database)
            self.scrub()

    def scrub(self, *, quickly: bool = False) -> None:
        blocks.scrub(self.database)


def _shared_info(connection: Connection) -> IndexInfo:
    return IndexInfo.from_json(json.loads(connection.value("SELECT about FROM header")))


def _packed(features: Arrays, info: IndexInfo) -> Iterator[tuple[HalfVector, bytes | None]]:
    """Gives each row's embedding, and any other features as little-endian fp32 in the order of their names."""
    names = (info.model.shapes.keys() & features.keys()) - {"embedding"}
    others = [np.asarray(features[name], "<f4") for name in sorted(names)]
    for row, embedding in enumerate(features.get("embedding", ())):
        yield HalfVector(embedding), b"".join(array[row].tobytes() for array in others) or None


@contextmanager
def _saved(save_model: SaveModel | None) -> Iterator[list[Path]]:
    """Saves the model, if there is one, in a temporary folder, and gives its files."""
    with TemporaryDirectory() as folder:
        if save_model:
            save_model(Path(folder))
        yield sorted(Path(folder).iterdir())


def _download_model(connection: Connection, folder: Path, saved: float) -> None:
    query = "SELECT name, content FROM model_files ORDER BY name, part"
    for name, content in connection.cursor(binary=True).stream(query):
        with (folder / Path(name).name).open("ab") as file:
            file.write(content)
    os.utime(folder, (saved, saved))


def _upload_model(connection: Connection, files: list[Path]) -> None:
    """Replaces the index's copy of its model. With no files, it keeps none."""
    connection.run("TRUNCATE model_files")
    for path in files:
        with path.open("rb") as file:
            for part in range(path.stat().st_size // MODEL_PART_BYTES + 1):
                connection.run(
                    "INSERT INTO model_files VALUES (?, ?, %b)", path.name, part, file.read(MODEL_PART_BYTES)
                )
    connection.run("UPDATE header SET model_saved = ?", time.time() if files else None)
