"""The fixtures that several tests of footage share."""

import time
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from tests.videos import (
    scene,
    write_video,
)


@pytest.fixture
def clips(blobs):
    write_video("clips/gate/a.mp4", started="2026-03-01T14:02:10Z")
    write_video("clips/gate 2/=empty.avi", who=[])
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update({0x9003: "2026:03:02 09:00:00", 0x9011: "+01:00"})
    Path("clips/yard").mkdir()
    scene({"white": (50, 40, 70, 96), "blue": (200, 40, 220, 96)}).save("clips/yard/still.jpg", quality=95, exif=exif)
    return Path("clips")


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()
