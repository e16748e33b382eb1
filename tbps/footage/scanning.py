"""Finds the people in pictures, and the tracks in a video. A video's scan can stop, and go on later."""

import json
import time
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbps.datasets.images import load_image
from tbps.errors import UnreadableImage
from tbps.footage.detection import Detection, Detector, as_box, find_people
from tbps.footage.tracking import BoxTest, Sighting, Track, Tracker
from tbps.footage.video import Frame, Mark, Video, read_frame
from tbps.utils.logs import progress

SIGHTINGS_EACH = 3
STRETCH_SECONDS = 10  # of work, which is the most that an interruption loses
STILL_CELL, STILL_LEVELS = 8, 6  # a frame is unchanged if no cell of 8x8 pixels differs by more than 6 of 255


class Stretch(NamedTuple):
    """What a part of a video gave."""

    tracks: list[Track]  # those that ended in it, each with its crops
    progress: str | None  # with this, `scan_video` goes on after the stretch. None after the last one
    damage: str = ""  # after the last one: see `Video.damage`


def scan_pictures(paths: Sequence[Path], detector: Detector) -> list[list[Sighting] | str]:
    """For each picture, the people in it, or a message if it cannot be read."""
    pictures, found = dict[int, Image.Image](), dict[int, list[Sighting] | str]()
    for number, path in enumerate(paths):
        try:
            pictures[number] = load_image(path)
        except UnreadableImage as error:
            found[number] = str(error)
    for (number, picture), people in zip(pictures.items(), find_people(detector, [*pictures.values()]), strict=True):
        found[number] = [Sighting(box, None, crop=picture.crop(box)) for box in map(as_box, people)]
    return [found[number] for number in range(len(paths))]


def _sampled(frames: Iterator[Frame], fps: float, after: Mark | None) -> Iterator[tuple[Image.Image, Mark]]:
    """The first frame of each period of 1 / fps. That goes by the frames' times, so their rate may vary."""

    def period(seconds: float) -> int:
        return int((seconds + 1e-4) * fps)

    done = period(after.time) if after else -1
    for frame in frames:
        if period(frame.time) > done:
            done = period(frame.time)
            yield frame.picture()


class _Watcher:
    """Runs the detector only on frames that have changed. Most of a fixed camera's have not."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._cells: np.ndarray = np.empty(0)  # of the last frame that the detector saw
        self._people = np.empty((0, 5))

    def people(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        changed = [self._has_changed(picture) for picture in pictures]
        detected = iter(find_people(self.detector, [one for one, new in zip(pictures, changed, strict=True) if new]))
        found = []
        for new in changed:
            self._people = next(detected) if new else self._people
            found.append(self._people)
        return found

    def _has_changed(self, picture: Image.Image) -> bool:
        cells = np.asarray(picture.reduce(STILL_CELL), np.int16)
        if cells.shape == self._cells.shape and np.abs(cells - self._cells).max() <= STILL_LEVELS:
            return False
        self._cells = cells
        return True


def scan_video(
    video: Video,
    detection: Detection,
    resumed: str | None = None,
    sightings_each: int = SIGHTINGS_EACH,
    is_unwanted: BoxTest | None = None,
) -> Generator[Stretch, None, None]:
    """The video's tracks, stretch by stretch. `resumed` is the `progress` of the last stretch that was stored."""
    tracker, last = Tracker(sightings_each, (1 + detection.detector.threshold) / 2, is_unwanted), None
    if resumed:
        state = json.loads(resumed)
        last = Mark(*state["last"])
        tracker.tracks, tracker.latest = [Track.from_plain(track) for track in state["tracks"]], last.time
    frames, watcher = _sampled(video.frames(last), detection.fps, last), _Watcher(detection.detector)
    ended, since = list[Track](), time.monotonic()
    length, done = video.duration and round(video.duration), round(last.time) if last else 0
    with progress(None, ascii(video.path.name)[1:-1], total=length, initial=done, unit="s") as bar:
        while batch := list(islice(frames, detection.detector.batch_size)):
            for (picture, last), people in zip(batch, watcher.people([picture for picture, _ in batch]), strict=True):
                ended += tracker.update(picture, last, people)
            bar.update(round(batch[-1][1].time) - bar.n)
            if time.monotonic() - since >= STRETCH_SECONDS:
                state = {"last": last, "tracks": [track.as_plain() for track in tracker.tracks]}
                yield Stretch(_finished(video.path, ended, detection.fps), json.dumps(state))
                ended, since = [], time.monotonic()
    yield Stretch(_finished(video.path, ended + tracker.tracks, detection.fps), None, video.damage())


def _finished(path: Path, tracks: list[Track], fps: float) -> list[Track]:
    """The tracks that count, with any crops that an interruption has lost read again."""
    if fps >= 1:  # in fewer frames, a real person may well be seen only once
        tracks = [track for track in tracks if not track.doubtful]
    for sighting in (sighting for track in tracks for sighting in track.sightings):
        if sighting.crop is None and sighting.mark:
            sighting.crop = read_frame(path, sighting.mark).crop(sighting.box)
    return tracks
