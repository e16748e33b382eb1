"""What the gallery asks of the place where it keeps an index."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import numpy as np

from tbps.inference.protocol import Arrays
from tbps.search.filters import Filter
from tbps.search.records import About, Entry, Erasure, File, Match
from tbps.utils.errors import UserError

SaveModel = Callable[[Path], None]  # fills an empty folder
Bounds = tuple[bytes, bytes]  # of names: the first, and the one after the last

FILES_AT_ONCE = 20_000


def below(folder: bytes) -> Bounds:
    """The names of the files below a folder, or with b"" of all files. In ASCII, 0 follows the slash."""
    return (folder + b"/", folder + b"0") if folder else (b"", b"\xff" * 300)


def exactly(name: bytes) -> Bounds:
    """Just this name."""
    return name, name + b"\0"


class StoreError(UserError):
    """The store cannot be read or written."""


class Store(Protocol):
    """Each call sees the index as it is at that moment, and each change is whole or absent."""

    def parts(self) -> list["Store"]:
        """A store for each indexed folder. A database may have several, and each has its own `about` and names."""

    # Searching

    def about(self) -> About:
        """What the index is of. Its paths say where things are now."""

    def revision(self) -> str:
        """Changes whenever the index does."""

    def count(self) -> int:
        """How many sightings it holds."""

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> list[Match]:
        """The sightings that pass the filter and have the highest dot products with `vector`, best first."""

    def get(self, number: int) -> list[Match]:
        """The sighting with this number and the others of its track, in the order of time. Empty if there is none."""

    def features(self, numbers: Sequence[int]) -> Arrays:
        """A row for each of these sightings. One that has gone meanwhile gets zeros."""

    def sample(self, count: int) -> np.ndarray:
        """The embeddings of up to so many sightings, spread over the index."""

    def cameras(self) -> list[str]:
        """The names of its top folders, apart from those that only state a date."""

    def guessed_file(self) -> bytes | None:
        """The name of one file whose time is a guess."""

    def own_model(self) -> Path | None:
        """The folder with its own copy of its model, if it keeps one."""

    # Listing

    def files(self, within: bytes = b"", *, with_problem: bool = False) -> Iterator[File]:
        """The file of that name or those below that folder, in the order of their names."""

    def files_named(self, names: Collection[bytes]) -> list[File]:
        """Those of these files that it has."""

    def files_of_size(self, sizes: Collection[int]) -> list[File]:
        """The files that have any of these sizes."""

    def files_ending(self, after: float, before: float) -> list[File]:
        """The videos that end between these times with someone in sight."""

    def sightings_in(self, names: Collection[bytes]) -> list[Match]:
        """Every sighting in these files."""

    def erasures(self) -> list[Erasure]:
        """The signs of all that has been forgotten."""

    # Changing

    def changing(self) -> AbstractContextManager[None]:
        """The methods below are called within this, which keeps other writers away."""

    def describe(self, about: About) -> None:
        """Replaces `about`."""

    def keep_model(self, save: SaveModel) -> None:
        """Replaces its own copy of its model."""

    def add(self, entries: Sequence[Entry], features: Arrays) -> None:
        """`features` has a row for each sighting, in order. A video that is there already gains the tracks."""

    def replace_files(self, files: dict[bytes, File]) -> None:
        """Gives the files of these names new records, in which their names may differ. Their sightings stay."""

    def erase(self, names: Collection[bytes], numbers: Collection[int] = (), erasures: Iterable[Erasure] = ()) -> None:
        """Removes these files and these sightings, and adds the erasures. `scrub` then removes their traces."""

    def reopen(self, file: File, numbers: Collection[int]) -> None:
        """Replaces a file's record, and removes these sightings of it, which its scan will find again."""

    def expire(self, before: float) -> tuple[int, set[bytes]]:
        """Removes all that was seen before this time. Gives the number of sightings, and the names of their files."""

    def scrub(self) -> None:
        """Overwrites whatever is left of erased sightings."""

    def repair(self) -> int:
        """Removes the files whose features have been lost, and says how many there were."""

    def replace_features(
        self, about: About, batches: Iterable[tuple[Sequence[int], Arrays]], save: SaveModel | None
    ) -> None:
        """Changes to another model, once all `batches` of numbers and their features have come.

        A file is removed if any of its sightings was not among them.
        """


def sighting_of(store: Store, number: int) -> Match | None:
    """The one with this number, without the others of its track."""
    return next((match for match in store.get(number) if match.number == number), None)


def find_match(store: Store, earlier: Match | int) -> Match:
    """The sighting that an earlier match or a number stands for, if the index still has the same picture there."""
    number = earlier.number if isinstance(earlier, Match) else int(earlier)
    found = sighting_of(store, number)
    if not found or (isinstance(earlier, Match) and earlier.token != found.token):
        raise UserError(f"The index has no match {number}, or no longer has it. Search again for its number.")
    return found
