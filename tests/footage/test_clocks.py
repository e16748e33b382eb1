"""When a video began and which camera it is from, by its tags and its name."""

import os
import struct
from datetime import UTC, datetime
from pathlib import Path

import av
import pytest
from PIL import Image

from tbps.datasets.images import load_image
from tbps.footage.clocks import Clocks
from tbps.footage.names import series_of
from tbps.footage.video import Video
from tests.videos import SHORT, SIZE, remux, write_video

pytestmark = pytest.mark.usefixtures("in_berlin")


TWO_PM = datetime(2026, 3, 1, 13, tzinfo=UTC).timestamp()  # in Berlin


def start_of(path, **clocks):
    with Video(Path(path)) as video:
        return Clocks.parse(clocks.get("time_zone"), None).taken(Path.cwd(), str(path), video, video.duration or 0)


@pytest.mark.parametrize(
    "name",
    [
        "Gate 1a2b - 2026-03-01 - 14.00.00+0100.mp4",
        "ch01_20260301140000.mp4",
        "RecM01_20260301_140000_140030_6D28808.mp4",
        "2026-03-01T14-00-00.mp4",
        "Camera_1_2026-03-01_14-00-00.mp4",
        "Camera_1_2026-03-01_14h00m00s.mp4",
        "01_gate_2026-03-01_14-00-00.mp4",
        "192.168.1.10_2026-03-01_14-00-00.mp4",
        "2026-03-01_14-00-00-front.mp4",
        "2026-03-01_14-00-00-0000.mp4",
        "2026-03-01_14-00-00-0030.mp4",
        "2026-03-01T13.00.00Z.mp4",
        "Door 3-1-2026, 15.00.00 GMT+2.mp4",
        "1 Mar 2026 at 2.00.00 PM.mp4",
        "PXL_20260301_130000123.mp4",
        "2026-03-01/001/dav/14/14.00.00-14.00.04[M][0@0][0].mp4",
        "2026/03/01/gate/14-00-00.mp4",
        "2026-03-01/13/gate/00.00.mp4",
        "export 2026-03-09 08.00.00/gate_2026-03-01 14h00.mp4",
        f"gate-{TWO_PM:.0f}.mp4",
        "gate_20260301_140000-20260301_140200_ab12cd.mp4",
        "NVR_ch1_main_20260301140000_20260301140200.mp4",
        "Gate - 3-1-2026, 2.00.00pm - 3-1-2026, 2.05.00pm.mp4",
        "Recording 2026-03-01 at 2.00.00\N{NARROW NO-BREAK SPACE}p.m..mp4",
        "2026-03-01_02-00-00_PM.mp4",
        "2026-03-01_14-00-00_amcrest.mp4",
        "2026-03-01 14:00:00-14:30:00.mp4",
        "2026-03-01T13-00-00.000000Z_gate.mp4",
        "gate.20260301_130000Z_1.mp4",
        "20260301_130000_UTC.mp4",
        "2026_0301_140000_F.MP4",
        "20260301/140000.mp4",
        "2026/03/01/gate/140000.mp4",
        "2026Y03M01D14H/00M00S60.mp4",
        "2026-03-01/14/00-00.mp4",
        f"2026030109/00M00S_{TWO_PM:.0f}.mp4",
    ],
)
def test_a_time_is_read_from_a_name(name):
    os.utime(write_video(name, SHORT[:2]), (0, TWO_PM + 3600))
    assert start_of(name) == (TWO_PM, "name")


@pytest.mark.parametrize("name", ["a.mp4", "IMG-20260301-WA0001.mp4", "2026-03-01/000123.mp4", "20261399_140000.mp4"])
def test_with_no_time_of_its_own_a_video_is_guessed_to_end_when_it_was_written(name):
    os.utime(write_video(name, SHORT), (0, TWO_PM + 2))
    assert start_of(name) == (pytest.approx(TWO_PM), "guess")


@pytest.mark.parametrize("name", ["20260301/14/00.mp4", "2026-03-01/140000-video.mp4"])
def test_what_could_be_a_running_number_is_the_guess_for_a_copied_video(name):
    os.utime(write_video(name, SHORT), (0, TWO_PM + 9 * 86400))
    assert start_of(name) == (TWO_PM, "guess")


@pytest.mark.parametrize(
    ("suffix", "codec", "options", "source"),
    [
        ("mjpeg", "mjpeg", {}, "guess"),
        ("hevc", "libx265", {"x265-params": "vui-timing-info=0:log-level=0:pools=none"}, "guess"),
        ("h264", "libx264", {}, "name"),
    ],
)
def test_the_times_in_a_raw_stream_that_states_no_rate_are_guesses(suffix, codec, options, source):
    assert start_of(write_video(f"20260301_140000.{suffix}", SHORT[:2], codec=codec, **options)) == (TWO_PM, source)


