"""An index in PostgreSQL with pgvector, which several machines can fill and search at once."""

import json
import math
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pgvector import HalfVector

from tbps.footage.clocks import Clocks, local_time
from tbps.footage.names import camera_of
from tbps.footage.tracks import Sighting
from tbps.inference.encoder import Arrays
from tbps.search.records import KEPT, Entry, ErasureRow, File, Filter, IndexInfo, Match
from tbps.search.stores.postgres import blocks
from tbps.search.stores.postgres.database import WHOLE_INDEX, Connection, Database
from tbps.search.stores.postgres.sources import cameras_of, condition_within, roots_of, sites_of, source_for
from tbps.search.stores.store import FILE_COLUMNS, FeatureBatches, SaveModel, Store, StoreError, numbered
from tbps.utils import limits
from tbps.utils.cache import cache_entry
from tbps.utils.directory import LOCK_SECONDS
from tbps.utils.errors import UserError

WHOLE_LOCK_SECONDS = 120  # for every indexer to finish its update
MODEL_PART_BYTES = 2**24
# The columns of a `SightingRow`, then the times by the clock, and then the rest.
SIGHTING_TYPES = {
    **{"number": "bigint", "place": "text", "track": "bigint"},
    **dict.fromkeys(("time", "start", "stop", "seen", "seen_from", "seen_to"), "float8"),
    **{"file": "bigint", "folder": "int4", "embedding": "halfvec", "other_features": "bytea"},
}


