"""Every caption's score against every image, within a bounded amount of memory."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from tbps.evaluation.metrics import Gallery
from tbps.evaluation.rerank import rerank, visual_neighbours
from tbps.utils import distributed
from tbps.utils.devices import Features, concatenate, take
from tbps.utils.logs import progress

KEPT_SCORES = 2**28  # 1 GiB. A larger table is computed once for each direction instead
BLOCK_SCORES = 2**24


class ScoreTable:
    """Rows are captions, in groups that are each padded only to their own longest caption."""

    def __init__(
        self, score: Callable[[Features, Features], Tensor], batches: list[Features], images: Features
    ) -> None:
        """Empties `batches`, the captions' features, as it joins them."""
        self.score, self.images = score, images
        self.width = len(images["embedding"])
        joined = max(1, min(256, BLOCK_SCORES // self.width) // len(batches[0]["embedding"]))
        self.groups = []
        while batches:
            self.groups.append(concatenate(batches[:joined]))
            del batches[:joined]
        ends = list(accumulate(len(group["embedding"]) for group in self.groups))
        self.spans = [slice(*span) for span in pairwise([0, *ends])]
        self.height = ends[-1]
        self._kept = None
        if self.height * self.width <= KEPT_SCORES and distributed.world_size() == 1:
            kept = torch.empty(self.height, self.width)
            for number in progress(range(len(self.groups)), "Scoring"):
                kept[self.spans[number]] = self.rows(number)
            self._kept = kept

    def rows(self, group: int) -> Tensor:
        return self.score(self.groups[group], self.images) if self._kept is None else self._kept[self.spans[group]]

    def columns(self, span: slice) -> Tensor:
        if self._kept is not None:
            return self._kept[:, span]
        return torch.cat([self.score(group, take(self.images, span)) for group in self.groups])

    def caption(self, row: int) -> Features:
        group, span = next(pair for pair in zip(self.groups, self.spans, strict=True) if row < pair[1].stop)
        return take(group, slice(row - span.start, row - span.start + 1))

    def rank(
        self, caption_labels: np.ndarray, image_labels: np.ndarray, rerank_weight: float | None = None
    ) -> dict[str, np.ndarray]:
        """`Gallery.rank` of every query, by direction. Under torchrun, each process ranks its share."""
        images, captions = Gallery(image_labels), Gallery(caption_labels)
        neighbours = None if rerank_weight is None else visual_neighbours(self.images["embedding"])
        step = max(1, BLOCK_SCORES // self.height)
        ranked: dict[str, list[np.ndarray]] = {"t2i": [], "i2t": [], "t2i_reranked": []}
        with distributed.shared_errors():
            for number in progress(distributed.my_turns(range(len(self.groups))), "Ranking images"):
                scores, labels = self.rows(number), caption_labels[self.spans[number]]
                ranked["t2i"].append(images.rank(scores, labels))
                if neighbours is not None:
                    ranked["t2i_reranked"].append(images.rank(rerank(scores, neighbours, rerank_weight or 0), labels))
            for start in progress(distributed.my_turns(range(0, self.width, step)), "Ranking captions"):
                span = slice(start, start + step)
                ranked["i2t"].append(captions.rank(self.columns(span).T, image_labels[span]))
        gathered = {direction: distributed.gather_turns(blocks) for direction, blocks in ranked.items()}
        return {direction: np.concatenate(blocks) for direction, blocks in gathered.items() if blocks}
