"""Passes training images through a model as scoring does: whole, and with no augmentation.

A method gets those of the model that the run starts from, and those of the trained model to refit its heads.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tbps.datasets.pedes import PairDataset
from tbps.inference.api import open_model
from tbps.inference.pytorch import TorchEncoder
from tbps.models.model import Model
from tbps.settings import Settings
from tbps.utils import chunks, distributed, progress
from tbps.utils.seeds import derive
from tbps.utils.tensors import Features, concatenate

MOST_REFIT_IMAGES = 20_000  # roughly; their features are held in memory


def scored_features(
    encoder: TorchEncoder, dataset: PairDataset, images: np.ndarray, title: str, *, mirrored: bool
) -> Iterator[Features]:
    """Yields the features of this process's share of the `images`, on the CPU, with their `label` and any `attributes`.

    With `mirrored`, the model's `--flip_test` counts. An image that cannot be read is left out, as training reports it.
    """
    mine = chunks(distributed.my_share(images.tolist()), encoder.batch_size)
    batches = encoder.read_files(dataset.image_root, dataset.paths, mine)
    for read, pixels, _ in progress(batches, title, total=len(mine), unit="batches"):
        if not read:
            continue
        features = encoder.image_features(pixels, mirrored=mirrored)
        features["label"] = torch.from_numpy(dataset.image_labels[read])
        if dataset.attributes is not None:
            features["attributes"] = dataset.attributes[read]
        yield {name: rows.cpu() for name, rows in features.items()}


def starting_features(dataset: PairDataset, settings: Settings, device: torch.device) -> Iterator[Features]:
    """Yields the features of the training images by the model in `--init_from`, or else by the untuned backbone."""
    untuned = {} if settings.init_from else {"backbone": settings.backbone}
    machine = {"device": str(device), "precision": settings.precision, "plugin": settings.plugin}
    teacher = open_model(settings.init_from, machine | untuned | {"num_workers": settings.num_workers})
    assert isinstance(teacher, TorchEncoder)  # a run cannot start from an ONNX export
    return scored_features(teacher, dataset, np.arange(len(dataset.image_labels)), "Asking the teacher", mirrored=True)


def images_for_refitting(model: Model, dataset: PairDataset, seed: int) -> np.ndarray:
    """Draws as many images of each identity as the model asks for, or all that it has, and gives their numbers."""
    labels = dataset.image_labels
    generator = np.random.default_rng(derive(seed, "refit"))
    order = generator.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    place_in_identity = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    drawn = order[place_in_identity < model.refit_images]
    if len(drawn) <= MOST_REFIT_IMAGES:
        return drawn
    share = MOST_REFIT_IMAGES / len(drawn)  # of the identities, each of which keeps its images
    return drawn[generator.random(labels.max() + 1)[labels[drawn]] < share]


def refitted_heads(model: Model, dataset: PairDataset, settings: Settings) -> dict[str, Tensor]:
    """Fits the heads to the tower as it is scored, and gives every process their new tensors by name.

    In training, the tower kept changing, and saw parts of small pictures. The scored tower has pretrained weights mixed
    in, and sees whole pictures.
    """
    images = images_for_refitting(model, dataset, settings.seed)
    mine = list(scored_features(TorchEncoder(model), dataset, images, "Refitting the heads", mirrored=False))
    batches = [batch for share in distributed.gather_objects(mine) for batch in share]
    return model.refitted(concatenate(batches))
