"""`tbps.load_detector` opens a network that finds people. It imports PyTorch only once the flags are sound."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tbps.footage.detection import Detection, Detector, LoadableDetector, check_detection_flags
from tbps.footage.detectors.onnx import OnnxDetector
from tbps.settings.scopes import DEFAULT_DETECTOR, DEFAULT_FPS, MACHINE, check_keywords
from tbps.utils import PathLike, UserError


def load_detector(name: PathLike = DEFAULT_DETECTOR, threshold: float | None = None, **settings: Any) -> Detector:
    """Opens a person detector by its hub id, folder or ONNX file. `device`, `gpus` and `precision` are keywords."""
    check_detection_flags(None, threshold)
    machine = check_keywords("load_detector", settings, MACHINE)

    if str(name).lower().endswith(".onnx"):
        return OnnxDetector(Path(name), threshold, machine)
    if Path(name).is_file():
        raise UserError(
            f"--detector {name} is a file, but not an ONNX one. Export it first, as with `yolo export format=onnx`, "
            "or give the folder of a model of transformers."
        )

    from tbps.footage.detectors.hub import HubDetector

    return HubDetector(str(name), threshold, machine)


def load_detection(
    detector: Detector | PathLike | None, threshold: float | None, fps: float | None, settings: Mapping[str, Any]
) -> Detection:
    """Opens what `--detector`, `--detection_threshold` and `--fps` ask for. Each is None if it was not given."""
    check_detection_flags(fps, threshold)
    if detector is None or isinstance(detector, str | os.PathLike):
        machine = {name: settings[name] for name in MACHINE if name in settings}
        return Detection(load_detector(detector or DEFAULT_DETECTOR, threshold, **machine), fps or DEFAULT_FPS)
    return Detection(detector, fps or DEFAULT_FPS, is_an_object=not isinstance(detector, LoadableDetector))
