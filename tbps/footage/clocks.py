"""Clock times: those that users type, and when a picture was taken or a video began. A time is seconds since 1970."""

import glob
import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import NamedTuple, Self, TypeVar
from zoneinfo import ZoneInfo, available_timezones

from PIL import ExifTags

from tbps.datasets.images import read_exif
from tbps.footage.names import time_in_path, unix_time_in
from tbps.footage.video import Video
from tbps.utils import UnreadableImage, UserError, did_you_mean

GUESS = "guess"
TIME_SOURCES = {"frames": "by the frames", "tag": "by its tag", "name": "by its name", GUESS: "a guess"}
FIRST_YEAR = 1980  # a camera whose clock was never set writes 1904 or 1970
DAY = 86400
LARGEST_OFFSET = 100 * 365 * DAY
EXIF_TIMES = (
    (ExifTags.Base.DateTimeOriginal, ExifTags.Base.OffsetTimeOriginal),
    (ExifTags.Base.DateTimeDigitized, ExifTags.Base.OffsetTimeDigitized),
    (ExifTags.Base.DateTime, ExifTags.Base.OffsetTime),
)

T = TypeVar("T")
# One value, or `CAMERA=VALUE`, or several of those, or a mapping from camera to value.
PerCamera = str | float | Sequence[str] | Mapping[str, str | float]


class Taken(NamedTuple):
    """A file's time."""

    seconds: float  # since 1970
    source: str  # a key of `TIME_SOURCES`


@dataclass(frozen=True)
class Clocks:
    """What the user has said about the cameras' clocks. A camera is a folder's name, and "" stands for all."""

    time_zone: dict[str, str] = field(default_factory=dict)
    clock_offset: dict[str, float] = field(default_factory=dict)  # seconds to add

    @classmethod
    def parse(cls, time_zone: PerCamera | None, clock_offset: PerCamera | None) -> Self:
        """Reads and checks the flags `--time_zone` and `--clock_offset`."""
        zones = _by_camera(time_zone)
        for name in zones.values():
            _zone(name)
        return cls(zones, {camera: _seconds(text) for camera, text in _by_camera(clock_offset).items()})

    def check_cameras(self, root: Path) -> None:
        """Refuses a camera that has no folder below `root`."""
        for camera in filter(None, [*self.time_zone, *self.clock_offset]):
            if not any(root.rglob(glob.escape(camera))):
                raise UserError(f"{root} has no folder {camera}, so its clock cannot be set. Name a camera's folder.")

    def updated(self, later: "Clocks") -> "Clocks":
        """Adds what the user has said since, which wins."""
        return Clocks(self.time_zone | later.time_zone, self.clock_offset | later.clock_offset)

    def taken(self, root: Path, name: str, video: Video | None = None, length: float = 0.0) -> Taken:
        """Finds the time of the file `name` below `root`. A video is given open, with its `length` in seconds."""
        path = root / name
        zone = _zone(_value_for(name, self.time_zone, "local"))
        written = path.stat().st_mtime - length  # a recorder writes until the end
        seconds, source = _recorded(path, video, length, zone, written) or Taken(written, GUESS)
        source = GUESS if video and video.is_rate_guessed else source  # its start may be known, but no later moment
        return Taken(seconds + _value_for(name, self.clock_offset, 0.0), source)


def _value_for(name: str, values: Mapping[str, T], default: T) -> T:
    """Looks up a file's camera: the one with the longest name among those that it lies within, at any depth."""
    cameras = [camera for camera in values if f"/{camera}/" in f"/{name}/"]
    return values.get(max(cameras, key=len, default=""), default)


def _by_camera(given: PerCamera | None) -> dict[str, str]:
    if isinstance(given, Mapping):
        given = [f"{camera}={value}" for camera, value in given.items()]
    elif isinstance(given, str | float | int):
        given = [str(given)]
    parts = (text.rpartition("=") for text in given or [])
    return {camera.replace("\\", "/").strip(" /"): value.strip() for camera, _, value in parts}


def _zone(name: str) -> tzinfo | None:
    """Opens a time zone by its name or its offset. None stands for this machine's."""
    if name == "local":
        return None
    with suppress(ValueError):
        return datetime.strptime(name, "%z").tzinfo
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    hint = did_you_mean(name, available_timezones()) or " Give one such as Europe/Berlin, UTC or +01:00."
    raise UserError(f"--time_zone {name!r} is not a time zone.{hint}")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if abs(seconds := float(text)) < LARGEST_OFFSET:
            return seconds
    raise UserError(f"--clock_offset {text!r} is not a number of seconds. For a clock that is 90 s fast, give -90.")


