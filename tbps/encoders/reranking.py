"""The second stage: a better score, for just the images that one dot product ranks highest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tbps.encoders.protocol import Candidates, Embedder

RESCORED_AT_ONCE = 4096


@dataclass(frozen=True)
class OwnScore:
    """A `Reranker`: the full score of the index's own model, such as NAFS's, from the features that it stored."""

    model: Embedder
    shortlist: int

    @classmethod
    def of(cls, model: Embedder) -> Self | None:
        """None if the model's score is just the dot product."""
        return cls(model, model.shortlist or 2000) if model.rescores else None

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """A score for each candidate."""
        return self.model.rescore(candidates.text, candidates.images)


@dataclass(frozen=True)
class OtherModel:
    """A `Reranker`: any model's score. It reads the sentence and looks at the pictures itself."""

    model: Embedder
    shortlist: int = 50

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """A score for each candidate."""
        images = self.model.embed_images(list(candidates.pictures))
        return self.model.rescore(self.model.embed_texts([candidates.sentence]), images)


def shortlist(scores: np.ndarray, size: int) -> np.ndarray:
    """The places of the `size` highest scores, in rising order of place."""
    if size >= len(scores):
        return np.arange(len(scores))
    return np.sort(np.argpartition(scores, -size)[-size:])


def rescore_shortlist(
    scores: np.ndarray, size: int, rescore: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """One query's shortlist by its first-stage `scores`, and what `rescore` makes of those places.

    A search ranks in the same way, so `test --shortlist N` measures what `search --shortlist N` does.
    """
    places = shortlist(scores, size)
    parts = np.split(places, range(RESCORED_AT_ONCE, len(places), RESCORED_AT_ONCE))
    return places, np.concatenate([rescore(part) for part in parts])
