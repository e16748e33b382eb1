"""The checkpoint's layout, and loading its weights into a model."""

import json
import logging
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from tbps.datasets.digests import ImageTable, SeenImages, read_digests
from tbps.datasets.splits import MadeSplits
from tbps.models.checkpoint.state import DataRecord, EpochState, TrainingState
from tbps.models.export_format import DIGESTS, Description
from tbps.models.model import ImportedModel, Model
from tbps.models.pretrained import PartsRecord
from tbps.settings import ABOUT, Settings, overlay, validate
from tbps.settings.resolved import DATA_PLACES, without_places
from tbps.utils.aliases import Flags, Plain
from tbps.utils.errors import UserError
from tbps.utils.tensor_files import write_tensor_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 4
PER_IDENTITY = (
    "objective.W",
    "objective.classifier",
    "objective.loss_centre_nce",
    "objective.track_",
    "objective.teacher_",
)


def write_checkpoint(path: Path, model: Model, settings: Settings, data: DataRecord, state: TrainingState) -> None:
    """Writes a checkpoint. A file of that name is replaced only once the new one is whole."""
    content = {
        "format_version": FORMAT_VERSION,
        "network": model.state_dict(),
        "settings": without_places(settings.stored(), DATA_PLACES),
        "parts": model.parts,
        "data": data,
        **vars(state),
        "current": vars(state.current),
    }
    write_tensor_file(content, path)


