"""When a picture was taken, and times as users type and read them. A time is kept as seconds since 1970."""

import math
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from PIL import ExifTags

from tbps.datasets.images import read_exif
from tbps.errors import UnreadableImage, UserError

FIRST_YEAR = 1980  # a camera whose clock was never set writes 1904 or 1970
EXIF_TIMES = (
    (ExifTags.Base.DateTimeOriginal, ExifTags.Base.OffsetTimeOriginal),
    (ExifTags.Base.DateTimeDigitized, ExifTags.Base.OffsetTimeDigitized),
    (ExifTags.Base.DateTime, ExifTags.Base.OffsetTime),
)


def recorded_time(text: str) -> float | None:
    """A time that a camera wrote in ISO 8601, or None if it is blank or implausible. Without a zone it is local."""
    with suppress(ValueError, OverflowError, OSError):
        if FIRST_YEAR <= (moment := datetime.fromisoformat(text)).year < 9999:
            return moment.timestamp()
    return None


def picture_time(path: Path) -> float | None:
    """When a picture's EXIF says that it was taken."""
    with suppress(UnreadableImage):
        tags = {tag: value.strip(" \0") for tag, value in read_exif(path).items() if isinstance(value, str)}
        for time_tag, zone_tag in EXIF_TIMES:
            text = tags.get(time_tag, "")
            text = text[:10].replace(":", "-") + text[10:]  # EXIF writes 2026:03:01 14:02:10
            if taken := recorded_time(text + tags.get(zone_tag, "")) or recorded_time(text):
                return taken
    return None


def parse_time(value: str | datetime) -> float:
    """A time that the user gave. Without a zone it is local, and a date alone means its first moment."""
    try:
        return (value if isinstance(value, datetime) else datetime.fromisoformat(value.strip().upper())).timestamp()
    except (ValueError, OverflowError, OSError):
        raise UserError(
            f'{value!r} is not a date and time. Write it as "2026-03-01 14:02", with the year first.'
        ) from None


def local_time(seconds: float) -> datetime:
    """The time in this machine's zone."""
    return datetime.fromtimestamp(seconds).astimezone()


def clock(seconds: float) -> str:
    """A place within a video, such as 2:05.5 or 1:02:05.0."""
    minutes, tenths = divmod(math.floor(10 * seconds + 1e-6), 600)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{tenths / 10:04.1f}"
