"""A model for use: images and sentences in, features and scores out. Evaluation and search both go through it."""

import hashlib
import logging
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from tbps.datasets.digests import SeenImages, write_digests
from tbps.datasets.images import as_seen, load_image
from tbps.datasets.loading import ReadableImages, batches_of, make_loader
from tbps.datasets.transforms import resize, to_pixels
from tbps.inference.describing import UNKNOWN, describe
from tbps.inference.protocol import Arrays, EmbeddedFiles, ModelRecord, cut_message
from tbps.models.checkpoint import Checkpoint, open_checkpoint
from tbps.models.checkpoint.bundle import write_bundle_weights
from tbps.models.export_format import DIGESTS, recorded_place
from tbps.models.model import Model, in_fp32
from tbps.settings import Settings, scoring_settings
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.settings.resolved import given_values
from tbps.utils.aliases import Flags
from tbps.utils.devices import CPU, autocast, choose_devices, device_of, send, to_device
from tbps.utils.directory import PathLike
from tbps.utils.downloads import split_revision
from tbps.utils.errors import UserError
from tbps.utils.features import Features, concatenate

log = logging.getLogger(__name__)

CPU_BATCH = 64  # at most
GPU_BATCH = 256
RECORDED_SETTINGS = {
    "image_size",
    "flip_test",
    "precision",
    "focal_type",
    "lambda_softmax",
    "losses",
    "language_model",
    "pixel_statistics",
    "check_outfits",
    "look_alikes",
}

T = TypeVar("T")


class Encoder:
    """Encodes images and sentences, and scores them against each other.

    Features are dicts of fp32 tensors on the CPU, with one row for each input. Their `embedding` holds unit vectors.
    """

    def __init__(self, model: Model, origin: dict[str, str] | None = None) -> None:
        self.model, self.settings, self.device = model.eval(), model.settings, device_of(model)
        self.origin = origin or {}  # `model_path` or `backbone`
        self.rescores, self.shortlist = model.rescores, self.settings.shortlist
        self.unstored, self.look_alikes = model.unstored, self.settings.look_alikes
        self.is_student = self.settings.method == "student"
        self.checks_outfits = self.settings.check_outfits and bool(self.settings.backbone)
        if self.settings.micro_batch_size:
            self.batch_size = min(self.settings.micro_batch_size, self.settings.batch_size)
        else:
            self.batch_size = GPU_BATCH if self.device.type == "cuda" else min(CPU_BATCH, self.settings.batch_size)

    def pixels(self, image: Image.Image | PathLike) -> Tensor:
        """One image at the model's input size, [3, H, W] uint8."""
        opened = as_seen(image) if isinstance(image, Image.Image) else load_image(Path(image))
        return to_pixels(resize(opened, self.settings.image_size, self.model.inputs.resample))

    @torch.no_grad()
    def image_batch(self, pixels: Tensor) -> Features:
        """The features of one batch of pixels, left on the model's device."""
        images = self.model.normalise(send(pixels, self.device))
        with autocast(self.settings.precision, self.device):
            features = self.model.scored_image_features(images)
        return self.model.index_image(features)

    @torch.no_grad()
    def text_batch(self, texts: Sequence[str]) -> Features:
        """The features of one batch of sentences, left on the model's device."""
        inputs = default_collate([self.model.inputs.text(text) for text in texts])
        inputs = to_device(inputs, self.device, keep=self.model.host_inputs)
        with autocast(self.settings.precision, self.device):
            features = in_fp32(self.model.text_features(inputs))
        return self.model.index_text(features)

    def encode_pixels(self, pixels: Tensor) -> Features:
        """The features of one batch of `pixels`."""
        return to_device(self.image_batch(pixels), CPU)

    def encode_images(self, images: Sequence[Image.Image | PathLike]) -> Features:
        """The features of any number of image files or PIL images."""
        batches = self._batches([images] if isinstance(images, str | Path | Image.Image) else images)
        return concatenate(
            [self.encode_pixels(torch.stack([self.pixels(image) for image in part])) for part in batches]
        )

    def encode_texts(self, texts: Sequence[str]) -> Features:
        """The features of any number of sentences."""
        batches = self._batches([texts] if isinstance(texts, str) else texts)
        return concatenate([to_device(self.text_batch(batch), CPU) for batch in batches])

    @torch.no_grad()
    def score(self, texts: Features, images: Features) -> Tensor:
        """[texts, images]; higher is a better match."""
        return self.model.score(to_device(texts, self.device), to_device(images, self.device)).cpu()

    def _batches(self, items: Sequence[T]) -> list[Sequence[T]]:
        if not len(items):
            raise UserError("There is nothing to encode. Give at least one image or text.")
        return [items[start : start + self.batch_size] for start in range(0, len(items), self.batch_size)]

    # What search asks of a model: see `Embedder`

    def record(self) -> ModelRecord:
        """What an index notes of it."""
        blank = self.encode_images([Image.new("RGB", (1, 1))])
        shapes = {name: list(rows.shape[1:]) for name, rows in blank.items() if name not in self.unstored}
        tokenizer = self.model.inputs.tokenizer.digest
        return ModelRecord(self.origin, self.fingerprint(), tokenizer, shapes, self._recorded_settings())

    def save(self, folder: Path, record: ModelRecord) -> None:
        """Writes a bundle that says nothing of its training."""
        write_bundle_weights(self.model, folder)
        write_digests(folder / DIGESTS, SeenImages.none(complete=False), None)
        describe(self.model, record, UNKNOWN).write(folder)

    def _recorded_settings(self) -> Flags:
        options_of_method = self.settings.plugin_parts().get(f"method {self.settings.method}", [])
        names = {*RECORDED_SETTINGS, "shortlist", *options_of_method, *self.model.scoring_options()}
        found = self.settings.model_dump(mode="json", include=names)
        found |= self.model.position_options()
        if tokenizer := self.settings.tokenizer:
            found["tokenizer"] = str(Path(tokenizer).resolve()) if Path(tokenizer).exists() else tokenizer
        return found

    def embed_files(self, folder: Path, names: Sequence[str]) -> Generator[EmbeddedFiles, None, None]:
        """The features of these image files, in batches that workers decode ahead."""
        images = ReadableImages(folder, names, self.settings.image_size, self.model.inputs.resample)
        workers, size = self.settings.num_workers, self.batch_size
        loader = make_loader(images, workers, device=self.device, batch_size=size, collate_fn=images.collate)
        with closing(batches_of(loader)) as batches:
            for batch in batches:
                features = self.encode_pixels(batch["pixels"]) if batch["numbers"] else {}
                yield EmbeddedFiles(batch["numbers"], _arrays(features), batch["errors"])

    def embed_images(self, images: Sequence[Image.Image]) -> Arrays:
        """The features of these images, as arrays."""
        return _arrays(self.encode_images(images))

    @torch.no_grad()
    def look_again(self, images: Sequence[Image.Image]) -> Arrays:
        """The `unstored` features of these images. Their mirror images play no part in those."""
        parts = []
        for batch in self._batches(images):
            pixels = send(torch.stack([self.pixels(image) for image in batch]), self.device)
            with autocast(self.settings.precision, self.device):
                features = in_fp32(self.model.image_features(self.model.normalise(pixels)))
            indexed = self.model.index_image(features)
            parts.append({name: indexed[name].cpu() for name in self.unstored})
        return _arrays(concatenate(parts))

    def embed_texts(self, texts: Sequence[str]) -> Arrays:
        """The features of these sentences, as arrays."""
        return _arrays(self.encode_texts(texts))

    def rescore(self, text: Arrays, images: Arrays) -> np.ndarray:
        """One sentence's final score against each of the images."""
        return self.score(_tensors(text), _tensors(images))[0].numpy()

    def cut_warning(self, text: str) -> str | None:
        """A message if the sentence is longer than the model reads."""
        inputs = self.model.inputs
        return cut_message(inputs.length) if inputs.cuts(text) else None

    def unknown_words(self, text: str) -> list[str]:
        """The sentence's words that mean nothing to the model."""
        return self.model.inputs.tokenizer.unknown_words(text)

    def fingerprint(self) -> str:
        """Changes with anything that changes the features, rounding apart."""
        digest = hashlib.sha256(repr((self.settings.image_size, self.settings.flip_test)).encode())
        digest.update("".join(self.model.position_options().values()).encode())
        digest.update(str(self.model.parts.get("pixel_statistics", "")).encode())
        digest.update(str(self.settings.hub_weight or "").encode())
        for name, tensor in sorted(self.model.state_dict().items()):
            if tensor.is_floating_point() and not name.startswith("objective."):
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def _arrays(features: Features) -> Arrays:
    return {name: tensor.numpy() for name, tensor in features.items()}


