"""IRRA (Jiang and Ye, CVPR 2023): retrieval losses, plus masked words predicted with the image's help."""

import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps.methods.irra import importer
from tbps.models.dual_encoder import DualEncoder
from tbps.models.inputs import Inputs
from tbps.models.model import ImportedModel
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.settings import register_method
from tbps.settings.method_options import IrraOptions
from tbps.utils.aliases import Plain
from tbps.utils.devices import on_host, send
from tbps.utils.features import Features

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
        masked, targets = list(tokens), [NO_TARGET] * len(tokens)
        selected = [(place, random.random()) for place in words if random.random() < 0.15]
        for place, draw in selected or [(place, 0.0) for place in words[:1]]:
            targets[place] = self.classes[tokens[place]]
            if draw < 0.9:
                masked[place] = self.tokenizer.mask_id if draw < 0.8 else random.choice(self.word_ids)
        return text | {"masked_tokens": torch.tensor(masked), "targets": torch.tensor(targets)}


class QuickGelu(nn.Module):
    """CLIP's approximation of GELU."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


class Reasoning(nn.Module):
    """Words look at the image once, with no residual, then pass four blocks."""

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


@register_method("irra", options=IrraOptions)
class Irra(DualEncoder):
    """With the loss `mlm`, training also predicts masked words. Scoring uses the towers alone."""

    default_recipe = "irra"
    reaches_into_towers = True
    own_losses = ("mlm",)
    host_inputs = ("length", "targets")
    inputs_class = MaskedInputs
    inputs: MaskedInputs

    @classmethod
    def import_checkpoint(cls, content: Plain) -> ImportedModel | None:
        old = importer.saved_tensors(content)
        if not old or any("_emb_layer." in key for key in old):  # those are RDE's heads
            return None
        # The reasoning module plays no part in scoring, so it is left behind.
        return importer.convert(old, "IRRA", "irra", losses=["sdm", "id"])

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        if "mlm" in self.settings.losses:
            word_ids = self.inputs.word_ids = parts.word_ids(self.inputs.tokenizer)
            self.inputs.classes = {token: place for place, token in enumerate(word_ids)}
            self.reasoning = Reasoning(self.width)
            first, last = nn.Linear(self.width, self.width), nn.Linear(self.width, len(word_ids))
            _initialise_mlp(first, last)
            self.word_head = nn.Sequential(first, QuickGelu(), nn.LayerNorm(self.width), last)

    def forward(self, batch: Features, seed: int = 0) -> Features:
        if "mlm" not in self.settings.losses:
            return super().forward(batch, seed)
        image = self.image_model(self.normalise(batch["pixels"]), details=True)
        masked = self.language_model(batch["masked_tokens"], batch["length"], details=True)
        pair, place = send((on_host(batch, "targets") != NO_TARGET).nonzero(), batch["targets"].device).unbind(1)
        logits = self.word_head(self.reasoning(masked.tokens, image.tokens)[pair, place])
        errors = F.cross_entropy(logits.float(), batch["targets"][pair, place], reduction="none")
        return {
            "image": image.pooled,
            "text": masked.pooled if self.settings.masked_retrieval else self.text_features(batch)["text"],
            "word_error": errors.new_zeros(len(image.pooled)).index_add(0, pair, errors),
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
