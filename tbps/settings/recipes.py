"""Reads recipes, and lays one set of values over another."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from tbps.settings.core import PER_STEP, WITH_MILESTONES, CoreSettings, unknown_settings
from tbps.settings.legacy import FORMAT_1_DEFAULTS
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.settings.registry import ABOUT, ENTRIES, FIELDS, Flags
from tbps.utils import UserError, check_format, did_you_mean, read_text, refusing

S = TypeVar("S", bound=CoreSettings)

FORMAT_VERSION = 2
FOLDER = Path(__file__).parents[1] / "recipes"
RECIPES = sorted(path.stem for path in FOLDER.glob("*.toml"))
RULES_TABLE = "built-in"  # no setting can have this name


@dataclass(frozen=True)
class RecipeRules:
    """What a built-in recipe says of itself, in its table `[built-in]`. In a user's file, that table is ignored."""

    default_for_method: str = ""  # `--method` with this name starts from the recipe
    is_listed: bool = True  # one that is not has shown no gain, and is there for the runs and recipes that name it
    kept_of_init_from: Sequence[str] = ()  # these settings come from the checkpoint, and not from the recipe
    applied_to_a_cnn: Sequence[str] = ()  # if any, a checkpoint without a backbone takes only these from the recipe


@cache
def rules_of(name: str) -> RecipeRules:
    """Reads the rules of a built-in recipe. Any other name has none."""
    content = read_toml(FOLDER / f"{name}.toml") if name in RECIPES else {}
    return RecipeRules(**content.get(RULES_TABLE, {}))


def method_recipe(method: str) -> str:
    """Names the recipe that `--method` starts from when none is given, or returns "".

    A plug-in's method has the recipe of the nearest class that is a method with one, or has a `default_recipe`.
    """
    if method == FIELDS["method"].default:  # the flags' defaults are made for it
        return ""
    names = [method]
    for base in entry.value.__mro__ if (entry := ENTRIES.get(f"method {method}")) else ():
        names += [vars(base).get("default_recipe"), *(key.split()[1] for key in ENTRIES if ENTRIES[key].value is base)]
    recipes = {known: name for name in RECIPES for known in (name, rules_of(name).default_for_method) if known}
    return next((recipes[name] for name in names if name in recipes), "")


def read_toml(path: Path) -> Flags:
    """Reads a TOML file, or raises a `UserError` that names the faulty line."""
    with refusing(f"{path} is not valid TOML", "Correct that line.", tomllib.TOMLDecodeError, RecursionError):
        return tomllib.loads(read_text(path))


LISTED_RECIPES = ", ".join(name for name in RECIPES if rules_of(name).is_listed)


def read_recipe(name: str, derived: tuple[Path, ...] = (), *, plugins: bool = True, built_in: bool = True) -> Flags:
    """Reads a recipe's values, and lays them over those of the recipe that its `base` names.

    With `plugins`, it imports those that it names. Without `built_in`, it gives only the values that stand in the
    user's own files. `derived` are the files that have led to this one. An empty `name` gives no values.
    """
    if not name or (name in RECIPES and not built_in):
        return {}
    path = FOLDER / f"{name}.toml" if name in RECIPES else Path(name)
    if not path.is_file():
        raise UserError(f"There is no recipe {name!r}. Give --recipe a TOML file or one of: {LISTED_RECIPES}.")
    if path.resolve() in derived:
        raise UserError(f"The recipe {path} is its own base. Remove its `base` line.")
    values = read_toml(path) | ({"from_recipe": name} if name in RECIPES else {})
    values.pop(RULES_TABLE, None)
    check_format(f"The recipe {path}", version := values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    base = str(values.pop("base", ""))
    base = base if base in ("", *RECIPES) else str(path.parent / base)
    inherited = read_recipe(base, (*derived, path.resolve()), plugins=plugins, built_in=built_in)
    if "plugin" in values:
        values["plugin"] = plugin_names(values["plugin"], path.parent)
    if plugins:
        load_plugins(values.get("plugin", []))
    if unknown := unknown_settings(inherited | values):
        hint = did_you_mean(unknown[0], ABOUT) or " It may need a --plugin, or a newer tbps."
        raise UserError(f"The recipe {path} has the unknown setting {unknown[0]!r}.{hint}")
    if version == 1:
        inherited = FORMAT_1_DEFAULTS | inherited
    # Without its built-in base, a recipe's schedule is incomplete, and cannot be stretched.
    return stretched_overlay(inherited, values) if built_in else overlay(inherited, values)


def overlay(base: Mapping[str, Any], changes: Mapping[str, object]) -> Flags:
    """Lays `changes` over `base`.

    NAFS's loss flags become `losses`, and plug-ins add up. The schedule changes only where it would contradict them.
    """
    changes = dict(changes)
    if named := [flag.lower() for flag in ("CMPM", "CMPC", "CONT") if changes.pop(flag, False)]:
        if "losses" in changes:
            raise UserError("--losses and --CMPM, --CMPC or --CONT both choose the losses. Give one or the other.")
        changes["losses"] = named
    base = dict(base)
    was_per_step = base.get("scheduler") in PER_STEP
    if "scheduler" in changes or "epoches_decay" in changes:
        base.pop("lr_decay_type", None)
    if "warmup_epochs" in changes:
        base.pop("warmup_iters", None)
    has_milestones = base.get("scheduler") in WITH_MILESTONES
    if changes.get("lr_decay_type") == "fixed" or ("epoches_decay" in changes and not has_milestones):
        base.pop("scheduler", None)  # which leaves `step`
    if {**base, **changes}.get("scheduler") not in PER_STEP and was_per_step:  # it now moves once an epoch
        base.pop("max_iters", None)
        if "warmup_epochs" in base:
            base["warmup_epochs"] = math.ceil(base["warmup_epochs"])
    if "plugin" in changes:
        changes["plugin"] = [*plugin_names(base.get("plugin", [])), *plugin_names(changes["plugin"])]
    return {**base, **changes}


def checked(kind: type[S], values: Mapping[str, object]) -> S:
    """Turns `values` into settings, or raises a `UserError` that names the first bad one."""
    try:
        return kind.model_validate(dict(values))
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise UserError(reason if reason.endswith("?") else f"{reason}.") from None
        name = str(fault["loc"][0])
        hint = f" ({FIELDS[name].description})" if name in FIELDS and FIELDS[name].description else ""
        raise UserError(f"--{name} {values[name]!r}: {reason[0].lower()}{reason[1:]}{hint}.") from None


def stretched_overlay(base: Mapping[str, object], changes: Mapping[str, object]) -> Flags:
    """Lays `changes` over `base`. A new `num_epoches` also scales the lengths of time that are kept from `base`."""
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


def _stretched(value: tuple[int, ...] | float, ratio: float, *, per_step: bool) -> list[int] | float:
    if isinstance(value, tuple):  # milestones, which must go on rising
        milestones = [0]
        for epoch in value:
            milestones.append(max(round(epoch * ratio), milestones[-1] + 1) if epoch > 0 else epoch)
        return milestones[1:]
    return value * ratio if isinstance(value, float) and per_step else type(value)(round(value * ratio))
