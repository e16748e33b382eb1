"""Takes `tbps distil` from a folder of crops to a run of the recipe `small`."""

import logging
from pathlib import Path

from tbps.adaptation.captioning.crops import find_crops
from tbps.adaptation.folder import LABELS, claim_folder
from tbps.adaptation.labels import write_labels
from tbps.adaptation.tracks import CropTrack
from tbps.models.placement import gpus_among, training_devices
from tbps.training.flags import training_settings
from tbps.training.session import run_training
from tbps.training.trainer import Callbacks
from tbps.utils import distributed, limits
from tbps.utils.aliases import Flags
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)


def distil_into(out: Path, source: Path, flags: Flags) -> None:
    """The same call goes on after an interruption."""
    crops = find_crops(source)
    if len(crops.names) > limits.DISTILLED_CROPS:
        raise UserError(f"{source} has more crops than the limit of {limits.DISTILLED_CROPS:,}. Give a part of it.")
    places = {"checkpoint_dir": out, "anno_dir": out / LABELS, "image_dir": crops.root}
    settings = training_settings(flags | places | {"recipe": "small", "resume": True})
    distributed.join(gpus_among(training_devices(settings)))
    with distributed.shared_errors():
        if distributed.is_writer():
            claim_folder(out, {"command": "distil", "source": str(source.resolve()), "init_from": settings.init_from})
    if not distributed.gather_objects((out / LABELS).exists())[0]:
        for message in crops.messages:
            log.warning("%s", message)
        write_labels(out / LABELS, crops.root, [CropTrack("", [name]) for name in crops.names], [], None, words=False)
    run_training(settings, Callbacks())
