"""What recorders write into the names of their files and folders: a time, and a camera."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

from dateutil import parser

YEAR = r"(?:19[89]|20\d)\d"
# In Camera_1_2026-03-01_14-00-00, the year begins a date, and does not end "Camera_1_2026".
BEGINS_A_DATE = (
    r"(?!(?P<same>[-_.])\d\d(?:(?P=same)\d\d){5})"  # those are two times, as in 01-03-2026_10_15_00_10_16_00
    r"(?P<dash>[-_.])[01]\d(?P=dash)[0-3]\d\D{1,4}\d\d(?:(?P<colon>\D?)\d\d(?P=colon)|[h/]\d\d\D)\d\d(?!\d)"
)
DATE = re.compile(
    rf"(?<!\d)(?:(?P<year>{YEAR})(?P<between>[-_./ Y]?)(?P<month>[01]\d)(?:(?P=between)|M?)(?P<day>[0-3]\d)"
    rf"|(?:\d\d?[-_. ](?:\d\d?|[A-Za-z]{{3,9}})|[A-Za-z]{{3,9}}[-_. ]\d\d?)[-_., ]+{YEAR}"
    rf"(?!\d|{BEGINS_A_DATE}))"
)
HALF_OF_DAY = r"[-_\s]?(?i:[ap]\.?m(?![a-z])\.?)"
# No zone is written -0000 or -0030, so those are counters.
ZONE = r"Z(?![A-Za-z])|[_ ]?(?:GMT|UTC)(?:[+-]\d\d?(?::?\d\d)?)?|(?!-00\d)[+-][01]\d:?(?:00|30|45)(?![\d:])"
ENDING = rf"(?:\.\d+|_?\d{{3}})?(?!\d)(?P<half>{HALF_OF_DAY})?(?P<zone>{ZONE})?"
SPELLED = r"(?<!\d)(?P<hour>\d\d?)[-_.:h/](?P<minute>\d\d)[-_.:m/](?P<second>\d\d)"
PACKED = r"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)"
HOUR_FOLDER = r"[-_T/ D]?(?P<hour>\d\d)H?/(?P<minute>\d\d)"
# What may follow a date, in the order of trust:
FRIGATE = re.compile(r"/(?P<hour>\d\d)/[^/]+/(?P<minute>\d\d)\.(?P<second>\d\d)\.\w+$")  # always in UTC
TIMES = (
    re.compile(rf".*/[^/]*?{SPELLED.replace('/', '')}{ENDING}[^/]*$"),  # the date is a folder's
    re.compile(rf"(?:[-_T.,/ ]{{1,3}}| at ){SPELLED}{ENDING}"),
    re.compile(rf"[-_T. ]{{0,3}}{PACKED}{ENDING}"),
    re.compile(rf"(?:[-_T., ]{{1,3}}| at )(?P<hour>\d\d?)[-.:h](?P<minute>\d\d){ENDING}"),
    re.compile(rf"{HOUR_FOLDER}[-_.M](?P<second>\d\d)(?:S\d{{0,3}})?\.\w+$"),  # Yi: 2026Y03M01D14H/00M00S60.mp4
    re.compile(rf".*/(?!00){PACKED}\.\w+$"),  # Aqara: 20260301/140000.mp4
)
# These could also be running numbers, as in 20260301/000123.mp4 and Wyze's 20260301/14/00.mp4:
UNSURE_TIMES = (re.compile(rf".*/[^/]*?(?<!\d){PACKED}(?!\d)[^/]*$"), re.compile(rf"{HOUR_FOLDER}\.\w+$"))
UNIX_TIME = re.compile(r"(?<!\d)(1[4-9]\d{8})(?:\d{3})?(?!\d)")
DATE_FOLDER = re.compile(rf"{YEAR}[\d\-_./]*")  # such as 2026-03-01/14 and 2026/03
COUNTERS = re.compile(
    rf"\d\d?(?:[-_.:]\d\d)+{HALF_OF_DAY}|\d{{4,}}|(?<![^\W_T])\d\d(?:[-_.:]\d\d(?!\d))+|\d\dH/\d\dM\d\dS\d*"
    r"|(?<=/)\d\d(?=/|\.\w+$)"  # an hour's folder, or a minute's file
)
# Before the date, a folder's number or an IP address names the camera. Only the file's own name has counters there.
LEADING_COUNTERS = re.compile(r"(?:\d{4,}|(?<![\d.])\d\d([-.:])\d\d\1\d\d(?![\d.]))(?=[^/]*$)")


class NamedTime(NamedTuple):
    """A time that a path spells out."""

    readings: list[datetime]  # two where the day and the month could be either way round. Most have no zone
    is_the_files: bool  # otherwise it is that of a folder, which may hold files from any time, or it is unsure


def time_in_path(path: str) -> NamedTime | None:
    """Finds the deepest date that has a time after it, in a path with forward slashes.

    Of two in one name it takes the first, since the other is the recording's end.
    """
    for date in sorted(DATE.finditer(path), key=lambda date: path.count("/", date.end())):
        rest = path[date.end() :]
        for pattern in (FRIGATE, *TIMES, *UNSURE_TIMES):
            if (found := pattern.match(rest)) and (readings := _readings(date, found)):
                is_utc = pattern is FRIGATE or path[: date.start()].endswith("PXL_")  # Google's phones
                readings = [one.replace(tzinfo=UTC) for one in readings] if is_utc else readings
                return NamedTime(readings, pattern not in UNSURE_TIMES and "/" not in rest[found.end() :])
    return None


def _readings(date: re.Match[str], found: re.Match[str]) -> list[datetime]:
    """Lists what a date and the time that was `found` after it may mean."""
    day = "-".join(date.group("year", "month", "day")) if date["year"] else re.sub(r"[_., ]+", "-", date[0])
    parts = {"second": "00", "half": "", "zone": ""} | {name: text for name, text in found.groupdict().items() if text}
    half = re.sub(r"[\W_]", "", parts["half"])
    zone = re.sub("_?(GMT|UTC)", "" if re.search(r"\d", parts["zone"]) else "Z", parts["zone"])  # dateutil negates it
    text = f"{day} {parts['hour']}:{parts['minute']}:{parts['second']} {half} {zone}"
    readings = set()
    for day_first in (False,) if date["year"] else (False, True):
        with suppress(ValueError, OverflowError):
            readings.add(parser.parse(text, dayfirst=day_first))
    return sorted(readings)


def unix_time_in(name: str) -> float | None:
    """Finds a number in a file's name that could be seconds since 1970."""
    found = UNIX_TIME.search(name)
    return float(found[1]) if found and int(found[1]) < time.time() + 86400 else None


def series_of(name: str) -> str:
    """Takes the time or the running number out of a file's name. What is left is the same for one camera's files."""
    if not (date := DATE.search(name)):
        return re.sub(r"\d+(?=[^\d/]*\.\w+$)", "", name)
    return LEADING_COUNTERS.sub("", name[: date.start()]) + COUNTERS.sub("", DATE.sub("", name[date.end() :]))


def camera_folder(name: bytes) -> bytes:
    """Finds the path of a file's first folder that says more than a date. Frigate's top folders, for one, do not."""
    folders = list(accumulate(name.split(b"/")[:-1], lambda above, part: above + b"/" + part)) or [b""]
    return next((one for one in folders if not DATE_FOLDER.fullmatch(one.decode(errors="replace"))), folders[0])


def camera_of(name: bytes) -> str:
    """The name of a file's `camera_folder`, or "" for a file that lies in none."""
    return camera_folder(name).rpartition(b"/")[2].decode(errors="replace")
