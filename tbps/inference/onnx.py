"""An ONNX export as a model for use. It has the methods of `Encoder`, but its features are NumPy arrays."""

import os
import shutil
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from tbps.datasets.images import as_seen, load_image
from tbps.inference.protocol import Arrays, EmbeddedFiles, ModelRecord, cut_message
from tbps.models.export_format import DESCRIPTION, Description, find_export, recorded_place
from tbps.models.tokenizer import Tokenizer, clean_caption
from tbps.settings import overlay, validate
from tbps.utils.aliases import Flags, Plain
from tbps.utils.directory import PathLike
from tbps.utils.downloads import fetching
from tbps.utils.errors import UnreadableImage, UserError, first_line, is_out_of_memory, require

IMAGE_GRAPH, TEXT_GRAPH = "image.onnx", "text.onnx"
CPU_BATCH, GPU_BATCH = 8, 128  # on a CPU, a small batch stays in the caches
# Besides these, a setting can only repeat what the graphs were exported with.
CHOSEN_AT_USE = ("batch_size", "device", "gpus", "num_workers", "plugin", "model_path", "check_outfits", "look_alikes")
FIX = "Copy the whole export again, or make a new one."

T = TypeVar("T")


class OnnxModel:
    """Each graph is opened when it is first needed, so that a search never loads the image tower."""

    rescores, shortlist = False, 0
    unstored: tuple[str, ...] = ()

    def __init__(self, folder: Path, description: Description, origin: str, **settings: object) -> None:
        require("An ONNX export", "onnxruntime")
        self.folder, self.description, self.origin = folder, description, {"model_path": origin}
        self.preparation = description.preparation
        given = validate(overlay({}, settings))
        fixed = self.recorded_settings() | {"precision": "fp32"}
        for name, value in given.model_dump(mode="json", include=set(settings) - set(CHOSEN_AT_USE)).items():
            if value != fixed.get(name) and (name, value) != ("precision", "auto"):
                raise UserError(f"{folder} is an ONNX export, in which --{name} is fixed. Drop it, or export again.")
        chosen = description.settings | given.model_dump(include=set(settings))
        self.is_student = chosen.get("method") == "student"
        self.checks_outfits = bool(chosen.get("check_outfits") and chosen.get("backbone"))
        self.look_alikes = bool(chosen.get("look_alikes"))
        self._provider = execution_provider(given.device, given.gpus)
        default = CPU_BATCH if self._provider[0] == "CPUExecutionProvider" else GPU_BATCH
        self.batch_size = given.batch_size if "batch_size" in settings else default
        self._decoders = given.num_workers if given.num_workers > 0 else 2
        self._sessions: Plain = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        with fetching(str(self.folder), FIX):
            return Tokenizer(self.description.whole_parts(self.folder)["tokenizer"])

    def _run(self, graph: str, **inputs: np.ndarray) -> np.ndarray:
        import onnxruntime

        try:
            if graph not in self._sessions:
                options = session_options()
                if graph == TEXT_GRAPH and not self.description.int8:
                    # Packing the weights would take longer than a query does, and would copy them out of the file.
                    options.add_session_config_entry("session.disable_prepacking", "1")
                # In the hub's cache the weights are a link to another folder, which some versions refuse to follow.
                if (weights := self.folder / f"{graph}.data").is_symlink():
                    content = np.memmap(weights, np.uint8, "c")
                    options.add_external_initializers_from_files_in_memory([weights.name], [content], [len(content)])
                self._sessions[graph] = onnxruntime.InferenceSession(self.folder / graph, options, [self._provider])
            session = self._sessions[graph]
            return session.run(None, {needed.name: inputs[needed.name] for needed in session.get_inputs()})[0]
        except Exception as error:  # ONNX Runtime's errors share no class
            if is_out_of_memory(error):
                raise MemoryError from None
            raise UserError(f"Cannot run {self.folder / graph}: {first_line(error)}. {FIX}") from None

    def pixels(self, image: Image.Image | PathLike) -> np.ndarray:
        """One image at the model's input size, [3, H, W] uint8."""
        opened = as_seen(image) if isinstance(image, Image.Image) else load_image(Path(image))
        height, width = self.preparation.image_size
        return np.asarray(opened.resize((width, height), self.preparation.resample)).transpose(2, 0, 1)

    def encode_images(self, images: Sequence[Image.Image | PathLike]) -> Arrays:
        """The features of any number of image files or PIL images."""
        batches = self._batches([images] if isinstance(images, str | Path | Image.Image) else images)
        parts = [self._run(IMAGE_GRAPH, pixels=np.stack([self.pixels(image) for image in batch])) for batch in batches]
        return {"embedding": np.concatenate(parts)}

    def encode_texts(self, texts: Sequence[str]) -> Arrays:
        """The features of any number of sentences."""
        parts = []
        for batch in self._batches([texts] if isinstance(texts, str) else texts):
            tokens, lengths = zip(*map(self._tokens, batch), strict=True)
            parts.append(self._run(TEXT_GRAPH, tokens=np.array(tokens, np.int64), length=np.array(lengths, np.int64)))
        return {"embedding": np.concatenate(parts)}

    def _tokens(self, text: str) -> tuple[list[int], int]:
        ids = self.tokenizer.encode(clean_caption(text) if self.preparation.drops_punctuation else text)
        return self.tokenizer.padded(ids, self.preparation.length, keep_end=self.preparation.keeps_end_token)

    def _batches(self, items: Sequence[T]) -> list[Sequence[T]]:
        if not len(items):
            raise UserError("There is nothing to encode. Give at least one image or text.")
        return [items[start : start + self.batch_size] for start in range(0, len(items), self.batch_size)]

    def score(self, texts: Arrays, images: Arrays) -> np.ndarray:
        """[texts, images]; higher is a better match."""
        return texts["embedding"] @ images["embedding"].T

    # What search asks of a model: see `Embedder`

    def record(self) -> ModelRecord:
        """It has the fingerprint of the model which it was exported from, unless it was quantised."""
        described = self.description
        fingerprint, shapes = (
            described.fingerprint + (" int8" if described.int8 else ""),
            {"embedding": [described.width]},
        )
        return ModelRecord(self.origin, fingerprint, described.tokenizer_digest, shapes, self.recorded_settings())

    def save(self, folder: Path, record: ModelRecord) -> None:
        """Copies the export."""
        for name in (*self.description.files, DESCRIPTION):
            shutil.copyfile(self.folder / name, folder / name)

    def recorded_settings(self) -> Flags:
        """The settings with which the original model gives the same features."""
        settings = self.description.settings
        positions = {"image_positions": "selected"} if settings.get("image_positions") == "selected" else {}
        return {"image_size": list(self.preparation.image_size), "flip_test": settings["flip_test"], **positions}

    def embed_files(self, folder: Path, names: Sequence[str]) -> Generator[EmbeddedFiles, None, None]:
        """The features of these image files. Threads decode the next batch while one is encoded."""

        def decode(number: int) -> np.ndarray | str:
            try:
                return self.pixels(folder / names[number])
            except UnreadableImage as error:
                return str(error)

        batches = self._batches(range(len(names))) if len(names) else []
        with ThreadPoolExecutor(self._decoders) as pool:
            ahead = pool.map(decode, batches[0] if batches else [])
            for numbers, following in zip(batches, [*batches[1:], []], strict=False):
                decoded, ahead = dict(zip(numbers, ahead, strict=True)), pool.map(decode, following)
                readable = {number: pixels for number, pixels in decoded.items() if not isinstance(pixels, str)}
                features = (
                    {"embedding": self._run(IMAGE_GRAPH, pixels=np.stack([*readable.values()]))} if readable else {}
                )
                yield EmbeddedFiles(
                    list(readable), features, [error for error in decoded.values() if isinstance(error, str)]
                )

    def embed_images(self, images: Sequence[Image.Image]) -> Arrays:
        """The features of these images."""
        return self.encode_images(images)

    def look_again(self, images: Sequence[Image.Image]) -> Arrays:
        """An index stores all of its features."""
        return {}

    def embed_texts(self, texts: Sequence[str]) -> Arrays:
        """The features of these sentences."""
        return self.encode_texts(texts)

    def rescore(self, text: Arrays, images: Arrays) -> np.ndarray:
        """One sentence's score against each of the images."""
        return self.score(text, images)[0]

    def cut_warning(self, text: str) -> str | None:
        """A message if the sentence is longer than the model reads."""
        length = self.preparation.length
        return cut_message(length) if len(self.tokenizer.encode(text)) > self.tokenizer.room(length) else None

    def unknown_words(self, text: str) -> list[str]:
        """The sentence's words that mean nothing to the model."""
        return self.tokenizer.unknown_words(text)


