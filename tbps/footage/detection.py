"""Finds the people in pictures with any detector, and compares their boxes.

Detections are arrays [people, 5] of left, top, right, bottom and confidence.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np
from PIL import Image

from tbps.footage.tracks import Box
from tbps.settings.scopes import DEFAULT_FPS
from tbps.utils import UserError, limits

PERSON_CLASSES = ("person", "pedestrian", "people", "human")
LEAST_SIZE = (4, 16)  # width and height in pixels; a smaller box shows nothing that a sentence could describe
TILE_OVERLAP = 0.2  # of a tile's side
TILE_EDGE = 4  # pixels. A box that comes so near to a tile's inner edge shows only some of its person
TILE_NMS_IOU = 0.5
MOTION_MARGIN = 8  # pixels of context
LEAST_MOTION = 0.2  # of a box's pixels. With less, it shows a thing, or pieces that the cuts have brought together
FRAME_SIZE = "tbps:frame_size"  # in the `info` of a part of a picture, this is the size of the whole


class Detector(Protocol):
    """Finds people. `tbps.load_detector` gives one, and any object with these members will do.

    If it also has a `largest_side`, a picture with more pixels on a side is searched in tiles. If it has a
    `least_size`, it gets only the moving parts of a video's frames, with at least that width and height.
    """

    name: str  # an index records the name and the threshold, and its later updates must use the same
    threshold: float

    @property
    def batch_size(self) -> int:
        """How many pictures it takes at once."""

    def detect(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        """For each picture, an array [people, 5] of left, top, right, bottom and confidence."""


class LoadableDetector:
    """A detector that `load_detector` can open again from its `name`, unlike an object of the user's own."""

    name: str

    def person_classes(self, labels: Mapping[int, object]) -> list[int]:
        """Picks the numbers of the classes whose label means a person."""
        if classes := [int(number) for number, label in labels.items() if str(label).lower() in PERSON_CLASSES]:
            return classes
        raise UserError(f"The detector {self.name} has no class named {' or '.join(PERSON_CLASSES)}. Choose another.")


class DetectionRecord(TypedDict):
    """A `Detection` as an index stores it, under the names of the flags."""

    detector: str
    detection_threshold: float
    fps: float
    is_an_object: NotRequired[bool]


class Detection(NamedTuple):
    """How the people in footage are found. An index keeps to one way."""

    detector: Detector
    fps: float = DEFAULT_FPS  # how many frames of a video are looked at in each second
    is_an_object: bool = False  # the detector is the caller's own, so its name does not open it again

    def record(self) -> DetectionRecord:
        """What an index or an unfinished job notes of it."""
        record = DetectionRecord(detector=self.detector.name, detection_threshold=self.detector.threshold, fps=self.fps)
        return record | {"is_an_object": True} if self.is_an_object else record


def check_detection_flags(fps: float | None, threshold: float | None) -> None:
    """Refuses values that make no sense, before any model is loaded."""
    if fps is not None and not 0 < fps <= limits.FRAMES_A_SECOND:
        raise UserError(f"--fps is {fps:g}. Give a number above 0 and up to {limits.FRAMES_A_SECOND}.")
    if threshold is not None and not 0 < threshold < 1:
        raise UserError(f"--detection_threshold is {threshold:g}. Give a number between 0 and 1.")