class PostgresStore(Store):
    """With a `source`, it shows and changes only the files of that indexed folder, which lies at `root`.

    All sources share the model, the way of finding people, and the retention period.
    """

    def __init__(self, database: Database, source: int | None = None, root: Path | None = None) -> None:
        self.database = database
        self._source = source
        self._root = root
        self._mine = f"source = {source}" if source else "true"

    def __str__(self) -> str:
        return str(self.database)

    def part_for(self, indexed: Path) -> "PostgresStore":
        """Gives the part that holds this folder or file. If there is none, it is added."""
        return PostgresStore(self.database, *source_for(self.database, indexed))

    def parts(self) -> list[Store]:
        with self.database.reading() as connection:
            return [PostgresStore(self.database, source, root) for source, root in roots_of(connection).items()]

    # Reading

    def info(self) -> IndexInfo:
        with self.database.reading() as connection:
            shared = _shared_info(connection)
            if not self._source:
                return shared
            own = connection.value("SELECT about FROM sources WHERE id = %s", self._source)
        info = IndexInfo.from_json(json.loads(own)) if own else replace(shared, clocks=Clocks(), clocks_applied=True)
        model = info.model if info.model.is_same_as(shared.model) else shared.model
        return replace(info, images=str(self._root), model=model, kept_from=shared.kept_from)

    def revision(self) -> str:
        with self.database.reading() as connection:
            return connection.value("SELECT id || '-' || revision FROM header")

    def count(self) -> int:
        own = f"SELECT count(*) FROM sightings WHERE folder IN (SELECT id FROM folders WHERE {self._mine})"
        with self.database.reading() as connection:
            return connection.value(own if self._source else "SELECT items FROM header")

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> list[Match]:
        with self.database.reading() as connection:
            scores = blocks.top_k(connection, vector, count, *self._condition(connection, where))
            found = {match.number: match for match in _matches(connection, "number = ANY(%s)", list(scores))}
        return [replace(found[number], score=score) for number, score in scores.items()]

    def _condition(self, connection: Connection, where: Filter) -> tuple[str, list[object]]:
        """Turns a filter into SQL with its values. Where a track has sightings within a span, only those pass."""
        in_place, place = condition_within(connection, where.within) if where.within else ("true", [])
        if self._source:
            in_place += f" AND folder IN (SELECT id FROM folders WHERE {self._mine})"
        inside = "seen >= %s AND seen < %s"
        others = f"SELECT FROM sightings other WHERE other.track = sightings.track AND {inside} AND {in_place}"
        in_span = f"(seen_to >= %s AND seen_from < %s AND ({inside} OR NOT EXISTS ({others})))"
        in_any_span = " OR ".join([in_span] * len(where.spans)) or "true"
        spans = [value for span in where.spans for value in (*span, *span, *span, *place)]
        return f"{in_place} AND ({in_any_span})", [*place, *spans]

    def features(self, numbers: Sequence[int]) -> Arrays:
        with self.database.reading() as connection:
            return _read_features(connection, numbers)

    def sample(self, count: int) -> np.ndarray:
        with self.database.reading() as connection:
            if connection.value("SELECT items FROM header") <= count:
                numbers = connection.column("SELECT number FROM sightings ORDER BY number")
            else:
                first, last = connection.execute("SELECT min(number), max(number) FROM sightings").fetchall()[0]
                following = "SELECT number FROM sightings WHERE number >= one ORDER BY number LIMIT 1"
                places = np.linspace(first, last, count).astype(int).tolist()
                numbers = connection.column(f"SELECT DISTINCT ({following}) FROM unnest(%s::bigint[]) one", places)
            return _read_features(connection, numbers)["embedding"]

    def cameras(self) -> list[str]:
        with self.database.reading() as connection:
            return cameras_of(connection)

    def own_model(self) -> Path | None:
        """Fetches the model into this machine's cache. The folder's modification time is when it was saved."""
        with self.database.reading() as connection:
            if not (when := connection.value("SELECT model_saved FROM header")):
                return None
            with cache_entry("models", (connection.value("SELECT id FROM header"), when), []) as folder:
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

    def erasures(self) -> list[ErasureRow]:
        """Lists those of all sources. What was forgotten in another counts here by its content, not by its name."""
        query = f"SELECT CASE WHEN {self._mine} THEN name END, {', '.join(ErasureRow._fields[1:])} FROM erasures"
        with self.database.reading() as connection:
            return [ErasureRow(*row) for row in connection.execute(query)]

    def _translated(self, condition: str) -> str:
        """Turns a condition of `Store` into psycopg's form, and limits it to this source."""
        return f"{self._mine} AND " + condition.replace("IN ?", "= ANY(?)").replace("?", "%s")

    def _files(self, condition: str, *values: object) -> list[File]:
        query = f"SELECT {FILE_COLUMNS} FROM files WHERE {self._translated(condition)}"
        with self.database.reading() as connection:
            return [File(*row) for row in connection.execute(query, values)]

    def _sightings(self, condition: str, value: object) -> list[Match]:
        with self.database.reading() as connection:
            return _matches(connection, self._translated(condition), value)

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

    def set_info(self, info: IndexInfo, save_model: SaveModel | None = None) -> None:
        if save_model and not self.own_model():  # the model's place may differ by machine, and one copy serves all
            with _saved(save_model) as files, self.database.writing() as connection:
                if not connection.value("SELECT model_saved FROM header"):
                    _upload_model(connection, files)
        if info != self.info():  # or the revision stays
            with self.database.writing() as connection:
                self._write_info(connection, info)

    def _write_info(self, connection: Connection, info: IndexInfo) -> None:
        text = json.dumps(asdict(info))
        connection.execute("UPDATE header SET about = %s", [text])
        connection.execute("UPDATE sources SET about = %s WHERE id = %s", [text, self._source])

    def add(self, entries: Sequence[Entry], features: Arrays) -> None:
        if not entries:
            return
        count = sum(len(track.sightings) for entry in entries for track in entry.tracks)
        with self.database.writing() as connection:
            query = "UPDATE header SET next = next + %s, items = items + %s RETURNING next - %s, items"
            ((first, total),) = connection.execute(query, [count] * 3)
            if total > limits.DATABASE_IMAGES:
                limit = f"{limits.DATABASE_IMAGES:,}"
                raise UserError(f"The index has reached the limit of {limit} items. Use a second database.")
            blocks.make_blocks(connection, range(first, first + count))
            ids = self._put_files(connection, {file.name: file for file, _ in entries})
            vectors = _packed(features, _shared_info(connection))
            query = f"COPY sightings ({', '.join(SIGHTING_TYPES)}) FROM STDIN (FORMAT BINARY)"
            with connection.cursor().copy(query) as copy:
                copy.set_types(list(SIGHTING_TYPES.values()))
                for file, row in numbered(entries, first):
                    seen = [file.taken + (seconds or 0) for seconds in (row.time, row.start, row.end)]
                    copy.write_row((*row, *seen, *ids[file.name], *next(vectors)))
        blocks.sort_new(self.database)

    def replace_files(self, files: Mapping[bytes, File], without: Collection[int] = ()) -> None:
        if files:
            with self.database.writing() as connection:
                blocks.remove_sightings(connection, "number = ANY(%s)", list(without))
                self._put_files(connection, files)

    def _put_files(self, connection: Connection, files: Mapping[bytes, File]) -> dict[bytes, tuple[int, int]]:
        """Adds the files, or replaces those of these names. Gives the ids of each and its folder, by its new name."""
        assert self._source
        query = f"DELETE FROM files WHERE {self._mine} AND name = ANY(%s) RETURNING name, id"
        earlier = dict[bytes, int](connection.execute(query, [list(files)]).fetchall())
        folders = self._folder_ids(connection, [file.name.rpartition(b"/")[0] for file in files.values()])
        query = "SELECT nextval('files_id_seq') FROM generate_series(1, %s)"
        unused = iter(connection.column(query, len(files) - len(earlier)))
        ids = {}
        with connection.cursor().copy(f"COPY files (source, id, folder, {FILE_COLUMNS}) FROM STDIN") as copy:
            for (name, file), folder in zip(files.items(), folders, strict=True):
                ids[file.name] = (earlier.get(name) or next(unused), folder)
                copy.write_row((self._source, *ids[file.name], *vars(file).values()))
        if earlier:  # their sightings repeat the folder and the times
            now = "(f.folder, taken + coalesce(time, 0), taken + coalesce(start, 0), taken + coalesce(stop, 0))"
            query = (
                f"UPDATE sightings s SET (folder, seen, seen_from, seen_to) = {now} FROM files f"
                f" WHERE file = f.id AND file = ANY(%s) AND (s.folder, seen, seen_from, seen_to) != {now}"
            )
            connection.execute(query, [list(earlier.values())])
        return ids

    def _folder_ids(self, connection: Connection, names: list[bytes]) -> list[int]:
        """Gives the id of each of these folders, and adds those that are new."""
        query = f"SELECT name, id FROM folders WHERE {self._mine} AND name = ANY(%s)"
        ids = dict[bytes, int](connection.execute(query, [list(set(names))]).fetchall())
        for name in set(names) - ids.keys():
            query = "INSERT INTO folders (source, name, camera) VALUES (%s, %s, %s) RETURNING id"
            ids[name] = connection.value(query, self._source, name, camera_of(name + b"/file" if name else b""))
        return [ids[name] for name in names]

    @contextmanager
    def _erasing(self) -> Iterator[Connection]:
        """Opens a transaction for changes, after which a `scrub` is due."""
        with self.database.writing() as connection:
            connection.execute("UPDATE header SET erased = revision")
            yield connection

    def replace_features(self, info: IndexInfo, batches: FeatureBatches, save_model: SaveModel | None) -> None:
        with self.database.session() as connection, _saved(save_model) as model_files:
            connection.take_lock(WHOLE_INDEX, WHOLE_LOCK_SECONDS)
            connection.execute("CREATE TEMP TABLE encoded (own bigint, vector halfvec, others bytea)")
            for numbers, features in batches:
                rows = ((number, *packed) for number, packed in zip(numbers, _packed(features, info), strict=True))
                connection.cursor().executemany("INSERT INTO encoded VALUES (%s, %b, %b)", rows)
            with self._erasing():
                lacking = "SELECT file FROM sightings WHERE NOT EXISTS (SELECT FROM encoded WHERE own = number)"
                _remove_files(connection, f"id IN ({lacking})")
                query = "UPDATE sightings SET (embedding, other_features, cell) = (vector, others, %s) FROM encoded"
                connection.execute(f"{query} WHERE own = number", [blocks.UNSORTED])
                connection.execute("UPDATE blocks SET changed = (SELECT revision FROM header)")
                connection.execute("DELETE FROM cells; DROP TABLE encoded")
                self._write_info(connection, info)
                _upload_model(connection, model_files)
            blocks.sort_new(self.database)
            self.scrub()

    def erase(
        self, names: Collection[bytes], numbers: Collection[int] = (), erasures: Iterable[ErasureRow] = ()
    ) -> None:
        with self._erasing() as connection:
            _remove_files(connection, f"{self._mine} AND name = ANY(%s)", list(names))
            blocks.remove_sightings(connection, "number = ANY(%s)", list(numbers))
            query = f"INSERT INTO erasures VALUES ({self._source}{', %s' * len(ErasureRow._fields)})"
            connection.cursor().executemany(query, erasures)

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        with self._erasing() as connection:
            files = blocks.remove_sightings(connection, "seen < %s", before)
            query = "UPDATE files SET ending = NULL WHERE ending IS NOT NULL AND taken + length < %s"
            connection.execute(query, [before])
            query = "UPDATE files SET progress = NULL WHERE progress::jsonb ? %s AND taken < %s"
            connection.execute(query, [KEPT, before])
            return len(files), set(connection.column("SELECT name FROM files WHERE id = ANY(%s)", list(set(files))))

    def scrub(self) -> None:
        blocks.scrub(self.database)


