"""`Settings`, and the ways to arrive at them: from a recipe and flags, from a namespace, or from a checkpoint."""

import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Self

import tomli_w
from pydantic import PrivateAttr

from tbps.settings.core import WITH_MILESTONES, CoreSettings
from tbps.settings.legacy import may_come_from
from tbps.settings.plugin_code import COPIES, Code, method_digest, plugin_code
from tbps.settings.plugins import load_named_plugins
from tbps.settings.recipes import (
    FORMAT_VERSION,
    RECIPES,
    checked,
    method_recipe,
    overlay,
    read_recipe,
    rules_of,
    stretched_overlay,
)
from tbps.settings.registry import ABOUT, ENTRIES, PLUGIN_SETTINGS, Flags, parts_of
from tbps.utils import UserError, log

DATA_PLACES = ("image_dir", "anno_dir", "also_train_on", "validate_on", "vocab_path")
OF_PLUGINS = ("plugin", "from_plugins", "plugin_digest", "method_digest")
UNTUNED = {"method": "clip", "losses": "infonce", "image_size": "native", "rerank_weight": 0.05}


class Settings(CoreSettings):
    """The settings of a run. tbps never changes them in place: `replace` gives a changed copy."""

    # `resolve` made the settings from these flags, laid over this base.
    _flags: dict[str, object] = PrivateAttr({})
    _base: dict[str, object] = PrivateAttr({})
    _code: Code = PrivateAttr({})  # of the plug-ins, as it was then

    def replace(self, **changes: object) -> Self:
        """Returns a copy with other values, which are not checked."""
        return self.model_copy(update=changes)

    def plugin_parts(self) -> dict[str, list[str]]:
        """Lists the parts of this run that come from plug-ins, each with the names of its settings."""
        found = {}
        for part in parts_of(self):
            if (entry := ENTRIES.get(part)) and entry.from_plugin:
                found[part] = list(entry.options.model_fields) if entry.options else []
            elif part in self.from_plugins:  # a stored run's, whose plug-in is not loaded
                found[part] = self.from_plugins[part]
        return found

    def stored(self) -> Flags:
        """Returns the values for `settings.toml` and checkpoints. Unused plug-ins leave no trace."""
        parts = self.plugin_parts()
        names = {name for name, about in ABOUT.items() if about.saved} - PLUGIN_SETTINGS
        copies = tuple(f"{COPIES}/{Path(name).name}" if name.endswith(".py") else name for name in self.plugin)
        portable = self.replace(from_plugins=parts, plugin=tuple(dict.fromkeys(copies)))
        values = portable.model_dump(mode="json", include=names.union(*parts.values()))
        return {name: value for name, value in values.items() if value or name not in OF_PLUGINS}

    def given(self, name: str) -> bool:
        """Whether the setting came from a flag or keyword, and not from a recipe or a default."""
        return name in self._flags

    def idle_flags(self) -> list[str]:
        """Lists the flags that were given, but that the other settings leave without effect."""
        return [f"--{name}" for name, about in ABOUT.items() if self.given(name) and not about.used(self)]


def validate(values: Mapping[str, object]) -> Settings:
    """Makes settings with exactly these values, and defaults for the rest."""
    return checked(Settings, values)


def resolve(flags: Mapping[str, object], base: Mapping[str, object] | None = None) -> Settings:
    """Makes settings from flags, laid over `base` or else over the recipe that they name or imply."""
    load_named_plugins(flags)
    if base is None:
        method = flags.get("method", "clip" if flags.get("backbone") else "nafs")
        base = read_recipe(str(flags.get("recipe") or method_recipe(str(method))))
    settings = validate(stretched_overlay(base, flags))
    if "epoches_decay" in flags and settings.scheduler not in WITH_MILESTONES:
        raise UserError(
            f"--epoches_decay contradicts --scheduler {settings.scheduler}, which has no milestones. "
            f"Drop it, or choose one of: {', '.join(WITH_MILESTONES)}."
        )
    if "warmup_epochs" in flags and "warmup_iters" in flags:
        raise UserError("--warmup_epochs and --warmup_iters both give the warm-up's length. Give one of them.")
    settings._code, digest = plugin_code(settings.plugin, parts_of(settings))
    settings._flags = dict(flags)
    settings._base = dict(base)
    return settings.replace(plugin_digest=digest, method_digest=method_digest(settings.method))


