"""Working with the other processes of a torchrun launch. A process that runs alone counts as a launch of one."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tbps.utils.errors import UserError

T = TypeVar("T")


def launched() -> bool:
    """Whether torchrun started this process."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def join(device: torch.device) -> None:
    """Joins the launch, unless the program has already made a process group. Tensors on the CPU travel by gloo."""
    if _joined() and "cpu" not in dist.get_backend_config():
        raise UserError('tbps also sends tensors on the CPU. Call init_process_group("cpu:gloo,cuda:nccl").')
    if launched() and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device.index)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)


def _leave() -> None:
    if not hasattr(sys, "last_value"):  # after a crash, NCCL would wait for processes that wait for this one
        dist.destroy_process_group()


def _joined() -> bool:
    """Tells whether there is a launch to work with. Any other process group is the host program's own business."""
    return launched() and dist.is_initialized()


def rank() -> int:
    """Returns this process's number, from 0."""
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    """Returns the number of processes."""
    return dist.get_world_size() if _joined() else 1


def is_writer() -> bool:
    """Whether this is the one process that writes files."""
    return rank() == 0


def gather_objects(value: T) -> list[T]:
    """Collects every process's value, on every process."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def my_share(items: Sequence[T]) -> Sequence[T]:
    """Returns the items that fall to this process when they are dealt out round-robin."""
    return items[rank() :: world_size()]


def gather_shares(mine: list[T]) -> list[T]:
    """Reverses `my_share`: it collects every process's results, in the items' order."""
    shares = gather_objects(mine)
    return [shares[i % len(shares)][i // len(shares)] for i in range(sum(map(len, shares)))]


def gather_at(owner: int, value: T) -> list[T]:
    """Collects every process's value on the process `owner` alone. The others get an empty list."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == owner else []
    dist.gather_object(value, values or None, owner)
    return values


def largest(*numbers: int) -> list[int]:
    """Returns the maximum of each number over all processes."""
    values = torch.tensor(numbers)
    if world_size() > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def share_buffers(module: torch.nn.Module) -> None:
    """Gives every process the writer's BatchNorm statistics, which are the ones that it saves."""
    if world_size() > 1:
        for buffer in filter(torch.is_floating_point, module.buffers()):
            dist.broadcast(buffer, 0)


@contextmanager
def shared_errors() -> Iterator[None]:
    """Waits for every process. A `UserError` on one of them is raised on all."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = error
    if failure := next(filter(None, gather_objects(failure)), None):
        raise failure


def on_writer(work: Callable[[], T]) -> T:
    """Does the work on the writer alone, while the others wait. Every process gets its result, or its `UserError`."""
    with shared_errors():
        results = [work()] if is_writer() else []
    return gather_objects(results)[0][0]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, rows: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(rows) for _ in range(world_size())]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        # Every process computes the same loss, so its own rows' gradient is already whole.
        # DistributedDataParallel will average what should be summed: scale up for that.
        return gradient.chunk(world_size())[rank()] * world_size()


def gather_rows(features: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Collects the rows of every process, in order. Gradients flow back to this process's."""
    if world_size() == 1:
        return features
    return {name: _Gather.apply(rows.contiguous()) for name, rows in features.items()}
