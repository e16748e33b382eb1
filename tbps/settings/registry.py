"""Declares settings, methods, losses and augmentations, and knows each by its name, whether built in or a plug-in's."""

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from tbps.utils import UserError

if TYPE_CHECKING:
    from tbps.settings.core import CoreSettings

T = TypeVar("T")
Flags = dict[str, Any]  # settings by their names, as they were typed or stored; only `Settings` has checked them
Condition = Callable[["CoreSettings"], object]  # counts as true or false


@dataclass(frozen=True)
class About:
    """How a setting is treated."""

    group: str  # its heading in --help, and nothing more
    free: bool = False  # may change when a run resumes
    saved: bool = True  # stands in settings.toml and checkpoints
    shape: bool = False  # decides the network's shape, so a checkpoint fixes it
    stretches: bool = False  # counts epochs, so a recipe's value stretches to --num_epoches
    used: Condition = lambda settings: True  # whether it has an effect, given the other settings
    inherited: bool = True  # comes from the checkpoint in --init_from, unless a recipe is named
    splits_data: bool = False  # comes from that checkpoint in any case, so that both runs hold out the same people
    in_schedule: bool = False  # is a part of the learning rate's schedule
    scores: bool = False  # although it is free, a checkpoint's value is used when that checkpoint is scored
    compared: bool = True  # two runs that differ in it are different experiments
    common: bool = False  # most people need it, so `train --help` shows it; `--help-all` shows the others too
    flag: bool = True  # can be given on the command line


class Options(BaseModel):
    """The settings of a method or a loss. Each field becomes a flag, a recipe key and a keyword, and needs a default.

    class HingeOptions(tbps.Options):
        hinge_margin: float = 0.2
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _split_typed_list(cls, value: object, info: ValidationInfo) -> object:
        """A flag gives a list as one text, such as `1,2,4`."""
        is_list = get_origin(cls.model_fields[str(info.field_name)].annotation) in (list, tuple)
        return [item.strip() for item in value.split(",") if item] if is_list and isinstance(value, str) else value


def setting(default: object, description: str, *, group: str = "plug-ins", **options: Any) -> Any:
    """Declares a setting with a help text. `options` are those of `About`, and pydantic's bounds, such as `ge=0`."""
    traits = {name: options.pop(name) for name in About.__annotations__ if name in options}
    field = Field(default, description=description, **options)
    field.metadata.append(About(group, **traits))
    return field


def setting_group(title: str, **shared: Any) -> Callable[..., Any]:
    """Returns a `setting` for several that share a heading and some traits."""
    return partial(setting, group=title, **shared)


def with_loss(*losses: str) -> Condition:
    """Returns the condition that the run has any of these losses."""
    return lambda settings: any(loss in settings.losses for loss in losses)


def when(name: str, *values: str) -> Condition:
    """Returns the condition that the setting `name` has one of these values."""
    return lambda settings: getattr(settings, name) in values


METHODS_FOLDER = Path(__file__).parents[1] / "methods"
# The modules there need PyTorch, so each is imported, and registers itself, only when its method is asked for.
METHODS = sorted(module.name for module in pkgutil.iter_modules([str(METHODS_FOLDER)]))
# Any other file in tbps/methods is a plug-in that was dropped there.
BUILT_IN_METHODS = (
    *("nafs", "cmpm", "clip", "irra", "rde", "tbps_clip"),
    *("phrases", "nam", "attributes", "cross_encoder", "tracks", "student"),
)
AUGMENTATIONS = ("flip", "jitter", "crop", "erase", "pool")  # the built-in ones

ABOUT: dict[str, About] = {}
FIELDS: dict[str, FieldInfo] = {}
OWNERS: dict[str, type[BaseModel]] = {}  # for each setting, the class that declares it
PLUGIN_SETTINGS: set[str] = set()
RESERVED = frozenset(
    (*dir(BaseModel), "stored", "given", "idle_flags", "replace", "base", "on_step", "on_epoch", "dry_run")
)


@dataclass(frozen=True)
class Entry:
    """A registered method, loss or augmentation."""

    value: Any
    options: type[Options] | None
    module: str = "tbps.methods"  # the one that registered it

    @property
    def from_plugin(self) -> bool:
        """Whether it was defined outside the package."""
        return not self.module.startswith("tbps.")


ENTRIES: dict[str, Entry] = {}  # under keys such as "method nafs" and "loss sdm"


