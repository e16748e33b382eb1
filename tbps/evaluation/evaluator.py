"""Evaluates a model, or a ready matrix, on a split: the result, the saved scores, and the report's examples."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils.flop_counter import FlopCounterMode

from tbps.evaluation.metrics import Ranking, make_result, trapezoid_map
from tbps.evaluation.split import EvalSplit, SplitContent
from tbps.evaluation.table import ScoreTable, rank_photos
from tbps.inference.encoder import BaseEncoder, as_array
from tbps.inference.pytorch import TorchEncoder, as_tensors
from tbps.inference.reranking import second_stages
from tbps.utils import UnreadableImage, UserError, atomic_file, chunks, distributed, package_version, progress, refusing
from tbps.utils.devices import CPU, environment, to_device
from tbps.utils.results import MODEL_LABELLED, Example, Result, Summary
from tbps.utils.tensors import Features, concatenate, take

CMC_RANKS = 50
EXAMPLES = 6  # typical queries, and as many failures


def evaluate(
    encoder: BaseEncoder, split: EvalSplit, content: SplitContent | None = None, rerank_weight: float | None = None
) -> "ScoredSplit":
    """Encodes and ranks a split with the model's present weights. The features stay on its device.

    With `content`, the result also says what the split is, and how much of it the model was trained on.
    """
    gallery, distractors = _encode_images(encoder, split)
    table = ScoreTable(
        score=lambda texts, images: torch.as_tensor(encoder.score(texts, images)),
        encode_batch=lambda captions: as_tensors(encoder.text_batch(captions)),
        captions=[split.captions[pair] for pair in split.caption_order],
        batch_size=encoder.batch_size,
        images=gallery,
        stages=second_stages(encoder),
    )
    scored = ScoredSplit(split, table, content, encoder, distractors, rerank_weight)
    scored.result["cut_captions"] = encoder.tokenizer.count_cut(split.captions, encoder.max_length)
    add_scoring(scored.result, encoder, {} if rerank_weight is None else {"rerank_weight": rerank_weight})
    return scored


def _encode_images(encoder: BaseEncoder, split: EvalSplit) -> tuple[Features, list[Tensor]]:
    """Gives the gallery's features, and the distractors' embeddings in batches."""
    paths = [*split.paths, *split.distractors]
    gallery = chunks(split.image_order.tolist(), encoder.batch_size)
    # Whole batches go to each process in turn, so they are the ones that a single process would encode.
    mine = distributed.my_share(gallery + chunks(range(len(split.paths), len(paths)), encoder.batch_size))
    encoded = []
    with distributed.shared_errors():
        read = encoder.read_files(split.image_root, paths, mine)
        for _, pixels, errors in progress(read, "Encoding images", total=len(mine), unit="batches"):
            if errors:
                raise UnreadableImage(errors[0])
            encoded.append(as_tensors(encoder.image_batch(pixels)))
    if distributed.world_size() > 1:  # a pickled tensor would come back on its sender's GPU
        on_cpu = distributed.gather_shares([to_device(batch, CPU) for batch in encoded])
        device = encoder.device if isinstance(encoder, TorchEncoder) else CPU
        encoded = [to_device(batch, device) for batch in on_cpu]
    return concatenate(encoded[: len(gallery)]), [batch["embedding"] for batch in encoded[len(gallery) :]]


def add_scoring(result: Result, encoder: BaseEncoder, options: dict[str, object]) -> None:
    """Notes in the result the settings and the versions that it was scored with. `options` are not the model's own."""
    scored_with = encoder.scored_with()
    if encoder.shortlist and encoder.rescores:
        scored_with["shortlist"] = encoder.shortlist
    if encoder.look_alikes:
        scored_with["look_alikes"] = True
    result["scored_with"] = scored_with | options
    if isinstance(encoder, TorchEncoder):
        result["environment"] = environment(encoder.device)
    else:
        result["environment"] = environment(CPU) | {"onnxruntime": package_version("onnxruntime")}


