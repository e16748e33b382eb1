"""A model for use: images and sentences in, features and scores out. Evaluation and search both go through it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from tbps.checkpoint import open_checkpoint
from tbps.datasets.images import as_seen, load_image
from tbps.datasets.transforms import resize, to_pixels
from tbps.errors import UserError
from tbps.models.model import Model, in_fp32
from tbps.recipe import given_values, scoring_settings
from tbps.utils.devices import CPU, Features, autocast, choose_devices, concatenate, device_of, send, to_device
from tbps.utils.directory import PathLike

CPU_BATCH = 64  # at most
GPU_BATCH = 256


class Encoder:
    """Features are dicts of fp32 tensors on the CPU, a row each. Their `embedding` is a unit vector."""

    def __init__(self, model: Model, origin: dict[str, str] | None = None) -> None:
        self.model, self.settings, self.device = model.eval(), model.settings, device_of(model)
        self.origin = origin or {}  # `model_path` or `backbone`
        if self.settings.micro_batch_size:
            self.batch_size = min(self.settings.micro_batch_size, self.settings.batch_size)
        else:
            self.batch_size = GPU_BATCH if self.device.type == "cuda" else min(CPU_BATCH, self.settings.batch_size)

    def pixels(self, image: Image.Image | PathLike) -> Tensor:
        opened = as_seen(image) if isinstance(image, Image.Image) else load_image(Path(image))
        return to_pixels(resize(opened, self.settings.image_size, self.model.inputs.resample))

    @torch.no_grad()
    def image_batch(self, pixels: Tensor) -> Features:
        """The features of one batch of pixels, left on the model's device."""
        images = self.model.normalise(send(pixels, self.device))
        with autocast(self.settings.precision, self.device):
            features = in_fp32(self.model.image_features(images))
            if self.settings.flip_test:
                mirrored = self.model.image_features(images.flip(-1))
                features = {name: (tensor + mirrored[name]) / 2 for name, tensor in features.items()}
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
        return to_device(self.image_batch(pixels), CPU)

    def encode_images(self, images: Sequence[Image.Image | PathLike]) -> Features:
        batches = self._batches([images] if isinstance(images, str | Path | Image.Image) else images)
        return concatenate(
            [self.encode_pixels(torch.stack([self.pixels(image) for image in part])) for part in batches]
        )

    def encode_texts(self, texts: Sequence[str]) -> Features:
        batches = self._batches([texts] if isinstance(texts, str) else texts)
        return concatenate([to_device(self.text_batch(batch), CPU) for batch in batches])

    @torch.no_grad()
    def score(self, texts: Features, images: Features) -> Tensor:
        """[texts, images]; higher is a better match."""
        return self.model.score(to_device(texts, self.device), to_device(images, self.device)).cpu()

    def _batches(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        if not len(items):
            raise UserError("There is nothing to encode. Give at least one image or text.")
        return [items[start : start + self.batch_size] for start in range(0, len(items), self.batch_size)]

    def fingerprint(self) -> str:
        """Changes with anything that changes the features, rounding apart."""
        digest = hashlib.sha256(repr((self.settings.image_size, self.settings.flip_test)).encode())
        for name, tensor in sorted(self.model.state_dict().items()):
            if tensor.is_floating_point() and not name.startswith("objective."):
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def load_model(model_path: PathLike | None = None, **settings: Any) -> Encoder:
    """Opens a checkpoint or a run's folder, or else the untuned `backbone=`. Other settings are as the flags'."""
    checkpoint = open_checkpoint(str(model_path)) if model_path else None
    resolved = scoring_settings(settings, checkpoint.settings if checkpoint else None)
    device = choose_devices(resolved.device, resolved.gpus)[0]
    if checkpoint:
        model = checkpoint.build_model(given_values(resolved), scoring=True)
        origin = {"model_path": str(checkpoint.path.resolve())}
    else:
        model, folder = Model(resolved), Path(resolved.backbone)
        origin = {"backbone": str(folder.resolve()) if folder.is_dir() else resolved.backbone}
    model.move_to(device)
    if resolved.compile:
        model.compile_blocks()
    return Encoder(model, origin)
