"""What scanning asks of a person detector, and boxes."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from tbps.footage.tracks import Box
from tbps.settings.footage_defaults import DEFAULT_FPS
from tbps.utils import limits
from tbps.utils.aliases import Plain
from tbps.utils.errors import UserError

PERSON_CLASSES = ("person", "pedestrian", "people", "human")
LEAST_SIZE = (4, 16)  # width and height in pixels; a smaller box shows nothing that a sentence could describe
OVERLAP = 0.2  # of the side of a large picture's parts
CUT = 4  # pixels. A box that comes so near to a part's inner edge shows only some of its person
SAME_IN_TWO_PARTS = 0.5


class Detector(Protocol):
    """Finds people. `tbps.load_detector` gives one, and any object with these members will do.

    If it also has a `largest_side`, a picture with more pixels on a side is searched in parts.
    """

    name: str  # an index records it, and its later updates must use the same
    threshold: float  # likewise

    @property
    def batch_size(self) -> int:
        """How many pictures it takes at once."""

    def detect(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        """For each picture, an array [people, 5] of left, top, right, bottom and confidence."""


class Detection(NamedTuple):
    """How the people in footage are found. An index keeps to one way."""

    detector: Detector
    fps: float = DEFAULT_FPS  # how many frames of a video are looked at in each second
    is_an_object: bool = False  # the detector is the caller's own, so its name does not open it again

    def record(self) -> Plain:
        """As plain data, under the names of the flags."""
        flags = {"detector": self.detector.name, "detection_threshold": self.detector.threshold, "fps": self.fps}
        return flags | ({"is_an_object": True} if self.is_an_object else {})


def check_detection_flags(fps: float | None, threshold: float | None) -> None:
    """Refuses values that make no sense, before any model is loaded."""
    if fps is not None and not 0 < fps <= limits.FRAMES_A_SECOND:
        raise UserError(f"--fps is {fps:g}. Give a number above 0 and up to {limits.FRAMES_A_SECOND}.")
    if threshold is not None and not 0 < threshold < 1:
        raise UserError(f"--detection_threshold is {threshold:g}. Give a number between 0 and 1.")


def find_people(detector: Detector, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
    """`detect`, with whole-pixel boxes that lie within their pictures, the most confident first."""
    found = []
    for picture, detected in zip(pictures, detector.detect(pictures) if pictures else [], strict=True):
        rows = _as_rows(detected)
        if max(picture.size) > (side := getattr(detector, "largest_side", math.inf)):
            rows = _with_parts(detector, picture, rows, int(side))
        rows[:, :4] = rows[:, :4].round().clip(0, np.tile(picture.size, 2))
        rows = rows[(rows[:, 2:4] - rows[:, :2] >= LEAST_SIZE).all(1)]
        found.append(rows[np.argsort(-rows[:, 4], kind="stable")])
    return found


def _as_rows(detected: np.ndarray) -> np.ndarray:
    return np.array(detected, float).reshape(-1, 5)


def _with_parts(detector: Detector, picture: Image.Image, in_whole: np.ndarray, side: int) -> np.ndarray:
    """Parts overlap, so that a small person is whole in one of them. A large one is found in the whole picture."""
    size, overlap, found = np.array(picture.size), OVERLAP * side, []
    counts = np.ceil((size - overlap) / (side - overlap)).clip(1).astype(int)
    extent = np.minimum(side, size)
    for corner in product(*map(np.linspace, (0, 0), size - extent, counts)):
        low = np.round(corner).astype(int)
        rows = _as_rows(detector.detect([picture.crop((*low, *(low + extent)))])[0])
        is_cut = ((rows[:, :2] < CUT) & (low > 0)) | ((rows[:, 2:4] > extent - CUT) & (low + extent < size))
        found.append(rows[~is_cut.any(1)] + [*low, *low, 0])
    large = in_whole[(in_whole[:, 2:4] - in_whole[:, :2]).max(1) > overlap - 2 * CUT]
    return without_repeats(np.concatenate([*found, large]), SAME_IN_TWO_PARTS)


def without_repeats(people: np.ndarray, overlap: float) -> np.ndarray:
    """Non-maximum suppression: of two boxes that overlap more than this, only the more confident is kept."""
    left, kept = people[np.argsort(-people[:, 4], kind="stable")], []
    while len(left):
        kept.append(left[0])
        left = left[1:][overlaps(left[:1], left[1:])[0] <= overlap]
    return _as_rows(np.array(kept))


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
