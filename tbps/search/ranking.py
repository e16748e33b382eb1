"""Ranks in two stages: all images by one dot product, and then the best of them by a method's full score."""

from collections.abc import Callable

import numpy as np

from tbps.errors import UserError
from tbps.search.store import Store

RESCORED_AT_ONCE = 4096
GATHERED_AT_ONCE = 256  # so that the copy stays in the cache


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


def first_stage(store: Store, embedding: np.ndarray, rows: np.ndarray | None = None) -> tuple[np.ndarray, int]:
    """Each row's exact dot product with `embedding`, and how many rows count. The others score -inf.

    The rows that count are the given `rows`, or else all that are not vacant.
    """
    count, vacant = store.rows()
    if count == len(vacant) or (rows is not None and not len(rows)):
        return np.empty(0, np.float32), 0
    vectors = np.asarray(store.arrays(count)["embedding"])
    if rows is not None and 5 * len(rows) < count:  # copying a few rows is faster than reading all
        scores = np.zeros(count, np.float32)
        for part in np.split(np.sort(rows), range(GATHERED_AT_ONCE, len(rows), GATHERED_AT_ONCE)):
            scores[part] = vectors[part] @ embedding
    else:
        scores = vectors @ embedding
    if not np.isfinite(scores).all():
        raise UserError("Some scores are not finite, so the model or the index is damaged. Make the index again.")
    counts = np.full(count, rows is None)
    counts[vacant if rows is None else rows] = rows is not None
    return np.where(counts, scores, np.float32(-np.inf)), int(counts.sum())
