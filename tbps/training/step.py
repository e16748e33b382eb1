"""One training step, the same on one device, on many, and in micro-batches."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tbps.errors import UserError
from tbps.models.kernels import buffers_kept
from tbps.models.model import Model, in_fp32
from tbps.settings import Settings
from tbps.utils import distributed
from tbps.utils.devices import Features, autocast, compute_dtype, concatenate, device_of, to_device
from tbps.utils.seeds import derive

CARRIED = ("label", "index", "weight")  # go from the batch to the losses as they are


class Stepper:
    """With several chunks, all but the last are first run without a graph. The loss then sees the whole batch, and
    gives those chunks' features their gradients; each is run again, with the same seed, to pass them on."""

    def __init__(self, network: Any, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
        self.network, self.optimizer, self.settings = network, optimizer, settings
        self.model: Model = network.module
        self.device = device_of(self.model)
        in_fp16 = compute_dtype(settings.precision, self.device) == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=in_fp16)
        share = settings.batch_size // distributed.world_size()
        self.chunks = math.ceil(share / (settings.micro_batch_size or share))
        normalises = any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in self.model.modules())
        devices = len(getattr(network, "device_ids", None) or [0])
        sizes = {share // self.chunks, math.ceil(share / self.chunks)}
        smallest = min(len(torch.arange(size).chunk(devices)[-1]) for size in sizes)  # as DataParallel splits
        if smallest < 2 and normalises and not settings.backbone:
            raise UserError(
                "BatchNorm needs at least 2 pairs at a time on each device. Change --batch_size or --micro_batch_size."
            )

    def _split(self, batch: Features) -> list[Features]:
        pieces = [tensor.tensor_split(self.chunks) for tensor in to_device(batch, self.device).values()]
        return [dict(zip(batch, chunk, strict=True)) for chunk in zip(*pieces, strict=True)]

    def _forward(self, network: Any, chunks: list[Features], number: int, step: int) -> Features:
        seed = derive(self.settings.seed, "step", step)
        torch.manual_seed(derive(seed, distributed.rank(), number))
        with autocast(self.settings.precision, self.device):
            features = in_fp32(network(chunks[number], seed))
        return features | {name: chunks[number][name] for name in CARRIED if name in chunks[number]}

    @torch.no_grad()
    def _without_graph(self, chunks: list[Features], count: int, step: int) -> list[Features]:
        # DataParallel must split the chunk as it will in the replay; DistributedDataParallel has nothing to do here.
        network = self.model if isinstance(self.network, DistributedDataParallel) else self.network
        with buffers_kept(self.model) if count else nullcontext():
            return [self._forward(network, chunks, number, step) for number in range(count)]

    def _sharing_gradients(self, now: bool) -> AbstractContextManager[Any]:
        distributes = isinstance(self.network, DistributedDataParallel)
        return self.network.no_sync() if distributes and not now else nullcontext()

    def _backward(self, features: Features, gradients: Mapping[str, Tensor | None]) -> None:
        # DistributedDataParallel waits until the pass has reached every parameter, also those that no loss uses.
        roots = {name: tensor for name, tensor in features.items() if tensor.requires_grad}
        roots |= dict(self.model.objective.named_parameters("objective"))
        given = [
            torch.zeros_like(root) if gradients.get(name) is None else gradients[name] for name, root in roots.items()
        ]
        torch.autograd.backward(list(roots.values()), given)

    def features(self, batch: Features) -> Features:
        """Of the whole batch, without gradients."""
        return distributed.gather_rows(concatenate(self._without_graph(self._split(batch), self.chunks, 0)))

    def gradients(self, batch: Features, step: int, epochs_done: float, settings: Settings) -> dict[str, float]:
        """Leaves the whole batch's gradients on the parameters, and returns the losses."""
        chunks = self._split(batch)
        cached = self._without_graph(chunks, len(chunks) - 1, step)
        for tensor in (tensor for features in cached for tensor in features.values()):
            tensor.requires_grad_(tensor.is_floating_point())
        with self._sharing_gradients(not cached):
            live = self._forward(self.network, chunks, len(cached), step)
            features = distributed.gather_rows(concatenate([*cached, live]) if cached else live)
            terms = self.model.losses(features, settings, epochs_done)
            total = torch.stack(list(terms.values())).sum()
            # The step's one read from the device: a non-finite loss has to stop the run before the update.
            values = dict(zip(("total", *terms), torch.stack([total, *terms.values()]).tolist(), strict=True))
            if broken := [name for name, value in values.items() if not math.isfinite(value)]:
                raise UserError(
                    f"The loss term {', '.join(broken[1:] or broken)} is not finite at step {step}, so the run stopped "
                    "before the update. Any last.pth.tar is from before. Lower --lr, or try --precision fp32."
                )
            self._backward(live | {"loss": self.scaler.scale(total)}, {"loss": torch.ones_like(total)})
        for number, leaves in enumerate(cached):
            with self._sharing_gradients(number == len(cached) - 1):
                again = self._forward(self.network, chunks, number, step)
                self._backward(again, {name: leaf.grad for name, leaf in leaves.items()})
        return values

    def update(self) -> None:
        if self.settings.clip_grad_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
