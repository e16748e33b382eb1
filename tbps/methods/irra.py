"""IRRA (Jiang and Ye, CVPR 2023): retrieval losses, plus masked words predicted with the image's help."""

import json
import math
import random
import re
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import QuickGELUActivation as QuickGelu

from tbps.models.dual_encoder import DualEncoder
from tbps.models.inputs import Inputs
from tbps.models.model import ImportedModel, unused_tensors
from tbps.models.objective import Batch
from tbps.models.pretrained import PartsRecord, PretrainedParts
from tbps.settings import ABOUT, register_method, resolve
from tbps.utils import Plain, UserError
from tbps.utils.devices import on_host, send
from tbps.utils.tensors import Features

NO_TARGET = -100


class MaskedInputs(Inputs):
    """Adds a copy of the caption with 15% of its words masked, as BERT does."""

    word_ids: list[int]  # the tokens of the training captions; a target is a place in this list
    classes: dict[int, int]

    def training_text(self, caption: str) -> Features:
        text = self.text(caption)
        if "mlm" not in self.settings.losses:
            return text
        tokens = text["tokens"].tolist()
        words = [place for place in range(text["length"]) if tokens[place] in self.classes]
        masked = list(tokens)
        targets = [NO_TARGET] * len(tokens)
        selected = [(place, random.random()) for place in words if random.random() < 0.15]
        for place, draw in selected or [(place, 0.0) for place in words[:1]]:
            targets[place] = self.classes[tokens[place]]
            if draw < 0.9:
                masked[place] = self.tokenizer.mask_id if draw < 0.8 else random.choice(self.word_ids)
        return text | {"masked_tokens": torch.tensor(masked), "targets": torch.tensor(targets)}


