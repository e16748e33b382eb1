"""A head that says who a person is, for the search by photo. It sees where each colour lies, which pooling forgets."""

import torch
from torch import Tensor, nn

from tbps.features import Features
from tbps.models.towers import ImageTower

STRIPES = 4


def features_with_parts(tower: ImageTower, images: Tensor) -> Features:
    """The tower's `image` feature, and its `parts`: that feature followed by the mean token of each stripe."""
    output = tower(images, details=True)
    stripes = tower.stripes(output, images.shape[2:], STRIPES)
    return {"image": output.pooled, "parts": torch.cat([output.pooled, stripes.flatten(1)], dim=1)}


class IdentityHead(nn.Module):
    """From `parts` to an `identity` feature of the tower's width."""

    def __init__(self, tower: ImageTower, width: int) -> None:
        super().__init__()
        self.parts = width + STRIPES * tower.token_width
        self.standardise = nn.BatchNorm1d(self.parts, affine=False)
        projection = nn.Linear(self.parts, width, bias=False)
        self.identity = nn.Sequential(projection, nn.BatchNorm1d(width, affine=False))
        # BatchNorm undoes this gain. It only slows the layer down, which would otherwise memorise the training people.
        nn.init.orthogonal_(projection.weight, gain=0.05 * self.parts**0.5)

    def forward(self, parts: Tensor) -> Features:
        return {"identity": self.identity(self.standardise(parts))}