def migrated(content: Plain) -> Plain:
    """The content of a checkpoint of any format so far, in today's."""
    if content["format_version"] == 1:
        content = content | {"group_names": [], "initial": {}}
        if best := content["best"]:
            step = next(line["step"] for line in content["history"] if line["epoch"] == best["epoch"])
            content["best"] = best | {"step": step}
    if content["format_version"] < 4:
        content = content | {"refitted": {}}
    return content


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint: one of ours, an exported bundle, or one that another code base wrote."""

    path: Path
    content: Plain
    weights: dict[str, Tensor]
    settings: Flags  # as stored; for another code base's file, only those that it implies
    imported: ImportedModel | None = None
    exported: Description | None = None

    @classmethod
    def of_export(cls, folder: Path, description: Description) -> "Checkpoint":
        """An export's description as a checkpoint without weights, which still says what it was trained on."""
        return cls(folder, {}, {}, description.settings, exported=description)

    @property
    def written_by(self) -> str:
        """`tbps`, or the name of the other code base."""
        if self.exported:
            return self.exported.origin.written_by
        return self.imported.written_by if self.imported else "tbps"

    @property
    def from_nafs(self) -> bool:
        """Whether NAFS's own code wrote the file."""
        return self.written_by == "NAFS"

    @cached_property
    def training(self) -> TrainingState | None:
        """The state of the run that wrote it. Only our own training writes one."""
        if self.imported or "step" not in self.content:
            return None
        values = {field.name: self.content[field.name] for field in fields(TrainingState)}
        values["current"] = EpochState(**values["current"])
        return TrainingState(**values)

    @property
    def epoch(self) -> int:
        """The last finished epoch, counted from 0, or -1."""
        epoch = self.exported.origin.epoch if self.exported else self.content.get("epoch")
        return epoch if isinstance(epoch, int) else -1

    @property
    def step(self) -> int | None:
        """The number of updates so far, where the file says."""
        return self.training.step if self.training else None

    @property
    def was_best(self) -> bool:
        """Whether this was the run's selected model when it was written."""
        state = self.training
        return bool(state and state.best and state.best["step"] == state.step)

    @property
    def parts(self) -> PartsRecord | None:
        """The tokenizer and the pretrained networks' shapes, where the file has them."""
        return (self.imported.parts or None) if self.imported else self.content.get("parts")

    @property
    def data(self) -> DataRecord:
        """What the model was trained on. It is empty where the file does not say."""
        if self.exported:
            origin = self.exported.origin
            return DataRecord(name=origin.trained_on, made=origin.made_splits) if origin.trained_on else DataRecord()
        return DataRecord() if self.imported else self.content.get("data", DataRecord())

    @property
    def made_splits(self) -> MadeSplits:
        """The splits that the run had to make, by image path. Only format 1 holds paths: see `images`."""
        return json.loads(self.data.get("made_splits", "{}"))

    @property
    def images(self) -> ImageTable | None:
        """The digests and splits of the run's images, where the file has them."""
        if self.exported:
            return read_digests(self.path / DIGESTS, False)[1]
        columns = self.data.get("images")
        return ImageTable(**{name: column.numpy().copy() for name, column in columns.items()}) if columns else None

    @property
    def seen_images(self) -> SeenImages:
        """What this model, and any that it started from, was trained on."""
        if self.exported:
            return read_digests(self.path / DIGESTS, self.exported.origin.seen_completely)[0]
        if not (images := self.images):
            return SeenImages.none(complete=False)
        before = SeenImages(self.data["seen_before"].numpy(), self.data["seen_completely"])
        looks = self.data["seen_looks"].numpy() if "seen_looks" in self.data else before.looks
        return replace(before, looks=looks).including(images.contents_of("train"))

    @property
    def scored_weights(self) -> dict[str, Tensor]:
        """The weights, or their average and the refitted heads where the run has those."""
        return self.weights | self.training.average | self.training.refitted if self.training else self.weights

    def settings_with(self, changes: Flags) -> Settings:
        """The stored settings with `changes`, except those that would change the network's shape."""
        fixed = {name for name in self.settings if name in ABOUT and ABOUT[name].shape}
        return validate(overlay(self.settings, {name: value for name, value in changes.items() if name not in fixed}))

    def build_model(self, changes: Flags, *, scoring: bool, lazily: bool = False) -> Model:
        """The stored model on the CPU, with `changes` to its settings.

        Built `lazily`, it keeps the file's own tensors, so that a weight is read from the disk only when it is used.
        """
        settings = self.settings_with(changes)
        settings = settings.replace(num_classes=settings.num_classes or self.data.get("identities", 0))
        if self.imported:  # its tokenizer may have to be fetched, but it holds all the weights
            settings = settings.replace(pretrained=False, model_path="")
        model = Model(settings, parts=self.parts)
        self.restore(model, scoring=scoring, lazily=lazily)
        return model

    def restore(self, model: Model, *, scoring: bool, lazily: bool = False) -> None:
        """Loads the weights. The losses' parameters are loaded where they fit."""
        own, weights = model.state_dict(), self.scored_weights if scoring else self.weights
        fitting = {key: tensor for key, tensor in weights.items() if key in own and tensor.shape == own[key].shape}
        unfilled = [key for key in own if key not in fitting and not key.endswith("num_batches_tracked")]
        if needed := [key for key in unfilled if not key.startswith("objective.")]:
            raise UserError(
                f"{self.path} has no weights that fit {needed[0]} ({len(needed)} tensors in all). "
                "Use the losses and the text model that it was trained with."
            )
        model.load_state_dict(fitting, strict=False, assign=lazily and not self.imported)
        if unfilled and not scoring:
            log.warning("%s has nothing that fits %s, which starts afresh", self.path, ", ".join(unfilled))

    def initialise(self, model: Model) -> None:
        """For a new run: the branches must fit, the heads may, and the identity classifiers start afresh."""
        own = model.state_dict()
        fitting = {
            key: tensor
            for key, tensor in self.scored_weights.items()
            if key in own and tensor.shape == own[key].shape and not key.startswith(PER_IDENTITY)
        }
        fresh = [key for key in own if key not in fitting]
        if needed := [
            key for key in fresh if key.startswith(("image_model.", "language_model.")) and "branch" not in key
        ]:
            raise UserError(f"--init_from {self.path} holds another network: nothing fits {needed[0]}. Check --method.")
        model.load_state_dict(fitting, strict=False)
        modules = sorted({".".join(key.split(".")[:2]) for key in fresh})
        log.info("Took %d tensors from %s. New: %s", len(fitting), self.path, ", ".join(modules) or "nothing")
