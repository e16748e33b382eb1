"""Detection and tracking against boxes.csv, which lies beside the video that --video names."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

import tbps
from tbps.footage.detection import Detection, box_iou, find_people
from tbps.footage.tracking import Tracker
from tbps.footage.tracks import FrameRef

RATE = 10  # of PETS's frames
Tracks = list[list[tuple[int, Sequence[float]]]]  # each is its frames' numbers, with its boxes


def _frames_and_truth(flags: dict[str, Any]) -> tuple[list[Image.Image], list[np.ndarray]]:
    """For each frame, the truth has a row of left, top, right, bottom and track for each person."""
    with av.open(flags["video"]) as container:
        frames = [frame.to_image() for frame in container.decode(video=0)]
    truth = defaultdict(list)
    for row in csv.DictReader(Path(flags["video"]).with_name("boxes.csv").read_text().splitlines()):
        truth[int(row["frame"])].append([float(row[name]) for name in ("left", "top", "right", "bottom", "track")])
    return frames, [np.array(truth[number]).reshape(-1, 5) for number in range(len(frames))]


def _scores(tracks: Tracks, truth: list[np.ndarray], numbers: Iterable[int]) -> dict[str, float]:
    """IDF1 (Ristani et al., 2016): the F1 of the boxes, once each track is paired with at most one true track."""
    true = np.concatenate([truth[number] for number in numbers])
    shared = np.zeros((len(tracks), int(true[:, 4].max()) + 1))
    for row, track in zip(shared, tracks, strict=True):
        for number, box in track:
            row[truth[number][box_iou(np.array([box]), truth[number])[0] >= 0.5, 4].astype(int)] += 1
    right = shared[linear_sum_assignment(-shared)].sum()
    return {"idf1": 200 * right / (len(true) + sum(map(len, tracks))), "tracks": len(tracks)}


def video_trackers(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """On the video's second half. It needs `pip install trackers`, whose trackers also get the doubtful boxes."""
    import supervision
    import trackers

    frames, truth = _frames_and_truth(flags)
    detector, lenient = (tbps.load_detector(flags["detector"], threshold) for threshold in (None, 0.1))
    first = 400
    found = {number: find_people(lenient, [frames[number]])[0] for number in range(first, len(frames))}

    def ours(numbers: range) -> Tracks:
        tracker = Tracker(Detection(detector), 10**6)
        ended = []
        for number in numbers:
            people = found[number][found[number][:, 4] >= detector.threshold]
            ended += tracker.update(frames[number], FrameRef(number, number / RATE), people, [False] * len(people))
        return [
            [(x.frame_ref.frame, x.box) for x in one.sightings if x.frame_ref and x.box]
            for one in ended + tracker.finish()
        ]

    def theirs(make: Callable[..., Any], numbers: range) -> Tracks:
        tracker = make(frame_rate=RATE / numbers.step, lost_track_buffer=120)  # 4 s, as ours
        tracks = defaultdict(list)
        for number in numbers:
            people = found[number]
            linked = tracker.update(supervision.Detections(people[:, :4], confidence=people[:, 4]))
            for box, track in zip(linked.xyxy, linked.tracker_id, strict=True):
                tracks[track].append((number, box))
        return [boxes for track, boxes in tracks.items() if track >= 0]

    rivals: dict[str, Callable[[range], Tracks]] = {
        "tbps": ours,
        "ByteTrack": partial(theirs, trackers.ByteTrackTracker),
        "BoT-SORT": partial(theirs, partial(trackers.BoTSORTTracker, enable_cmc=False)),  # the camera is fixed
        "OC-SORT": partial(theirs, trackers.OCSORTTracker),
    }
    sampled = {fps: range(first, len(frames), RATE // fps) for fps in (2, 5, 10)}
    return {
        name: {f"{fps} fps": _scores(track(numbers), truth, numbers) for fps, numbers in sampled.items()}
        for name, track in rivals.items()
    }


def video_large_frames(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The share of the true boxes that is found in 4K frames, which are tiled with the video's at their own size."""
    frames, truth = _frames_and_truth(flags)
    detector = tbps.load_detector(flags["detector"])
    width, height = frames[0].size
    hits = []
    corners = [(x, y) for x in range(0, 3840 - width + 1, width) for y in range(0, 2160 - height + 1, height)]
    for numbers in np.random.default_rng(0).integers(len(frames), size=(8, len(corners))):
        large = Image.new("RGB", (3840, 2160))
        for number, corner in zip(numbers, corners, strict=True):
            large.paste(frames[number], corner)
        true = np.concatenate(
            [truth[n][:, :4] + np.tile(corner, 2) for n, corner in zip(numbers, corners, strict=True)]
        )
        is_hit = box_iou(true, find_people(detector, [large])[0]) >= 0.5
        hits.append((is_hit[linear_sum_assignment(is_hit, maximize=True)].sum(), len(true)))
    found, boxes = np.sum(hits, 0).tolist()
    return {"boxes_found": found / boxes, "boxes": boxes}
