"""Writes a model as a bundle, for ONNX Runtime or for transformers, together with its model card."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from safetensors import SafetensorError

from tbps.datasets.scan import SeenImages, write_digests
from tbps.evaluation.compare import as_markdown
from tbps.evaluation.results import SELECTIONS, how_scored, seen_warning, split_title, validations, with_interval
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
from tbps.utils import PathLike, Result, UserError, first_line, log, makedir, write_text

# As the publishers' model pages or repositories state them.
LICENCES = {
    "google/siglip": "Apache-2.0",
    "google-bert/": "Apache-2.0",
    "sentence-transformers/all-MiniLM": "Apache-2.0",
    "openai/clip": "MIT",
    "timm/resnet18.a1": "Apache-2.0",
    "timm/resnet50.a1": "Apache-2.0",
    "timm/resnet18.tv": "BSD-3-Clause",
    "timm/resnet50.tv": "BSD-3-Clause",
}
USE_WITH_TBPS = """```sh
tbps index CROPS --model_path THIS_FOLDER --out INDEX
tbps search INDEX "a woman in a red coat"
```"""
GRAPHS = """
The graphs also run without tbps. `image.onnx` takes `pixels`, 8-bit RGB of shape [batch, 3, {height}, {width}].
`text.onnx` takes `tokens` of shape [batch, {length}], and each caption's `length`. Both give unit vectors, whose dot
product is the score. `tbps.json` says how the inputs are prepared."""
USE_WITH_TRANSFORMERS = """```python
import numpy
import torch
from transformers import AutoModel, AutoProcessor
from transformers.utils import cached_file


def score(folder, texts, images):
    \"""[texts, images], for sentences and PIL images. Higher is a better match.\"""
    model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    images = [image.convert("RGB").resize(({width}, {height}), {resample}) for image in images]
    tokens = processor.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")

    def encode(images):
        pixels = processor.image_processor(images, return_tensors="pt")
        return model.get_image_features(**pixels{interpolate}).pooler_output

    with torch.no_grad():
        text, image = model.get_text_features(**tokens).pooler_output, encode(images){mirror}
    text, image = torch.nn.functional.normalize(text), torch.nn.functional.normalize(image)
{score}
```

Pad the text as shown.{note} Rank by these scores: the model's logit scale and bias are those of its base model."""
COSINES = "    return text @ image.T"
LESS_HUBNESS = """    # An image that suits most of the training captions is marked down.
    captions = torch.from_numpy(numpy.load(cached_file(folder, "{file}")))
    hubness = (image @ captions.T).topk({nearest}).values.mean(1)
    return (text @ image.T - {weight} * hubness) / ((1 + {weight}**2) * (1 + hubness**2)).sqrt()"""
MIRROR = "\n        image += encode([one.transpose(0) for one in images])  # and the mirror images, as it was scored"
LIMITS = """## Limits of use

A match is a lead, not an identification. The model compares clothing and outline with a sentence, and it always returns
its closest images, also when the person is not among them. A score is not a probability. Errors are not spread evenly
over people or cameras, so measure it on your own. A person must check each match before anything is done about it.

Pictures of people are personal data. Do not use this model to follow individuals, or to single people out by ethnicity,
religion or the like. The terms of the training data and of the base models also apply to this model."""


def write_export(model_path: PathLike | None, out: Path, form: str, int8: bool, flags: Mapping[str, object]) -> None:
    """Fills the new or empty folder `out`. With no `model_path`, the flags name an untuned backbone."""
    is_new = not out.exists()
    folder = out / UNFINISHED
    shutil.rmtree(folder, ignore_errors=True)
    makedir(folder)
    try:
        _write_files(open_checkpoint(str(model_path)) if model_path else None, folder, form, int8, flags)
        for file in sorted(folder.iterdir(), key=lambda file: file.name in (DESCRIPTION, "config.json")):
            shutil.move(file, out)  # the description goes last, since that makes the folder an export
    except (OSError, SafetensorError) as error:
        cause = first_line(error).rpartition("error: ")[2]
        raise UserError(f"Cannot write {out}: {cause}. Free some space or choose another place.") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _write_files(
    checkpoint: Checkpoint | None, folder: Path, form: str, int8: bool, flags: Mapping[str, object]
) -> None:
    precision = {} if form == "bundle" else {"precision": "fp32"}
    path = checkpoint.path if checkpoint else None
    results = _results(checkpoint)
    if form == "transformers" and checkpoint:
        for weight in filter(checkpoint.settings.get, method_class(checkpoint.settings["method"]).head_weights):
            log.warning("transformers leaves out the head of --%s. A bundle or an ONNX export ranks better", weight)
            flags = {**flags, weight: 0}
            results = []  # they were scored with the head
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
        from tbps.inference.export_onnx import write_onnx  # it needs an extra

        info = info.model_copy(update={"format": "onnx", "int8": int8})
        write_onnx(encoder, info, folder)
    write_text(folder / "README.md", model_card(info, form, results))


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


