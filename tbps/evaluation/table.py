"""Scores and ranks every query against a whole gallery, in blocks that need a bounded amount of memory."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tbps.evaluation.metrics import Gallery, Ranking
from tbps.evaluation.results import Direction
from tbps.evaluation.split import PhotoSearch
from tbps.inference.reranking import Stage, rerank_in_place
from tbps.utils import chunks, distributed, progress
from tbps.utils.tensors import Features, concatenate, take

KEPT_SCORES = 2**28  # 1 GiB. A larger table is computed once for each direction instead
BLOCK_SCORES = 2**24
NEIGHBOURS = 5


class ScoreTable:
    """Every caption's score against every image.

    Rows are captions, in groups of batches. Each group is padded only to its own longest caption. Under torchrun the
    groups are dealt out among the processes, and each holds the features of its own groups alone.
    """

    def __init__(
        self,
        score: Callable[[Features, Features], Tensor],
        encode_batch: Callable[[Sequence[Any]], Features],
        captions: Sequence[object],
        batch_size: int,
        images: Features,
        stages: Sequence[Stage] = (),
    ) -> None:
        """`encode_batch` gives the features of `batch_size` of the `captions`. It is called only where they are needed.

        The second `stages` are for text to image alone. If one of them rescores a shortlist, all else is ranked by the
        embeddings, as in a search.
        """
        self.images = images
        self.width = len(images["embedding"])
        self.height = len(captions)
        self._encode_batch = encode_batch
        self._stages = [stage for stage in stages if stage.shortlist]  # for every image, `score` is quicker
        self._first_stage = _dot_product if any(stage.replaces_scores for stage in self._stages) else score
        self._group_size = batch_size * max(1, min(256, BLOCK_SCORES // self.width) // batch_size)
        self._batches_of = [chunks(group, batch_size) for group in chunks(captions, self._group_size)]
        self.spans = chunks(range(self.height), self._group_size)  # the rows of each group
        self._mine = distributed.my_share(range(len(self.spans)))
        self._features: dict[int, Features] = {}
        self._scores: dict[int, Tensor] = {}

    def rank(
        self, caption_labels: np.ndarray, image_labels: np.ndarray, rerank_weight: float | None = None
    ) -> dict[Direction, Ranking]:
        """Ranks every query of each direction. Under torchrun, each process ranks its share."""
        images = Gallery(image_labels)
        neighbours = None if rerank_weight is None else visual_neighbours(self.images["embedding"])
        ranked: dict[Direction, list[np.ndarray]] = {"t2i": [], "i2t": [], "t2i_reranked": []}
        with distributed.shared_errors():
            for group in progress(self._mine, "Scoring captions"):
                scores = self.rows(group)
                labels = caption_labels[self.spans[group]]
                ranked["t2i"].append(images.rank(scores, labels))
                if neighbours is not None:
                    ranked["t2i_reranked"].append(images.rank(rerank(scores, neighbours, rerank_weight or 0), labels))

        # An image needs its score against every caption, so the processes take turns to gather a span of columns.
        captions = Gallery(caption_labels)
        step = max(1, BLOCK_SCORES // self.height)
        for turn, start in enumerate(progress(range(0, self.width, step), "Ranking captions")):
            span = slice(start, start + step)
            mine = {group: self._block(group, span) for group in self._mine}
            if shares := distributed.gather_at(turn % distributed.world_size(), mine):
                blocks = ChainMap(*shares)
                columns = torch.cat([blocks[group] for group in range(len(self.spans))])
                ranked["i2t"].append(captions.rank(columns.T, image_labels[span]))
        return {
            direction: Ranking(np.concatenate(parts), image_labels if direction == "i2t" else caption_labels)
            for direction, own in ranked.items()
            if (parts := distributed.gather_shares(own))
        }

    def rows(self, group: int) -> Tensor:
        """Gives the final scores of one group of captions against every image."""
        if group in self._scores:
            return self._scores[group]
        scores = self.final_scores(self.texts(group))
        if self.height * self.width <= KEPT_SCORES:
            self._scores[group] = scores
        return scores

    def caption(self, row: int) -> Features:
        """Gives the features of one caption."""
        group, place = divmod(row, self._group_size)
        return take(self.texts(group), slice(place, place + 1))

    def texts(self, group: int) -> Features:
        """Gives the features of one group of captions."""
        if group in self._features:
            return self._features[group]
        features = concatenate([self._encode_batch(batch) for batch in self._batches_of[group]])
        if group in self._mine:
            self._features[group] = features
        return features

    def final_scores(self, texts: Features) -> Tensor:
        """Scores these captions against every image, through the second stages."""
        scores = self._first_stage(texts, self.images)
        for number, row in enumerate(scores.numpy() if self._stages else ()):
            rerank_in_place(row, self._stages, take(texts, slice(number, number + 1)), self.images)
        return scores

    def _block(self, group: int, span: slice) -> Tensor:
        if group in self._scores and not self._stages:
            return self._scores[group][:, span].clone()  # pickling a view would send all of its base
        return self._first_stage(self.texts(group), take(self.images, span))


def _dot_product(texts: Features, images: Features) -> Tensor:
    return (texts["embedding"] @ images["embedding"].T).cpu()


def visual_neighbours(embeddings: Tensor) -> Tensor:
    """Finds each image's nearest ones by cosine, itself included: [N, 5]."""
    rows = max(1, BLOCK_SCORES // len(embeddings))
    neighbours = []
    for start in range(0, len(embeddings), rows):
        cosines = embeddings[start : start + rows] @ embeddings.T
        cosines.diagonal(start).fill_(torch.inf)
        neighbours.append(cosines.topk(min(NEIGHBOURS, len(embeddings))).indices)
    return torch.cat(neighbours).cpu()


def rerank(scores: Tensor, neighbours: Tensor, weight: float) -> Tensor:
    """Re-ranks as NAFS does: it adds the Jaccard overlap of each caption's best images with each image's neighbours."""
    count = neighbours.shape[1]
    among_best = torch.zeros(scores.shape[::-1], dtype=torch.uint8).scatter_(0, scores.topk(count).indices.T, 1)
    shared = among_best[neighbours].sum(1, dtype=torch.uint8).T.float()  # [captions, images]
    return scores + weight * shared / (2 * count - shared)


def rank_photos(embeddings: Tensor, search: PhotoSearch, order: np.ndarray) -> Ranking:
    """Ranks images against images by cosine, for each query that has a match. `embeddings` are of those in `order`.

    Under torchrun, each process ranks its share.
    """
    people, views, in_gallery = (column[order] for column in (search.people, search.views, search.in_gallery))
    names, view_counts = np.unique(np.unique(np.stack([people, views]), axis=1)[0], return_counts=True)
    queries = np.flatnonzero(search.is_query[order] & np.isin(people, names[view_counts > 1]))
    if not len(queries) or not in_gallery.any():
        return Ranking(np.empty((0, 4)), people[:0])

    gallery = Gallery(people[in_gallery], views[in_gallery])
    candidates = embeddings[np.flatnonzero(in_gallery)]
    size = max(1, BLOCK_SCORES // len(candidates))
    blocks = distributed.my_share(np.split(queries, range(size, len(queries), size)))
    with distributed.shared_errors():
        mine = [gallery.rank((embeddings[rows] @ candidates.T).cpu(), people[rows], views[rows]) for rows in blocks]
    ranked = np.concatenate(distributed.gather_shares(mine))
    has_match = ranked[:, 0] > 0
    return Ranking(ranked[has_match], people[queries][has_match])
