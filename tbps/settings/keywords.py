"""The settings as typed keywords, for an editor to complete. scripts/keywords.py generates this file."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from tbps.utils.directory import PathLike

Several = PathLike | int | Sequence[PathLike | float] | Mapping[str, str | float]  # or as typed, such as "0,1"


class MachineKeywords(TypedDict, total=False):
    """Where a model runs."""

    device: str
    gpus: Several
    precision: Literal["auto", "fp32", "bf16", "fp16"]


class CaptionKeywords(MachineKeywords, total=False):
    """Of `caption`."""

    batch_size: int
    seed: int
    image_size: Several
    image_positions: Literal["auto", "interpolated", "selected"]
    flip_test: bool
    tokenizer: PathLike
    plugin: Several


class ModelKeywords(MachineKeywords, total=False):
    """Of a model that is used."""

    model_path: PathLike
    backbone: PathLike
    language_model: PathLike
    tokenizer: PathLike
    image_size: Several
    image_positions: Literal["auto", "interpolated", "selected"]
    batch_size: int
    flip_test: bool
    num_workers: int
    focal_type: Literal["none", "equal", "prob"]
    lambda_softmax: float
    cosine_weight: float
    shortlist: int
    matcher_weight: float
    look_alikes: bool
    check_outfits: bool
    CMPM: bool
    CMPC: bool
    CONT: bool
    losses: Several
    micro_batch_size: int
    compile: bool
    pixel_statistics: Literal["processor", "family"]
    plugin: Several


class TestKeywords(ModelKeywords, total=False):
    """Of `test`."""

    image_dir: PathLike
    anno_dir: PathLike
    columns: Several
    checkpoint_dir: PathLike
    log_dir: PathLike
    reranking: bool
    rerank_weight: float


class TrainKeywords(TestKeywords, total=False):
    """Of `train`."""

    nsave: PathLike
    resume: bool
    overwrite: bool
    init_from: PathLike
    ckpt_steps: int
    save_every: int
    tensorboard: bool
    also_train_on: Several
    validate_on: PathLike
    skip_unreadable: float
    generate_sample: bool
    select_on: Literal["val", "last", "test"]
    select_metric: Literal["rank1", "rank5", "rank10", "mAP", "mINP"]
    holdout: float
    split_seed: int
    group_repeats: bool
    vocab_path: PathLike
    min_word_count: int
    num_classes: int
    method: str
    pretrained: bool
    imagenet_weights: Literal["a1", "tv"]
    image_model: Literal["resnet50", "resnet18", "mobilenet_v2", "resnet_tiny"]
    max_length: int
    feature_size: int
    cnn_dropout_keep: float
    text_dropout: float
    frozen_layers: int
    frozen_text_layers: int
    constraints_images: bool
    constraints_text: bool
    augment: Several
    erase_area: float
    patch_dropout: float
    training_scale: float
    word_dropout: float
    back_translation: float
    caption_noise: float
    seed: int
    num_epoches: int
    eval_steps: int
    sampler: Literal["random", "identity", "balanced"]
    pairs_per_identity: int
    ema_decay: float
    initial_share: float
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop", "adadelta", "adagrad"]
    lr: float
    branch_lr_factor: float
    head_lr_factor: float
    bias_lr_factor: float
    layer_decay: float
    wd: float
    decay_gains: bool
    adam_alpha: float
    adam_beta: float
    epsilon: float
    clip_grad_norm: float
    scheduler: str
    epoches_decay: Several
    lr_decay_ratio: float
    lr_decay_type: Literal["exponential", "fixed"]
    end_lr: float
    warmup_epochs: float
    warmup_type: Literal["linear", "constant"]
    warmup_factor: float
    warmup_lr: float
    warmup_recount: bool
    warmup_iters: int
    max_iters: int
    cycle_epochs: float
    plateau_metric: Literal["loss", "rank1", "rank5", "rank10", "mAP", "mINP"]
    plateau_patience: int
    plateau_threshold: float
    plateau_threshold_mode: Literal["rel", "abs"]
    plateau_cooldown: int
    adapt_setting: str
    adapt_metric: Literal["loss", "rank1", "rank5", "rank10", "mAP", "mINP"]
    adapt_change: Literal["reduce", "add", "multi", "div"]
    adapt_factor: float
    adapt_range: Several
    adapt_threshold: float
    adapt_patience: int
    adapt_cooldown: int
    hub_weight: float
    activation_checkpointing: bool
    temperature: float
    view_temperature: float
    margin: float
    tal_temperature: float
    matcher_layers: int
    matcher_width: int
    train_towers: bool
    refit_images: int
    part2: int
    part3: int
    staircase_stages: int
    lambda_cont: float
    cnn_stages: int
    text_pooling: Literal["max", "mean"]
    pool_stripes: int
    lstm_size: int
    masked_retrieval: bool
    consensus: bool
    head_batch_statistics: bool
    masked_share: float
    student_layers: int
