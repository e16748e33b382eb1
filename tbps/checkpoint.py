"""Opens checkpoints, ours and NAFS's. docs/files.md describes the format."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tbps.datasets.splits import MadeSplits
from tbps.errors import UserError
from tbps.models import nafs_file
from tbps.models.model import Model
from tbps.recipe import overlay, validate
from tbps.run_folder import BEST, LAST
from tbps.settings import ABOUT, Settings
from tbps.utils.tensor_files import read_tensor_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class NotACheckpoint(UserError):
    """The file opens, but holds something else, such as a CNN's weights."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]
    weights: dict[str, Tensor]
    settings: dict[str, Any]  # as stored; for NAFS's files, only what the shapes imply

    @property
    def from_nafs(self) -> bool:
        return "format_version" not in self.content

    @property
    def epoch(self) -> int:
        return int(self.content.get("epoch", -1))

    @property
    def was_best(self) -> bool:
        """Whether this was the run's selected model when it was written."""
        best = self.content.get("best")
        return bool(best and best["epoch"] == self.epoch and not self.content["current"]["batches_done"])

    @property
    def parts(self) -> dict[str, Any] | None:
        return self.content.get("parts")

    @property
    def data(self) -> dict[str, Any]:
        return self.content.get("data", {})

    @property
    def made_splits(self) -> MadeSplits:
        return json.loads(self.data.get("made_splits", "{}"))

    @property
    def scored_weights(self) -> dict[str, Tensor]:
        """The moving average, if the run kept one."""
        return self.weights | self.content.get("average", {})

    def settings_with(self, changes: dict[str, Any]) -> Settings:
        """The stored settings with `changes`, except those that would change the network's shape."""
        allowed = {name: value for name, value in changes.items() if not (ABOUT[name].shape and name in self.settings)}
        return validate(overlay(self.settings, allowed))

    def build_model(self, changes: dict[str, Any], *, scoring: bool) -> Model:
        """The stored model on the CPU, with `changes` to its settings."""
        settings = self.settings_with(changes)
        settings.num_classes = settings.num_classes or self.data.get("identities", 0)
        if self.from_nafs:  # it holds no tokenizer, so that is fetched, but all the weights
            settings = settings.model_copy(update={"pretrained": False, "model_path": ""})
        model = Model(settings, parts=self.parts)
        self.restore(model, scoring=scoring)
        return model

    def restore(self, model: Model, *, scoring: bool) -> None:
        """Loads the weights. The losses' parameters are loaded where they fit."""
        own, weights = model.state_dict(), self.scored_weights if scoring else self.weights
        fitting = {key: tensor for key, tensor in weights.items() if key in own and tensor.shape == own[key].shape}
        unfilled = [key for key in own if key not in fitting and not key.endswith("num_batches_tracked")]
        if needed := [key for key in unfilled if not key.startswith("objective.")]:
            raise UserError(
                f"{self.path} has no weights that fit {needed[0]} ({len(needed)} tensors in all). "
                "Use the losses and the text model that it was trained with."
            )
        model.load_state_dict(fitting, strict=False)
        if unfilled and not scoring:
            log.warning("%s has nothing that fits %s, which starts afresh", self.path, ", ".join(unfilled))

    def initialise(self, model: Model) -> None:
        """For a new run: the branches must fit, the heads may, and the identity classifiers start afresh."""
        own = model.state_dict()
        fitting = {
            key: tensor
            for key, tensor in self.scored_weights.items()
            if key in own and tensor.shape == own[key].shape and not key.startswith(("objective.W", "objective.class"))
        }
        fresh = [key for key in own if key not in fitting]
        if needed := [
            key for key in fresh if key.startswith(("image_model.", "language_model.")) and "branch" not in key
        ]:
            raise UserError(f"--init_from {self.path} holds another network: nothing fits {needed[0]}. Check --method.")
        model.load_state_dict(fitting, strict=False)
        modules = sorted({".".join(key.split(".")[:2]) for key in fresh})
        log.info("Took %d tensors from %s. New: %s", len(fitting), self.path, ", ".join(modules) or "nothing")


def find_checkpoint(path: str | Path) -> Path:
    """A folder means its best checkpoint."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"There is no checkpoint {path}. Give --model_path a checkpoint file or a run's folder.")
    if not path.is_dir():
        return path
    for best in (path / BEST, path / BEST.name):
        if best.is_file():
            return best
    hint = f"Name {path / LAST} itself." if (path / LAST).is_file() else "Give a run's --checkpoint_dir."
    raise UserError(f"{path} holds no {BEST}. {hint}")


def open_checkpoint(path: str | Path, *, mapped: bool = True) -> Checkpoint:
    """A `mapped` file's tensors are read only when used. Windows refuses to replace a file while it is mapped."""
    path = find_checkpoint(path)
    content = read_tensor_file(path, mapped=mapped)
    if "format_version" in content:
        if content["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} has format version {content['format_version']}, which needs a newer tbps.")
        return Checkpoint(path, content, content["network"], content["settings"])
    if nafs_file.is_nafs_file(content):
        return Checkpoint(path, content, *nafs_file.convert(content))
    raise NotACheckpoint(f"{path} is not a checkpoint of tbps or NAFS. Give one that training wrote.")
