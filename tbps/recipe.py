"""An earlier import path, kept for programs that use it."""

from tbps.settings.recipes import FOLDER, FORMAT_VERSION, NAFS_LOSS_FLAGS, RECIPES, overlay, read_recipe
from tbps.settings.resolved import (
    NAFS_TRAINING_FLAGS,
    as_settings,
    at_length,
    given_values,
    recipe_text,
    resolve,
    scoring_settings,
    validate,
)

__all__ = [
    "FOLDER",
    "FORMAT_VERSION",
    "NAFS_LOSS_FLAGS",
    "NAFS_TRAINING_FLAGS",
    "RECIPES",
    "as_settings",
    "at_length",
    "given_values",
    "overlay",
    "read_recipe",
    "recipe_text",
    "resolve",
    "scoring_settings",
    "validate",
]