def cost(encoder: TorchEncoder) -> dict[str, int]:
    """Counts the parameters that scoring uses, and the FLOPs to score one image against one longest caption."""
    used: set[Tensor] = set()
    # The counter needs plain tensors: it fails on a parameter's view, and would miss what `PackedLinears` computes.
    weights = {name: parameter.detach() for name, parameter in encoder.model.named_parameters()}
    frozen = _reparametrize_module(encoder.model, weights, tie_weights=True)
    calls = register_module_forward_hook(lambda module, *_: used.update(module.parameters()))
    unfused = sdpa_kernel(SDPBackend.MATH)  # the counter does not know the CPU's fused attention
    with frozen, calls, unfused, torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        image = encoder.image_batch(np.zeros((1, 3, *encoder.image_size), np.uint8))
        fused = encoder.settings.language_model != "bilstm"  # nor any fused LSTM
        with torch.backends.cudnn.flags(fused), torch.backends.mkldnn.flags(fused, allow_tf32=None):
            encoder.score(encoder.text_batch(["a red bag, " * encoder.max_length]), image)
    return {"parameters": sum(map(torch.numel, used)), "flops": counter.get_total_flops()}


class ScoredSplit:
    """Ranks a table whose rows and columns are in the split's `caption_order` and `image_order`, and holds the result.

    `encoder` is None for someone else's matrix, which has no search by photo. `distractors` are batches of embeddings.
    """

    def __init__(
        self,
        split: EvalSplit,
        table: ScoreTable,
        content: SplitContent | None,
        encoder: BaseEncoder | None = None,
        distractors: Sequence[Tensor] = (),
        rerank_weight: float | None = None,
    ) -> None:
        self.split = split
        self.table = table
        self.encoder = encoder
        self._caption_labels = split.labels[split.caption_order]
        self._image_labels = split.image_labels[split.image_order]
        rankings = table.rank(self._caption_labels, self._image_labels, rerank_weight)
        ranked = rankings["t2i"].ranked
        self._first_ranks = ranked[:, 0]
        if split.is_unseen is not None:
            is_unseen = split.is_unseen[split.caption_order]
            rankings["t2i_seen"] = Ranking(ranked[~is_unseen], self._caption_labels[~is_unseen])
            rankings["t2i_unseen"] = Ranking(ranked[is_unseen], self._caption_labels[is_unseen])
        if encoder:
            embeddings = torch.cat([table.images["embedding"], *distractors])
            order = np.concatenate([split.image_order, np.arange(table.width, len(embeddings))])
            rankings["i2i"] = rank_photos(embeddings, split.photos, order)

        result = self.result = make_result(rankings, table.width)
        result["split"] = split.name
        if "i2i" in result:
            result["photo_gallery"] = int(split.photos.in_gallery.sum())
        if split.is_unseen is not None:  # Market-1501, whose published figures use this rule
            scored = [direction for direction in rankings if direction in ("t2i", *result["queries"])]
            result["mAP_trapezoid"] = {direction: trapezoid_map(rankings[direction].ranked) for direction in scored}
        if split.model_labelled:
            result["caption_source"] = MODEL_LABELLED
        if content:
            content.add_to(result, rankings["t2i"])

    def save_scores(self, path: Path) -> None:
        """Writes the scores as a .npy file, captions by images, both in annotation order."""
        table = self.table
        columns = np.argsort(self.split.image_order)
        with atomic_file(path) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (table.height, table.width)}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            for group, span in enumerate(table.spans):
                for caption, row in zip(self.split.caption_order[span], table.rows(group).numpy(), strict=True):
                    file.seek(start + int(caption) * 4 * table.width)
                    file.write(row[columns].astype("<f4").tobytes())

    def save_features(self, path: Path) -> None:
        """Writes the embeddings and their identities as a .npz file, in annotation order."""
        split = self.split
        texts = torch.cat([self.table.texts(group)["embedding"] for group in range(len(self.table.spans))])
        image = as_array(self.table.images["embedding"])[np.argsort(split.image_order)]
        text = as_array(texts)[np.argsort(split.caption_order)]
        with atomic_file(path) as file:
            np.savez(file, image=image, text=text, image_id=split.image_labels, text_id=split.labels)

    def summary(self) -> Summary:
        """Gives what a report shows, as plain data."""
        first = self._first_ranks
        worst = np.argsort(-first, kind="stable")
        failures = self._one_for_each_person(worst[first[worst] > 1])
        drawn = np.random.default_rng(0).permutation(len(first))
        samples = self._one_for_each_person(drawn[~np.isin(drawn, failures)])
        return {
            "result": self.result,
            "cmc": [100 * float((first <= rank).mean()) for rank in range(1, min(CMC_RANKS, self.table.width) + 1)],
            "samples": [self.example(row) for row in samples],
            "failures": [self.example(row) for row in failures],
            "failure_count": int((first > 1).sum()),
        }

    def _one_for_each_person(self, rows: np.ndarray) -> list[int]:
        firsts = np.unique(self._caption_labels[rows], return_index=True)[1]
        return rows[np.sort(firsts)[:EXAMPLES]].tolist()

    def example(self, row: int) -> Example:
        """Gives the query in this row of the table, with its ten best images."""
        split = self.split
        pair = split.caption_order[row]
        text = self.table.caption(row)
        scores = self.table.final_scores(text)[0].numpy()
        right = self._image_labels == self._caption_labels[row]
        example: Example = {
            "caption": split.captions[pair],
            "path": self._relative_path(split.image_of_pair[pair]),
            "rank": int(self._first_ranks[row]),
            "top": [
                {"path": self._relative_path(split.image_order[i]), "score": float(scores[i]), "right": bool(right[i])}
                for i in np.lexsort((right, -scores))[:10]
            ],
            "attention": {},
        }
        if isinstance(self.encoder, TorchEncoder):
            column = int(np.flatnonzero(split.image_order == split.image_of_pair[pair])[0])
            text = to_device(text, self.encoder.device)
            image = take(self.table.images, slice(column, column + 1))
            example["attention"] = self.encoder.model.explain(example["caption"], text, image)
            example["bands"] = self.encoder.model.explained_bands()
        return example

    def _relative_path(self, image: int) -> str:
        """Gives an image's path from the data's folder, since reports and checkpoints are handed on."""
        path = self.split.paths[image]
        with suppress(ValueError):  # on another of Windows's drives
            return os.path.relpath(path, self.split.image_root.resolve()) if Path(path).is_absolute() else path
        return path


