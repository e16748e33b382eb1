"""One training step, the same on one device, on many, and in micro-batches."""

import inspect
import json
import math
import random
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.stateless import NamedMemberAccessor, _reparametrize_module

from tbps.models.inputs import SWAPPED_ON_HOST
from tbps.models.kernels import buffers_kept
from tbps.models.model import TOWERS, Model, in_fp32
from tbps.settings import Settings
from tbps.utils import UserError, distributed
from tbps.utils.devices import (
    HOST_PREFIX,
    autocast,
    choose_devices,
    device_of,
    gpus_among,
    has_fast_bf16,
    send,
    smallest_share,
    to_device,
)
from tbps.utils.seeds import derive
from tbps.utils.tensors import Features, concatenate

CARRIED = ("label", "index", "weight", "attributes", "camera")  # go from the batch to the losses as they are


class DataParallel(nn.DataParallel):
    """PyTorch's, except that it can stay off the GPUs, and that host copies and frozen weights stay where they are."""

    def __init__(self, model: nn.Module, gpus: Sequence[int]) -> None:
        if gpus:
            super().__init__(model, list(gpus))
        else:  # PyTorch's constructor would take every GPU that it sees
            nn.Module.__init__(self)
            self.module = model
            self.device_ids = []
        self._copy_on = cache(lambda gpu, weight, version: weight.detach().to(torch.device("cuda", gpu)))

    def replicate(self, module: nn.Module, device_ids: Sequence[Any]) -> list[nn.Module]:
        """Hides the towers' frozen weights from PyTorch, which would send them out and their gradients back."""
        frozen = {name: x for name, x in module.named_parameters() if name.startswith(TOWERS) and not x.requires_grad}
        with _reparametrize_module(module, dict.fromkeys(frozen)):  # type: ignore[arg-type]
            replicas = super().replicate(module, device_ids)
        for replica, gpu in zip(replicas, device_ids, strict=True):
            copies = {name: self._copy_on(gpu, weight, weight._version) for name, weight in frozen.items()}
            NamedMemberAccessor(replica).set_tensors_dict(copies)
        return replicas

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]) -> Any:
        if not inputs or not isinstance(inputs[0], dict):
            return super().scatter(inputs, kwargs, device_ids)
        batch, *rest = inputs
        hosted = {name: tensor for name, tensor in batch.items() if name.startswith(HOST_PREFIX)}
        others = {name: tensor for name, tensor in batch.items() if name not in hosted}
        shares, _ = super().scatter((others, *rest), None, device_ids)
        for name, tensor in hosted.items():
            for share, rows in zip(shares, tensor.chunk(len(device_ids)), strict=True):
                share[0][name] = rows
        return shares, [kwargs or {}] * len(shares)  # a small batch has fewer shares than there are devices


Network = nn.DataParallel | DistributedDataParallel  # a `Model`, as its `module`, wrapped for its devices


def training_devices(settings: Settings) -> list[torch.device]:
    """Chooses the devices that this process trains on."""
    pairs = min(settings.micro_batch_size or settings.batch_size, settings.batch_size)
    return choose_devices(settings.device, settings.gpus, pairs)


def place(model: Model, devices: Sequence[torch.device]) -> Network:
    """Moves the model to its devices, and wraps it in `DataParallel` or, under torchrun, `DistributedDataParallel`."""
    gpus = gpus_among(devices)
    distributed.join(devices[0])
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


