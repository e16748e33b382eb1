"""The six builders that training and testing are made of.

`args` is the parsed settings, or any namespace with NAFS's attribute names, the rest taking their defaults.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tbps.checkpoint import Checkpoint, open_checkpoint
from tbps.datasets.annotations import Annotations
from tbps.datasets.layout import check_paths
from tbps.datasets.loading import make_loader
from tbps.datasets.pedes import CuhkPedes, Views
from tbps.datasets.sampler import EpochSampler
from tbps.datasets.transforms import normalised
from tbps.errors import UserError, first_line
from tbps.models.model import Model
from tbps.recipe import as_settings, given_values
from tbps.run_folder import BEST, LAST, run_folders
from tbps.settings import Settings
from tbps.training.optimizer import build_optimizer
from tbps.training.placement import place, training_devices
from tbps.training.plateau import RateOnPlateau
from tbps.training.schedules import build_schedule
from tbps.utils.directory import PathLike, makedir
from tbps.utils.logs import start_logging

log = logging.getLogger(__name__)

Parameters = Tensor | Iterable[Tensor] | None


def data_config(
    image_dir: PathLike,
    anno_dir: PathLike | None,
    batch_size: int,
    split: str,
    max_length: int,
    transform: Callable[[Any], Any] | None,
    vocab_path: str = "",
    min_word_count: int = 0,
    cap_transform: Callable[[str], str] | None = None,
    *,
    image_size: Sequence[int] = (384, 128),
    num_workers: int = -1,
    seed: int | None = None,
    pairs_per_identity: int = 0,
    annotations: Annotations | None = None,
    views: Views | None = None,
    device: torch.device | None = None,
    persistent: bool = False,
) -> DataLoader:
    """A loader of (images, captions, labels). `train` shuffles and drops the last short batch.

    With `seed`, order and augmentation follow from it and from `loader.batch_sampler.set_epoch`, and each process of
    a torchrun launch gets its share of a batch. With `views`, a batch is a dict of a method's inputs.
    """
    dataset = CuhkPedes(
        *(image_dir, anno_dir, split, max_length, transform or normalised, None),
        *(cap_transform, vocab_path, min_word_count),
        image_size=image_size,
        annotations=annotations,
        views=views,
    )
    loader = partial(make_loader, dataset, num_workers, device=device, persistent=persistent)
    if dataset.split != "train":
        return loader(batch_size=batch_size)
    sampler = EpochSampler(dataset.labels, batch_size, seed or 0, pairs_per_identity)  # refuses too large a batch
    if seed is None and not pairs_per_identity:
        return loader(batch_size=batch_size, shuffle=True, drop_last=True)
    return loader(batch_sampler=sampler)


def get_image_unique(
    image_dir: PathLike, anno_dir: PathLike | None, batch_size: int, split: str, max_length: int, transform: Any
) -> list[int]:
    """For each pair, 1 at its image's first appearance, else 0. `batch_size` is there for NAFS's callers."""
    return CuhkPedes(image_dir, anno_dir, split, max_length, transform).unique


def network_config(
    args: Any,
    split: str = "train",
    param: Parameters = None,
    resume: bool = False,
    model_path: PathLike | None = None,
    param2: Parameters = None,
    *,
    checkpoint: Checkpoint | None = None,
    captions: Sequence[str] | None = None,
    devices: Sequence[torch.device] | None = None,
) -> tuple[Any, Any]:
    """The network, wrapped for its devices, and its optimizer, which is None unless `split` is `train`.

    With `resume`, `model_path` is a checkpoint to restore, unless it is already open as `checkpoint`.
    Without, it is pretrained CNN weights. `param` and `param2` join the first group.
    """
    settings = as_settings(args)
    if resume:
        checkpoint = checkpoint or open_checkpoint(str(model_path or run_folders(settings)[0] / LAST), mapped=False)
        model = checkpoint.build_model(given_values(args), scoring=split != "train")
        settings = model.settings
    elif settings.init_from:
        model = _initialised(settings, open_checkpoint(settings.init_from), captions)
    else:
        model = Model(settings.model_copy(update={"model_path": str(model_path or "")}), captions=captions)
    args.start_epoch = checkpoint.epoch + 1 if resume and checkpoint else 0
    counts = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    log.info(
        "%s: %s parameters, %s of them trainable",
        *(settings.method, f"{sum(n for n, _ in counts):,}", f"{sum(n for n, trains in counts if trains):,}"),
    )
    network = place(model.train(split == "train"), devices or training_devices(settings))
    if split != "train":
        return network, None

    groups = model.parameter_groups()
    for extra in (param, param2):
        groups[0]["params"] += [] if extra is None else [extra] if isinstance(extra, Tensor) else list(extra)
    optimizer = build_optimizer(groups, settings)
    if resume and checkpoint:
        _restore_optimizer(optimizer, checkpoint)
    return network, optimizer


def _initialised(settings: Settings, source: Checkpoint, captions: Sequence[str] | None) -> Model:
    parts = source.parts and {name: part for name, part in source.parts.items() if name != "word_ids"}
    model = Model(settings.model_copy(update={"pretrained": False, "model_path": ""}), parts=parts, captions=captions)
    source.initialise(model)
    return model


def _restore_optimizer(optimizer: Optimizer, checkpoint: Checkpoint) -> None:
    if checkpoint.from_nafs:
        log.warning("NAFS wrote %s: its weights and epoch are taken, with a fresh optimizer", checkpoint.path)
        return
    try:
        optimizer.load_state_dict(checkpoint.content["optimizer"])
    except ValueError as error:
        raise UserError(
            f"The optimizer in {checkpoint.path} is for other parameters: {first_line(error)}. "
            "Use the losses, `param` and `param2` that it was saved with."
        ) from None


def lr_scheduler(optimizer: Optimizer, args: Any, *, steps_per_epoch: int = 0, step: int | None = None) -> LRScheduler:
    """The rate's scheduler, as it stands at `args.start_epoch`, or at `step` for one that moves each step.

    Those need `steps_per_epoch`, here or in `args`. `plateau` is stepped with its metric.
    """
    settings, epoch = as_settings(args), getattr(args, "start_epoch", 0)
    if settings.scheduler == "plateau":
        return RateOnPlateau(optimizer, settings)
    steps_per_epoch = steps_per_epoch or getattr(args, "steps_per_epoch", 0)
    return build_schedule(
        optimizer, settings, steps_per_epoch, epoch, epoch * steps_per_epoch if step is None else step
    )


def log_config(args: Any, ca: str) -> None:
    """Logs to the console and to `<log_dir>/<ca>.log`, starting with the settings."""
    settings = as_settings(args)
    checkpoints, logs = run_folders(settings)
    makedir(logs)
    start_logging(logs / f"{ca}.log")
    values = settings.stored() | {"checkpoint_dir": checkpoints, "log_dir": logs}
    log.info("Settings: %s", ", ".join(f"{name}={value}" for name, value in values.items()))


def dir_config(args: Any) -> None:
    """Checks the data's folders, and makes the run's."""
    settings = as_settings(args)
    check_paths(settings.image_dir, settings.anno_dir)
    checkpoints, logs = run_folders(settings)
    makedir(logs)
    makedir(checkpoints / BEST.parent)
