"""`tbps.export_model`"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from tbps.errors import UserError
from tbps.export_format import DESCRIPTION
from tbps.settings import overlay, validate
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.utils.directory import PathLike, makedir

FORMATS = ("bundle", "transformers", "onnx")


def export_model(
    model_path: PathLike | None, out: PathLike, *, format: str = "bundle", int8: bool = False, **settings: Any
) -> Path:
    """Writes a model into the new folder `out`, with its model card, as `tbps export` does.

    `model_path` is anything that `load_model` opens with PyTorch, or None with an untuned `backbone=`.
    """
    out = Path(out)
    if format not in FORMATS:
        raise UserError(f"There is no --format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    if int8 and format != "onnx":
        raise UserError("--int8 is for ONNX Runtime. Add --format onnx.")
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise UserError(f"--out {out} already holds something. Choose a new or empty folder.")
    load_plugins(plugin_names(settings.get("plugin", [])))
    validate(overlay({}, settings))

    from tbps.export.writing import write_export

    makedir(out.parent)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        makedir(folder := Path(scratch, "export"))
        write_export(model_path, folder, format, int8, settings)
        makedir(out)
        for file in sorted(folder.iterdir(), key=lambda file: file.name in (DESCRIPTION, "config.json")):
            shutil.move(file, out)  # the description goes last, since that makes the folder an export
    return out
