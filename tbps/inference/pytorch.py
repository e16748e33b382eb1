"""Runs a checkpoint, a bundle or an untuned backbone with PyTorch."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path, PureWindowsPath
from typing import Self

import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from tbps.datasets.seen import SeenImages, write_digests
from tbps.inference.encoder import BaseEncoder, ModelRecord
from tbps.models.checkpoint import Checkpoint, write_bundle_weights
from tbps.models.export_format import DIGESTS, ExportInfo, Preparation, Provenance, is_hub_id, recorded_place
from tbps.models.kernels import PackedLinears
from tbps.models.model import Model, in_fp32
from tbps.settings import ABOUT, given_values, method_digest, scoring_settings
from tbps.utils import devices, log, split_revision
from tbps.utils.tensors import Features, concatenate

CPU_BATCH = 16  # at most. A ViT-B's activations then stay below 32 MB, above which glibc maps fresh pages for each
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
    "shortlist",
}


class TorchEncoder(BaseEncoder[Tensor]):
    """A `Model` made ready for use. Its features are tensors."""

    def __init__(self, model: Model, origin: dict[str, str] | None = None) -> None:
        settings = self.settings = model.settings
        self.model = model.eval()
        self.device = devices.device_of(model)
        self._kernels = PackedLinears() if self.device.type == "cpu" and not settings.compile else nullcontext()
        self.origin = origin or {}
        self.image_size = settings.image_size
        self.resample = model.inputs.resample
        self.tokenizer = model.inputs.tokenizer
        self.max_length = model.inputs.length
        self.rescores = model.rescores
        self.shortlist = settings.shortlist
        self.unstored = model.unstored
        self.changed_code = ""  # the digest of a plug-in's method, if it is not what the model was trained with
        self.look_alikes = settings.look_alikes
        self.verdict_limits = model.parts.get("verdict_limits", {})
        self.checks_outfits = settings.check_outfits and bool(settings.backbone)
        self.decoders = max(settings.num_workers, 0) or (8 if self.device.type == "cuda" else 2)
        usual_batch = GPU_BATCH if self.device.type == "cuda" else min(CPU_BATCH, settings.batch_size)
        self.batch_size = min(settings.micro_batch_size, settings.batch_size) or usual_batch

    @classmethod
    def build(cls, checkpoint: Checkpoint | None, flags: Mapping[str, object], name: str) -> Self:
        """Builds the checkpoint's model, or else the untuned backbone, on the device that the `flags` choose."""
        settings = scoring_settings(flags, checkpoint.settings if checkpoint else None)
        device = devices.choose_devices(settings.device, settings.gpus)[0]
        if checkpoint:
            if settings.tokenizer and "tokenizer" in (checkpoint.parts or {}):
                log.warning("%s holds its own tokenizer, so --tokenizer has no effect", checkpoint.path)
            model = checkpoint.build_model(given_values(settings), scoring=True)
            origin = {"model_path": recorded_place(name, checkpoint.path)}  # `name` may be a hub id
        else:
            model = Model(settings)
            repository = split_revision(settings.backbone)[0]
            commit = model.parts.get("revisions", {}).get(repository)
            origin = {"backbone": f"{repository}@{commit}" if commit else str(Path(settings.backbone).resolve())}
        model.move_to(device)
        if settings.compile:
            model.compile_blocks()
        encoder = cls(model, origin)
        if settings.method_digest not in ("", digest := method_digest(settings.method)):
            log.warning("The method's code has changed since training. The run's plugins/ folder has the original")
            encoder.changed_code = digest
        return encoder

    @torch.no_grad()
    def image_features(self, pixels: ArrayLike, *, mirrored: bool) -> Features:
        """Gives the model's `image_features` of one batch of `pixels`. With `mirrored`, its `--flip_test` counts."""
        images = self.model.normalise(devices.send(torch.as_tensor(pixels), self.device))
        with devices.autocast(self.settings.precision, self.device), self._kernels:
            return self.model.scored_image_features(images) if mirrored else in_fp32(self.model.image_features(images))

    @torch.no_grad()
    def image_batch(self, pixels: ArrayLike) -> Features:
        return self.model.index_image(self.image_features(pixels, mirrored=True))

    @torch.no_grad()
    def text_batch(self, texts: Sequence[str]) -> Features:
        inputs = default_collate([self.model.inputs.text(text) for text in texts])
        inputs = devices.to_device(inputs, self.device, keep=self.model.host_inputs)
        with devices.autocast(self.settings.precision, self.device), self._kernels:
            features = in_fp32(self.model.text_features(inputs))
        return self.model.index_text(features)

    @torch.no_grad()
    def score(self, texts: Mapping[str, ArrayLike], images: Mapping[str, ArrayLike]) -> Tensor:
        return self.model.score(*(devices.to_device(as_tensors(side), self.device) for side in (texts, images))).cpu()

    def _collect(self, batches: Iterable[Features]) -> Features:
        return concatenate([devices.to_device(batch, devices.CPU) for batch in batches])

    def scored_with(self) -> dict[str, object]:
        return {
            "image_size": list(self.image_size),
            "max_length": self.max_length,
            "flip_test": self.settings.flip_test,
            "precision": devices.PRECISIONS[devices.compute_dtype(self.settings.precision, self.device)],
            **self.model.position_options(),
            **self.model.scoring_options(),
            **({"changed_code": self.changed_code} if self.changed_code else {}),
        }

    def record(self) -> ModelRecord:
        blank = self.encode_images([Image.new("RGB", (1, 1))])
        shapes = {name: list(rows.shape[1:]) for name, rows in blank.items() if name not in self.unstored}
        names = {*RECORDED_SETTINGS, *self.model.scoring_options()}
        settings = self.settings.model_dump(mode="json", include=names) | self.model.position_options()
        if tokenizer := self.settings.tokenizer:
            settings["tokenizer"] = str(Path(tokenizer).resolve()) if Path(tokenizer).exists() else tokenizer
        return ModelRecord(self.origin, self.fingerprint(), self.tokenizer.digest, shapes, settings)

    def fingerprint(self) -> str:
        """Gives a hash that changes with anything that changes the features, rounding apart."""
        digest = hashlib.sha256(repr((self.settings.image_size, self.settings.flip_test)).encode())
        digest.update("".join(self.model.position_options().values()).encode())
        digest.update(str(self.model.parts.get("pixel_statistics", "")).encode())
        digest.update(self.model.parts.get("preprocessing_of", "").encode())
        digest.update(f"{self.settings.hub_weight or ''}{self.changed_code}".encode())
        for name, tensor in sorted(self.model.state_dict().items()):
            if tensor.is_floating_point() and not name.startswith("objective."):
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def save(self, folder: Path, record: ModelRecord) -> None:
        """Writes a bundle that says nothing of its training."""
        write_bundle_weights(self.model, folder)
        write_digests(folder / DIGESTS, SeenImages.none(complete=False), None)
        self.export_info(record, Provenance()).write(folder)

    def export_info(self, record: ModelRecord, origin: Provenance) -> ExportInfo:
        """Describes the model as a bundle, with nothing of the machine that it was trained on."""
        # The free settings are those that say where the data lay, and how the machine was used.
        settings = {
            name: value
            for name, value in self.settings.stored().items()
            if name not in ABOUT or not ABOUT[name].free or ABOUT[name].scores or name == "from_plugins"
        }
        for name in ("backbone", "language_model"):
            settings[name] = _public_name(settings[name], self.model.parts.get("revisions", {}))
        parts = dict(self.model.parts)
        if "config" in parts:
            parts["config"] = json.dumps(json.loads(self.model.parts["config"], object_hook=_without_path))
        preparation = {
            "image_size": self.image_size,
            "resample": int(self.resample),
            "length": self.max_length,
            "keeps_end_token": self.model.inputs.keeps_end_token,
            "drops_punctuation": self.model.inputs.drops_punctuation,
        }
        return ExportInfo(
            format="bundle",
            versions={name: value for name, value in devices.environment(self.device).items() if name != "device"},
            origin=origin,
            settings=settings,
            parts=parts,
            fingerprint=record.fingerprint,
            tokenizer_digest=record.tokenizer or "",
            preparation=Preparation.model_validate(preparation),
            width=record.shapes["embedding"][0],
            scoring_options=self.model.scoring_options(),
        )


def as_tensors(features: Mapping[str, ArrayLike]) -> Features:
    """Converts each of the features to a tensor, with no copy."""
    return {name: torch.as_tensor(rows) for name, rows in features.items()}


def _public_name(name: str, revisions: dict[str, str]) -> str:
    """Keeps a hub id as it is, and only the last part of a folder's path."""
    is_folder = name.partition("@")[0] not in revisions and (Path(name).exists() or not is_hub_id(name))
    return PureWindowsPath(name).name if is_folder else name  # that class knows both kinds of slash


def _without_path(config: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in config.items() if name != "_name_or_path"}
