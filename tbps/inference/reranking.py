"""The second stage: a better score, for just the images that one dot product ranks highest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tbps.inference.protocol import Candidates, Embedder

RESCORED_AT_ONCE = 4096
LOOK_ALIKES, LOOK_ALIKE_SHARE, LOOK_ALIKE_SHARPNESS = 20, 0.4, 10.0


@dataclass(frozen=True)
class OwnScore:
    """A `Reranker`: the full score of the index's own model, such as NAFS's, from the features that it stored."""

    model: Embedder
    shortlist: int

    @classmethod
    def of(cls, model: Embedder) -> Self | None:
        """None if the stored features give no more than the dot product."""
        return cls(model, model.shortlist or 2000) if model.rescores and not model.unstored else None

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """A score for each candidate."""
        return self.model.rescore(candidates.text, candidates.images)


@dataclass(frozen=True)
class SecondLook:
    """A `Reranker`: the full score of the index's own model, where that needs the pictures, as a cross-encoder does."""

    model: Embedder
    shortlist: int

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """A score for each candidate."""
        return self.model.rescore(candidates.text, candidates.images | self.model.look_again(list(candidates.pictures)))


@dataclass(frozen=True)
class OtherModel:
    """A `Reranker`: any model's score. It reads the sentence and looks at the pictures itself."""

    model: Embedder
    shortlist: int = 50

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """A score for each candidate."""
        images = self.model.embed_images(list(candidates.pictures))
        return self.model.rescore(self.model.embed_texts([candidates.sentence]), images)


def with_look_alikes(scores: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """For a query's `LOOK_ALIKES` best images: each score, mixed with those of the images that look most like its own.

    A person who is seen well once then rises with their other pictures. No score leaves the range that these had.
    """
    if len(scores) < 3:  # two would just swap a share of their scores
        return scores
    own = embeddings - embeddings.mean(0)  # what they all share says nothing of who is who
    own /= np.linalg.norm(own, axis=1, keepdims=True) + 1e-9
    weights = np.exp(LOOK_ALIKE_SHARPNESS * own @ own.T) * (1 - np.eye(len(own)))
    return scores + LOOK_ALIKE_SHARE * (weights @ scores / weights.sum(1) - scores)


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
