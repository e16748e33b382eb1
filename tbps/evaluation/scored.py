"""One evaluation's ranks, and what is made of them: the result, the saved scores, and the report's examples."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from tbps.evaluation.metrics import add_direction, make_result
from tbps.evaluation.photos import rank_photos
from tbps.evaluation.protocol import Protocol
from tbps.evaluation.provenance import SplitContent
from tbps.evaluation.table import ScoreTable
from tbps.inference.pytorch import Encoder
from tbps.utils.devices import to_device
from tbps.utils.directory import atomic_file
from tbps.utils.errors import UserError
from tbps.utils.features import Features, take
from tbps.utils.results import MODEL_LABELLED, Example, Summary

CMC_RANKS = 50
EXAMPLES = 6  # typical queries, and as many failures


def scoring_order(protocol: Protocol) -> tuple[np.ndarray, np.ndarray]:
    """The order of the captions, and of the images. No score depends on the annotations' own, not even by rounding."""
    paths, captions = list(protocol.paths), list(protocol.captions)
    # Captions of similar length share a batch, which then needs little padding.
    keys = [(len(text), text, paths[image]) for text, image in zip(captions, protocol.image_of_pair, strict=True)]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__)), np.array(
        sorted(range(len(paths)), key=paths.__getitem__)
    )


class ScoredSplit:
    """Ranks a table whose rows and columns are in `scoring_order`. `encoder` is None for someone else's matrix."""

    def __init__(
        self,
        protocol: Protocol,
        order: tuple[np.ndarray, np.ndarray],
        table: ScoreTable,
        encoder: Encoder | None,
        content: SplitContent | None,
        rerank_weight: float | None = None,
    ) -> None:
        self.protocol, self.table, self.encoder = protocol, table, encoder
        self.caption_order, self.image_order = order
        self.caption_labels = protocol.labels[self.caption_order]
        self.image_labels = protocol.image_labels[self.image_order]
        self.ranked = table.rank(self.caption_labels, self.image_labels, rerank_weight)
        self.result = make_result(self.ranked, self.caption_labels, self.image_labels)
        self.result["split"] = protocol.split
        if protocol.is_unseen is not None:
            is_unseen = protocol.is_unseen[self.caption_order]
            for direction, rows in (("t2i_seen", ~is_unseen), ("t2i_unseen", is_unseen)):
                add_direction(self.result, direction, self.ranked["t2i"][rows], self.caption_labels[rows])
        if protocol.model_labelled:
            self.result["caption_source"] = MODEL_LABELLED
        if content:
            self.result["data_digest"], self.result["seen_in_training"] = content.digest, content.seen
            self.result["per_identity"] = content.per_identity(self.ranked["t2i"], self.caption_labels)

    def add_photo_search(self, distractors: Sequence[torch.Tensor]) -> None:
        """Adds `i2i`. The table holds a model's embeddings, and `distractors` are batches of the others'."""
        search, embeddings = self.protocol.photos, torch.cat([self.table.images["embedding"], *distractors])
        order = np.concatenate([self.image_order, np.arange(len(self.image_order), len(embeddings))])
        add_direction(self.result, "i2i", *rank_photos(embeddings, search, order))
        if "i2i" in self.result:
            self.result["photo_gallery"] = int(search.in_gallery.sum())

    def save_scores(self, path: Path) -> None:
        """The plain scores as a .npy file, captions by images, both in annotation order."""
        table, columns = self.table, np.argsort(self.image_order)
        with atomic_file(path) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (table.height, table.width)}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            for number, span in enumerate(table.spans):
                for caption, row in zip(self.caption_order[span], table.rows(number).numpy(), strict=True):
                    file.seek(start + int(caption) * 4 * table.width)
                    file.write(row[columns].astype("<f4").tobytes())

    def summary(self) -> Summary:
        """What a report shows, as plain data."""
        first = self.ranked["t2i"][:, 0]
        failures = self._one_for_each_person(row for row in np.argsort(-first, kind="stable") if first[row] > 1)
        drawn = np.random.default_rng(0).permutation(len(first))
        samples = self._one_for_each_person(row for row in drawn if row not in failures)
        return {
            "result": self.result,
            "cmc": [100 * float((first <= rank).mean()) for rank in range(1, min(CMC_RANKS, self.table.width) + 1)],
            "samples": [self._example(row) for row in samples],
            "failures": [self._example(row) for row in failures],
            "failure_count": int((first > 1).sum()),
        }

    def _one_for_each_person(self, rows: Iterable[int]) -> list[int]:
        chosen: dict[int, int] = {}
        for row in rows:
            chosen.setdefault(self.caption_labels[row], row)
            if len(chosen) == EXAMPLES:
                break
        return list(chosen.values())

    def _path(self, image: int) -> str:
        """A report and a checkpoint are handed on, so they get no absolute path."""
        path = self.protocol.paths[image]
        with suppress(ValueError):  # on another of Windows's drives
            return os.path.relpath(path, self.protocol.image_root.resolve()) if Path(path).is_absolute() else path
        return path

    def _example(self, row: int) -> Example:
        protocol, pair, scores = self.protocol, self.caption_order[row], self.table.row(row).numpy()
        right = self.image_labels == self.caption_labels[row]
        example: Example = {
            "caption": protocol.captions[pair],
            "path": self._path(protocol.image_of_pair[pair]),
            "rank": int(self.ranked["t2i"][row, 0]),
            "top": [
                {"path": self._path(self.image_order[i]), "score": float(scores[i]), "right": bool(right[i])}
                for i in np.lexsort((right, -scores))[:10]
            ],
            "attention": {},
        }
        if self.encoder:
            own = int(np.flatnonzero(self.image_order == protocol.image_of_pair[pair])[0])
            text, image = (
                to_device(self.table.caption(row), self.encoder.device),
                take(self.table.images, slice(own, own + 1)),
            )
            example["attention"] = self.encoder.model.explain(example["caption"], text, image)
            example["bands"] = self.encoder.model.explained_bands()
        return example


def score_matrix(path: Path, protocol: Protocol, content: SplitContent) -> ScoredSplit:
    """Ranks anyone's .npy file of captions by images, both in annotation order."""
    try:
        matrix = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read --scores {path}: {error}. Give a matrix of numbers that numpy.save wrote."
        ) from None
    shape = (len(protocol.captions), len(protocol.paths))
    if matrix.shape != shape or matrix.dtype.kind not in "fiub":
        fix = (
            "Transpose it."
            if matrix.shape == shape[::-1] != shape
            else "Check --split, and give each image one column."
        )
        raise UserError(
            f"--scores {path} holds {matrix.dtype} of shape {matrix.shape}, but the {protocol.split} split needs "
            f"numbers for {shape[0]:,} captions by {shape[1]:,} images. {fix}"
        )

    def look_up(texts: Features, images: Features) -> torch.Tensor:
        block = matrix[np.ix_(texts["embedding"].numpy(), images["embedding"].numpy())]
        if not np.isfinite(block).all():
            raise UserError(f"--scores {path} holds values that are not finite. Replace them with numbers.")
        return torch.from_numpy(block.astype(np.result_type(block.dtype, np.float32)))

    # The table takes each caption's row number, and each image's column number, for its features.
    rows, columns = map(torch.from_numpy, order := scoring_order(protocol))
    table = ScoreTable(look_up, [{"embedding": part} for part in rows.split(256)], {"embedding": columns})
    return ScoredSplit(protocol, order, table, None, content)
