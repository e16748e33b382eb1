"""Rank-k, mAP and mINP. A gallery item is relevant when it has the query's identity.

A relevant item ranks behind every other item that ties with it, so the gallery's order never matters and a constant
score earns nothing. A query with no relevant item is left out of every mean.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from tbps.evaluation.results import Direction
from tbps.utils import UserError
from tbps.utils.results import LEAST_IDENTITIES, Metrics, Result

BLOCK_SCORES = 2**19  # sorted at a time by each thread; they fit a core's cache
RESAMPLES = 1000
PARTIAL_DIRECTIONS = ("t2i_seen", "t2i_unseen", "i2i")  # a result says how many queries each of these has


class Ranking(NamedTuple):
    """The queries of one direction."""

    ranked: np.ndarray  # `Gallery.rank`'s row for each
    identities: np.ndarray


class Gallery:
    """The identities of the items that are ranked, and where it matters their views, such as cameras."""

    def __init__(self, identities: ArrayLike, views: np.ndarray | None = None) -> None:
        identities = np.asarray(identities)
        self.views = views
        self.order = np.argsort(identities, kind="stable")
        self.sorted_identities = identities[self.order]

    def rank(self, scores: ArrayLike, query_identities: ArrayLike, query_views: np.ndarray | None = None) -> np.ndarray:
        """Gives each query's first relevant rank (0 if it has none), AP, INP, and AP by the trapezoid rule.

        The scores are [queries, gallery]. With views, an item with the query's identity and its view is left out.
        """
        scores, identities = map(_as_array, (scores, query_identities))
        if scores.shape != (len(identities), len(self.order)) or not scores.size:
            raise UserError(f"Scores of shape {scores.shape} do not fit {len(identities)} x {len(self.order)} ids.")
        rows = max(1, BLOCK_SCORES // len(self.order))
        cuts = range(rows, len(scores), rows)
        blocks = [np.split(column, cuts) for column in (scores, identities, query_views) if column is not None]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return np.concatenate(list(pool.map(self._rank, *blocks)))

    def _rank(self, scores: np.ndarray, identities: np.ndarray, views: np.ndarray | None = None) -> np.ndarray:
        """Ranks a block with no sort indices: the n-th relevant item's rank is n plus the others that score as high."""
        others = np.array(scores, dtype=np.result_type(scores.dtype, np.float32), order="C")
        if not np.isfinite(others).all():
            raise UserError("Some scores are not finite. The weights are damaged, or overflow: try --precision fp32.")
        # Move the relevant items' scores into a table of their own, [queries, most relevant items].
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
        is_hit = n <= counts[:, None]
        precision = np.where(is_hit, n / ranks, 0).sum(1) / counts.clip(1)
        # Market-1501's own kit takes the mean of the precision at each hit and just before it. That is 1 before rank 1.
        before = np.where(ranks > 1, (n - 1) / (ranks - 1).clip(1), 1)
        trapezoid = (precision + np.where(is_hit, before, 0).sum(1) / counts.clip(1)) / 2
        last = ranks[np.arange(len(ranks)), counts - 1]
        return np.stack([np.where(counts > 0, ranks[:, 0], 0), precision, counts / last, trapezoid], axis=1)


def query_metrics(ranked: np.ndarray) -> dict[str, np.ndarray]:
    """Gives each query's value of each metric, from 0 to 1, from `Gallery.rank`'s rows."""
    first = ranked[:, 0]
    return {"rank1": first <= 1, "rank5": first <= 5, "rank10": first <= 10, "mAP": ranked[:, 1], "mINP": ranked[:, 2]}


def summarise(ranked: np.ndarray) -> Metrics:
    """Gives the metrics in percent, from `Gallery.rank`'s rows."""
    matched = ranked[ranked[:, 0] > 0]
    if not len(matched):
        raise UserError("No query has a match in the gallery, so there is nothing to score. Check the identities.")
    return {name: 100 * float(values.mean()) for name, values in query_metrics(matched).items()}


def trapezoid_map(ranked: np.ndarray) -> float:
    """Gives mAP in percent as Market-1501's own evaluation kit computes it. It is never above the usual one."""
    return 100 * float(ranked[ranked[:, 0] > 0, 3].mean())


def retrieval_metrics(scores: ArrayLike, query_identities: ArrayLike, gallery_identities: ArrayLike) -> Metrics:
    """Gives the metrics of one direction, for scores [queries, gallery]."""
    return summarise(Gallery(gallery_identities).rank(scores, query_identities))


def intervals(ranked: np.ndarray, identities: np.ndarray) -> dict[str, list[float] | None]:
    """Bootstraps 95% intervals of Rank-1 and mAP over whole identities, as one person's queries fail together."""
    _, first_query, person = np.unique(identities, return_index=True, return_inverse=True)
    columns = (ranked[:, 0] == 1, ranked[:, 1], ranked[:, 0] > 0)  # Rank-1, AP, and whether the query counts
    totals = np.stack([np.bincount(person, column) for column in columns], axis=1)[np.argsort(first_query)]
    if (people := int(np.count_nonzero(totals[:, 2]))) < LEAST_IDENTITIES:
        return {"rank1": None, "mAP": None}
    generator = np.random.default_rng(0)
    draws = np.array([totals[generator.integers(len(totals), size=len(totals))].sum(0) for _ in range(RESAMPLES)])
    rank1, precision = np.percentile(100 * draws[:, :2] / draws[:, 2:].clip(1), [2.5, 97.5], axis=0).T.tolist()
    return {"rank1": _widened(rank1, people), "mAP": _widened(precision, people)}


def _widened(interval: list[float], people: int) -> list[float] | None:
    """Replaces an interval with no spread. If all are right or all wrong, an exact bound holds, and otherwise none."""
    low, high = interval
    if high - low > 1e-9:
        return interval
    unseen = 100 * (1 - 0.025 ** (1 / people))  # Clopper and Pearson
    return {100.0: [100 - unseen, 100.0], 0.0: [0.0, unseen]}.get(round(low, 9))


def make_result(rankings: Mapping[Direction, Ranking], images: int) -> Result:
    """Gives the metrics and intervals of each direction that has queries. Every result starts here."""
    captions = rankings["t2i"].ranked
    result = Result(t2i=summarise(captions), intervals={}, captions=len(captions), images=images)
    for direction, (ranked, identities) in rankings.items():
        if len(ranked):
            result[direction] = summarise(ranked)
            result["intervals"][direction] = intervals(ranked, identities)
            if direction in PARTIAL_DIRECTIONS:
                result.setdefault("queries", {})[direction] = len(ranked)
    return result


def evaluate_scores(scores: ArrayLike, caption_ids: ArrayLike, image_ids: ArrayLike) -> Result:
    """Scores anyone's matrix of captions by images, given the identity of each row and of each column."""
    scores, caption_ids, image_ids = map(_as_array, (scores, caption_ids, image_ids))
    t2i = Ranking(Gallery(image_ids).rank(scores, caption_ids), caption_ids)
    i2t = Ranking(Gallery(caption_ids).rank(scores.T, image_ids), image_ids)
    return make_result({"t2i": t2i, "i2t": i2t}, len(image_ids))


def _as_array(values: ArrayLike) -> np.ndarray:
    if isinstance(values, torch.Tensor):  # NumPy has no bf16
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)
