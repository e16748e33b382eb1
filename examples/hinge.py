"""A plug-in with two losses and a method. docs/extending.md explains it.

tbps train --plugin examples/hinge.py --recipe demo --losses hinge,center:0.1 --hinge_margin 0.3
tbps train --recipe examples/gated.toml --image_dir DATA
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tbps
from tbps.models.dual_encoder import DualEncoder
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.utils.tensors import Features


class HingeOptions(tbps.Options):
    hinge_margin: float = 0.2


@tbps.register_loss("hinge", options=HingeOptions)
def hinge(batch: Batch) -> Tensor:
    """Each caption should prefer its own image to every other person's, by a margin."""
    shortfall = (batch.settings.hinge_margin + batch.cosines - batch.cosines.diagonal()).relu()
    other_person = batch.labels[:, None] != batch.labels
    return shortfall.where(other_person, 0).mean()


@tbps.register_loss("center")
class Center(nn.Module):
    """A loss with parameters: it pulls both features toward a learned centre of their identity."""

    def __init__(self, width: int, identities: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(identities, width))

    def forward(self, batch: Batch) -> Tensor:
        image, text = batch.pair
        centres = self.centres[batch.labels]
        return (2 - F.cosine_similarity(image, centres) - F.cosine_similarity(text, centres)).mean()


class GatedOptions(tbps.Options):
    gate_width: int = tbps.setting(64, "hidden width of the gate", ge=1, shape=True)


@tbps.register_method("gated", options=GatedOptions)
class Gated(DualEncoder):
    """Adds a head that turns each channel of the image feature up or down."""

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        hidden = self.settings.gate_width
        self.gate = nn.Sequential(nn.Linear(self.width, hidden), nn.ReLU(), nn.Linear(hidden, self.width), nn.Sigmoid())

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        image = super().image_features(images, seed)["image"]
        return {"image": image * self.gate(image)}
