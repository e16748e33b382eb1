"""What an index holds, and what a search gives. An item is a crop, or one sighting of a person in footage."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from tbps.footage.detection import Box
from tbps.footage.files import ImageFile
from tbps.footage.times import clock, local_time
from tbps.footage.video import Mark


class Place(NamedTuple):
    """Where an item is in its file. A crop is its whole file, and has none of these."""

    box: Box | None = None
    mark: Mark | None = None  # in a video, like the next two
    start: float | None = None  # of its track, in seconds
    end: float | None = None


class Content(NamedTuple):
    """What was found in a file, or in one more stretch of a video."""

    digest: int | None = None  # of the file's bytes
    taken: float | None = None  # for a video, the time of its first frame
    people: Sequence[Sequence[Place]] = ((Place(),),)  # each has one place, or as a track several
    progress: str | None = None  # see `Stretch`
    damage: str = ""


class Item(NamedTuple):
    """One row of an index."""

    number: int  # is never given to another item
    row: int  # of its features; passes to a later item when this one is dropped
    track: int | None  # the number of its track's first sighting
    place: Place
    file: ImageFile
    digest: int | None  # None in format 1
    taken: float  # when its file was taken or begun

    @property
    def person(self) -> int:
        """The same for all the sightings of a track."""
        return self.number if self.track is None else self.track

    @property
    def token(self) -> str:
        """Stands for its pixels. Another index, made in the same folder, may give its number to someone else."""
        content = self.file if self.digest is None else self.digest
        return hashlib.sha256(repr((content, self.place.box, self.place.mark)).encode()).hexdigest()[:16]


class _Found(NamedTuple):
    path: str
    score: float  # higher is better; it is not a probability
    number: int


class Match(_Found):
    """One result of a search. It unpacks into `path`, `score` and `number`. What does not apply to it is None."""

    item: Item | None = None
    taken: datetime | None = None  # when the picture or the frame was taken
    box: Box | None = None  # left, top, right and bottom, in the upright frame's pixels
    frame: int | None = None
    time: float | None = None  # seconds into the video
    track: int | None = None
    start: float | None = None  # of the track, in seconds into the video
    end: float | None = None
    seen_from: datetime | None = None  # `start` and `end` by the clock
    seen_to: datetime | None = None

    @classmethod
    def of(cls, item: Item, path: str, score: float) -> "Match":
        """The match that stands for an item."""
        match, (box, mark, start, end) = cls(path, score, item.number), item.place
        match.item, match.box, match.taken = item, box, local_time(item.taken + (mark.time if mark else 0))
        if mark and start is not None and end is not None:
            match.frame, match.time, match.track, match.start, match.end = mark.frame, mark.time, item.track, start, end
            match.seen_from, match.seen_to = local_time(item.taken + start), local_time(item.taken + end)
        return match

    def details(self) -> dict[str, Any]:
        """Everything but the three fields, as plain data. What does not apply is left out."""
        found = {name: getattr(self, name) for name in Match.__annotations__ if name != "item"}
        return {
            name: value.isoformat(timespec="seconds") if isinstance(value, datetime) else value
            for name, value in found.items()
            if value is not None
        }

    def when(self) -> str:
        """For a reader, such as "2026-03-01 14:02:10 to 14:02:31"."""
        if not self.seen_from or not self.seen_to:
            return f"{self.taken:%Y-%m-%d %H:%M:%S}" if self.taken else ""
        return f"{self.seen_from:%Y-%m-%d %H:%M:%S} to {self.seen_to:%H:%M:%S}"

    def where(self) -> str:
        """For a reader: the place within the file, or "" for a crop."""
        box = "box {},{},{},{}".format(*self.box) if self.box else ""
        return box if self.time is None else f"at {clock(self.time)}, frame {self.frame}, {box}"
