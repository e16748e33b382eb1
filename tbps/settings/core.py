"""The settings that every run has. A method or a loss declares its own in an `Options` class."""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tbps.settings.plugins import plugin_names
from tbps.settings.registry import ABOUT, AUGMENTATIONS, ENTRIES, METHODS, OWNERS, add_settings, setting_group, when
from tbps.utils import did_you_mean, limits

DasslSchedule = Literal["single_step", "multi_step", "cosine"]
StepSchedule = Literal[
    "warmup_cosine_lr", "warmup_exp_decay_lr", "warmup_linear_lr", "constant_lr", "annealed_cosine_lr"
]
Metric = Literal["rank1", "rank5", "rank10", "mAP", "mINP"]
METRICS: tuple[str, ...] = get_args(Metric)
ABSOLUTE_WARMUP: tuple[str, ...] = get_args(DasslSchedule)
PER_STEP: tuple[str, ...] = get_args(StepSchedule)
WITH_MILESTONES = ("step", "single_step", "multi_step")
WITHOUT_CAPTIONS = {"imitation", "keeping", "centre_nce", "image_nce"}  # the losses that need only images


def _items(value: object, separators: str = ",") -> object:
    if isinstance(value, str):
        return [item.strip() for item in re.split(f"[{separators}]", value.lower())] if value.strip() else []
    return [value] if isinstance(value, int) else value


def _weights(value: object) -> object:
    """Turns `sdm,id:0.5`, or a list of names, into a table of weights."""
    value = _items(value)
    if isinstance(value, list):
        return {name: weight or 1 for name, _, weight in (str(item).partition(":") for item in value)}
    return value


def _headers(value: object) -> object:
    """Turns `image=Foto,id=Wer` into a table."""
    if isinstance(value, str):
        pairs = (item.partition("=") for item in value.split(",") if item.strip())
        value = {role.strip().lower(): header.strip() for role, _, header in pairs}
    if isinstance(value, dict) and value.keys() - {"image", "caption", "id", "split"}:
        raise ValueError("name only image, caption, id and split")
    return value


def _without_scheme(value: object) -> object:
    """Drops the prefix with which open_clip names a model."""
    return re.sub("^(hf-hub|local-dir):", "", value) if isinstance(value, str) else value


CommaList = BeforeValidator(lambda value: _items(value))
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


def _downloads_resnet(settings: "CoreSettings") -> bool:
    from_hub = settings.pretrained and not settings.model_path and not settings.backbone
    return from_hub and settings.image_model in ("resnet50", "resnet18")


def _makes_vocabulary(settings: "CoreSettings") -> bool:
    return settings.language_model == "bilstm" and not settings.init_from


def _has_towers(settings: "CoreSettings") -> bool:
    return bool(settings.backbone)


def _reads_captions(settings: "CoreSettings") -> bool:
    return bool(settings.losses.keys() - WITHOUT_CAPTIONS)


def _rate_moves(settings: "CoreSettings") -> bool:
    return settings.scheduler != "constant_lr"


def _warms_up(settings: "CoreSettings") -> bool:
    return bool(settings.warmup_epochs or settings.warmup_iters)


def _warms_up_absolutely(settings: "CoreSettings") -> bool:
    return _warms_up(settings) and settings.scheduler in ABSOLUTE_WARMUP


def _decays_in_steps(settings: "CoreSettings") -> bool:
    return settings.scheduler in WITH_MILESTONES and settings.lr_decay_type != "fixed"


_has_cnn = when("backbone", "")
run = setting_group("run", free=True, saved=False, inherited=False)
start = setting_group("run", free=True, inherited=False, common=True)
data = setting_group("data", inherited=False)
source = setting_group("data", inherited=False, free=True, common=True)
model = setting_group("model")
shape = setting_group("model", shape=True)
loss = setting_group("losses")
augmentation = setting_group("augmentation")
training = setting_group("training")
update = setting_group("optimizer")
schedule = setting_group("schedule", in_schedule=True)
plateau = setting_group("schedule", in_schedule=True, used=when("scheduler", "plateau"))
adapt = setting_group("a loss setting on plateau", used=lambda settings: settings.adapt_setting)
scoring = setting_group("scoring")
machine = setting_group("machine", free=True, inherited=False, compared=False)
housekeeping = setting_group("run", free=True, inherited=False, compared=False)


