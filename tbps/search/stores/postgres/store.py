"""The `Store` of a database."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Self

import numpy as np

from tbps.footage.clocks import Clocks
from tbps.footage.detection import as_box
from tbps.inference.protocol import Arrays
from tbps.search.filters import Filter
from tbps.search.records import KEPT, About, Entry, Erasure, File, Match
from tbps.search.stores.postgres import cells, filters, model_copy, rows, schema, scrubbing
from tbps.search.stores.postgres.database import Connection, Database, column, lock, value
from tbps.search.stores.postgres.rows import FILE
from tbps.search.stores.postgres.sources import roots_of, source_for
from tbps.search.stores.store import FILES_AT_ONCE, SaveModel, Store, StoreError, below, exactly
from tbps.utils.directory import LOCK_SECONDS

ERASURE = ", ".join(field.name for field in fields(Erasure))
WHOLE_LOCK_SECONDS = 120  # for every indexer to finish its update


class PostgresStore(Store):
    """With a `source`, it shows and changes only the files of that indexed folder, which lies at `root`.

    All sources share the model, the way of finding people, and the retention period.
    """

    def __init__(self, database: Database, source: int | None = None, root: Path | None = None) -> None:
        self.database, self._source, self._root = database, source, root
        self._mine = f"source = {source}" if source else "true"

    def __str__(self) -> str:
        return str(self.database)

    @classmethod
    def find(cls, url: str, indexed: Path | None = None) -> Self | None:
        """None if the database holds no index. `indexed` is the folder or file of an update."""
        if not schema.has_index(database := Database(url)):
            return None
        return cls(database, *source_for(database, indexed)) if indexed else cls(database)

    @classmethod
    def create(cls, url: str, indexed: Path, about: About) -> Self:
        """An empty index, unless another process has just made one there."""
        schema.create(database := Database(url), json.dumps(asdict(about)))
        return cls(database, *source_for(database, indexed))

    def parts(self) -> list[Store]:
        with self.database.reading() as connection:
            return [PostgresStore(self.database, *source) for source in roots_of(connection).items()]

    def _about(self, connection: Connection) -> About:
        shared = About.from_plain(json.loads(value(connection, "SELECT about FROM header")))
        if not self._source:
            return shared
        own = value(connection, "SELECT about FROM sources WHERE id = %s", self._source)
        about = About.from_plain(json.loads(own)) if own else replace(shared, clocks=Clocks(), clocks_applied=True)
        model = about.model if about.model.is_same_as(shared.model) else shared.model
        return replace(about, images=str(self._root), model=model, kept_from=shared.kept_from)

    def _files(self, condition: str, *values: object) -> list[File]:
        with self.database.reading() as connection:
            query = f"SELECT {FILE} FROM files WHERE {self._mine} AND {condition}"
            return [File(*row) for row in connection.execute(query, values)]

    # Searching

    def about(self) -> About:
        with self.database.reading() as connection:
            return self._about(connection)

    def revision(self) -> str:
        with self.database.reading() as connection:
            return value(connection, "SELECT id || '-' || revision FROM header")

    def count(self) -> int:
        own = f"SELECT count(*) FROM sightings WHERE folder IN (SELECT id FROM folders WHERE {self._mine})"
        with self.database.reading() as connection:
            return value(connection, own if self._source else "SELECT items FROM header")

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> list[Match]:
        with self.database.reading() as connection:
            scores = cells.best_numbers(
                connection, vector, count, *filters.condition_of(connection, where, self._source)
            )
            found = {match.number: match for match in rows.matches_where(connection, "number = ANY(%s)", list(scores))}
        return [replace(found[number], score=score) for number, score in scores.items()]

    def get(self, number: int) -> list[Match]:
        with self.database.reading() as connection:
            found = rows.matches_where(connection, f"{self._mine} AND number = %s", number)
            if found and found[0].track is not None:
                return rows.matches_where(connection, "track = %s", found[0].track)
            return found

    def features(self, numbers: Sequence[int]) -> Arrays:
        with self.database.reading() as connection:
            return rows.features_of(connection, numbers, self._about(connection).model.shapes)

    def sample(self, count: int) -> np.ndarray:
        with self.database.reading() as connection:
            if value(connection, "SELECT items FROM header") <= count:
                numbers = column(connection, "SELECT number FROM sightings ORDER BY number")
            else:
                first, last = connection.execute("SELECT min(number), max(number) FROM sightings").fetchall()[0]
                following = "SELECT number FROM sightings WHERE number >= one ORDER BY number LIMIT 1"
                places = np.linspace(first, last, count).astype(int).tolist()
                numbers = column(connection, f"SELECT DISTINCT ({following}) FROM unnest(%s::bigint[]) one", places)
            shapes = {"embedding": self._about(connection).model.shapes["embedding"]}
            return rows.features_of(connection, numbers, shapes)["embedding"]

    def cameras(self) -> list[str]:
        with self.database.reading() as connection:
            return filters.cameras(connection)

    def guessed_file(self) -> bytes | None:
        return next((file.name for file in self._files("time_source = 'guess' LIMIT 1")), None)

    def own_model(self) -> Path | None:
        return model_copy.local_copy(self.database)

    # Listing

    def files(self, within: bytes = b"", *, with_problem: bool = False) -> Iterator[File]:
        condition = "name >= %s AND name < %s" + (" AND problem != ''" if with_problem else "")
        for first, end in (exactly(within), below(within)):
            while part := self._files(f"{condition} ORDER BY name LIMIT %s", first, end, FILES_AT_ONCE):
                yield from part
                first = exactly(part[-1].name)[1]

    def files_named(self, names: Collection[bytes]) -> list[File]:
        return self._files("name = ANY(%s)", list(names))

    def files_of_size(self, sizes: Collection[int]) -> list[File]:
        return self._files("size = ANY(%s)", list(sizes))

    def files_ending(self, after: float, before: float) -> list[File]:
        return self._files("ending IS NOT NULL AND taken + length BETWEEN %s AND %s", after, before)

    def sightings_in(self, names: Collection[bytes]) -> list[Match]:
        with self.database.reading() as connection:
            return rows.matches_where(connection, f"{self._mine} AND name = ANY(%s)", list(names))

    def erasures(self) -> list[Erasure]:
        """What was forgotten in another source counts here by its content, but not by its name."""
        with self.database.reading() as connection:
            found = connection.execute(f"SELECT {self._mine}, {ERASURE} FROM erasures").fetchall()
        return [
            Erasure(name if is_mine else None, content, pixels, frame, box and as_box(box), *rest)
            for is_mine, name, content, pixels, frame, box, *rest in found
        ]

    # Changing

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The updates of different sources run side by side. Whatever concerns them all waits for those."""
        with self.database.session() as connection:
            if self._source:
                lock(connection, self._source, LOCK_SECONDS)
                lock(connection, schema.WHOLE_INDEX, 0, shared=True)
            else:
                lock(connection, schema.WHOLE_INDEX, WHOLE_LOCK_SECONDS)
            if value(connection, "SELECT erased > scrubbed FROM header"):
                with suppress(StoreError):  # a long backup must not stop the indexing
                    self.scrub()
            yield

    def describe(self, about: About) -> None:
        if about == self.about():
            return  # so that an update with nothing new changes nothing
        with self.database.writing() as connection:
            self._describe(connection, about)

    def _describe(self, connection: Connection, about: About) -> None:
        connection.execute("UPDATE header SET about = %s", [text := json.dumps(asdict(about))])
        connection.execute("UPDATE sources SET about = %s WHERE id = %s", [text, self._source])

    def keep_model(self, save: SaveModel) -> None:
        """Each machine may have the model in a place of its own, and one copy serves them all."""
        if not self.own_model():
            with model_copy.saved(save) as folder, self.database.writing() as connection:
                if not value(connection, "SELECT model_saved FROM header"):
                    model_copy.upload(connection, folder)

    def add(self, entries: Sequence[Entry], features: Arrays) -> None:
        assert self._source
        if entries:
            with self.database.writing() as connection:
                rows.add_entries(connection, self._source, entries, features, self._about(connection).model.shapes)
            cells.sort_new(self.database)

    def replace_files(self, files: dict[bytes, File]) -> None:
        assert self._source
        if files:
            with self.database.writing() as connection:
                rows.put_files(connection, self._source, files)

    @contextmanager
    def _erasing(self) -> Iterator[Connection]:
        with self.database.writing() as connection:
            connection.execute("UPDATE header SET erased = revision")
            yield connection

    def erase(self, names: Collection[bytes], numbers: Collection[int] = (), erasures: Iterable[Erasure] = ()) -> None:
        with self._erasing() as connection:
            rows.remove_files(connection, f"{self._mine} AND name = ANY(%s)", list(names))
            rows.remove_sightings(connection, "number = ANY(%s)", list(numbers))
            records = ([list(x) if isinstance(x, tuple) else x for x in vars(one).values()] for one in erasures)
            query = f"INSERT INTO erasures VALUES ({self._source}{', %s' * len(fields(Erasure))})"
            connection.cursor().executemany(query, records)

    def reopen(self, file: File, numbers: Collection[int]) -> None:
        assert self._source
        with self.database.writing() as connection:
            rows.remove_sightings(connection, "number = ANY(%s)", list(numbers))
            rows.put_files(connection, self._source, {file.name: file})

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        with self._erasing() as connection:
            files = rows.remove_sightings(connection, "seen < %s", before)
            query = "UPDATE files SET ending = NULL WHERE ending IS NOT NULL AND taken + length < %s"
            connection.execute(query, [before])
            query = "UPDATE files SET progress = NULL WHERE progress::jsonb ? %s AND taken < %s"
            connection.execute(query, [KEPT, before])
            return len(files), set(column(connection, "SELECT name FROM files WHERE id = ANY(%s)", list(set(files))))

    def scrub(self) -> None:
        scrubbing.scrub(self.database)

    def repair(self) -> int:
        return 0  # a sighting and its features are one row

    def replace_features(
        self, about: About, batches: Iterable[tuple[Sequence[int], Arrays]], save: SaveModel | None
    ) -> None:
        with self.database.session() as connection, model_copy.saved(save) as model:
            lock(connection, schema.WHOLE_INDEX, WHOLE_LOCK_SECONDS)
            connection.execute("CREATE TEMP TABLE encoded (own bigint, vector halfvec, others bytea)")
            for numbers, features in batches:
                records = zip(numbers, rows.packed(features, about.model.shapes), strict=True)
                query = "INSERT INTO encoded VALUES (%s, %b, %b)"
                connection.cursor().executemany(query, ((number, *own) for number, own in records))
            with self._erasing():
                lacking = "SELECT file FROM sightings WHERE NOT EXISTS (SELECT FROM encoded WHERE own = number)"
                rows.remove_files(connection, f"id IN ({lacking})")
                query = "UPDATE sightings SET (embedding, other_features, cell) = (vector, others, %s) FROM encoded"
                connection.execute(f"{query} WHERE own = number", [cells.UNSORTED])
                connection.execute("UPDATE blocks SET changed = (SELECT revision FROM header)")
                connection.execute("DELETE FROM cells; DROP TABLE encoded")
                self._describe(connection, about)
                model_copy.upload(connection, model)
            cells.sort_new(self.database)
            self.scrub()
