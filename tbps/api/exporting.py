"""`tbps.export_model`"""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbps.errors import UserError
from tbps.exports import DESCRIPTION, DIGESTS, Description
from tbps.reports.charts import validations
from tbps.reports.runs import saved_results
from tbps.results import Result
from tbps.run_folder import BEST
from tbps.settings import overlay, scoring_settings, validate
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.utils.directory import PathLike, makedir, write_text

if TYPE_CHECKING:
    from tbps.checkpoint import Checkpoint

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
    makedir(out.parent)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        makedir(folder := Path(scratch, "export"))
        _write(model_path, folder, format, int8, settings)
        makedir(out)
        for file in sorted(folder.iterdir(), key=lambda file: file.name in (DESCRIPTION, "config.json")):
            shutil.move(file, out)  # the description goes last, since that makes the folder an export
    return out


def _write(model_path: PathLike | None, folder: Path, form: str, int8: bool, flags: dict[str, Any]) -> None:
    from tbps.checkpoint import open_checkpoint
    from tbps.checkpoint.bundle import write_bundle_weights
    from tbps.datasets.digests import SeenImages, write_digests
    from tbps.encoder import make_encoder
    from tbps.export import graphs, transformers_folder
    from tbps.export.card import model_card
    from tbps.export.describing import describe
    from tbps.runtime.onnx_model import OnnxModel

    checkpoint = open_checkpoint(str(model_path)) if model_path else None
    settings = scoring_settings(flags, checkpoint.settings if checkpoint else None).replace(device="cpu")
    encoder = make_encoder(checkpoint, settings if form == "bundle" else settings.replace(precision="fp32"))
    description = describe(encoder, checkpoint, "onnx" if form == "onnx" else "bundle", int8)
    if form == "transformers":
        transformers_folder.refuse_unless_towers(encoder.model)
        transformers_folder.write_transformers_folder(encoder.model, description, folder)
    else:
        if form == "onnx":
            graphs.refuse_unless_one_vector(encoder.model)
            graphs.write_graphs(encoder, folder, int8)
        else:
            write_bundle_weights(encoder.model, folder)
        seen, images = (checkpoint.seen_images, checkpoint.images) if checkpoint else (SeenImages.none(), None)
        write_digests(folder / DIGESTS, seen, images)
        description.write(folder)
    if form == "onnx":
        graphs.check_graphs(encoder, OnnxModel(folder, Description.read(folder), str(folder)))
    write_text(folder / "README.md", model_card(description, form, _results(checkpoint) if checkpoint else []))


def _results(checkpoint: "Checkpoint") -> list[Result]:
    """This very model's validation result, and those that `test --json` wrote into its run's folder."""
    if not (state := checkpoint.training):
        return []
    found = [result for step, result in validations(state.history).items() if step == state.step]
    found += [validation["val"] for validation in state.current.validations if validation["step"] == state.step]
    folder = (
        checkpoint.path.parent.parent if checkpoint.path.parent.name == BEST.parent.name else checkpoint.path.parent
    )
    for _, result in saved_results(folder):
        same_run = result.get("run_id") == checkpoint.data.get("run_id")
        same_losses = bool(state.history) and result.get("training_loss") == state.history[-1]["loss"]
        if same_run and result.get("step", state.step if same_losses else None) == state.step:
            found.append(result)
    return found
