"""Links the people of one frame to those of the next, by where they are heading and by the colours that they wear.

At one or two frames a second, a walker's boxes no longer overlap, so overlap alone would link badly. Distances are
measured in body heights, which makes them the same near the camera and far from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from tbps.footage.detection import Box, areas, as_box, intersections
from tbps.footage.video import Mark

BoxTest = Callable[[Box, Mark], bool]

LOST_SECONDS = 2.0  # a track ends when its person has not been seen for this long
# The deviations that a link is measured against:
BOX_NOISE = 0.06  # of a box's centre, in body heights
WALKING_SPEED = 0.8  # of a new track's unknown speed, in body heights a second
TURNING = 0.25  # of a known speed from one sighting to the next, in body heights a second
SIZE_NOISE = 0.12  # of the logarithm of the height
COLOUR_WEIGHT = 15.0
LARGEST_COST = 10.0  # a higher one gives fewer tracks, but mixes people up more often
MOSTLY_HIDDEN = 0.4
BANDS, LEVELS = 4, 5  # a person's colours are a histogram for each band of the body, with LEVELS³ bins


@dataclass
class Sighting:
    """One person in one frame."""

    box: Box
    mark: Mark | None  # None in a still picture
    quality: float = 1.0
    crop: Image.Image | None = None  # None in a track that was resumed, until it is read again

    @property
    def time(self) -> float:
        """Seconds into the video."""
        return self.mark.time if self.mark else 0.0


@dataclass
class Track:
    """One person's way through a video, of which only a few good sightings are kept."""

    sightings: list[Sighting]  # in the order of time
    start: float
    end: float
    box: Box  # the latest
    colours: np.ndarray
    velocity: np.ndarray | None = None  # pixels a second
    doubtful: bool = False  # see `Tracker`
    unwanted: bool = False

    def keep(self, sighting: Sighting, most: int) -> None:
        """Adds a sighting. If there are then too many, the one that adds least is dropped: one near a better one."""
        self.sightings.append(sighting)
        if len(self.sightings) > most:
            ranked = sorted(self.sightings, key=lambda one: -one.quality)
            times = np.array([one.time for one in ranked])
            worth = [one.quality * np.abs(times[:n] - one.time).min() ** 0.5 for n, one in enumerate(ranked) if n]
            least = ranked[1 + int(np.argmin(worth))]
            self.sightings = [one for one in self.sightings if one is not least]

    def as_plain(self) -> dict[str, Any]:
        """For JSON, without the pixels."""
        arrays = {"colours": self.colours.tolist(), "velocity": None if self.velocity is None else [*self.velocity]}
        return vars(self) | arrays | {"sightings": [(one.box, one.mark, one.quality) for one in self.sightings]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """The reverse of `as_plain`."""
        sightings = [Sighting(as_box(box), Mark(*mark), quality) for box, mark, quality in plain["sightings"]]
        velocity = np.array(plain["velocity"]) if plain["velocity"] else None
        arrays: dict[str, Any] = {
            "box": as_box(plain["box"]),
            "colours": np.array(plain["colours"]),
            "velocity": velocity,
        }
        arrays["sightings"] = sightings
        return cls(**plain | arrays)


class Tracker:
    """Takes the frames of one video in order. It holds only the tracks that are still open.

    A track that begins with a confidence below `sure`, or within someone else's box, is doubtful until it is seen
    again. If it never is, it was most likely a thing, or a piece of another person.
    """

    def __init__(self, sightings_each: int, sure: float = 0.0, is_unwanted: BoxTest | None = None) -> None:
        """A track is marked as `unwanted` if `is_unwanted` holds for any of its boxes, kept or not."""
        self.sightings_each, self.sure, self.is_unwanted = sightings_each, sure, is_unwanted
        self.tracks, self.latest = list[Track](), 0.0  # the latter is the time of the last frame

    def update(self, picture: Image.Image, mark: Mark, people: np.ndarray) -> list[Track]:
        """Adds a frame's detections, [people, 5]. Gives the tracks that have ended."""
        # Whoever was in the previous frame gets a chance, however long ago that was.
        since = min(self.latest, mark.time - LOST_SECONDS)
        ended = [track for track in self.tracks if track.end < since]
        self.tracks, self.latest = [track for track in self.tracks if track.end >= since], mark.time

        crops = [picture.crop(as_box(row)) for row in people]
        colours, hidden = np.array([_colours(crop) for crop in crops]), _hidden_shares(people)
        links = self._links(people, colours, mark.time)
        for number, row in enumerate(people):
            quality = _quality(row, hidden[number], picture.size) * _typicality(links.get(number), row, colours[number])
            sighting = Sighting(as_box(row), mark, quality, crops[number])
            if track := links.get(number):
                _extend(track, sighting, colours[number], hidden[number])
                track.keep(sighting, self.sightings_each)
            else:
                doubtful = bool(row[4] < self.sure or hidden[number] > MOSTLY_HIDDEN)
                track = Track([sighting], mark.time, mark.time, sighting.box, colours[number], None, doubtful)
                self.tracks.append(track)
            track.unwanted |= bool(self.is_unwanted and self.is_unwanted(sighting.box, mark))
        return ended

    def _links(self, people: np.ndarray, colours: np.ndarray, time: float) -> dict[int, Track]:
        """The track of each detection that continues one."""
        from scipy.optimize import linear_sum_assignment

        if not self.tracks or not len(people):
            return {}
        costs = np.array([_costs(track, people, colours, time) for track in self.tracks])
        # Once the costs are capped, an impossible link cannot push a good one aside.
        pairs = zip(*linear_sum_assignment(costs.clip(max=LARGEST_COST)), strict=True)
        return {int(person): self.tracks[track] for track, person in pairs if costs[track, person] < LARGEST_COST}


def _centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def _costs(track: Track, people: np.ndarray, colours: np.ndarray, time: float) -> np.ndarray:
    """How unlikely each detection is to be the track's person, as a negative log-likelihood."""
    box, waited = np.array(track.box), time - track.end
    height = box[3] - box[1]
    expected = _centres(box) + (0 if track.velocity is None else waited * track.velocity)
    spread = BOX_NOISE + waited * (WALKING_SPEED if track.velocity is None else TURNING)
    distances = np.linalg.norm(_centres(people) - expected, axis=1) / height
    place = _heavy_tailed(distances / spread) + 2 * np.log(spread / BOX_NOISE)
    size = _heavy_tailed(np.log((people[:, 3] - people[:, 1]) / height) / SIZE_NOISE)
    return place + size + COLOUR_WEIGHT * _unlikeness(track, colours)


def _heavy_tailed(deviations: np.ndarray) -> np.ndarray:
    """Student's t and not a Gaussian, since people do turn round, and do vanish in part behind things."""
    return 4 * np.log1p(np.square(deviations) / 6)


def _extend(track: Track, sighting: Sighting, colours: np.ndarray, hidden: float) -> None:
    moved = (_centres(np.array(sighting.box)) - _centres(np.array(track.box))) / (sighting.time - track.end)
    track.velocity = moved if track.velocity is None else 0.3 * track.velocity + 0.7 * moved
    track.colours = track.colours + 0.3 * (1 - hidden) * (colours - track.colours)
    track.box, track.end, track.doubtful = sighting.box, sighting.time, False


def _colours(crop: Image.Image) -> np.ndarray:
    """A histogram that sums to 1, of the middle of the box, since its sides are mostly background."""
    width, height = crop.size
    middle = crop.resize((8, 8 * BANDS), Image.Resampling.BOX, (0.25 * width, 0, 0.75 * width, height))
    # The square root gives dark clothes, which most people wear, more of the bins.
    levels = np.sqrt(np.asarray(middle).reshape(BANDS, -1, 3) / 255) * (LEVELS - 1)
    shares = (1 - np.abs(levels[..., None] - np.arange(LEVELS))).clip(0)  # each pixel is shared by its nearest bins
    counts = np.einsum("bpi,bpj,bpk->bijk", *shares.transpose(2, 0, 1, 3)).flatten()
    return counts / counts.sum()


def _hidden_shares(people: np.ndarray) -> np.ndarray:
    """The largest share of each box that one other box covers."""
    shared = intersections(people, people)
    np.fill_diagonal(shared, 0)
    return shared.max(1, initial=0) / areas(people)


def _quality(row: np.ndarray, hidden: float, size: tuple[int, int]) -> float:
    """A good crop is large, surely a person, free of other people, and not cut off by the frame's edge."""
    at_edge = (row[:2] <= 1).any() or (row[2:4] >= np.array(size) - 1).any()
    return float(row[4] * (row[3] - row[1]) ** 0.5 * (1 - 0.9 * hidden) * (0.3 if at_edge else 1))


def _typicality(track: Track | None, row: np.ndarray, colours: np.ndarray) -> float:
    """From 0 to 1. A box whose height or colours jump may have taken in a second person, or lost part of its own."""
    if not track:
        return 0.5
    growth = np.log((row[3] - row[1]) / (track.box[3] - track.box[1]))
    return float(np.exp(-4 * abs(growth) - 8 * _unlikeness(track, colours)))


def _unlikeness(track: Track, colours: np.ndarray) -> np.ndarray:
    """The squared Hellinger distance from the track's colours."""
    return 1 - np.sqrt(colours * track.colours).sum(-1)
