"""Gives a student its teacher's features. They are computed once, and the checkpoints keep them."""

from contextlib import closing

import torch
import torch.nn.functional as F

from tbps.datasets.loading import ReadableImages, batches_of, make_loader
from tbps.datasets.pedes import PairDataset
from tbps.encoders.pytorch import open_encoder
from tbps.models.model import Model
from tbps.settings import Settings
from tbps.utils import distributed
from tbps.utils.devices import autocast, device_of, send
from tbps.utils.logs import progress


@torch.no_grad()
def teach(student: Model, dataset: PairDataset, settings: Settings) -> None:
    """Each identity's target is the mean over its images. An unlabelled crop is an identity of its own."""
    device, untuned = device_of(student), {} if settings.init_from else {"backbone": settings.backbone}
    machine = {"device": str(device), "precision": settings.precision, "plugin": settings.plugin}
    teacher = open_encoder(settings.init_from, machine | untuned)
    mine = distributed.my_share(range(len(dataset.paths)))
    paths, labels = [dataset.paths[image] for image in mine], torch.from_numpy(dataset.image_labels[mine])
    images = ReadableImages(dataset.image_root, paths, teacher.settings.image_size, teacher.model.inputs.resample)
    loader = make_loader(
        images, settings.num_workers, device=device, batch_size=teacher.batch_size, collate_fn=images.collate
    )
    targets = student.objective.get_buffer("teacher_features")
    sums = torch.zeros(targets.shape)
    with closing(batches_of(loader)) as batches:
        for batch in progress(batches, "Asking the teacher", total=len(loader), logged=True):
            if batch["numbers"]:  # training reports an image that cannot be read
                with autocast(settings.precision, device):
                    features = teacher.model.scored_image_features(
                        teacher.model.normalise(send(batch["pixels"], device))
                    )
                sums.index_add_(0, labels[batch["numbers"]], F.normalize(features["image"], dim=1).cpu())
    targets.copy_(F.normalize(torch.stack(distributed.gather_objects(sums)).sum(0), dim=1))
