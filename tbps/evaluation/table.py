"""Every caption's score against every image, within a bounded amount of memory."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from tbps.evaluation.metrics import Gallery
from tbps.evaluation.rerank import rerank, visual_neighbours
from tbps.inference.reranking import LOOK_ALIKES, rescore_shortlist, shortlist, with_look_alikes
from tbps.utils import distributed
from tbps.utils.features import Features, concatenate, take
from tbps.utils.logs import progress

KEPT_SCORES = 2**28  # 1 GiB. A larger table is computed once for each direction instead
BLOCK_SCORES = 2**24


class ScoreTable:
    """Rows are captions, in groups that are each padded only to their own longest caption.

    Under torchrun the groups are dealt out among the processes, and each holds the features of its own groups alone.
    """

    def __init__(
        self,
        score: Callable[[Features, Features], Tensor],
        batches: Sequence[Features],
        images: Features,
        *,
        sizes: Sequence[int] | None = None,
        shortlist: int = 0,
        look_alikes: bool = False,
    ) -> None:
        """`batches` are the captions' features. With their `sizes` given, a batch is read only where it is needed.

        With a `shortlist`, `score` is applied only to that many images for each caption, as in search. Image to text is
        then ranked by the embeddings alone. `look_alikes` too is for text to image alone.
        """
        self.score, self.images, self._batches, self.shortlist = score, images, batches, shortlist
        self.look_alikes = look_alikes
        self.width = len(images["embedding"])
        sizes = sizes or [len(batch["embedding"]) for batch in batches]
        joined = max(1, min(256, BLOCK_SCORES // self.width) // sizes[0])
        self._members = [range(start, min(start + joined, len(sizes))) for start in range(0, len(sizes), joined)]
        ends = list(accumulate(sum(sizes[number] for number in members) for members in self._members))
        self.spans = [slice(*span) for span in pairwise([0, *ends])]
        self.height = ends[-1]
        self._mine = distributed.my_share(range(len(self.spans)))
        self._features: dict[int, Features] = {}
        self._scores: dict[int, Tensor] = {}

    def _group(self, group: int) -> Features:
        if group in self._features:
            return self._features[group]
        features = concatenate([self._batches[number] for number in self._members[group]])
        if group in self._mine:
            self._features[group] = features
        return features

    def rows(self, group: int) -> Tensor:
        """The scores of one group of captions against every image."""
        if group in self._scores:
            return self._scores[group]
        scores = self._scored(self._group(group))
        if self.height * self.width <= KEPT_SCORES:
            self._scores[group] = scores
        return scores

    def _scored(self, texts: Features) -> Tensor:
        scores = self._two_stages(texts) if self.shortlist else self.score(texts, self.images)
        for row in scores.numpy() if self.look_alikes else ():
            best = shortlist(row, LOOK_ALIKES)
            row[best] = with_look_alikes(row[best], self.images["embedding"][torch.from_numpy(best)].cpu().numpy())
        return scores

    def _first_stage(self, texts: Features, span: slice) -> Tensor:
        return (texts["embedding"] @ self.images["embedding"][span].T).cpu()

    def _two_stages(self, texts: Features) -> Tensor:
        scores = self._first_stage(texts, slice(None))
        for number, row in enumerate(scores.numpy()):
            text = take(texts, slice(number, number + 1))
            places, rescored = rescore_shortlist(row, self.shortlist, partial(self._rescore, text))
            row += rescored.min() - row.max() - 1  # the other images keep their order, behind the shortlist
            row[places] = rescored
        return scores

    def _rescore(self, text: Features, places: np.ndarray) -> np.ndarray:
        return self.score(text, take(self.images, torch.from_numpy(places)))[0].numpy()

    def _block(self, group: int, span: slice) -> Tensor:
        if self.shortlist:
            return self._first_stage(self._group(group), span)
        if group in self._scores and not self.look_alikes:
            return self._scores[group][:, span].clone()  # pickling a view would send all of its base
        return self.score(self._group(group), take(self.images, span))

    def columns(self, span: slice) -> Tensor:
        """The scores of every caption against these images."""
        return torch.cat([self._block(group, span) for group in range(len(self.spans))])

    def caption(self, row: int) -> Features:
        """The features of one caption."""
        group = next(number for number, span in enumerate(self.spans) if row < span.stop)
        place = row - self.spans[group].start
        return take(self._group(group), slice(place, place + 1))

    def row(self, row: int) -> Tensor:
        """One caption's scores against every image."""
        return self._scored(self.caption(row))[0]

    def rank(
        self, caption_labels: np.ndarray, image_labels: np.ndarray, rerank_weight: float | None = None
    ) -> dict[str, np.ndarray]:
        """`Gallery.rank` of every query, by direction. Under torchrun, each process ranks its share."""
        images, captions = Gallery(image_labels), Gallery(caption_labels)
        neighbours = None if rerank_weight is None else visual_neighbours(self.images["embedding"])
        step = max(1, BLOCK_SCORES // self.height)
        ranked: dict[str, list[np.ndarray]] = {"t2i": [], "i2t": [], "t2i_reranked": []}
        with distributed.shared_errors():
            for number in progress(self._mine, "Scoring captions"):
                scores, labels = self.rows(number), caption_labels[self.spans[number]]
                ranked["t2i"].append(images.rank(scores, labels))
                if neighbours is not None:
                    ranked["t2i_reranked"].append(images.rank(rerank(scores, neighbours, rerank_weight or 0), labels))
        for turn, start in enumerate(progress(range(0, self.width, step), "Ranking captions")):
            span = slice(start, start + step)
            mine = {group: self._block(group, span) for group in self._mine}
            if shares := distributed.gather_at(turn % distributed.world_size(), mine):
                blocks = ChainMap(*shares)
                columns = torch.cat([blocks[group] for group in range(len(self.spans))])
                ranked["i2t"].append(captions.rank(columns.T, image_labels[span]))
        gathered = {direction: distributed.gather_shares(blocks) for direction, blocks in ranked.items()}
        return {direction: np.concatenate(blocks) for direction, blocks in gathered.items() if blocks}
