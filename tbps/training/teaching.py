"""Gives a student its teacher's features. They are computed once, and the checkpoints keep them."""

import numpy as np
import torch
import torch.nn.functional as F

from tbps.datasets.pedes import PairDataset
from tbps.inference.pytorch import open_encoder
from tbps.models.model import Model
from tbps.settings import Settings
from tbps.training.scored_features import scored_features
from tbps.utils import distributed
from tbps.utils.devices import device_of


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
