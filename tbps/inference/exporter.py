"""Writes a model as a bundle, for ONNX Runtime or for transformers, together with its model card."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from jinja2 import Environment, PackageLoader
from safetensors import SafetensorError

from tbps.datasets.seen import SeenImages, write_digests
from tbps.evaluation import results
from tbps.evaluation.comparison import as_markdown
from tbps.evaluation.runs import run_folder_of, saved_results
from tbps.inference.api import open_model
from tbps.inference.export_transformers import HUB_CAPTIONS, write_transformers_folder
from tbps.inference.pytorch import TorchEncoder
from tbps.models.checkpoint import Checkpoint, open_checkpoint, selection, write_bundle_weights
from tbps.models.export_format import DESCRIPTION, DIGESTS, UNFINISHED, ExportInfo, Provenance
from tbps.models.hubness import NEAREST
from tbps.models.model import method_class
from tbps.models.pretrained import PartsRecord
from tbps.settings import ENTRIES
from tbps.utils import PathLike, Result, UserError, exclusive, first_line, log, write_text


def write_export(model_path: PathLike | None, out: Path, form: str, int8: bool, flags: Mapping[str, object]) -> None:
    """Fills the new or empty folder `out`. With no `model_path`, the flags name an untuned backbone."""
    is_new = not out.exists()
    lock = exclusive(out / UNFINISHED, wait=False)  # outside `try`, whose clean-up would delete another export's work
    folder = out / UNFINISHED / "files"
    try:
        with lock:
            if (out / "README.md").exists():
                raise UserError(f"Another export has just filled --out {out}. Choose a new or empty folder.")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _write_files(open_checkpoint(str(model_path)) if model_path else None, folder, form, int8, flags)
            for file in sorted(folder.iterdir(), key=lambda file: file.name in (DESCRIPTION, "config.json")):
                shutil.move(file, out)  # the description goes last, since that makes the folder an export
    except (OSError, SafetensorError) as error:
        cause = first_line(error).rpartition("error: ")[2]
        raise UserError(f"Cannot write {out}: {cause}. Free some space or choose another place.") from None
    finally:
        shutil.rmtree(out / UNFINISHED, ignore_errors=True)
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _write_files(
    checkpoint: Checkpoint | None, folder: Path, form: str, int8: bool, flags: Mapping[str, object]
) -> None:
    precision = {} if form == "bundle" else {"precision": "fp32"}
    path = checkpoint.path if checkpoint else None
    scores = _scores(checkpoint)
    if form == "transformers" and checkpoint:
        for weight in filter(checkpoint.settings.get, method_class(checkpoint.settings["method"]).head_weights):
            log.warning("transformers leaves out the head of --%s. A bundle or an ONNX export ranks better", weight)
            flags = {**flags, weight: 0}
            scores = []  # they were measured with the head
    encoder = open_model(path, {**flags, "device": "cpu", **precision}, checkpoint=checkpoint)
    assert isinstance(encoder, TorchEncoder)  # an ONNX export does not open as a checkpoint
    info = encoder.export_info(encoder.record(), _provenance(checkpoint))
    if form != "transformers":
        seen = checkpoint.seen_images if checkpoint else SeenImages.none()
        write_digests(folder / DIGESTS, seen, checkpoint.images if checkpoint else None)

    if form == "transformers":
        write_transformers_folder(encoder.model, cast(PartsRecord, info.parts), folder)
    elif form == "bundle":
        write_bundle_weights(encoder.model, folder)
        info.write(folder)
    else:
        from tbps.inference.export_onnx import write_onnx  # slow to import

        info = info.model_copy(update={"format": "onnx", "int8": int8})
        write_onnx(encoder, info, folder)
    write_text(folder / "README.md", model_card(info, form, scores))


def _provenance(checkpoint: Checkpoint | None) -> Provenance:
    if not checkpoint:
        return Provenance(selected_on="untuned", seen_completely=True)
    return Provenance(
        written_by=checkpoint.written_by,
        trained_on=checkpoint.data.get("name"),
        selected_on=selection(checkpoint),
        epoch=checkpoint.epoch if checkpoint.epoch >= 0 else None,
        made_splits=checkpoint.data.get("made", []),
        seen_completely=checkpoint.seen_images.complete,
    )


def _scores(checkpoint: Checkpoint | None) -> list[Result]:
    """Finds this very model's validation result, and those that `test` wrote into its run's folder."""
    if not checkpoint or not (state := checkpoint.training):
        return []
    found = [result for step, result in results.validations(state.history).items() if step == state.step]
    found += [validation["val"] for validation in state.current.validations if validation["step"] == state.step]
    for _, result in saved_results(run_folder_of(checkpoint.path)):
        same_run = result.get("run_id") == checkpoint.data.get("run_id")
        same_losses = bool(state.history) and result.get("training_loss") == state.history[-1]["loss"]
        if same_run and result.get("step", state.step if same_losses else None) == state.step:
            found.append(result)
    return found


def model_card(info: ExportInfo, form: str, scores: Sequence[Result]) -> str:
    """Gives the README.md of an export in this `form`. The `scores` are those of the model that it was made from."""
    names = [info.settings["backbone"] or info.settings["language_model"], *info.parts.get("revisions", {})]
    templates = Environment(loader=PackageLoader("tbps", "inference"), trim_blocks=True)
    templates.filters["text"] = as_markdown
    return templates.get_template("model_card.md.jinja").render(
        info=info,
        form=form,
        scores=scores,
        base_models=list(dict.fromkeys(name.partition("@")[0] for name in names if name != "bilstm")),
        method=ENTRIES[f"method {info.settings['method']}"],
        hub_captions=HUB_CAPTIONS,
        nearest=NEAREST,
        results=results,  # the card words its scores as the log does
    )
