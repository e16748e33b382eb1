"""The first stage of a search: every row of the index, by one dot product."""

import numpy as np

from tbps.errors import UserError
from tbps.search.store import Store

GATHERED_AT_ONCE = 256  # so that the copy stays in the cache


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
