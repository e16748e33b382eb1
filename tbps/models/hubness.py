"""Corrects for hubs: pictures that suit most captions, and so crowd out the right one (Chowdhury et al., 2024).

A picture's hubness is its mean cosine with the training captions that suit it best. It becomes one more number of the
picture's embedding, and a caption's embedding ends in minus the weight. One dot product thus gives

    (cosine - weight * hubness) / sqrt((1 + weight^2) (1 + hubness^2))
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CAPTIONS = 1024  # that are remembered
NEAREST = 16  # of those, which a picture's hubness is the mean of


class Hubness(nn.Module):
    """Keeps the features of the latest training captions. Until it has some, it changes no ranking."""

    captions: Tensor

    def __init__(self, width: int, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("captions", torch.zeros(CAPTIONS, width))

    def remember(self, text: Tensor) -> None:
        """Takes a training batch's text features, in place of the oldest."""
        self.captions.copy_(torch.cat([F.normalize(text.detach(), dim=1), self.captions])[:CAPTIONS])

    def image(self, unit: Tensor) -> Tensor:
        """Appends each image's hubness to its unit feature."""
        hubness = (unit @ self.captions.T).topk(NEAREST).values.mean(1, keepdim=True)
        return F.normalize(torch.cat([unit, hubness], dim=1), dim=1)

    def text(self, unit: Tensor) -> Tensor:
        """Appends minus the weight to each caption's unit feature."""
        return F.normalize(F.pad(unit, (0, 1), value=-self.weight), dim=1)
