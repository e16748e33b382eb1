"""NAFS's six builders, as adapters over the functions that `tbps.train` calls.

`args` is the parsed settings, or any namespace with NAFS's attribute names, the rest taking their defaults.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tbps.datasets import check_paths
from tbps.datasets.annotations import Annotations
from tbps.datasets.loaders import EpochSampler, make_loader
from tbps.datasets.pedes import CuhkPedes, Views
from tbps.datasets.transforms import normalised
from tbps.models.checkpoint import Checkpoint, open_checkpoint
from tbps.models.run_folder import LAST, make_run_folders, run_folders
from tbps.settings import Settings, as_settings, describe_settings, given_values
from tbps.training.launch import new_model
from tbps.training.optimizer import optimizer_for
from tbps.training.plan import log_size
from tbps.training.schedules import scheduler_for
from tbps.training.step import place, training_devices
from tbps.utils import PathLike, log, start_logging

Transform = Callable[[Image.Image], object]
Parameters = Tensor | Iterable[Tensor] | None


def data_config(
    image_dir: PathLike,
    anno_dir: PathLike | None,
    batch_size: int,
    split: str,
    max_length: int,
    transform: Transform | None,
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
    """Builds a loader of (images, captions, labels). `train` shuffles and drops the last short batch.

    With `seed`, order and augmentation follow from it and from `loader.batch_sampler.set_epoch`, and each process of
    a torchrun launch gets its share of a batch. With `views`, a batch is a dict of a method's inputs.
    """
    dataset = CuhkPedes(
        image_dir,
        anno_dir,
        split,
        max_length,
        transform or normalised,
        cap_transform=cap_transform,
        vocab_path=vocab_path,
        min_word_count=min_word_count,
        image_size=image_size,
        annotations=annotations,
        views=views,
    )
    is_training = dataset.split == "train"
    order: dict[str, object] = {"batch_size": batch_size, "shuffle": is_training, "drop_last": is_training}
    if is_training:  # the sampler is made in any case, since it refuses too large a batch
        sampler = EpochSampler(dataset.labels, batch_size, seed or 0, pairs_per_identity)
        order = order if seed is None and not pairs_per_identity else {"batch_sampler": sampler}
    return make_loader(dataset, num_workers, device=device, persistent=persistent, **order)


def get_image_unique(
    image_dir: PathLike, anno_dir: PathLike | None, batch_size: int, split: str, max_length: int, transform: Transform
) -> list[int]:
    """Gives each pair 1 at its image's first appearance, else 0. `batch_size` is there for NAFS's callers."""
    return CuhkPedes(image_dir, anno_dir, split, max_length, transform).unique


def network_config(
    args: Namespace,
    split: str = "train",
    param: Parameters = None,
    resume: bool = False,
    model_path: PathLike | None = None,
    param2: Parameters = None,
    *,
    checkpoint: Checkpoint | None = None,
    captions: Sequence[str] | None = None,
    devices: Sequence[torch.device] | None = None,
) -> tuple[torch.nn.Module, Optimizer | None]:
    """Builds the network, wrapped for its devices, and its optimizer, which is None unless `split` is `train`.

    With `resume`, `model_path` is a checkpoint to restore, unless it is already open as `checkpoint`.
    Without, it is pretrained CNN weights. `param` and `param2` join the first group.
    """
    settings = as_settings(args)
    resumed = None
    if resume:
        resumed = checkpoint or open_checkpoint(str(model_path or run_folders(settings)[0] / LAST), mapped=False)
        model = resumed.build_model(given_values(args), scoring=split != "train")
    else:
        model = new_model(settings.replace(model_path=str(model_path or "")), captions)
    args.start_epoch = resumed.epoch + 1 if resumed else 0  # NAFS's loop reads it there
    log_size(model)
    network = place(model.train(split == "train"), devices or training_devices(model.settings))
    optimizer = optimizer_for(model, resumed, [*_listed(param), *_listed(param2)]) if split == "train" else None
    return network, optimizer


def _listed(parameters: Parameters) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters or ())


def lr_scheduler(
    optimizer: Optimizer, args: Namespace | Settings, *, steps_per_epoch: int = 0, step: int | None = None
) -> LRScheduler:
    """Builds the rate's scheduler, as it stands at `args.start_epoch`, or at `step` for one that moves each step.

    Those need `steps_per_epoch`, here or in `args`. `plateau` is stepped with its metric.
    """
    epoch = getattr(args, "start_epoch", 0)
    steps_per_epoch = steps_per_epoch or getattr(args, "steps_per_epoch", 0)
    step = epoch * steps_per_epoch if step is None else step
    return scheduler_for(optimizer, as_settings(args), steps_per_epoch, epoch, step)


def log_config(args: Namespace, ca: str) -> None:
    """Logs to the console and to `<log_dir>/<ca>.log`, starting with the settings."""
    settings = as_settings(args)
    start_logging(run_folders(settings)[1] / f"{ca}.log")
    log.info("Settings: %s", describe_settings(settings))


def dir_config(args: Namespace) -> None:
    """Checks the data's folders, and makes the run's."""
    settings = as_settings(args)
    check_paths(settings.image_dir, settings.anno_dir)
    make_run_folders(settings)