def _shared_info(connection: Connection) -> IndexInfo:
    return IndexInfo.from_json(json.loads(connection.value("SELECT about FROM header")))


def _matches(connection: Connection, condition: str, value: object) -> list[Match]:
    """Reads the sightings that meet the condition, in the order of their numbers."""
    query = f"SELECT number, track, place, start, stop, source, {FILE_COLUMNS} FROM sightings JOIN files ON file = id"
    found = connection.execute(f"{query} WHERE {condition} ORDER BY number", [value]).fetchall()
    tracks = list({track for _, track, *_ in found} - {None})
    query = "SELECT track, min(seen_from), max(seen_to) FROM sightings WHERE track = ANY(%s) GROUP BY track"
    spans = connection.execute(query, [tracks]).fetchall() if tracks else []
    seen = {track: (local_time(first), local_time(last)) for track, first, last in spans}
    roots = roots_of(connection)
    sites = sites_of(connection)
    matches = []
    for number, track, place, start, stop, source, *record in found:
        file = File(*record)
        path = str(roots[source] / os.fsdecode(file.name))
        seen_from, seen_to = seen.get(track, (None, None))
        times = (start, stop, seen_from, seen_to)
        matches.append(Match(path, 0.0, number, file, Sighting.from_text(place), track, *times, sites.get(source, "")))
    return matches


