"""Links the people of one frame to those of the next, by where they are heading and by the colours that they wear.

At one or two frames a second, a walker's boxes no longer overlap, so overlap alone would link badly. Distances are
measured in body heights, which makes them the same near the camera and far from it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from tbps.datasets.looks import clothes_histogram
from tbps.footage.detection import Detection, areas, as_box, intersections, overlaps
from tbps.footage.tracks import Box, Mark, Sighting, Step, Track
from tbps.utils.aliases import Plain

SIGHTINGS_EACH = 3
LOST_SECONDS = 4.0  # a track ends when its person has not been seen for this long
LEFT_SECONDS = 1.0  # or for this long, if they were at the frame's edge
# The deviations that a link is measured against:
BOX_NOISE = 0.06  # of a box's centre, in body heights
WALKING_SPEED = 0.8  # of a new track's unknown speed, in body heights a second
TURNING = 0.15  # of a known speed from one sighting to the next, in body heights a second
SIZE_NOISE = 0.2  # of the logarithm of the height
COLOUR_WEIGHT = 10.0
LARGEST_COST = 10.0  # a higher one gives fewer tracks, but mixes people up more often
MOSTLY_HIDDEN = 0.4
CUT_OFF_SHARE = 0.3  # height and colours count this much where the frame's top or bottom cuts someone off
HEIGHT_MEMORY, VELOCITY_MEMORY = 0.75, 0.3  # the shares that one more sighting leaves of each
EDGE = 2  # pixels
MOST_STEPS = 240  # of a track's way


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
    height: float = 0.0  # smoothed, since one box may take in a second person, or lose a part of its own
    weak_box: Box | None = None  # its first, until it has left that or has been detected with confidence
    way: list[Step] = field(default_factory=list)

    @property
    def is_someone(self) -> bool:
        return not self.doubtful and not self.weak_box

    def keep(self, candidate: _Candidate, most: int) -> None:
        """Adds a sighting. If there are then too many, the one that adds least is dropped: one near a better one."""
        self.sightings.append(candidate)
        if len(self.sightings) > most:
            ranked = sorted(self.sightings, key=lambda one: -one.quality)
            times = np.array([one.sighting.time for one in ranked])
            worth = [one.quality * np.abs(times[:n] - times[n]).min() ** 0.5 for n, one in enumerate(ranked) if n]
            least = ranked[1 + int(np.argmin(worth))]
            self.sightings = [one for one in self.sightings if one is not least]

    def note_step(self, time: float) -> None:
        """Adds the latest box to the way. A way that is too long loses the step that its neighbours imply best."""
        self.way.append((round(time, 2), *self.box))
        if len(self.way) > MOST_STEPS:
            steps = np.array(self.way)
            share = (steps[1:-1, :1] - steps[:-2, :1]) / (steps[2:, :1] - steps[:-2, :1] + 1e-9)
            implied = steps[:-2, 1:] + share * (steps[2:, 1:] - steps[:-2, 1:])
            del self.way[1 + int(np.abs(implied - steps[1:-1, 1:]).max(1).argmin())]

    def as_track(self) -> Track:
        """Each sighting carries its own part of the way, which thus goes when the sighting is erased."""
        sightings = [sighting for sighting, _ in self.sightings]
        nearest = np.abs(np.array(self.way).reshape(-1, 5)[:, :1] - [one.time for one in sightings]).argmin(1)
        ways = [
            tuple(step for step, own in zip(self.way, nearest, strict=True) if own == n) for n in range(len(sightings))
        ]
        with_ways = tuple(replace(one, way=way) for one, way in zip(sightings, ways, strict=True))
        return Track(with_ways, self.start, self.end, self.continues, self.unwanted)

    def as_plain(self) -> Plain:
        return vars(self) | {
            "sightings": [(one.box, one.mark, quality) for one, quality in self.sightings],
            "colours": None if self.colours is None or self.unwanted else self.colours.tolist(),
            "velocity": None if self.velocity is None else self.velocity.tolist(),
            "way": [] if self.unwanted else list(self.way),
        }

    @classmethod
    def from_plain(cls, plain: Plain) -> Self:
        walker = cls(**plain)
        walker.sightings = [
            _Candidate(Sighting(as_box(box), Mark(*mark)), quality) for box, mark, quality in plain["sightings"]
        ]
        walker.box, walker.way = as_box(plain["box"]), [(time, *as_box(box)) for time, *box in plain.get("way", [])]
        walker.colours = np.array(plain["colours"]) if plain["colours"] else None
        walker.velocity = np.array(plain["velocity"]) if plain["velocity"] else None
        return walker


class WalkTracker:
    """A `scanning.Tracker`. It takes the frames of one video in order, and holds only the tracks that are open.

    A track that begins at the frame's edge, or within someone else's box, is doubtful until it is seen again. If it
    never is, it was most likely a piece of someone. One that is never detected with confidence, and never leaves its
    first box, was most likely a thing.
    """

    def __init__(self, detection: Detection, sightings_each: int = SIGHTINGS_EACH) -> None:
        self._sightings_each, self._sure = sightings_each, (1 + detection.detector.threshold) / 2
        self._keeps_doubtful = detection.fps < 1  # in so few frames, a real person may well be seen only once
        self._walkers, self._latest = list[_Walker](), 0.0  # the latter is the time of the last frame

    def update(self, picture: Image.Image, mark: Mark, people: np.ndarray, unwanted: Sequence[bool]) -> list[Track]:
        """Takes the next frame's detections, [people, 5]. Gives the tracks that have ended."""
        # Whoever was in the previous frame gets a chance, however long ago that was.
        ended, walkers, self._walkers = list[_Walker](), self._walkers, []
        for one in walkers:
            patience = LEFT_SECONDS if _edges(np.array(one.box), picture.size).any() else LOST_SECONDS
            (ended if one.end < min(self._latest, mark.time - patience) else self._walkers).append(one)
        self._latest = mark.time

        crops = [picture.crop(as_box(row)) for row in people]
        colours, hidden = np.array([clothes_histogram(crop) for crop in crops]), _hidden_shares(people)
        links = self._links(people, colours, mark.time, picture.size)
        for number, row in enumerate(people):
            quality = _quality(row, hidden[number], picture.size) * _typicality(links.get(number), row, colours[number])
            if walker := links.get(number):
                _extend(walker, as_box(row), mark.time, colours[number], hidden[number])
            else:
                doubtful = bool(hidden[number] > MOSTLY_HIDDEN or _edges(row, picture.size).any())
                walker = _Walker([], mark.time, mark.time, as_box(row), colours[number], None, doubtful)
                walker.weak_box = walker.box
                self._walkers.append(walker)
            if walker.weak_box and (row[4] >= self._sure or not overlaps(np.array([walker.weak_box]), row[None]).any()):
                walker.weak_box = None
            walker.keep(_Candidate(Sighting(walker.box, mark, crops[number]), quality), self._sightings_each)
            walker.note_step(mark.time)
            walker.unwanted |= bool(unwanted[number])
        return self._tracks(ended)

    def finish(self) -> list[Track]:
        """The tracks that are still open after the last frame."""
        return self._tracks(self._walkers)

    def _tracks(self, walkers: list[_Walker]) -> list[Track]:
        return [one.as_track() for one in walkers if one.sightings and (self._keeps_doubtful or one.is_someone)]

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
            if walker.sightings and walker.is_someone:
                walker.continues = number_of(walker.sightings[-1].sighting)
                walker.unwanted |= walker.continues is None
                walker.sightings, walker.way, walker.end = [], [], walker.end - length
                self._walkers.append(walker)
        self._latest = max((walker.end for walker in self._walkers), default=0.0)

    def _links(self, people: np.ndarray, colours: np.ndarray, time: float, size: tuple[int, int]) -> dict[int, _Walker]:
        """The track of each detection that continues one."""
        from scipy.optimize import linear_sum_assignment

        if not self._walkers or not len(people):
            return {}
        costs = np.array([_costs(walker, people, colours, time, size) for walker in self._walkers])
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


