"""The `Store` protocol, behind which an index lies in a folder or in PostgreSQL, and what the two have in common."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from tbps.inference.encoder import Arrays
from tbps.search.records import Entry, ErasureRow, File, Filter, IndexInfo, Match
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError, did_you_mean

SaveModel = Callable[[Path], None]  # fills an empty folder
FeatureBatches = Iterable[tuple[Sequence[int], Arrays]]  # the numbers of some sightings, and a row for each

FILES_AT_ONCE = 20_000
FILE_COLUMNS = ", ".join(field.name for field in fields(File))


class StoreError(UserError):
    """The store cannot be read or written."""


class Store(Protocol):
    """Keeps an index. Each call sees it as it is at that moment, and each change is whole or absent."""

    def info(self) -> IndexInfo:
        """Says how the index was made. The paths say where things are now."""

    def revision(self) -> str:
        """Gives a text that changes whenever the index does."""

    def count(self) -> int:
        """Counts the sightings."""

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> list[Match]:
        """Finds the sightings that pass the filter and have the highest dot products with `vector`, best first."""

    def features(self, numbers: Sequence[int]) -> Arrays:
        """Gives a row for each of these sightings. One that has gone meanwhile gets zeros."""

    def sample(self, count: int) -> np.ndarray:
        """Gives the embeddings of up to so many sightings, spread over the index."""

    def cameras(self) -> list[str]:
        """Lists the top folders, apart from those that only state a date."""

    def own_model(self) -> Path | None:
        """Gives the folder with the index's own copy of its model, if it keeps one."""

    def erasures(self) -> list[ErasureRow]:
        """Lists what it keeps of all that has been forgotten."""

    def _files(self, condition: str, *values: object) -> list[File]:
        """Lists the files that meet an SQL condition. Each `?` takes a value, and `IN ?` a list."""

    def _sightings(self, condition: str, value: object) -> list[Match]:
        """Lists the sightings that meet such a condition, in the order of their numbers."""

    def changing(self) -> AbstractContextManager[None]:
        """Keeps other writers away. The next seven methods are called within it."""

    def set_info(self, info: IndexInfo, save_model: SaveModel | None = None) -> None:
        """Replaces the info, and with `save_model` also the index's copy of its model."""

    def add(self, entries: Sequence[Entry], features: Arrays) -> None:
        """Adds files with a row of `features` for each sighting. A video that is there already gains the tracks."""

    def replace_files(self, files: Mapping[bytes, File], without: Collection[int] = ()) -> None:
        """Gives these files new records, and perhaps new names. Their sightings stay, `without` these numbers."""

    def replace_features(self, info: IndexInfo, batches: FeatureBatches, save_model: SaveModel | None) -> None:
        """Changes to another model once all batches have come, and removes each file of which they lack a sighting."""

    def erase(
        self, names: Collection[bytes], numbers: Collection[int] = (), erasures: Iterable[ErasureRow] = ()
    ) -> None:
        """Removes these files and sightings, and adds the erasures. Traces may stay on the disk until `scrub`."""

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        """Erases the sightings before this time, and trackers' states of them. Gives their count and their files."""

    def scrub(self) -> None:
        """Overwrites whatever is left of erased sightings."""

    # A store need not write the rest.

    def parts(self) -> Sequence["Store"]:
        """Gives a store for each indexed folder. A database may have several, each with its own info and names."""
        return [self]

    def repair(self) -> int:
        """Removes the files whose features have been lost, and counts them."""
        return 0

    def files(self, within: bytes = b"", *, with_problem: bool = False) -> Iterator[File]:
        """Lists the file of that name or those below that folder, by name. The index may be changed meanwhile."""
        condition = "name >= ? AND name < ?" + (" AND problem != ''" if with_problem else "")
        for first, end in (exactly(within), below(within)):
            while part := self._files(f"{condition} ORDER BY name LIMIT ?", first, end, FILES_AT_ONCE):
                yield from part
                _, first = exactly(part[-1].name)

    def files_named(self, names: Collection[bytes]) -> list[File]:
        """Lists those of these files that the index has."""
        return self._files("name IN ?", list(names))

    def files_of_size(self, sizes: Collection[int]) -> list[File]:
        """Lists the files that have any of these sizes."""
        return self._files("size IN ?", list(sizes))

    def files_ending(self, after: float, before: float) -> list[File]:
        """Lists the videos that end between these times with someone in sight."""
        return self._files("ending IS NOT NULL AND taken + length BETWEEN ? AND ?", after, before)

    def guessed_file(self) -> bytes | None:
        """Names one file whose time is a guess."""
        return next((file.name for file in self._files("time_source = 'guess' LIMIT 1")), None)

    def sightings_in(self, names: Collection[bytes]) -> list[Match]:
        """Lists every sighting in these files."""
        return self._sightings("name IN ?", list(names))

    def track_of(self, number: int) -> list[Match]:
        """Lists the sighting with this number, if there is one, and the others of its track, in the order of time."""
        found = self._sightings("number = ?", number) if 0 <= number < 2**63 else []
        return self._sightings("track = ?", found[0].track) if found and found[0].track is not None else found


