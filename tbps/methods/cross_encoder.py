"""A second stage, after ALBEF (Li et al., 2021): a sentence's words read a picture's patches, to correct the cosine."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps import losses
from tbps.methods.phrases import PhraseModel
from tbps.models.kernels import real_positions
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.settings import register_method
from tbps.utils.tensors import Features

HEAD_WIDTH = 32
HARD_NEGATIVES = 3
PAIRS_AT_ONCE = 256


class Matcher(nn.Module):
    """Blocks in which the words attend to each other, and then to the patches."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        heads = width // HEAD_WIDTH
        self.blocks = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.head.weight)  # so that it starts as the first stage

    def forward(self, words: Tensor, patches: Tensor) -> Tensor:
        """Gives a logit for each pair, from [pairs, L, width] and [pairs, P, width]. Padding words are zero."""
        is_word = words.any(2)
        for block in self.blocks:
            words = block(words, patches, tgt_key_padding_mask=~is_word)
        return self.head(self.norm(words))[..., 0].where(is_word, 0).sum(1) / is_word.sum(1)


def _narrowing(wide: int, narrow: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(wide), nn.Linear(wide, narrow), nn.LayerNorm(narrow))


@register_method("cross_encoder")
class CrossEncoder(PhraseModel):
    """The towers rank everyone, and the matcher then orders the `shortlist` best."""

    own_losses = ("matching",)
    loss_modules = ("objective", "matcher")
    reads_tokens = True
    unstored = ("patches",)

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        if not self.settings.train_towers:
            self.requires_grad_(False)
        width = self.settings.matcher_width
        self.narrow_patches = _narrowing(self.image_model.token_width, width)
        self.narrow_words = _narrowing(self.language_model.token_width, width)
        self.matcher = Matcher(width, self.settings.matcher_layers)

    def image_outputs(self, pooled: Tensor, tokens: Tensor) -> Features:
        return super().image_outputs(pooled, tokens) | {"patches": self.narrow_patches(tokens)}

    def text_outputs(self, pooled: Tensor, tokens: Tensor, lengths: Tensor) -> Features:
        words = self.narrow_words(tokens) * real_positions(lengths, tokens.shape[1])[..., None]
        return super().text_outputs(pooled, tokens, lengths) | {"words": words}

    def loss(self, name: str, batch: Batch) -> Tensor:
        """Each caption picks its image from the other people's that the towers like best, and each image likewise."""
        if name != "matching":
            return super().loss(name, batch)
        words = batch.features["words"]
        patches = batch.features["patches"]
        others = batch.cosines.detach().masked_fill(losses.same_identity(batch.labels), -torch.inf)
        count = min(HARD_NEGATIVES, len(others))
        own = self.matcher(words, patches)[:, None]
        images = others.T.topk(count)  # each caption's hardest
        captions = others.topk(count)  # each image's hardest
        wrong_images = self.matcher(words.repeat_interleave(count, 0), patches[images.indices.flatten()])
        wrong_captions = self.matcher(words[captions.indices.flatten()], patches.repeat_interleave(count, 0))
        choices = [
            torch.cat([own, wrong.view(-1, count).where(hardest.values.isfinite(), -1e9)], dim=1)
            for wrong, hardest in ((wrong_images, images), (wrong_captions, captions))
        ]
        return -F.log_softmax(torch.cat(choices), dim=1)[:, 0].mean()

    def index_image(self, features: Features) -> Features:
        return super().index_image(features) | {"patches": features["patches"]}

    def index_text(self, features: Features) -> Features:
        return super().index_text(features) | {"words": features["words"]}

    def score(self, texts: Features, images: Features) -> Tensor:
        scores = super().score(texts, images)
        if "patches" not in images:  # as an index holds them
            return scores
        for row, padded in zip(scores, texts["words"], strict=True):
            words = padded[padded.any(1)]
            parts = images["patches"].split(PAIRS_AT_ONCE)
            logits = torch.cat([self.matcher(words.expand(len(part), -1, -1), part) for part in parts])
            row += self.settings.matcher_weight * logits
        return scores

    def scoring_options(self) -> dict[str, object]:
        return super().scoring_options() | {"matcher_weight": self.settings.matcher_weight}
