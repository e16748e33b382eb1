"""Puts a model on its devices, and wraps it for them."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tbps.models.model import Model
from tbps.settings import Settings
from tbps.utils import distributed
from tbps.utils.devices import HOST_PREFIX, choose_devices
from tbps.utils.errors import UserError


class DataParallel(nn.DataParallel):
    """PyTorch's, except that it can stay off the GPUs, and that a batch's host copies stay on the host."""

    def __init__(self, model: nn.Module, gpus: Sequence[int]) -> None:
        if gpus:
            super().__init__(model, list(gpus))
        else:  # PyTorch's constructor would take every GPU that it sees
            nn.Module.__init__(self)
            self.module, self.device_ids = model, []

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]) -> Any:
        if not inputs or not isinstance(inputs[0], dict):
            return super().scatter(inputs, kwargs, device_ids)
        batch, *rest = inputs
        hosted = {name: tensor for name, tensor in batch.items() if name.startswith(HOST_PREFIX)}
        others = {name: tensor for name, tensor in batch.items() if name not in hosted}
        shares, options = super().scatter((others, *rest), kwargs, device_ids)
        for name, tensor in hosted.items():
            for share, rows in zip(shares, tensor.chunk(len(device_ids)), strict=True):
                share[0][name] = rows
        return shares, options


def training_devices(settings: Settings) -> list[torch.device]:
    """The devices that this process trains on."""
    pairs = min(settings.micro_batch_size or settings.batch_size, settings.batch_size)
    return choose_devices(settings.device, settings.gpus, pairs)


def gpus_among(devices: Sequence[torch.device]) -> list[int]:
    """The indices of the CUDA devices."""
    return [device.index for device in devices if device.type == "cuda"]


def place(model: Model, devices: Sequence[torch.device]) -> nn.Module:
    """The model in `DataParallel` or, under torchrun, in `DistributedDataParallel`."""
    gpus = gpus_among(devices)
    distributed.join(gpus)
    model.move_to(devices[0])
    if gpus:
        torch.backends.cudnn.benchmark = True
    if model.settings.compile:
        if len(gpus) > 1:
            raise UserError("--compile needs one process a GPU. Launch with torchrun, or choose one with --gpus.")
        model.compile_blocks()
    if not distributed.launched():
        return DataParallel(model, gpus).train(model.training)
    # Each process keeps its own BatchNorm statistics. Older PyTorch has another name for that option.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # With no device_ids it leaves the inputs where they are, so a batch's host copies stay on the host.
    return DistributedDataParallel(model, **options).train(model.training)
