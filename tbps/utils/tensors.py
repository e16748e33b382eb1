"""Named tensors: batches of features, and the files that hold weights. Reading a file never runs code."""

import pickle
import re
import tarfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch

from tbps.utils.directory import Plain, atomic_file
from tbps.utils.errors import UserError, first_line

Features = dict[str, torch.Tensor]  # each has one row for each sample


def take(features: Features, rows: slice | torch.Tensor) -> Features:
    """Takes these rows of every tensor."""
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


def read_tensor_file(path: Path, *, mapped: bool = True) -> Plain:
    """Opens a PyTorch or safetensors file on the CPU. If it is `mapped`, tensors are read only when used."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            is_zip = file.read(2) == b"PK"  # only that format can be mapped
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and is_zip)
    except Exception as error:  # a damaged file can raise anything
        if "legacy .tar format" in str(error) and tarfile.is_tarfile(path):
            raise UserError(
                f"{path} is in PyTorch's oldest, tar format, which cannot be read safely. For NAFS's "
                "resnet50-19c8e357.pth, the same weights are torchvision's resnet50-0676ba61.pth, "
                "or timm/resnet50.tv_in1k on the hub."
            ) from None
        if isinstance(error, pickle.UnpicklingError) and (blocked := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{path} holds a {blocked[1]} object, and opening it could run code. Save only tensors and plain data."
            ) from None
        raise UserError(
            f"{path} is truncated, damaged or not a PyTorch file ({first_line(error).split('. ')[0]}). "
            "Copy it again, or use another file."
        ) from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no named tensors. Give a checkpoint or a state dict.")
    return content


def write_tensor_file(content: Mapping[str, object], path: Path) -> None:
    """Writes a PyTorch file, whole or not at all."""
    with atomic_file(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # PyTorch's writer hides a full disk behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(first_line(error)) from None
