"""What the methods with a CNN and a separate text model share."""

from torch import Tensor

from tbps.models.kernels import dropout
from tbps.models.model import Model, ParameterGroup
from tbps.settings import Settings
from tbps.utils.errors import UserError


class TwoBranch(Model):
    """A CNN from `--image_model`, and a text model from `--language_model`."""

    default_recipe = "cmpm"

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings.backbone:
            raise UserError(
                f"--method {settings.method} takes --image_model and --language_model, not --backbone. "
                "For a CLIP or SigLIP model, use --method clip or --recipe best."
            )
        if not settings.image_size:
            raise UserError(f"--method {settings.method} has no native --image_size. Give one, such as 384x128.")
        super().check(settings)

    def load_pretrained(self) -> None:
        self.parts.setdefault("revisions", {}).update(self.image_model.load_pretrained(self.settings))

    def drop(self, pooled: Tensor) -> Tensor:
        """Dropout on pooled image features."""
        return dropout(pooled, 1 - self.settings.cnn_dropout_keep) if self.training else pooled

    def parameter_groups(self) -> list[ParameterGroup]:
        """NAFS's three: the heads with the losses' parameters, the CNN, the text model."""
        groups: dict[str, list[Tensor]] = {"heads": [], "image_model": [], "language_model": []}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                groups.get(name.split(".")[0], groups["heads"]).append(parameter)
        rate, branch_rate = self.settings.lr, self.settings.lr * self.settings.branch_lr_factor
        return [
            {"params": groups["heads"], "lr": rate, "weight_decay": 0.0},
            {"params": groups["image_model"], "lr": branch_rate, "weight_decay": self.settings.wd},
            {"params": groups["language_model"], "lr": branch_rate, "weight_decay": 0.0},
        ]
