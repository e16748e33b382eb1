"""Fits a model's heads again, to the tower as it is scored.

They learned from a tower that kept changing, and that saw parts of small pictures. The scored tower has pretrained
weights mixed in, and sees whole pictures.
"""

import numpy as np
import torch
from torch import Tensor

from tbps.datasets.pedes import PairDataset
from tbps.inference.pytorch import Encoder
from tbps.models.model import Model
from tbps.settings import Settings
from tbps.training.scored_features import scored_features
from tbps.utils import distributed
from tbps.utils.features import concatenate
from tbps.utils.seeds import derive


def images_for_refitting(model: Model, dataset: PairDataset, seed: int) -> np.ndarray:
    """The numbers of as many images of each identity as the model asks for, or of all that it has."""
    labels = dataset.image_labels
    order = np.random.default_rng(derive(seed, "refit")).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    place_in_identity = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[place_in_identity < model.refit_images]


def refitted_heads(model: Model, dataset: PairDataset, settings: Settings) -> dict[str, Tensor]:
    """The heads' new tensors, by name. Every process gets the same."""
    encoder = Encoder(model)
    chosen, mine = images_for_refitting(model, dataset, settings.seed), []
    for images, features in scored_features(encoder, dataset, chosen, settings, "Refitting the heads", mirrored=False):
        features["label"] = torch.from_numpy(dataset.image_labels[images])
        mine.append(features | ({} if dataset.attributes is None else {"attributes": dataset.attributes[images]}))
    batches = [batch for share in distributed.gather_objects(mine) for batch in share]
    return model.refitted(concatenate(batches))
