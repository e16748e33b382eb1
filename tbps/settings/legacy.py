"""The settings that earlier releases stored, and what they mean today."""

from pathlib import Path

from tbps.settings.core import CoreSettings, unknown_settings
from tbps.settings.plugins import load_plugins
from tbps.settings.registry import Flags
from tbps.utils import UserError

UNRECORDED = "unrecorded"  # the recipe of a run from before `from_recipe`
# Each setting that was added after the first release, with the value that means what tbps did before it.
BEFORE_IT_EXISTED: Flags = {
    "imagenet_weights": "a1",
    "staircase_stages": 4,
    "shortlist": 0,
    "columns": {},
    "also_train_on": [],
    "eval_steps": 0,
    "tokenizer": "",
    "image_positions": "interpolated",
    "patch_dropout": 0.0,
    "initial_share": 0.0,
    "validate_on": "",
    "skip_unreadable": 0.0,
    "masked_share": 0.15,
    "frozen_text_layers": 0,
    "cosine_weight": 15.0,
    "from_recipe": UNRECORDED,
    "pixel_statistics": "family",
    "group_repeats": False,
    "check_outfits": False,
    "look_alikes": False,
    "hub_weight": 0.0,
    "matcher_layers": 2,
    "matcher_width": 256,
    "matcher_weight": 0.005,
    "train_towers": False,
    "student_layers": 8,
    "training_scale": 1.0,
    "refit_images": 0,
    "phrase_weight": 0.0,
    "fields": [],
    "epoch_steps": 0,
    "hard_negatives": 0,
    "text_lr_factor": 1.0,
}
# What an index of an untuned backbone used, if it does not record these.
OLD_INDEX_DEFAULTS = {
    name: BEFORE_IT_EXISTED[name] for name in ("image_positions", "pixel_statistics", "check_outfits")
}
# Where a recipe of format 1 had other defaults than today's.
FORMAT_1_DEFAULTS = OLD_INDEX_DEFAULTS | {
    name: BEFORE_IT_EXISTED[name] for name in ("imagenet_weights", "group_repeats")
}


def may_come_from(stored: Flags, settings: CoreSettings) -> bool:
    """Tells whether a stored run began with the recipe of `settings`. For an old run, only the method can tell."""
    if stored["from_recipe"] == UNRECORDED:
        method_then = {"best": "clip", "fast": "clip", "pretrain": "nam"}.get(settings.from_recipe)
        return settings.from_recipe == UNRECORDED or stored["method"] in (settings.method, method_then)
    return stored["from_recipe"] == settings.from_recipe


def upgraded(stored: Flags, source: Path) -> Flags:
    """Adds to a run's stored settings those that its version lacked. `source` is the file that they came from."""
    load_plugins()
    if unknown := unknown_settings(stored):
        raise UserError(f"{source} has the setting {unknown[0]!r}, which this version does not know. Upgrade tbps.")
    return stored | {name: value for name, value in BEFORE_IT_EXISTED.items() if name not in stored}
