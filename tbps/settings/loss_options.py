"""The settings of the losses that any method can use. This module must not import PyTorch: --help reads it."""

from tbps.settings.core import CoreSettings
from tbps.settings.declaration import Options, setting_group, with_loss
from tbps.settings.registry import ENTRIES, add_settings, parts_of

loss = setting_group("losses")


def _uses_temperature(settings: CoreSettings) -> bool:
    if settings.method == "tbps_clip":  # it learns its own
        return False
    any_plugin = any(ENTRIES[part].from_plugin for part in parts_of(settings) if part in ENTRIES)
    return any_plugin or with_loss("infonce", "identity_nce", "sdm", "r_itc", "binding", "keeping")(settings)


class SoftmaxOptions(Options):
    """For the losses that take a softmax over a batch's cosines."""

    temperature: float = loss(0.02, "divides the cosines in the softmax losses", gt=0, used=_uses_temperature)


class ImageContrastOptions(Options):
    """For the losses that compare images with each other."""

    view_temperature: float = loss(
        0.1, "divides the cosines between images", gt=0, used=with_loss("ss", "image_nce", "centre_nce")
    )


class TripletOptions(Options):
    """For RDE's triplet alignment loss."""

    margin: float = loss(0.1, "margin of the triplet alignment loss", ge=0, used=with_loss("tal"))
    tal_temperature: float = loss(0.015, "temperature of the triplet alignment loss", gt=0, used=with_loss("tal"))


for options in (SoftmaxOptions, ImageContrastOptions, TripletOptions):
    add_settings(options)