def _costs(walker: _Walker, people: np.ndarray, colours: np.ndarray, time: float, size: tuple[int, int]) -> np.ndarray:
    """How unlikely each detection is to be the track's person, as a negative log-likelihood."""
    box, waited = np.array(walker.box), time - walker.end
    heights, own_height = people[:, 3] - people[:, 1], walker.height or box[3] - box[1]
    is_cut = _edges(people, size)[:, 1::2].any(1) | _edges(box, size)[1::2].any()
    height = np.where(is_cut, np.maximum(heights, own_height), own_height)
    expected = _centres(box) + (0 if walker.velocity is None else waited * walker.velocity)
    spread = BOX_NOISE + waited * (WALKING_SPEED if walker.velocity is None else TURNING)
    distances = np.linalg.norm(_centres(people) - expected, axis=1) / height
    place = _heavy_tailed(distances / spread) + 2 * np.log(spread / BOX_NOISE)
    looks = _heavy_tailed(np.log(heights / own_height) / SIZE_NOISE) + COLOUR_WEIGHT * _unlikeness(walker, colours)
    return place + np.where(is_cut, CUT_OFF_SHARE, 1) * looks


def _edges(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Whether each box touches the frame's left, top, right and bottom."""
    return np.abs(boxes[..., :4] - (0, 0, *size)) <= EDGE


def _heavy_tailed(deviations: np.ndarray) -> np.ndarray:
    """Student's t and not a Gaussian, since people do turn round, and do vanish in part behind things."""
    return 4 * np.log1p(np.square(deviations) / 6)


def _extend(walker: _Walker, box: Box, time: float, colours: np.ndarray, hidden: float) -> None:
    moved = (_centres(np.array(box)) - _centres(np.array(walker.box))) / (time - walker.end)
    walker.velocity = moved if walker.velocity is None else moved + VELOCITY_MEMORY * (walker.velocity - moved)
    height = box[3] - box[1]
    walker.height = height + HEIGHT_MEMORY * ((walker.height or walker.box[3] - walker.box[1]) - height)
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
    at_edge = _edges(row, size).any()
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