class CoreSettings(BaseModel):
    """The fields and their checks. The options of methods and losses are attributes too."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    recipe: Text = run("", "a built-in recipe's name, or a TOML file; flags override it", common=True)
    checkpoint_dir: Text = run("", "folder for checkpoints (default: --log_dir, or a folder under runs/)", common=True)
    log_dir: Text = run("", "folder for the log, metrics and report (default: --checkpoint_dir)", common=True)
    nsave: Text = run("", "name of the default folder under runs/ (default: the recipe's or method's)")
    resume: bool = run(False, "go on from last.pth.tar, or from the checkpoint in --model_path", common=True)
    overwrite: bool = run(False, "replace the run that is in the folder", common=True)
    model_path: Text = start(
        "",
        "pretrained CNN weights (file or hub id); with --resume, a checkpoint",
        used=lambda s: s.resume or not s.init_from,
    )
    init_from: Text = start("", "start a new run from this checkpoint's weights, with a new classifier")
    ckpt_steps: int = housekeeping(5000, "save last.pth.tar every this many steps", ge=1)
    save_every: int = housekeeping(0, "also keep <epoch>.pth.tar every this many epochs", ge=0, common=True)
    tensorboard: bool = housekeeping(False, "also log to <log_dir>/tensorboard", common=True)
    plugin: Annotated[tuple[str, ...], BeforeValidator(lambda value: plugin_names(value))] = housekeeping(
        (), "a .py file or a module that registers methods, losses, augmentations or data sets; may be repeated"
    )
    from_plugins: dict[str, list[str]] = housekeeping(
        {}, "the parts of the run that came from plug-ins, each with its settings", flag=False
    )
    plugin_digest: str = data("", "a digest of those plug-ins' code", flag=False)
    method_digest: str = housekeeping("", "a digest of the method's share of that code", flag=False, scores=True)
    from_recipe: str = housekeeping("", "the built-in recipe that the settings came from, if any", flag=False)

    image_dir: Text = source("", "the data set's folder, its imgs/, or its parent")
    anno_dir: Text = source("", "annotation file or folder (default: found from --image_dir)")
    columns: Annotated[dict[str, str], BeforeValidator(_headers)] = source(
        {}, 'the annotations\' headers, where they are not recognised, such as "image=Foto,id=Wer"'
    )
    fields: Annotated[tuple[str, ...], CommaList] = data((), "further columns of the annotations, for a plug-in")
    also_train_on: Annotated[tuple[Text, ...], OneOrMore] = source(
        (), "the folder of a further data set, whose training split is added; may be repeated"
    )
    validate_on: Text = source("", "the folder of another data set, to validate on in place of this one")
    skip_unreadable: float = source(
        0.0, "share of the training images that may be missing or damaged, and are then left out", ge=0, le=0.5
    )
    generate_sample: bool = data(False, "with no --image_dir, train on a generated sample", free=True, compared=False)
    select_on: Literal["val", "last", "test"] = data("val", "how the best checkpoint is chosen", common=True)
    select_metric: Metric = data("rank1", "the text-to-image score that chooses it", inherited=True, common=True)
    holdout: float = data(
        0.1, "share of the identities in each split that has to be made", gt=0, lt=0.5, splits_data=True, common=True
    )
    split_seed: int = data(0, "seed of the splits that have to be made", ge=0, splits_data=True)
    group_repeats: bool = data(True, "held-out splits keep likely repeats of a person together", splits_data=True)
    vocab_path: Text = data("", "word vocabulary: JSON or NAFS's pickle", free=True, used=_makes_vocabulary)
    min_word_count: int = data(0, "rarer words become unknown", ge=0, used=_makes_vocabulary)
    num_classes: int = data(0, "size of the identity classifier (default: from the data)", ge=0, shape=True)

    method: str = shape("nafs", f"one of {', '.join(METHODS)}, or a plug-in's", common=True)
    pretrained: bool = model(True, "start from pretrained weights", used=lambda s: not s.init_from)
    imagenet_weights: Literal["a1", "tv"] = model(
        "tv", "a ResNet's pretrained weights: timm's A1, or torchvision's first", used=_downloads_resnet
    )
    image_model: Literal["resnet50", "resnet18", "mobilenet_v2", "resnet_tiny"] = shape(
        "resnet50", "the CNN", used=_has_cnn, common=True
    )
    language_model: Text = shape(
        "google-bert/bert-base-uncased", "bilstm, or a BERT-like hub id or folder", used=_has_cnn, common=True
    )
    backbone: Annotated[Text, BeforeValidator(_without_scheme)] = shape(
        "", "a CLIP, SigLIP, SigLIP 2 or open_clip hub id or folder", common=True
    )
    tokenizer: Text = model(
        "", "a hub id or folder with the tokenizer, for a checkpoint of IRRA, RDE or NAFS", free=True, inherited=False
    )
    image_size: Annotated[tuple[int, ...], BeforeValidator(lambda value: _items(value, "x,"))] = model(
        (384, 128), "height x width, such as 384x128; `native` is the backbone's own", common=True
    )
    image_positions: Literal["auto", "interpolated", "selected"] = shape(
        "auto", "how position embeddings are fitted to that size; auto selects for SigLIP", used=_has_towers
    )
    pixel_statistics: Literal["processor", "family"] = shape(
        "processor", "the pixels' mean and deviation: the backbone's own, or OpenAI's or Google's", used=_has_towers
    )
    max_length: int = shape(100, "tokens kept of a caption, at most the text model's positions", ge=4, common=True)
    feature_size: int = shape(768, "width of the joint embedding", ge=1, used=_has_cnn)
    cnn_dropout_keep: float = model(1.0, "keep rate of dropout on pooled image features", gt=0, le=1, used=_has_cnn)
    text_dropout: float = model(0.0, "dropout on the text tower's attention", ge=0, lt=1, used=_has_towers)
    frozen_layers: int = model(
        0, "freeze the towers' embeddings and this many blocks", ge=0, used=_has_towers, common=True
    )
    frozen_text_layers: int = model(
        0, "freeze this many text blocks, if that is more than frozen_layers", ge=0, used=_has_towers, common=True
    )

    losses: Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_weights)] = loss(
        {"cmpm": 1.0, "cmpc": 1.0, "cont": 1.0}, "the losses and their weights, such as sdm,id:0.5", common=True
    )
    CMPM: bool = loss(False, "cross-modal projection matching; these three replace the recipe's losses", saved=False)
    CMPC: bool = loss(False, "cross-modal projection classification", saved=False)
    CONT: bool = loss(False, "NAFS's local score and its loss", saved=False)
    constraints_images: bool = loss(False, "add the mean squared distance between one identity's images")
    constraints_text: bool = loss(
        False, "add the mean squared distance between one identity's captions", used=_reads_captions
    )

    augment: Annotated[tuple[str, ...], CommaList] = augmentation(
        ("flip",), f"image augmentations: {', '.join(AUGMENTATIONS)}, or a plug-in's", common=True
    )
    erase_area: float = augmentation(
        0.4, "largest share of an image that `erase` hides", ge=0.02, le=1, used=lambda s: "erase" in s.augment
    )
    patch_dropout: float = augmentation(
        0.0, "share of an image's patches that training leaves out, to save time", ge=0, lt=1, used=_has_towers
    )
    training_scale: float = augmentation(
        1.0, "train on this share of --image_size's height and width, rounded to 16 pixels, to save time", gt=0, le=1
    )
    word_dropout: float = augmentation(0.0, "chance that a caption's word is dropped", ge=0, lt=1, used=_reads_captions)
    back_translation: float = augmentation(0.0, "chance that a caption's `captions_bt` entry replaces it", ge=0, le=1)
    caption_noise: float = augmentation(0.0, "share of pairs whose captions are shuffled", ge=0, le=1, inherited=False)

    seed: int = training(
        0, "seed of weights, order, augmentation and dropout", ge=0, lt=2**63, compared=False, common=True
    )
    num_epoches: int = training(100, "length of the run", ge=1, free=True, common=True)
    batch_size: int = training(16, "pairs a step, over all devices", ge=1, common=True)
    micro_batch_size: int = training(
        0, "pairs in memory at once; the loss still sees the whole batch", ge=0, free=True, scores=True, common=True
    )
    epoch_steps: int = training(0, "end each epoch after this many steps, for short runs of equal cost", ge=0)
    eval_steps: int = training(0, "also validate, and select the best model, every this many steps", ge=0, common=True)
    sampler: Literal["random", "identity", "balanced"] = training("random", "how batches are drawn", common=True)
    pairs_per_identity: int = training(
        4, "for the identity and the balanced sampler", ge=1, used=when("sampler", "identity", "balanced")
    )
    hard_negatives: int = training(
        0, "similarly described people that join a person in a batch", ge=0, used=when("sampler", "identity")
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = training(
        "auto", "auto is bf16 where that is faster", common=True
    )
    ema_decay: float = training(0.0, "score a moving average of the weights, with this decay a step", ge=0, lt=1)
    initial_share: float = training(
        0.0, "score a mix in which the towers' initial weights have this share", ge=0, lt=1, used=_has_towers
    )

    optimizer: Literal["adam", "adamw", "sgd", "rmsprop", "adadelta", "adagrad"] = update(
        "adam", "the optimizer", common=True
    )
    lr: float = update(2e-4, "learning rate of the heads, or of the towers with --backbone", gt=0, common=True)
    branch_lr_factor: float = update(0.1, "multiplies --lr for the CNN and the text model", ge=0, used=_has_cnn)
    text_lr_factor: float = update(1.0, "multiplies the text model's rate once more", ge=0, used=_has_cnn)
    head_lr_factor: float = update(1.0, "multiplies --lr for the heads", ge=0, used=_has_towers)
    bias_lr_factor: float = update(1.0, "multiplies --lr for the towers' biases", ge=0, used=_has_towers)
    layer_decay: float = update(1.0, "layer-wise learning rate decay", gt=0, le=1, used=_has_towers)
    wd: float = update(4e-5, "weight decay", ge=0, common=True)
    decay_gains: bool = update(True, "decay also one-dimensional weights, such as gains", used=_has_towers)
    adam_alpha: float = update(
        0.9, "Adam's first beta; SGD's momentum", ge=0, lt=1, used=when("optimizer", "adam", "adamw", "sgd")
    )
    adam_beta: float = update(0.999, "Adam's second beta", ge=0, lt=1, used=when("optimizer", "adam", "adamw"))
    epsilon: float = update(1e-8, "the optimizer's epsilon", gt=0, used=lambda s: s.optimizer != "sgd")
    clip_grad_norm: float = update(0.0, "scale longer gradients down to this norm (0: never)", ge=0)

    scheduler: Literal["step", DasslSchedule, "annealed_cosine", StepSchedule, "plateau"] = schedule(
        "step", "the learning rate's schedule", common=True
    )
    epoches_decay: Annotated[tuple[int, ...], BeforeValidator(lambda value: _items(value, "_,"))] = schedule(
        (50, 100),
        "a period (20) or rising milestones (20_40), in epochs",
        stretches=True,
        used=_decays_in_steps,
        common=True,
    )
    lr_decay_ratio: float = schedule(
        0.1,
        "factor of each decay",
        gt=0,
        le=1,
        used=lambda s: _decays_in_steps(s) or s.scheduler in ("warmup_exp_decay_lr", "plateau"),
    )
    lr_decay_type: Literal["exponential", "fixed"] = schedule("exponential", "fixed holds the learning rate")
    end_lr: float = schedule(0.0, "lowest learning rate of the first group", ge=0)
    warmup_epochs: float = schedule(0.0, "length of the warm-up", ge=0, stretches=True, used=_rate_moves, common=True)
    warmup_type: Literal["linear", "constant"] = schedule("linear", "shape of the warm-up", used=_warms_up)
    warmup_factor: float = schedule(
        0.001,
        "share of the learning rate that the warm-up starts at",
        ge=0,
        le=1,
        used=lambda s: _warms_up(s) and s.scheduler not in ABSOLUTE_WARMUP,
    )
    warmup_lr: float = schedule(1e-5, "learning rate that the warm-up starts at", ge=0, used=_warms_up_absolutely)
    warmup_recount: bool = schedule(True, "the clock starts after the warm-up", used=_warms_up_absolutely)
    warmup_iters: int = schedule(0, "length of the warm-up in steps", ge=0, stretches=True, used=_rate_moves)
    max_iters: int = schedule(0, "steps of the schedule (default: the run's)", ge=0, stretches=True, used=_rate_moves)
    cycle_epochs: float = schedule(
        1.0, "epochs between decays", gt=0, stretches=True, used=when("scheduler", "warmup_exp_decay_lr")
    )
    plateau_metric: Literal["loss", Metric] = plateau("rank1", "a validation score, or the epoch's training loss")
    plateau_patience: int = plateau(10, "bad epochs that pass before a decay", ge=0)
    plateau_threshold: float = plateau(1e-4, "how much better than the best counts as better", ge=0)
    plateau_threshold_mode: Literal["rel", "abs"] = plateau("rel", "the threshold is relative or absolute")
    plateau_cooldown: int = plateau(0, "epochs ignored after a decay", ge=0)

    adapt_setting: Literal["", "lambda_cont", "temperature", "view_temperature", "margin", "tal_temperature"] = adapt(
        "", "the loss setting to move"
    )
    adapt_metric: Literal["loss", Metric] = adapt("loss", "a validation score, or the epoch's training loss")
    adapt_change: Literal["reduce", "add", "multi", "div"] = adapt("reduce", "how the factor changes the setting")
    adapt_factor: float = adapt(0.05, "size of a change", gt=0)
    adapt_range: Annotated[tuple[float, float], CommaList] = adapt((-1.0, 1.0), "where changes stop, as low,high")
    adapt_threshold: float = adapt(1e-4, "how much better than the last epoch counts as better", ge=0)
    adapt_patience: int = adapt(10, "bad epochs that pass before a change", ge=0)
    adapt_cooldown: int = adapt(0, "epochs ignored at the start and after a change", ge=0)

    flip_test: bool = scoring(False, "average each image's features with its mirror image's", common=True)
    hub_weight: float = scoring(0.0, "weight of the penalty on pictures that suit most training captions", ge=0)
    reranking: bool = scoring(False, "also report scores re-ranked by visual neighbours", free=True)
    rerank_weight: float = scoring(1.0, "weight of the neighbours' overlap", ge=0, free=True, scores=True)
    shortlist: int = scoring(
        0, "a method's second stage rescores only this many images a caption (default: all; 2000 in search)", ge=0
    )
    look_alikes: bool = scoring(False, "each of the best matches shares its score with those that look like it")
    check_outfits: bool = scoring(
        True, "with a backbone, a search demotes people whose top and trousers have each other's colours"
    )

    device: str = machine(
        "auto", "auto, cpu, cuda, cuda:N or mps; auto takes a GPU where one works", saved=False, common=True
    )
    gpus: Annotated[tuple[Annotated[int, Field(ge=0)], ...], CommaList] = machine(
        (), "GPUs to use, such as 0,1 (default: all that get 32 pairs or more)", saved=False, common=True
    )
    num_workers: int = machine(
        -1, "loader processes (default: with a GPU, the job's spare cores, up to 16)", ge=-1, common=True
    )
    compile: bool = machine(False, "compile the network's blocks with torch.compile")
    activation_checkpointing: bool = machine(
        False, "recompute activations in the backward pass, to save memory", common=True
    )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, values: dict[str, object]) -> dict[str, object]:
        """Lets each `Options` class check its own settings, and fill in its defaults."""
        if unknown := unknown_settings(values):
            raise ValueError(f"There is no setting {unknown[0]!r}.{did_you_mean(unknown[0], ABOUT)}".rstrip("."))
        values = dict(values)
        for owner in dict.fromkeys(OWNERS.values()):
            if owner is not CoreSettings:
                checked = owner(**{name: values[name] for name in owner.model_fields if name in values})
                values |= {name: value for name, value in checked if OWNERS[name] is owner}
        return values

    @property
    def training_size(self) -> tuple[int, ...]:
        """The height and width of a training image."""
        if self.training_scale == 1:
            return self.image_size
        return tuple(min(side, 16 * max(1, round(side * self.training_scale / 16))) for side in self.image_size)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device.lower()):
            raise ValueError("there is no such device")
        return device.lower()

    @field_validator("image_size", mode="wrap")
    @classmethod
    def _height_and_width(cls, value: object, parse: Callable[[object], tuple[int, ...]]) -> tuple[int, ...]:
        size = parse(() if value == "native" else value)
        if len(size) > 2 or not all(16 <= side <= limits.INPUT_SIDE for side in size):
            raise ValueError(f"give height x width, such as 384x128, each from 16 to {limits.INPUT_SIDE}")
        return size * 2 if len(size) == 1 else size

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.method not in METHODS and f"method {self.method}" not in self.from_plugins:
            raise ValueError(f"--method {self.method!r}: choose one of {', '.join(METHODS)}, or pass its --plugin")
        for name in self.augment:
            if name not in AUGMENTATIONS and f"augmentation {name}" not in {*ENTRIES, *self.from_plugins}:
                raise ValueError(f"--augment {name!r}: choose from {', '.join(AUGMENTATIONS)}, or pass its --plugin")
        if not self.losses:
            raise ValueError("--losses is empty: name at least one loss")
        if self.resume and self.overwrite:
            raise ValueError("--resume continues a run and --overwrite replaces it: give one of them")
        if self.gpus and self.device not in ("auto", "cuda"):
            raise ValueError(f"--device {self.device} and --gpus both choose the device: give one of them")
        if self.sampler != "random" and self.batch_size % self.pairs_per_identity:
            raise ValueError(
                f"--batch_size {self.batch_size} must be a multiple of --pairs_per_identity {self.pairs_per_identity}"
            )
        self._check_schedule()
        self._check_adaptation()
        return self

    def _check_schedule(self) -> None:
        decay = self.epoches_decay
        whole_run = self.scheduler == "single_step" and len(decay) == 1  # there, a period of 0 or less is allowed
        if not whole_run and (not decay or any(a >= b for a, b in pairwise((0, *decay)))):
            raise ValueError(
                f"--epoches_decay {'_'.join(map(str, decay))}: give a positive period (20) or rising milestones (20_40)"
            )
        if self.end_lr > self.lr:
            raise ValueError(f"--end_lr {self.end_lr} is above --lr {self.lr}: lower the floor")
        if self.lr_decay_type == "fixed" and self.scheduler not in ("step", "constant_lr"):
            raise ValueError(f"--lr_decay_type fixed contradicts --scheduler {self.scheduler}: give one of them")
        if self.scheduler == "plateau" and self.lr_decay_ratio == 1:
            raise ValueError("--scheduler plateau needs --lr_decay_ratio below 1")
        if self.scheduler not in PER_STEP and (self.warmup_iters or self.max_iters or self.warmup_epochs % 1):
            raise ValueError(
                f"--scheduler {self.scheduler} moves once an epoch, so it takes whole --warmup_epochs, and neither "
                f"--warmup_iters nor --max_iters. These move each step: {', '.join(PER_STEP)}"
            )

    def _check_adaptation(self) -> None:
        if not (name := self.adapt_setting):
            return
        low, high = self.adapt_range
        if not ABOUT[name].used(self):
            raise ValueError(f"--adapt_setting {name} would have no effect: none of this run's losses uses it")
        if not low <= getattr(self, name) <= high:
            raise ValueError(f"--{name} {getattr(self, name)} lies outside --adapt_range {low},{high}")
        if "temperature" in name and self.adapt_change == "reduce" and low <= 0:
            raise ValueError(f"--{name} must stay positive: give an --adapt_range above 0, such as 0.005,1")


def unknown_settings(values: Mapping[str, object]) -> list[str]:
    """Lists the names that are not declared, and that do not belong to a plug-in which the run records."""
    recorded = values.get("from_plugins")
    of_plugins = {name for names in recorded.values() for name in names} if isinstance(recorded, dict) else set()
    return [name for name in values if name not in ABOUT and name not in of_plugins]


add_settings(CoreSettings)
