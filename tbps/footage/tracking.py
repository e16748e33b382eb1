"""Links the people of one frame to those of the next, by where they are heading and by the colours that they wear.

At one or two frames a second, a walker's boxes no longer overlap, so overlap alone would link badly. Distances are
measured in body heights, which makes them the same near the camera and far from it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from tbps.aliases import Plain
from tbps.datasets.looks import clothes_histogram
from tbps.footage.detection import Detection, areas, as_box, intersections
from tbps.footage.tracks import Box, Mark, Sighting, Track

SIGHTINGS_EACH = 3
LOST_SECONDS = 2.0  # a track ends when its person has not been seen for this long
# The deviations that a link is measured against:
BOX_NOISE = 0.06  # of a box's centre, in body heights
WALKING_SPEED = 0.8  # of a new track's unknown speed, in body heights a second
TURNING = 0.25  # of a known speed from one sighting to the next, in body heights a second
SIZE_NOISE = 0.12  # of the logarithm of the height
COLOUR_WEIGHT = 15.0
LARGEST_COST = 10.0  # a higher one gives fewer tracks, but mixes people up more often
MOSTLY_HIDDEN = 0.4


class _Candidate(NamedTuple):
    sighting: Sighting
    quality: float


@dataclass
class _Walker:
    """A track that is still open. Only a few good sightings of it are kept."""

    sightings: list[_Candidate]  # in the order of time
    start: float
    end: float
    box: Box  # the latest
    colours: np.ndarray | None  # those of an unwanted person are not stored
    velocity: np.ndarray | None = None  # pixels a second
    doubtful: bool = False  # see `WalkTracker`
    unwanted: bool = False
    continues: int | None = None

    def keep(self, candidate: _Candidate, most: int) -> None:
        """Adds a sighting. If there are then too many, the one that adds least is dropped: one near a better one."""
        self.sightings.append(candidate)
        if len(self.sightings) > most:
            ranked = sorted(self.sightings, key=lambda one: -one.quality)
            times = np.array([one.sighting.time for one in ranked])
            worth = [one.quality * np.abs(times[:n] - times[n]).min() ** 0.5 for n, one in enumerate(ranked) if n]
            least = ranked[1 + int(np.argmin(worth))]
            self.sightings = [one for one in self.sightings if one is not least]

    def as_plain(self) -> Plain:
        return vars(self) | {
            "sightings": [(one.box, one.mark, quality) for one, quality in self.sightings],
            "colours": None if self.colours is None or self.unwanted else self.colours.tolist(),
            "velocity": None if self.velocity is None else self.velocity.tolist(),
        }

    @classmethod
    def from_plain(cls, plain: Plain) -> Self:
        walker = cls(**plain)
        walker.sightings = [
            _Candidate(Sighting(as_box(box), Mark(*mark)), quality) for box, mark, quality in plain["sightings"]
        ]
        walker.box = as_box(plain["box"])
        walker.colours = np.array(plain["colours"]) if plain["colours"] else None
        walker.velocity = np.array(plain["velocity"]) if plain["velocity"] else None
        return walker


class WalkTracker:
    """A `scanning.Tracker`. It takes the frames of one video in order, and holds only the tracks that are open.

    A track that begins with a low confidence, or within someone else's box, is doubtful until it is seen again. If it
    never is, it was most likely a thing, or a piece of another person.
    """

    def __init__(self, detection: Detection, sightings_each: int = SIGHTINGS_EACH) -> None:
        self._sightings_each, self._sure = sightings_each, (1 + detection.detector.threshold) / 2
        self._keeps_doubtful = detection.fps < 1  # in so few frames, a real person may well be seen only once
        self._walkers, self._latest = list[_Walker](), 0.0  # the latter is the time of the last frame

    def update(self, picture: Image.Image, mark: Mark, people: np.ndarray, unwanted: Sequence[bool]) -> list[Track]:
        """Takes the next frame's detections, [people, 5]. Gives the tracks that have ended."""
        # Whoever was in the previous frame gets a chance, however long ago that was.
        since = min(self._latest, mark.time - LOST_SECONDS)
        ended = [walker for walker in self._walkers if walker.end < since]
        self._walkers, self._latest = [walker for walker in self._walkers if walker.end >= since], mark.time

        crops = [picture.crop(as_box(row)) for row in people]
        colours, hidden = np.array([clothes_histogram(crop) for crop in crops]), _hidden_shares(people)
        links = self._links(people, colours, mark.time)
        for number, row in enumerate(people):
            quality = _quality(row, hidden[number], picture.size) * _typicality(links.get(number), row, colours[number])
            if walker := links.get(number):
                _extend(walker, as_box(row), mark.time, colours[number], hidden[number])
            else:
                doubtful = bool(row[4] < self._sure or hidden[number] > MOSTLY_HIDDEN)
                walker = _Walker([], mark.time, mark.time, as_box(row), colours[number], None, doubtful)
                self._walkers.append(walker)
            walker.keep(_Candidate(Sighting(walker.box, mark, crops[number]), quality), self._sightings_each)
            walker.unwanted |= bool(unwanted[number])
        return self._tracks(ended)

    def finish(self) -> list[Track]:
        """The tracks that are still open after the last frame."""
        return self._tracks(self._walkers)

    def _tracks(self, walkers: list[_Walker]) -> list[Track]:
        return [
            Track(tuple(sighting for sighting, _ in one.sightings), one.start, one.end, one.continues, one.unwanted)
            for one in walkers
            if one.sightings and (self._keeps_doubtful or not one.doubtful)
        ]

    def state(self) -> list[Plain]:
        """The open tracks as plain data, without their pixels."""
        return [walker.as_plain() for walker in self._walkers]

    def restore(self, state: list[Plain], time: float) -> None:
        """Goes on from a `state`, which was taken after the frame at this time."""
        self._walkers, self._latest = [_Walker.from_plain(plain) for plain in state], time

    def carry_over(self, state: list[Plain], length: float, number_of: Callable[[Sighting], int | None]) -> None:
        """Expects those who were in sight at the end of the recorder's previous file, which had this `length`.

        `number_of` gives the number of the track that one of that file's sightings belongs to. If it has none any
        more, the person has been forgotten.
        """
        for walker in map(_Walker.from_plain, state):
            if walker.sightings and not walker.doubtful:
                walker.continues = number_of(walker.sightings[0].sighting)
                walker.unwanted |= walker.continues is None
                walker.sightings, walker.end = [], walker.end - length
                self._walkers.append(walker)
        self._latest = max((walker.end for walker in self._walkers), default=0.0)

    def _links(self, people: np.ndarray, colours: np.ndarray, time: float) -> dict[int, _Walker]:
        """The track of each detection that continues one."""
        from scipy.optimize import linear_sum_assignment

        if not self._walkers or not len(people):
            return {}
        costs = np.array([_costs(walker, people, colours, time) for walker in self._walkers])
        # Once the costs are capped, an impossible link cannot push a good one aside.
        pairs = zip(*linear_sum_assignment(costs.clip(max=LARGEST_COST)), strict=True)
        return {int(person): self._walkers[walker] for walker, person in pairs if costs[walker, person] < LARGEST_COST}