@pytest.mark.parametrize(
    "damaged", [[(0x112, 3, 0x4401, 6 << 16)], [(0x10E, 2, 32, 240), (0x11A, 5, 1, 264)]], ids=["count", "overlap"]
)
def test_a_damaged_exif_tag_costs_neither_the_picture_nor_its_time(damaged):
    def directory(*entries):  # each is a tag, its type, its count, and its value or the place of that
        return struct.pack(">H", len(entries)) + b"".join(struct.pack(">HHLL", *entry) for entry in entries)

    main = b"MM\0*\0\0\0\x08" + directory(*damaged, (0x8769, 4, 1, 100))
    inner = directory((0x9003, 2, 20, 200), (0x9011, 2, 7, 220))
    values = b"2026:03:01 14:00:00\0+01:00\0"
    exif = b"Exif\0\0" + b"".join(part.ljust(100, b"\0") for part in (main, inner, values))
    Image.new("RGB", (20, 40)).save(path := Path("a.jpg"), exif=exif, dpi=(72, 72))
    assert load_image(path).size == (20, 40)
    assert Clocks().taken(Path.cwd(), path.name) == (TWO_PM, "tag")


def test_the_best_tag_counts():
    tags = {"creation_time": "2026-03-09T08:00:00Z", "com.apple.quicktime.creationdate": "2026-03-01T14:00:00+0100"}
    apple = remux(write_video("a.mp4", SHORT), "IMG_1.MOV", tags=tags, options={"movflags": "use_metadata_tags"})
    assert start_of(apple) == start_of(apple, time_zone="Asia/Tokyo") == (TWO_PM, "tag")
    # A phone in New York names the start by its own clock, and tags the end in UTC.
    assert start_of(write_video("VID_20260301_080000.mp4", SHORT, started="2026-03-01T13:00:02Z")) == (TWO_PM, "name")


def test_a_length_of_a_quarter_of_an_hour_is_no_time_zone():
    path = write_video("gate_20260301_140000.mp4", [0, 450, 899.9, 900], started="2026-03-01T14:00:00Z")
    assert start_of(path) == (TWO_PM, "name")


def test_dahuas_frames_hold_the_clock():
    with av.open(str(write_video("a.h264", SHORT, codec="libx264", bf="0"))) as raw, Path("a.dav").open("wb") as file:
        for number, packet in enumerate(packet for packet in raw.demux() if packet.size):
            stream = struct.pack("8B", 0x80, 0, SIZE[0] // 8, SIZE[1] // 8, 0x81, 0, 2, 10)
            reading, length = 26 << 26 | 3 << 22 | 1 << 17 | 14 << 12 | number // 10, 40 + packet.size
            kind = 0xFD if packet.is_keyframe else 0xFC
            file.write(struct.pack("<4sB3x3IH2B", b"DHAV", kind, number, length, reading, 100 * number, 8, 0))
            file.write(stream + bytes(packet) + struct.pack("<4sI", b"dhav", length))
    assert start_of("a.dav") == (TWO_PM, "frames") and start_of("a.dav", time_zone="UTC")[0] == TWO_PM + 3600


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("ch01_20260301135958.mp4", "ch01_20260301140000.mp4", True),
        ("01-03-2026_10-15-30-10-30-30.mp4", "01-03-2026_10-30-30-10-45-30.mp4", True),
        ("01-03-2026_10_15_00_10_16_00.mp4", "01-03-2026_20_16_00_20_17_00.mp4", True),
        ("01.03.2026_10.15.00-10.15.03.mp4", "01.03.2026_10.15.03-10.15.06.mp4", True),
        ("Camera_1_2026-03-01_13-59-00.mp4", "Camera_2_2026-03-01_14-00-00.mp4", False),
        ("ch01_20260301135958.mp4", "ch02_20260301140000.mp4", False),
        ("2026-03-01/001/dav/13/13.59.00-14.00.00.dav", "2026-03-02/001/dav/14/14.00.00-14.01.00.dav", True),
        ("2026-03-01/001/dav/13/13.59.00-14.00.00.dav", "2026-03-01/002/dav/14/14.00.00-14.01.00.dav", False),
        ("2026Y03M01D13H/59M00S60.mp4", "2026Y03M01D14H/00M00S41.mp4", True),
        ("20260301/13/59.mp4", "20260301/14/00.mp4", True),
        ("Gate - 3-1-2026, 11.59.00am.mp4", "Gate - 3-1-2026, 12.00.00pm.mp4", True),
        ("cam1/GOPR0009.MP4", "cam1/GOPR0010.MP4", True),
        ("cam1/a.mp4", "cam2/a.mp4", False),
        ("1001/20260301_135900.mp4", "1002/20260301_140000.mp4", False),
        ("192.168.10.21/20260301_135900.mp4", "192.168.10.22/20260301_140000.mp4", False),
        ("192.168.1.64_01_20260301135900.mp4", "192.168.1.64_02_20260301140000.mp4", False),
        ("192.168.1.64_01_20260301135900.mp4", "192.168.1.64_01_20260301140000.mp4", True),
        ("1001/00012_20260301.mp4", "1001/00013_20260301.mp4", True),
        ("gate/13-59-00_01-03-2026.mp4", "gate/14-00-00_01-03-2026.mp4", True),
    ],
)
def test_one_cameras_files_are_known_by_their_names(one, other, is_same):
    assert (series_of(one) == series_of(other)) == is_same
