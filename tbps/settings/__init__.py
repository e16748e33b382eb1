"""Every setting, declared once. Flags, recipes, `settings.toml` and checkpoints all follow from the declarations.

Nothing here imports PyTorch.
"""

from tbps.settings.core import (
    ABSOLUTE_WARMUP,
    METRICS,
    PER_STEP,
    WITH_MILESTONES,
    DasslSchedule,
    List,
    Metric,
    StepSchedule,
    Text,
    adapt,
    augmentation,
    data,
    loss,
    machine,
    model,
    plateau,
    run,
    schedule,
    scoring,
    training,
    update,
)
from tbps.settings.declaration import About, Options, setting
from tbps.settings.plugins import load_built_in_options
from tbps.settings.recipes import RECIPES, overlay, read_recipe
from tbps.settings.registry import ABOUT, METHODS, register_loss, register_method
from tbps.settings.resolved import Settings, as_settings, resolve, scoring_settings, validate

__all__ = [
    "ABOUT",
    "ABSOLUTE_WARMUP",
    "METHODS",
    "METRICS",
    "PER_STEP",
    "RECIPES",
    "WITH_MILESTONES",
    "About",
    "DasslSchedule",
    "List",
    "Metric",
    "Options",
    "Settings",
    "StepSchedule",
    "Text",
    "adapt",
    "as_settings",
    "augmentation",
    "data",
    "loss",
    "machine",
    "model",
    "overlay",
    "plateau",
    "read_recipe",
    "register_loss",
    "register_method",
    "resolve",
    "run",
    "schedule",
    "scoring",
    "scoring_settings",
    "setting",
    "training",
    "update",
    "validate",
]

load_built_in_options()
