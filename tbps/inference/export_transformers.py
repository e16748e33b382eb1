"""Writes a model whose score is its towers' cosine as a folder that transformers opens by itself."""

from pathlib import Path
from types import ModuleType

import numpy as np
import tokenizers
import torch
from tokenizers import normalizers
from torch import Tensor, nn

from tbps.methods.phrases import PhraseModel
from tbps.models.dual_encoder import DualEncoder
from tbps.models.model import Model
from tbps.models.pretrained import PartsRecord, PretrainedParts, quiet_transformers
from tbps.models.tokenizer import DROPPED_PUNCTUATION
from tbps.models.towers import KINDS, ImageTower, TextTower
from tbps.utils import UserError

SCORING_METHODS = ("image_features", "text_features", "index_image", "index_text", "score")
HUB_CAPTIONS = "training_captions.npy"  # their features, for `--hub_weight`
PROCESSORS = {"clip": "CLIP", "siglip": "Siglip", "siglip2": "Siglip2"}


def write_transformers_folder(model: Model, parts: PartsRecord, folder: Path) -> None:
    """Writes the model and its processor. `parts` are the model's, without this machine's paths."""
    if getattr(model.image_model, "kind", "") == "open_clip":
        raise UserError("transformers cannot run a backbone of open_clip. Use --format bundle or onnx.")
    base = PhraseModel if isinstance(model, PhraseModel) and not model.phrase_head else DualEncoder
    has_own_scoring = any(getattr(type(model), name) is not getattr(base, name) for name in SCORING_METHODS)
    if has_own_scoring or type(model.inputs).text is not DualEncoder.inputs_class.text:
        raise UserError(
            f"The method {model.settings.method} does not score by a CLIP or SigLIP model's cosine alone, or it "
            "prepares captions in its own way, so transformers cannot run it. Use --format bundle."
        )
    backbone = PretrainedParts(model.settings, parts).transformer(KINDS)
    # Towers share their modules with the model that they are made from, so loading them fills it.
    image_weights = model.image_model.state_dict()
    if model.image_model.has_own_positions:
        table = image_weights["embeddings.position_embedding.weight"] = _square_positions(model)
        patches = len(table) - model.image_model.first_patch
        if model.image_model.kind == "siglip2":
            backbone.config.vision_config.num_patches = patches
        else:
            backbone.config.vision_config.image_size = round(patches**0.5) * model.image_model.patch
        backbone.vision_model.embeddings.position_embedding = nn.Embedding(*table.shape)
    for plain, own, weights in (
        (ImageTower(backbone, False), model.image_model, image_weights),
        (TextTower(backbone, False), model.language_model, model.language_model.state_dict()),
    ):
        if _layout(plain) != _layout(own):
            raise UserError(
                f"The method {model.settings.method} changes the layers of its towers, so transformers cannot run it. "
                "Use --format bundle or onnx."
            )
        plain.load_state_dict(weights)
    backbone.logit_scale.data.fill_(parts["logit_scale"])
    if hasattr(backbone, "logit_bias"):
        backbone.logit_bias.data.fill_(parts.get("logit_bias", 0.0))
    if model.hubness:
        np.save(folder / HUB_CAPTIONS, model.hubness.captions.numpy())
    with quiet_transformers() as library:
        backbone.save_pretrained(folder)
        processor = getattr(library, f"{PROCESSORS[model.image_model.kind]}Processor")
        processor(_image_processor(library, model), _tokenizer(library, model)).save_pretrained(folder)


def _layout(tower: nn.Module) -> tuple[list[str], list[str]]:
    return sorted(type(module).__name__ for module in tower.modules()), sorted(tower.state_dict())


@torch.no_grad()
def _square_positions(model: Model) -> Tensor:
    """Finds the square of positions that gives ours when transformers interpolates it."""
    tower = model.image_model
    wanted = tower.grid_positions(model.settings.image_size)[0].double()  # [width, rows, columns]
    side = max(wanted.shape[1:])
    identity = torch.eye(side, dtype=torch.float64)[None, None]
    mode = "bilinear" if tower.kind == "siglip2" else "bicubic"
    undo_rows, undo_columns = (
        nn.functional.interpolate(identity, (count, side), mode=mode, antialias=mode == "bilinear")[0, 0].pinverse()
        for count in wanted.shape[1:]
    )
    square = (undo_rows @ wanted @ undo_columns.T).float()
    return torch.cat([tower.embeddings.position_embedding.weight[: tower.first_patch], square.flatten(1).T])


def _image_processor(library: ModuleType, model: Model) -> object:
    kind = model.image_model.kind
    height, width = model.settings.image_size
    mean, deviation = model.inputs.statistics
    options = {"image_mean": list(mean), "image_std": list(deviation), "resample": int(model.inputs.resample)}
    if kind == "siglip2":  # its processor can only keep an image's own proportions, so the card's example resizes first
        patch = model.image_model.patch
        options |= {"do_resize": False, "patch_size": patch, "max_num_patches": (height // patch) * (width // patch)}
    else:
        options |= {"size": {"height": height, "width": width}, "do_center_crop": False}
    return getattr(library, f"{PROCESSORS[kind]}ImageProcessor")(**options)


def _tokenizer(library: ModuleType, model: Model) -> object:
    """Builds a tokenizer that has our cleaning, and our start and end tokens, as steps of its own."""
    ours = model.inputs.tokenizer
    backend = tokenizers.Tokenizer.from_str(ours.state["pieces"])
    steps = [normalizers.Lowercase(), normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Strip()]
    if model.inputs.drops_punctuation:
        steps.insert(0, normalizers.Replace(tokenizers.Regex(DROPPED_PUNCTUATION), " "))
    backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    ends = {f"end{token}": token for token in (*ours.prefix, *ours.suffix)}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        [*(f"end{token}" for token in ours.prefix), "$A", *(f"end{token}" for token in ours.suffix)],
        special_tokens=[
            {"id": name, "ids": [token], "tokens": [backend.id_to_token(token)]} for name, token in ends.items()
        ],
    )
    # CLIP reads nothing after its end token, and its own padding id is the word "!". SigLIP attends to its padding.
    causal = model.language_model.causal
    return library.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=backend.id_to_token(ours.suffix[0] if causal else ours.pad_id),
        model_max_length=model.inputs.length if causal else model.language_model.positions,
        model_input_names=["input_ids"],
        padding_side="right",
    )
