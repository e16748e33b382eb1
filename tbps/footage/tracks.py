"""What footage gives: tracks of people, each with a few sightings."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from PIL import Image

Box = tuple[int, int, int, int]  # left, top, right and bottom, in the pixels of the frame as a player shows it
Waypoint = tuple[float, int, int, int, int]  # seconds into the video, and the box there


class FrameRef(NamedTuple):
    """Says where a frame is in its video, so that it can be found again."""

    frame: int  # counted from 0, as decoded
    time: float  # seconds since the video's start
    timestamp: int | None = None  # the file's own, for seeking
    checksum: int = 0  # of its pixels as they are stored, which proves that a seek has found it
    as_played: bool = False  # otherwise its boxes belong to the frame as it is stored, only turned upright


@dataclass(frozen=True)
class Sighting:
    """One person in one picture."""

    box: Box | None = None  # None if the picture is a crop already
    frame_ref: FrameRef | None = None  # None in a still picture
    crop: Image.Image | None = field(default=None, compare=False)  # only on the way to an encoder
    trajectory: tuple[Waypoint, ...] = field(default=(), compare=False)  # the part of its track that is nearest to it

    def as_text(self) -> str | None:
        """The JSON that an index keeps of it."""
        return json.dumps([self.box, self.frame_ref, *self.trajectory], separators=(",", ":")) if self.box else None

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        """Reads what `as_text` wrote."""
        box, ref, *trajectory = json.loads(text or "[null, null]")
        return cls(box and tuple(box), ref and FrameRef(*ref), trajectory=tuple(map(tuple, trajectory)))

    @property
    def time(self) -> float:
        """Seconds into the video."""
        return self.frame_ref.time if self.frame_ref else 0.0


@dataclass(frozen=True)
class Track:
    """One person's walk through one file. In a still picture, that is a single sighting."""

    sightings: tuple[Sighting, ...]  # in the order of time
    start: float | None = None  # seconds into the video
    end: float | None = None
    continues: int | None = None  # the number of a track in the recorder's previous file
    forgotten: bool = False  # one of its boxes was that of someone who has been forgotten
