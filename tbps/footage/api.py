"""`tbps.crop`"""

from pathlib import Path
from typing import Unpack

from tbps.footage.cropping import Cropped, check_crop_folder, write_crops
from tbps.footage.detection import Detector
from tbps.footage.detectors.loading import load_detection
from tbps.footage.files import check_has_files, check_source
from tbps.settings.footage_defaults import CROPS_EACH
from tbps.settings.keywords import MachineKeywords
from tbps.settings.scopes import MACHINE, check_keywords
from tbps.utils import limits
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError


def crop(
    footage: PathLike,
    out: PathLike,
    *,
    per_track: int = CROPS_EACH,
    detector: Detector | PathLike | None = None,
    detection_threshold: float | None = None,
    fps: float | None = None,
    **settings: Unpack[MachineKeywords],
) -> Cropped:
    """Writes the people in a folder of pictures and videos as a data set, as `tbps crop` does."""
    if not 1 <= per_track <= limits.CROPS_A_TRACK:
        raise UserError(f"--per_track is {per_track}. Give a number from 1 to {limits.CROPS_A_TRACK:,}.")
    check_keywords("crop", settings, MACHINE)
    check_source(Path(footage))
    check_crop_folder(Path(out))
    check_has_files(Path(footage), videos=True)
    detection = load_detection(detector, detection_threshold, fps, settings)
    return write_crops(Path(footage), Path(out), detection, per_track)
