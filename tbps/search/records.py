"""What an index holds, what a search may be limited to, and what it gives."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict

from tbps.footage.clocks import GUESS, TIME_SOURCES, Clocks, local_time, parse_time
from tbps.footage.detection import DetectionRecord
from tbps.footage.names import camera_of
from tbps.footage.tracks import Box, Sighting, Track
from tbps.footage.video import timecode
from tbps.inference.encoder import ModelRecord
from tbps.utils import PathLike, Plain, UserError

LAST_STABLE = "kept"  # in a finished scan's `progress`: the number of the last sighting that stays if the file grows
CLOCK_RULES = 3  # rises when times are read in another way, so that each index reads its own again
DETAILS = (
    *("taken", "time_source", "camera", "box", "frame", "time", "track", "start", "end", "seen_from", "seen_to"),
    "likely_same_as",
)


@dataclass(frozen=True)
class IndexInfo:
    """Which folder an index covers, and how it was made."""

    images: str  # the indexed folder
    model: ModelRecord
    detection: DetectionRecord | None = None  # None for an index of crops
    clocks: Clocks = field(default_factory=Clocks)
    clocks_applied: int = CLOCK_RULES  # by which its files' times were read. 0 until new `clocks` have been applied
    kept_from: float | None = None  # `forget --before`: nobody who was seen earlier is kept, or added again

    @classmethod
    def from_json(cls, stored: Plain) -> Self:
        """Reverses `dataclasses.asdict`."""
        parts: Plain = {"model": ModelRecord(**stored["model"]), "clocks": Clocks(**stored.get("clocks", {}))}
        return cls(**stored | parts | {"clocks_applied": stored.get("clocks_applied", 1)})

    def path_of(self, name: bytes) -> Path:
        """Gives the path of the file that has this name in the index."""
        return Path(self.images, os.fsdecode(name))


class CatalogueHeader(TypedDict):
    """What a folder index says of itself, as JSON in its catalogue's table `about`."""

    id: str  # of this index, which tells it from a later one in the same folder
    edition: int  # how often its model has been changed
    folder: str  # where the index was when this was written
    about: Plain  # an `IndexInfo`
    format_version: int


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
    # Where `scan_video` can go on, as JSON. With `LAST_STABLE` in it, the scan is finished, and goes on if the file
    # grows. Without that key, it was interrupted. With None, a changed file is scanned from its start.
    progress: str | None = None
    ending: str | None = None  # the tracker's state after a video's last frame: who was still in sight
    problem: str = ""  # why some or all of it was left out. Every update repeats this
    is_held_back: bool = False  # it may show someone who has been forgotten

    @property
    def is_unfinished(self) -> bool:
        """Whether its scan was interrupted."""
        return self.progress is not None and LAST_STABLE not in json.loads(self.progress)


TracksByFile = Mapping[File, Sequence[Track]]  # those that were found in each file, or in one more segment of a video


class ErasureRow(NamedTuple):
    """The stored form of every kind of `Erasure`. indexing/erasures.py says what the columns mean."""

    name: int | None = None
    content: int | None = None
    pixels: int | None = None
    frame: int | None = None
    box: list[int] | None = None
    region: list[float] | None = None
    look: bytes | None = None
    whole_file: bool = False
    number: int | None = None
    person: int | None = None


class Filter(NamedTuple):
    """Limits a search to one place, or to a span of time."""

    within: str = ""  # a folder or a file
    spans: tuple[tuple[float, float], ...] = ()  # in seconds since 1970. A track has to overlap one, if there are any

    @classmethod
    def parse(cls, within: PathLike | None, after: str | datetime | None, before: str | datetime | None) -> Self:
        """Reads the flags of these names. A span within the hour that clocks repeat means both of its turns."""
        starts = parse_time(after) if after else [-math.inf]
        ends = parse_time(before) if before else [math.inf]
        if starts[0] >= ends[-1] or (after and after == before):
            raise UserError(f"The start, {after}, is not earlier than the end, {before}, so nothing could match.")
        is_twice = len(starts) == len(ends) == 2 and starts[0] < ends[0] < starts[1]
        spans = tuple(zip(starts, ends, strict=True)) if is_twice else ((starts[0], ends[-1]),)
        return cls(os.fspath(within or ""), spans if after or before else ())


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
    fits: bool | None = None  # whether it likely fits the search's sentence. None if the model cannot tell
    misfits: tuple[str, ...] = ()  # the parts of the sentence that speak against it, if `fits` is False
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
        return self.sighting.frame_ref.frame if self.sighting.frame_ref else None

    @property
    def time(self) -> float | None:
        """Seconds into the video."""
        return self.sighting.frame_ref.time if self.sighting.frame_ref else None

    @property
    def taken(self) -> datetime:
        """When the picture or the frame was taken."""
        return local_time(self.file.taken + self.sighting.time)

    @property
    def time_source(self) -> str:
        """Where the clock times come from: `frames`, `tag`, `name` or `guess`."""
        return self.file.time_source

    @property
    def camera(self) -> str:
        """Its file's top folder, after any `site`. If it has none, it is the indexed folder's own name."""
        if self.site:
            return f"{self.site}/{camera_of(self.file.name)}".rstrip("/")
        return camera_of(self.file.name) or os.fsencode(Path(self.path).parent.name).decode(errors="replace")

    @property
    def track_key(self) -> int:
        """A number that all the sightings of one track share."""
        return self.number if self.track is None else self.track

    @property
    def token(self) -> str:
        """A digest of its picture. Another index, made in the same folder, may give its number to someone else."""
        # The frame's checksum comes first, since a recording's digest changes as it grows.
        ref = self.sighting.frame_ref
        content = (ref and ref.checksum) or self.file.digest or (self.file.name, self.file.size, self.file.modified)
        return hashlib.sha256(repr((content, self.box, self.frame)).encode()).hexdigest()[:16]

    def first_seen(self) -> tuple[datetime, datetime]:
        """Gives the key for putting matches in the order of time."""
        return self.seen_from or self.taken, self.taken

    def details(self) -> dict[str, str | float | Box]:
        """Gives the attributes in `DETAILS` as JSON can hold them. Those that do not apply are left out."""
        return {
            name: value.isoformat(timespec="seconds") if isinstance(value, datetime) else value
            for name in DETAILS
            if (value := getattr(self, name)) is not None
        }

    def when(self) -> str:
        """Says when it was seen, such as "2026-03-01 14:02:10 to 14:02:31 +01:00 (by its name)"."""
        first = self.seen_from or self.taken
        until = f" to {self.seen_to:%H:%M:%S}" if self.seen_to else ""
        offset = f"{first:%z}"
        return f"{first:%Y-%m-%d %H:%M:%S}{until} {offset[:3]}:{offset[3:]} ({TIME_SOURCES[self.time_source]})"

    def verdict(self) -> str:
        """Words `fits`, as in "likely does not fit: red coat". Gives "" if the model cannot tell."""
        return {True: "likely fits", False: f"likely does not fit: {'; '.join(self.misfits)}", None: ""}[self.fits]

    def likely_same(self) -> str:
        """Says which better match shows the same person, or gives ""."""
        return "" if self.likely_same_as is None else f"likely the same person as #{self.likely_same_as}"

    def where(self) -> str:
        """Says where it is within its file, or gives "" for a crop."""
        box = "box {},{},{},{}".format(*self.box) if self.box else ""
        return box if self.time is None else f"at {timecode(self.time)}, frame {self.frame}, {box}"
