"""`tbps.train` and `tbps.Run`. They check what they can before PyTorch is imported, to report a mistake at once."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from tbps.datasets import check_paths
from tbps.evaluation.api import test
from tbps.models.run_folder import BEST, DATA_PLACE, LAST, METRICS, read_metrics, refuse_to_replace, run_folders
from tbps.settings import Flags, Settings, inherited_settings, read_recipe, resolve, validate
from tbps.settings.plugins import load_named_plugins, load_plugins, plugin_modules
from tbps.utils import EpochLine, PathLike, Result, StepLine, UserError, read_json, require

if TYPE_CHECKING:
    from tbps.inference.onnx import OnnxEncoder
    from tbps.inference.pytorch import TorchEncoder
    from tbps.models.checkpoint import Checkpoint
    from tbps.training.dry_run import Plan

PLACE_SETTINGS = ("recipe", "checkpoint_dir", "log_dir", "nsave", "resume", "overwrite", "model_path", "init_from")

OnStep = Callable[[StepLine], object] | None
OnEpoch = Callable[[EpochLine], object] | None


class Run:
    """A run, finished or not. `folder` holds its checkpoints, and `log_dir` its metrics if they lie elsewhere."""

    def __init__(self, folder: PathLike, log_dir: PathLike | None = None) -> None:
        self.folder = Path(folder)
        self.log_dir = Path(log_dir or folder)
        if not any((self.folder / file).is_file() for file in (LAST, BEST)):
            raise UserError(f"{folder} is not a run: it holds neither {LAST} nor {BEST}.")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _checkpoint(self) -> "Checkpoint":
        from tbps.models.checkpoint import open_checkpoint

        return open_checkpoint(self.folder / LAST if (self.folder / LAST).is_file() else self.folder)

    @property
    def history(self) -> list[EpochLine]:
        """The lines of metrics.jsonl, one for each finished epoch."""
        if (self.log_dir / METRICS).is_file():
            return read_metrics(self.log_dir)
        state = self._checkpoint().training
        return state.history if state else []

    @property
    def settings(self) -> Settings:
        """The settings that it was trained with."""
        return validate(self._checkpoint().settings)

    def test(self, **options: Any) -> Result:
        """Scores the selected model, as `tbps.test` does. The data is the run's own, unless `image_dir` is given."""
        if self.log_dir != self.folder and not options.get("detect"):  # the result belongs beside the metrics
            options.setdefault("log_dir", self.log_dir)
        return test(self.folder, **options if "image_dir" in options else self._own_data() | options)

    def _own_data(self) -> Flags:
        checkpoint = self._checkpoint()
        noted = read_json(self.folder / DATA_PLACE) if (self.folder / DATA_PLACE).is_file() else checkpoint.data
        places: list[Any] = [noted, checkpoint.settings]  # the absolute paths, and those that were typed
        if checkpoint.settings.get("generate_sample"):
            places.append({"image_dir": self.folder / "sample"})
        for place in places:
            if place.get("image_dir") and Path(place["image_dir"]).is_dir():
                return {
                    "image_dir": place["image_dir"],
                    "anno_dir": place.get("anno_dir", ""),
                    "columns": checkpoint.settings.get("columns", {}),
                }
        raise UserError(f"The data of {self.folder} is no longer where it was. Give its place as image_dir.")

    def model(self, **settings: Any) -> "TorchEncoder | OnnxEncoder":
        """Loads the selected model, as `tbps.load_model` gives it."""
        from tbps.inference.api import load_model

        return load_model(self.folder, **settings)


@overload
def train(
    recipe: PathLike | None = None,
    *,
    dry_run: Literal[False] = False,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
    **settings: Any,
) -> Run: ...
@overload
def train(recipe: PathLike | None = None, *, dry_run: Literal[True], **settings: Any) -> "Plan": ...
def train(
    recipe: PathLike | None = None,
    *,
    dry_run: bool = False,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
    **settings: Any,
) -> "Run | Plan":
    """Trains a model, as `tbps train` does. Any of that command's flags is a keyword.

    `on_step` is called after each update, and `on_epoch` once each epoch is saved. Bad input raises a `UserError`.
    With `dry_run`, it saves nothing, and returns an estimate of the run's time and size.
    """
    started = time.perf_counter()
    flags = {name: value for name, value in {"recipe": recipe, **settings}.items() if value is not None}
    resolved = training_settings(flags)
    if resolved.image_dir or not resolved.generate_sample:
        check_paths(resolved.image_dir, resolved.anno_dir)
    if not resolved.resume and not dry_run:
        refuse_to_replace(resolved)
    if resolved.tensorboard:
        require("--tensorboard", "tensorboard")

    if dry_run:
        from tbps.training.dry_run import dry_run as estimate

        return estimate(resolved, started)

    from tbps.training.launch import run_training

    run_training(resolved, on_step, on_epoch)
    return Run(*run_folders(resolved))


def training_settings(flags: Flags) -> Settings:
    """Resolves the flags of `tbps train`. With `init_from`, some settings come from that checkpoint."""
    load_plugins(plugin_modules())  # or a notebook would record a module's edited code, and run the old
    load_named_plugins(flags)
    stated = read_recipe(str(flags.get("recipe", "")), built_in=False) | flags
    place = validate({name: value for name, value in stated.items() if name in PLACE_SETTINGS})
    if not place.init_from:
        return resolve(flags)

    from tbps.models.checkpoint import open_checkpoint
    from tbps.training.resume import checkpoint_to_resume

    # A run that has started no longer needs that checkpoint, since its own holds what it took from there.
    last = run_folders(place)[0] / LAST
    start = last if place.resume and "init_from" not in flags and last.is_file() else place.init_from
    source = checkpoint_to_resume(place) if place.resume and not Path(start).exists() else None
    return inherited_settings(flags, (source or open_checkpoint(start)).settings)
