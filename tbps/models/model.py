"""What the training loop, the evaluator and search ask of a method."""

from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, Protocol, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps.datasets.annotations import Annotations
from tbps.datasets.pedes import PairDataset
from tbps.models.hubness import Hubness
from tbps.models.inputs import SWAPPED, Inputs
from tbps.models.kernels import real_positions
from tbps.models.objective import Batch, Objective
from tbps.models.pretrained import PartsRecord, PretrainedParts
from tbps.settings import ENTRIES, METHODS, Flags, Settings, as_settings, missing_plugin, registered_losses
from tbps.utils import Plain, UserError
from tbps.utils.devices import HOST_PREFIX, autocast, on_host, send
from tbps.utils.tensors import Features

TOWERS = ("image_model.", "language_model.")  # how the names of their tensors start; the others are heads


class ParameterGroup(TypedDict):
    """Parameters that the optimizer treats alike."""

    params: list[Tensor]
    lr: float
    weight_decay: float


class FeaturePass(Protocol):
    """Yields the features of every training pair in batches, without gradients. Their `index` says which pairs.

    With `images_only`, `image_features` takes the place of `forward`.
    """

    def __call__(self, *, images_only: bool = False) -> Iterable[Features]: ...


def method_class(name: str) -> type["Model"]:
    """Finds the class of `--method NAME`. A file of that name in tbps/methods registers it, as a plug-in would."""
    if f"method {name}" not in ENTRIES:
        if name not in METHODS:
            raise missing_plugin(f"method {name}")
        import_module(f"tbps.methods.{name}")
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


def unused_tensors(file: object, names: Sequence[str]) -> UserError:
    """Makes the error for a checkpoint that was trained with more than the model has."""
    held = f"{file} holds {', '.join(names[:3])} ({len(names)} tensors in all), which the model has no place for."
    return UserError(f"{held} Its scores would be wrong. Use the code that trained it, or a --plugin that has them.")


