"""Turns a recipe and flags into `Settings`."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from tbps.errors import UserError, did_you_mean
from tbps.settings import ABOUT, PER_STEP, WITH_MILESTONES, Settings
from tbps.utils.directory import read_text

FORMAT_VERSION = 1
FOLDER = Path(__file__).parent / "recipes"
RECIPES = sorted(path.stem for path in FOLDER.glob("*.toml"))
NAFS_LOSS_FLAGS = ("CMPM", "CMPC", "CONT")
# NAFS's scripts pass these to its test.py too.
NAFS_TRAINING_FLAGS = (
    *("pretrained", "resume", "num_epoches", "ckpt_steps", "lambda_cont", "constraints_images", "constraints_text"),
    *("num_classes", "cnn_dropout_keep", "optimizer", "lr", "wd", "adam_alpha", "adam_beta", "epsilon", "nsave"),
    *("epoches_decay", "lr_decay_ratio", "lr_decay_type", "end_lr"),
)


def read_recipe(name: str, derived: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A recipe's values, over those of the recipe that its `base` names."""
    path = FOLDER / f"{name}.toml" if name in RECIPES else Path(name)
    if not path.is_file():
        raise UserError(f"There is no recipe {name!r}. Give --recipe a TOML file or one of: {', '.join(RECIPES)}.")
    if path.resolve() in derived:
        raise UserError(f"The recipe {path} is its own base. Remove its `base` line.")
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"The recipe {path} is not valid TOML: {error}. Correct that line.") from None
    if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"The recipe {path} has format version {version}, which needs a newer tbps.")
    base = str(values.pop("base", ""))
    for key in values:
        if key not in ABOUT:
            raise UserError(f"The recipe {path} has the unknown setting {key!r}.{did_you_mean(key, ABOUT)}")
    inherited = (
        read_recipe(base if base in RECIPES else str(path.parent / base), (*derived, path.resolve())) if base else {}
    )
    return overlay(inherited, values)


def recipe_text(settings: Settings) -> str:
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **settings.stored()})


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` over `base`. NAFS's loss flags become `losses`, and a new schedule replaces the old one whole."""
    changes = dict(changes)
    if named := [flag.lower() for flag in NAFS_LOSS_FLAGS if changes.pop(flag, False)]:
        if "losses" in changes:
            raise UserError("--losses and --CMPM, --CMPC or --CONT both choose the losses. Give one or the other.")
        changes["losses"] = named
    if "scheduler" in changes or "epoches_decay" in changes or changes.get("lr_decay_type") == "fixed":
        base = {name: value for name, value in base.items() if ABOUT[name].group != "schedule"}
    return {**base, **changes}


def validate(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise UserError(f"{reason}.") from None
        name = str(fault["loc"][0])
        hint = f" ({Settings.model_fields[name].description})" if name in ABOUT else ""
        raise UserError(f"--{name} {values[name]!r}: {reason[0].lower()}{reason[1:]}{hint}.") from None


def resolve(flags: Mapping[str, Any], base: Mapping[str, Any] | None = None) -> Settings:
    """Settings from flags, over `base` or else over the recipe that they name or imply."""
    if base is None:
        method = flags.get("method", "clip" if flags.get("backbone") else "nafs")
        # NAFS with no recipe runs on its flags' defaults; any other method starts from its own recipe.
        name = flags.get("recipe") or (method if method in RECIPES and method != "nafs" else "")
        base = read_recipe(name) if name else {}
    settings = validate(overlay(base, flags))
    if "epoches_decay" in flags and settings.scheduler not in WITH_MILESTONES:
        raise UserError(
            f"--epoches_decay contradicts --scheduler {settings.scheduler}, which has no milestones. "
            f"Drop it, or choose one of: {', '.join(WITH_MILESTONES)}."
        )
    if "warmup_epochs" in flags and "warmup_iters" in flags:
        raise UserError("--warmup_epochs and --warmup_iters both give the warm-up's length. Give one of them.")
    if "num_epoches" in base:
        kept = overlay(base, flags).keys() - flags.keys()
        _stretch(settings, kept, settings.num_epoches / validate({"num_epoches": base["num_epoches"]}).num_epoches)
    settings._flags, settings._base = dict(flags), dict(base)
    return settings


def at_length(settings: Settings, epochs: int) -> Settings:
    """What the same recipe and flags give for a run of another length."""
    return resolve(settings._flags | {"num_epoches": epochs}, settings._base)


def _stretch(settings: Settings, from_recipe: set[str], ratio: float) -> None:
    """Scales the recipe's lengths of time to the length of this run."""
    for name in from_recipe:
        if ratio == 1 or not ABOUT[name].stretches or not ABOUT[name].used(settings):
            continue
        value = getattr(settings, name)
        if name == "epoches_decay":
            milestones = [0]
            for epoch in value:
                milestones.append(max(round(epoch * ratio), milestones[-1] + 1) if epoch > 0 else epoch)
            settings.epoches_decay = tuple(milestones[1:])
        elif isinstance(value, float) and settings.scheduler in PER_STEP:
            setattr(settings, name, value * ratio)
        else:
            setattr(settings, name, type(value)(round(value * ratio)))


def given_values(args: Any) -> dict[str, Any]:
    """The settings that `args`, any namespace, holds."""
    values = {name: getattr(args, name, None) for name in ABOUT}
    return {name: value for name, value in values.items() if value is not None}


def as_settings(args: Any) -> Settings:
    """`args` is `Settings`, or any namespace with some of their names, the rest taking their defaults."""
    return args if isinstance(args, Settings) else resolve(given_values(args))


def scoring_settings(flags: Mapping[str, Any], stored: Mapping[str, Any] | None) -> Settings:
    """Settings for using a model: a checkpoint's `stored` ones, or with None those of an untuned `backbone`."""
    if unknown := [name for name in flags if name not in ABOUT]:
        raise UserError(f"There is no setting {unknown[0]!r}.{did_you_mean(unknown[0], ABOUT)}")
    if "batch_size" in flags:  # here it is how many to encode at once
        flags = {"micro_batch_size": flags["batch_size"], **flags}
    if stored is None:
        if not flags.get("backbone"):
            raise UserError("Give --model_path a checkpoint or a run's folder, or --backbone a model to use untuned.")
        untuned = {"method": "clip", "losses": "infonce", "image_size": "native", "rerank_weight": 0.05}
        return validate(overlay(untuned, flags))
    for name in flags.keys() & stored.keys() - {"num_classes", "language_model"}:
        if ABOUT[name].shape and str(flags[name]) != str(stored[name]):
            raise UserError(f"--{name} {flags[name]} contradicts the checkpoint's {stored[name]!r}. Drop the flag.")
    # How the run used its machine and its data says nothing about this use. Only fp32 is a choice to keep.
    kept = {name: value for name, value in stored.items() if not ABOUT[name].free or name == "rerank_weight"}
    kept |= {
        "precision": "fp32" if stored.get("precision") == "fp32" else "auto",
        "adapt_setting": "",
        "sampler": "random",
    }
    return validate(overlay(kept, flags))
