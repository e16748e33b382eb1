"""Links the people of one frame to those of the next, by where they are heading and by the colours that they wear.

At one or two frames a second, a walker's boxes no longer overlap, so overlap alone would link badly. Distances are
measured in body heights, which makes them the same near the camera and far from it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Annotated, NamedTuple

import numpy as np
from PIL import Image
from pydantic import Field, InstanceOf, PlainSerializer, PlainValidator, TypeAdapter

from tbps.datasets.images import clothes_histogram
from tbps.footage.detection import Detection, as_box, box_area, box_intersection, box_iou, cut_out
from tbps.footage.tracks import Box, FrameRef, Sighting, Track, Waypoint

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
CUT_OFF_SHARE = 0.3  # height and colours count this much where the frame's top or bottom cuts someone off
# The shares that one more sighting leaves of a track's height and velocity:
HEIGHT_MOMENTUM = 0.75
VELOCITY_MOMENTUM = 0.3
MOSTLY_OCCLUDED = 0.4
EDGE = 2  # pixels
MOST_WAYPOINTS = 240

Size = tuple[int, int]  # a frame's width and height
StoredArray = Annotated[np.ndarray, PlainValidator(lambda values: np.array(values)), PlainSerializer(np.ndarray.tolist)]


class _Candidate(NamedTuple):
    """A sighting that a track may keep."""

    box: Box
    frame_ref: FrameRef
    quality: float


@dataclass(eq=False)
class Tracklet:
    """A track that is still open. Only a few good sightings of it are kept. An index stores all but its `crops`."""

    sightings: list[_Candidate]  # in the order of time
    start: float
    end: float
    box: Box  # the latest
    colours: StoredArray | None  # those of a forgotten person are not stored, nor is their trajectory
    velocity: StoredArray | None = None  # pixels a second
    doubtful: bool = False  # see `Tracker`
    forgotten: Annotated[bool, Field(alias="unwanted")] = False
    continues: int | None = None
    height: float = 0.0  # smoothed, since one box may take in a second person, or lose a part of its own
    weak_box: Box | None = None  # its first, until it has left that or has been detected with confidence
    trajectory: Annotated[list[Waypoint], Field(alias="way")] = field(default_factory=list)
    crops: Annotated[dict[FrameRef, InstanceOf[Image.Image]], Field(exclude=True)] = field(default_factory=dict)

    @property
    def is_confirmed(self) -> bool:
        """Whether it is taken for a whole person, and not for a piece of someone or a thing."""
        return not self.doubtful and not self.weak_box

    def costs(self, people: np.ndarray, colours: np.ndarray, time: float, size: Size) -> np.ndarray:
        """How unlikely each detection is to be this track's person, as a negative log-likelihood."""
        box = np.array(self.box)
        heights = people[:, 3] - people[:, 1]
        own_height = self.height or _height(self.box)
        is_cut = _touched_edges(people, size)[:, 1::2].any(1) | _touched_edges(box, size)[1::2].any()
        body_height = np.where(is_cut, np.maximum(heights, own_height), own_height)

        waited = time - self.end
        predicted = _centres(box) + (0 if self.velocity is None else waited * self.velocity)
        spread = BOX_NOISE + waited * (WALKING_SPEED if self.velocity is None else TURNING)
        distances = np.linalg.norm(_centres(people) - predicted, axis=1) / body_height
        motion = _student_t(distances / spread) + 2 * np.log(spread / BOX_NOISE)

        growth = np.log(heights / own_height)
        appearance = _student_t(growth / SIZE_NOISE) + COLOUR_WEIGHT * hellinger(colours, self.colours)
        return motion + np.where(is_cut, CUT_OFF_SHARE, 1) * appearance

    def typicality(self, box: Box, colours: np.ndarray) -> float:
        """Rates a box from 0 to 1. If its height or colours jump, it may hold two people, or only a part of one."""
        growth = np.log(_height(box) / _height(self.box))
        return float(np.exp(-4 * abs(growth) - 8 * hellinger(colours, self.colours)))

    def move_to(self, box: Box, time: float, colours: np.ndarray, occlusion: float) -> None:
        """Takes in the person's next box, and updates the running means."""
        moved = (_centres(np.array(box)) - _centres(np.array(self.box))) / (time - self.end)
        self.velocity = moved if self.velocity is None else moved + VELOCITY_MOMENTUM * (self.velocity - moved)
        self.height = _height(box) + HEIGHT_MOMENTUM * ((self.height or _height(self.box)) - _height(box))
        earlier = colours if self.colours is None else self.colours
        self.colours = earlier + 0.3 * (1 - occlusion) * (colours - earlier)
        if not self.sightings:  # it was carried over, and this is its first in this file
            self.start = time
        self.box = box
        self.end = time
        self.doubtful = False

    def add_sighting(self, ref: FrameRef, crop: Image.Image, quality: float, most: int) -> None:
        """Keeps a sighting. If there are then too many, the one that adds least is dropped: one near a better one."""
        self.sightings.append(_Candidate(self.box, ref, quality))
        self.crops[ref] = crop
        if len(self.sightings) > most:
            ranked = sorted(self.sightings, key=lambda one: -one.quality)
            times = np.array([one.frame_ref.time for one in ranked])
            worth = [ranked[n].quality * np.abs(times[:n] - times[n]).min() ** 0.5 for n in range(1, len(ranked))]
            least = ranked[1 + int(np.argmin(worth))]
            self.sightings.remove(least)
            self.crops.pop(least.frame_ref, None)

    def add_waypoint(self, time: float) -> None:
        """Adds the latest box to the trajectory. A long one loses the point that its neighbours imply best."""
        self.trajectory.append((round(time, 2), *self.box))
        if len(self.trajectory) > MOST_WAYPOINTS:
            times, boxes = np.hsplit(np.array(self.trajectory), [1])
            share = (times[1:-1] - times[:-2]) / (times[2:] - times[:-2] + 1e-9)
            interpolated = boxes[:-2] + share * (boxes[2:] - boxes[:-2])
            del self.trajectory[1 + int(np.abs(interpolated - boxes[1:-1]).max(1).argmin())]

    def as_track(self) -> Track:
        """Closes the track. Each sighting gets the waypoints nearest to it, so they go when it is erased."""
        times = [one.frame_ref.time for one in self.sightings]
        nearest = np.abs(np.array(self.trajectory).reshape(-1, 5)[:, :1] - times).argmin(1)
        sightings = tuple(
            Sighting(box, ref, self.crops.get(ref), tuple(compress(self.trajectory, nearest == number)))
            for number, (box, ref, _) in enumerate(self.sightings)
        )
        return Track(sightings, self.start, self.end, self.continues, self.forgotten)


