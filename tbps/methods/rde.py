"""RDE (Qin et al., CVPR 2024): a second embedding from selected tokens, and a vote on which pairs are clean."""

import random
import re
import warnings
from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps import losses
from tbps.methods import irra
from tbps.models.dual_encoder import DualEncoder
from tbps.models.inputs import Inputs
from tbps.models.model import FeaturePass, ImportedModel
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.models.towers import TowerOutput
from tbps.settings import register_method
from tbps.utils import Plain, UserError, log, require
from tbps.utils.seeds import derive
from tbps.utils.tensors import Features

SELECTED_SHARE = 0.3
# As RDE's checkpoints spell them. They also hold the image head's `linear` and each head's `bns.1`, unused.
HEADS = {"visul_emb_layer": ("image_selection", "fc"), "texual_emb_layer": ("text_selection", "linear")}
WITHIN_HEADS = {"mlp.layers.0": "mlp.0", "mlp.bns.0": "mlp.1", "mlp.layers.1": "mlp.3"}
HEAD_TENSOR = re.compile(r"(visul|texual)_emb_layer\.(fc|linear|mlp\.(layers|bns)\.[01])\.\w+")


class NoisyInputs(Inputs):
    """Damages some of a training caption's words."""

    word_ids: list[int]

    def training_text(self, caption: str) -> Features:
        """Tokenises a caption. Each word is kept (0.80), masked (0.12), replaced (0.04) or deleted (0.04)."""
        ids = []
        for token in self.tokenizer.encode(caption)[: self.tokenizer.room(self.length)]:
            draw = 0.0 if token in self.tokenizer.special_ids else random.random()
            if draw < 0.8:
                ids.append(token)
            elif draw < 0.96:
                ids.append(self.tokenizer.mask_id if draw < 0.92 else random.choice(self.word_ids))
        return self.frame(ids)


