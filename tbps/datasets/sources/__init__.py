"""The public data sets. To add one, put a module here that declares a `Source`."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from tbps.settings.registry import ENTRIES, Entry

Reader = Callable[[Path], Iterable[Mapping[str, object]]]


@dataclass(frozen=True)
class Source:
    """A data set that is recognised by its annotation file's name, or by its folder's."""

    name: str  # also its folder's name
    annotation_files: tuple[str, ...]
    counts: dict[str, tuple[int, int, int]]  # official identities, images and captions of each split
    read: Reader | None = None  # for a file that is not one of the usual tables
    unsplit_file: str = ""  # a file that the set is also handed out with, which has no splits
    last_ids: dict[str, int] | None = None  # where the official splits are ranges of ids: the last id of each

    def is_official(self, split: str, counts: tuple[int, int, int]) -> bool:
        """Says whether a split of this size is the official one. Copies in circulation differ by a few captions."""
        identities, images, captions = self.counts.get(split, (0, 0, 0))
        return counts[0] == identities and abs(counts[1] - images) <= 1 and abs(counts[2] - captions) <= captions / 200


def register_dataset(
    name: str, *, files: str | Sequence[str], counts: dict[str, tuple[int, int, int]] | None = None
) -> Callable[[Reader], Reader]:
    """Registers the decorated function as the reader of annotation files with one of the names in `files`.

    The function gets the file's path. It yields a dict for each row, with the keys `image` and `caption`, and if it
    likes `id` and `split`. `counts` are the official numbers of identities, images and captions in each split.
    """

    def register(reader: Reader) -> Reader:
        source = Source(name, (files,) if isinstance(files, str) else tuple(files), counts or {}, reader)
        ENTRIES[f"dataset {name}"] = Entry(source, None, reader.__module__)
        return reader

    return register


def known_sources() -> list[Source]:
    """Lists the public data sets, and those that plug-ins have registered."""
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    declared = [one for module in modules for one in vars(module).values()]
    return [one for one in (*declared, *(entry.value for entry in ENTRIES.values())) if isinstance(one, Source)]