_STORED = TypeAdapter(list[Tracklet])


class Tracker:
    """Takes the frames of one video in order, and holds only the tracks that are open.

    A track that begins at the frame's edge, or within someone else's box, is doubtful until it is seen again. If it
    never is, it was most likely a piece of someone. One that is never detected with confidence, and never leaves its
    first box, was most likely a thing.
    """

    def __init__(self, detection: Detection, sightings_each: int = SIGHTINGS_EACH) -> None:
        self._sightings_each = sightings_each
        self._high_confidence = (1 + detection.detector.threshold) / 2
        self._keeps_unconfirmed = detection.fps < 1  # in so few frames, a real person may well be seen only once
        self.open: list[Tracklet] = []  # the tracks that have not ended
        self._previous_time = 0.0

    def update(self, picture: Image.Image, ref: FrameRef, people: np.ndarray, forgotten: Sequence[bool]) -> list[Track]:
        """Takes the next frame's detections, [people, 5]. Gives the tracks that have ended."""
        ended = [one for one in self.open if self._is_lost(one, ref.time, picture.size)]
        self.open = [one for one in self.open if one not in ended]
        self._previous_time = ref.time

        crops = [cut_out(picture, as_box(row)) for row in people]
        colours = np.array([clothes_histogram(crop) for crop in crops])
        matched = self._match(people, colours, ref.time, picture.size)
        for number, (row, occlusion) in enumerate(zip(people, _occlusions(people), strict=True)):
            box = as_box(row)
            at_edge = _touched_edges(row, picture.size).any()
            if tracklet := matched.get(number):
                typicality = tracklet.typicality(box, colours[number])
                tracklet.move_to(box, ref.time, colours[number], occlusion)
            else:
                typicality = 0.5
                doubtful = bool(at_edge or occlusion > MOSTLY_OCCLUDED)
                tracklet = Tracklet([], ref.time, ref.time, box, colours[number], doubtful=doubtful, weak_box=box)
                self.open.append(tracklet)
            has_left = tracklet.weak_box and not box_iou(np.array([tracklet.weak_box]), np.array([box])).any()
            if has_left or row[4] >= self._high_confidence:
                tracklet.weak_box = None
            # A good crop is large, surely a person, free of other people, and not cut off by the frame.
            quality = float(row[4] * (row[3] - row[1]) ** 0.5 * (1 - 0.9 * occlusion) * (0.3 if at_edge else 1))
            tracklet.add_sighting(ref, crops[number], quality * typicality, self._sightings_each)
            tracklet.add_waypoint(ref.time)
            tracklet.forgotten |= bool(forgotten[number])
        return self._as_tracks(ended)

    def finish(self) -> list[Track]:
        """Gives the tracks that are still open after the last frame."""
        return self._as_tracks(self.open)

    def state(self) -> list[object]:
        """The open tracks, in a form that JSON can hold."""
        return _as_state(self.open)

    def restore(self, state: list[object], time: float) -> None:
        """Goes on from a `state`, which was taken after the frame at this time."""
        self.open = _STORED.validate_python(state)
        self._previous_time = time

    def carry_over(
        self, state: list[object], length: float, number_of: Callable[[Sighting], int | None], kept_from: float = 0
    ) -> None:
        """Expects those who were in sight at the end of the recorder's previous file, which had this `length`.

        `number_of` gives the number of the track that one of that file's sightings belongs to. If it has none any
        more, the person has been forgotten. That does not hold for an unconfirmed track, which was never stored, or
        for a sighting that has expired. Those lie less than `kept_from` seconds into that file.
        """
        for tracklet in _STORED.validate_python(state):
            if tracklet.sightings and not tracklet.doubtful:
                tracklet.continues = number_of(last := Sighting(*tracklet.sightings[-1][:2]))
                tracklet.forgotten |= tracklet.continues is None and tracklet.is_confirmed and last.time >= kept_from
                self.open.append(replace(tracklet, sightings=[], trajectory=[], end=tracklet.end - length))
        self._previous_time = max((tracklet.end for tracklet in self.open), default=0.0)

    def _is_lost(self, tracklet: Tracklet, time: float, size: Size) -> bool:
        """Whether a track has ended. Whoever was in the previous frame gets a chance, however long ago that was."""
        patience = LEFT_SECONDS if _touched_edges(np.array(tracklet.box), size).any() else LOST_SECONDS
        return tracklet.end < min(self._previous_time, time - patience)

    def _match(self, people: np.ndarray, colours: np.ndarray, time: float, size: Size) -> dict[int, Tracklet]:
        """Finds the open track of each detection that continues one, by the Hungarian method."""
        from scipy.optimize import linear_sum_assignment

        if not self.open or not len(people):
            return {}
        costs = np.array([tracklet.costs(people, colours, time, size) for tracklet in self.open])
        # Once the costs are capped, an impossible link cannot push a good one aside.
        pairs = zip(*linear_sum_assignment(costs.clip(max=LARGEST_COST)), strict=True)
        return {int(person): self.open[track] for track, person in pairs if costs[track, person] < LARGEST_COST}

    def _as_tracks(self, tracklets: list[Tracklet]) -> list[Track]:
        return [one.as_track() for one in tracklets if one.sightings and (self._keeps_unconfirmed or one.is_confirmed)]


