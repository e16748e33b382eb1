"""Rank-k, mAP and mINP. A gallery item is relevant when it has the query's identity.

A relevant item ranks behind every other item that ties with it, so the gallery's order never matters and a constant
score earns nothing. A query with no relevant item is left out of every mean.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from tbps.utils.aliases import Plain
from tbps.utils.errors import UserError
from tbps.utils.results import LEAST_IDENTITIES, Metrics, Result

BLOCK_SCORES = 2**19  # sorted at a time by each thread; they fit a core's cache
RESAMPLES = 1000


class Gallery:
    """The identities of the items that are ranked, and where it matters their views, such as cameras."""

    def __init__(self, identities: ArrayLike, views: np.ndarray | None = None) -> None:
        identities, self.views = np.asarray(identities), views
        self.order = np.argsort(identities, kind="stable")
        self.sorted_identities = identities[self.order]

    def rank(self, scores: ArrayLike, query_identities: ArrayLike, query_views: np.ndarray | None = None) -> np.ndarray:
        """For scores [queries, gallery], each query's first relevant rank (0 if it has none), AP and INP.

        With views, an item that has both the query's identity and its view is left out.
        """
        scores, identities = _as_array(scores), _as_array(query_identities)
        if scores.shape != (len(identities), len(self.order)) or not scores.size:
            raise UserError(f"Scores of shape {scores.shape} do not fit {len(identities)} x {len(self.order)} ids.")
        rows = max(1, BLOCK_SCORES // len(self.order))
        blocks = [slice(start, start + rows) for start in range(0, len(scores), rows)]

        def rank_block(block: slice) -> np.ndarray:
            return self._rank(scores[block], identities[block], None if query_views is None else query_views[block])

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return np.concatenate(list(pool.map(rank_block, blocks)))

    def _rank(self, scores: np.ndarray, identities: np.ndarray, views: np.ndarray | None) -> np.ndarray:
        """The n-th best relevant item's rank is n plus the others that score as high. That needs no sort indices."""
        others = np.array(scores, dtype=np.result_type(scores.dtype, np.float32), order="C")
        if not np.isfinite(others).all():
            raise UserError("Some scores are not finite. The weights are damaged, or overflow: try --precision fp32.")
        first = np.searchsorted(self.sorted_identities, identities)
        counts = np.searchsorted(self.sorted_identities, identities, side="right") - first
        n = np.arange(1, max(counts.max(), 1) + 1)
        query, slot = np.nonzero(n <= counts[:, None])
        column = self.order[first[query] + slot]
        relevant = np.full((len(others), len(n)), -np.inf, others.dtype)
        relevant[query, slot] = others[query, column]
        others[query, column] = -np.inf
        if views is not None and self.views is not None:
            left_out = self.views[column] == views[query]
            relevant[query[left_out], slot[left_out]] = -np.inf  # these sort last, past the count
            counts = counts - np.bincount(query[left_out], minlength=len(counts))
        others.sort()
        lower = [row.searchsorted(best) for row, best in zip(others, -np.sort(-relevant), strict=True)]
        ranks = n + others.shape[1] - np.array(lower)
        precision = np.where(n <= counts[:, None], n / ranks, 0).sum(1) / counts.clip(1)
        last = ranks[np.arange(len(ranks)), counts - 1]
        return np.stack([np.where(counts > 0, ranks[:, 0], 0), precision, counts / last], axis=1)


def summarise(ranked: np.ndarray) -> Metrics:
    """The metrics in percent, from `Gallery.rank`'s rows."""
    first, precision, penalty = ranked[ranked[:, 0] > 0].T
    if not len(first):
        raise UserError("No query has a match in the gallery, so there is nothing to score. Check the identities.")
    values = {"rank1": first <= 1, "rank5": first <= 5, "rank10": first <= 10, "mAP": precision, "mINP": penalty}
    return {name: 100 * float(value.mean()) for name, value in values.items()}


def retrieval_metrics(scores: ArrayLike, query_identities: ArrayLike, gallery_identities: ArrayLike) -> Metrics:
    """The metrics of one direction, for scores [queries, gallery]."""
    return summarise(Gallery(gallery_identities).rank(scores, query_identities))


def intervals(ranked: np.ndarray, identities: np.ndarray) -> dict[str, list[float] | None]:
    """95% intervals of Rank-1 and mAP. Whole identities are resampled, as one person's queries fail together."""
    _, first_query, person = np.unique(identities, return_index=True, return_inverse=True)
    columns = (ranked[:, 0] == 1, ranked[:, 1], ranked[:, 0] > 0)
    totals = np.stack([np.bincount(person, column) for column in columns], axis=1)[np.argsort(first_query)]
    if (people := int(np.count_nonzero(totals[:, 2]))) < LEAST_IDENTITIES:
        return {"rank1": None, "mAP": None}
    generator = np.random.default_rng(0)
    draws = np.array([totals[generator.integers(len(totals), size=len(totals))].sum(0) for _ in range(RESAMPLES)])
    bounds = np.percentile(100 * draws[:, :2] / draws[:, 2:].clip(1), [2.5, 97.5], axis=0).T
    return {
        name: _widened(low, high, people) for name, (low, high) in zip(("rank1", "mAP"), bounds.tolist(), strict=True)
    }


def _widened(low: float, high: float, people: int) -> list[float] | None:
    """Where everyone has the same score, resampling shows no spread. For all or none right, the exact bound holds."""
    if high - low > 1e-9:
        return [low, high]
    unseen = 100 * (1 - 0.025 ** (1 / people))  # Clopper and Pearson
    return {100.0: [100 - unseen, 100.0], 0.0: [0.0, unseen]}.get(round(low, 9))


def make_result(ranked: dict[str, np.ndarray], caption_ids: np.ndarray, image_ids: np.ndarray) -> Result:
    """The metrics and their intervals, from `Gallery.rank`'s rows for each direction."""
    result = Result(
        t2i=summarise(ranked["t2i"]),
        i2t=summarise(ranked["i2t"]),
        intervals={way: intervals(rows, image_ids if way == "i2t" else caption_ids) for way, rows in ranked.items()},
        captions=len(caption_ids),
        images=len(image_ids),
    )
    if "t2i_reranked" in ranked:
        result["t2i_reranked"] = summarise(ranked["t2i_reranked"])
    return result


def add_direction(result: Result, direction: str, ranked: np.ndarray, identities: np.ndarray) -> None:
    """Adds the metrics of some further queries, with their intervals and their number, if there are any."""
    if len(ranked):
        cast(Plain, result)[direction] = summarise(ranked)
        result["intervals"][direction] = intervals(ranked, identities)
        result.setdefault("queries", {})[direction] = len(ranked)


def evaluate_scores(scores: ArrayLike, caption_ids: ArrayLike, image_ids: ArrayLike) -> Result:
    """Scores anyone's matrix of captions by images, given the identity of each row and of each column."""
    scores, caption_ids, image_ids = map(_as_array, (scores, caption_ids, image_ids))
    ranked = {
        "t2i": Gallery(image_ids).rank(scores, caption_ids),
        "i2t": Gallery(caption_ids).rank(scores.T, image_ids),
    }
    return make_result(ranked, caption_ids, image_ids)


def _as_array(values: ArrayLike) -> np.ndarray:
    if isinstance(values, torch.Tensor):  # NumPy has no bf16
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)
