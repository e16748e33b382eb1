"""The second stage: a method's full score, for just the images that one dot product ranks highest."""

from collections.abc import Callable

import numpy as np

RESCORED_AT_ONCE = 4096


def shortlist(scores: np.ndarray, size: int) -> np.ndarray:
    """The places of the `size` highest scores, in rising order of place."""
    if size >= len(scores):
        return np.arange(len(scores))
    return np.sort(np.argpartition(scores, -size)[-size:])


def rescore_shortlist(
    scores: np.ndarray, size: int, rescore: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """One query's shortlist by its first-stage `scores`, and what `rescore` makes of those places.

    Search and the evaluator both rank this way, so `test --shortlist N` measures what `search --shortlist N` does.
    """
    places = shortlist(scores, size)
    parts = np.split(places, range(RESCORED_AT_ONCE, len(places), RESCORED_AT_ONCE))
    return places, np.concatenate([rescore(part) for part in parts])
