"""`tbps.caption`. It checks what it can before PyTorch is imported, so that a mistake is reported at once."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbps import limits
from tbps.api.loading import load_model
from tbps.captioning.captioner import CAPTIONS_EACH, DEFAULT_CAPTIONER, Captioner
from tbps.captioning.crops import find_crops
from tbps.captioning.journal import Journal
from tbps.captioning.output import check_output
from tbps.errors import UserError
from tbps.exports import DESCRIPTION, is_hub_id
from tbps.settings import validate
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.utils.directory import PathLike, exclusive, makedir, read_json
from tbps.utils.downloads import download, fetching

if TYPE_CHECKING:
    from tbps.captioning.describing import Captioned

ENCODER_SETTINGS = (
    "image_size",
    "image_positions",
    "flip_test",
    "tokenizer",
)  # these do not concern a generative model


def caption(
    folder: PathLike,
    out: PathLike,
    *,
    captioner: Captioner | PathLike = DEFAULT_CAPTIONER,
    per_image: int = CAPTIONS_EACH,
    **settings: Any,
) -> "Captioned":
    """Describes the crops below a folder, as `tbps caption` does. After an interruption, the same call goes on.

    `captioner` names an image-to-text model, a CLIP or SigLIP model, or anything that `load_model` opens. It may also
    be an object of your own, with the `name`, `batch_size` and `describe` of a `Captioner`.
    """
    if not 1 <= per_image <= limits.CAPTIONS_AN_IMAGE:
        raise UserError(f"--per_image is {per_image}. Give a number from 1 to {limits.CAPTIONS_AN_IMAGE}.")
    load_plugins(plugin_names(settings.get("plugin", [])))
    given, out = validate(settings), Path(out)
    check_output(out)
    crops, journal = find_crops(Path(folder)), Journal(out)

    from tbps.captioning.describing import describe_crops, write_captions
    from tbps.training.placement import gpus_among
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


def load_captioner(name: PathLike, settings: dict[str, Any]) -> Captioner:
    """A model that writes text, or else one that chooses between attributes."""
    from tbps.captioning.attributes import AttributeCaptioner
    from tbps.captioning.generative import GenerativeCaptioner
    from tbps.models.towers import KINDS
    from tbps.utils.devices import choose_devices

    given, kind = validate(settings), _transformers_kind(name := str(name))
    if kind and kind not in KINDS:
        if idle := [setting for setting in ENCODER_SETTINGS if setting in settings]:
            raise UserError(
                f"{name} writes its own text and sizes its own images, so --{idle[0]} does not apply. Drop it."
            )
        captioner: Captioner = GenerativeCaptioner(name, choose_devices(given.device, given.gpus)[0], given.precision)
    else:
        flags = {setting: value for setting, value in settings.items() if setting != "seed"}
        model = load_model(backbone=name, **flags) if kind else load_model(name, **flags)
        captioner = AttributeCaptioner(
            model, f"attributes from {name if is_hub_id(name) else Path(name).resolve().name}"
        )
    if "batch_size" in settings:
        captioner.batch_size = given.batch_size
    return captioner


def _transformers_kind(name: str) -> str:
    """The type of a transformers model, or "" for a checkpoint, a run or an export."""
    file, fix = Path(name, "config.json"), "Check --captioner: it is a hub id, a model's folder, or a run."
    if is_hub_id(name):
        from huggingface_hub.errors import RemoteEntryNotFoundError

        with fetching(name, fix):
            try:
                file = download(name, "config.json")[0]
            except RemoteEntryNotFoundError:  # it may be an export
                return ""
    elif not Path(name).exists():
        raise UserError(f"There is no {name}. {fix}")
    if not file.is_file() or file.with_name(DESCRIPTION).is_file():
        return ""
    config = read_json(file)
    return str(config.get("model_type", "")) if isinstance(config, dict) else ""
