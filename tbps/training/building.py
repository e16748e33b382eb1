"""Builds the pieces of a run. `tbps.train` and NAFS's builders in `tbps.config` both call these functions."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tbps.datasets.loading import make_loader
from tbps.datasets.pedes import PairDataset
from tbps.datasets.sampler import EpochSampler
from tbps.models.checkpoint import Checkpoint, open_checkpoint
from tbps.models.model import Model
from tbps.settings import Settings
from tbps.training.optimizer import build_optimizer
from tbps.training.schedules import RateOnPlateau, build_schedule
from tbps.utils.errors import UserError, first_line

log = logging.getLogger(__name__)


def pair_loader(
    dataset: PairDataset,
    batch_size: int,
    num_workers: int,
    *,
    seed: int | None = None,
    pairs_per_identity: int = 0,
    balanced: bool = False,
    device: torch.device | None = None,
    persistent: bool = False,
) -> DataLoader:
    """A loader of one split. That of the training split shuffles, and drops the last short batch.

    With a `seed`, order and augmentation follow from it and from `loader.batch_sampler.set_epoch`, and each process of
    a torchrun launch gets its share of a batch.
    """
    loader = partial(make_loader, dataset, num_workers, device=device, persistent=persistent)
    if dataset.split != "train":
        return loader(batch_size=batch_size)
    # It refuses too large a batch, so it is built in any case.
    sampler = EpochSampler(dataset.labels, batch_size, seed or 0, pairs_per_identity, balanced=balanced)
    if seed is None and not pairs_per_identity:
        return loader(batch_size=batch_size, shuffle=True, drop_last=True)
    return loader(batch_sampler=sampler)


def new_model(settings: Settings, captions: Sequence[str] | None, source: Checkpoint | None = None) -> Model:
    """The model that a run starts with: from pretrained parts, or from `source`, the checkpoint in `init_from`."""
    if not settings.init_from:
        return Model(settings, captions=captions)
    source = source or open_checkpoint(settings.init_from)
    parts = source.parts and source.parts.copy()
    if parts:
        parts.pop("word_ids", None)  # the new run's captions have words of their own
    model = Model(settings.replace(pretrained=False, model_path=""), parts=parts, captions=captions)
    source.initialise(model)
    return model


def log_size(model: Model) -> None:
    """Logs the number of parameters."""
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    log.info("%s", f"{model.settings.method}: {total:,} parameters, {trainable:,} of them trainable")


def optimizer_for(model: Model, resumed: Checkpoint | None = None, extra: Iterable[Tensor] = ()) -> Optimizer:
    """The model's optimizer, with the state that it had in `resumed`. `extra` parameters join the first group."""
    groups = model.parameter_groups()
    groups[0]["params"] += extra
    optimizer = build_optimizer(groups, model.settings)
    if resumed and not resumed.training:
        log.warning(
            "%s wrote %s: its weights and epoch are taken, with a fresh optimizer", resumed.written_by, resumed.path
        )
    elif resumed and resumed.training:
        try:
            optimizer.load_state_dict(resumed.training.optimizer)
        except ValueError as error:
            raise UserError(
                f"The optimizer in {resumed.path} is for other parameters: {first_line(error)}. "
                "Use the losses, `param` and `param2` that it was saved with."
            ) from None
    return optimizer


def scheduler_for(optimizer: Optimizer, settings: Settings, steps_per_epoch: int, epoch: int, step: int) -> LRScheduler:
    """The rate's scheduler, as it stands at this epoch and step."""
    if settings.scheduler == "plateau":
        return RateOnPlateau(optimizer, settings)
    return build_schedule(optimizer, settings, steps_per_epoch, epoch, step)
