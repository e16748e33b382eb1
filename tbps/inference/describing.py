"""Describes a model for an export, with nothing of the machine that it was trained on."""

import json
from pathlib import Path, PureWindowsPath
from typing import Literal

from tbps.inference.protocol import ModelRecord
from tbps.models.checkpoint import Checkpoint, selection
from tbps.models.export_format import Description, Origin, Preparation, is_hub_id
from tbps.models.model import Model
from tbps.settings import ABOUT
from tbps.utils.aliases import Plain
from tbps.utils.devices import device_of
from tbps.utils.environment import environment

UNKNOWN = Origin(
    written_by="tbps", trained_on=None, selected_on="unknown", epoch=None, made_splits=[], seen_completely=False
)


def origin_of(checkpoint: Checkpoint | None) -> Origin:
    """Where the checkpoint's model came from. None stands for an untuned backbone."""
    if not checkpoint:
        return UNKNOWN.model_copy(update={"selected_on": "untuned", "seen_completely": True})
    return Origin(
        written_by=checkpoint.written_by,
        trained_on=checkpoint.data.get("name"),
        selected_on=selection(checkpoint),
        epoch=checkpoint.epoch if checkpoint.epoch >= 0 else None,
        made_splits=checkpoint.data.get("made", []),
        seen_completely=checkpoint.seen_images.complete,
    )


def describe(
    model: Model, record: ModelRecord, origin: Origin, form: Literal["bundle", "onnx"] = "bundle", int8: bool = False
) -> Description:
    """The content of an export's tbps.json."""
    inputs = model.inputs
    # The free settings are those that say where the data lay, and how the machine was used.
    settings = {
        name: value
        for name, value in model.settings.stored().items()
        if name not in ABOUT or not ABOUT[name].free or ABOUT[name].scores or name == "from_plugins"
    }
    revisions = model.parts.get("revisions", {})
    for name in ("backbone", "language_model"):
        settings[name] = _public_name(settings[name], revisions)
    parts: Plain = dict(model.parts)
    if "config" in parts:
        config = json.loads(
            parts["config"], object_hook=lambda values: {k: v for k, v in values.items() if k != "_name_or_path"}
        )
        parts["config"] = json.dumps(config)
    return Description(
        format=form,
        versions={name: value for name, value in environment(device_of(model)).items() if name != "device"},
        origin=origin,
        settings=settings,
        parts=parts,
        fingerprint=record.fingerprint,
        tokenizer_digest=record.tokenizer or "",
        preparation=Preparation.model_validate(
            {
                "image_size": model.settings.image_size,
                "resample": int(inputs.resample),
                "length": inputs.length,
                "keeps_end_token": inputs.keeps_end_token,
                "drops_punctuation": inputs.drops_punctuation,
            }
        ),
        width=record.shapes["embedding"][0],
        int8=int8,
    )


def _public_name(name: str, revisions: dict[str, str]) -> str:
    """A hub id stays as it is. Of a folder, only the last part is kept."""
    is_folder = name.partition("@")[0] not in revisions and (Path(name).exists() or not is_hub_id(name))
    return PureWindowsPath(name).name if is_folder else name  # that class knows both kinds of slash
