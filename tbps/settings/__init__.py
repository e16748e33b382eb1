"""Every setting, declared once. Flags, recipes, `settings.toml` and checkpoints all follow from the declarations.

Nothing here imports PyTorch.
"""

from tbps.settings import core, options  # noqa: F401  each declares its settings
from tbps.settings.core import ABSOLUTE_WARMUP, METRICS, PER_STEP, WITH_MILESTONES
from tbps.settings.recipes import RECIPES, overlay, read_recipe
from tbps.settings.registry import ABOUT, METHODS, About, Flags, Options, register_loss, register_method, setting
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
    "Flags",
    "Options",
    "Settings",
    "as_settings",
    "overlay",
    "read_recipe",
    "register_loss",
    "register_method",
    "resolve",
    "scoring_settings",
    "setting",
    "validate",
]