class TokenSelection(nn.Module):
    """The channel-wise maximum of a small network's outputs, over the most attended tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2 * width))

    def forward(self, output: TowerOutput, candidates: Tensor, count: int) -> Tensor:
        """Pools the `count` most attended of the `candidates` [B, L]. If there are fewer, the rest do not compete."""
        attention, places = output.attention.masked_fill(~candidates, -1).topk(max(1, count))
        x = output.tokens.gather(1, places[..., None].expand(-1, -1, output.tokens.shape[-1])).float()
        x = x / (x.norm(dim=-1, keepdim=True) + 1e-8)
        hidden = self.linear(x) + self.mlp(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        # The first always counts, since a caption may have lost all its words.
        spare = (attention < 0) & (torch.arange(attention.shape[1], device=attention.device) > 0)
        return hidden.masked_fill(spare[..., None], -torch.inf).amax(1)


def clean_pairs(pair_losses: Tensor, long_fit: bool, seed: int) -> Tensor:
    """Gives one branch's vote: the pairs whose loss the lower of two Gaussians explains are clean."""
    require("Training RDE", "sklearn")
    from sklearn.mixture import GaussianMixture

    if pair_losses.min() == pair_losses.max():
        return torch.ones(len(pair_losses), dtype=torch.bool)
    scaled = ((pair_losses - pair_losses.min()) / (pair_losses.max() - pair_losses.min())).double().numpy()[:, None]
    iterations, tolerance, variance = (100, 1e-4, 1e-6) if long_fit else (10, 1e-2, 5e-4)
    mixture = GaussianMixture(2, max_iter=iterations, tol=tolerance, reg_covar=variance, random_state=seed % 2**32)
    with warnings.catch_warnings(action="ignore"):  # stopping before convergence is part of the method
        posterior = mixture.fit(scaled).predict_proba(scaled)[:, mixture.means_.argmin()]
    threshold = np.sort(posterior)[len(posterior) // 100] if posterior.min() > 0.5 else 0.5
    return torch.from_numpy(posterior > threshold)


@register_method("rde")
class Rde(DualEncoder):
    """Scores by the mean of two cosines: the towers' own, and that of the selected tokens."""

    needed_losses = ("tal",)
    reaches_into_towers = True
    inputs_class = NoisyInputs
    inputs: NoisyInputs

    @classmethod
    def import_checkpoint(cls, content: Plain) -> ImportedModel | None:
        """Converts a checkpoint of RDE's code, which has IRRA's towers and two token heads."""
        old = irra.saved_tensors(content)
        if not any(key.startswith(tuple(HEADS)) for key in old):
            return None
        heads: dict[str, Tensor] = {}
        for head, (ours, shortcut) in HEADS.items():
            for theirs, layer in (WITHIN_HEADS | {shortcut: "linear"}).items():
                prefix = f"{head}.{theirs}."
                heads |= {key.replace(prefix, f"{ours}.{layer}."): old[key] for key in old if key.startswith(prefix)}
        towers = irra.convert({key: old[key] for key in old if not HEAD_TENSOR.fullmatch(key)}, "RDE", "rde")
        # Scoring replaces no words, and a new run collects its own.
        return replace(towers, weights=towers.weights | heads, parts=towers.parts | {"word_ids": []})

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        self.inputs.word_ids = parts.word_ids(self.inputs.tokenizer)
        self.image_selection = TokenSelection(self.width)
        self.text_selection = TokenSelection(self.width)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for head in (self.image_selection, self.text_selection):
            head.mlp[1].train(mode and self.settings.head_batch_statistics)
        return self

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        output = self.image_model(images, details=True)
        first = self.image_model.first_patch
        places = torch.arange(output.tokens.shape[1], device=images.device)
        selected = self.image_selection(output, places[None] >= first, int(SELECTED_SHARE * (len(places) - first)))
        return self.image_outputs(output.pooled, output.tokens) | {"image_selected": selected}

    def text_features(self, text: Features) -> Features:
        output = self.language_model(text["tokens"], text["length"], details=True)
        is_word = self.inputs.word_mask(text["length"], output.tokens.shape[1])
        count = int(SELECTED_SHARE * self.inputs.tokenizer.room(self.inputs.length))
        selected = self.text_selection(output, is_word, count)
        return self.text_outputs(output.pooled, output.tokens, text["length"]) | {"text_selected": selected}

    def _pair_losses(self, batch: Batch) -> Tensor:
        """Computes each pair's loss [B, 2]: by the global embeddings, and by the selected tokens'."""
        selected = losses.cosines(batch.features["image_selected"], batch.features["text_selected"])
        return torch.stack([batch.triplet_alignment(batch.cosines), batch.triplet_alignment(selected)], dim=1)

    def loss(self, name: str, batch: Batch) -> Tensor:
        if name != "tal":
            return super().loss(name, batch)
        return (batch.features["weight"] * self._pair_losses(batch).sum(1)).sum()

    def pair_weights(self, survey: FeaturePass, epoch: int, data_set: str) -> Tensor | None:
        """Divides the pairs into clean (1) and noisy (0). Where the two branches disagree, a coin decides."""
        if not self.settings.consensus:
            return None
        batches = [(one["index"], self._pair_losses(Batch(one, self.settings, epoch, 1.0))) for one in survey()]
        pairs, pair_losses = (torch.cat(column).tolist() for column in zip(*batches, strict=True))
        by_pair = dict(zip(pairs, pair_losses, strict=True))
        branches = torch.tensor([by_pair[index] for index in range(len(by_pair))]).T
        if not branches.isfinite().all():
            raise UserError("The loss term tal is not finite in RDE's division. Lower --lr.")
        seed = derive(self.settings.seed, "consensus", epoch)
        long_fit = data_set == "RSTPReid" or self.settings.caption_noise > 0.4
        first, second = (clean_pairs(branch, long_fit, seed) for branch in branches)
        coin = torch.rand(len(first), generator=torch.Generator().manual_seed(seed)) < 0.5
        clean = torch.where(first == second, first, coin)
        log.info("Consensus: %d of %d pairs count as clean", clean.sum(), len(clean))
        return clean.float()

    def index_image(self, features: Features) -> Features:
        return _joined(features["image"], features["image_selected"])

    def index_text(self, features: Features) -> Features:
        return _joined(features["text"], features["text_selected"])


def _joined(whole: Tensor, selected: Tensor) -> Features:
    """Joins both into one vector, whose dot product is the mean of the two cosines."""
    return {"embedding": torch.cat([F.normalize(whole, dim=-1), F.normalize(selected, dim=-1)], dim=-1) / 2**0.5}