def _recorded(path: Path, video: Video | None, length: float, zone: tzinfo | None, written: float) -> Taken | None:
    """Finds the time that the file or its name states. `written` settles a reading that could mean two moments."""
    tags = video.tags if video else {}
    if video and video.frame_clock and (shown := datetime.fromtimestamp(video.frame_clock, UTC)).year >= FIRST_YEAR:
        return _settled([shown.replace(tzinfo=None)], "frames", zone, written)
    if tagged := _plausible(tags.get("com.apple.quicktime.creationdate", "")) if video else _exif_time(path):
        return _settled([tagged], "tag", zone, written)

    # This tag should be the start in UTC. But some cameras write the end, and others their own clock's reading.
    created = _plausible(tags.get("creation_time", ""))
    named = time_in_path(path.as_posix())
    if named and named.is_the_files:
        zone = zone or (_zone_between(named.readings[0], created, length) if created else None)
        return _settled(named.readings, "name", zone, created.timestamp() if created else written)
    if created:
        is_a_reading = zone and not created.utcoffset()
        return _settled([created.replace(tzinfo=None) if is_a_reading else created], "tag", zone, written)
    if seconds := unix_time_in(path.name):
        return Taken(seconds, "name")
    # A folder's date is a better guess than `written` only if the file has been copied since.
    by_folder = named and _settled(named.readings, GUESS, zone, written)
    return by_folder if by_folder and not 0 <= written - by_folder.seconds < DAY else None


def _settled(readings: list[datetime], source: str, zone: tzinfo | None, near: float) -> Taken:
    """Picks the moment nearest to `near` that the readings may mean. It is a guess unless it is by far the nearest."""
    possible = [seconds for one in readings for seconds in _moments(one.replace(tzinfo=one.tzinfo or zone))]
    best = min(possible, key=lambda seconds: abs(seconds - near))
    is_sure = len(possible) == 1 or abs(best - near) < (max(possible) - min(possible)) / 4
    return Taken(best, source if is_sure else GUESS)


def _zone_between(reading: datetime, created: datetime, length: float) -> tzinfo | None:
    """Infers the camera's zone, if its clock's `reading` lies whole quarters of an hour from the tag's start or end."""
    ahead = (reading.replace(tzinfo=UTC) - created.astimezone(UTC)).total_seconds()
    for seconds in (ahead, ahead + length):
        if abs(quarters := round(seconds / 900)) <= 56 and math.isclose(seconds, 900 * quarters, abs_tol=5):
            return timezone(timedelta(minutes=15 * quarters)) if quarters else None  # a tag may hold the local time
    return None


def _plausible(text: str) -> datetime | None:
    """Parses a time that a camera wrote in ISO 8601, unless it is blank or its clock was never set."""
    with suppress(ValueError):
        if FIRST_YEAR <= (moment := datetime.fromisoformat(text)).year < 3000:
            return moment
    return None


def _exif_time(path: Path) -> datetime | None:
    with suppress(UnreadableImage):
        found = read_exif(path, [tag for pair in EXIF_TIMES for tag in pair])
        tags = {tag: value.strip(" \0") for tag, value in found.items() if isinstance(value, str)}
        for time_tag, zone_tag in EXIF_TIMES:
            text = tags.get(time_tag, "")
            text = text[:10].replace(":", "-") + text[10:]  # EXIF writes 2026:03:01 14:02:10
            if taken := _plausible(text + tags.get(zone_tag, "")) or _plausible(text):
                return taken
    return None


def parse_time(value: str | datetime) -> list[float]:
    """Lists the moments that a user may mean, in order.

    Without a zone it is local, so in a repeated hour there are two. A date alone means its first moment.
    """
    try:
        return _moments(value if isinstance(value, datetime) else datetime.fromisoformat(value.strip().upper()))
    except (ValueError, OverflowError, OSError):
        raise UserError(
            f'{value!r} is not a date and time. Write it as "2026-03-01 14:02", with the year first.'
        ) from None


def parse_cut_off(value: str | datetime) -> float:
    """Parses a time in the past, as `parse_time` takes it, or as so many days or hours ago: 30d, or 48 hours."""
    if period := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(d|days?|h|hours?)", str(value).strip().lower()):
        return time.time() - float(period[1]) * (DAY if period[2].startswith("d") else 3600)
    seconds = parse_time(value)[0]
    if seconds > time.time():
        raise UserError(f"--before {value} lies in the future, so it would also keep new footage out. Check the date.")
    return seconds


def _moments(reading: datetime) -> list[float]:
    """Lists the moments at which a clock shows this. There are two in the hour that it repeats each autumn."""
    first, second = (reading.replace(fold=fold).timestamp() for fold in (0, 1))
    return [first, second] if second > first else [first]


def local_time(seconds: float) -> datetime:
    """The time in this machine's zone."""
    return datetime.fromtimestamp(seconds).astimezone()
