"""An index in a folder: a catalogue, a file of vectors for each feature, and a copy of its model."""

import json
import math
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Self

import numpy as np

from tbps.footage.clocks import local_time
from tbps.footage.tracks import Sighting
from tbps.inference.encoder import Arrays
from tbps.search.records import KEPT, Entry, ErasureRow, File, Filter, IndexInfo, Match
from tbps.search.stores.catalogue import CATALOGUE, Catalogue, FilterTable, connected, create_catalogue, transaction
from tbps.search.stores.store import FILE_COLUMNS, FeatureBatches, SaveModel, Store, numbered
from tbps.utils import limits
from tbps.utils.directory import exclusive, makedir
from tbps.utils.errors import UserError

GATHERED_AT_ONCE = 256  # vectors, so that their copy stays in the cache
PUT_FILE = f"INSERT INTO files VALUES (?{', ?' * len(fields(File))})"
HAS_ROW = "id IN (SELECT file FROM sightings WHERE row IN ?)"


class FolderStore(Store):
    """A sighting counts once the catalogue names it, which happens after its features are on disk.

    Each change of the model makes a new edition of the features' files and of the model's folder.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unscrubbed = folder / ".unscrubbed"  # exists while the folder may hold features of no sighting
        self._mapped: tuple[str, Arrays] | None = None  # each with the `_state` that it belongs to
        self._filter_table: tuple[str, FilterTable] | None = None
        self.revision()  # refuses a folder that is no index
        if self._unscrubbed.exists():  # a command was killed, unless it still has the lock
            with suppress(UserError, OSError), exclusive(folder, wait=False):
                self.scrub()

    def __str__(self) -> str:
        return str(self.folder)

    @staticmethod
    def exists(folder: Path) -> bool:
        """Says whether `folder` is an index."""
        return (folder / CATALOGUE).is_file()

    @classmethod
    def create(cls, folder: Path, info: IndexInfo) -> Self:
        """Makes an empty index, unless another process has just made one there."""
        makedir(folder)
        with exclusive(folder):
            if not cls.exists(folder):
                VectorFiles(folder, 0, info.model.shapes).start_afresh()
                create_catalogue(folder, info)
        return cls(folder)

    def _vector_files(self, catalogue: Catalogue) -> "VectorFiles":
        return VectorFiles(self.folder, catalogue.header["edition"], catalogue.header["about"]["model"]["shapes"])

    def _model_folder(self, edition: int) -> Path:
        return self.folder / f"model.{edition}"

    def _state(self, catalogue: Catalogue) -> str:
        return f"{catalogue.header['id']} {catalogue.revision} {(self.folder / CATALOGUE).stat().st_mtime_ns}"

    def _arrays(self, catalogue: Catalogue) -> Arrays:
        state = self._state(catalogue)
        if not (mapped := self._mapped) or mapped[0] != state:
            self._mapped = mapped = (state, self._vector_files(catalogue).mapped(catalogue.rows))
        return mapped[1]

    def _rows_passing(self, catalogue: Catalogue, where: Filter) -> np.ndarray:
        if where == Filter():
            return np.delete(np.arange(catalogue.rows), catalogue.column("SELECT row FROM vacant"))
        state = self._state(catalogue)
        if not (table := self._filter_table) or table[0] != state:
            self._filter_table = table = (state, FilterTable(catalogue))
        return table[1].rows(catalogue, where)

    # Reading

    def info(self) -> IndexInfo:
        with transaction(self.folder) as catalogue:
            info = IndexInfo.from_json(catalogue.header["about"])
            origin = {kind: catalogue.located(place) for kind, place in info.model.origin.items()}
            if info.detection:
                info.detection["detector"] = catalogue.located(info.detection["detector"])
            return replace(info, images=str(catalogue.root()), model=replace(info.model, origin=origin))

    def revision(self) -> str:
        with transaction(self.folder) as catalogue:
            return f"{catalogue.header['id']}-{catalogue.revision}"

    def count(self) -> int:
        with transaction(self.folder) as catalogue:
            return catalogue.rows - catalogue.column("SELECT count(*) FROM vacant")[0]

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> list[Match]:
        with transaction(self.folder) as catalogue:
            vectors = self._arrays(catalogue)["embedding"]
            scores = _top_k(vectors, vector, self._rows_passing(catalogue, where), count)
            found = _matches_by_row(catalogue, "row IN ?", list(scores))
        return [replace(found[row], score=score) for row, score in scores.items()]

    def features(self, numbers: Sequence[int]) -> Arrays:
        with transaction(self.folder) as catalogue:
            rows = np.array(_rows_of(catalogue, numbers), int)
            features = {name: array[rows] for name, array in self._arrays(catalogue).items()}
        for array in features.values():
            array[rows < 0] = 0
        return features

    def sample(self, count: int) -> np.ndarray:
        with transaction(self.folder) as catalogue:
            vectors = self._arrays(catalogue)["embedding"][:: catalogue.rows // count + 1]
            return vectors[vectors.any(1)]  # a vacant row holds zeros

    def cameras(self) -> list[str]:
        with transaction(self.folder) as catalogue:
            return catalogue.cameras()

    def own_model(self) -> Path | None:
        with transaction(self.folder) as catalogue:
            folder = self._model_folder(catalogue.header["edition"])
            return folder if folder.is_dir() else None

    def erasures(self) -> list[ErasureRow]:
        with transaction(self.folder) as catalogue:
            rows = catalogue.run("SELECT * FROM erasures").fetchall()
        return [
            ErasureRow._make(json.loads(value) if isinstance(value, str) else value for value in row) for row in rows
        ]

    def _files(self, condition: str, *values: object) -> list[File]:
        with transaction(self.folder) as catalogue:
            return [File(*row) for row in catalogue.run(f"SELECT {FILE_COLUMNS} FROM files WHERE {condition}", *values)]

    def _sightings(self, condition: str, value: object) -> list[Match]:
        with transaction(self.folder) as catalogue:
            return list(_matches_by_row(catalogue, condition, value).values())

    # Changing

    @contextmanager
    def changing(self) -> Iterator[None]:
        with exclusive(self.folder):
            if self._unscrubbed.exists():
                self.scrub()
            yield
            with transaction(self.folder) as catalogue:
                FilterTable.save(catalogue)

    def set_info(self, info: IndexInfo, save_model: SaveModel | None = None) -> None:
        with transaction(self.folder) as catalogue:
            header = catalogue.header
        if save_model:
            self._save_model(save_model, header["edition"])
        if header["about"] != asdict(info) or header["folder"] != str(self.folder.resolve()):  # or the revision stays
            with transaction(self.folder, writing=True) as catalogue:
                catalogue.write_header(info, header["edition"])

    def _save_model(self, save_model: SaveModel, edition: int) -> None:
        partial = self.folder / "model.partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            save_model(partial)
            shutil.rmtree(self._model_folder(edition), ignore_errors=True)
            partial.rename(self._model_folder(edition))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def add(self, entries: Sequence[Entry], features: Arrays) -> None:
        was_scrubbed = not self._unscrubbed.exists()
        self._unscrubbed.touch()
        with transaction(self.folder, writing=True) as catalogue:
            ids = _put_files(catalogue, {file.name: file for file, _ in entries})
            sightings = list(numbered(entries, catalogue.next_number))
            reused = catalogue.column("SELECT row FROM vacant LIMIT ?", len(sightings))
            total = catalogue.rows + len(sightings) - len(reused)
            if total > limits.INDEX_IMAGES:
                raise UserError(f"{self} has reached the limit of {limits.INDEX_IMAGES:,} items. Index in parts.")
            rows = [*reused, *range(catalogue.rows, total)]
            catalogue.database.executemany(
                "INSERT INTO sightings (row, file, number, place, track, time, start, end) VALUES (?,?,?,?,?,?,?,?)",
                ((row, ids[file.name], *sighting) for row, (file, sighting) in zip(rows, sightings, strict=True)),
            )
            catalogue.run("DELETE FROM vacant WHERE row IN ?", reused)
            catalogue.run("UPDATE counters SET next = next + ?, rows = ?", len(sightings), total)
            self._vector_files(catalogue).write(rows, features)
        if was_scrubbed:
            self._unscrubbed.unlink()

    def replace_files(self, files: Mapping[bytes, File], without: Collection[int] = ()) -> None:
        with transaction(self.folder, writing=True) as catalogue:
            catalogue.remove_sightings("number IN ?", list(without))
            _put_files(catalogue, files)

    def replace_features(self, info: IndexInfo, batches: FeatureBatches, save_model: SaveModel | None) -> None:
        self._unscrubbed.touch()
        with transaction(self.folder) as catalogue:
            edition = catalogue.header["edition"] + 1
            is_missing = np.ones(catalogue.rows, bool)
        vectors = VectorFiles(self.folder, edition, info.model.shapes)
        vectors.start_afresh()
        if save_model:
            self._save_model(save_model, edition)
        for numbers, features in batches:
            with transaction(self.folder) as catalogue:
                rows = _rows_of(catalogue, numbers)
            vectors.write(rows, features)
            is_missing[rows] = False
        missing = np.flatnonzero(is_missing).tolist()
        vectors.write_zeros(missing, vectors.paths)
        with transaction(self.folder, writing=True) as catalogue:
            catalogue.remove_files(HAS_ROW, missing)
            catalogue.write_header(info, edition)
        self.scrub()

    def erase(
        self, names: Collection[bytes], numbers: Collection[int] = (), erasures: Iterable[ErasureRow] = ()
    ) -> None:
        self._unscrubbed.touch()
        with transaction(self.folder, writing=True) as catalogue:
            catalogue.remove_files("name IN ?", list(names))
            catalogue.remove_sightings("number IN ?", list(numbers))
            rows = (
                [json.dumps(value) if isinstance(value, list) else value for value in erasure] for erasure in erasures
            )
            catalogue.database.executemany("INSERT INTO erasures VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        self._unscrubbed.touch()
        with transaction(self.folder, writing=True) as catalogue:
            expired = "sightings JOIN files ON file = id WHERE taken + coalesce(time, 0) < ?"
            names = set(catalogue.column(f"SELECT DISTINCT name FROM {expired}", before))
            count = catalogue.run(f"INSERT INTO vacant SELECT row FROM {expired}", before).rowcount
            catalogue.run("DELETE FROM sightings WHERE row IN (SELECT row FROM vacant)")
            catalogue.run("UPDATE files SET ending = NULL WHERE ending IS NOT NULL AND taken + length < ?", before)
            is_finished = f"json_type(progress, '$.{KEPT}') NOTNULL"
            catalogue.run(f"UPDATE files SET progress = NULL WHERE {is_finished} AND taken < ?", before)
            return count, names

    def scrub(self) -> None:
        with transaction(self.folder) as catalogue:
            vectors = self._vector_files(catalogue)
            vectors.keep_only(catalogue.rows, catalogue.column("SELECT row FROM vacant"))
            model = self._model_folder(catalogue.header["edition"])
        for path in {*self.folder.glob("*.f32"), *self.folder.glob(".*filters_*")} - set(vectors.paths.values()):
            path.unlink()
        for folder in {*self.folder.glob("model.[0-9]*"), *self.folder.glob("model.partial")} - {model}:
            shutil.rmtree(folder)
        with connected(self.folder / CATALOGUE) as database:
            database.execute("VACUUM")  # so that nothing deleted lingers in an unused part of the file
        self._unscrubbed.unlink(missing_ok=True)

    def repair(self) -> int:
        with transaction(self.folder) as catalogue:
            if (whole := self._vector_files(catalogue).whole_rows()) >= catalogue.rows:
                return 0
        with transaction(self.folder, writing=True) as catalogue:
            lost = catalogue.remove_files(HAS_ROW, list(range(whole, catalogue.rows)))
            catalogue.run("DELETE FROM vacant WHERE row >= ?", whole)
            catalogue.run("UPDATE counters SET rows = ?", whole)
        self.scrub()
        return lost


def _rows_of(catalogue: Catalogue, numbers: Sequence[int]) -> list[int]:
    """Gives the row of each of these sightings, or -1 if it is gone."""
    rows = dict(catalogue.run("SELECT number, row FROM sightings WHERE number IN ?", list(numbers)))
    return [rows.get(number, -1) for number in numbers]


def _matches_by_row(catalogue: Catalogue, condition: str, value: object) -> dict[int, Match]:
    """Reads the sightings that meet the condition, in the order of their numbers."""
    both = "sightings JOIN files ON file = id"
    query = f"SELECT number, track, row, place, start, end, {FILE_COLUMNS} FROM {both} WHERE {condition}"
    found = sorted(catalogue.run(query, value))
    tracks = list({track for _, track, *_ in found} - {None})
    query = f"SELECT track, min(taken + start), max(taken + end) FROM {both} WHERE track IN ? GROUP BY track"
    spans = catalogue.run(query, tracks) if tracks else []
    seen = {track: (local_time(first), local_time(last)) for track, first, last in spans}
    root = catalogue.root()
    matches = {}
    for number, track, row, place, start, end, *record in found:
        file = File(*record)
        path = str(root / os.fsdecode(file.name))
        matches[row] = Match(
            path, 0.0, number, file, Sighting.from_text(place), track, start, end, *seen.get(track, ())
        )
    return matches


def _put_files(catalogue: Catalogue, files: Mapping[bytes, File]) -> dict[bytes, int | None]:
    """Adds the files, or replaces those of these names, which they may swap. Gives their ids by their new names."""
    ids = dict(catalogue.run("SELECT name, id FROM files WHERE name IN ?", list(files)))
    catalogue.run("DELETE FROM files WHERE id IN ?", list(ids.values()))
    names = sorted(files, key=lambda name: name not in ids)  # new files come last, or they could take the others' ids
    rows = {files[name].name: (ids.get(name), *vars(files[name]).values()) for name in names}
    return {name: catalogue.database.execute(PUT_FILE, row).lastrowid for name, row in rows.items()}


def _top_k(vectors: np.ndarray, query: np.ndarray, rows: np.ndarray, count: int) -> dict[int, float]:
    """Gives the `count` highest dot products of these rows with `query`, by row and best first."""
    if 5 * len(rows) < len(vectors):  # copying a few rows is faster than reading all
        rows = np.sort(rows)
        parts = np.split(rows, range(GATHERED_AT_ONCE, len(rows), GATHERED_AT_ONCE))
        scores = np.concatenate([vectors[part] @ query for part in parts])
    else:
        scores = (vectors @ query)[rows]
    if not np.isfinite(scores).all():
        raise UserError("Some scores are not finite, so the model or the index is damaged. Make the index again.")
    best = np.argpartition(scores, -count)[-count:] if count < len(rows) else np.arange(len(rows))
    best = best[np.lexsort((rows[best], -scores[best]))]
    return dict(zip(rows[best].tolist(), scores[best].tolist(), strict=True))


class VectorFiles:
    """One edition of the features: a flat file of little-endian fp32 for each, with a row for each sighting."""

    def __init__(self, folder: Path, edition: int, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = shapes  # of one row
        self.paths = {name: folder / (f"{name}.{edition}.f32" if edition else f"{name}.f32") for name in shapes}

    def _row_bytes(self, name: str) -> int:
        return 4 * math.prod(self.shapes[name])

    def _rows_in(self, name: str) -> int:
        return self.paths[name].stat().st_size // self._row_bytes(name) if self.paths[name].is_file() else 0

    def whole_rows(self) -> int:
        """Counts the rows that all the files have."""
        return min(map(self._rows_in, self.paths))

    def start_afresh(self) -> None:
        """Makes new, empty files. A server may still have the ones of a deleted index mapped."""
        for path in self.paths.values():
            path.unlink(missing_ok=True)
            path.touch()

    def write(self, rows: Sequence[int], features: Arrays) -> None:
        """Writes these rows, and returns once they are on the disk."""
        for name in self.paths.keys() & features.keys():  # a model's `unstored` ones have no file
            self.paths[name].touch()
            with self.paths[name].open("r+b") as file:
                for row, vector in zip(rows, np.asarray(features[name], "<f4"), strict=True):
                    file.seek(row * vector.nbytes)
                    file.write(vector.tobytes())
                file.flush()
                os.fsync(file.fileno())

    def write_zeros(self, rows: Sequence[int], names: Iterable[str]) -> None:
        """Overwrites these rows of these features."""
        if rows:
            self.write(rows, {name: np.broadcast_to(np.float32(0), (len(rows), *self.shapes[name])) for name in names})

    def keep_only(self, rows: int, vacant: Sequence[int]) -> None:
        """Overwrites the vacant rows with zeros, and cuts off any rows past the first so many."""
        for name, path in self.paths.items():
            present = self._rows_in(name)
            self.write_zeros([row for row in vacant if row < present], [name])  # a truncated file must not look whole
            if path.is_file() and path.stat().st_size > rows * self._row_bytes(name):
                os.truncate(path, rows * self._row_bytes(name))

    def mapped(self, rows: int) -> Arrays:
        """Maps the first so many rows into memory."""
        arrays = {}
        for name, path in self.paths.items():
            if self._rows_in(name) < rows:
                raise UserError(f"{path} is missing or truncated. Run `tbps index` again to repair it.")
            shape = (rows, *self.shapes[name])
            arrays[name] = np.asarray(np.memmap(path, "<f4", "r", shape=shape)) if rows else np.empty(shape, "<f4")
        return arrays
