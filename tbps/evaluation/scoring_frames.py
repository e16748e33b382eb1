"""`tbps test --detect`"""

import logging
from pathlib import Path

from tbps.datasets.annotations import raise_first
from tbps.datasets.digests import SeenImages
from tbps.datasets.frames import Frames
from tbps.datasets.images import image_faults
from tbps.evaluation.evaluator import scored_with
from tbps.evaluation.frames import evaluate_frames
from tbps.evaluation.results import describe
from tbps.evaluation.testing import MATRIX_SETTINGS, add_origin, result_json
from tbps.footage.detection import Detector
from tbps.footage.detectors.loading import load_detection
from tbps.inference.loading import open_model
from tbps.inference.onnx import OnnxModel
from tbps.models.checkpoint import Checkpoint, open_checkpoint
from tbps.utils.aliases import Flags
from tbps.utils.devices import CPU
from tbps.utils.directory import PathLike, write_text
from tbps.utils.environment import environment
from tbps.utils.results import Result

log = logging.getLogger(__name__)


def score_frames(
    path: Path | None,
    frames: Frames,
    split: str,
    flags: Flags,
    detector: Detector | PathLike | None,
    threshold: float | None,
    json: PathLike | None,
) -> Result:
    """Scores a model, or with None the untuned backbone that the flags name, on whole frames."""
    raise_first(image_faults(frames.image_root, frames.paths))
    log.info("%s", "\n  ".join([f"Data set {frames.name}, of whole frames under {frames.image_root}", *frames.notes]))
    own = {name: flags[name] for name in flags if name == "plugin" or name not in (*MATRIX_SETTINGS, "checkpoint_dir")}
    model, finder = open_model(path, own), load_detection(detector, threshold, None, flags).detector
    facts = Checkpoint.of_export(model.folder, model.description) if isinstance(model, OnnxModel) else None
    facts = facts or (open_checkpoint(path) if path else None)

    result = evaluate_frames(frames, model, finder, facts.seen_images if facts else SeenImages.none())
    result.update({"split": split, "tested_on": f"{frames.name} (whole frames)", "trained_on": None})
    result.update({"selected_on": "untuned", "model": str(flags.get("backbone", ""))})
    result["scored_with"] = scored_with(model) | {"detector": finder.name, "detection_threshold": finder.threshold}
    result["environment"] = environment(getattr(model, "device", CPU))
    if facts:
        add_origin(result, facts)
    log.info("%s", describe(result))
    if json:
        write_text(json, result_json(result))
    return result
