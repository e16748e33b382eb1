"""TBPS-CLIP (Cao et al., AAAI 2024): soft targets, a learned temperature, and more views of each image."""

import torch
from PIL import Image
from torch import Tensor, nn

from tbps import losses
from tbps.datasets.transforms import IMAGENET, distort, draw_distortion, random_resized_crop, resize, to_pixels
from tbps.models.dual_encoder import DualEncoder
from tbps.models.inputs import Inputs
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.settings import Settings, register_method
from tbps.utils.tensors import Features

MAX_SCALE = 100.0
STRONG_VIEWS = ("strong_a", "strong_b")
SOFTNESS = 0.5  # the second pass's share of the targets, reached after one epoch


def _finished(pixels: Tensor, draws: Tensor) -> Tensor:
    """Mirrors and distorts views. The last of a view's random numbers says whether it is mirrored."""
    mirrored = draws[:, -1, None, None, None] > 0
    return distort(torch.where(mirrored, pixels.flip(-1), pixels), draws[:, :-1])


class ViewInputs(Inputs):
    """Adds a second view of the image for `multi_view`, and two strongly distorted ones for `ss`."""

    resample = Image.Resampling.BICUBIC
    drops_punctuation = True

    def training_images(self, image: Image.Image) -> Features:
        resized = resize(image, self.settings.training_size)  # once, for both views
        views = super().training_images(resized)
        if "multi_view" in self.settings.losses:
            views["second_pixels"] = self.augment(resized)
        if "ss" in self.settings.losses:
            pixels = to_pixels(image)
            for name in STRONG_VIEWS:  # stacking them here would cost a worker as much as cropping one
                views[f"{name}_pixels"] = random_resized_crop(pixels, self.settings.training_size, 0.2)
                views[f"{name}_draws"] = torch.cat([draw_distortion(), (torch.rand(1) < 0.5).float()])
        return views


@register_method("tbps_clip")
class TbpsClip(DualEncoder):
    """Differs from `DualEncoder` in its training and its preprocessing, but not in how it scores."""

    reaches_into_towers = True
    own_losses = ("n_itc", "multi_view", "ss")
    inputs_class = ViewInputs
    clip_statistics = IMAGENET  # as the original normalises

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        self.image_model.embeddings.patch_embedding.requires_grad_(False)
        if "ss" in self.settings.losses:
            self.projector = nn.Sequential(nn.Linear(self.width, 128), nn.ReLU(), nn.Linear(128, self.width))

    def build_objective(self) -> None:
        super().build_objective()
        self.objective.register_parameter("log_scale", nn.Parameter(torch.tensor(self.parts["logit_scale"])))

    def logit_scale(self, settings: Settings) -> Tensor:
        scale = self.objective.get_parameter("log_scale").exp()
        return scale + (scale.clamp_max(MAX_SCALE) - scale).detach()  # capped, but the gradient passes

    def forward(self, batch: Features, seed: int = 0) -> Features:
        features = super().forward(batch, seed)
        # Only the text tower has dropout, so only its second pass can differ from the first.
        with torch.no_grad():
            varies = self.training and self.settings.text_dropout
            features["teacher_text"] = (self.text_features(batch) if varies else features)["text"].detach()
        if "second_pixels" in batch:
            features["second_image"] = self.image_features(self.normalise(batch["second_pixels"]), seed)["image"]
        if "strong_a_pixels" in batch:
            pixels, draws = (  # [2 B, ...], with each image's two views side by side
                torch.stack([batch[f"{view}_{part}"] for view in STRONG_VIEWS], 1).flatten(0, 1)
                for part in ("pixels", "draws")
            )
            pooled = self.image_model(self.normalise(_finished(pixels, draws))).pooled
            features["strong_views"] = self.projector(pooled).unflatten(0, (-1, 2))
        return features

    def loss(self, name: str, batch: Batch) -> Tensor:
        features = batch.features
        if name == "ss":
            pairs = torch.arange(len(batch.labels), device=batch.labels.device).repeat_interleave(2)
            return losses.image_nce(features["strong_views"].flatten(0, 1), pairs, batch.settings.view_temperature)
        if name in ("n_itc", "multi_view"):
            image = features["image" if name == "n_itc" else "second_image"]
            logits, teacher = (batch.scale * losses.cosines(image, features[key]) for key in ("text", "teacher_text"))
            return losses.n_itc(logits, teacher, batch.labels, SOFTNESS * min(1.0, batch.epochs_done))
        return super().loss(name, batch)
