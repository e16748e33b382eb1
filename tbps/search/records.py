"""What a gallery holds, and what a search gives."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from tbps.footage.clocks import GUESS, TIME_SOURCES, Clocks
from tbps.footage.names import camera_of
from tbps.footage.times import clock, local_time
from tbps.footage.tracks import Box, Sighting, Track
from tbps.inference.protocol import ModelRecord
from tbps.utils.aliases import Plain

KEPT = "kept"
DETAILS = (
    *("taken", "time_source", "camera", "box", "frame", "time", "track", "start", "end", "seen_from", "seen_to"),
    "likely_same_as",
)


@dataclass(frozen=True)
class About:
    """What an index is of, and how it was made."""

    images: str  # the indexed folder
    model: ModelRecord
    detection: Plain | None = None  # see `Detection.record`. None for an index of crops
    clocks: Clocks = field(default_factory=Clocks)
    clocks_applied: bool = True  # to every file
    kept_from: float | None = None  # `forget --before`: nobody who was seen earlier is kept, or added again

    @classmethod
    def from_plain(cls, plain: Plain) -> Self:
        """The reverse of `dataclasses.asdict`."""
        parts: Plain = {"model": ModelRecord(**plain["model"]), "clocks": Clocks(**plain.get("clocks", {}))}
        return cls(**plain | parts)


@dataclass(frozen=True)
class File:
    """An indexed picture or video. The first four fields are those of `FoundFile`."""

    name: bytes
    size: int
    modified: int
    stamp: int | None  # None, like the digest, where an earlier release did not record it
    digest: int | None  # of its bytes
    taken: float  # seconds since 1970; for a video, of its start
    time_source: str = GUESS
    length: float | None = None  # of a video, in seconds
    progress: str | None = None  # where a video's scan can go on: see `Stretch`. If the scan is finished, it has `KEPT`
    ending: str | None = None  # the tracker's state after a video's last frame, if anyone was still in sight
    problem: str = ""  # why some or all of it was left out. Every update repeats this
    is_held_back: bool = False  # it may show someone who has been forgotten

    @property
    def is_unfinished(self) -> bool:
        """Whether its scan was interrupted."""
        return self.progress is not None and KEPT not in json.loads(self.progress)


class Entry(NamedTuple):
    """What was found in a file, or in one more stretch of a video."""

    file: File
    tracks: Sequence[Track] = (Track((Sighting(),)),)  # a crop is one sighting of one person


@dataclass(frozen=True)
class Match:
    """One sighting in an index. It unpacks into `path`, `score` and `number`. What does not apply to it is None."""

    path: str
    score: float  # higher is better; it is not a probability
    number: int  # is never given to another sighting
    file: File
    sighting: Sighting
    track: int | None = None  # in a video: the number of its track's first sighting
    start: float | None = None  # of the track, in seconds into this video
    end: float | None = None
    seen_from: datetime | None = None  # of the track by the clock, which may go on across a recorder's files
    seen_to: datetime | None = None
    site: str = ""  # the name of its indexed folder, where a database has several
    fits: bool = True  # False if the model finds that it does not fit the search's sentence
    misfits: tuple[str, ...] = ()  # the parts of the sentence that it then does not fit, where they can be told
    likely_same_as: int | None = None  # the number of a better match of its search that looks like the same person

    def __iter__(self) -> Iterator[Any]:
        return iter((self.path, self.score, self.number))

    @property
    def box(self) -> Box | None:
        """Left, top, right and bottom, in the pixels of the frame as a player shows it."""
        return self.sighting.box

    @property
    def frame(self) -> int | None:
        """The frame's number, counted from 0."""
        return self.sighting.mark.frame if self.sighting.mark else None

    @property
    def time(self) -> float | None:
        """Seconds into the video."""
        return self.sighting.mark.time if self.sighting.mark else None

    @property
    def taken(self) -> datetime:
        """When the picture or the frame was taken."""
        return local_time(self.file.taken + self.sighting.time)

    @property
    def time_source(self) -> str:
        """What the clock times go by: `frames`, `tag`, `name` or `guess`."""
        return self.file.time_source

    @property
    def camera(self) -> str:
        """Its file's top folder, after any `site`. If it has none, it is the indexed folder's own name."""
        if self.site:
            return f"{self.site}/{camera_of(self.file.name)}".rstrip("/")
        return camera_of(self.file.name) or os.fsencode(Path(self.path).parent.name).decode(errors="replace")

    @property
    def person(self) -> int:
        """The same for all the sightings of a track."""
        return self.number if self.track is None else self.track

    @property
    def token(self) -> str:
        """Stands for its pixels. Another index, made in the same folder, may give its number to someone else."""
        mark, file = self.sighting.mark, self.file  # a recording's own digest changes as it grows
        content = (mark and mark.checksum) or file.digest or (file.name, file.size, file.modified)
        return hashlib.sha256(repr((content, self.box, self.frame)).encode()).hexdigest()[:16]

    def first_seen(self) -> tuple[datetime, datetime]:
        """The key for putting matches in the order of time."""
        return self.seen_from or self.taken, self.taken

    def details(self) -> Plain:
        """`DETAILS` as plain data. What does not apply is left out."""
        return {
            name: value.isoformat(timespec="seconds") if isinstance(value, datetime) else value
            for name in DETAILS
            if (value := getattr(self, name)) is not None
        }

    def when(self) -> str:
        """For a reader, such as "2026-03-01 14:02:10 to 14:02:31 +01:00 (by its name)"."""
        first = self.seen_from or self.taken
        until = f" to {self.seen_to:%H:%M:%S}" if self.seen_to else ""
        offset = f"{first:%z}"
        return f"{first:%Y-%m-%d %H:%M:%S}{until} {offset[:3]}:{offset[3:]} ({TIME_SOURCES[self.time_source]})"

    def misfit(self) -> str:
        """For a reader, such as "does not fit: red coat". It is "" for a match that fits."""
        return "" if self.fits else ": ".join(filter(None, ["does not fit", "; ".join(self.misfits)]))

    def likely_same(self) -> str:
        """For a reader: its `likely_same_as`, or ""."""
        return "" if self.likely_same_as is None else f"likely the same person as #{self.likely_same_as}"

    def where(self) -> str:
        """For a reader: the place within the file, or "" for a crop."""
        box = "box {},{},{},{}".format(*self.box) if self.box else ""
        return box if self.time is None else f"at {clock(self.time)}, frame {self.frame}, {box}"


def nobody_fits(matches: Sequence[Match]) -> str:
    """What has to be said before these matches if none of them fits, and otherwise ""."""
    if not matches or any(match.fits for match in matches):
        return ""
    return "None of these matches fits the description. They are only the closest."


@dataclass(frozen=True)
class Erasure:
    """One sign by which an update recognises what has been forgotten. It holds no name and no picture."""

    name: int | None = None  # a digest of the file's name, or of a folder's with a slash after it
    content: int | None = None  # a digest of the file's bytes
    pixels: int | None = None  # a checksum of the picture, or of the frame
    frame: int | None = None
    box: Box | None = None  # where the person is. Without it, the sign is of the picture or the file as a whole
    region: tuple[float, float, float, float] | None = None  # the box, in shares of the frame's width and height
    look: bytes | None = None  # of what the box or the picture shows
    whole_file: bool = False  # a file with this sign is left out, and not just that person
    number: int | None = None  # of the match that was erased
    person: int | None = None
