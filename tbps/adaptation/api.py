"""`tbps.caption`, `tbps.adapt` and `tbps.distil`. They check their flags before PyTorch is imported."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbps.adaptation import CAPTIONS_EACH, DEFAULT_CAPTIONER
from tbps.adaptation.crops import find_crops, has_only_crop_columns
from tbps.datasets.layout import awaits_captions
from tbps.footage.files import check_source
from tbps.settings.scopes import ADAPT, CAPTION, CROPS_EACH, DISTIL, check_keywords
from tbps.training.api import Run
from tbps.utils import PathLike, UserError, check_writable, exclusive, limits

if TYPE_CHECKING:
    from tbps.adaptation.adapting import Adapted
    from tbps.adaptation.captioners import Captioner
    from tbps.adaptation.labelling import Captioned
TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")


def adapt(
    source: PathLike,
    out: PathLike,
    *,
    detect: bool = False,
    detector: PathLike | None = None,
    track_folders: bool = False,
    per_track: int = CROPS_EACH,
    captioner: PathLike | None = None,
    **settings: Any,
) -> "Adapted":
    """Makes a model better on the cameras of some footage or crops, as `tbps adapt` does. It needs no labels.

    The keywords are that command's flags. After an interruption, the same call goes on.
    """
    flags = {name: value for name, value in settings.items() if value is not None}
    check_keywords("adapt", flags, ADAPT)
    check_source(Path(source))
    if not 2 <= per_track <= limits.CROPS_A_TRACK:
        raise UserError(f"--per_track is {per_track}. Give a number from 2 to {limits.CROPS_A_TRACK:,}.")
    if (detector and not detect) or (track_folders and detect):
        raise UserError("--detect and --detector are for footage, and --track_folders is for crops. Choose one kind.")
    from tbps.adaptation.adapting import adapt_into

    return adapt_into(Path(out), Path(source), flags, detect, detector, track_folders, per_track, str(captioner or ""))


def distil(source: PathLike, out: PathLike, **settings: Any) -> Run:
    """Trains a quick image tower for the model `init_from`, on a folder of crops, as `tbps distil` does."""
    flags = {name: value for name, value in settings.items() if value is not None}
    check_keywords("distil", flags, DISTIL)
    check_source(Path(source))
    from tbps.adaptation.adapting import distil_into

    distil_into(Path(out), Path(source), flags)
    return Run(out)


def caption(
    folder: PathLike,
    out: PathLike,
    *,
    captioner: "Captioner | PathLike" = DEFAULT_CAPTIONER,
    per_image: int = CAPTIONS_EACH,
    **settings: Any,
) -> "Captioned":
    """Describes the crops below a folder, as `tbps caption` does. After an interruption, the same call goes on.

    `captioner` names an image-to-text model, a CLIP or SigLIP model, or anything that `load_model` opens. It may also
    be an object of your own, with the `name`, `batch_size` and `describe` of a `Captioner`.
    """
    if not 1 <= per_image <= limits.CAPTIONS_AN_IMAGE:
        raise UserError(f"--per_image is {per_image}. Give a number from 1 to {limits.CAPTIONS_AN_IMAGE}.")
    given = check_keywords("caption", settings, CAPTION)
    out = Path(out)
    _check_table(out)
    crops = find_crops(Path(folder))

    from tbps.adaptation.captioners import ENCODER_SETTINGS, load_captioner
    from tbps.adaptation.labelling import caption_job, describe_crops, write_captions
    from tbps.utils import devices, distributed

    job = caption_job(out)
    distributed.join(devices.choose_devices(given.device, given.gpus)[0])
    with ExitStack() as stack:
        with distributed.shared_errors():
            model = load_captioner(str(captioner), settings) if isinstance(captioner, str | os.PathLike) else captioner
            if distributed.is_writer():
                stack.enter_context(exclusive(job.folder))
                _check_table(out)  # another process may have finished it meanwhile
                options = {"folder": str(crops.root.resolve()), "captioner": model.name, "per_image": per_image}
                job.begin(options | given.model_dump(mode="json", include={"seed", *ENCODER_SETTINGS}))
        describe_crops(crops, model, job, per_image, given.seed)
        fix = f"To keep the new captions too, rename {job.folder} to .NAME.unfinished, and repeat with --out NAME."
        distributed.on_writer(lambda: _check_table(out, fix))  # the user may have written captions meanwhile
        return distributed.on_writer(lambda: write_captions(crops, job, model.name))


def _check_table(out: Path, fix: str = "Choose another name, or delete it.") -> None:
    """Refuses a file of an unknown kind, and any that exists but the still empty table of `tbps crop`."""
    check_writable(out, "--out", TABLE_SUFFIXES)
    if out.exists() and not (awaits_captions(out) and has_only_crop_columns(out)):
        raise UserError(f"--out {out} already exists, and may hold your work. {fix}")
