"""`tbps.export_model`"""

from pathlib import Path
from typing import Literal, Unpack

from tbps.models.export_format import UNFINISHED
from tbps.settings.keywords import ModelKeywords
from tbps.settings.scopes import check_keywords
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError, require

FORMATS = ("bundle", "transformers", "onnx")


def export_model(
    path: PathLike | None = None,
    /,
    out: PathLike = "",
    *,
    format: Literal["bundle", "transformers", "onnx"] = "bundle",
    int8: bool = False,
    **settings: Unpack[ModelKeywords],
) -> Path:
    """Writes a model into the new folder `out`, with its model card, as `tbps export` does.

    `path` is anything that `load_model` opens with PyTorch, or None with an untuned `backbone=`.
    """
    out = Path(out)
    if format not in FORMATS:
        raise UserError(f"There is no --format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    if int8 and format != "onnx":
        raise UserError("--int8 is for ONNX Runtime. Add --format onnx.")
    if out.is_file() or (out.is_dir() and any(path.name != UNFINISHED for path in out.iterdir())):
        raise UserError(f"--out {out} already holds something. Choose a new or empty folder.")
    model_path = settings.pop("model_path", path)
    check_keywords("export_model", settings)
    if format == "onnx":
        require("Exporting to ONNX", "onnx", "onnx_ir", "onnxruntime", "onnxscript")

    from tbps.inference.export.writing import write_export

    write_export(model_path, out, format, int8, dict(settings))
    return out
