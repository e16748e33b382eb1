"""Opens the captioner that `--captioner` names."""

from collections.abc import Mapping
from pathlib import Path

from tbps.adaptation.captioning.attributes import AttributeCaptioner
from tbps.adaptation.captioning.captioner import Captioner
from tbps.adaptation.captioning.generative import GenerativeCaptioner
from tbps.inference.loading import open_model
from tbps.models import open_clip_towers
from tbps.models.export_format import DESCRIPTION, is_hub_id
from tbps.models.towers import KINDS
from tbps.settings import validate
from tbps.utils.devices import choose_devices
from tbps.utils.directory import PathLike, read_json
from tbps.utils.downloads import fetching, model_file
from tbps.utils.errors import UserError

# These do not concern a generative model.
ENCODER_SETTINGS = ("image_size", "image_positions", "flip_test", "tokenizer")


def load_captioner(name: PathLike, settings: Mapping[str, object]) -> Captioner:
    """A model that writes text, or else one that chooses between attributes."""
    given, kind = validate(settings), _transformers_kind(name := str(name))
    if kind and kind not in (*KINDS, open_clip_towers.KIND):
        if idle := [setting for setting in ENCODER_SETTINGS if setting in settings]:
            raise UserError(
                f"{name} writes its own text and sizes its own images, so --{idle[0]} does not apply. Drop it."
            )
        captioner: Captioner = GenerativeCaptioner(name, choose_devices(given.device, given.gpus)[0], given.precision)
    else:
        flags = {setting: value for setting, value in settings.items() if setting != "seed"}
        model = open_model(None, flags | {"backbone": name}) if kind else open_model(name, flags)
        captioner = AttributeCaptioner(
            model, f"attributes from {name if is_hub_id(name) else Path(name).resolve().name}"
        )
    if "batch_size" in settings:
        captioner.batch_size = given.batch_size
    return captioner


def _transformers_kind(name: str) -> str:
    """The type of a transformers model, or "open_clip". It is "" for a checkpoint, a run or an export."""
    fix = "Check --captioner: it is a hub id, a model's folder, or a run."
    if not is_hub_id(name) and not Path(name).exists():
        raise UserError(f"There is no {name}. {fix}")
    with fetching(name, fix):
        file = model_file(name, "config.json")
        config = read_json(file) if file and not file.with_name(DESCRIPTION).is_file() else {}
        kind = str(config.get("model_type", "")) if isinstance(config, dict) else ""
        return kind or (open_clip_towers.KIND if model_file(name, open_clip_towers.CONFIG) else "")
