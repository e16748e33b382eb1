"""NAFS's local score: each image unit attends over a caption's units, and is compared with what it finds.

Shapes: N images of R units (the whole and its stripes), C captions of W units (the whole, two sub-sentences and the
words), all of width D. The `units` are `image_query` and `image_value` [N, R, D], `text_key` and `text_value`
[C, W, D], and `text_length` [C].
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tbps.models.kernels import packed_linear, real_positions
from tbps.utils.tensors import Features

CAPTION_BLOCK = 16
IMAGE_BLOCK = 128  # a block's attention then stays in a CPU's cache; a GPU takes 16 times as many


def plain_local_score(units: Features, sharpness: float = 20.0, focal_type: str = "none") -> Tensor:
    """Gives the scores [C, N] as the paper writes them, one caption at a time.

    The model runs the quicker `local_score`. To try a change, make it here, and call this from `Nafs.local_score`.
    """
    queries = F.normalize(units["image_query"], dim=2)
    rows = []
    for keys, values, length in zip(units["text_key"], units["text_value"], units["text_length"].tolist(), strict=True):
        cosines = F.leaky_relu(queries @ F.normalize(keys[:length], dim=1).T, 0.1)  # [N, R, W]
        cosines = cosines / (cosines.norm(dim=1, keepdim=True) + 1e-8)  # an image's units compete for each word
        a = (sharpness * cosines).softmax(2)  # each unit's attention over the words
        if focal_type == "equal":  # focal attention keeps only the weights that stand out
            a = F.normalize(a * (a > a.mean(2, keepdim=True)), p=1, dim=2)
        elif focal_type == "prob":
            a = F.normalize(a * (((a[..., None] - a[:, :, None]) * a[:, :, None].sqrt()).sum(3) > 0), p=1, dim=2)
        attended = a @ values[:length]  # [N, R, D]
        rows.append(F.cosine_similarity(units["image_value"], attended, dim=2).mean(1))
    return torch.stack(rows)


def products_with(image_units: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives a function that multiplies text units [C, W, D] by these units [N, R, D], normalised, to [C, W, R, N]."""
    units = F.normalize(image_units, dim=-1).transpose(0, 1)  # with the images last, later steps run along vectors
    multiply = packed_linear(units.flatten(0, 1))
    return lambda text_units: multiply(text_units).unflatten(-1, units.shape[:2])


def attention_weights(cosines: Tensor, lengths: Tensor, sharpness: float, focal_type: str) -> Tensor:
    """Computes the attention [C, W, R, N] of the images' queries over the captions' keys, from their cosines.

    A focal type zeroes the weaker weights, and leaves the rest as they are.
    """
    cosines = F.leaky_relu(cosines, 0.1)
    norms = cosines.square().sum(2, keepdim=True).clamp_min(1e-30).sqrt() + 1e-8
    padding = torch.where(real_positions(lengths, cosines.shape[1]), 0, -torch.inf)[..., None, None]
    weights = torch.addcmul(padding, cosines, sharpness / norms).softmax(1)
    if focal_type == "none":
        return weights
    a = weights.detach()
    if focal_type == "equal":
        return weights * (a * lengths[:, None, None, None] > a.sum(1, keepdim=True))
    root = a.sqrt()
    return weights * (a * root.sum(1, keepdim=True) > (a * root).sum(1, keepdim=True))


def local_score(
    image_query: Tensor,
    image_value: Tensor,
    text_key: Tensor,
    text_value: Tensor,
    lengths: Tensor,
    sharpness: float = 20.0,
    focal_type: str = "none",
) -> Tensor:
    """Gives the values and gradients of `plain_local_score`, several times as fast.

    With v an image's value and G the Gram matrix of a caption's values t, cos(v, sum_w a_w t_w) is equal to
    sum_w a_w (t_w . v / |v|) / sqrt(a^T G a). That needs no D-wide weighted sum. Captions go in blocks by length.
    """
    size = IMAGE_BLOCK * (16 if image_query.is_cuda else 1)
    queries = [products_with(block) for block in image_query.split(size)]
    values = [products_with(block) for block in image_value.split(size)]
    on_cpu = lengths.is_cpu
    order = lengths.argsort(stable=True)
    rows = []
    for captions in order.split(CAPTION_BLOCK if on_cpu else 2 * CAPTION_BLOCK):
        # A GPU loses less by computing the padding than by making the host wait for the length.
        longest = int(lengths[captions[-1]]) if on_cpu else text_key.shape[1]
        key = F.normalize(text_key[captions, :longest], dim=-1)
        value = text_value[captions, :longest]
        gram = value @ value.mT  # [C, W, W]
        row = []
        for times_query, times_value in zip(queries, values, strict=True):
            a = attention_weights(times_query(key), lengths[captions], sharpness, focal_type)
            along = (a * times_value(value)).sum(1)  # [C, R, N]
            squared_norm = (a * (gram @ a.flatten(2)).view_as(a)).sum(1)
            row.append((along * squared_norm.clamp_min(1e-16).rsqrt()).mean(1))
        rows.append(torch.cat(row, dim=1))
    return torch.cat(rows)[order.argsort()]