def mark_forgotten(
    state: list[object], sightings: Collection[Sighting] = (), tracks: Collection[int | None] = ()
) -> list[object]:
    """Marks the people in a `Tracker`'s state who have these sightings, or who continue the tracks of these numbers.

    Their colours and their trajectory are removed.
    """
    tracklets = _STORED.validate_python(state)
    waypoints = {waypoint for one in sightings for waypoint in one.trajectory}  # an earlier state has other sightings
    for tracklet in tracklets:
        tracklet.forgotten |= not waypoints.isdisjoint(tracklet.trajectory)
        tracklet.forgotten |= any(Sighting(box, ref) in sightings for box, ref, _ in tracklet.sightings)
        tracklet.forgotten |= tracklet.continues is not None and tracklet.continues in tracks
    return _as_state(tracklets)


def _as_state(tracklets: list[Tracklet]) -> list[object]:
    kept = [replace(one, colours=None, trajectory=[]) if one.forgotten else one for one in tracklets]
    return _STORED.dump_python(kept, by_alias=True)


def hellinger(histograms: np.ndarray, other: np.ndarray | None) -> np.ndarray | float:
    """The squared Hellinger distance of each histogram from another, or 0 if that is not known."""
    return 0.0 if other is None else 1 - np.sqrt(histograms * other).sum(-1)


def _student_t(deviations: np.ndarray) -> np.ndarray:
    """A negative log-likelihood with heavy tails, since people do turn round, and do vanish in part behind things."""
    return 4 * np.log1p(np.square(deviations) / 6)


def _occlusions(people: np.ndarray) -> np.ndarray:
    """The largest share of each box that one other box covers."""
    shared = box_intersection(people, people)
    np.fill_diagonal(shared, 0)
    return shared.max(1, initial=0) / box_area(people)


def _touched_edges(boxes: np.ndarray, size: Size) -> np.ndarray:
    """Whether each box touches the frame's left, top, right and bottom."""
    return np.abs(boxes[..., :4] - (0, 0, *size)) <= EDGE


def _centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def _height(box: Box) -> int:
    return box[3] - box[1]
