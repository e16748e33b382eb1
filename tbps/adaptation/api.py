"""`tbps.adapt` and `tbps.distil`. They check their flags before the slow steps."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tbps.footage.files import check_source
from tbps.settings.footage_defaults import CROPS_EACH
from tbps.settings.keywords import TrainKeywords
from tbps.settings.scopes import ADAPT, DISTIL, check_keywords
from tbps.training.run import Run
from tbps.utils import limits
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError

if TYPE_CHECKING:
    from tbps.adaptation.outcome import Adapted


def adapt(
    source: PathLike,
    out: PathLike,
    *,
    detect: bool = False,
    detector: PathLike | None = None,
    track_folders: bool = False,
    per_track: int = CROPS_EACH,
    captioner: PathLike | None = None,
    **settings: Unpack[TrainKeywords],
) -> "Adapted":
    """Makes a model better on the cameras of some footage or crops, as `tbps adapt` does. It needs no labels.

    The keywords are that command's flags. After an interruption, the same call goes on.
    """
    source, out, flags = Path(source), Path(out), {name: x for name, x in settings.items() if x is not None}
    check_keywords("adapt", flags, ADAPT)
    check_source(source)
    if not 2 <= per_track <= limits.CROPS_A_TRACK:
        raise UserError(f"--per_track is {per_track}. Give a number from 2 to {limits.CROPS_A_TRACK:,}.")
    if (detector and not detect) or (track_folders and detect):
        raise UserError("--detect and --detector are for footage, and --track_folders is for crops. Choose one kind.")
    from tbps.adaptation.session import Adaptation

    named = str(captioner or "")
    return Adaptation(source, out, detect, detector, track_folders, per_track, named, flags).run()


def distil(source: PathLike, out: PathLike, **settings: Unpack[TrainKeywords]) -> Run:
    """Trains a quick image tower for the model `init_from`, on a folder of crops, as `tbps distil` does."""
    flags = {name: value for name, value in settings.items() if value is not None}
    check_keywords("distil", flags, DISTIL)
    check_source(Path(source))
    from tbps.adaptation.distilling import distil_into

    distil_into(Path(out), Path(source), flags)
    return Run(out)
