"""Operations that PyTorch's defaults do slowly on a CPU, and running blocks within less memory."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tbps.utils.devices import has_fast_bf16


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        dropped = round(rate * 2**16)
        keep = (bits.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15).view(torch.uint8)
        ctx.save_for_backward(keep)
        ctx.scale = 2**16 / (2**16 - dropped)
        return keep.to(x.dtype).mul_(x).mul_(ctx.scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None


def dropout(x: Tensor, rate: float) -> Tensor:
    """Applies dropout. A CPU cuts four decisions from each random number, so `rate` is kept to 2^-16 there."""
    if not x.is_cpu or not 0 < rate <= 0.999 or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    return _Drop.apply(x, rate)


class Dropout(nn.Dropout):
    """`dropout` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


class TanhGelu(nn.Module):
    """SigLIP's activation. In bf16 a CPU takes the exact GELU, which is far faster and differs by at most 0.0005."""

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="none" if x.is_cpu and x.dtype == torch.bfloat16 else "tanh")


def packed_linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Gives `F.linear` with these weights. For inference on a CPU, it packs them into oneDNN's fastest layout."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bf16(weight.device))
    if torch.is_grad_enabled() or not (weight.is_cpu and is_native and torch.backends.mkldnn.is_available()):
        return partial(F.linear, weight=weight, bias=bias)
    packed = (torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype)), None if bias is None else bias.to(dtype))
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), *packed, "none", [], "")


class PackedLinears(TorchFunctionMode):
    """A context in which each `nn.Linear` runs as a `packed_linear`. It keeps no weights, so they may change."""

    def __torch_function__(self, func: Callable[..., object], _: object, args: Any = (), kwargs: Any = None) -> object:
        if func is F.linear and not kwargs and type(args[1]) is nn.Parameter and args[1].ndim == 2:
            return packed_linear(*args[1:])(args[0])
        return func(*args, **kwargs or {})


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, rate: float = 0.0, *, causal: bool = False
) -> Tensor:
    """Computes scaled dot-product attention, from [B, heads, tokens, width] to [B, tokens, heads * width].

    `mask` is True where a query may look. `causal` stands in for a triangular mask, which rules out flash attention.
    """
    # The CPU's fused kernel has no dropout, and in bf16 it is slower than two products, four times so backwards.
    if query.device.type == "cpu" and (rate or query.dtype == torch.bfloat16):
        logits = (query * query.shape[-1] ** -0.5) @ key.mT
        if causal:
            mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
        if mask is not None:
            logits = logits + torch.zeros_like(mask, dtype=logits.dtype).masked_fill_(~mask, -torch.inf)
        mixed = dropout(logits.softmax(-1), rate) @ value
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, rate, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


def band_means(x: Tensor, count: int) -> Tensor:
    """Pools [B, rows, ..., width] to [B, count, width] as adaptive pooling does, which on MPS needs divisible sizes."""
    bands = (x[:, band * x.shape[1] // count : math.ceil((band + 1) * x.shape[1] / count)] for band in range(count))
    return torch.stack([band.flatten(1, -2).mean(1) for band in bands], dim=1)


def real_positions(lengths: Tensor, size: int) -> Tensor:
    """Marks the positions that are not padding, as [B, size]."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def without_padding(tokens: Tensor, lengths: Tensor) -> Tensor:
    """Cuts off the positions that no caption of the batch uses. An exported graph keeps them."""
    return tokens if torch.compiler.is_compiling() else tokens[:, : int(lengths.max())]


def buffers_kept(module: nn.Module) -> AbstractContextManager[None]:
    """Undoes changes to the buffers, so that BatchNorm does not count a pass that repeats another."""
    return _reparametrize_module(module, {name: buffer.clone() for name, buffer in module.named_buffers()})


def run_block(block: nn.Module, recompute: bool) -> Callable[..., Tensor]:
    """Gives the function that runs a block. With `recompute`, the backward pass makes its activations again."""
    if not (recompute and torch.is_grad_enabled()):
        return block
    return partial(checkpoint, block, use_reentrant=False, context_fn=lambda: (nullcontext(), buffers_kept(block)))
