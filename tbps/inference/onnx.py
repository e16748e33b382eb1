"""Runs an ONNX export with ONNX Runtime. It needs no PyTorch."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from tbps.inference.encoder import Arrays, BaseEncoder, ModelRecord, as_array, as_arrays
from tbps.models.export_format import DESCRIPTION, ExportInfo
from tbps.models.tokenizer import Tokenizer, clean_caption
from tbps.settings import overlay, validate
from tbps.utils import UserError, fetching, refusing

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

IMAGE_GRAPH = "image.onnx"
TEXT_GRAPH = "text.onnx"
CPU_BATCH = 8  # a small batch stays in the caches
GPU_BATCH = 128
# Besides these, a setting can only repeat what the graphs were exported with.
CHOSEN_AT_USE = {"batch_size", "device", "gpus", "num_workers", "plugin", "model_path", "check_outfits", "look_alikes"}
FIX = "Copy the whole export again, or make a new one."


class OnnxEncoder(BaseEncoder[np.ndarray]):
    """An ONNX export made ready for use. Its features are NumPy arrays.

    Each graph is opened when it is first needed, so that a search never loads the image tower.
    """

    whole_model: Callable[[], BaseEncoder] | None = None  # opens it, where only the text half was exported

    def __init__(self, folder: Path, info: ExportInfo, flags: Mapping[str, object], origin: dict[str, str]) -> None:
        self.folder = folder
        self.info = info
        self.origin = origin
        self.image_size = info.preparation.image_size
        self.resample = Image.Resampling(info.preparation.resample)
        self.max_length = info.preparation.length

        given = validate(overlay({}, flags))
        fixed = self._fixed_settings() | {"precision": "fp32"}
        for name, value in given.model_dump(mode="json", include=flags.keys() - CHOSEN_AT_USE).items():
            if value != fixed.get(name) and (name, value) != ("precision", "auto"):
                raise UserError(f"{folder} is an ONNX export, in which --{name} is fixed. Drop it, or export again.")
        chosen = info.settings | given.model_dump(include=set(flags))
        self.verdict_limits = info.parts.get("verdict_limits", {})
        self.checks_outfits = bool(chosen.get("check_outfits") and chosen.get("backbone"))
        self.look_alikes = bool(chosen.get("look_alikes"))
        self._provider = execution_provider(given.device, given.gpus)
        default_batch = CPU_BATCH if self._provider[0] == "CPUExecutionProvider" else GPU_BATCH
        self.batch_size = given.batch_size if "batch_size" in flags else default_batch
        self.decoders = given.num_workers if given.num_workers > 0 else 2
        self._sessions: dict[str, InferenceSession] = {}
        with fetching(str(folder), FIX):
            self.tokenizer = Tokenizer(info.whole_parts(folder)["tokenizer"])

    def image_batch(self, pixels: ArrayLike) -> Arrays:
        if self.whole_model:
            return as_arrays(self.whole_model().image_batch(pixels))
        return self._run(IMAGE_GRAPH, pixels=as_array(pixels))

    def text_batch(self, texts: Sequence[str]) -> Arrays:
        preparation = self.info.preparation
        encoded = map(self.tokenizer.encode, map(clean_caption, texts) if preparation.drops_punctuation else texts)
        padded = [self.tokenizer.padded(ids, self.max_length, keep_end=preparation.keeps_end_token) for ids in encoded]
        tokens, lengths = zip(*padded, strict=True)
        return self._run(TEXT_GRAPH, tokens=np.array(tokens, np.int64), length=np.array(lengths, np.int64))

    def _run(self, graph: str, **inputs: np.ndarray) -> Arrays:
        with refusing(f"Cannot run {self.folder / graph}", FIX):
            if graph not in self._sessions:
                # Packing the text's weights would take longer than a query does, and would copy them out of the file.
                prepack = graph == IMAGE_GRAPH or self.info.int8
                self._sessions[graph] = open_session(self.folder / graph, self._provider, prepack=prepack)
            session = self._sessions[graph]
            needed = {one.name: inputs[one.name] for one in session.get_inputs()}
            return {"embedding": session.run(None, needed)[0]}

    def _collect(self, batches: Iterable[Arrays]) -> Arrays:
        return {"embedding": np.concatenate([batch["embedding"] for batch in batches])}

    def score(self, texts: Mapping[str, ArrayLike], images: Mapping[str, ArrayLike]) -> np.ndarray:
        return as_array(texts["embedding"]) @ as_array(images["embedding"]).T

    def scored_with(self) -> dict[str, object]:
        own = {"max_length": self.max_length, "precision": "int8" if self.info.int8 else "fp32"}
        return self._fixed_settings() | own | self.info.scoring_options

    def record(self) -> ModelRecord:
        """Gives it the fingerprint of the model which it was exported from, unless it was quantised."""
        fingerprint = self.info.fingerprint + (" int8" if self.info.int8 else "")
        shapes = {"embedding": [self.info.width]}
        settings = self._fixed_settings() | {"look_alikes": self.look_alikes, "check_outfits": self.checks_outfits}
        return ModelRecord(self.origin, fingerprint, self.info.tokenizer_digest, shapes, settings)

    def save(self, folder: Path, record: ModelRecord) -> None:
        """Copies the export."""
        for name in (*self.info.files, DESCRIPTION):
            shutil.copyfile(self.folder / name, folder / name)

    def _fixed_settings(self) -> dict[str, object]:
        """Gives the settings with which the original model gives the same features."""
        settings = self.info.settings
        positions = {"image_positions": "selected"} if settings.get("image_positions") == "selected" else {}
        options = {name: settings[name] for name in self.info.scoring_options if name in settings}
        return {"image_size": list(self.image_size), "flip_test": settings["flip_test"], **positions, **options}


def open_session(file: Path, provider: tuple[str, dict[str, int]], *, prepack: bool = True) -> "InferenceSession":
    """Opens an ONNX file. As PyTorch does, it keeps to OMP_NUM_THREADS. `prepack` lays the weights out for speed."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the caller imported it before tbps could say so
    limit = os.environ.get("OMP_NUM_THREADS", "")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised as well as logged
    options.intra_op_num_threads = int(limit) if limit.isdecimal() else 0
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next step down
    options.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
    # In the hub's cache the weights are a link to another folder, which some versions refuse to follow.
    if (weights := Path(f"{file}.data")).is_symlink():
        content = np.memmap(weights, np.uint8, "c")
        options.add_external_initializers_from_files_in_memory([weights.name], [content], [len(content)])
    return onnxruntime.InferenceSession(file, options, [provider])


def execution_provider(device: str, gpus: Sequence[int]) -> tuple[str, dict[str, int]]:
    """Turns `--device` and `--gpus` into a provider of ONNX Runtime, and its options."""
    if device == "cpu" or (device == "auto" and not gpus):
        return "CPUExecutionProvider", {}

    import onnxruntime

    if device == "mps" or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise UserError("This ONNX Runtime has no GPU. Use --device cpu, or install onnxruntime-gpu for an NVIDIA one.")
    return "CUDAExecutionProvider", {"device_id": gpus[0] if gpus else int(device.partition(":")[2] or 0)}