class Reasoning(nn.Module):
    """IRRA's multimodal encoder: words look at the image once, with no residual, and then pass four blocks."""

    def __init__(self, width: int) -> None:
        super().__init__()
        heads = math.gcd(width, max(1, width // 64))
        self.text_norm, self.image_norm, self.last_norm = (nn.LayerNorm(width) for _ in range(3))
        self.cross_attention = nn.MultiheadAttention(width, heads, batch_first=True)
        blocks = [
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, QuickGelu(), batch_first=True, norm_first=True)
            for _ in range(4)
        ]
        self.blocks = nn.Sequential(*blocks)
        for attention in (self.cross_attention, *(block.self_attn for block in blocks)):
            nn.init.normal_(attention.in_proj_weight, std=width**-0.5)
            nn.init.normal_(attention.out_proj.weight, std=(8 * width) ** -0.5)
        for block in blocks:
            _initialise_mlp(block.linear1, block.linear2)

    def forward(self, words: Tensor, patches: Tensor) -> Tensor:
        patches = self.image_norm(patches)
        x, _ = self.cross_attention(self.text_norm(words), patches, patches, need_weights=False)
        return self.last_norm(self.blocks(x))


def _initialise_mlp(first: nn.Linear, last: nn.Linear) -> None:
    nn.init.normal_(first.weight, std=(2 * first.in_features) ** -0.5)  # 1/32 at width 512
    nn.init.normal_(last.weight, std=(8 * first.in_features) ** -0.5)  # 1/64


@register_method("irra")
class Irra(DualEncoder):
    """With the loss `mlm`, training also predicts masked words. Scoring uses the towers alone."""

    reaches_into_towers = True
    own_losses: ClassVar[tuple[str, ...]] = ("mlm",)
    host_inputs = ("length", "targets")
    inputs_class = MaskedInputs
    inputs: MaskedInputs

    @classmethod
    def import_checkpoint(cls, content: Plain) -> ImportedModel | None:
        old = saved_tensors(content)
        if not old or any("_emb_layer." in key for key in old):  # those are RDE's heads
            return None
        # The reasoning module plays no part in scoring, so it is left behind.
        return convert(old, "IRRA", "irra", losses=["sdm", "id"])

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        if "mlm" in self.settings.losses:
            word_ids = self.inputs.word_ids = parts.word_ids(self.inputs.tokenizer)
            self.inputs.classes = {token: place for place, token in enumerate(word_ids)}
            self.reasoning = Reasoning(self.width)
            first = nn.Linear(self.width, self.width)
            last = nn.Linear(self.width, len(word_ids))
            _initialise_mlp(first, last)
            self.word_head = nn.Sequential(first, QuickGelu(), nn.LayerNorm(self.width), last)

    def forward(self, batch: Features, seed: int = 0) -> Features:
        if "mlm" not in self.settings.losses:
            return super().forward(batch, seed)
        is_extended = self.keeps_tokens or self.overrides("image_features") or self.overrides("text_features")
        features = super().forward(batch | {"tokens": batch["masked_tokens"]}, seed) if is_extended else {}
        words, patches = features.get("text_tokens"), features.get("image_tokens")
        if words is None or patches is None:
            image, patches, *_ = self.image_model(self.normalise(batch["pixels"]), details=True)
            text, words, *_ = self.language_model(batch["masked_tokens"], batch["length"], details=True)
            features = {"image": image, "text": text} | features
        pair, place = send((on_host(batch, "targets") != NO_TARGET).nonzero(), batch["targets"].device).unbind(1)
        logits = self.word_head(self.reasoning(words, patches)[pair, place])
        errors = F.cross_entropy(logits.float(), batch["targets"][pair, place], reduction="none")
        return (features if self.settings.masked_retrieval else features | self.text_features(batch)) | {
            "word_error": errors.new_zeros(len(words)).index_add(0, pair, errors),
            "word_count": (batch["targets"] != NO_TARGET).sum(1),
        }

    def loss(self, name: str, batch: Batch) -> Tensor:
        if name != "mlm":
            return super().loss(name, batch)
        return batch.features["word_error"].sum() / batch.features["word_count"].sum().clamp_min(1)

    def rate_factor(self, name: str) -> float:
        if name.startswith("reasoning.") and name.endswith("bias"):
            return self.settings.bias_lr_factor
        return 1.0 if name.startswith("reasoning.") and name.endswith("_norm.weight") else super().rate_factor(name)


# The checkpoints that IRRA's code and its descendants wrote. Their towers have OpenAI's names.

CHANNELS_PER_HEAD = 64
TOWER_NAMES = {
    "visual.class_embedding": "image_model.embeddings.class_embedding",
    "visual.conv1.weight": "image_model.embeddings.patch_embedding.weight",
    "visual.positional_embedding": "image_model.embeddings.position_embedding.weight",
    "visual.ln_pre.": "image_model.first_norm.",
    "visual.transformer.resblocks.": "image_model.layers.",
    "visual.ln_post.": "image_model.head.0.",
    "visual.proj": "image_model.head.1.weight",
    "token_embedding.weight": "language_model.embeddings.token_embedding.weight",
    "positional_embedding": "language_model.embeddings.position_embedding.weight",
    "transformer.resblocks.": "language_model.layers.",
    "ln_final.": "language_model.head.0.",
    "text_projection": "language_model.head.1.weight",
}
WITHIN_BLOCKS = {
    ".attn.": ".self_attn.",
    ".ln_1.": ".layer_norm1.",
    ".ln_2.": ".layer_norm2.",
    ".c_fc.": ".fc1.",
    ".c_proj.": ".fc2.",
}
# Every tensor of IRRA's own. Those after the towers' are used only in training.
KNOWN_TENSOR = re.compile(
    r"(visual\.)?transformer\.resblocks\.\d+\.(attn\.(in_proj_|out_proj\.)|(ln_[12]|mlp\.c_(fc|proj))\.)(weight|bias)"
    r"|visual\.(class_embedding|conv1\.weight|positional_embedding|ln_(pre|post)\.(weight|bias)|proj)"
    r"|token_embedding\.weight|positional_embedding|ln_final\.(weight|bias)|text_projection|logit_scale"
    r"|(classifier\w*|cross_attn|cross_modal_transformer|ln_pre_[ti]|ln_post|mlm_head)\..*"
)


def saved_tensors(content: Plain) -> dict[str, Tensor]:
    """Gives the model's tensors without their wrappers' prefixes, or none if the file is not of this family."""
    saved = next((content[key] for key in ("model", "state_dict") if isinstance(content.get(key), dict)), content)
    tensors = {
        str(key).removeprefix("module.").removeprefix("base_model."): tensor
        for key, tensor in saved.items()
        if isinstance(tensor, Tensor)
    }
    if not {"visual.conv1.weight", "visual.proj", "text_projection"} <= tensors.keys():
        return {}
    if not any("base_model." in str(key) for key in saved):  # its activation and its heads may not be IRRA's
        raise UserError(
            "This file has visual.proj, and not IRRA's base_model.visual.proj, so it looks like open_clip's. Put it "
            "into a folder as open_clip_pytorch_model.bin, with its open_clip_config.json, and give that as --backbone."
        )
    return tensors


def convert(old: dict[str, Tensor], written_by: str, recipe: str, **changes: object) -> ImportedModel:
    """Gives the towers under our names, with the settings of the `recipe` that such files were trained by."""
    if missing := [key for key in TOWER_NAMES if not any(name.startswith(key) for name in old)]:
        raise UserError(f"This looks like a checkpoint of {written_by}, but it lacks {missing[0]}. Use a whole one.")
    if unknown := [key for key in old if not KNOWN_TENSOR.fullmatch(key)]:
        raise unused_tensors(f"This checkpoint, which looks like {written_by}'s,", unknown)
    weights: dict[str, Tensor] = {}
    for key, tensor in old.items():
        if not (prefix := next((prefix for prefix in TOWER_NAMES if key.startswith(prefix)), "")):
            continue
        name = TOWER_NAMES[prefix] + key.removeprefix(prefix)
        for theirs, ours in WITHIN_BLOCKS.items():
            name = name.replace(theirs, ours)
        if "in_proj_" in name:  # query, key and value in one
            weights |= {
                name.replace("in_proj_", f"{n}_proj."): part for n, part in zip("qkv", tensor.chunk(3), strict=True)
            }
        else:  # the two projections are used as x @ P
            weights[name] = tensor.T if key in ("visual.proj", "text_projection") else tensor

    patch = old["visual.conv1.weight"].shape[-1]
    grid = _grid(len(old["visual.positional_embedding"]) - 1)
    vocabulary = len(old["token_embedding.weight"])
    length = len(old["positional_embedding"])
    text = {
        "bos_token_id": vocabulary - 2,
        "eos_token_id": vocabulary - 1,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
    }
    config = {
        "model_type": "clip",
        "projection_dim": old["text_projection"].shape[1],
        "text_config": _sizes(old, "transformer") | text,
        "vision_config": _sizes(old, "visual.transformer") | {"patch_size": patch, "image_size": patch * grid[0]},
    }
    shape = {"image_size": [patch * side for side in grid], "max_length": length}
    settings = resolve({"recipe": recipe, **shape, **changes}).stored()
    # These files hold no logit scale: their code keeps the temperature fixed.
    parts = PartsRecord(config=json.dumps(config), position_grid=grid, logit_scale=-math.log(settings["temperature"]))
    implied = {name: settings[name] for name in settings if not ABOUT[name].free or ABOUT[name].scores}
    return ImportedModel(written_by, weights, implied, parts)


def _sizes(old: dict[str, Tensor], tower: str) -> dict[str, int | str]:
    inner = [tensor for key, tensor in old.items() if re.fullmatch(rf"{tower}\.resblocks\.\d+\.mlp\.c_fc\.weight", key)]
    hidden, width = inner[0].shape
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": len(inner),
        "num_attention_heads": max(1, width // CHANNELS_PER_HEAD),
        "hidden_act": "quick_gelu",
    }


def _grid(patches: int) -> list[int]:
    """Finds the rows and columns from the number of positions, which fits at most one of 3:1, 2:1 and a square."""
    for ratio in (3, 2, 1):
        if ratio * (columns := math.isqrt(patches // ratio)) ** 2 == patches:
            return [ratio * columns, columns]
    raise UserError(
        f"This checkpoint has {patches} image positions, which make no grid of 3:1, 2:1 or 1:1. It may have been "
        "trained with overlapping patches, which tbps does not support."
    )
