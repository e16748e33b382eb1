"""Reads recipes, and lays one set of values over another."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from tbps.settings.core import PER_STEP, CoreSettings, unknown_settings
from tbps.settings.legacy import BEFORE_IT_EXISTED
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.settings.registry import ABOUT, FIELDS, Flags
from tbps.utils.directory import read_text
from tbps.utils.errors import UserError, did_you_mean

S = TypeVar("S", bound=CoreSettings)

FORMAT_VERSION = 2
FOLDER = Path(__file__).parents[1] / "recipes"
RECIPES = sorted(path.stem for path in FOLDER.glob("*.toml"))
OTHER_DEFAULTS_IN_FORMAT_1 = (
    "imagenet_weights",
    "image_positions",
    "pixel_statistics",
    "group_repeats",
    "check_outfits",
)
NAFS_LOSS_FLAGS = ("CMPM", "CMPC", "CONT")
RECIPE_APPLIED = {"recipe_applied": True}  # pydantic's context for values that already hold their recipe's


def read_toml(path: Path) -> Flags:
    """The content of a TOML file, or a `UserError` that names the faulty line."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to hold settings. Check that it is the right file.") from None


def read_recipe(name: str, derived: tuple[Path, ...] = (), *, plugins: bool = True, built_in: bool = True) -> Flags:
    """A recipe's values, over those of the recipe that its `base` names. With `plugins`, it imports those it names.

    Without `built_in`, it gives only the values that stand in the user's own files.
    """
    if name in RECIPES and not built_in:
        return {}
    path = FOLDER / f"{name}.toml" if name in RECIPES else Path(name)
    if not path.is_file():
        raise UserError(f"There is no recipe {name!r}. Give --recipe a TOML file or one of: {', '.join(RECIPES)}.")
    if path.resolve() in derived:
        raise UserError(f"The recipe {path} is its own base. Remove its `base` line.")
    values = read_toml(path) | ({"from_recipe": name} if name in RECIPES else {})
    if (version := values.pop("format_version", FORMAT_VERSION)) not in (1, FORMAT_VERSION):
        raise UserError(f"The recipe {path} has format version {version}, which needs a newer tbps.")
    inherited = {}
    if base := str(values.pop("base", "")):
        base = base if base in RECIPES else str(path.parent / base)
        inherited = read_recipe(base, (*derived, path.resolve()), plugins=plugins, built_in=built_in)
    if "plugin" in values:
        values["plugin"] = plugin_names(values["plugin"], path.parent)
    if plugins:
        load_plugins(values.get("plugin", []))
    if unknown := unknown_settings(inherited | values):
        hint = did_you_mean(unknown[0], ABOUT) or " It may need a --plugin, or a newer tbps."
        raise UserError(f"The recipe {path} has the unknown setting {unknown[0]!r}.{hint}")
    earlier = {name: BEFORE_IT_EXISTED[name] for name in OTHER_DEFAULTS_IN_FORMAT_1} if version == 1 else {}
    return stretched_overlay(earlier | inherited, values)


def overlay(base: Flags, changes: Mapping[str, Any]) -> Flags:
    """`changes` over `base`. NAFS's loss flags become `losses`, a new schedule replaces the old one whole, and
    plug-ins add up."""
    changes = dict(changes)
    if named := [flag.lower() for flag in NAFS_LOSS_FLAGS if changes.pop(flag, False)]:
        if "losses" in changes:
            raise UserError("--losses and --CMPM, --CMPC or --CONT both choose the losses. Give one or the other.")
        changes["losses"] = named
    if "scheduler" in changes or "epoches_decay" in changes or changes.get("lr_decay_type") == "fixed":
        base = {name: value for name, value in base.items() if name not in ABOUT or not ABOUT[name].in_schedule}
    if "plugin" in changes:
        changes["plugin"] = [*plugin_names(base.get("plugin", [])), *plugin_names(changes["plugin"])]
    return {**base, **changes}


def checked(kind: type[S], values: Mapping[str, object]) -> S:
    """`values` as settings, or a `UserError` that names the first bad one."""
    try:
        return kind.model_validate(dict(values), context=RECIPE_APPLIED)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise UserError(reason if reason.endswith("?") else f"{reason}.") from None
        name = str(fault["loc"][0])
        hint = f" ({FIELDS[name].description})" if name in FIELDS and FIELDS[name].description else ""
        raise UserError(f"--{name} {values[name]!r}: {reason[0].lower()}{reason[1:]}{hint}.") from None


def stretched_overlay(base: Flags, changes: Flags) -> Flags:
    """`overlay`, where a new `num_epoches` also scales the lengths of time that are kept from `base`."""
    values = overlay(base, changes)
    if "num_epoches" not in base or "num_epoches" not in changes:
        return values
    # A recipe need not be valid before the flags are added to it, so only its schedule is checked here.
    schedule = {name: value for name, value in values.items() if name in ABOUT and ABOUT[name].in_schedule}
    settings = checked(CoreSettings, schedule | {"num_epoches": values["num_epoches"], "end_lr": 0})
    ratio = settings.num_epoches / checked(CoreSettings, {"num_epoches": base["num_epoches"]}).num_epoches
    for name in values.keys() - changes.keys():
        if ratio != 1 and name in schedule and ABOUT[name].stretches and ABOUT[name].used(settings):
            values[name] = _stretched(getattr(settings, name), ratio, per_step=settings.scheduler in PER_STEP)
    return values


def _stretched(value: Any, ratio: float, *, per_step: bool) -> Any:
    if isinstance(value, tuple):  # milestones, which must go on rising
        milestones = [0]
        for epoch in value:
            milestones.append(max(round(epoch * ratio), milestones[-1] + 1) if epoch > 0 else epoch)
        return milestones[1:]
    if isinstance(value, float) and per_step:
        return value * ratio
    return type(value)(round(value * ratio))
