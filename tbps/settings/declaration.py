"""How a setting is declared: its default, its help text, and how tbps treats it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator


@dataclass(frozen=True)
class About:
    """How a setting is treated."""

    group: str  # its heading in --help, and nothing more
    free: bool = False  # may change when a run resumes
    saved: bool = True  # stands in settings.toml and checkpoints
    shape: bool = False  # decides the network's shape, so a checkpoint fixes it
    stretches: bool = False  # counts epochs, so a recipe's value stretches to --num_epoches
    used: Callable[[Any], object] = lambda settings: True  # whether it has an effect, given the other settings
    inherited: bool = True  # comes from the checkpoint in --init_from, unless a recipe is named
    splits_data: bool = False  # comes from that checkpoint in any case, so that both runs hold out the same people
    in_schedule: bool = False  # is dropped from a recipe when another schedule is chosen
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
    """A field with a help text. `options` are those of `About`, and pydantic's bounds, such as `ge=0`."""
    traits = {name: options.pop(name) for name in About.__annotations__ if name in options}
    field = Field(default, description=description, **options)
    field.metadata.append(About(group, **traits))
    return field


def setting_group(title: str, **shared: Any) -> Callable[..., Any]:
    """`setting`, for several that share a heading and some traits."""

    def declare(default: object, description: str, **options: Any) -> Any:
        return setting(default, description, group=title, **shared | options)

    return declare


def with_loss(*losses: str) -> Callable[[Any], bool]:
    """For `used`: the setting has an effect when the run has any of these losses."""
    return lambda settings: any(loss in settings.losses for loss in losses)


def when(name: str, *values: str) -> Callable[[Any], bool]:
    """For `used`: the setting has an effect when the setting `name` has one of these values."""
    return lambda settings: getattr(settings, name) in values