def _remove_files(connection: Connection, condition: str, *values: object) -> None:
    files = connection.column(f"DELETE FROM files WHERE {condition} RETURNING id", *values)
    blocks.remove_sightings(connection, "file = ANY(%s)", files)


def _packed(features: Arrays, info: IndexInfo) -> Iterator[tuple[HalfVector, bytes | None]]:
    """Gives each row's embedding, and any other features as little-endian fp32 in the order of their names."""
    names = (info.model.shapes.keys() & features.keys()) - {"embedding"}
    others = [np.asarray(features[name], "<f4") for name in sorted(names)]
    for row, embedding in enumerate(features.get("embedding", ())):
        yield HalfVector(embedding), b"".join(array[row].tobytes() for array in others) or None


def _read_features(connection: Connection, numbers: Sequence[int]) -> Arrays:
    """Reverses `_packed` for these sightings. Those that are gone get zeros."""
    shapes = _shared_info(connection).model.shapes
    features = {name: np.zeros((len(numbers), *shape), np.float32) for name, shape in shapes.items()}
    query = "SELECT number, embedding, other_features FROM sightings WHERE number = ANY(%s)"
    found = {number: packed for number, *packed in connection.execute(query, [list(map(int, numbers))], binary=True)}
    for row, number in enumerate(numbers):
        if number in found:
            embedding, packed = found[number]
            features["embedding"][row] = embedding.to_numpy()
            rest = np.frombuffer(packed or b"", "<f4")
            for name in sorted(shapes.keys() - {"embedding"}):
                values, rest = np.split(rest, [math.prod(shapes[name])])
                features[name][row] = values.reshape(shapes[name])
    return features


@contextmanager
def _saved(save_model: SaveModel | None) -> Iterator[list[Path]]:
    """Saves the model, if there is one, in a temporary folder, and gives its files."""
    with TemporaryDirectory() as folder:
        if save_model:
            save_model(Path(folder))
        yield sorted(Path(folder).iterdir())


def _upload_model(connection: Connection, files: list[Path]) -> None:
    """Replaces the index's copy of its model. With no files, it keeps none."""
    connection.execute("TRUNCATE model_files")
    for path in files:
        with path.open("rb") as file:
            for part in range(path.stat().st_size // MODEL_PART_BYTES + 1):
                row = [path.name, part, file.read(MODEL_PART_BYTES)]
                connection.execute("INSERT INTO model_files VALUES (%s, %s, %b)", row)
    connection.execute("UPDATE header SET model_saved = %s", [time.time() if files else None])