def with_unwanted(state: list[Plain], sightings: Collection[Sighting]) -> list[Plain]:
    """A `WalkTracker`'s state, in which nothing is left of the looks of the people who have these sightings."""
    walkers = [_Walker.from_plain(plain) for plain in state]
    for walker in walkers:
        walker.unwanted |= any(one.sighting in sightings for one in walker.sightings)
    return [walker.as_plain() for walker in walkers]


def _centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def _costs(walker: _Walker, people: np.ndarray, colours: np.ndarray, time: float) -> np.ndarray:
    """How unlikely each detection is to be the track's person, as a negative log-likelihood."""
    box, waited = np.array(walker.box), time - walker.end
    height = box[3] - box[1]
    expected = _centres(box) + (0 if walker.velocity is None else waited * walker.velocity)
    spread = BOX_NOISE + waited * (WALKING_SPEED if walker.velocity is None else TURNING)
    distances = np.linalg.norm(_centres(people) - expected, axis=1) / height
    place = _heavy_tailed(distances / spread) + 2 * np.log(spread / BOX_NOISE)
    size = _heavy_tailed(np.log((people[:, 3] - people[:, 1]) / height) / SIZE_NOISE)
    return place + size + COLOUR_WEIGHT * _unlikeness(walker, colours)


def _heavy_tailed(deviations: np.ndarray) -> np.ndarray:
    """Student's t and not a Gaussian, since people do turn round, and do vanish in part behind things."""
    return 4 * np.log1p(np.square(deviations) / 6)


def _extend(walker: _Walker, box: Box, time: float, colours: np.ndarray, hidden: float) -> None:
    moved = (_centres(np.array(box)) - _centres(np.array(walker.box))) / (time - walker.end)
    walker.velocity = moved if walker.velocity is None else 0.3 * walker.velocity + 0.7 * moved
    earlier = colours if walker.colours is None else walker.colours
    walker.colours = earlier + 0.3 * (1 - hidden) * (colours - earlier)
    walker.start = walker.start if walker.sightings else time  # it was carried over, and this is its first here
    walker.box, walker.end, walker.doubtful = box, time, False


def _hidden_shares(people: np.ndarray) -> np.ndarray:
    """The largest share of each box that one other box covers."""
    shared = intersections(people, people)
    np.fill_diagonal(shared, 0)
    return shared.max(1, initial=0) / areas(people)


def _quality(row: np.ndarray, hidden: float, size: tuple[int, int]) -> float:
    """A good crop is large, surely a person, free of other people, and not cut off by the frame's edge."""
    at_edge = (row[:2] <= 1).any() or (row[2:4] >= np.array(size) - 1).any()
    return float(row[4] * (row[3] - row[1]) ** 0.5 * (1 - 0.9 * hidden) * (0.3 if at_edge else 1))


def _typicality(walker: _Walker | None, row: np.ndarray, colours: np.ndarray) -> float:
    """From 0 to 1. A box whose height or colours jump may have taken in a second person, or lost part of its own."""
    if not walker:
        return 0.5
    growth = np.log((row[3] - row[1]) / (walker.box[3] - walker.box[1]))
    return float(np.exp(-4 * abs(growth) - 8 * _unlikeness(walker, colours)))


def _unlikeness(walker: _Walker, colours: np.ndarray) -> np.ndarray:
    """The squared Hellinger distance from the track's colours."""
    if walker.colours is None:
        return np.zeros(colours.shape[:-1])
    return 1 - np.sqrt(colours * walker.colours).sum(-1)
