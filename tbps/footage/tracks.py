"""What footage gives: tracks of people, each with a few sightings."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from PIL import Image

Box = tuple[int, int, int, int]  # left, top, right and bottom, in the pixels of the frame as a player shows it
Step = tuple[float, int, int, int, int]  # seconds into the video, and the box there


class Mark(NamedTuple):
    """Where a frame is in its video."""

    frame: int  # counted from 0, as decoded
    time: float  # seconds since the video's start
    timestamp: int | None = None  # the file's own, for seeking
    checksum: int = 0  # of its pixels as they are stored, which proves that a seek has found it
    as_played: bool = False  # otherwise its boxes belong to the frame as it is stored, only turned upright


@dataclass(frozen=True)
class Sighting:
    """One person in one picture. A picture that is a crop already has no `box`, and a still one has no `mark`."""

    box: Box | None = None
    mark: Mark | None = None
    crop: Image.Image | None = field(default=None, compare=False)  # only on the way to an encoder
    way: tuple[Step, ...] = field(default=(), compare=False)  # the part of its track that is nearest to it

    def as_text(self) -> str | None:
        """What an index keeps of it."""
        return json.dumps([self.box, self.mark, *self.way], separators=(",", ":")) if self.box else None

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        """The reverse of `as_text`."""
        box, mark, *way = json.loads(text or "[null, null]")
        return cls(box and tuple(box), mark and Mark(*mark), way=tuple(map(tuple, way)))

    @property
    def time(self) -> float:
        """Seconds into the video."""
        return self.mark.time if self.mark else 0.0


@dataclass(frozen=True)
class Track:
    """One person's way through one file. In a still picture, that is a single sighting."""

    sightings: tuple[Sighting, ...]  # in the order of time
    start: float | None = None  # seconds into the video
    end: float | None = None
    continues: int | None = None  # the number of a track in the recorder's previous file
    unwanted: bool = False  # one of its boxes was that of someone who has been forgotten
