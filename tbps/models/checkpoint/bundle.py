"""The bundle: a model's weights as safetensors, with its description. It opens like a checkpoint."""

from pathlib import Path

import safetensors.torch

from tbps.models.checkpoint.format import Checkpoint
from tbps.models.export_format import WEIGHTS, Description
from tbps.models.model import Model
from tbps.settings.migrations import upgraded
from tbps.utils.downloads import fetching
from tbps.utils.errors import UserError, first_line
from tbps.utils.tensor_files import read_tensor_file


def write_bundle_weights(model: Model, folder: Path) -> None:
    """Leaves out the losses' parameters, such as the identity classifiers, except for a learned temperature."""
    weights = model.state_dict()
    kept = [name for name, tensor in weights.items() if not name.startswith("objective.") or tensor.ndim == 0]
    try:
        safetensors.torch.save_file({name: weights[name].cpu().contiguous() for name in kept}, folder / WEIGHTS)
    except safetensors.SafetensorError as error:
        raise OSError(first_line(error)) from None


def open_bundle(folder: Path) -> Checkpoint:
    """A checkpoint with no training state."""
    description = Description.read(folder)
    if description.format != "bundle":
        raise UserError(f"{folder} is an ONNX export, which can only score and search. Use a checkpoint or a bundle.")
    with fetching(str(folder), "Copy the whole export again."):
        parts = description.whole_parts(folder)
    settings = upgraded(description.settings, folder)
    return Checkpoint(folder, {"parts": parts}, read_tensor_file(folder / WEIGHTS), settings, exported=description)