def evaluate_matrix(path: Path, split: EvalSplit, content: SplitContent) -> ScoredSplit:
    """Ranks anyone's .npy file of captions by images, both in annotation order."""
    with refusing(f"Cannot read --scores {path}", "Give a matrix of numbers that numpy.save wrote."):
        matrix = np.lib.format.open_memmap(path, "r")
    shape = (len(split.captions), len(split.paths))
    if matrix.shape != shape or matrix.dtype.kind not in "fiub":
        is_transposed = matrix.shape == shape[::-1] != shape
        fix = "Transpose it." if is_transposed else "Check --split, and give each image one column."
        raise UserError(
            f"--scores {path} holds {matrix.dtype} of shape {matrix.shape}, but the {split.name} split needs "
            f"numbers for {shape[0]:,} captions by {shape[1]:,} images. {fix}"
        )

    def look_up(texts: Features, images: Features) -> Tensor:
        block = matrix[np.ix_(texts["embedding"].numpy(), images["embedding"].numpy())]
        if not np.isfinite(block).all():
            raise UserError(f"--scores {path} holds values that are not finite. Replace them with numbers.")
        return torch.from_numpy(block.astype(np.result_type(block.dtype, np.float32)))

    # The table takes each caption's row number, and each image's column number, for its features.
    columns = {"embedding": torch.from_numpy(split.image_order)}
    rows = split.caption_order.tolist()
    table = ScoreTable(look_up, lambda batch: {"embedding": torch.tensor(batch)}, rows, 256, columns)
    scored = ScoredSplit(split, table, content)
    scored.result["environment"] = environment(CPU)
    return scored
