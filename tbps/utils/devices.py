"""Which device runs the network, and in which precision."""

import os
from collections.abc import Sequence

import torch

from tbps.errors import UserError
from tbps.utils import distributed

Features = dict[str, torch.Tensor]  # tensors by name, each with one row a sample


def gpu_indices(gpus: Sequence[int]) -> list[int]:
    """PyTorch's indices of the GPUs that this process uses."""
    count = torch.cuda.device_count()
    if not count:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    if all(str(gpu) in visible for gpu in gpus):  # NAFS's scripts give the same list twice
        gpus = [visible.index(str(gpu)) for gpu in gpus]
    if any(gpu >= count for gpu in gpus):
        raise UserError(f"--gpus names GPU {max(gpus)}, but {count} are visible. They are numbered from 0.")
    indices = list(gpus or range(count))
    if not distributed.launched():
        return indices
    if (local_rank := int(os.environ["LOCAL_RANK"])) >= len(indices):
        raise UserError(f"There are more processes than GPUs ({len(indices)}). Lower torchrun's --nproc_per_node.")
    return [indices[local_rank]]


def device_of(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    # Emulated bf16 is several times slower than fp32, so only real instructions count.
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = compute_dtype(precision, device)
    return torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32)


def to_device(features: Features, device: torch.device) -> Features:
    return {name: tensor.to(device, non_blocking=device.type == "cuda") for name, tensor in features.items()}


def take(features: Features, rows: slice | torch.Tensor) -> Features:
    return {name: tensor[rows] for name, tensor in features.items()}


def concatenate(parts: Sequence[Features]) -> Features:
    """Joins batches. Where their second dimensions differ, the shorter are padded with zeros."""
    joined = {}
    for name in parts[0]:
        tensors = [part[name] for part in parts]
        if tensors[0].ndim == 3 and len(lengths := {tensor.shape[1] for tensor in tensors}) > 1:
            tensors = [torch.nn.functional.pad(tensor, (0, 0, 0, max(lengths) - tensor.shape[1])) for tensor in tensors]
        joined[name] = torch.cat(tensors)
    return joined
