"""The one evaluator. It encodes what a `Protocol` names, and ranks it."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tbps.datasets.loading import ImageFiles, batches_of, make_loader, stop_workers
from tbps.datasets.strings import PackedStrings
from tbps.evaluation.protocol import Protocol
from tbps.evaluation.provenance import SplitContent
from tbps.evaluation.scored import ScoredSplit, scoring_order
from tbps.evaluation.table import ScoreTable
from tbps.inference.onnx import OnnxModel
from tbps.inference.protocol import Arrays
from tbps.inference.pytorch import Encoder
from tbps.utils import distributed
from tbps.utils.aliases import Flags
from tbps.utils.devices import CPU, PRECISIONS, compute_dtype
from tbps.utils.environment import environment, package_version
from tbps.utils.features import Features, concatenate
from tbps.utils.logs import progress


class Evaluator:
    """Scores one split, as often as it is asked. Its loader's workers stay alive until `close`.

    With `content`, each result also says what the split is, and how much of it the model was trained on.
    """

    def __init__(
        self, encoder: Encoder, protocol: Protocol, num_workers: int, content: SplitContent | None = None
    ) -> None:
        self.encoder, self.protocol, self.content = encoder, protocol, content
        self.caption_order, self.image_order = scoring_order(protocol)
        model = encoder.model
        paths = PackedStrings([*protocol.paths, *protocol.distractors])
        files = ImageFiles(protocol.image_root, paths, model.settings.image_size, model.inputs.resample)
        # Whole batches go to each process in turn, so they are the ones that a single process would encode.
        own, distractors = self._batches(self.image_order), self._batches(np.arange(len(protocol.paths), len(paths)))
        batches, self._own_batches = distributed.my_share(own + distractors), len(own)
        self._loader = make_loader(files, num_workers, device=encoder.device, persistent=True, batch_sampler=batches)

    @cached_property
    def _cut_captions(self) -> int:
        return sum(map(self.encoder.model.inputs.cuts, self.protocol.captions))

    def _batches(self, order: np.ndarray) -> list[list[int]]:
        size = self.encoder.batch_size
        return [order[start : start + size].tolist() for start in range(0, len(order), size)]

    def evaluate(self, rerank_weight: float | None = None) -> ScoredSplit:
        """Encodes and ranks with the model's present weights. The features stay on its device."""
        encoder = self.encoder
        encoder.model.eval()
        with distributed.shared_errors(), closing(batches_of(self._loader)) as batches:
            shown = progress(batches, "Encoding images", total=len(self._loader))
            images = [encoder.image_batch(pixels) for pixels in shown]
        images = distributed.gather_batches(images, encoder.device)
        gallery = concatenate(images[: self._own_batches])
        distractors = [batch["embedding"] for batch in images[self._own_batches :]]
        del images
        texts = [[self.protocol.captions[pair] for pair in batch] for batch in self._batches(self.caption_order)]
        sizes, shortlist = list(map(len, texts)), encoder.shortlist if encoder.rescores else 0
        table = ScoreTable(
            encoder.score,
            _EncodedOnDemand(encoder, texts),
            gallery,
            sizes=sizes,
            shortlist=shortlist,
            look_alikes=encoder.look_alikes,
        )
        scored = ScoredSplit(
            self.protocol, (self.caption_order, self.image_order), table, encoder, self.content, rerank_weight
        )
        scored.add_photo_search(distractors)
        scored.result["scored_with"] = scored_with(encoder, rerank_weight)
        scored.result["cut_captions"], scored.result["environment"] = self._cut_captions, environment(encoder.device)
        return scored

    def close(self) -> None:
        """Ends the loader's workers."""
        stop_workers(self._loader)


def scored_with(encoder: Encoder | OnnxModel, rerank_weight: float | None = None) -> Flags:
    """The settings that change a model's scores."""
    if isinstance(encoder, OnnxModel):
        precision = "int8" if encoder.description.int8 else "fp32"
        found = encoder.recorded_settings() | {"max_length": encoder.preparation.length, "precision": precision}
    else:
        model, settings = encoder.model, encoder.settings
        found = {
            "image_size": list(settings.image_size),
            "max_length": model.inputs.length,
            "flip_test": settings.flip_test,
            "precision": PRECISIONS[compute_dtype(settings.precision, encoder.device)],
            **model.position_options(),
            **model.scoring_options(),
        }
    if encoder.shortlist and encoder.rescores:
        found["shortlist"] = encoder.shortlist
    if encoder.look_alikes:
        found["look_alikes"] = True
    if rerank_weight is not None:
        found["rerank_weight"] = rerank_weight
    return found


class _EncodedOnDemand(Sequence[Features]):
    def __init__(self, encoder: Encoder, batches: list[list[str]]) -> None:
        self.encoder, self.batches = encoder, batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: Any) -> Any:
        return self.encoder.text_batch(self.batches[number])


def evaluate_export(
    model: OnnxModel, protocol: Protocol, content: SplitContent, rerank_weight: float | None
) -> ScoredSplit:
    """Scores a split with an ONNX export. Only the encoding differs from `Evaluator.evaluate`."""
    order = captions, images = scoring_order(protocol)
    paths, texts = [protocol.image_root / protocol.paths[i] for i in images], [protocol.captions[i] for i in captions]

    def encoded(encode: Callable[[Any], Arrays], items: list[Any], title: str) -> list[Features]:
        starts = progress(range(0, len(items), 64), title)
        return [{"embedding": torch.from_numpy(encode(items[start : start + 64])["embedding"])} for start in starts]

    gallery = concatenate(encoded(model.encode_images, paths, "Encoding images"))
    table = ScoreTable(
        lambda a, b: a["embedding"] @ b["embedding"].T,
        encoded(model.encode_texts, texts, "Encoding captions"),
        gallery,
        look_alikes=model.look_alikes,
    )
    scored = ScoredSplit(protocol, order, table, None, content, rerank_weight)
    distractors = [protocol.image_root / path for path in protocol.distractors]
    scored.add_photo_search([batch["embedding"] for batch in encoded(model.encode_images, distractors, "Distractors")])
    scored.result["scored_with"] = scored_with(model, rerank_weight)
    scored.result["cut_captions"] = sum(bool(model.cut_warning(text)) for text in texts)
    scored.result["environment"] = environment(CPU) | {"onnxruntime": package_version("onnxruntime")}
    return scored
