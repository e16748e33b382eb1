"""Reads a sweep's file: which variants to train, and with which seeds."""

import itertools
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from tbps.settings.plugins import plugin_names
from tbps.settings.recipes import RECIPES, read_toml
from tbps.settings.resolved import as_typed
from tbps.utils import limits
from tbps.utils.aliases import Flags
from tbps.utils.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
KEYS = ("format_version", "recipe", "plugin", "seeds", "settings", "variants", "grid", "test")
SET_BY_THE_SWEEP = ("seed", "checkpoint_dir", "log_dir", "nsave", "resume", "overwrite")
FOLDER_NAME = re.compile(r'[^\x00-\x1f/\\:*?"<>|.][^\x00-\x1f/\\:*?"<>|]{0,199}')


@dataclass(frozen=True)
class Sweep:
    """What a sweep's file asks for."""

    variants: dict[str, Flags]  # each one's flags, all of them
    seeds: list[int]
    test: Flags  # keywords for `Run.test`


def read_sweep(path: Path, flags: Flags) -> Sweep:
    """`flags` override the file's `[settings]`, and a variant's own values override both."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a sweep's TOML file.")
    if not (content := read_toml(path)):
        raise UserError(f"{path} is empty. Write a recipe into it, and the variants or a grid.")
    if (version := content.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which needs a newer tbps.")
    if unknown := [key for key in content if key not in KEYS]:
        hint = did_you_mean(unknown[0], KEYS) or " A setting goes below [settings]."
        raise UserError(f"{path} has the unknown key {unknown[0]!r}.{hint}")
    tables = {key: content.get(key, {}) for key in ("settings", "variants", "grid", "test")}
    for key, table in tables.items():
        if not isinstance(table, dict):
            raise UserError(f"In {path}, {key} must be a table. Write [{key}] on a line of its own.")

    shared = _beside(path, {key: content[key] for key in ("recipe", "plugin") if key in content})
    shared = _merged(_merged(shared, _beside(path, tables["settings"])), flags)
    variants: dict[str, Flags] = {}
    for name, changes in _variants(path, tables["variants"], tables["grid"]):
        if not FOLDER_NAME.fullmatch(name) or name.lower() in map(str.lower, variants):
            raise UserError(f"In {path}, the variant {name!r} cannot have a folder of its own. Rename it.")
        variants[name] = _merged(shared, _beside(path, changes))
        if taken := [key for key in SET_BY_THE_SWEEP if key in variants[name]]:
            raise UserError(f"A sweep sets {taken[0]} itself, from its `seeds` and its folder. Remove it.")
        if overridden := [key for key in changes if key in flags and key != "plugin"]:
            log.warning("The variant %s keeps its own %s, whatever the flag says", name, overridden[0])

    seeds = content.get("seeds", [0, 1, 2])
    if not isinstance(seeds, list) or set(map(type, seeds)) != {int} or len(set(seeds)) < len(seeds):
        raise UserError(f"In {path}, seeds must be a list of different whole numbers, such as [0, 1, 2].")
    if len(seeds) * len(variants) > limits.SWEEP_RUNS:
        raise _too_many(path)
    return Sweep(variants, seeds, tables["test"])


def _too_many(path: Path) -> UserError:
    return UserError(f"{path} asks for more than the limit of {limits.SWEEP_RUNS:,} runs. Divide it.")


def _beside(path: Path, values: Flags) -> Flags:
    """A recipe's or a plug-in's file is named from the folder of the sweep's."""
    found = dict(values)
    if "plugin" in found:
        found["plugin"] = plugin_names(found["plugin"], path.parent)
    if found.get("recipe", RECIPES[0]) not in RECIPES:
        found["recipe"] = str(path.parent / str(found["recipe"]))
    return found


def _merged(base: Flags, changes: Flags) -> Flags:
    plugins = [*plugin_names(base.get("plugin", [])), *plugin_names(changes.get("plugin", []))]
    return {**base, **changes, **({"plugin": plugins} if plugins else {})}


def _variants(path: Path, named: Flags, grid: Flags) -> list[tuple[str, Flags]]:
    """Each named variant, with each combination of the grid's values."""
    for name, changes in named.items():
        if not isinstance(changes, dict):
            raise UserError(
                f"In {path}, the variant {name} must be a table. Write [variants.{name}], then its settings."
            )
        if both := changes.keys() & grid.keys():
            raise UserError(f"In {path}, both the grid and the variant {name} set {both.pop()}. Keep one.")
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"In {path}, the grid's {key} must be a list of values, such as [1, 2].")
    points = list(itertools.islice(itertools.product(*grid.values()), limits.SWEEP_RUNS + 1))
    if len(points) > limits.SWEEP_RUNS:
        raise _too_many(path)
    found = []
    for (name, changes), values in itertools.product((named or {"": {}}).items(), points):
        point = dict(zip(grid, values, strict=True))
        words = [re.sub(r"[^\w.=+-]+", "-", f"{key}={as_typed(key, value)}") for key, value in point.items()]
        found.append((",".join(filter(None, [name, *words])) or "default", changes | point))
    return found
