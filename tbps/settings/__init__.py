"""Every setting, declared once. Flags, recipes, `settings.toml` and checkpoints all follow from the declarations.

Nothing here imports PyTorch.
"""

# ruff: noqa: F401
from tbps.settings import core, options  # importing each declares its settings
from tbps.settings.core import ABSOLUTE_WARMUP, METRICS, PER_STEP, WITH_MILESTONES
from tbps.settings.recipes import RECIPES, overlay, read_recipe
from tbps.settings.registry import ABOUT, METHODS, Flags, Options, register_loss, register_method, setting
from tbps.settings.resolved import Settings, as_settings, resolve, scoring_settings, validate
