"""Finds the people in pictures, and the tracks in frames. A video's scan can stop, and go on later."""

import json
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress, count, islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbps.footage.detection import Detection, Detector, as_box, cut_out, find_moving_people, find_people
from tbps.footage.tracking import Tracker
from tbps.footage.tracks import FrameRef, Sighting, Track
from tbps.footage.video import Video, read_frame
from tbps.utils import progress

SEGMENT_SECONDS = 10  # of work, which is the most that an interruption loses
SHORTEST_SEGMENT = 1  # seconds of video
LONGEST_STILL = 30  # seconds of video. A frame then counts as changed, so that a segment can end
UNKNOWN_RATE_FACTOR = 5  # a stream that is taken for 25 frames a second may have only 5, so it is sampled more often
STILL_CELL = 8  # a frame is unchanged if no cell of 8x8 pixels
STILL_LEVELS = 6  # differs by more than 6 of 255

Frames = Iterable[tuple[Image.Image, FrameRef]]
# From a frame and its detections, [people, 5], to whether each of those is someone who has been forgotten.
Screen = Callable[[Image.Image, FrameRef, np.ndarray], Sequence[bool]]


class Segment(NamedTuple):
    """The result of scanning one part of a video."""

    tracks: list[Track]  # those that ended in it
    progress: str | None  # with this, `scan_video` goes on after the segment. None after the last one


class FrameChanges:
    """Says whether a frame differs visibly from the last one that did. `moving` then marks the pixels where it does."""

    _cells: np.ndarray = np.empty(0)
    _period = 0

    def __call__(self, picture: Image.Image, seconds: float = 0.0) -> bool:
        cells = np.asarray(picture.reduce(STILL_CELL), np.int16)  # [rows, columns, 3]
        period = int(seconds // LONGEST_STILL)
        is_comparable = period == self._period and cells.shape == self._cells.shape
        change = np.abs(cells - (self._cells if is_comparable else np.inf)).max(2)
        if change.max() <= STILL_LEVELS:
            return False
        is_moving = change > min(change.max() / 2, 2 * STILL_LEVELS)  # beside real motion, a faint change is noise
        self.moving = is_moving.repeat(STILL_CELL, 0).repeat(STILL_CELL, 1)[: picture.height, : picture.width]
        self._cells = cells
        self._period = period
        return True


def scan_pictures(pictures: Sequence[Image.Image], detector: Detector) -> list[list[Sighting]]:
    """Finds the people in each picture."""
    found = zip(pictures, find_people(detector, pictures), strict=True)
    return [[Sighting(box, None, cut_out(picture, box)) for box in map(as_box, people)] for picture, people in found]


def scan_video(
    video: Video, detection: Detection, tracker: Tracker, resumed: str | None = None, screen: Screen | None = None
) -> Generator[Segment, None, None]:
    """Finds a video's tracks, each with its crops. `resumed` is the `progress` of the last segment that was stored."""
    last = None
    if resumed:
        state = json.loads(resumed)
        last = FrameRef(*state["last"])
        tracker.restore(state["tracks"], last.time)
    for tracks, reached in scan_frames(sample_frames(video, detection.fps, last), detection.detector, tracker, screen):
        yield Segment([_with_crops(video.path, track) for track in tracks], reached)


def sample_frames(video: Video, fps: float, after: FrameRef | None = None) -> Iterator[tuple[Image.Image, FrameRef]]:
    """Gives the first frame of each period of 1 / fps. That goes by the frames' times, so their rate may vary."""
    fps *= UNKNOWN_RATE_FACTOR if video.is_rate_guessed else 1

    def period(seconds: float) -> int:
        return int((seconds + 1e-4) * fps)

    done = period(after.time) if after else -1
    title = ascii(video.path.name)[1:-1]
    length = video.duration and round(video.duration)
    with progress(None, title, total=length, initial=max(0, int(done / fps)), unit="s") as bar:
        for frame in video.frames(after):
            if period(frame.time) > done:
                done = period(frame.time)
                bar.update(round(frame.time) - bar.n)
                yield video.picture(frame)


def scan_frames(
    frames: Frames, detector: Detector, tracker: Tracker, screen: Screen | None = None
) -> Iterator[Segment]:
    """Finds the tracks in frames from any source, and gives them after every `SEGMENT_SECONDS` of work.

    A segment ends before a changed frame, so a resumed scan finds whom an unbroken one does. The latest is held back,
    since the last frame of a file that is being written is only half there.
    """
    held: list[Segment] = []  # short ones, which are joined when they are given
    since = time.monotonic()
    ended: list[Track] = []
    last = None
    start = -np.inf  # of the present segment
    for picture, ref, people, has_changed in _detections(frames, detector, tracker):
        if has_changed and last and last.time >= start + SHORTEST_SEGMENT:
            held.append(Segment(ended, json.dumps({"last": last, "tracks": tracker.state()})))
            ended = []
            start = last.time
            if len(held) > 1 and time.monotonic() - since >= SEGMENT_SECONDS:
                yield _joined(held[:-1])
                del held[:-1]
                since = time.monotonic()
        forgotten = screen(picture, ref, people) if screen else [False] * len(people)
        ended += tracker.update(picture, ref, people, forgotten)
        last = ref
    if len(held) > 1:
        yield _joined(held[:-1])
    yield _joined([*held[-1:], Segment(ended + tracker.finish(), None)])


def _detections(
    frames: Frames, detector: Detector, tracker: Tracker
) -> Iterator[tuple[Image.Image, FrameRef, np.ndarray, bool]]:
    """Adds to each frame its people, and whether it has changed. Most have not, and the detector never sees those."""
    frames = iter(frames)
    changes = FrameChanges()
    people = np.empty((0, 5))
    with ThreadPoolExecutor(1) as decoder:  # it stays one batch ahead of the detector
        reads = (decoder.submit(list, islice(frames, detector.batch_size)) for _ in count())
        for batch in takewhile(bool, (read.result() for read, _ in pairwise(reads))):
            changed = [changes(picture, ref.time) for picture, ref in batch]
            if changed == [True] and hasattr(detector, "least_size"):  # a GPU's batches need frames of one size
                found = [find_moving_people(detector, batch[0][0], changes.moving, [one.box for one in tracker.open])]
            else:
                found = find_people(detector, [picture for picture, _ in compress(batch, changed)])
            for (picture, ref), has_changed in zip(batch, changed, strict=True):
                people = found.pop(0) if has_changed else people
                yield picture, ref, people, has_changed


def _joined(segments: list[Segment]) -> Segment:
    return Segment([track for segment in segments for track in segment.tracks], segments[-1].progress)


def _with_crops(path: Path, track: Track) -> Track:
    """Reads again the crops that an interruption has lost."""
    sightings = [
        replace(one, crop=one.crop or cut_out(read_frame(path, one.frame_ref), one.box))
        for one in track.sightings
        if one.frame_ref and one.box  # as all have in a video
    ]
    return replace(track, sightings=tuple(sightings))
