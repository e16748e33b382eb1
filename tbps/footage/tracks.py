"""What footage gives: tracks of people, each with a few sightings."""

import json
from collections.abc import Sequence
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


class Appearance(NamedTuple):
    """What an index keeps of a sighting's picture, so that `forget` knows its copies even if its file has gone."""

    hash: str  # the crop's `perceptual_hash`, in hexadecimal
    frame_size: Sequence[int]  # the width and the height of the whole picture


@dataclass(frozen=True)
class Sighting:
    """One person in one picture."""

    box: Box | None = None  # None if the picture is a crop already
    frame_ref: FrameRef | None = None  # None in a still picture
    crop: Image.Image | None = field(default=None, compare=False)  # only on the way to an encoder
    trajectory: tuple[Waypoint, ...] = field(default=(), compare=False)  # the part of its track that is nearest to it
    appearance: Appearance | None = field(default=None, compare=False)  # earlier releases stored none

    def as_text(self) -> str:
        """The JSON that an index keeps of it."""
        appearance = [self.appearance._asdict()] if self.appearance else []
        return json.dumps([self.box, self.frame_ref, *self.trajectory, *appearance], separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        """Reads what `as_text` wrote."""
        box, ref, *rest = json.loads(text or "[null, null]")
        appearance = Appearance(**rest.pop()) if rest and isinstance(rest[-1], dict) else None
        return cls(box and tuple(box), ref and FrameRef(*ref), None, tuple(map(tuple, rest)), appearance)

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
