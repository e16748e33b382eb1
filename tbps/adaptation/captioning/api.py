"""`tbps.caption`. It checks what it can before PyTorch is imported, so that a mistake is reported at once."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tbps.adaptation.captioning.captioner import CAPTIONS_EACH, DEFAULT_CAPTIONER, Captioner
from tbps.adaptation.captioning.crops import find_crops
from tbps.adaptation.captioning.journal import Journal
from tbps.adaptation.captioning.output import check_output
from tbps.settings.keywords import CaptionKeywords
from tbps.settings.scopes import CAPTION, check_keywords
from tbps.utils import limits
from tbps.utils.directory import PathLike, exclusive, makedir
from tbps.utils.errors import UserError

if TYPE_CHECKING:
    from tbps.adaptation.captioning.describing import Captioned


def caption(
    folder: PathLike,
    out: PathLike,
    *,
    captioner: Captioner | PathLike = DEFAULT_CAPTIONER,
    per_image: int = CAPTIONS_EACH,
    **settings: Unpack[CaptionKeywords],
) -> "Captioned":
    """Describes the crops below a folder, as `tbps caption` does. After an interruption, the same call goes on.

    `captioner` names an image-to-text model, a CLIP or SigLIP model, or anything that `load_model` opens. It may also
    be an object of your own, with the `name`, `batch_size` and `describe` of a `Captioner`.
    """
    if not 1 <= per_image <= limits.CAPTIONS_AN_IMAGE:
        raise UserError(f"--per_image is {per_image}. Give a number from 1 to {limits.CAPTIONS_AN_IMAGE}.")
    given, out = check_keywords("caption", settings, CAPTION), Path(out)
    check_output(out)
    crops, journal = find_crops(Path(folder)), Journal(out)

    from tbps.adaptation.captioning.describing import describe_crops, write_captions
    from tbps.adaptation.captioning.loading import ENCODER_SETTINGS, load_captioner
    from tbps.models.placement import gpus_among
    from tbps.utils import distributed
    from tbps.utils.devices import choose_devices

    distributed.join(gpus_among(choose_devices(given.device, given.gpus)[:1]))
    with ExitStack() as stack:
        with distributed.shared_errors():
            model = load_captioner(captioner, settings) if isinstance(captioner, str | os.PathLike) else captioner
            if distributed.is_writer():
                makedir(journal.folder)
                stack.enter_context(exclusive(journal.folder))
                check_output(out)  # another process may have finished it meanwhile
                options = {"folder": str(crops.root.resolve()), "captioner": model.name, "per_image": per_image}
                journal.begin(options | given.model_dump(mode="json", include={"seed", *ENCODER_SETTINGS}))
        describe_crops(crops, model, journal, per_image, given.seed)
        with distributed.shared_errors():
            result = write_captions(crops, journal, model.name, out) if distributed.is_writer() else None
    return next(filter(None, distributed.gather_objects(result)))