@cache
def installed_plugins() -> list[str]:
    """Lists the entry points, and the files dropped into tbps/methods that may bring settings or losses."""
    dropped = [METHODS_FOLDER / f"{name}.py" for name in METHODS if name not in BUILT_IN_METHODS]
    return [
        *(f"tbps.methods.{file.stem}" for file in dropped if file.is_file() and b"register_" in file.read_bytes()),
        *(point.module for point in entry_points(group="tbps.plugins")),
    ]


def parts_of(settings: "CoreSettings") -> list[str]:
    """Lists the keys of the method, the losses and the augmentations that a run uses."""
    augmentations = [f"augmentation {name}" for name in settings.augment]
    return [f"method {settings.method}", *(f"loss {name}" for name in settings.losses), *augmentations]


def add_settings(owner: type[BaseModel], *, from_plugin: bool = False) -> None:
    """Makes the fields of `owner` known. A class that is defined again, as in a notebook, replaces the earlier one."""
    new = {}
    for name, field in owner.model_fields.items():
        earlier = OWNERS.get(name)
        if earlier and issubclass(owner, earlier):  # already added, or inherited from a class that was
            continue
        redefined = earlier and (earlier.__module__, earlier.__name__) == (owner.__module__, owner.__name__)
        if name in RESERVED or (earlier and not redefined):
            raise UserError(f"{owner.__name__} declares the setting {name!r}, but that name is taken. Rename it.")
        if field.is_required():
            raise UserError(f"{owner.__name__}.{name} has no default. Give it one.")
        new[name] = field
    for name, field in new.items():
        about = next((item for item in field.metadata if isinstance(item, About)), About("plug-ins"))
        if from_plugin:
            about = _used_with_its_owner(name, about)
            PLUGIN_SETTINGS.add(name)
        ABOUT[name] = about
        FIELDS[name] = field
        OWNERS[name] = owner


def _used_with_its_owner(name: str, about: About) -> About:
    """A plug-in's setting has an effect only in a run that uses a method or a loss which declares it."""

    def used(settings: "CoreSettings") -> bool:
        classes = [ENTRIES[part].options for part in parts_of(settings) if part in ENTRIES]
        return any(options and name in options.model_fields for options in classes) and bool(about.used(settings))

    return replace(about, used=used)


def _register(kind: str, name: str, options: type[Options] | None) -> Callable[[T], T]:
    if not isinstance(name, str) or not name.isidentifier() or not name.islower():
        raise UserError(f'register_{kind} needs a name in lower case, as in @tbps.register_{kind}("my_{kind}").')

    def register(value: T) -> T:
        entry = Entry(value, options, sys._getframe(1).f_globals["__name__"])
        if earlier := ENTRIES.get(f"{kind} {name}"):
            taken = earlier.module != entry.module
        else:
            taken = name in {"method": METHODS, "augmentation": AUGMENTATIONS}.get(kind, ()) and entry.from_plugin
        if taken:
            raise UserError(f"The {kind} {name!r} exists already. Choose another name.")
        if options:
            add_settings(options, from_plugin=True)
        ENTRIES[f"{kind} {name}"] = entry
        if kind == "method" and name not in METHODS:
            METHODS.append(name)
        return value

    return register


def register_method(name: str, *, options: type[Options] | None = None) -> Callable[[T], T]:
    """A decorator that makes a subclass of `Model` available as `--method NAME`, with `options` as its settings."""
    return _register("method", name, options)


def register_loss(name: str, *, options: type[Options] | None = None) -> Callable[[T], T]:
    """A decorator that makes a loss available in `--losses`, with `options` as its settings.

    The loss is a function from a `Batch` to a scalar. One with parameters is a subclass of `nn.Module` whose `forward`
    is that function. Its constructor may ask, by name, for any of `settings`, `width` and `identities`.
    """
    return _register("loss", name, options)


def register_augmentation(name: str, *, options: type[Options] | None = None) -> Callable[[T], T]:
    """A decorator that offers a function of 8-bit pixels [3, H, W] in `--augment`. It may also ask for `settings`."""
    return _register("augmentation", name, options)


def registered_losses() -> dict[str, Any]:
    """Returns each loss that any method can use, by name."""
    return {key.removeprefix("loss "): entry.value for key, entry in ENTRIES.items() if key.startswith("loss ")}


def missing_plugin(part: str) -> UserError:
    """Makes the error for a part that a stored run names, and that nothing has registered."""
    kind, name = part.split()
    return UserError(f"The {kind} {name!r} comes from a plug-in that is not loaded. Pass its file with --plugin.")