class Model(nn.Module):
    """The base class of every method. `Model(args)` gives an instance of the subclass that `args.method` names.

    `parts` is a checkpoint's record of the tokenizer and the pretrained networks' shapes. With it, nothing is
    downloaded, and the caller loads the weights. `captions` are the training captions, for a method that builds a
    vocabulary from them.
    """

    own_losses: ClassVar[tuple[str, ...]] = ()  # beyond the shared ones; `loss` computes them
    needed_losses: ClassVar[tuple[str, ...]] = ()  # without these, some of its heads would not be trained
    captionless_losses: ClassVar[Set[str]] = frozenset()  # with only these, `forward` skips its frozen text tower
    loss_modules: ClassVar[tuple[str, ...]] = ("objective",)  # the modules that hold its `loss_parameters`
    scores_untrained: ClassVar[bool] = False  # its pretrained parts already match text with images
    extends_embeddings: ClassVar[bool] = False  # its own scoring builds on `Model`'s, so `--hub_weight` applies
    head_weights: ClassVar[tuple[str, ...]] = ()  # settings that weigh a head in the score; at 0, it has no such head
    unstored: ClassVar[tuple[str, ...]] = ()  # of `index_image`'s features; a search makes them again for its shortlist
    host_inputs: ClassVar[tuple[str, ...]] = ("length",)  # also kept on the CPU, for `on_host`
    keeps_tokens: ClassVar[bool] = False  # its features include the tokens; see `image_outputs` and `text_outputs`
    inputs_class: ClassVar[type[Inputs]] = Inputs
    settings: Settings  # as `decided_settings` gave them; they never change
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
        given = as_settings(args).replace()  # a copy, since NAFS's callers write to their `args`
        self.check(given)
        source = PretrainedParts(given, parts, captions)
        self.settings = self.decided_settings(given, source)
        self.build(source)
        self.parts = source.state
        self.build_objective()
        self.hubness = Hubness(self.width, self.settings.hub_weight) if self.settings.hub_weight else None
        if parts is None:
            self.load_pretrained(source)
        for name, values in self.inputs.statistics._asdict().items():
            self.register_buffer(f"pixel_{name}", 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuses what the method does not support, before anything is downloaded."""
        if missing := [name for name in cls.needed_losses if name not in settings.losses]:
            raise UserError(f"--method {settings.method} trains a head with the loss {missing[0]}. Add it to --losses.")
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
        """Encodes normalised images as at least `image` [B, width]. `seed` is the step's, the same on every device."""
        raise NotImplementedError

    def text_features(self, text: Features) -> Features:
        """Encodes a batch of `inputs.text` as at least `text` [B, width]."""
        raise NotImplementedError

    def parameter_groups(self) -> list[ParameterGroup]:
        """Divides the trainable parameters into the optimizer's groups."""
        raise NotImplementedError

    # What a method may change

    @classmethod
    def import_checkpoint(cls, content: Plain) -> ImportedModel | None:
        """Converts a file that the method's original code saved. Gives None if `content` is something else."""
        return None

    @classmethod
    def check_data(cls, settings: Settings, annotations: Annotations) -> None:
        """Refuses a data set that the method cannot learn from, before its images are read."""

    @classmethod
    def decided_settings(cls, settings: Settings, parts: PretrainedParts) -> Settings:
        """Decides what the settings leave to the method or to its pretrained parts, before `build`."""
        scoring = (cls.index_image, cls.index_text, cls.score)
        if cls.extends_embeddings or scoring == (Model.index_image, Model.index_text, Model.score):
            return settings
        if settings.hub_weight and settings.given("hub_weight"):
            raise UserError(f"--method {settings.method} has a score of its own, so --hub_weight does not apply.")
        return settings.replace(hub_weight=0.0)

    def build_objective(self) -> None:
        """Sets `objective`, which holds the parameters that only the losses use."""
        self.objective = Objective(self.settings, self.width)
        if "binding" in self.settings.losses:  # whatever the method's `forward` is
            self.register_forward_hook(with_swapped_text)

    def loss_parameters(self) -> dict[str, Tensor]:
        """The parameters that the losses use, and `forward` does not."""
        return dict(pair for name in self.loss_modules for pair in self.get_submodule(name).named_parameters(name))

    def load_pretrained(self, parts: PretrainedParts) -> None:
        """Loads the weights that `build` did not."""

    def prepare_dataset(self, dataset: PairDataset) -> None:
        """Tells the training set what to put into each sample."""
        dataset.views = self.inputs

    def start_run(self, starting_features: Callable[[], Iterable[Features]]) -> None:
        """Called once before a new run's first step, and not when it resumes.

        `starting_features()` opens the model that the run starts from, `--init_from` or the untuned backbone. It yields
        that model's features of this process's share of the training images, on the CPU, with their `label`.
        """

    def forward(self, batch: Features, seed: int = 0) -> Features:
        """Computes what the losses need of each pair. Rows are joined across devices, so shapes must not vary."""
        needs_captions = self.settings.losses.keys() - self.captionless_losses or self.settings.constraints_text
        return self.forward_images(batch, seed) | (self.text_features(batch) if needs_captions else {})

    def logit_scale(self, settings: Settings) -> float | Tensor:
        """The factor from cosines to `Batch.logits`."""
        return 1 / settings.temperature

    def loss(self, name: str, batch: Batch) -> Tensor:
        """Computes one term, before its weight in `--losses`. A method overrides this for its `own_losses`."""
        return getattr(self.objective, f"loss_{name}", registered_losses()[name])(batch)  # a module, or else a function

    def pair_weights(self, survey: FeaturePass, epoch: int, data_set: str) -> Tensor | None:
        """Called before each epoch, to give each training pair the `weight` that the losses see. None means all 1."""
        return None

    def identity_groups(self) -> Tensor | None:
        """For each identity, a label that it shares with those that are taken for the same person in this epoch."""
        return None

    @property
    def refit_images(self) -> int:
        """How many images of each training identity `refitted` needs. With 0, it is not called."""
        return 0

    def refitted(self, features: Features) -> dict[str, Tensor]:
        """Fits heads again after the last epoch, and gives tensors by name, to be scored in place of the trained.

        `features` are the scored model's of training images, on the CPU, with their `label` and any `attributes`.
        """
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

    def scoring_options(self) -> dict[str, object]:
        """The method's own settings that change its scores. A result records them."""
        own = self.settings.plugin_parts().get(f"method {self.settings.method}", [])
        weights = {name: weight for name in self.head_weights if (weight := getattr(self.settings, name))}
        return self.settings.model_dump(mode="json", include=set(own)) | weights

    # The same for every method

    def image_outputs(self, pooled: Tensor, tokens: Tensor) -> Features:
        """Names what one pass over the images gave. The tokens are [B, patches, image_model.token_width]."""
        return {"image": pooled, "image_tokens": tokens} if self.keeps_tokens else {"image": pooled}

    def text_outputs(self, pooled: Tensor, tokens: Tensor, lengths: Tensor) -> Features:
        """Names what one pass over the captions gave. The tokens get one length, and the mask is False on padding."""
        if not self.keeps_tokens:
            return {"text": pooled}
        tokens = F.pad(tokens, (0, 0, 0, self.inputs.length - tokens.shape[1]))
        return {"text": pooled, "text_tokens": tokens, "text_mask": real_positions(lengths, self.inputs.length)}

    def position_options(self) -> dict[str, str]:
        """Gives `image_positions` for a record, unless they are interpolated: older records do not name those."""
        is_selected = self.settings.backbone and self.settings.image_positions == "selected"
        return {"image_positions": "selected"} if is_selected else {}

    def __call__(self, *inputs: object, images_only: bool = False, **options: object) -> Features:
        """Runs `forward` in the chosen precision, or `forward_images` for a `FeaturePass` that asks for it."""
        run: Callable[..., Features] = self.forward_images if images_only else super().__call__
        # DataParallel's threads inherit that autocast is on, but not its dtype.
        device = self.get_buffer("pixel_mean").device
        with autocast(self.settings.precision, device) if torch.is_autocast_enabled(device.type) else nullcontext():
            return run(*inputs, **options)

    def forward_images(self, batch: Features, seed: int = 0) -> Features:
        """Computes the `image_features` of a batch's `pixels`."""
        return self.image_features(self.normalise(batch["pixels"]), seed)

    def move_to(self, device: torch.device) -> None:
        """Moves the weights, in the memory format that convolutions are fastest in."""
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_blocks(self) -> None:
        """Hands each residual or transformer block to `torch.compile`."""
        for block in (*self.image_model.blocks(), *self.language_model.blocks()):
            block.compile()

    def normalise(self, pixels: Tensor) -> Tensor:
        """Normalises 8-bit pixels. Floating-point images are taken to be normalised already."""
        if pixels.dtype == torch.uint8:
            pixels = (pixels - self.get_buffer("pixel_mean")) / self.get_buffer("pixel_std")
        return pixels.contiguous(memory_format=torch.channels_last)

    def scored_image_features(self, images: Tensor) -> Features:
        """Gives `image_features` in fp32. With `--flip_test`, they are the mean over an image and its mirror image."""
        features = in_fp32(self.image_features(images))
        if not self.settings.flip_test:
            return features
        mirrored = self.image_features(images.flip(-1))
        return {name: x if name in self.unstored else (x + mirrored[name]) / 2 for name, x in features.items()}

    def losses(self, features: Features, settings: Settings, epochs_done: float) -> dict[str, Tensor]:
        """Computes each weighted term of the loss, by name, from the features of the whole batch."""
        batch = Batch(features, settings, epochs_done, self.logit_scale(settings), self.objective)
        batch.fields.update(features.pop("fields", {}))
        if self.hubness and self.training and "text" in features and features["text"].requires_grad:
            self.hubness.remember(features["text"])
        switched_on = {name: 1.0 for name in ("constraints_images", "constraints_text") if getattr(settings, name)}
        return {name: weight * self.loss(name, batch) for name, weight in (switched_on | settings.losses).items()}


def with_swapped_text(model: Model, arguments: tuple[Features, ...], features: Features) -> Features:
    """Adds what `binding` needs to the `features` of a forward pass: those of the captions with swapped colours.

    The swapped captions are read, and enough others to reach the next multiple of 8. Every device then has a gradient
    to pass back, and few shapes occur. In bf16 a CPU keeps a kernel for each shape, which fragments its memory.
    """
    if not arguments or "is_swapped" not in (batch := arguments[0]):
        return features
    is_swapped = on_host(batch, "is_swapped")
    count = 8 * (int(is_swapped.sum()) // 8 + 1)
    host_rows = is_swapped.argsort(descending=True, stable=True)[:count]
    rows = send(host_rows, batch["is_swapped"].device)
    text = {name.removeprefix(SWAPPED): one[rows] for name, one in batch.items() if name.startswith(SWAPPED)}
    text[HOST_PREFIX + "length"] = on_host(batch, SWAPPED + "length")[host_rows]
    read = model.text_features(text)["text"]
    swapped = read.new_zeros(len(is_swapped), read.shape[1]).index_copy(0, rows, read)
    return features | {"swapped_text": swapped, "is_swapped": batch["is_swapped"]}


def in_fp32(features: Features) -> Features:
    """Casts the floating-point features, whatever precision they were computed in."""
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in features.items()}
