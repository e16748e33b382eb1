"""Passes training images through a model as scoring does: whole, and with no augmentation."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from tbps.datasets.loading import ReadableImages, batches_of, make_loader
from tbps.datasets.pedes import PairDataset
from tbps.inference.pytorch import Encoder
from tbps.models.model import in_fp32
from tbps.settings import Settings
from tbps.utils import distributed
from tbps.utils.devices import autocast, send
from tbps.utils.features import Features
from tbps.utils.logs import progress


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
