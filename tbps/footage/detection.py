"""What scanning asks of a person detector, and boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from tbps import limits
from tbps.aliases import Plain
from tbps.errors import UserError
from tbps.footage.tracks import Box
from tbps.settings.footage_defaults import DEFAULT_FPS

LEAST_SIZE = (4, 16)  # width and height in pixels; a smaller box shows nothing that a sentence could describe


class Detector(Protocol):
    """Finds people. `tbps.load_detector` gives one, and any object with these members will do."""

    name: str  # an index records it, and its later updates must use the same
    threshold: float  # likewise
    batch_size: int

    def detect(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        """For each picture, an array [people, 5] of left, top, right, bottom and confidence."""


class Detection(NamedTuple):
    """How the people in footage are found. An index keeps to one way."""

    detector: Detector
    fps: float = DEFAULT_FPS  # how many frames of a video are looked at in each second

    def record(self) -> Plain:
        """As plain data, under the names of the flags."""
        return {"detector": self.detector.name, "detection_threshold": self.detector.threshold, "fps": self.fps}


def check_detection_flags(fps: float | None, threshold: float | None) -> None:
    """Refuses values that make no sense, before any model is loaded."""
    if fps is not None and not 0 < fps <= limits.FRAMES_A_SECOND:
        raise UserError(f"--fps is {fps:g}. Give a number above 0 and up to {limits.FRAMES_A_SECOND}.")
    if threshold is not None and not 0 < threshold < 1:
        raise UserError(f"--detection_threshold is {threshold:g}. Give a number between 0 and 1.")


def find_people(detector: Detector, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
    """`detect`, with whole-pixel boxes that lie within their pictures, the most confident first."""
    found = []
    for picture, rows in zip(pictures, detector.detect(pictures) if pictures else [], strict=True):
        rows = np.array(rows, float).reshape(-1, 5)
        rows[:, :4] = rows[:, :4].round().clip(0, np.tile(picture.size, 2))
        rows = rows[(rows[:, 2:4] - rows[:, :2] >= LEAST_SIZE).all(1)]
        found.append(rows[np.argsort(-rows[:, 4], kind="stable")])
    return found


def as_box(row: np.ndarray | Sequence[float]) -> Box:
    """The first four numbers of a detection."""
    left, top, right, bottom = (math.floor(value) for value in row[:4])
    return left, top, right, bottom


def areas(boxes: np.ndarray) -> np.ndarray:
    """Each box's area."""
    return (boxes[:, 2:4] - boxes[:, :2]).prod(1)


def intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[boxes, others]: the area that each pair shares."""
    low, high = np.maximum(boxes[:, None, :2], others[:, :2]), np.minimum(boxes[:, None, 2:4], others[:, 2:4])
    return (high - low).clip(0).prod(2)


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[boxes, others]: intersection over union."""
    shared = intersections(boxes, others)
    return shared / (areas(boxes)[:, None] + areas(others) - shared)
