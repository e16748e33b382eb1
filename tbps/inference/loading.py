"""`tbps.load_model`. It imports PyTorch only for a model that needs it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tbps.inference.onnx import OnnxModel, open_onnx
from tbps.inference.protocol import ModelRecord
from tbps.models.export_format import DESCRIPTION, is_hub_id
from tbps.settings.keywords import ModelKeywords
from tbps.settings.migrations import BEFORE_IT_EXISTED
from tbps.settings.scopes import check_keywords
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError

if TYPE_CHECKING:
    from tbps.inference.pytorch import Encoder


def load_model(path: PathLike | None = None, /, **settings: Unpack[ModelKeywords]) -> "Encoder | OnnxModel":
    """Opens a model for use. Any flag of `tbps index` that concerns the model is a keyword.

    `path` is a checkpoint, a run's folder, or an export's folder or hub id. Without it, `backbone=` names a model to
    use untuned. The result is an `Encoder`, or for an ONNX export an `OnnxModel`, which has the same methods.
    """
    check_keywords("load_model", settings)
    return open_model(path or settings.pop("model_path", None), settings)


def open_model(path: PathLike | None, settings: Mapping[str, object], *, lazily: bool = False) -> "Encoder | OnnxModel":
    """Opened `lazily`, a checkpoint's weights are read only as they are used, so its file must not be changed."""
    if exported := open_onnx(path, settings):
        return exported

    from tbps.inference.pytorch import open_encoder

    return open_encoder(path, settings, lazily=lazily)


def load_recorded(
    record: ModelRecord,
    place: PathLike | None,
    settings: Mapping[str, object],
    *,
    anew: bool = False,
    lazily: bool = False,
) -> "Encoder | OnnxModel":
    """An index's model, from `place` or else from where it came. `anew`, it is whatever model is there now."""
    ((kind, origin),) = (record.origin or {"model_path": ""}).items()
    kind = "backbone" if settings.get("backbone") else kind
    place, settings = place or origin, {name: settings[name] for name in settings.keys() - {"model_path", "backbone"}}
    if not place:
        raise UserError("The index was made with a model that had no file. Give that model with --model_path.")
    if kind == "model_path" and not Path(place).exists() and not is_hub_id(str(place)):
        raise UserError(
            f"The index's model, {place}, is not there. Give its new place with --model_path, or run `tbps index` "
            "with --new_model and another model."
        )
    is_export = Path(place, DESCRIPTION).is_file()
    # An ONNX export's own settings are fixed, and its fingerprint covers them.
    if (kind == "model_path" or is_export) and (exported := open_onnx(place, settings)):
        return exported
    is_backbone = kind == "backbone" and not Path(place).is_file() and not is_export
    if is_backbone or not anew:
        recorded = {name: value for name, value in record.settings.items() if name != "tokenizer" or not is_export}
        once_unrecorded = ("image_positions", "pixel_statistics", "check_outfits")
        unrecorded = {name: BEFORE_IT_EXISTED[name] for name in once_unrecorded}
        settings = (unrecorded if is_backbone else {}) | recorded | settings
    if is_backbone:
        return open_model(None, {**settings, "backbone": str(place)})
    return open_model(place, settings, lazily=lazily)


def load_for_update(
    record: ModelRecord, own_copy: Path | None, settings: ModelKeywords, *, anew: bool
) -> "Encoder | OnnxModel":
    """The model that `settings` name, or else the index's. `anew`, that is whatever lies now where it came from."""
    if not settings.get("model_path") and not settings.get("backbone"):
        return load_recorded(record, None if anew else own_copy, settings, anew=anew)
    if settings.get("backbone") and not anew:  # it keeps its size and positions
        return load_recorded(record, settings["backbone"], settings)
    return load_model(**settings)
