"""The public data sets. Each module here declares one, as `SOURCE`."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from tbps.datasets.tables import read_rows


@dataclass(frozen=True)
class Source:
    name: str  # also its folder's name
    annotation_files: tuple[str, ...]
    counts: dict[str, tuple[int, int, int]]  # official identities, images and captions of each split
    read: Callable[[Path], Iterable[tuple[str, Any]]] = read_rows


def known_sources() -> list[Source]:
    return [import_module(f"{__name__}.{module.name}").SOURCE for module in pkgutil.iter_modules(__path__)]