def at_length(settings: Settings, epochs: int) -> Settings:
    """Resolves the same recipe and flags for a run of another length."""
    return resolve(settings._flags | {"num_epoches": epochs}, settings._base)


def resumed_settings(settings: Settings, stored: Flags) -> Settings:
    """Makes a resumed run's settings from its `stored` ones, since a default or a built-in recipe may have changed.

    What the user states, in flags or in a recipe's file, still counts, and so does the name of another built-in recipe.
    """
    if settings.from_recipe and not may_come_from(stored, settings):
        return settings
    # "auto" has become one of the other values in the stored run.
    flags = {name: value for name, value in settings._flags.items() if (name, value) != ("image_positions", "auto")}
    stated = overlay(read_recipe(settings.recipe, built_in=False), flags)
    now = at_length(settings, stored["num_epoches"]).stored()
    fixed = {name for name in stored if not _is_free(name) or name in ("from_plugins", "init_from")}
    kept = {name: stored[name] for name in fixed - stated.keys() if stored[name] != now.get(name)}
    stretching = {name for name, about in ABOUT.items() if about.stretches}
    if stretching & kept.keys():  # they are for the stored length
        kept = {name: now[name] for name in (*stretching, "num_epoches")} | kept
    return resolve(flags | {"num_epoches": stated.get("num_epoches", stored["num_epoches"])}, settings._base | kept)


def changed_settings(earlier: Settings, settings: Settings) -> list[str]:
    """Lists each difference that forbids resuming. A run may grow longer, and its files may move."""
    before = earlier.stored()
    # In an edited recipe, the old warm-up may stand beside a new length. It must not then be scaled back.
    unchanged = {name: value for name, value in settings.stored().items() if value == before.get(name)}
    if settings.num_epoches > earlier.num_epoches:
        settings = at_length(settings, earlier.num_epoches)
    # A plug-in that is left out empties the digest.
    now = settings.stored() | unchanged | {"plugin_digest": settings.plugin_digest}
    if settings.plugin_digest and not earlier.plugin_digest:
        log.warning("The run has no record of its plug-ins' code, so tbps cannot tell whether that has changed")

    def may_differ(name: str) -> bool:
        if name in ("backbone", "language_model") and before[name] not in ("", "bilstm"):  # a folder may have moved
            old = Path(before[name])
            new = Path(now[name])
            return old.name == new.name or (bool(now[name]) and new.is_dir() and not old.exists())
        if name == "init_from" and now[name]:  # if the run had one, it may have moved, or be spelled in another way
            return bool(before[name]) and (
                not Path(before[name]).exists() or Path(before[name]).resolve() == Path(now[name]).resolve()
            )
        return (_is_free(name) and name != "num_epoches") or (name == "plugin_digest" and name not in before)

    changed = [name for name, value in now.items() if value != before.get(name) and not may_differ(name)]
    titles = {name: f"--{name}" for name in changed} | {"plugin_digest": "the plug-ins' code"}
    return [f"{titles[name]}: was {before.get(name)}, is now {now[name]}" for name in changed]


def _is_free(name: str) -> bool:
    """The setting of a plug-in that is not loaded is unknown, and counts as fixed."""
    return name in ABOUT and ABOUT[name].free


def inherited_settings(flags: Mapping[str, object], stored: Mapping[str, object]) -> Settings:
    """Makes the settings for `--init_from`. The checkpoint fixes the shape, and is the recipe if none is named."""
    for name in ("backbone", "language_model"):
        if {name, "init_from"} <= flags.keys() and name in stored and str(flags[name]) != stored[name]:
            raise UserError(f"--init_from brings its own --{name}, {stored[name]!r}. Drop that flag.")
    known = {name: value for name, value in stored.items() if name in ABOUT}
    splits = {name: value for name, value in known.items() if ABOUT[name].splits_data}
    inherited = splits | {name: value for name, value in known.items() if ABOUT[name].inherited}
    inherited["from_plugins"] = stored.get("from_plugins", {})
    if not flags.get("recipe") and not flags.get("method"):
        return resolve(flags, inherited)

    method = str(flags.get("method", ""))
    recipe = str(flags.get("recipe") or (method if method in RECIPES else method_recipe(method)))
    values = read_recipe(recipe)
    if not known.get("backbone") and (applied := rules_of(recipe).applied_to_a_cnn):
        return resolve(flags, stretched_overlay(inherited, {name: values[name] for name in applied}))
    kept = {name for name in known if ABOUT[name].shape} - {"method", "num_classes"}
    stated = read_recipe(recipe, built_in=False)  # in the user's own files
    kept |= set(rules_of(str(values.get("from_recipe"))).kept_of_init_from) - stated.keys()
    if "init_from" not in flags:  # the recipe names the checkpoint, so what else it states is meant for that one
        kept -= stated.keys()
    return resolve(flags, splits | values | {name: value for name, value in known.items() if name in kept})