def count_chunks(model: Model, settings: Settings, gpus: int) -> int:
    """Counts the micro-batches that this process divides its share of a batch into, and refuses too small ones."""
    share = settings.batch_size // distributed.world_size()
    chunks = math.ceil(share / (settings.micro_batch_size or share))
    normalises = any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules())
    smallest = min(smallest_share(size, gpus or 1) for size in (share // chunks, math.ceil(share / chunks)))
    if smallest < 2 and normalises and not settings.backbone:
        raise UserError(
            "BatchNorm needs at least 2 pairs at a time on each device. Change --batch_size or --micro_batch_size."
        )
    return chunks


class Stepper:
    """Computes one batch's gradients, and applies them.

    A batch in several micro-batches uses gradient caching (Gao et al., 2021). All chunks but the last first run without
    a graph. The loss then sees the whole batch, and gives those chunks' features their gradients. Finally each of
    those chunks runs again, with the same seed, to pass the gradients on to the weights.
    """

    def __init__(self, network: Network, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
        self.network = network
        self.optimizer = optimizer
        self.settings = settings
        self.model: Model = network.module
        self.device = device_of(self.model)
        self.gpus: list[int] = list(network.device_ids) if isinstance(network, nn.DataParallel) else []
        self.precision = settings.precision
        if self.precision == "auto" and not all(has_fast_bf16(torch.device("cuda", gpu)) for gpu in self.gpus):
            self.precision = "fp32"  # the replicas must agree
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self._norm = torch.zeros(())
        self.gradient_norm = 0.0  # of the last step, before clipping
        self.chunks = count_chunks(self.model, settings, len(self.gpus))

    def _split(self, batch: Features) -> list[Features]:
        tensors = {name: tensor for name, tensor in batch.items() if name != "fields"}
        batch = to_device(tensors, self.device, keep=(*self.model.host_inputs, *SWAPPED_ON_HOST))
        pieces = [tensor.tensor_split(self.chunks) for tensor in batch.values()]
        return [dict(zip(batch, chunk, strict=True)) for chunk in zip(*pieces, strict=True)]

    def _fields(self, texts: Any) -> dict[str, Any]:
        """Gathers the whole batch's fields, which each pair brings as JSON. Numbers become tensors."""
        pairs = [json.loads(text) for share in distributed.gather_objects(texts) for text in share]
        fields: dict[str, Any] = {name: [pair[name] for pair in pairs] for name in pairs[0]}
        for name, values in fields.items():
            with suppress(TypeError, ValueError, RuntimeError):
                fields[name] = send(torch.tensor(values), self.device)
        return fields

    def _forward(self, network: nn.Module, chunks: list[Features], number: int, step: int, **options: bool) -> Features:
        seed = derive(self.settings.seed, "step", step)
        torch.manual_seed(derive(seed, distributed.rank(), number))
        # A plug-in's `forward` may also draw from Python or NumPy, as mixup does. The caller gets their states back.
        states = random.getstate(), np.random.get_state()
        random.seed(torch.initial_seed())
        np.random.seed(torch.initial_seed() % 2**32)
        if len(self.gpus) > 1:  # or every replica would draw the same dropout masks
            for replica, gpu in enumerate(self.gpus):
                torch.cuda.default_generators[gpu].manual_seed(derive(seed, "replica", replica, number))
        with autocast(self.precision, self.device):
            features = in_fp32(network(chunks[number], seed, **options))
        random.setstate(states[0])
        np.random.set_state(states[1])
        return features | {name: chunks[number][name] for name in CARRIED if name in chunks[number]}

    @torch.no_grad()
    def _without_graph(self, chunks: list[Features], count: int, step: int, **options: bool) -> list[Features]:
        # DataParallel must split the chunk as it will in the replay; DistributedDataParallel has nothing to do here.
        network = self.model if isinstance(self.network, DistributedDataParallel) else self.network
        with buffers_kept(self.model) if count else nullcontext():
            return [self._forward(network, chunks, number, step, **options) for number in range(count)]

    def _sharing_gradients(self, now: bool) -> AbstractContextManager[object]:
        """The processes need to average their gradients only in a step's last backward pass."""
        return nullcontext() if now or not isinstance(self.network, DistributedDataParallel) else self.network.no_sync()

    def _backward(self, features: Features, gradients: Mapping[str, Tensor | None]) -> None:
        # DistributedDataParallel waits until the pass has reached every parameter, also those that no loss uses.
        roots = {name: tensor for name, tensor in features.items() if tensor.requires_grad}
        roots |= self.model.loss_parameters()
        given = [
            torch.zeros_like(root) if gradients.get(name) is None else gradients[name] for name, root in roots.items()
        ]
        torch.autograd.backward(list(roots.values()), given)

    def features(self, batch: Features, *, images_only: bool = False) -> Features:
        """Computes the features of the whole batch, without gradients."""
        chunks = self._without_graph(self._split(batch), self.chunks, 0, images_only=images_only)
        return distributed.gather_rows(concatenate(chunks))

    def gradients(self, batch: Features, step: int, epochs_done: float, settings: Settings) -> dict[str, float]:
        """Leaves the whole batch's gradients on the parameters, and returns the losses."""
        chunks = self._split(batch)
        cached = self._without_graph(chunks, len(chunks) - 1, step)
        with self._sharing_gradients(not cached):
            live = self._forward(self.network, chunks, len(cached), step)
            for name, tensor in (item for features in cached for item in features.items()):
                tensor.requires_grad_(live[name].requires_grad)
            features = distributed.gather_rows(concatenate([*cached, live]) if cached else live)
            fields: dict[str, Any] = {"fields": self._fields(batch["fields"])} if "fields" in batch else {}
            terms = self.model.losses(features | fields, settings, epochs_done)
            total = torch.stack(list(terms.values())).sum()
            self._backward(live | {"loss": self.scaler.scale(total)}, {"loss": torch.ones_like(total)})
        for number, leaves in enumerate(cached):
            with self._sharing_gradients(number == len(cached) - 1):
                again = self._forward(self.network, chunks, number, step)
                self._backward(again, {name: leaf.grad for name, leaf in leaves.items()})
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        self._norm = nn.utils.get_total_norm(gradients)
        # The step's one wait for the device. It comes once the backward pass is queued, and before any weight changes.
        self.gradient_norm, *numbers = torch.stack([self._norm, total, *terms.values()]).tolist()
        values = dict(zip(("total", *terms), numbers, strict=True))
        self._check_finite(values, step)
        return values

    def _check_finite(self, losses: dict[str, float], step: int) -> None:
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            culprit = f"loss term {', '.join(broken[1:] or broken)}"
        elif not math.isfinite(self.gradient_norm) and not self.scaler.is_enabled():
            culprit = "gradient"
        else:
            return
        raise UserError(
            f"The {culprit} is not finite at step {step}, so the run stopped before the update. "
            "Any last.pth.tar is from before. Start a new run with a lower --lr, or with --precision fp32."
        )

    def update(self) -> None:
        """Applies the gradients. In fp16, a step whose gradients overflowed is skipped, and the loss scale falls."""
        if math.isfinite(self.gradient_norm):
            if self.settings.clip_grad_norm:
                nn.utils.clip_grads_with_norm_(self.model.parameters(), self.settings.clip_grad_norm, self._norm)
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
