"""Times as users type and read them. A time is kept as seconds since 1970."""

import math
import re
import time
from datetime import datetime

from tbps.utils.errors import UserError


def parse_time(value: str | datetime) -> list[float]:
    """The moments that a user may mean, in order. Without a zone it is local, so in a repeated hour there are two.

    A date alone means its first moment.
    """
    try:
        return moments(value if isinstance(value, datetime) else datetime.fromisoformat(value.strip().upper()))
    except (ValueError, OverflowError, OSError):
        raise UserError(
            f'{value!r} is not a date and time. Write it as "2026-03-01 14:02", with the year first.'
        ) from None


def parse_cut_off(value: str | datetime) -> float:
    """A time in the past, as `parse_time` takes it, or as so many days or hours ago: 30d, or 48 hours."""
    period = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(d|days?|h|hours?)", str(value).strip().lower())
    seconds = (
        time.time() - float(period[1]) * (86400 if period[2][0] == "d" else 3600) if period else parse_time(value)[0]
    )
    if seconds > time.time():
        raise UserError(f"--before {value} lies in the future, so it would also keep new footage out. Check the date.")
    return seconds


def moments(reading: datetime) -> list[float]:
    """When a clock shows this: twice, in the hour that it repeats each autumn."""
    first, second = (reading.replace(fold=fold).timestamp() for fold in (0, 1))
    return [first, second] if second > first else [first]


def local_time(seconds: float) -> datetime:
    """The time in this machine's zone."""
    return datetime.fromtimestamp(seconds).astimezone()


def clock(seconds: float) -> str:
    """A place within a video, such as 2:05.5 or 1:02:05.0."""
    minutes, tenths = divmod(math.floor(10 * seconds + 1e-6), 600)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{tenths / 10:04.1f}"
