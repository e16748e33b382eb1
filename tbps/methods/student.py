"""A small image tower that learns to give its teacher's features. It needs no captions.

It is the teacher's first blocks and pooling head, on a smaller picture. The text tower stays the teacher's.
"""

import torch
from torch import Tensor

from tbps import losses
from tbps.models.dual_encoder import DualEncoder
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.settings import register_method
from tbps.settings.options import StudentOptions
from tbps.utils.tensors import Features


@register_method("student", options=StudentOptions)
class Student(DualEncoder):
    """Its teacher is the model in `--init_from`, or else the untuned backbone."""

    default_recipe = "small"
    own_losses = ("imitation",)
    scores_untrained = False
    reaches_into_towers = True
    needs_teacher = True

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        self.language_model.requires_grad_(False)
        del self.image_model.layers[self.settings.student_layers :]

    def build_objective(self) -> None:
        super().build_objective()
        self.objective.register_buffer("teacher_features", torch.zeros(self.settings.num_classes, self.width))

    def forward(self, batch: Features, seed: int = 0) -> Features:
        features = self.image_features(self.normalise(batch["pixels"]), seed)
        return features | (self.text_features(batch) if self.settings.losses.keys() - {"imitation"} else {})

    def loss(self, name: str, batch: Batch) -> Tensor:
        if name != "imitation":
            return super().loss(name, batch)
        targets = self.objective.get_buffer("teacher_features")[batch.labels]
        captions = self.hubness.captions if self.hubness else None
        return losses.imitation(batch.features["image"], targets, captions, batch.scale)
