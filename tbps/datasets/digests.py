"""Knows images by their content, so that a checkpoint can say what it was trained on without naming any file."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tbps.datasets.images import as_rows
from tbps.datasets.records import SPLITS
from tbps.utils.errors import UserError, first_line
from tbps.utils.logs import progress

if TYPE_CHECKING:  # search reads this module, and is installed without Arrow
    from tbps.datasets.strings import PackedStrings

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


def path_digests(paths: "PackedStrings") -> np.ndarray:
    """The digest of each path's text."""
    whole = (hashlib.sha256(text).digest() for part in paths.parts() for text in part.to_pylist())
    return np.fromiter(whole, "S8", len(paths)).view(">i8").astype(np.int64)


def distinct(digests: np.ndarray) -> np.ndarray:
    """The digests in order, each once. NumPy's `unique` takes several times as long for millions of them."""
    digests = np.sort(digests)
    return digests[np.append(True, digests[1:] != digests[:-1])] if len(digests) else digests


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

    def contents_of(self, split: str) -> np.ndarray:
        """The digests of one split's images, in the records' order."""
        return self.content[self.split == SPLITS.index(split)]

    def splits_of(self, root: Path, paths: "PackedStrings") -> list[str]:
        """For each of these images, the split that it has here, or "". The path only breaks ties."""
        contents = content_digests(root, paths)
        same_file, found_file = look_up(self.path ^ self.content, path_digests(paths) ^ contents)
        same_content, found = look_up(self.content, contents)
        splits = self.split[np.where(found_file, same_file, same_content)]
        return [
            SPLITS[split] if known else ""
            for split, known in zip(splits, found & (contents != UNREADABLE), strict=True)
        ]


def look_up(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of `keys` for each wanted value, and whether that row really holds it."""
    order, wanted_order = (
        np.argsort(keys, kind="stable"),
        np.argsort(wanted),
    )  # searching in order is many times as fast
    rows = np.empty(len(wanted), np.int64)
    rows[wanted_order] = order[np.searchsorted(keys[order], wanted[wanted_order]).clip(max=len(keys) - 1)]
    return rows, keys[rows] == wanted


@dataclass(frozen=True)
class SeenImages:
    """The images that a model, or any model that it started from, was trained on."""

    digests: np.ndarray
    complete: bool  # False if one of those models does not say what it was trained on
    looks: np.ndarray = field(default_factory=lambda: as_rows(b""))  # of those that were decoded, each once

    @classmethod
    def none(cls, *, complete: bool = True) -> Self:
        """Of a model that tbps has not trained, or, if not `complete`, of one that cannot tell."""
        return cls(np.empty(0, np.int64), complete)

    def without(self, digests: np.ndarray) -> np.ndarray:
        """Those of these digests that are not among the given ones."""
        return self.digests[~look_up(digests, self.digests)[1]] if len(self.digests) else self.digests

    def including(self, digests: np.ndarray, looks: np.ndarray | None = None) -> Self:
        """These, and some more."""
        looks = self.looks if looks is None else np.unique(np.concatenate([self.looks, looks[looks.any(1)]]), axis=0)
        return type(self)(distinct(np.concatenate([self.digests, digests])), self.complete, looks)


def write_digests(path: Path, seen: SeenImages, images: ImageTable | None) -> None:
    """Saves what an exported model was trained on, so that its scores can still say so."""
    columns: dict[str, Any] = vars(images) if images else {}
    np.savez(path, seen=seen.digests, looks=seen.looks, **columns)


def read_digests(path: Path, complete: bool) -> tuple[SeenImages, ImageTable | None]:
    """The reverse of `write_digests`."""
    try:
        with np.load(path, allow_pickle=False) as saved:
            columns = {name: saved[name] for name in saved.files}
        seen = SeenImages(columns.pop("seen"), complete, columns.pop("looks", as_rows(b"")))
        return seen, ImageTable(**columns) if columns else None
    except Exception as error:  # a damaged archive can raise anything
        raise UserError(f"{path} is damaged: {first_line(error)}. Copy the whole export again.") from None
