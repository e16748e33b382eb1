"""Finds the people in pictures, and the tracks in frames. A video's scan can stop, and go on later."""

import json
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from tbps.footage.detection import Detection, Detector, as_box, find_people
from tbps.footage.tracks import Mark, Sighting, Track
from tbps.footage.video import Video, read_frame
from tbps.utils.aliases import Plain
from tbps.utils.logs import progress

STRETCH_SECONDS = 10  # of work, which is the most that an interruption loses
SETTLING_SECONDS = 1  # of video, between two places where a stretch may end
LONGEST_STILL = 30  # seconds of video. A frame then counts as changed, so that a stretch can end
STILL_CELL, STILL_LEVELS = 8, 6  # a frame is unchanged if no cell of 8x8 pixels differs by more than 6 of 255

# From a frame and its detections, [people, 5], to whether each of those is unwanted.
Screen = Callable[[Image.Image, Mark, np.ndarray], Sequence[bool]]


class Tracker(Protocol):
    """Links the people of one frame to those of the next."""

    def update(self, picture: Image.Image, mark: Mark, people: np.ndarray, unwanted: Sequence[bool]) -> list[Track]:
        """Takes the next frame's detections, [people, 5]. Gives the tracks that have ended."""

    def finish(self) -> list[Track]:
        """The tracks that are still open after the last frame."""

    def state(self) -> list[Plain]:
        """The open tracks as plain data, without their pixels."""

    def restore(self, state: list[Plain], time: float) -> None:
        """Goes on from a `state`, which was taken after the frame at this time."""


class Stretch(NamedTuple):
    """What a part of the frames gave."""

    tracks: list[Track]  # those that ended in it
    progress: str | None  # with this, `scan_video` goes on after the stretch. None after the last one


def scan_pictures(pictures: Sequence[Image.Image], detector: Detector) -> list[list[Sighting]]:
    """For each picture, the people in it."""
    found = zip(pictures, find_people(detector, pictures), strict=True)
    return [[Sighting(box, None, picture.crop(box)) for box in map(as_box, people)] for picture, people in found]


class FrameChanges:
    """Says whether a frame differs visibly from the last one that did."""

    def __init__(self) -> None:
        self._cells: np.ndarray = np.empty(0)
        self._period = 0

    def __call__(self, picture: Image.Image, seconds: float = 0.0) -> bool:
        cells = np.asarray(picture.reduce(STILL_CELL), np.int16)
        is_due, self._period = int(seconds // LONGEST_STILL) != self._period, int(seconds // LONGEST_STILL)
        if not is_due and cells.shape == self._cells.shape and np.abs(cells - self._cells).max() <= STILL_LEVELS:
            return False
        self._cells = cells
        return True


class _EndedTracks:
    """In three runs: up to the last possible end of a stretch but one, up to the last, and since then."""

    def __init__(self) -> None:
        self.settled, self.waiting, self.recent = Stretch([], None), Stretch([], None), list[Track]()
        self._time = -math.inf

    def may_end_a_stretch(self, last: Mark, tracker: Tracker) -> None:
        if last.time >= self._time + SETTLING_SECONDS:
            self.settled = Stretch(self.settled.tracks + self.waiting.tracks, self.waiting.progress)
            self.waiting = Stretch(self.recent, json.dumps({"last": last, "tracks": tracker.state()}))
            self.recent, self._time = [], last.time

    def take_settled(self) -> Stretch:
        taken, self.settled = self.settled, Stretch([], None)
        return taken


def scan_frames(
    frames: Iterable[tuple[Image.Image, Mark]], detector: Detector, tracker: Tracker, screen: Screen | None = None
) -> Generator[Stretch, None, None]:
    """The tracks in frames from any source, stretch by stretch.

    The detector sees only the frames that have changed. Most of a fixed camera's have not. A stretch ends before
    a changed frame, so that a scan which goes on finds just what an unbroken one does. It also ends well before the
    latest frame, which is only half there if the file is still being written.
    """
    frames, has_changed, people = iter(frames), FrameChanges(), np.empty((0, 5))
    tracks, since, last = _EndedTracks(), time.monotonic(), None
    while batch := [(*frame, has_changed(frame[0], frame[1].time)) for frame in islice(frames, detector.batch_size)]:
        detected = iter(find_people(detector, [picture for picture, _, is_new in batch if is_new]))
        for picture, mark, is_new in batch:
            if is_new and last:
                tracks.may_end_a_stretch(last, tracker)
            people, last = next(detected) if is_new else people, mark
            unwanted = screen(picture, mark, people) if screen else [False] * len(people)
            tracks.recent += tracker.update(picture, mark, people, unwanted)
        if time.monotonic() - since >= STRETCH_SECONDS and tracks.settled.progress:
            yield tracks.take_settled()
            since = time.monotonic()
    if tracks.settled.progress:
        yield tracks.take_settled()
    yield Stretch(tracks.waiting.tracks + tracks.recent + tracker.finish(), None)


def sampled(video: Video, fps: float, after: Mark | None = None) -> Iterator[tuple[Image.Image, Mark]]:
    """The first frame of each period of 1 / fps. That goes by the frames' times, so their rate may vary."""

    def period(seconds: float) -> int:
        return int((seconds + 1e-4) * fps)

    done, length = period(after.time) if after else -1, video.duration and round(video.duration)
    with progress(
        None, ascii(video.path.name)[1:-1], total=length, logged=True, initial=max(0, int(done / fps)), unit="s"
    ) as bar:
        for frame in video.frames(after):
            if period(frame.time) > done:
                done = period(frame.time)
                bar.update(round(frame.time) - bar.n)
                yield video.picture(frame)


def scan_video(
    video: Video, detection: Detection, tracker: Tracker, resumed: str | None = None, screen: Screen | None = None
) -> Generator[Stretch, None, None]:
    """The video's tracks, each with its crops. `resumed` is the `progress` of the last stretch that was stored."""
    last = None
    if resumed:
        state = json.loads(resumed)
        last = Mark(*state["last"])
        tracker.restore(state["tracks"], last.time)
    for tracks, reached in scan_frames(sampled(video, detection.fps, last), detection.detector, tracker, screen):
        yield Stretch([_with_crops(video.path, track) for track in tracks], reached)


def _with_crops(path: Path, track: Track) -> Track:
    """Reads again the crops that an interruption has lost."""
    sightings = [
        replace(one, crop=read_frame(path, one.mark).crop(one.box)) if one.mark and not one.crop else one
        for one in track.sightings
    ]
    return replace(track, sightings=tuple(sightings))
