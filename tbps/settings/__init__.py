"""Every setting, declared once. Flags, recipes, `settings.toml` and checkpoints all follow from the declarations.

The other folders import what they need from here, or from `scopes`. Nothing here imports PyTorch.
"""

# ruff: noqa: F401
from tbps.settings import core, options  # importing each declares its settings
from tbps.settings.core import ABSOLUTE_WARMUP, METRICS, PER_STEP, WITH_MILESTONES, WITHOUT_CAPTIONS
from tbps.settings.legacy import OLD_INDEX_DEFAULTS, upgraded
from tbps.settings.plugin_code import COPIES, method_digest
from tbps.settings.plugins import load_named_plugins, load_plugins, plugin_modules, plugin_names
from tbps.settings.recipes import LISTED_RECIPES, RECIPES, method_recipe, overlay, read_recipe, read_toml
from tbps.settings.registry import (
    ABOUT,
    ENTRIES,
    FIELDS,
    METHODS,
    PLUGIN_SETTINGS,
    Flags,
    Options,
    missing_plugin,
    register_loss,
    register_method,
    registered_losses,
    setting,
)
from tbps.settings.resolved import (
    DATA_PLACES,
    Settings,
    as_settings,
    as_typed,
    changed_settings,
    describe_settings,
    given_values,
    inherited_settings,
    listed,
    recipe_text,
    resolve,
    resumed_settings,
    scoring_settings,
    validate,
    without_places,
)
