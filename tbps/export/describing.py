"""Describes a model for an export, with nothing of the machine that it was trained on."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from tbps.checkpoint import Checkpoint, selection
from tbps.encoders.pytorch import Encoder
from tbps.export_format import Description, Origin, Preparation, is_hub_id
from tbps.settings import ABOUT
from tbps.utils.environment import environment


def describe(
    encoder: Encoder, checkpoint: Checkpoint | None, form: Literal["bundle", "onnx"], int8: bool
) -> Description:
    """The description of the checkpoint's model, or with None of an untuned backbone."""
    model, inputs = encoder.model, encoder.model.inputs
    # The free settings are those that say where the data lay, and how the machine was used.
    settings = {
        name: value
        for name, value in model.settings.stored().items()
        if name not in ABOUT or not ABOUT[name].free or ABOUT[name].scores or name == "from_plugins"
    }
    revisions = model.parts.get("revisions", {})
    for name in ("backbone", "language_model"):
        settings[name] = _public_name(settings[name], revisions)
    parts: dict[str, Any] = dict(model.parts)
    if "config" in parts:
        config = json.loads(
            parts["config"], object_hook=lambda values: {k: v for k, v in values.items() if k != "_name_or_path"}
        )
        parts["config"] = json.dumps(config)
    origin = Origin(
        written_by="tbps", trained_on=None, selected_on="untuned", epoch=None, made_splits=[], seen_completely=True
    )
    if checkpoint:
        origin = Origin(
            written_by=checkpoint.written_by,
            trained_on=checkpoint.data.get("name"),
            selected_on=selection(checkpoint),
            epoch=checkpoint.epoch if checkpoint.epoch >= 0 else None,
            made_splits=checkpoint.data.get("made", []),
            seen_completely=checkpoint.seen_images.complete,
        )
    return Description(
        format=form,
        versions={name: value for name, value in environment(encoder.device).items() if name != "device"},
        origin=origin,
        settings=settings,
        parts=parts,
        fingerprint=encoder.fingerprint(),
        tokenizer_digest=encoder.tokenizer_digest(),
        preparation=Preparation.model_validate(
            {
                "image_size": model.settings.image_size,
                "resample": int(inputs.resample),
                "length": inputs.length,
                "keeps_end_token": inputs.keeps_end_token,
                "drops_punctuation": inputs.drops_punctuation,
            }
        ),
        width=encoder.image_shapes()["embedding"][0],
        int8=int8,
    )


def _public_name(name: str, revisions: dict[str, str]) -> str:
    """A hub id stays as it is. Of a folder, only the last part is kept."""
    is_folder = name.partition("@")[0] not in revisions and (Path(name).exists() or not is_hub_id(name))
    return PureWindowsPath(name).name if is_folder else name  # that class knows both kinds of slash
