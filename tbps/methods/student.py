"""A small image tower that learns to give its teacher's features. It needs no captions.

It is the teacher's first blocks and pooling head, on a smaller picture. The text tower stays the teacher's.
"""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from tbps import losses
from tbps.models.dual_encoder import DualEncoder
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.settings import WITHOUT_CAPTIONS, Settings, register_method
from tbps.utils import UserError, distributed
from tbps.utils.tensors import Features


@register_method("student")
class Student(DualEncoder):
    """Imitates its teacher, which is the model in `--init_from`, or else the untuned backbone."""

    own_losses = ("imitation",)
    captionless_losses = WITHOUT_CAPTIONS
    scores_untrained = False
    reaches_into_towers = True

    @classmethod
    def check(cls, settings: Settings) -> None:
        if not settings.backbone:
            raise UserError(
                "A student is made of a tower's blocks, and a CNN has none. Give --init_from a run of best."
            )
        super().check(settings)

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        self.language_model.requires_grad_(False)
        del self.image_model.layers[self.settings.student_layers :]

    def build_objective(self) -> None:
        super().build_objective()
        self.objective.register_buffer("teacher_features", torch.zeros(self.settings.num_classes, self.width))

    def start_run(self, starting_features: Callable[[], Iterable[Features]]) -> None:
        """Computes each identity's target, the teacher's mean over its images. The checkpoints keep the targets.

        An unlabelled crop is an identity of its own.
        """
        targets = self.objective.get_buffer("teacher_features")
        sums = torch.zeros(targets.shape)
        for features in starting_features():
            sums.index_add_(0, features["label"], F.normalize(features["image"], dim=1))
        targets.copy_(F.normalize(torch.stack(distributed.gather_objects(sums)).sum(0), dim=1))

    def loss(self, name: str, batch: Batch) -> Tensor:
        if name != "imitation":
            return super().loss(name, batch)
        targets = self.objective.get_buffer("teacher_features")[batch.labels]
        return losses.imitation(batch.features["image"], targets, getattr(self.hubness, "captions", None), batch.scale)
