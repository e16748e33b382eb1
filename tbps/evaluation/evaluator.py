"""The one evaluator. Every caption of a split is a query, and its distinct images are the gallery."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader

from tbps.datasets.loading import ImageFiles, batches_of, make_loader, stop_workers
from tbps.datasets.pedes import CuhkPedes
from tbps.encoder import Encoder
from tbps.evaluation.metrics import make_result
from tbps.evaluation.table import ScoreTable
from tbps.features import Features, concatenate, take
from tbps.models.model import Model
from tbps.results import Example, Summary
from tbps.settings import Settings
from tbps.utils import distributed
from tbps.utils.devices import to_device
from tbps.utils.directory import atomic_file
from tbps.utils.logs import progress

CMC_RANKS = 50
EXAMPLES = 6  # typical queries, and as many failures


class Evaluator:
    """Scores one split, as often as it is asked. Its loader's workers stay alive until `close`.

    It works in an order of its own, so that no score depends on the annotations' order, not even by rounding.
    """

    def __init__(self, encoder: Encoder, dataset: CuhkPedes, num_workers: int) -> None:
        self.encoder, self.dataset = encoder, dataset
        paths, captions = list(dataset.paths), list(dataset.captions)
        self.image_order = np.array(sorted(range(len(paths)), key=paths.__getitem__))
        # Captions of similar length share a batch, which then needs little padding.
        keys = [(len(text), text, paths[image]) for text, image in zip(captions, dataset.image_of_pair, strict=True)]
        self.caption_order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        model = encoder.model
        files = ImageFiles(dataset.image_root, dataset.paths, model.settings.image_size, model.inputs.resample)
        # Whole batches go to each process in turn, so they are the ones that a single process would encode.
        batches = distributed.my_share(self._batches(self.image_order))
        self._loader = make_loader(files, num_workers, device=encoder.device, persistent=True, batch_sampler=batches)

    def _batches(self, order: np.ndarray) -> list[list[int]]:
        size = self.encoder.batch_size
        return [order[start : start + size].tolist() for start in range(0, len(order), size)]

    def evaluate(self, rerank_weight: float | None = None) -> "ScoredSplit":
        """Encodes and ranks with the model's present weights. The features stay on its device."""
        encoder = self.encoder
        encoder.model.eval()
        with distributed.shared_errors(), closing(batches_of(self._loader)) as batches:
            shown = progress(batches, "Encoding images", total=len(self._loader))
            images = [encoder.image_batch(pixels) for pixels in shown]
        gallery = concatenate(distributed.gather_batches(images, encoder.device))
        del images
        texts = [[self.dataset.captions[pair] for pair in batch] for batch in self._batches(self.caption_order)]
        sizes, shortlist = list(map(len, texts)), encoder.shortlist if encoder.rescores else 0
        table = ScoreTable(encoder.score, _EncodedOnDemand(encoder, texts), gallery, sizes=sizes, shortlist=shortlist)
        return ScoredSplit(self, table, rerank_weight)

    def close(self) -> None:
        """Ends the loader's workers."""
        stop_workers(self._loader)


class _EncodedOnDemand(Sequence[Features]):
    def __init__(self, encoder: Encoder, batches: list[list[str]]) -> None:
        self.encoder, self.batches = encoder, batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: Any) -> Any:
        return self.encoder.text_batch(self.batches[number])


class ScoredSplit:
    """The ranks and metrics of one evaluation."""

    def __init__(self, evaluator: Evaluator, table: ScoreTable, rerank_weight: float | None) -> None:
        self.encoder, self.dataset, self.table = evaluator.encoder, evaluator.dataset, table
        self.image_order, self.caption_order = evaluator.image_order, evaluator.caption_order
        self.caption_labels = self.dataset.labels[self.caption_order]
        self.image_labels = self.dataset.image_labels[self.image_order]
        self.ranked = table.rank(self.caption_labels, self.image_labels, rerank_weight)
        self.result = make_result(self.ranked, self.caption_labels, self.image_labels)
        self.result["split"] = self.dataset.split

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
        failures = [row for row in np.argsort(-first, kind="stable")[:EXAMPLES] if first[row] > 1]
        drawn = np.random.default_rng(0).permutation(len(first))[: 2 * EXAMPLES]
        return {
            "result": self.result,
            "cmc": [100 * float((first <= rank).mean()) for rank in range(1, min(CMC_RANKS, self.table.width) + 1)],
            "samples": [self._example(row) for row in [row for row in drawn if row not in failures][:EXAMPLES]],
            "failures": [self._example(row) for row in failures],
        }

    def _example(self, row: int) -> Example:
        dataset, pair, text = self.dataset, self.caption_order[row], self.table.caption(row)
        scores = self.table.row(row).numpy()
        right = self.image_labels == self.caption_labels[row]
        own = int(np.flatnonzero(self.image_order == dataset.image_of_pair[pair])[0])
        image = take(self.table.images, slice(own, own + 1))
        return {
            "caption": dataset.captions[pair],
            "path": dataset.paths[dataset.image_of_pair[pair]],
            "rank": int(self.ranked["t2i"][row, 0]),
            "top": [
                {"path": dataset.paths[self.image_order[i]], "score": float(scores[i]), "right": bool(right[i])}
                for i in np.lexsort((right, -scores))[:10]
            ],
            "attention": self.encoder.model.explain(
                dataset.captions[pair], to_device(text, self.encoder.device), image
            ),
        }


class Evaluation(ScoredSplit):
    """Scores a split once, as it is constructed."""

    def __init__(self, encoder: Encoder, dataset: CuhkPedes, num_workers: int, rerank_weight: float | None) -> None:
        with closing(Evaluator(encoder, dataset, num_workers)) as evaluator:
            vars(self).update(vars(evaluator.evaluate(rerank_weight)))


def evaluate(model: Model, loader: DataLoader, settings: Settings) -> Evaluation:
    """Scores the split of `loader`, which `data_config` made. Each image and caption is encoded once."""
    rerank_weight = settings.rerank_weight if settings.reranking else None
    return Evaluation(Encoder(model), cast(CuhkPedes, loader.dataset), loader.num_workers, rerank_weight)
