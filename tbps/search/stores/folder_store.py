"""An index in a folder: a catalogue, the files of its features, and a copy of its model."""

import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

import numpy as np

from tbps.inference.protocol import Arrays
from tbps.search.filters import Filter
from tbps.search.records import About, Entry, Erasure, File, Match
from tbps.search.stores import catalogue as tables
from tbps.search.stores.catalogue import Catalogue
from tbps.search.stores.filter_table import FilterTable, cameras, save_filter_table
from tbps.search.stores.store import FILES_AT_ONCE, SaveModel, Store, below, exactly
from tbps.search.stores.vectors import VectorFiles, best_rows
from tbps.utils import limits
from tbps.utils.aliases import Plain
from tbps.utils.directory import exclusive, makedir
from tbps.utils.errors import UserError

CATALOGUE = "catalogue.sqlite"
UNSCRUBBED = ".unscrubbed"  # this file exists while the folder may hold features that belong to no sighting


class FolderStore(Store):
    """A sighting counts once the catalogue names it, which happens after its features are on disk.

    Each change of the model makes a new edition of the features' files and of the model's folder.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._mapped: tuple[object, Arrays] = None, {}  # each with the state of the catalogue that it belongs to
        self._filter_table: tuple[object, FilterTable] | None = None
        self.revision()  # refuses a folder that is no index
        if (folder / UNSCRUBBED).exists():  # a command was killed, unless it still has the lock
            with suppress(UserError, OSError), exclusive(folder, wait=False):
                self.scrub()

    def __str__(self) -> str:
        return str(self.folder)

    @staticmethod
    def exists(folder: Path) -> bool:
        """Whether `folder` is an index."""
        return (folder / CATALOGUE).is_file()

    @classmethod
    def check_place(cls, folder: Path) -> None:
        """Refuses a folder that is neither an index nor free for one."""
        if not cls.exists(folder) and (folder.is_file() or any(x.suffix != ".f32" for x in folder.glob("[!.]*"))):
            raise UserError(f"--out {folder} exists and is not an index. Choose a new or empty folder.")

    @classmethod
    def create(cls, folder: Path, about: About) -> Self:
        """An empty index, unless another process has just made one there."""
        makedir(folder)
        with exclusive(folder):
            if not cls.exists(folder):
                _vector_files(folder, 0, about.model.shapes).start_afresh()
                header = {"id": uuid.uuid4().hex, "edition": 0, "folder": str(folder.resolve()), "about": asdict(about)}
                tables.create(folder / CATALOGUE, header)
        return cls(folder)

    def parts(self) -> list[Store]:
        return [self]

    def _reading(self) -> AbstractContextManager[Catalogue]:
        return tables.opened(self.folder / CATALOGUE)

    def _writing(self) -> AbstractContextManager[Catalogue]:
        return tables.opened(self.folder / CATALOGUE, writing=True)

    def _located(self, catalogue: Catalogue, recorded: str) -> str:
        """Where a recorded path is now. If it is gone, it may have been moved along with the index."""
        if Path(recorded).is_absolute() and not Path(recorded).exists():
            with suppress(ValueError):  # on another of Windows's drives, so it cannot have moved along
                if (moved := self.folder.resolve() / os.path.relpath(recorded, catalogue.header["folder"])).exists():
                    return str(moved.resolve())
        return recorded

    def _root(self, catalogue: Catalogue) -> Path:
        return Path(self._located(catalogue, catalogue.header["about"]["images"]))

    def _vectors(self, catalogue: Catalogue) -> VectorFiles:
        return _vector_files(self.folder, catalogue.header["edition"], catalogue.header["about"]["model"]["shapes"])

    def _state(self, catalogue: Catalogue) -> str:
        return f"{catalogue.header['id']} {catalogue.revision} {(self.folder / CATALOGUE).stat().st_mtime_ns}"

    def _arrays(self, catalogue: Catalogue) -> Arrays:
        state, mapped = self._state(catalogue), self._mapped
        if mapped[0] != state:
            self._mapped = mapped = state, self._vectors(catalogue).mapped(catalogue.rows)
        return mapped[1]

    def _rows(self, catalogue: Catalogue, where: Filter) -> np.ndarray:
        if where == Filter():
            return np.delete(np.arange(catalogue.rows), catalogue.vacant_rows())
        state, table = self._state(catalogue), self._filter_table
        if not table or table[0] != state:
            self._filter_table = table = state, FilterTable(self.folder, catalogue)
        return table[1].rows(catalogue, self._root(catalogue), where)

    # Searching

    def about(self) -> About:
        with self._reading() as catalogue:
            about = About.from_plain(catalogue.header["about"])
            origin = {kind: self._located(catalogue, place) for kind, place in about.model.origin.items()}
            if detection := about.detection:
                detection = detection | {"detector": self._located(catalogue, detection["detector"])}
            model = replace(about.model, origin=origin)
            return replace(about, images=str(self._root(catalogue)), model=model, detection=detection)

    def revision(self) -> str:
        with self._reading() as catalogue:
            return f"{catalogue.header['id']}-{catalogue.revision}"

    def count(self) -> int:
        with self._reading() as catalogue:
            return catalogue.rows - len(catalogue.vacant_rows())

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> list[Match]:
        with self._reading() as catalogue:
            vectors = self._arrays(catalogue)["embedding"]
            rows, scores = best_rows(vectors, vector, self._rows(catalogue, where), count)
            found = catalogue.in_rows(self._root(catalogue), rows.tolist())
        return [replace(found[row], score=score) for row, score in zip(rows.tolist(), scores.tolist(), strict=True)]

    def get(self, number: int) -> list[Match]:
        with self._reading() as catalogue:
            return catalogue.of_track(self._root(catalogue), number) if 0 <= number < 2**63 else []

    def features(self, numbers: Sequence[int]) -> Arrays:
        with self._reading() as catalogue:
            found = catalogue.rows_of(numbers)
            rows = np.array([found.get(number, -1) for number in numbers], int)
            features = {name: array[rows] for name, array in self._arrays(catalogue).items()}
        for array in features.values():
            array[rows < 0] = 0
        return features

    def sample(self, count: int) -> np.ndarray:
        with self._reading() as catalogue:
            vectors = self._arrays(catalogue)["embedding"][:: catalogue.rows // count + 1]
            return vectors[vectors.any(1)]  # a vacant row holds zeros

    def cameras(self) -> list[str]:
        with self._reading() as catalogue:
            return cameras(catalogue)

    def guessed_file(self) -> bytes | None:
        with self._reading() as catalogue:
            return catalogue.guessed_file()

    def own_model(self) -> Path | None:
        with self._reading() as catalogue:
            return folder if (folder := _model_folder(self.folder, catalogue.header["edition"])).is_dir() else None

    # Listing

    def files(self, within: bytes = b"", *, with_problem: bool = False) -> Iterator[File]:
        for first, end in (exactly(within), below(within)):
            while True:  # in parts, so that the caller can change the index meanwhile
                with self._reading() as catalogue:
                    part = catalogue.files((first, end), FILES_AT_ONCE, with_problem=with_problem)
                yield from part
                if len(part) < FILES_AT_ONCE:
                    break
                first = exactly(part[-1].name)[1]

    def files_named(self, names: Collection[bytes]) -> list[File]:
        with self._reading() as catalogue:
            return [file for name in names for file in catalogue.files(exactly(name), 1)]

    def files_of_size(self, sizes: Collection[int]) -> list[File]:
        with self._reading() as catalogue:
            return catalogue.files_of_size(sizes)

    def files_ending(self, after: float, before: float) -> list[File]:
        with self._reading() as catalogue:
            return catalogue.files_ending(after, before)

    def sightings_in(self, names: Collection[bytes]) -> list[Match]:
        with self._reading() as catalogue:
            return catalogue.in_files(self._root(catalogue), names)

    def erasures(self) -> list[Erasure]:
        with self._reading() as catalogue:
            return catalogue.erasures()

    # Changing

    @contextmanager
    def changing(self) -> Iterator[None]:
        with exclusive(self.folder):
            if (self.folder / UNSCRUBBED).exists():
                self.scrub()
            yield
            with self._reading() as catalogue:
                save_filter_table(self.folder, catalogue)

    def describe(self, about: About) -> None:
        header = {"folder": str(self.folder.resolve()), "about": asdict(about)}
        with self._reading() as catalogue:
            if all(catalogue.header[key] == value for key, value in header.items()):
                return  # so that an update with nothing new changes nothing
        with self._writing() as catalogue:
            catalogue.write_header(header)

    def keep_model(self, save: SaveModel) -> None:
        with self._reading() as catalogue:
            edition = catalogue.header["edition"]
        self._save_model(save, edition)

    def _save_model(self, save: SaveModel, edition: int) -> None:
        partial, folder = self.folder / "model.partial", _model_folder(self.folder, edition)
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            save(partial)
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def add(self, entries: Sequence[Entry], features: Arrays) -> None:
        was_scrubbed = not (unscrubbed := self.folder / UNSCRUBBED).exists()
        unscrubbed.touch()
        with self._writing() as catalogue:
            rows = catalogue.add(entries)
            if catalogue.rows > limits.INDEX_IMAGES:
                raise UserError(f"{self} has reached the limit of {limits.INDEX_IMAGES:,} items. Index in parts.")
            self._vectors(catalogue).write(rows, features)
        if was_scrubbed:
            unscrubbed.unlink()

    def replace_files(self, files: dict[bytes, File]) -> None:
        with self._writing() as catalogue:
            catalogue.replace_files(files)

    def erase(self, names: Collection[bytes], numbers: Collection[int] = (), erasures: Iterable[Erasure] = ()) -> None:
        (self.folder / UNSCRUBBED).touch()
        with self._writing() as catalogue:
            catalogue.remove(names, numbers)
            catalogue.add_erasures(erasures)

    def reopen(self, file: File, numbers: Collection[int]) -> None:
        with self._writing() as catalogue:
            catalogue.remove((), numbers)
            catalogue.replace_files({file.name: file})

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        (self.folder / UNSCRUBBED).touch()
        with self._writing() as catalogue:
            return catalogue.expire(before)

    def scrub(self) -> None:
        with self._reading() as catalogue:
            vectors, model = self._vectors(catalogue), _model_folder(self.folder, catalogue.header["edition"])
            vectors.keep_only(catalogue.rows, catalogue.vacant_rows())
        for path in {*self.folder.glob("*.f32"), *self.folder.glob(".*filters_*")} - set(vectors.paths.values()):
            path.unlink()
        for folder in {*self.folder.glob("model.[0-9]*"), *self.folder.glob("model.partial")} - {model}:
            shutil.rmtree(folder)
        tables.compact(self.folder / CATALOGUE)
        (self.folder / UNSCRUBBED).unlink(missing_ok=True)

    def repair(self) -> int:
        with self._reading() as catalogue:
            if (whole := self._vectors(catalogue).whole_rows()) >= catalogue.rows:
                return 0
        with self._writing() as catalogue:
            catalogue.remove(lost := catalogue.names_of_rows(list(range(whole, catalogue.rows))))
            catalogue.shorten(whole)
        self.scrub()
        return len(lost)

    def replace_features(
        self, about: About, batches: Iterable[tuple[Sequence[int], Arrays]], save: SaveModel | None
    ) -> None:
        (self.folder / UNSCRUBBED).touch()
        with self._reading() as catalogue:
            edition, is_missing = catalogue.header["edition"] + 1, np.ones(catalogue.rows, bool)
        (vectors := _vector_files(self.folder, edition, about.model.shapes)).start_afresh()
        if save:
            self._save_model(save, edition)
        for numbers, features in batches:
            with self._reading() as catalogue:
                rows = catalogue.rows_of(numbers)
            vectors.write([rows[number] for number in numbers], features)
            is_missing[list(rows.values())] = False
        vectors.write_zeros(np.flatnonzero(is_missing).tolist())
        with self._writing() as catalogue:
            catalogue.remove(catalogue.names_of_rows(np.flatnonzero(is_missing).tolist()))
            catalogue.write_header({"edition": edition, "folder": str(self.folder.resolve()), "about": asdict(about)})
        self.scrub()


def _vector_files(folder: Path, edition: int, shapes: Plain) -> VectorFiles:
    ending = f".{edition}.f32" if edition else ".f32"
    return VectorFiles({name: folder / f"{name}{ending}" for name in shapes}, shapes)


def _model_folder(folder: Path, edition: int) -> Path:
    return folder / f"model.{edition}"
