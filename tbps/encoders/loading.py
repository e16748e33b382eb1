"""`tbps.load_model`. It imports PyTorch only for a model that needs it."""

from typing import Any

from tbps.encoders.onnx import open_onnx
from tbps.utils.directory import PathLike


def load_model(model_path: PathLike | None = None, *, lazily: bool = False, **settings: Any) -> Any:
    """Opens a model for use. Any flag of `tbps index` that concerns the model is a keyword.

    `model_path` is a checkpoint, a run's folder, or an export's folder or hub id. Without it, `backbone=` names a
    model to use untuned. The result is an `Encoder`, or for an ONNX export an `OnnxModel`, which has the same methods.
    Opened `lazily`, a checkpoint's weights are read only as they are used, so its file must not be changed meanwhile.
    """
    if exported := open_onnx(model_path, settings):
        return exported

    from tbps.encoders.pytorch import open_encoder

    return open_encoder(model_path, settings, lazily=lazily)