def scoring_settings(flags: Mapping[str, object], stored: Mapping[str, object] | None) -> Settings:
    """Makes the settings for using a model, from a checkpoint's `stored` ones, or with None for an untuned backbone."""
    load_named_plugins(flags)
    if "batch_size" in flags:  # here it is how many to encode at once
        flags = {"micro_batch_size": flags["batch_size"], **flags}
    if stored is None:
        settings = validate(overlay(UNTUNED, flags))
        if not settings.backbone:
            raise UserError(
                "There is no model. Name a checkpoint or a run's folder, or give --backbone one to use untuned."
            )
        return settings
    for name in flags.keys() & stored.keys() & ABOUT.keys() - {"num_classes", "language_model"}:
        if ABOUT[name].shape and str(flags[name]) not in (str(stored[name]), "auto"):
            raise UserError(f"--{name} {flags[name]} contradicts the checkpoint's {stored[name]!r}. Drop the flag.")
    # How the run used its machine and its data says nothing about this use. Only fp32 is a choice to keep.
    kept = {name: stored[name] for name in stored if not _is_free(name) or ABOUT[name].scores}
    kept |= {
        "precision": "fp32" if stored.get("precision") == "fp32" else "auto",
        "adapt_setting": "",
        "sampler": "random",
        "from_plugins": stored.get("from_plugins", {}),
    }
    return validate(overlay(kept, flags))


def without_places(values: Mapping[str, object], names: Collection[str]) -> dict[str, object]:
    """Shortens each absolute path under these names to its last part, for what is handed on to others."""

    def shortened(value: object) -> object:
        if isinstance(value, list):
            return list(map(shortened, value))
        return PureWindowsPath(value).name if isinstance(value, str) and PureWindowsPath(value).root else value

    return {name: shortened(value) if name in names else value for name, value in values.items()}


def recipe_text(settings: Settings) -> str:
    """Returns the content of a run's settings.toml."""
    values = {name: value for name, value in settings.stored().items() if value is not None}  # TOML has no None
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **values})


def describe_settings(settings: Settings) -> str:
    """Lists, for the log, the settings that were given, or that differ from their defaults."""
    defaults = Settings().stored()
    shown = {n: value for n, value in settings.stored().items() if settings.given(n) or value != defaults.get(n)}
    text = listed(shown) or "the defaults"
    return textwrap.fill(text, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def listed(values: Mapping[str, object]) -> str:
    """Lists settings for a reader, with their numbers rounded."""
    rounded = {name: f"{value:g}" if isinstance(value, float) else value for name, value in values.items()}
    return ", ".join(f"{name}={as_typed(name, value)}" for name, value in rounded.items())


def as_typed(name: str, value: object) -> str:
    """Spells a setting's value as it is written on the command line."""
    if isinstance(value, dict) and name == "columns":
        return ",".join(f"{role}={header}" for role, header in value.items())
    if isinstance(value, dict):
        return ",".join(key if item == 1 else f"{key}:{item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ("x" if name == "image_size" else ",").join(map(str, value))
    return "" if value is None else str(value)


def given_values(args: object) -> Flags:
    """Returns the settings that `args`, any namespace, holds."""
    values = {name: getattr(args, name, None) for name in ABOUT}
    return {name: value for name, value in values.items() if value is not None}


def as_settings(args: object) -> Settings:
    """Makes settings from any namespace with some of their names. The rest take their defaults."""
    return args if isinstance(args, Settings) else resolve(given_values(args))
