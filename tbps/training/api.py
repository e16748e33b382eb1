"""`tbps.train`. It checks what it can before PyTorch is imported, so that a mistake is reported at once."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Unpack, overload

from tbps.datasets.paths import check_paths
from tbps.models.run_folder import refuse_to_replace, run_folders
from tbps.settings.keywords import TrainKeywords
from tbps.training.flags import training_settings
from tbps.training.run import Run
from tbps.utils.directory import PathLike
from tbps.utils.errors import require
from tbps.utils.results import EpochLine, StepLine

if TYPE_CHECKING:
    from tbps.training.dry_run import Plan

OnStep = Callable[[StepLine], object] | None
OnEpoch = Callable[[EpochLine], object] | None


@overload
def train(
    recipe: PathLike | None = None,
    *,
    dry_run: Literal[False] = False,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
    **settings: Unpack[TrainKeywords],
) -> Run: ...
@overload
def train(recipe: PathLike | None = None, *, dry_run: Literal[True], **settings: Unpack[TrainKeywords]) -> "Plan": ...
def train(
    recipe: PathLike | None = None,
    *,
    dry_run: bool = False,
    on_step: OnStep = None,
    on_epoch: OnEpoch = None,
    **settings: Unpack[TrainKeywords],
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

    from tbps.training.session import run_training
    from tbps.training.trainer import Callbacks

    run_training(resolved, Callbacks(on_step, on_epoch))
    return Run(*run_folders(resolved))