def find_people(detector: Detector, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
    """Detects the people in each picture, the most confident first. Their boxes lie on whole pixels within it."""
    largest_side = getattr(detector, "largest_side", math.inf)
    found = []
    for picture, detected in zip(pictures, detector.detect(pictures) if pictures else [], strict=True):
        people = _as_detections(detected)
        if max(picture.size) > largest_side:
            people = _detect_in_tiles(detector, picture, people, int(largest_side))
        people[:, :4] = people[:, :4].round().clip(0, np.tile(picture.size, 2))
        found.append(_by_confidence(people[(_sizes(people) >= LEAST_SIZE).all(1)]))
    return found


def find_moving_people(detector: Detector, frame: Image.Image, moving: np.ndarray, known: list[Box]) -> np.ndarray:
    """Detects people in only those rows and columns of a frame that are near `moving` pixels, or `known` people."""
    for left, top, right, bottom in known:  # they may stand still
        moving[top:bottom, left:right] = True
    least = getattr(detector, "least_size", frame.size)
    columns, rows = (_lines_near(moving.max(axis), least[axis]) for axis in (0, 1))
    part = Image.fromarray(np.asarray(frame).take(rows, 0).take(columns, 1))
    part.info[FRAME_SIZE] = frame.size
    (people,) = find_people(detector, [part])
    left, top, right, bottom = people[:, :4].astype(int).T
    people[:, :4] = np.column_stack([columns[left], rows[top], columns[right - 1] + 1, rows[bottom - 1] + 1])
    shares = np.array([moving[top:bottom, left:right].mean() for left, top, right, bottom in map(as_box, people)])
    return people[shares >= LEAST_MOTION]


def _lines_near(marked: np.ndarray, least: int) -> np.ndarray:
    """Picks the rows, or the columns, nearest to the `marked` ones. They come in multiples of a network's stride."""
    from scipy.ndimage import distance_transform_edt

    distances = distance_transform_edt(~marked)
    count = max(least, 32 * math.ceil((distances <= MOTION_MARGIN).sum() / 32))
    return np.sort(np.argsort(distances, kind="stable")[:count])


def _detect_in_tiles(detector: Detector, picture: Image.Image, in_whole: np.ndarray, side: int) -> np.ndarray:
    """Searches tiles that overlap, so that a small person is whole in one. Large people are taken from `in_whole`."""
    size = np.array(picture.size)
    tile = np.minimum(side, size)
    overlap = TILE_OVERLAP * side
    counts = np.ceil((size - overlap) / (side - overlap)).clip(1).astype(int)
    found = []
    for place in product(*map(np.linspace, (0, 0), size - tile, counts)):
        corner = np.round(place).astype(int)
        people = _as_detections(detector.detect([picture.crop(as_box([*corner, *(corner + tile)]))])[0])
        cut_at_start = (people[:, :2] < TILE_EDGE) & (corner > 0)
        cut_at_end = (people[:, 2:4] > tile - TILE_EDGE) & (corner + tile < size)
        found.append(people[~(cut_at_start | cut_at_end).any(1)] + [*corner, *corner, 0])
    large = in_whole[_sizes(in_whole).max(1) > overlap - 2 * TILE_EDGE]
    return nms(np.concatenate([*found, large]), TILE_NMS_IOU)


def _as_detections(detected: np.ndarray) -> np.ndarray:
    return np.array(detected, float).reshape(-1, 5)


def _by_confidence(people: np.ndarray) -> np.ndarray:
    return people[np.argsort(-people[:, 4], kind="stable")]


def _sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:4] - boxes[:, :2]


def nms(people: np.ndarray, iou: float) -> np.ndarray:
    """Non-maximum suppression: of two boxes that overlap more than `iou`, only the more confident is kept."""
    left = _by_confidence(people)
    kept = []
    while len(left):
        kept.append(left[0])
        left = left[1:][box_iou(left[:1], left[1:])[0] <= iou]
    return _as_detections(np.array(kept))


def as_box(row: np.ndarray | Sequence[float]) -> Box:
    """The box of a detection, in whole pixels."""
    left, top, right, bottom = (math.floor(value) for value in row[:4])
    return left, top, right, bottom


def cut_out(picture: Image.Image, box: Box) -> Image.Image:
    """Gives a person's crop, which knows its `FRAME_SIZE`. That may change in the middle of a video."""
    crop = picture.crop(box)
    crop.info[FRAME_SIZE] = picture.size
    return crop


def box_area(boxes: np.ndarray) -> np.ndarray:
    """Each box's area."""
    return _sizes(boxes).prod(1)


def box_intersection(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The area that each pair shares, [boxes, others]."""
    low = np.maximum(boxes[:, None, :2], others[:, :2])
    high = np.minimum(boxes[:, None, 2:4], others[:, 2:4])
    return (high - low).clip(0).prod(2)


def box_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intersection over union of each pair, [boxes, others]."""
    shared = box_intersection(boxes, others)
    return shared / (box_area(boxes)[:, None] + box_area(others) - shared)
