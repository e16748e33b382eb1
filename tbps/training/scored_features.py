"""Passes training images through a model as scoring does: whole, and with no augmentation."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tbps.datasets.loading import ReadableImages, batches_of, make_loader
from tbps.datasets.pedes import PairDataset
from tbps.inference.pytorch import Encoder, open_encoder
from tbps.models.model import Model, in_fp32
from tbps.settings import Settings
from tbps.utils import distributed
from tbps.utils.devices import autocast, device_of, send
from tbps.utils.logs import progress
from tbps.utils.seeds import derive
from tbps.utils.tensors import Features, concatenate


@torch.no_grad()
def scored_features(
    encoder: Encoder, dataset: PairDataset, images: np.ndarray, settings: Settings, title: str, *, mirrored: bool
) -> Iterator[tuple[np.ndarray, Features]]:
    """This process's share of the `images`, in batches: their numbers, and their features on the CPU.

    With `mirrored`, the model's `--flip_test` counts. An image that cannot be read is left out, as training reports it.
    """
    model, device = encoder.model, encoder.device
    mine = np.array(distributed.my_share(images.tolist()))
    paths = [dataset.paths[image] for image in mine]
    files = ReadableImages(dataset.image_root, paths, model.settings.image_size, model.inputs.resample)
    loader = make_loader(
        files, settings.num_workers, device=device, batch_size=encoder.batch_size, collate_fn=files.collate
    )
    encode: Callable[[Tensor], Features] = model.scored_image_features if mirrored else model.image_features
    with closing(batches_of(loader)) as batches:
        for batch in progress(batches, title, total=len(loader), logged=True):
            if batch["numbers"]:
                with autocast(settings.precision, device):
                    features = in_fp32(encode(model.normalise(send(batch["pixels"], device))))
                yield mine[batch["numbers"]], {name: rows.cpu() for name, rows in features.items()}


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


def teach(student: Model, dataset: PairDataset, settings: Settings) -> None:
    """Each identity's target is the mean over its images. An unlabelled crop is an identity of its own."""
    untuned = {} if settings.init_from else {"backbone": settings.backbone}
    machine = {"device": str(device_of(student)), "precision": settings.precision, "plugin": settings.plugin}
    teacher = open_encoder(settings.init_from, machine | untuned)
    targets, labels = student.objective.get_buffer("teacher_features"), torch.from_numpy(dataset.image_labels)
    sums, everything = torch.zeros(targets.shape), np.arange(len(labels))
    for images, features in scored_features(
        teacher, dataset, everything, settings, "Asking the teacher", mirrored=True
    ):
        sums.index_add_(0, labels[images], F.normalize(features["image"], dim=1))
    targets.copy_(F.normalize(torch.stack(distributed.gather_objects(sums)).sum(0), dim=1))
