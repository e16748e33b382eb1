"""The digests by which a checkpoint or an export knows what it was trained on, without naming any file."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from tbps.datasets.images import hash_rows
from tbps.datasets.scan import ImageTable, look_up
from tbps.utils import refusing


@dataclass(frozen=True)
class SeenImages:
    """The images that a model, or any model that it started from, was trained on."""

    digests: np.ndarray
    complete: bool  # False if one of those models does not say what it was trained on
    perceptual_hashes: np.ndarray = field(default_factory=lambda: hash_rows(b""))  # of those decoded, each once

    @classmethod
    def none(cls, *, complete: bool = True) -> Self:
        """Stands for a model that tbps has not trained, or, if not `complete`, for one that cannot tell."""
        return cls(np.empty(0, np.int64), complete)

    def without(self, digests: np.ndarray) -> np.ndarray:
        """Gives its digests that are not among the given ones."""
        return self.digests[~look_up(digests, self.digests)[1]] if len(self.digests) else self.digests

    def including(self, digests: np.ndarray, hashes: np.ndarray | None = None) -> Self:
        """Adds more images, by their digests and perceptual hashes."""
        digests = np.sort(np.concatenate([self.digests, digests]))
        is_new = np.ones(len(digests), bool)  # NumPy's `unique` takes several times as long for millions
        is_new[1:] = digests[1:] != digests[:-1]
        if hashes is None:
            return replace(self, digests=digests[is_new])
        hashes = np.unique(np.concatenate([self.perceptual_hashes, hashes[hashes.any(1)]]), axis=0)
        return replace(self, digests=digests[is_new], perceptual_hashes=hashes)


def write_digests(path: Path, seen: SeenImages, images: ImageTable | None) -> None:
    """Saves what an exported model was trained on, so that its scores can still say so."""
    np.savez(path, seen=seen.digests, looks=seen.perceptual_hashes, **(vars(images) if images else {}))


def read_digests(path: Path, complete: bool) -> tuple[SeenImages, ImageTable | None]:
    """Reads what `write_digests` saved."""
    with refusing(f"{path} is damaged", "Copy the whole export again."), np.load(path, allow_pickle=False) as saved:
        columns = dict(saved)
        seen = SeenImages(columns.pop("seen"), complete, columns.pop("looks", hash_rows(b"")))
        return seen, ImageTable(**columns) if columns else None