def _results(checkpoint: Checkpoint | None) -> list[Result]:
    """Finds this very model's validation result, and those that `test --json` wrote into its run's folder."""
    if not checkpoint or not (state := checkpoint.training):
        return []
    found = [result for step, result in validations(state.history).items() if step == state.step]
    found += [validation["val"] for validation in state.current.validations if validation["step"] == state.step]
    for _, result in saved_results(run_folder_of(checkpoint.path)):
        same_run = result.get("run_id") == checkpoint.data.get("run_id")
        same_losses = bool(state.history) and result.get("training_loss") == state.history[-1]["loss"]
        if same_run and result.get("step", state.step if same_losses else None) == state.step:
            found.append(result)
    return found


def model_card(info: ExportInfo, form: str, results: Sequence[Result]) -> str:
    """Gives the README.md of an export in this `form`. `results` are those of the model that it was made from."""
    origin = info.origin
    data = as_markdown(origin.trained_on or "data that its file does not name")
    trained = f"Trained by {origin.written_by} with the method `{as_markdown(info.settings['method'])}`, on {data}."
    sections = [
        "---\ntags:\n- text-based-person-search\n- tbps\n---",
        "# A model for text-based person search",
        "It ranks cropped photos of pedestrians for an English sentence that describes one. "
        + ("It is its base model, untuned." if origin.selected_on == "untuned" else trained),
        f"## Base models\n\n{_base_models(info)}",
        f"## Scores\n\n{_scores(info, results)}",
        f"## Use\n\n{_usage(info, form)}",
        LIMITS,
    ]
    if form != "transformers" and origin.trained_on:
        sections.append(
            "`training_digests.npz` holds a hash of each training image, so that tbps can say when a score was made "
            "on one of them. It holds no picture, but someone who has a file can tell whether it was trained on."
        )
    return "\n\n".join(sections) + "\n"


def _base_models(info: ExportInfo) -> str:
    settings = info.settings
    names = [settings["backbone"] or settings["language_model"], *info.parts.get("revisions", {})]
    lines = []
    for name in dict.fromkeys(name.partition("@")[0] for name in names if name != "bilstm"):
        licence = next((licence for prefix, licence in LICENCES.items() if name.startswith(prefix)), None)
        lines.append(f"- {as_markdown(name)}: {licence or 'see its own page for its'} licence")
    if not settings["backbone"] and not any(name.startswith("timm/") for name in names):
        pretrained = "any pretrained weights have a licence of their own"
        lines.append(f"- {settings['image_model']}: {pretrained if settings['pretrained'] else 'from random weights'}")
    return "\n".join(lines)


def _scores(info: ExportInfo, results: Sequence[Result]) -> str:
    selected = f"The checkpoint: {SELECTIONS[info.origin.selected_on]}."
    if not results:
        return f"No scores were recorded for this model. {selected}"
    lines = ["| Scored on | Rank-1 | mAP | Scored with |", "|---|---|---|---|"]
    for result in results:
        is_named = "tested_on" in result or "validated_on" in result
        where = split_title(result) if is_named else f"{info.origin.trained_on} {split_title(result)}"
        if warning := seen_warning(result):
            where += f" ({warning})"
        scores = " | ".join(with_interval(result, "t2i", metric) for metric in ("rank1", "mAP"))
        lines.append(f"| {as_markdown(where)} | {scores} | {as_markdown(how_scored(result))} |")
    note = " They are the original model's, from before it was quantised to int8." if info.int8 else ""
    return "\n".join([f"Text to image, in percent, with 95% intervals.{note} {selected}", "", *lines])


def _usage(info: ExportInfo, form: str) -> str:
    preparation = info.preparation
    height, width = preparation.image_size
    if form == "bundle":
        method = ENTRIES[f"method {info.settings['method']}"]
        needs = f"\n\nIts method comes from the plug-in `{method.module}`. Give each command that file with `--plugin`."
        return USE_WITH_TBPS + (needs if method.from_plugin else "")
    if form == "onnx":
        return USE_WITH_TBPS + "\n" + GRAPHS.format(height=height, width=width, length=preparation.length)
    weight = float(info.settings.get("hub_weight", 0))
    takes_any_size = '"model_type": "siglip2"' in info.parts["config"]
    return USE_WITH_TRANSFORMERS.format(
        height=height,
        width=width,
        resample=preparation.resample,
        interpolate="" if takes_any_size else ", interpolate_pos_encoding=True",
        note="" if takes_any_size else " `interpolate_pos_encoding=True` is needed at this image size.",
        mirror=MIRROR if info.settings["flip_test"] else "",
        score=LESS_HUBNESS.format(file=HUB_CAPTIONS, nearest=NEAREST, weight=weight) if weight else COSINES,
    )
