"""Features: named tensors with one row for each sample."""

from collections.abc import Sequence

import torch

Features = dict[str, torch.Tensor]


def take(features: Features, rows: slice | torch.Tensor) -> Features:
    """These rows of every tensor."""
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
