"""`tbps.load_model` and `tbps.load_detector`. They import PyTorch only for a model that needs it."""

import os
from typing import Any

from tbps.footage.defaults import DEFAULT_DETECTOR, DEFAULT_FPS
from tbps.footage.detection import Detection, Detector, check_detection_flags
from tbps.runtime.onnx_model import open_onnx
from tbps.settings import validate
from tbps.utils.directory import PathLike


def load_model(model_path: PathLike | None = None, *, lazily: bool = False, **settings: Any) -> Any:
    """Opens a model for use. Any flag of `tbps index` that concerns the model is a keyword.

    `model_path` is a checkpoint, a run's folder, or an export's folder or hub id. Without it, `backbone=` names a
    model to use untuned. The result is an `Encoder`, or for an ONNX export an `OnnxModel`, which has the same methods.
    Opened `lazily`, a checkpoint's weights are read only as they are used, so its file must not be changed meanwhile.
    """
    if exported := open_onnx(model_path, settings):
        return exported

    from tbps.encoder import load_model as load_with_pytorch

    return load_with_pytorch(model_path, lazily=lazily, **settings)


def load_detector(name: PathLike = DEFAULT_DETECTOR, threshold: float | None = None, **settings: Any) -> Detector:
    """Opens a person detector by its hub id or folder. `device`, `gpus` and `precision` are keywords."""
    check_detection_flags(None, threshold)
    machine = validate(settings)

    from tbps.models.detector import HubDetector
    from tbps.utils.devices import choose_devices

    return HubDetector(str(name), threshold, choose_devices(machine.device, machine.gpus)[0], machine.precision)


def load_detection(
    detector: Detector | PathLike | None, threshold: float | None, fps: float | None, settings: dict[str, Any]
) -> Detection:
    """What the flags `--detector`, `--detection_threshold` and `--fps` mean. Each is None if it was not given."""
    check_detection_flags(fps, threshold)
    if detector is None or isinstance(detector, str | os.PathLike):
        machine = {name: settings[name] for name in ("device", "gpus", "precision") if name in settings}
        detector = load_detector(detector or DEFAULT_DETECTOR, threshold, **machine)
    return Detection(detector, fps or DEFAULT_FPS)
