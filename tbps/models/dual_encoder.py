"""What the methods on a pretrained image and text model share."""

from collections import defaultdict
from typing import Any, ClassVar

from torch import Tensor, nn

from tbps.datasets.transforms import Statistics
from tbps.models.model import TOWERS, Model, ParameterGroup, method_class
from tbps.models.open_clip_towers import OpenClipImageTower, OpenClipTextTower
from tbps.models.pretrained import PretrainedParts
from tbps.models.towers import KINDS, ImageTower, TextTower
from tbps.settings import Settings
from tbps.utils import UserError
from tbps.utils.devices import on_host
from tbps.utils.tensors import Features

CLIP_STATISTICS = Statistics((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
SIGLIP_STATISTICS = Statistics((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


class DualEncoder(Model):
    """An image tower and a text tower from `--backbone`, scored by the cosine of their outputs."""

    default_recipe = "clip"  # for a method that subclasses it directly; see `method_recipe`
    scores_untrained = True
    reaches_into_towers: ClassVar[bool] = False  # it needs their layers, and so cannot use those of open_clip
    reads_tokens: ClassVar[bool] = False  # its own `image_outputs` and `text_outputs` make something of the tokens
    clip_statistics: ClassVar[Statistics] = CLIP_STATISTICS

    @classmethod
    def check(cls, settings: Settings) -> None:
        if not settings.backbone:
            raise UserError(
                f"--method {settings.method} needs --backbone, such as google/siglip2-base-patch16-224. "
                "It cannot start from a CNN's checkpoint."
            )
        for name in ("image_model", "language_model", "model_path"):
            if settings.given(name) and not (name == "model_path" and settings.resume):
                raise UserError(
                    f"--method {settings.method} takes both towers from --backbone, so --{name} does not apply. "
                    "Drop it; to start from a checkpoint's weights, use --init_from."
                )
        super().check(settings)

    @classmethod
    def decided_settings(cls, settings: Settings, parts: PretrainedParts) -> Settings:
        """Decides `--image_positions auto` and `--image_size native` from the backbone's configuration."""
        settings = super().decided_settings(settings, parts)
        if parts.is_open_clip():
            cls._check_open_clip(settings)
            settings = settings.replace(image_positions="interpolated", patch_dropout=0.0)
        elif settings.image_positions == "auto":  # CLIP's published results are with interpolation
            settings = settings.replace(image_positions="interpolated" if parts.kind(KINDS) == "clip" else "selected")
        return settings if settings.image_size else settings.replace(image_size=(parts.native_side(),) * 2)

    @classmethod
    def _check_open_clip(cls, settings: Settings) -> None:
        unsupported = {
            f"--method {settings.method}": cls.reaches_into_towers,
            "--text_dropout": settings.text_dropout,
            "--patch_dropout": settings.given("patch_dropout") and settings.patch_dropout,
            "--image_positions selected": settings.given("image_positions") and settings.image_positions == "selected",
        }
        if asked := [flag for flag, is_asked in unsupported.items() if is_asked]:
            raise UserError(
                f"{settings.backbone} is a model of open_clip, with which {asked[0]} does not work. "
                "Use the recipe best, or a --backbone of transformers."
            )

    def build(self, parts: PretrainedParts) -> None:
        settings = self.settings
        frozen_text_layers = max(settings.frozen_layers, settings.frozen_text_layers)
        if parts.is_open_clip():
            backbone = parts.open_clip()
            self.image_model = OpenClipImageTower(backbone, settings.activation_checkpointing, parts.native_side())
            self.image_model.check_sizes(settings.image_size, settings.training_size)
            self.language_model = OpenClipTextTower(backbone, settings.activation_checkpointing)
        else:
            backbone = parts.transformer(KINDS)
            self._build_image_tower(backbone, parts)
            self._build_text_tower(backbone, frozen_text_layers)
            if parts.pretrained and hasattr(backbone, "logit_bias"):
                parts.state["logit_bias"] = backbone.logit_bias.item()
        self.width = self.language_model.width
        parts.state.setdefault("logit_scale", backbone.logit_scale.item())

        if min(settings.image_size) < (patch := self.image_model.patch):
            raise UserError(f"--image_size is smaller than one patch of {patch} pixels. Raise it.")
        if min(settings.training_size) < patch:
            raise UserError(f"--training_scale makes the images smaller than one patch of {patch} pixels. Raise it.")
        self._build_inputs(parts)
        self.language_model.pad_id = self.inputs.tokenizer.pad_id

        for tower, frozen in ((self.image_model, settings.frozen_layers), (self.language_model, frozen_text_layers)):
            for name, parameter in tower.named_parameters():
                parameter.requires_grad_(not frozen or tower.level(name) > min(frozen, tower.top - 1))

    def _build_inputs(self, parts: PretrainedParts) -> None:
        earlier: Any = method_class(name) if (name := parts.state.get("preprocessing_of")) else None
        statistics = SIGLIP_STATISTICS if "siglip" in self.image_model.kind else (earlier or self).clip_statistics
        if statistics in (CLIP_STATISTICS, SIGLIP_STATISTICS):  # unless the method has its own
            statistics = parts.pixel_statistics(statistics)
        self.inputs = self.inputs_class(self.settings, parts.tokenizer(), parts.text_length(), statistics)
        if earlier:
            self.inputs.resample = earlier.inputs_class.resample
            self.inputs.drops_punctuation = earlier.inputs_class.drops_punctuation

    def _build_image_tower(self, backbone: nn.Module, parts: PretrainedParts) -> None:
        grid = parts.state.get("position_grid")
        self.image_model = ImageTower(backbone, self.settings.activation_checkpointing, grid=grid)
        self.image_model.patch_dropout = self.settings.patch_dropout
        if self.settings.image_positions == "selected" and not grid:
            if parts.pretrained:
                parts.state["registers"] = parts.once("registers", self.image_model.find_registers)
            self.image_model.registers = tuple(parts.state.get("registers", ()))

    def _build_text_tower(self, backbone: nn.Module, frozen_layers: int) -> None:
        self.language_model = TextTower(backbone, self.settings.activation_checkpointing)
        for block in self.language_model.blocks():
            block.dropout = self.settings.text_dropout
        if self.settings.frozen_text_layers and not (self.settings.text_dropout or self.settings.word_dropout):
            self.language_model.remembered_blocks = min(frozen_layers, len(self.language_model.layers) - 1)

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        output = self.image_model(images, self.keeps_tokens or self.reads_tokens)
        return self.image_outputs(output.pooled, output.tokens)

    def text_features(self, text: Features) -> Features:
        output = self.language_model(text["tokens"], on_host(text, "length"), self.keeps_tokens or self.reads_tokens)
        return self.text_outputs(output.pooled, output.tokens, text["length"])

    def overrides(self, name: str) -> bool:
        """Whether a subclass has its own method of this name, which a `forward` that runs the towers must not skip."""
        return getattr(type(self), name) is not getattr(DualEncoder, name)

    def rate_factor(self, name: str) -> float:
        """The rate of the parameter with this name, as a multiple of `--lr`."""
        if not name.startswith(TOWERS):
            return self.settings.head_lr_factor
        part, _, inner = name.partition(".")
        tower = getattr(self, part)
        bias = self.settings.bias_lr_factor if name.endswith("bias") else 1
        return bias * self.settings.layer_decay ** (tower.top - tower.level(inner))

    def parameter_groups(self) -> list[ParameterGroup]:
        """Makes one group for each rate and decay. The first runs at `lr`."""
        groups: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                decays = not name.endswith("bias") and (parameter.ndim > 1 or self.settings.decay_gains)
                groups[self.rate_factor(name), decays].append(parameter)
        return [
            {
                "params": groups[factor, decays],
                "lr": self.settings.lr * factor,
                "weight_decay": self.settings.wd if decays else 0.0,
            }
            for factor, decays in sorted(groups, key=lambda key: (key[0] != 1, -key[0], not key[1]))
        ]
