"""Reads and writes files of tensors. Reading never runs code."""

import pickle
import re
import tarfile
import warnings
from pathlib import Path

import safetensors.torch
import torch

from tbps.utils.aliases import Plain
from tbps.utils.directory import atomic_file
from tbps.utils.errors import UserError, first_line


def read_tensor_file(path: Path, *, mapped: bool = True) -> Plain:
    """Opens a PyTorch or safetensors file on the CPU. If it is `mapped`, tensors are read only when used."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and file.read(2) == b"PK")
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


def write_tensor_file(content: Plain, path: Path) -> None:
    """Writes a PyTorch file, whole or not at all."""
    with atomic_file(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # PyTorch's writer hides a full disk behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(first_line(error)) from None
