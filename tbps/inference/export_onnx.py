"""Exports a model's two halves as ONNX graphs, and checks that they compute what the model does."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from itertools import count
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from PIL import Image
from torch import Tensor, nn

from tbps.inference.encoder import BaseEncoder, ModelRecord
from tbps.inference.onnx import IMAGE_GRAPH, TEXT_GRAPH, OnnxEncoder
from tbps.inference.pytorch import TorchEncoder
from tbps.models.export_format import ExportInfo, Provenance
from tbps.models.model import Model
from tbps.utils import UserError, first_line, is_out_of_memory, log

TOLERANCE = 1e-4  # on each number of a unit vector
LEAST_INT8_COSINE = 0.98
LARGEST_INT8_WEIGHT = 64  # processors without VNNI add two products in 16 bits, and 2 * 255 * 64 just fits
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


def write_onnx(encoder: TorchEncoder, info: ExportInfo, folder: Path, *, text_only: bool = False) -> None:
    """Writes the graphs and the description. The batch size is free, and the weights lie in files of their own."""
    model = encoder.model
    if model.rescores:  # the graphs give embeddings, so they cannot stand for more than their dot product
        hint = ", or export only its global score with --CMPM" if "cont" in model.settings.losses else ""
        raise UserError(
            f"The method {model.settings.method} scores by more than one vector, which an ONNX export cannot. "
            f"Use --format bundle{hint}."
        )
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    texts = [model.inputs.text(text) for text in PROBES]
    inputs: dict[str, dict[str, Tensor]] = {
        IMAGE_GRAPH: {"pixels": torch.zeros(len(PROBES), 3, *model.settings.image_size, dtype=torch.uint8)},
        TEXT_GRAPH: {name: torch.stack([text[name] for text in texts]) for name in ("tokens", "length")},
    }
    graphs = {TEXT_GRAPH: _TextGraph(model)} | ({} if text_only else {IMAGE_GRAPH: _ImageGraph(model)})
    for file, graph in graphs.items():
        log.info("Exporting %s", file)
        with _quietly(model.settings.method), torch.no_grad():
            program = torch.onnx.export(
                graph.eval(),
                tuple(inputs[file].values()),
                input_names=list(inputs[file]),
                output_names=["vectors"],
                dynamic_shapes=[{0: torch.export.Dim("batch")}] * len(inputs[file]),
                dynamo=True,
                verbose=False,
            )
        assert program
        ClearMetadataAndDocStringPass()(program.model)  # each node records its source, with this machine's paths
        if info.int8:
            quantise(program.model)
        ir.save(program.model, folder / file, external_data=f"{file}.data")
    info.write(folder)
    _check(encoder, OnnxEncoder(folder, ExportInfo.read(folder), {}, {}))


def write_text_half(encoder: BaseEncoder, record: ModelRecord, folder: Path) -> None:
    """Exports what a search by a sentence needs. If that cannot be done, the folder is left empty."""
    if isinstance(encoder, TorchEncoder) and not (encoder.rescores or encoder.settings.from_plugins):  # they may change
        log.warning("Preparing the model for quick searches. This is done only once")
        try:
            write_onnx(encoder, encoder.export_info(record, Provenance()), folder, text_only=True)
        except (UserError, OSError, MemoryError) as error:
            log.warning("That failed, so searches will start slowly: %s", first_line(error))
            for file in folder.iterdir():
                file.unlink()


@contextmanager
def _quietly(method: str) -> Iterator[None]:
    """Silences the exporter, whose warnings concern only its own developers, and turns its errors into a message."""
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()), ExitStack() as undo:
            for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
            yield
    except Exception as error:  # it raises whatever the traced code does
        if is_out_of_memory(error):
            raise
        cause = first_line(error.__cause__ or error)
        fix = "Use --format bundle" + (", or export with PyTorch 2.14 or newer" if torch.__version__ < "2.14" else "")
        raise UserError(f"The method {method} cannot be exported to ONNX: {cause}. {fix}.") from error


def _check(encoder: TorchEncoder, exported: OnnxEncoder) -> None:
    """Refuses an export that differs from its model, as that of a plug-in with inputs of its own would."""
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(256, size=(8, 3, 3), dtype=np.uint8)) for _ in range(2)]
    sides = {"text": (encoder.embed_texts(PROBES), exported.embed_texts(PROBES))}
    if IMAGE_GRAPH in exported.info.files:
        sides["image"] = (encoder.embed_images(images), exported.embed_images(images))
    for side, (ours, theirs) in sides.items():
        cosine = (ours["embedding"] * theirs["embedding"]).sum(1).min()
        difference = np.abs(ours["embedding"] - theirs["embedding"]).max()
        if exported.info.int8 and not cosine >= LEAST_INT8_COSINE:
            raise UserError(f"In int8, this model's {side} features keep a cosine of only {cosine:.3f}. Drop --int8.")
        if not exported.info.int8 and not difference <= TOLERANCE:
            raise UserError(
                f"The exported {side} features differ from the model's by {difference:.2g}. Use --format bundle."
            )


def quantise(model: ir.Model) -> None:
    """Rewrites each product with a constant matrix as an 8-bit one, in place.

    ONNX Runtime's own dynamic quantisation has one scale for a whole batch. A few tokens of a vision transformer have
    huge values, which then leave the others almost no levels. So here each token has a scale of its own, and so has
    each column of the weights.
    """
    numbers = count()
    quantised: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}  # query, key and value share their input

    def constant(values: object, dtype: type) -> ir.Value:
        value = tape.initializer(ir.tensor(np.array(values, dtype, order="C"), name=f"int8_{next(numbers)}"))
        model.graph.register_initializer(value)
        return value

    for node in list(model.graph):
        x, weight = node.inputs if node.op_type == "MatMul" else (None, None)
        if x is None or weight is None or weight.const_value is None or len(weight.const_value.shape) != 2:
            continue
        tape = ir.tape.Tape()  # it records the nodes that stand for x @ weight
        step = constant(1 / 127, np.float32)
        zero = constant(128, np.uint8)
        if x not in quantised:
            largest = tape.op("ReduceMax", [tape.op("Abs", [x]), constant([-1], np.int64)])
            scale = tape.op("Add", [largest, constant(1e-12, np.float32)])
            quantised[x] = tape.op("QuantizeLinear", [tape.op("Div", [x, scale]), step, zero]), scale
        levels, scale = quantised[x]
        weights = weight.const_value.numpy()
        steps = np.abs(weights).max(0).clip(1e-12) / LARGEST_INT8_WEIGHT
        inputs = [levels, constant((weights / steps).round(), np.int8), step, constant(steps, np.float32), zero]
        product = tape.op("Mul", [tape.op("MatMulIntegerToFloat", inputs, domain="com.microsoft"), scale])
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], tape.nodes, node.outputs, [product])
    model.graph.opset_imports["com.microsoft"] = 1
    RemoveUnusedNodesPass()(model)
