"""Writes a model in one of the three formats, with its model card."""

import shutil
from pathlib import Path

from safetensors import SafetensorError

from tbps.datasets.digests import SeenImages, write_digests
from tbps.evaluation.reports.charts import validations
from tbps.evaluation.reports.runs import saved_results
from tbps.inference.describing import describe, origin_of
from tbps.inference.export import transformers_folder
from tbps.inference.export.card import model_card
from tbps.inference.onnx import OnnxModel
from tbps.inference.pytorch import make_encoder
from tbps.models.checkpoint import Checkpoint, open_checkpoint
from tbps.models.checkpoint.bundle import write_bundle_weights
from tbps.models.export_format import DESCRIPTION, DIGESTS, UNFINISHED, Description
from tbps.models.run_folder import BEST
from tbps.settings import scoring_settings
from tbps.utils.aliases import Flags
from tbps.utils.directory import PathLike, makedir, write_text
from tbps.utils.errors import UserError, first_line
from tbps.utils.results import Result


def write_export(model_path: PathLike | None, out: Path, form: str, int8: bool, flags: Flags) -> None:
    """Fills the new or empty folder `out`. With no `model_path`, the flags name an untuned backbone."""
    folder, is_new = out / UNFINISHED, not out.exists()
    shutil.rmtree(folder, ignore_errors=True)
    makedir(folder)
    try:
        _write(model_path, folder, form, int8, flags)
        for file in sorted(folder.iterdir(), key=lambda file: file.name in (DESCRIPTION, "config.json")):
            shutil.move(file, out)  # the description goes last, since that makes the folder an export
    except (OSError, SafetensorError) as error:
        cause = first_line(error).rpartition("error: ")[2]
        raise UserError(f"Cannot write {out}: {cause}. Free some space or choose another place.") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _write(model_path: PathLike | None, folder: Path, form: str, int8: bool, flags: Flags) -> None:
    checkpoint = open_checkpoint(str(model_path)) if model_path else None
    settings = scoring_settings(flags, checkpoint.settings if checkpoint else None).replace(device="cpu")
    encoder = make_encoder(checkpoint, settings if form == "bundle" else settings.replace(precision="fp32"))
    description = describe(
        encoder.model, encoder.record(), origin_of(checkpoint), "onnx" if form == "onnx" else "bundle", int8
    )
    if form == "transformers":
        transformers_folder.refuse_unless_towers(encoder.model)
        transformers_folder.write_transformers_folder(encoder.model, description, folder)
    else:
        if form == "onnx":
            from tbps.inference.export import graphs  # it needs an extra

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


def _results(checkpoint: Checkpoint) -> list[Result]:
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