def _tensors(arrays: Arrays) -> Features:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def open_encoder(model_path: PathLike | None, settings: Mapping[str, object], *, lazily: bool = False) -> Encoder:
    """A checkpoint, a run or a bundle. With None, the untuned backbone that `settings` name."""
    load_plugins(plugin_names(settings.get("plugin", [])))
    checkpoint = open_checkpoint(str(model_path)) if model_path else None
    encoder = make_encoder(
        checkpoint, scoring_settings(settings, checkpoint.settings if checkpoint else None), lazily=lazily
    )
    if checkpoint and model_path:
        encoder.origin = {"model_path": recorded_place(model_path, checkpoint.path)}
    return encoder


def make_encoder(checkpoint: Checkpoint | None, settings: Settings, *, lazily: bool = False) -> Encoder:
    """The checkpoint's model, or the untuned backbone, on the device that `settings` choose."""
    device = choose_devices(settings.device, settings.gpus)[0]
    if checkpoint:
        if settings.tokenizer and "tokenizer" in (checkpoint.parts or {}):
            log.warning("%s holds its own tokenizer, so --tokenizer has no effect", checkpoint.path)
        model = checkpoint.build_model(given_values(settings), scoring=True, lazily=lazily)
        origin = {"model_path": str(checkpoint.path.resolve())}
    else:
        model, folder = Model(settings), Path(settings.backbone)
        repository = split_revision(settings.backbone)[0]
        commit = model.parts.get("revisions", {}).get(repository)
        origin = {"backbone": f"{repository}@{commit}" if commit else str(folder.resolve())}
    model.move_to(device)
    if settings.compile:
        model.compile_blocks()
    return Encoder(model, origin)
