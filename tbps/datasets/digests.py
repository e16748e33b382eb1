"""Knows images by their content, so that a checkpoint can say what it was trained on without naming any file."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tbps.datasets.records import SPLITS, Record
from tbps.errors import UserError, first_line
from tbps.utils.logs import progress

UNREADABLE = 0  # stands for the digest of a missing or empty file
FILES_AT_ONCE = 256  # for each thread


def digest(content: bytes) -> int:
    """64 bits of SHA-256. Among ten million images, a chance match has a probability of 3 in a million."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _file_digest(path: Path) -> int:
    try:
        content = path.read_bytes()
    except OSError:
        return UNREADABLE
    return digest(content) if content else UNREADABLE


def _file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else -1


def content_digests(root: Path, paths: Sequence[str]) -> np.ndarray:
    """The digest of each file's bytes. Threads hide a network disk's delay."""
    starts = range(0, len(paths), FILES_AT_ONCE)

    def read(start: int) -> list[int]:
        return [_file_digest(root / paths[i]) for i in range(start, min(start + FILES_AT_ONCE, len(paths)))]

    with ThreadPoolExecutor(8) as pool:
        parts = progress(pool.map(read, starts), "Reading images", total=len(starts))
        return np.array([value for part in parts for value in part], np.int64)


@dataclass(frozen=True)
class ImageTable:
    """The images of a run, one row each."""

    path: np.ndarray  # digests of the paths
    size: np.ndarray  # in bytes
    content: np.ndarray
    split: np.ndarray  # places in `SPLITS`

    @classmethod
    def read(cls, root: Path, records: Sequence[Record], earlier: "ImageTable | None" = None) -> Self:
        """Reads the records' images, except those that `earlier` has under the same path and with the same size."""
        path = np.array([digest(os.fsencode(record.path)) for record in records], np.int64)
        size = np.array([_file_size(root / record.path) for record in records], np.int64)
        content, unread = np.zeros_like(path), np.ones(len(path), bool)
        if earlier:
            rows, found = _look_up(earlier.path, path)
            content, unread = earlier.content[rows], ~found | (earlier.size[rows] != size)
        content[unread] = content_digests(root, [records[row].path for row in np.flatnonzero(unread).tolist()])
        return cls(path, size, content, np.array([SPLITS.index(record.split or "test") for record in records], np.int8))

    def contents_of(self, split: str) -> np.ndarray:
        """The digests of one split's images, in the records' order."""
        return self.content[self.split == SPLITS.index(split)]

    def splits_of(self, other: "ImageTable") -> list[str]:
        """For each of the other table's images, the split that it has here, or "". The path only breaks ties."""
        same_file, found_file = _look_up(self.path ^ self.content, other.path ^ other.content)
        same_content, found = _look_up(self.content, other.content)
        splits = self.split[np.where(found_file, same_file, same_content)]
        return [
            SPLITS[split] if known else ""
            for split, known in zip(splits, found & (other.content != UNREADABLE), strict=True)
        ]


def _look_up(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of `keys` for each wanted value, and whether that row really holds it."""
    order = np.argsort(keys, kind="stable")
    rows = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
    return rows, keys[rows] == wanted


@dataclass(frozen=True)
class SeenImages:
    """The images that a model, or any model that it started from, was trained on."""

    digests: np.ndarray
    complete: bool  # False if one of those models does not say what it was trained on

    @classmethod
    def none(cls, *, complete: bool = True) -> Self:
        """Of a model that tbps has not trained, or, if not `complete`, of one that cannot tell."""
        return cls(np.empty(0, np.int64), complete)

    def including(self, digests: np.ndarray) -> Self:
        """These, and some more."""
        return type(self)(np.union1d(self.digests, digests), self.complete)


def write_digests(path: Path, seen: SeenImages, images: ImageTable | None) -> None:
    """Saves what an exported model was trained on, so that its scores can still say so."""
    columns: dict[str, Any] = vars(images) if images else {}
    np.savez(path, seen=seen.digests, **columns)


def read_digests(path: Path, complete: bool) -> tuple[SeenImages, ImageTable | None]:
    """The reverse of `write_digests`."""
    try:
        with np.load(path, allow_pickle=False) as saved:
            columns = {name: saved[name] for name in saved.files}
        return SeenImages(columns.pop("seen"), complete), ImageTable(**columns) if columns else None
    except Exception as error:  # a damaged archive can raise anything
        raise UserError(f"{path} is damaged: {first_line(error)}. Copy the whole export again.") from None
