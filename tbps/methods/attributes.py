"""Learns from labelled attributes and identities, as Market-1501 has them, and still answers any sentence.

An embedding has three parts, so that one dot product gives every score:

    image     the tower's feature   who it is   log(n p) for each of an attribute's n values, with p its probability
    sentence  the tower's feature   zeros       q for each value, with q the probability that the sentence states it

The last parts multiply to the log-likelihood of what the sentence states, less that of a guess.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps.datasets.annotations import Annotations
from tbps.datasets.sentences import invented_sentence
from tbps.datasets.words import ATTRIBUTES, UNSTATED, numbered
from tbps.models.dual_encoder import DualEncoder
from tbps.models.identity_head import IdentityHead, features_with_parts
from tbps.models.inputs import Inputs
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.models.towers import ImageTower
from tbps.settings import Settings, register_method
from tbps.utils import UserError
from tbps.utils.tensors import Features

SIZES = [len(values) for values in ATTRIBUTES.values()]
READER_WIDTH = 128
LABEL_SMOOTHING = 0.05  # a label is for the person, and not every picture shows it
PARTS_SCALE = 1 / 6  # of the attribute head's standardised inputs
RIDGE = 0.015
TOWER_SHARE = 0.5  # of an image's embedding, beside the identity's 1
# The third part of an image is kept this short, so that it hardly counts between two images, or in the image's norm.
EVIDENCE_SCALE = 0.02


class InputsWithSyntheticCaption(Inputs):
    """Each training pair also brings a synthetic caption, on which the reader practises."""

    def training_text(self, caption: str) -> Features:
        sentence, stated = invented_sentence(random.Random(random.random()))
        synthetic = {"synthetic_tokens": self.text(sentence)["tokens"], "stated": torch.tensor(numbered(stated))}
        return self.text(caption) | synthetic


class Reader(nn.Module):
    """Finds the attributes that a sentence states, from its word vectors. It sees seven tokens at a time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(width, READER_WIDTH)
        self.layers = nn.ModuleList(nn.Conv1d(READER_WIDTH, READER_WIDTH, size, padding=size // 2) for size in (3, 5))
        self.head = nn.Sequential(nn.LayerNorm(READER_WIDTH), nn.Linear(READER_WIDTH, sum(SIZES) + len(SIZES)))

    def forward(self, words: Tensor) -> Tensor:
        """Turns [B, L, width] into each attribute's logits in turn: one for "not stated", then one for each value."""
        x = self.narrow(F.layer_norm(words, words.shape[-1:])).mT
        for layer in self.layers:
            x = x + F.gelu(layer(x))
        return self.head(x.amax(2))


class ImageHeads(IdentityHead):
    """The identity head, and beside it one that gives the logits of the person's attributes."""

    def __init__(self, tower: ImageTower, width: int) -> None:
        super().__init__(tower, width)
        self.attributes = nn.Linear(self.parts, sum(SIZES))
        nn.init.zeros_(self.attributes.weight)

    def forward(self, parts: Tensor) -> Features:
        parts = self.standardise(parts)
        return {"identity": self.identity(parts), "attribute_logits": self.attributes(PARTS_SCALE * parts)}

    def refitted(self, features: Features) -> dict[str, Tensor]:
        """Also fits the attribute head, from the start, as a logistic regression with a ridge penalty."""
        x = PARTS_SCALE * self.standardised(features["parts"])
        labels = features["attributes"]
        mean = x.mean(0)
        weight = torch.zeros(sum(SIZES), self.parts, requires_grad=True)
        bias = torch.zeros(sum(SIZES), requires_grad=True)
        solver = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")
        x -= mean  # centred, it converges sooner

        def objective() -> Tensor:
            solver.zero_grad()
            loss = len(SIZES) * _classification(_by_attribute(F.linear(x, weight, bias)), labels, LABEL_SMOOTHING)
            loss = loss + RIDGE * weight.square().sum()
            loss.backward()
            return loss

        solver.step(objective)
        fitted = {"attributes.weight": weight.detach(), "attributes.bias": (bias - weight @ mean).detach()}
        return super().refitted(features) | fitted


def _by_attribute(logits: Tensor, extra: int = 0) -> tuple[Tensor, ...]:
    return logits.split([size + extra for size in SIZES], dim=1)


def _classification(logits: tuple[Tensor, ...], labels: Tensor, smoothing: float = 0.0) -> Tensor:
    terms = [F.cross_entropy(one, own, label_smoothing=smoothing) for one, own in zip(logits, labels.T, strict=True)]
    return torch.stack(terms).mean()


@register_method("attributes")
class AttributeModel(DualEncoder):
    """Two towers, with heads on the image tower and a reader beside the text tower."""

    own_losses = ("attributes", "reading")
    loss_modules = ("objective", "heads")
    needed_losses = (*own_losses, "centre_nce")
    reaches_into_towers = True
    scores_untrained = False  # its heads start at random
    inputs_class = InputsWithSyntheticCaption

    @classmethod
    def check_data(cls, settings: Settings, annotations: Annotations) -> None:
        if settings.also_train_on or not annotations.market:
            raise UserError(
                f"--method {settings.method} learns from labelled attributes, which only Market-1501 has. "
                "Give its folder as --image_dir, with no --also_train_on, or choose another recipe."
            )

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        self.heads = ImageHeads(self.image_model, self.width)
        self.reader = Reader(self.language_model.embeddings.token_embedding.embedding_dim)

    def rate_factor(self, name: str) -> float:
        if name == "heads.attributes.bias":  # the inputs are centred, so it alone has to learn each value's frequency
            return 30 * super().rate_factor(name)
        return (2 if name.startswith("reader.") else 1) * super().rate_factor(name)

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        return features_with_parts(self, images)

    def text_features(self, text: Features) -> Features:
        words = self.language_model.embeddings.token_embedding(text.get("synthetic_tokens", text["tokens"]))
        return super().text_features(text) | {"reading": self.reader(words.detach())}

    def forward(self, batch: Features, seed: int = 0) -> Features:
        return super().forward(batch, seed) | {"stated": batch["stated"]}

    def losses(self, features: Features, settings: Settings, epochs_done: float) -> dict[str, Tensor]:
        """Runs the heads first. Here their BatchNorm sees the whole batch, however it was divided."""
        return super().losses(features | self.heads(features["parts"]), settings, epochs_done)

    def loss(self, name: str, batch: Batch) -> Tensor:
        features = batch.features
        if name == "attributes":
            return _classification(_by_attribute(features["attribute_logits"]), features["attributes"], LABEL_SMOOTHING)
        if name == "reading":
            return _classification(_by_attribute(features["reading"], 1), features["stated"] - UNSTATED)
        return super().loss(name, batch)

    @property
    def refit_images(self) -> int:
        return self.settings.refit_images

    def refitted(self, features: Features) -> dict[str, Tensor]:
        return {f"heads.{name}": tensor for name, tensor in self.heads.refitted(features).items()}

    def scoring_options(self) -> dict[str, object]:
        return super().scoring_options() | {"cosine_weight": self.settings.cosine_weight}

    def index_image(self, features: Features) -> Features:
        heads = self.heads(features["parts"])
        evidence = [one.log_softmax(1) + math.log(one.shape[1]) for one in _by_attribute(heads["attribute_logits"])]
        tower = F.normalize(features["image"], dim=1)
        identity = F.normalize(heads["identity"], dim=1)
        joined = torch.cat([TOWER_SHARE * tower, identity, EVIDENCE_SCALE * torch.cat(evidence, dim=1)], dim=1)
        return {"embedding": F.normalize(joined, dim=1)}

    def index_text(self, features: Features) -> Features:
        stated = torch.cat([one.softmax(1)[:, 1:] for one in _by_attribute(features["reading"], 1)], dim=1)
        # The fewer attributes a sentence states, the more it has to say in other words, which only the tower reads.
        completeness = stated.sum(1, keepdim=True) / len(SIZES)
        tower = F.normalize(features["text"], dim=1) * self.settings.cosine_weight * EVIDENCE_SCALE / TOWER_SHARE
        joined = torch.cat([tower, torch.zeros_like(tower), completeness**3 * stated], dim=1)
        return {"embedding": F.normalize(joined, dim=1)}
