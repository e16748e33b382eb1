"""The model card of an export."""

import re
from collections.abc import Sequence

from tbps.evaluation.results import SELECTIONS, how_scored, seen_warning, split_title, with_interval
from tbps.inference.export.transformers_folder import HUB_CAPTIONS
from tbps.models.export_format import Description
from tbps.models.hubness import NEAREST
from tbps.utils.results import Result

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


def model_card(description: Description, form: str, results: Sequence[Result]) -> str:
    """The README.md of an export in this `form`. `results` are the scores of the model that it was made from."""
    settings, origin = description.settings, description.origin
    trained = f"Trained by {origin.written_by} with the method `{_text(settings['method'])}`"
    trained += f", on {_text(origin.trained_on)}." if origin.trained_on else ", on data that its file does not name."
    sections = [
        "---\ntags:\n- text-based-person-search\n- tbps\n---",
        "# A model for text-based person search",
        "It ranks cropped photos of pedestrians for an English sentence that describes one. "
        + ("It is its base model, untuned." if origin.selected_on == "untuned" else trained),
        f"## Base models\n\n{_base_models(description)}",
        f"## Scores\n\n{_scores(description, results)}",
        f"## Use\n\n{_usage(description, form)}",
        LIMITS,
    ]
    if form != "transformers" and origin.trained_on:
        sections.append(
            "`training_digests.npz` holds a hash of each training image, so that tbps can say when a score was made "
            "on one of them. It holds no picture, but someone who has a file can tell whether it was trained on."
        )
    return "\n\n".join(sections) + "\n"


def _text(text: str) -> str:
    """A user's name for something, so that Markdown shows it as it is."""
    return re.sub(r"([\\`*|<>&~\[\]]|\b_|_\b)", r"\\\1", text if text.isprintable() else ascii(text))


def _base_models(description: Description) -> str:
    settings = description.settings
    names = [settings["backbone"] or settings["language_model"], *description.parts.get("revisions", {})]
    lines = []
    for name in dict.fromkeys(name.partition("@")[0] for name in names if name != "bilstm"):
        licence = next((licence for prefix, licence in LICENCES.items() if name.startswith(prefix)), None)
        lines.append(f"- {_text(name)}: {f'{licence} licence' if licence else 'see its own page for its licence'}")
    if not settings["backbone"] and not any(name.startswith("timm/") for name in names):
        start = (
            "any pretrained weights have a licence of their own" if settings["pretrained"] else "from random weights"
        )
        lines.append(f"- {settings['image_model']}: {start}")
    return "\n".join(lines)


def _scores(description: Description, results: Sequence[Result]) -> str:
    selected = f"The checkpoint: {SELECTIONS[description.origin.selected_on]}."
    if not results:
        return f"No scores were recorded for this model. {selected}"
    lines = ["| Scored on | Rank-1 | mAP | Scored with |", "|---|---|---|---|"]
    for result in results:
        is_named = "tested_on" in result or "validated_on" in result
        where = split_title(result) if is_named else f"{description.origin.trained_on} {split_title(result)}"
        if warning := seen_warning(result):
            where += f" ({warning})"
        scores = " | ".join(with_interval(result, "t2i", metric) for metric in ("rank1", "mAP"))
        lines.append(f"| {_text(where)} | {scores} | {_text(how_scored(result))} |")
    note = " They are the original model's, from before it was quantised to int8." if description.int8 else ""
    return "\n".join([f"Text to image, in percent, with 95% intervals.{note} {selected}", "", *lines])


def _usage(description: Description, form: str) -> str:
    preparation = description.preparation
    height, width = preparation.image_size
    if form != "transformers":
        return USE_WITH_TBPS + (
            "\n" + GRAPHS.format(height=height, width=width, length=preparation.length) if form == "onnx" else ""
        )
    weight = float(description.settings.get("hub_weight", 0))
    takes_any_size = '"model_type": "siglip2"' in description.parts["config"]
    return USE_WITH_TRANSFORMERS.format(
        height=height,
        width=width,
        resample=preparation.resample,
        interpolate="" if takes_any_size else ", interpolate_pos_encoding=True",
        note="" if takes_any_size else " `interpolate_pos_encoding=True` is needed at this image size.",
        mirror=MIRROR if description.settings["flip_test"] else "",
        score=LESS_HUBNESS.format(file=HUB_CAPTIONS, nearest=NEAREST, weight=weight) if weight else COSINES,
    )
