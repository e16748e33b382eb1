"""IRRA with cross-attention over its tokens, and a loss on rewritten captions. docs/extending.md explains it.

tbps train --plugin examples/rewritten.py --method rewritten --fields rewritten \
    --losses sdm,id,mlm,rewritten,attended --image_dir DATA
"""

from torch import Tensor, nn

import tbps
from tbps import losses
from tbps.datasets.pedes import Fields
from tbps.methods.irra import Irra, MaskedInputs
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.utils.tensors import Features


class RewrittenInputs(MaskedInputs):
    def training_fields(self, fields: Fields) -> Features:
        text = self.text(fields["rewritten"])
        return {"rewritten_tokens": text["tokens"], "rewritten_length": text["length"]}


@tbps.register_method("rewritten")
class Rewritten(Irra):
    """A picture should match its rewritten caption, and so should the patches that the original words attend to."""

    keeps_tokens = True
    inputs_class = RewrittenInputs
    own_losses = (*Irra.own_losses, "rewritten", "attended")
    needed_losses = ("attended",)  # the cross-attention learns from no other

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        self.attention = nn.MultiheadAttention(self.width, num_heads=4, batch_first=True)

    def forward(self, batch: Features, seed: int = 0) -> Features:
        features = super().forward(batch, seed)
        patches = features.pop("image_tokens")  # [B, P, width]
        words = features.pop("text_tokens")  # [B, L, width]
        is_word = features.pop("text_mask")[..., None]
        attended, _ = self.attention(words, patches, patches, need_weights=False)
        features["attended"] = (attended * is_word).sum(1) / is_word.sum(1)
        rewritten = {"tokens": batch["rewritten_tokens"], "length": batch["rewritten_length"]}
        return features | {"rewritten": self.text_features(rewritten)["text"]}

    def loss(self, name: str, batch: Batch) -> Tensor:
        if name not in ("rewritten", "attended"):
            return super().loss(name, batch)
        image = batch.features["image" if name == "rewritten" else "attended"]
        return losses.sdm(batch.scale * losses.cosines(image, batch.features["rewritten"]), batch.labels)
