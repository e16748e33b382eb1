"""An index in a folder: a catalogue, a file of vectors for each feature, and a copy of its model."""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from tbps.inference.encoder import Arrays
from tbps.search.records import File, Filter, IndexInfo, TracksByFile
from tbps.search.stores.catalogue import CATALOGUE, Catalogue, FilterTable, connected, create_catalogue, transaction
from tbps.search.stores.store import FeatureBatches, SaveModel, Store, numbered, write_folder
from tbps.utils import UserError, exclusive, limits

GATHERED_AT_ONCE = 256  # vectors, so that their copy stays in the cache
PUT_FILE = f"INSERT INTO files VALUES (?{', ?' * len(fields(File))})"
HAS_ROW = "id IN (SELECT file FROM sightings WHERE row IN ?)"
WANTED = ".wanted"  # a command holds this lock while it waits for the folder's
VACUUM_SECONDS = 3600  # for so long, a quick scrub puts off rewriting the whole catalogue,
VACUUM_BYTES = 2**22  # unless that is smaller than this
T = TypeVar("T")


class FolderStore(Store[Catalogue]):
    """A sighting counts once the catalogue names it, which happens after its features are on disk.

    Each change of the model makes a new edition of the features' files and of the model's folder.
    """

    _joined = (
        "(SELECT *, 0 AS source, end AS stop, taken + coalesce(time, 0) AS seen FROM sightings JOIN files ON file = id)"
    )
    _mine = "true"
    _add_erasure = "INSERT INTO erasures VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unscrubbed = folder / ".unscrubbed"  # exists while the folder may hold features of no sighting
        self._unvacuumed = folder / ".unvacuumed"  # dates from the first quick scrub since the last whole one
        self._cache: dict[object, tuple[object, Any]] = {}
        self.revision()  # refuses a folder that is no index
        if self._unscrubbed.exists():  # a command was killed, unless it still has the lock
            with suppress(UserError, OSError), exclusive(folder, wait=False):
                self.scrub()

    def __str__(self) -> str:
        return str(self.folder)

    @classmethod
    def create(cls, folder: Path, info: IndexInfo) -> Self:
        """Makes an empty index, unless another process has just made one there."""
        with exclusive(folder):
            if not (folder / CATALOGUE).is_file():
                VectorFiles(folder, 0, info.model.shapes).start_afresh(0)
                create_catalogue(folder, info)
        return cls(folder)

    def _reading(self) -> AbstractContextManager[Catalogue]:
        return transaction(self.folder)

    def _writing(self, *, erasing: bool = False) -> AbstractContextManager[Catalogue]:
        if erasing:
            self._unscrubbed.touch()
        return transaction(self.folder, writing=True)

    def _model_folder(self, edition: int) -> Path:
        return self.folder / f"model.{edition}"

    def _cached(self, make: Callable[[Catalogue], T], catalogue: Catalogue) -> T:
        """Gives `make(catalogue)`, which is kept until the index changes."""
        state = (catalogue.header["id"], catalogue.revision, (self.folder / CATALOGUE).stat().st_mtime_ns)
        if not (kept := self._cache.get(make)) or kept[0] != state:
            kept = self._cache[make] = (state, make(catalogue))
        return kept[1]

    # Reading

    def info(self) -> IndexInfo:
        with self._reading() as catalogue:
            info = IndexInfo.from_json(catalogue.header["about"])
            origin = {kind: catalogue.located(place) for kind, place in info.model.origin.items()}
            if info.detection:
                info.detection["detector"] = catalogue.located(info.detection["detector"])
            return replace(info, images=str(catalogue.root()), model=replace(info.model, origin=origin))

    def revision(self) -> str:
        with self._reading() as catalogue:
            return f"{catalogue.header['id']}-{catalogue.revision}"

    def count(self) -> int:
        with self._reading() as catalogue:
            return catalogue.rows - catalogue.value("SELECT count(*) FROM vacant")

    def _sources(self, catalogue: Catalogue) -> dict[int, tuple[Path, str]]:
        return {0: (catalogue.root(), "")}

    def _top_k(self, catalogue: Catalogue, vector: np.ndarray, count: int, where: Filter) -> dict[int, float]:
        vectors = self._cached(_arrays, catalogue)["embedding"]
        if where == Filter():
            rows = _occupied_rows(catalogue)
        else:
            rows = self._cached(FilterTable, catalogue).rows(catalogue, where)
        if 5 * len(rows) < len(vectors):  # copying a few rows is faster than reading all
            rows = np.sort(rows)
            parts = np.split(rows, range(GATHERED_AT_ONCE, len(rows), GATHERED_AT_ONCE))
            scores = np.concatenate([vectors[part] @ vector for part in parts])
        else:
            scores = (vectors @ vector)[rows]
        if not np.isfinite(scores).all():
            raise UserError("Some scores are not finite, so the model or the index is damaged. Make the index again.")
        best = np.argpartition(scores, -count)[-count:] if count < len(rows) else np.arange(len(rows))
        best = best[np.lexsort((rows[best], -scores[best]))]
        numbers = dict(catalogue.run("SELECT row, number FROM sightings WHERE row IN ?", rows[best].tolist()))
        return {numbers[row]: score for row, score in zip(rows[best].tolist(), scores[best].tolist(), strict=True)}

    def features(self, numbers: Sequence[int]) -> Arrays:
        with self._reading() as catalogue:
            rows = np.array(_rows_of(catalogue, numbers), int)
            features = {name: array[rows] for name, array in self._cached(_arrays, catalogue).items()}
        for array in features.values():
            array[rows < 0] = 0
        return features

    def sample(self, count: int) -> np.ndarray:
        with self._reading() as catalogue:
            rows = _occupied_rows(catalogue)
            return self._cached(_arrays, catalogue)["embedding"][rows[:: len(rows) // count + 1]]

    def cameras(self) -> list[str]:
        with self._reading() as catalogue:
            return self._cached(Catalogue.cameras, catalogue)

    def own_model(self) -> Path | None:
        with self._reading() as catalogue:
            folder = self._model_folder(catalogue.edition)
            return folder if folder.is_dir() else None

    # Changing

    @contextmanager
    def changing(self) -> Iterator[None]:
        with FileLock(self.folder / WANTED):
            lock = FileLock(self.folder / ".lock").acquire()
        with lock:
            self._keep_private()
            is_due = self._unvacuumed.exists() and time.time() - self._unvacuumed.stat().st_mtime > VACUUM_SECONDS
            if is_due or self._unscrubbed.exists():
                self.scrub()
            yield
            self._keep_private()

    def _keep_private(self) -> None:
        """Closes a folder that is open to everyone. Its files allow no more than it does, so a group can share it."""
        allowed = 0o700 if (mode := self.folder.stat().st_mode) & 0o007 else mode | 0o700
        for path in (self.folder, *self.folder.iterdir()):
            with suppress(OSError):  # it is another user's
                path.chmod(path.stat().st_mode & allowed)

    def is_wanted(self) -> bool:
        with suppress(Timeout), FileLock(self.folder / WANTED, timeout=0):
            return False
        return True

    def set_info(self, info: IndexInfo, save_model: SaveModel | None = None) -> None:
        with self._reading() as catalogue:
            header = catalogue.header
        if save_model:
            write_folder(self._model_folder(header["edition"]), save_model)
        if header["about"] != asdict(info) or header["folder"] != str(self.folder.resolve()):  # or the revision stays
            with self._writing() as catalogue:
                catalogue.write_header(info, header["edition"])

    def add(self, files: TracksByFile, features: Arrays) -> None:
        was_scrubbed = not self._unscrubbed.exists()
        with self._writing(erasing=True) as catalogue:  # a kill would leave features of no sighting
            ids = self._put_files(catalogue, {file.name: file for file in files})
            sightings = list(numbered(files, catalogue.next_number))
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
            _vector_files(catalogue).write(rows, features)
        if was_scrubbed:
            self._unscrubbed.unlink()

    def _put_files(self, catalogue: Catalogue, files: Mapping[bytes, File]) -> dict[bytes, int | None]:
        """Gives their ids by their new names."""
        ids = dict(catalogue.run("SELECT name, id FROM files WHERE name IN ?", list(files)))
        catalogue.run("DELETE FROM files WHERE id IN ?", list(ids.values()))
        names = sorted(files, key=lambda name: name not in ids)  # new files come last, or they could take these ids
        rows = {files[name].name: (ids.get(name), *vars(files[name]).values()) for name in names}
        return {name: catalogue.database.execute(PUT_FILE, row).lastrowid for name, row in rows.items()}

    def _remove_sightings(self, catalogue: Catalogue, condition: str, value: object) -> list[int]:
        files = dict(catalogue.run(f"SELECT row, file FROM {self._joined} WHERE {condition}", value))
        catalogue.run("INSERT INTO vacant SELECT row FROM sightings WHERE row IN ?", list(files))
        catalogue.run("DELETE FROM sightings WHERE row IN ?", list(files))
        return list(files.values())

    def replace_features(self, info: IndexInfo, batches: FeatureBatches, save_model: SaveModel | None) -> None:
        self._unscrubbed.touch()
        with self._reading() as catalogue:
            edition = catalogue.edition + 1
            is_missing = np.ones(catalogue.rows, bool)
        vectors = VectorFiles(self.folder, edition, info.model.shapes)
        vectors.start_afresh(len(is_missing))
        if save_model:
            write_folder(self._model_folder(edition), save_model)
        for numbers, features in batches:
            with self._reading() as catalogue:
                rows = _rows_of(catalogue, numbers)
            vectors.write(rows, features)
            is_missing[rows] = False
        with self._writing() as catalogue:
            self._remove_files(catalogue, HAS_ROW, np.flatnonzero(is_missing).tolist())
            catalogue.write_header(info, edition)
        self.scrub()

    def scrub(self, *, quickly: bool = False) -> None:
        with self._reading() as catalogue:
            vectors = _vector_files(catalogue)
            vectors.keep_only(catalogue.rows, catalogue.column("SELECT row FROM vacant"))
            model = self._model_folder(catalogue.edition)
        for path in {*self.folder.glob("*.f32"), *self.folder.glob(".*filters_*")} - set(vectors.paths.values()):
            path.unlink()
        for folder in {*self.folder.glob("model.[0-9]*"), *self.folder.glob("model.partial")} - {model}:
            shutil.rmtree(folder)
        # SQLite overwrites a row that it deletes, but not the places from which it has moved that row.
        if not quickly or (self.folder / CATALOGUE).stat().st_size < VACUUM_BYTES:
            with connected(self.folder / CATALOGUE) as database:
                database.execute("VACUUM")
            self._unvacuumed.unlink(missing_ok=True)
        elif not self._unvacuumed.exists():
            self._unvacuumed.touch()
        self._unscrubbed.unlink(missing_ok=True)

    def repair(self) -> int:
        with self._reading() as catalogue:
            if (whole := _vector_files(catalogue).whole_rows()) >= catalogue.rows:
                return 0
        with self._writing() as catalogue:
            lost = self._remove_files(catalogue, HAS_ROW, list(range(whole, catalogue.rows)))
            catalogue.run("DELETE FROM vacant WHERE row >= ?", whole)
            catalogue.run("UPDATE counters SET rows = ?", whole)
        self.scrub()
        return lost


def _occupied_rows(catalogue: Catalogue) -> np.ndarray:
    return np.delete(np.arange(catalogue.rows), catalogue.column("SELECT row FROM vacant"))


def _rows_of(catalogue: Catalogue, numbers: Sequence[int]) -> list[int]:
    """Gives the row of each of these sightings, or -1 if it is gone."""
    rows = dict(catalogue.run("SELECT number, row FROM sightings WHERE number IN ?", list(numbers)))
    return [rows.get(number, -1) for number in numbers]


def _vector_files(catalogue: Catalogue) -> "VectorFiles":
    return VectorFiles(catalogue.folder, catalogue.edition, catalogue.header["about"]["model"]["shapes"])


def _arrays(catalogue: Catalogue) -> Arrays:
    return _vector_files(catalogue).mapped(catalogue.rows)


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

    def start_afresh(self, rows: int) -> None:
        """Makes new files of so many rows of zeros. A server may still have the ones of a deleted index mapped."""
        for name, path in self.paths.items():
            path.unlink(missing_ok=True)
            path.touch()
            os.truncate(path, rows * self._row_bytes(name))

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

    def keep_only(self, rows: int, vacant: Sequence[int]) -> None:
        """Overwrites the vacant rows with zeros, and cuts off any rows past the first so many."""
        for name, path in self.paths.items():
            present = self._rows_in(name)
            stored = np.asarray(np.memmap(path, "u1", "r", shape=(present, self._row_bytes(name))) if present else [])
            if stale := [row for row in vacant if row < present and stored[row].any()]:
                self.write(stale, {name: np.broadcast_to(np.float32(0), (len(stale), *self.shapes[name]))})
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
