"""What the training loop, the evaluator and search ask of a method."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps.errors import UserError
from tbps.models.hub import Parts
from tbps.models.inputs import Inputs
from tbps.models.objective import SHARED_LOSSES, Batch, Objective
from tbps.recipe import as_settings
from tbps.settings import Settings
from tbps.utils.devices import Features, autocast


def method_class(name: str) -> type["Model"]:
    return import_module(f"tbps.methods.{name}").METHOD


class Model(nn.Module):
    """`Model(args)` is the network of `args.method`: the subclass that `tbps/methods/<method>.py` names `METHOD`.

    With `parts`, a checkpoint's record of the third-party parts, nothing is fetched and the caller loads the weights.
    `captions` are the training captions, for a method that builds a vocabulary; by default they are read.
    """

    own_losses: ClassVar[tuple[str, ...]] = ()  # beyond the shared ones; `loss` computes them
    host_inputs: ClassVar[tuple[str, ...]] = ("length",)  # also kept on the CPU, for `on_host`
    image_model: Any
    language_model: Any
    inputs: Inputs
    width: int  # of `image` and `text`

    def __new__(cls, args: Any = None, **_: Any) -> "Model":
        return super().__new__(method_class(as_settings(args).method) if cls is Model else cls)

    def __init__(
        self, args: Any, *, parts: dict[str, Any] | None = None, captions: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.settings = as_settings(args).model_copy()
        self.check(self.settings)
        source = Parts(self.settings, parts, captions)
        self.build(source)
        self.build_objective()
        self.parts = source.state
        if parts is None:
            self.load_pretrained()
        for name, values in self.inputs.statistics._asdict().items():
            self.register_buffer(f"pixel_{name}", 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuses what the method does not support, before anything is downloaded."""
        known = (*SHARED_LOSSES, *cls.own_losses)
        for name in settings.losses:
            if name not in known:
                raise UserError(f"--method {settings.method} has no loss {name!r}. Choose from: {', '.join(known)}.")

    # What a method defines

    def build(self, parts: Parts) -> None:
        """Sets `image_model`, `language_model`, `inputs` and `width`, and adds the heads."""
        raise NotImplementedError

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        """From normalised images, at least `image` [B, width]. `seed` is the step's, the same on every device."""
        raise NotImplementedError

    def text_features(self, text: Features) -> Features:
        """From a batch of `inputs.text`, at least `text` [B, width]."""
        raise NotImplementedError

    def parameter_groups(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    # What a method may change

    def build_objective(self) -> None:
        self.objective = Objective(self.settings, self.width)

    def load_pretrained(self) -> None:
        """Loads the weights that `build` did not."""

    def forward(self, batch: Features, seed: int = 0) -> Features:
        """What the losses need of each training pair. Rows are joined across devices, so shapes must not vary."""
        return self.image_features(self.normalise(batch["pixels"]), seed) | self.text_features(batch)

    def logit_scale(self, settings: Settings) -> float | Tensor:
        return 1 / settings.temperature

    def loss(self, name: str, batch: Batch) -> Tensor:
        return SHARED_LOSSES[name](self.objective, batch)

    def pair_weights(self, survey: Callable[[], Iterable[Features]], epoch: int, data_set: str) -> Tensor | None:
        """Called before each epoch. `survey()` is a pass over all pairs, without gradients, with `index`."""
        return None

    def index_image(self, features: Features) -> Features:
        """What scoring keeps of an image: at least a unit vector, `embedding`."""
        return {"embedding": F.normalize(features["image"], dim=-1)}

    def index_text(self, features: Features) -> Features:
        return {"embedding": F.normalize(features["text"], dim=-1)}

    def score(self, texts: Features, images: Features) -> Tensor:
        """[captions, images]"""
        return texts["embedding"] @ images["embedding"].T

    def explain(self, caption: str, text: Features, image: Features) -> dict[str, list[tuple[str, float]]]:
        """For the report: the words that each part of one image attends to, with their shares."""
        return {}

    # The same for every method

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        # DataParallel's threads inherit that autocast is on, but not its dtype.
        device = self.get_buffer("pixel_mean").device
        with autocast(self.settings.precision, device) if torch.is_autocast_enabled(device.type) else nullcontext():
            return super().__call__(*inputs, **options)

    def move_to(self, device: torch.device) -> None:
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_blocks(self) -> None:
        for block in (*self.image_model.blocks(), *self.language_model.blocks()):
            block.compile()

    def normalise(self, pixels: Tensor) -> Tensor:
        """8-bit pixels are normalised here. Floating-point images are taken to be normalised already."""
        if pixels.dtype == torch.uint8:
            pixels = (pixels - self.get_buffer("pixel_mean")) / self.get_buffer("pixel_std")
        return pixels.contiguous(memory_format=torch.channels_last)

    def losses(self, features: Features, settings: Settings, epochs_done: float) -> dict[str, Tensor]:
        """Each weighted term, by name."""
        batch = Batch(features, settings, epochs_done, self.logit_scale(settings))
        switched_on = {name: 1.0 for name in ("constraints_images", "constraints_text") if getattr(settings, name)}
        return {name: weight * self.loss(name, batch) for name, weight in (switched_on | settings.losses).items()}


def in_fp32(features: Features) -> Features:
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in features.items()}
