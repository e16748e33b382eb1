"""Noise-aware masking (Tan et al., CVPR 2024): a word that no patch of the image resembles is masked more often."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tbps.models.dual_encoder import DualEncoder
from tbps.models.pretrained import PretrainedParts
from tbps.settings import register_method
from tbps.utils import UserError
from tbps.utils.devices import on_host
from tbps.utils.tensors import Features


def masking_chances(words: Tensor, patches: Tensor, is_word: Tensor, share: float) -> Tensor:
    """Gives each word's chance [B, L]: r - mean(r) + share, where r is 1 less its highest cosine with any patch."""
    noise = 1 - (F.normalize(words, dim=-1) @ F.normalize(patches, dim=-1).mT).float().amax(2)
    mean = (noise * is_word).sum(1, keepdim=True) / is_word.sum(1, keepdim=True).clamp_min(1)
    return (noise - mean + share).clamp(0, 1) * is_word


@register_method("nam")
class NoiseAwareMasking(DualEncoder):
    """Differs from `DualEncoder` in training only. Nothing predicts the masked words."""

    reaches_into_towers = True

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        if min(len(self.image_model.layers), len(self.language_model.layers)) < 2:
            raise UserError("--method nam needs towers of at least two blocks. Choose another --backbone.")

    def forward(self, batch: Features, seed: int = 0) -> Features:
        if not self.training or not self.settings.masked_share:
            return super().forward(batch, seed)
        hidden: list[Tensor] = []
        image = self.image_model(self.normalise(batch["pixels"]), self.keeps_tokens, hidden=hidden)
        own = self.forward_images(batch, seed) if self.overrides("image_features") else self.image_outputs(*image[:2])
        return own | self.text_features(batch | {"tokens": self._masked(batch, hidden[-1])})

    @torch.no_grad()
    def _masked(self, batch: Features, image_tokens: Tensor) -> Tensor:
        """Masks some tokens. The towers are compared before their last two blocks: in a base model, after the tenth."""
        hidden: list[Tensor] = []
        self.language_model(batch["tokens"], on_host(batch, "length"), hidden=hidden)
        tokens = batch["tokens"][:, : hidden[-1].shape[1]]
        is_word = self.inputs.word_mask(batch["length"], tokens.shape[1])
        words = self.language_model.head(hidden[-1][:, : tokens.shape[1]])
        patches = self.image_model.project_patches(image_tokens)
        chances = masking_chances(words, patches, is_word, self.settings.masked_share)
        return tokens.masked_fill(torch.rand_like(chances) < chances, self.inputs.tokenizer.mask_id)
