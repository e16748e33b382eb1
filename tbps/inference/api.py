"""`tbps.load_model` and `tbps.export_model`. PyTorch is imported only for a model that needs it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from tbps.inference.encoder import ModelRecord
from tbps.inference.onnx import CHOSEN_AT_USE, OnnxEncoder
from tbps.models.export_format import DESCRIPTION, UNFINISHED, ExportInfo, find_export, is_hub_id, recorded_place
from tbps.settings import OLD_INDEX_DEFAULTS, load_named_plugins
from tbps.settings.scopes import check_keywords
from tbps.utils import PathLike, UserError

if TYPE_CHECKING:
    from tbps.inference.pytorch import TorchEncoder
    from tbps.models.checkpoint import Checkpoint

ExportFormat = Literal["bundle", "transformers", "onnx"]


def load_model(path: PathLike | None = None, /, **settings: Any) -> "TorchEncoder | OnnxEncoder":
    """Opens a model for use. Any flag of `tbps index` that concerns the model is a keyword.

    `path` is a checkpoint, a run's folder, or an export's folder or hub id. Without it, `backbone=` names a model to
    use untuned. The result is a `TorchEncoder`, or for an ONNX export an `OnnxEncoder`, which has the same methods.
    """
    check_keywords("load_model", settings)
    return open_model(path or settings.pop("model_path", None), settings)


def open_model(
    path: PathLike | None,
    settings: Mapping[str, object],
    *,
    defaults: Mapping[str, object] | None = None,
    checkpoint: "Checkpoint | None" = None,
) -> "TorchEncoder | OnnxEncoder":
    """Opens the model at `path`, or else the untuned backbone that the `settings` name. Every model is opened here.

    `defaults` fill the gaps in `settings`, except those that an ONNX export fixes. `checkpoint` is the one at
    `path`, if the caller has read it already.
    """
    folder = find_export(path) if path else None
    if path and folder and (info := ExportInfo.read(folder)).format == "onnx":
        not_fixed = {name: value for name, value in (defaults or {}).items() if name in CHOSEN_AT_USE}
        return OnnxEncoder(folder, info, {**not_fixed, **settings}, {"model_path": recorded_place(path, folder)})

    from tbps.inference.pytorch import TorchEncoder
    from tbps.models.checkpoint import open_checkpoint

    settings = {**(defaults or {}), **settings}
    load_named_plugins(settings)  # a plug-in's method may be the one that knows the file
    if path and not checkpoint:
        checkpoint = open_checkpoint(str(folder or path))
    return TorchEncoder.build(checkpoint, settings, str(path))


def load_recorded(
    record: ModelRecord, place: PathLike | None, settings: Mapping[str, object], *, anew: bool = False
) -> "TorchEncoder | OnnxEncoder":
    """Opens an index's model with its recorded settings, from `place` or else from where it came.

    With `anew`, it is whatever model is there now, and a checkpoint brings its own settings.
    """
    names_backbone = "backbone" in record.origin or bool(settings.get("backbone"))
    settings = {name: value for name, value in settings.items() if name not in ("model_path", "backbone")}
    place = place or next(iter(record.origin.values()), "")
    if not place:
        raise UserError("The index was made with a model that had no file. Give that model with --model_path.")
    if not names_backbone and not Path(place).exists() and not is_hub_id(str(place)):
        raise UserError(
            f"The index's model, {place}, is not there. Give its new place with --model_path, or run `tbps index` "
            "with --new_model and another model."
        )
    is_export = Path(place, DESCRIPTION).is_file()  # which holds its own tokenizer
    recorded = {name: value for name, value in record.settings.items() if name != "tokenizer" or not is_export}
    if names_backbone and not is_export and not Path(place).is_file():
        return open_model(None, {**settings, "backbone": str(place)}, defaults=OLD_INDEX_DEFAULTS | recorded)
    return open_model(place, settings, defaults=None if anew else recorded)


def export_model(
    path: PathLike | None = None,
    /,
    out: PathLike = "",
    *,
    format: ExportFormat = "bundle",
    int8: bool = False,
    **settings: Any,
) -> Path:
    """Writes a model into the new folder `out`, with its model card, as `tbps export` does.

    `path` is anything that `load_model` opens with PyTorch, or None with an untuned `backbone=`.
    """
    out = Path(out)
    if format not in get_args(ExportFormat):
        raise UserError(f"There is no --format {format!r}. Choose one of: {', '.join(get_args(ExportFormat))}.")
    if int8 and format != "onnx":
        raise UserError("--int8 is for ONNX Runtime. Add --format onnx.")
    if out.is_file() or (out.is_dir() and any(path.name != UNFINISHED for path in out.iterdir())):
        raise UserError(f"--out {out} already holds something. Choose a new or empty folder.")
    model_path = settings.pop("model_path", path)
    check_keywords("export_model", settings)

    from tbps.inference.exporter import write_export

    write_export(model_path, out, format, int8, settings)
    return out
