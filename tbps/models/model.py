"""What the training loop, the evaluator and search ask of a method."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps.models.hubness import Hubness
from tbps.models.inputs import SWAPPED, Inputs
from tbps.models.objective import Batch, Objective
from tbps.models.pretrained import PartsRecord, PretrainedParts
from tbps.settings import Flags, Settings, as_settings
from tbps.settings.plugins import load_method_file
from tbps.settings.registry import ENTRIES, METHODS, missing_plugin, registered_losses
from tbps.utils.devices import HOST_PREFIX, autocast, on_host, send
from tbps.utils.directory import Plain
from tbps.utils.errors import UserError
from tbps.utils.tensors import Features

ParameterGroup = dict[str, Any]  # as PyTorch's optimizers take it


def method_class(name: str) -> type["Model"]:
    """The class of `--method NAME`. Whatever file has that name in tbps/methods is a plug-in, which registers it."""
    if f"method {name}" not in ENTRIES:
        if name not in METHODS:
            raise missing_plugin(f"method {name}")
        load_method_file(name)
        if f"method {name}" not in ENTRIES:
            raise UserError(f'tbps/methods/{name}.py registers no method. Add @tbps.register_method("{name}").')
    return ENTRIES[f"method {name}"].value


@dataclass(frozen=True)
class ImportedModel:
    """A model that another code base saved, in our terms."""

    written_by: str  # such as "NAFS"
    weights: dict[str, Tensor]
    settings: Flags  # only those that the file implies
    parts: PartsRecord = field(default_factory=lambda: PartsRecord())  # any that are missing here are fetched


class Model(nn.Module):
    """The base class of every method. `Model(args)` gives an instance of the subclass that `args.method` names.

    `parts` is a checkpoint's record of the tokenizer and the pretrained networks' shapes. With it, nothing is
    downloaded, and the caller loads the weights. `captions` are the training captions, for a method that builds a
    vocabulary from them.
    """

    default_recipe: ClassVar[str] = ""  # what `--method` starts from, if no recipe has the method's name
    own_losses: ClassVar[tuple[str, ...]] = ()  # beyond the shared ones; `loss` computes them
    scores_untrained: ClassVar[bool] = False  # its pretrained parts already match text with images
    needs_attributes: ClassVar[bool] = False  # its losses read the `attributes` of each pair's person
    extends_embeddings: ClassVar[bool] = False  # its own scoring builds on `Model`'s, so `--hub_weight` applies
    needs_cameras: ClassVar[bool] = False  # its features also have the `camera` of each pair
    needs_teacher: ClassVar[bool] = False  # a new run fills its objective's `teacher_features`
    unstored: ClassVar[tuple[str, ...]] = ()  # of `index_image`'s features; a search makes them again for its shortlist
    host_inputs: ClassVar[tuple[str, ...]] = ("length",)  # also kept on the CPU, for `on_host`
    image_model: Any
    language_model: Any
    inputs: Inputs
    width: int  # of `image` and `text`

    def __new__(cls, args: object = None, **_: object) -> "Model":
        return super().__new__(method_class(as_settings(args).method) if cls is Model else cls)

    def __init__(
        self, args: object, *, parts: PartsRecord | None = None, captions: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.settings = as_settings(args).replace()
        self.check(self.settings)
        source = PretrainedParts(self.settings, parts, captions)
        self.build(source)
        self.build_objective()
        scoring = (type(self).index_image, type(self).index_text, type(self).score)
        if scoring != (Model.index_image, Model.index_text, Model.score) and not self.extends_embeddings:
            if self.settings.hub_weight and self.settings.given("hub_weight"):
                raise UserError(
                    f"--method {self.settings.method} has a score of its own, so --hub_weight does not apply."
                )
            self.settings = self.settings.replace(hub_weight=0.0)
        self.hubness = Hubness(self.width, self.settings.hub_weight) if self.settings.hub_weight else None
        self.parts = source.state
        if parts is None:
            self.load_pretrained()
        for name, values in self.inputs.statistics._asdict().items():
            self.register_buffer(f"pixel_{name}", 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuses what the method does not support, before anything is downloaded."""
        known = (*registered_losses(), *cls.own_losses)
        for name in settings.losses:
            # A checkpoint can be scored without the plug-in of one of its losses.
            if name not in known and f"loss {name}" not in settings.from_plugins:
                raise UserError(
                    f"The method {settings.method} has no loss {name!r}. Choose from: {', '.join(known)}. "
                    "A loss of your own needs its --plugin."
                )

    # What a method defines

    def build(self, parts: PretrainedParts) -> None:
        """Sets `image_model`, `language_model`, `inputs` and `width`, and adds the heads."""
        raise NotImplementedError

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        """From normalised images, at least `image` [B, width]. `seed` is the step's, the same on every device."""
        raise NotImplementedError

    def text_features(self, text: Features) -> Features:
        """From a batch of `inputs.text`, at least `text` [B, width]."""
        raise NotImplementedError

    def parameter_groups(self) -> list[ParameterGroup]:
        """The optimizer's groups, each with `params`, `lr` and `weight_decay`."""
        raise NotImplementedError

    # What a method may change

    @classmethod
    def import_checkpoint(cls, content: Plain) -> ImportedModel | None:
        """Converts a file that the method's original code saved. Gives None if `content` is something else."""
        return None

    def build_objective(self) -> None:
        """Sets `objective`, which holds the parameters that only the losses use."""
        self.objective = Objective(self.settings, self.width)

    def loss_parameters(self) -> dict[str, Tensor]:
        """The parameters that the losses use, and `forward` does not."""
        return dict(self.objective.named_parameters("objective"))

    def load_pretrained(self) -> None:
        """Loads the weights that `build` did not."""

    def forward(self, batch: Features, seed: int = 0) -> Features:
        """What the losses need of each training pair. Rows are joined across devices, so shapes must not vary."""
        return self.image_features(self.normalise(batch["pixels"]), seed) | self.text_features(batch)

    def logit_scale(self, settings: Settings) -> float | Tensor:
        """The factor from cosines to `Batch.logits`."""
        return 1 / settings.temperature

    def loss(self, name: str, batch: Batch) -> Tensor:
        """One unweighted term. A method computes its `own_losses` here, and passes the others on."""
        return self.objective.term(name, batch)

    def pair_weights(self, survey: Callable[[], Iterable[Features]], epoch: int, data_set: str) -> Tensor | None:
        """Called before each epoch, to give each training pair the `weight` that the losses see. None means all 1.

        `survey()` yields the features of every pair in batches, without gradients. Their `index` says which pairs.
        """
        return None

    def identity_groups(self) -> Tensor | None:
        """For each identity, a label that it shares with those that are taken for the same person in this epoch."""
        return None

    @property
    def refit_images(self) -> int:
        """How many images of each training identity `refitted` needs. With 0, it is not called."""
        return 0

    def refitted(self, features: Features) -> dict[str, Tensor]:
        """Called after the last epoch, with the scored model's features of training images, on the CPU, and their
        `label`. It gives tensors by name, which are scored in place of the trained ones."""
        return {}

    def index_image(self, features: Features) -> Features:
        """What scoring keeps of an image: at least a unit vector, `embedding`."""
        unit = F.normalize(features["image"], dim=-1)
        return {"embedding": self.hubness.image(unit) if self.hubness else unit}

    def index_text(self, features: Features) -> Features:
        """What scoring keeps of a caption: at least a unit vector, `embedding`."""
        unit = F.normalize(features["text"], dim=-1)
        return {"embedding": self.hubness.text(unit) if self.hubness else unit}

    def score(self, texts: Features, images: Features) -> Tensor:
        """Every caption's score against every image, [captions, images]. A score depends on its own pair alone."""
        return texts["embedding"] @ images["embedding"].T

    @property
    def rescores(self) -> bool:
        """Whether `score` is more than the embeddings' dot product. Search then applies it to a shortlist."""
        return type(self).score is not Model.score

    def explain(self, caption: str, text: Features, image: Features) -> dict[str, list[tuple[str, float]]]:
        """For the report: the words that each part of one image attends to, with their shares."""
        return {}

    def explained_bands(self) -> dict[str, tuple[float, float]]:
        """Where each of those parts lies: its top and its bottom, as shares of the image's height."""
        return {}

    def scoring_options(self) -> Flags:
        """The method's own settings that change its scores. A result records them."""
        own = self.settings.plugin_parts().get(f"method {self.settings.method}", [])
        return self.settings.model_dump(mode="json", include=set(own))

    # The same for every method

    def position_options(self) -> dict[str, str]:
        """`image_positions`, unless they are interpolated. Older results and indexes then still match today's."""
        is_selected = self.settings.backbone and self.settings.image_positions == "selected"
        return {"image_positions": "selected"} if is_selected else {}

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        # DataParallel's threads inherit that autocast is on, but not its dtype.
        device = self.get_buffer("pixel_mean").device
        with autocast(self.settings.precision, device) if torch.is_autocast_enabled(device.type) else nullcontext():
            features = super().__call__(*inputs, **options)
            has_swaps = inputs and isinstance(inputs[0], dict) and "is_swapped" in inputs[0]
            return features | self._swapped_features(inputs[0]) if has_swaps else features

    def _swapped_features(self, batch: Features) -> Features:
        """Only the swapped captions are read. So is the first, so that every device has a gradient to pass back."""
        is_read = on_host(batch, "is_swapped").clone()
        is_read[0] = True
        rows = is_read.nonzero()[:, 0]
        sent = send(rows, batch["is_swapped"].device)
        text = {name.removeprefix(SWAPPED): one[sent] for name, one in batch.items() if name.startswith(SWAPPED)}
        read = self.text_features(text | {HOST_PREFIX + "length": on_host(batch, SWAPPED + "length")[rows]})["text"]
        swapped = read.new_zeros(len(is_read), read.shape[1]).index_copy(0, sent, read)
        return {"swapped_text": swapped, "is_swapped": batch["is_swapped"]}

    def move_to(self, device: torch.device) -> None:
        """Moves the weights, in the memory format that convolutions are fastest in."""
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_blocks(self) -> None:
        """Hands each residual or transformer block to `torch.compile`."""
        for block in (*self.image_model.blocks(), *self.language_model.blocks()):
            block.compile()

    def normalise(self, pixels: Tensor) -> Tensor:
        """8-bit pixels are normalised here. Floating-point images are taken to be normalised already."""
        if pixels.dtype == torch.uint8:
            pixels = (pixels - self.get_buffer("pixel_mean")) / self.get_buffer("pixel_std")
        return pixels.contiguous(memory_format=torch.channels_last)

    def scored_image_features(self, images: Tensor) -> Features:
        """`image_features` in fp32. With `--flip_test`, their mean over each image and its mirror image."""
        features = in_fp32(self.image_features(images))
        if not self.settings.flip_test:
            return features
        mirrored = self.image_features(images.flip(-1))
        return {name: x if name in self.unstored else (x + mirrored[name]) / 2 for name, x in features.items()}

    def losses(self, features: Features, settings: Settings, epochs_done: float) -> dict[str, Tensor]:
        """Each weighted term, by name."""
        batch = Batch(features, settings, epochs_done, self.logit_scale(settings))
        if self.hubness and self.training and "text" in features and features["text"].requires_grad:
            self.hubness.remember(features["text"])
        switched_on = {name: 1.0 for name in ("constraints_images", "constraints_text") if getattr(settings, name)}
        return {name: weight * self.loss(name, batch) for name, weight in (switched_on | settings.losses).items()}


def in_fp32(features: Features) -> Features:
    """Casts the floating-point features, whatever precision they were computed in."""
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in features.items()}