def sighting_of(store: Store, number: int) -> Match | None:
    """Finds the sighting with this number."""
    return next((match for match in store.track_of(number) if match.number == number), None)


def find_match(store: Store, earlier: Match | int) -> Match:
    """Finds the sighting that an earlier match or a number stands for, if the index still has that picture there."""
    number = earlier.number if isinstance(earlier, Match) else int(earlier)
    found = sighting_of(store, number)
    if not found or (isinstance(earlier, Match) and earlier.token != found.token):
        raise UserError(f"The index has no match {number}, or no longer has it. Search again for its number.")
    return found


class SightingRow(NamedTuple):
    """A sighting as both stores keep it. Outside of videos, it has no track and no times."""

    number: int
    place: str | None  # see `Sighting.as_text`
    track: int | None = None
    time: float | None = None  # seconds into the video, like the track's start and end
    start: float | None = None
    end: float | None = None


def numbered(entries: Sequence[Entry], number: int) -> Iterator[tuple[File, SightingRow]]:
    """Numbers the entries' sightings from this number on. A new track takes the number of its first sighting."""
    for file, tracks in entries:
        for track in tracks:
            first = number if track.continues is None else track.continues
            for sighting in track.sightings:
                in_video = (first, sighting.time, track.start, track.end) if sighting.frame_ref else ()
                yield file, SightingRow(number, sighting.as_text(), *in_video)
                number += 1


def below(folder: bytes) -> tuple[bytes, bytes]:
    """Gives the half-open range of the names below a folder, or with b"" of all. In ASCII, 0 follows the slash."""
    return (folder + b"/", folder + b"0") if folder else (b"", b"\xff" * 300)


def exactly(name: bytes) -> tuple[bytes, bytes]:
    """Gives the half-open range that holds just this name."""
    return name, name + b"\0"


def relative_name(root: Path, path: PathLike) -> bytes:
    """Names a path as the index of `root` does. It may be absolute, or start from `root` or the current folder."""
    text = os.fspath(path)
    given = Path(text if (root / text).exists() else text.replace("\\", "/"))
    # Only its folder is resolved, since an indexed file may itself be a link to somewhere else.
    from_here = given.resolve() if given.is_dir() else given.parent.resolve() / given.name
    if from_here.is_relative_to(root) and (given.is_absolute() or not (root / given).exists()):
        given = from_here.relative_to(root)
    elif from_here.is_relative_to(root) and from_here.exists() and not from_here.samefile(root / given):
        raise UserError(f"{path} could mean {root / given} or {from_here}. Give the whole path.")
    name = Path(os.path.normpath(given)).as_posix()
    return b"" if name == "." else os.fsencode(name)


def unknown_place(given: str, cameras: list[str]) -> UserError:
    """Makes the error for a filter whose `within` the index does not have."""
    hint = did_you_mean(given, cameras) or (f" It has: {', '.join(cameras[:20])}." if cameras else "")
    return UserError(f"The index has no folder or file {given}.{hint}")
