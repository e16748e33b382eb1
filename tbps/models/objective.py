"""The losses that any method can use, by name, and the parameters that they own."""

import inspect
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps import losses
from tbps.datasets.pedes import Fields
from tbps.settings import Settings, register_loss, registered_losses
from tbps.utils.tensors import Features

CUHK_PEDES_IDENTITIES = 11003


@dataclass
class Batch:
    """What a loss sees: the fp32 features of the whole batch, over all devices and micro-batches."""

    features: Features  # at least `image`, `text`, `label` and `weight`
    settings: Settings  # with any setting that a plateau has moved
    epochs_done: float
    scale: float | Tensor  # multiplies cosines before a softmax
    objective: Any = None  # the `Objective`, for the identity classifiers that it holds
    fields: Fields = field(default_factory=Fields)  # those of `--fields`: numbers as tensors, and the others as lists

    @property
    def pair(self) -> tuple[Tensor, Tensor]:
        """The image and the text features, each [B, width] and not normalised."""
        return self.features["image"], self.features["text"]

    @property
    def labels(self) -> Tensor:
        """The identity of each pair, [B], numbered from 0."""
        return self.features["label"]

    @cached_property
    def cosines(self) -> Tensor:
        """The cosines [images, captions], with each pair's own on the diagonal."""
        return losses.cosines(*self.pair)

    @property
    def logits(self) -> Tensor:
        """The cosines, divided by the temperature."""
        return self.scale * self.cosines

    def triplet_alignment(self, scores: Tensor) -> Tensor:
        """RDE's loss of each pair, [B], for these scores."""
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
        for name in settings.losses:
            loss = registered_losses().get(name)
            if isinstance(loss, nn.Module):
                self.add_module(f"loss_{name}", deepcopy(loss))
            elif isinstance(loss, type):
                offered = {"settings": settings, "width": width, "identities": identities}
                asked = inspect.signature(loss).parameters
                self.add_module(f"loss_{name}", loss(**{key: value for key, value in offered.items() if key in asked}))


# Losses that only hand parts of the batch to their formula in `tbps.losses`
register_loss("infonce")(lambda batch: losses.infonce(batch.logits))
register_loss("identity_nce")(lambda batch: losses.identity_nce(batch.logits, batch.labels))
register_loss("sdm")(lambda batch: losses.sdm(batch.logits, batch.labels))
register_loss("r_itc")(lambda batch: losses.r_itc(batch.logits, batch.labels))
register_loss("c_itc")(lambda batch: losses.c_itc(*batch.pair))
register_loss("tal")(lambda batch: batch.triplet_alignment(batch.cosines).sum())
register_loss("constraints_images")(lambda batch: losses.identity_spread(batch.features["image"], batch.labels))
register_loss("constraints_text")(lambda batch: losses.identity_spread(batch.features["text"], batch.labels))
register_loss("cmpm")(lambda batch: losses.cmpm(batch.pair[0], batch.pair[1], batch.labels))
register_loss("cmpc")(lambda batch: losses.cmpc(batch.pair[0], batch.pair[1], batch.labels, batch.objective.W))
register_loss("image_nce")(
    lambda batch: losses.image_nce(batch.features["image"], batch.labels, batch.settings.view_temperature)
)


@register_loss("id")
def _id(batch: Batch) -> Tensor:
    """IRRA's identity loss: one linear classifier names the identity from the image, and from the caption."""
    return F.cross_entropy(batch.objective.classifier(torch.cat(batch.pair)), batch.labels.repeat(2))


@register_loss("centre_nce")
class CentreLoss(nn.Module):
    """Keeps a moving centre for each identity (Xiao et al., 2017). Unlike a classifier, it is right after one visit."""

    centres: Tensor

    def __init__(self, width: int, identities: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(identities, width))

    def forward(self, batch: Batch) -> Tensor:
        features = batch.features.get("identity", batch.features["image"])
        labels = batch.labels
        loss = losses.centre_nce(features, labels, self.centres, batch.settings.view_temperature)
        if self.training:  # each centre moves halfway to the mean of its identity's features
            means = F.normalize(losses.identity_targets(labels) @ F.normalize(features.detach(), dim=1), dim=1)
            self.centres[labels] = F.normalize(self.centres[labels] + means, dim=1)
        return loss


@register_loss("binding")
def _binding(batch: Batch) -> Tensor:
    return losses.binding(*batch.pair, batch.features["swapped_text"], batch.features["is_swapped"], batch.scale)