def session_options() -> Any:
    """ONNX Runtime's options. As PyTorch does, it keeps to OMP_NUM_THREADS."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the caller imported it before tbps could say so
    options, limit = onnxruntime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
    options.log_severity_level = 4  # an error is raised as well as logged
    options.intra_op_num_threads = int(limit) if limit.isdecimal() else 0
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next step down
    return options


def execution_provider(device: str, gpus: Sequence[int]) -> tuple[str, Plain]:
    """What `--device` and `--gpus` mean to ONNX Runtime."""
    if device == "cpu" or (device == "auto" and not gpus):
        return "CPUExecutionProvider", {}

    import onnxruntime

    if device == "mps" or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise UserError("This ONNX Runtime has no GPU. Use --device cpu, or install onnxruntime-gpu for an NVIDIA one.")
    return "CUDAExecutionProvider", {"device_id": gpus[0] if gpus else int(device.partition(":")[2] or 0)}


def open_onnx(model_path: PathLike | None, settings: Mapping[str, object]) -> OnnxModel | None:
    """The ONNX export that `model_path` names. None if it names any other kind of model."""
    if not model_path or not (folder := find_export(model_path)):
        return None
    description = Description.read(folder)
    return (
        OnnxModel(folder, description, recorded_place(model_path, folder), **settings)
        if description.format == "onnx"
        else None
    )
