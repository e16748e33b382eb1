"""A head that says who a person is, for the search by photo. It sees where each colour lies, which pooling forgets."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps.models.model import Model
from tbps.models.towers import ImageTower
from tbps.utils.tensors import Features

STRIPES = 4
EPSILON = 1e-5
SHRINKAGE = 4.0  # of the whitening in `refitted`


def features_with_parts(model: Model, images: Tensor) -> Features:
    """Gives the tower's `image` feature, and its `parts`: that feature followed by the mean token of each stripe."""
    output = model.image_model(images, details=True)
    stripes = model.image_model.stripes(output, images.shape[2:], STRIPES).flatten(1)
    return model.image_outputs(output.pooled, output.tokens) | {"parts": torch.cat([output.pooled, stripes], dim=1)}


class IdentityHead(nn.Module):
    """Projects `parts` to an `identity` feature of the tower's width."""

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

    def standardised(self, parts: Tensor) -> Tensor:
        """Standardises `parts` on the CPU, with the statistics that scoring uses."""
        mean, variance = (self.standardise.get_buffer(name).cpu() for name in ("running_mean", "running_var"))
        return F.batch_norm(parts, mean, variance)

    @torch.no_grad()
    def refitted(self, features: Features) -> dict[str, Tensor]:
        """Fits a projection that also plays down whatever varies between one person's pictures.

        The standardised output is multiplied by (I + C / (SHRINKAGE * C's mean variance))^(-1/2), where C is its
        covariance within identities. That keeps the projection's axes and scale, so that a new run can go on from it.
        """
        projection = self.identity.get_parameter("0.weight").cpu()
        labels = features["label"]
        x = self.standardised(features["parts"]) @ projection.T
        deviation = x.std(0, correction=0) + EPSILON
        sums = torch.zeros(int(labels.max()) + 1, x.shape[1]).index_add_(0, labels, x)
        within = (x - sums[labels] / labels.bincount()[labels, None]) / deviation
        variances, directions = torch.linalg.eigh(within.T @ within / len(x))
        gains = (1 + variances / (SHRINKAGE * variances.mean() + EPSILON)).rsqrt()
        whitening = deviation[:, None] * (directions * gains) @ directions.T / deviation
        return {
            "identity.0.weight": whitening @ projection,
            "identity.1.running_mean": whitening @ x.mean(0),
            "identity.1.running_var": deviation.square(),
        }
