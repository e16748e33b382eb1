"""The losses that any method can use, by name, and the parameters that they own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps import losses
from tbps.settings import Settings
from tbps.utils.devices import Features

CUHK_PEDES_IDENTITIES = 11003


@dataclass
class Batch:
    """What a loss sees: the fp32 features of the whole batch, over all devices and micro-batches."""

    features: Features  # at least `image`, `text`, `label` and `weight`
    settings: Settings  # with any setting that a plateau has moved
    epochs_done: float
    scale: float | Tensor  # multiplies cosines before a softmax

    @property
    def pair(self) -> tuple[Tensor, Tensor]:
        return self.features["image"], self.features["text"]

    @property
    def labels(self) -> Tensor:
        return self.features["label"]

    @cached_property
    def cosines(self) -> Tensor:
        return losses.cosines(*self.pair)

    @property
    def logits(self) -> Tensor:
        return self.scale * self.cosines

    def triplet_alignment(self, scores: Tensor) -> Tensor:
        return losses.triplet_alignment(scores, self.labels, self.settings.margin, self.settings.tal_temperature)


class Objective(nn.Module):
    """Holds every parameter that is used by a loss and not by the forward pass."""

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__()
        identities = settings.num_classes or CUHK_PEDES_IDENTITIES
        if "cmpc" in settings.losses:
            self.W = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, identities)))
        if "id" in settings.losses:
            self.classifier = nn.Linear(width, identities)
            nn.init.normal_(self.classifier.weight, std=0.001)
            nn.init.zeros_(self.classifier.bias)

    def identity_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.classifier(torch.cat(batch.pair)), batch.labels.repeat(2))


SHARED_LOSSES: dict[str, Callable[[Objective, Batch], Tensor]] = {
    "cmpm": lambda _, batch: losses.cmpm(*batch.pair, batch.labels),
    "cmpc": lambda objective, batch: losses.cmpc(*batch.pair, batch.labels, objective.W),
    "id": Objective.identity_loss,
    "infonce": lambda _, batch: losses.infonce(batch.logits),
    "identity_nce": lambda _, batch: losses.identity_nce(batch.logits, batch.labels),
    "image_nce": lambda _, batch: losses.image_nce(batch.pair[0], batch.labels, batch.settings.view_temperature),
    "sdm": lambda _, batch: losses.sdm(batch.logits, batch.labels),
    "r_itc": lambda _, batch: losses.r_itc(batch.logits, batch.labels),
    "c_itc": lambda _, batch: losses.c_itc(*batch.pair),
    "tal": lambda _, batch: batch.triplet_alignment(batch.cosines).sum(),
    "constraints_images": lambda _, batch: losses.identity_spread(batch.pair[0], batch.labels),
    "constraints_text": lambda _, batch: losses.identity_spread(batch.pair[1], batch.labels),
}
