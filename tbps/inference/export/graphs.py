"""Exports a model's two halves as ONNX graphs, and checks that they compute what the model does."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tbps.inference.export.int8 import quantise
from tbps.inference.onnx import IMAGE_GRAPH, TEXT_GRAPH, OnnxModel
from tbps.inference.pytorch import Encoder
from tbps.models.model import Model
from tbps.utils.errors import UserError, first_line, is_out_of_memory

log = logging.getLogger(__name__)

TOLERANCE = 1e-4  # on each number of a unit vector
LEAST_INT8_COSINE = 0.98
PROBES = ("A woman in a RED coat; she has (no) bag!", "blue", "a man with a black backpack, and " * 40)


class _ImageGraph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels.float() - self.model.get_buffer("pixel_mean")) / self.model.get_buffer("pixel_std")
        return self.model.index_image(self.model.scored_image_features(images))["embedding"]


class _TextGraph(_ImageGraph):
    def forward(self, tokens: Tensor, length: Tensor) -> Tensor:  # type: ignore[override]
        return self.model.index_text(self.model.text_features({"tokens": tokens, "length": length}))["embedding"]


def refuse_unless_one_vector(model: Model) -> None:
    """The graphs give embeddings, so they cannot stand for a score that is more than their dot product."""
    if model.rescores:
        hint = ", or export only its global score with --CMPM" if "cont" in model.settings.losses else ""
        raise UserError(
            f"The method {model.settings.method} scores by more than one vector, which an ONNX export cannot. "
            f"Use --format bundle{hint}."
        )


def write_graphs(encoder: Encoder, folder: Path, int8: bool) -> None:
    """Writes both graphs. Their batch size is free, and their weights lie in files beside them."""
    model, batch = encoder.model.to(memory_format=torch.contiguous_format), torch.export.Dim("batch")  # type: ignore[call-overload]
    texts = [model.inputs.text(text) for text in PROBES]
    inputs: dict[str, dict[str, Tensor]] = {
        IMAGE_GRAPH: {"pixels": torch.zeros(len(PROBES), 3, *model.settings.image_size, dtype=torch.uint8)},
        TEXT_GRAPH: {name: torch.stack([text[name] for text in texts]) for name in ("tokens", "length")},
    }
    for file, graph in ((IMAGE_GRAPH, _ImageGraph(model)), (TEXT_GRAPH, _TextGraph(model))):
        log.info("Exporting %s", file)
        with _quietly(model.settings.method), torch.no_grad():
            program: Any = torch.onnx.export(
                graph.eval(),
                tuple(inputs[file].values()),
                input_names=list(inputs[file]),
                output_names=["vectors"],
                dynamic_shapes=[{0: batch}] * len(inputs[file]),
                dynamo=True,
                verbose=False,
            )
        _save(program.model, folder / file, int8)


def _save(graph: Any, path: Path, int8: bool) -> None:
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(graph)  # each node records its line of source, with this machine's paths
    if int8:
        quantise(graph)
    onnx_ir.save(graph, path, external_data=f"{path.name}.data")


@contextmanager
def _quietly(method: str) -> Iterator[None]:
    """The exporter logs and warns about much that concerns only its own developers."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except Exception as error:  # it raises whatever the traced code does
        if is_out_of_memory(error):
            raise
        cause = first_line(error.__cause__ or error)
        fix = "Use --format bundle" + (", or export with PyTorch 2.14 or newer" if torch.__version__ < "2.14" else "")
        raise UserError(f"The method {method} cannot be exported to ONNX: {cause}. {fix}.") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def check_graphs(encoder: Encoder, exported: OnnxModel) -> None:
    """Refuses an export that differs from its model, as that of a plug-in with inputs of its own would."""
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(256, size=(8, 3, 3), dtype=np.uint8)) for _ in range(2)]
    pairs = {
        "image": (encoder.encode_images(images), exported.encode_images(images)),
        "text": (encoder.encode_texts(PROBES), exported.encode_texts(PROBES)),
    }
    for side, (ours, theirs) in pairs.items():
        expected, found = ours["embedding"].numpy(), theirs["embedding"]
        if exported.description.int8:
            if not (cosine := (expected * found).sum(1).min()) >= LEAST_INT8_COSINE:
                raise UserError(
                    f"In int8, this model's {side} features keep a cosine of only {cosine:.3f}. Drop --int8."
                )
        elif not (difference := np.abs(expected - found).max()) <= TOLERANCE:
            raise UserError(
                f"The exported {side} features differ from the model's by {difference:.2g}. Use --format bundle."
            )
