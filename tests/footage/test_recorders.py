"""Videos as real recorders write them: their frames as a player shows them, and their clock times."""

import json
import os
import struct
import time
from datetime import UTC, datetime
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tbps import Index, load_model
from tbps.footage.clocks import Clocks
from tbps.footage.names import series_of
from tbps.footage.video import Video, read_frame
from tests.footage.test_video import assert_the_walkers, tracks_of
from tests.videos import SIZE, Blobs, box_of, colour_of, write_video

TWO_PM = datetime(2026, 3, 1, 13, tzinfo=UTC).timestamp()  # in Berlin
SHORT = np.arange(20) / 10


@pytest.fixture(autouse=True)
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def build(trained):
    model = load_model(trained("cmpm"))
    return lambda **options: Index.build("clips", "index", model, detect=True, detector=Blobs(), **options)


def remux(source, target, *, shift=lambda number: 0, sound=0, streams=1, tags=None, **options):
    """`shift` gives the seconds by which each frame's timestamp is moved. `sound` is that many seconds of silence."""
    with av.open(str(source)) as original, av.open(str(target), "w", **options) as copy:
        copy.metadata.update(tags or {})
        videos = [copy.add_stream_from_template(original.streams.video[0]) for _ in range(streams)]
        audio = copy.add_stream("mp2", 32000, layout="mono") if sound else None
        for number in range(round(sound * 32000 / 1152)):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 1152), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 32000, 1152 * number
            copy.mux(audio.encode(silence))
        for number, packet in enumerate(packet for packet in original.demux(video=0) if packet.size):
            for stream in videos:
                moved, by = av.Packet(bytes(packet)), round(shift(number) / packet.time_base)
                moved.stream, moved.time_base, moved.is_keyframe = stream, packet.time_base, packet.is_keyframe
                moved.pts, moved.dts = packet.pts + by, packet.dts + round(shift(-1) / packet.time_base)
                copy.mux(moved)
    return Path(target)


def start_of(path, **clocks):
    with Video(Path(path)) as video:
        return Clocks.parse(clocks.get("time_zone"), None).taken(Path.cwd(), str(path), video, video.duration or 0)


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [((-1, 0, 0, 1), "FLIP_LEFT_RIGHT"), ((1, 0, 0, -1), "FLIP_TOP_BOTTOM"), ((0, 1, 1, 0), "TRANSPOSE")],
)
def test_a_mirrored_video_is_seen_as_it_is_played(matrix, turn):
    with Video(path := write_video("a.mp4", SHORT)) as video:
        stored, _ = video.picture(next(video.frames()))
    content, (a, b, c, d) = bytearray(path.read_bytes()), (65536 * one for one in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    with Video(path) as video:
        picture, mark = video.picture(next(video.frames()))
    assert np.abs(np.asarray(picture, int) - stored.transpose(Image.Transpose[turn])).mean() < 1
    assert read_frame(path, mark) == picture


def test_pixels_that_are_not_square_are_stretched():
    assert_the_walkers(tracks_of(write_video("a.mp4", size=(240, 160), aspect="4/3")), slack=3)


@pytest.mark.parametrize("curve", ["smpte2084", "arib-std-b67"])
def test_hdr_has_its_ordinary_colours(curve):
    jacket = np.array([200, 30, 30])
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits, luminance = 203 * to_2020 @ ((jacket / 255 + 0.055) / 1.055) ** 2.4, np.array([0.2627, 0.678, 0.0593])
    if curve == "smpte2084":
        light = (nits / 1e4) ** 0.1593
        signal = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.8438
    else:
        light = nits / 1000 * (luminance @ nits / 1000) ** (-0.2 / 1.2)
        signal = np.where(light < 1 / 12, (3 * light) ** 0.5, 0.1788 * np.log(np.abs(12 * light - 0.2847)) + 0.5599)
    luma = luminance @ signal
    levels = (64 + 876 * luma, 512 + 896 * (signal[2] - luma) / 1.8814, 512 + 896 * (signal[0] - luma) / 1.4746)
    with av.open("a.mkv", "w") as container:
        tags = {"color_trc": curve, "color_primaries": "bt2020", "colorspace": "bt2020nc", "color_range": "tv"}
        stream = container.add_stream("ffv1", 10, tags, width=32, height=32, pix_fmt="yuv444p10le")
        frame = av.VideoFrame(32, 32, "yuv444p10le")
        for plane, level in zip(frame.planes, levels, strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(level), "<u2"))
        container.mux([*stream.encode(frame), *stream.encode()])
    with Video(Path("a.mkv")) as video:
        assert video.picture(next(video.frames()))[0].getpixel((9, 9)) == pytest.approx(jacket, abs=12)


@pytest.mark.parametrize("stray", [[22], [22, 23, 24], [119]])
def test_stray_timestamps_move_no_other_frame(stray):
    path = remux(write_video("a.mp4"), "b.mkv", shift=lambda number: 36000 * (number in stray))
    with Video(path) as video:
        assert [frame.time for frame in video.frames()] == pytest.approx(np.arange(120) / 10) and not video.damage()


def test_a_video_that_starts_after_its_sound_keeps_the_gap():
    path = remux(write_video("a.mp4", who=["green"]), "b.mkv", shift=lambda _: 3, sound=16)
    (track,) = tracks_of(path)
    assert (track.start, track.end) == pytest.approx((11, 14), abs=0.51)


def test_nothing_is_left_out_in_silence(tbps, trained, blobs):
    Path("clips").mkdir()
    source = write_video("a.mp4")
    whole = remux(source, "clips/whole.mkv", sound=15).read_bytes()
    Path("clips/cut.mkv").write_bytes(whole[: len(whole) // 2])
    remux(source, "clips/two.mkv", streams=2)
    remux(write_video("a.avi", codec="mjpeg"), "clips/parts.mjpg", format="mpjpeg")
    write_video("clips/odd colours.mkv", SHORT, codec="libx264", colorspace="ycgco")
    done = tbps("index", "clips", detect=True, model_path=trained("cmpm"), out="index")
    problems = {Path(line.split("video ")[1].split(".mkv")[0]).name: line for line in done.err.splitlines()}
    assert problems.keys() == {"cut", "two", "odd colours"}
    assert "claims a length" in problems["cut"] and "2 video streams" in problems["two"]
    assert len(Index("index").search("red", within="parts.mjpg")) == 3


@pytest.mark.parametrize(
    "name",
    [
        "Gate 1a2b - 2026-03-01 - 14.00.00+0100.mp4",
        "ch01_20260301140000.mp4",
        "RecM01_20260301_140000_140030_6D28808.mp4",
        "2026-03-01T14-00-00.mp4",
        "2026-03-01_14-00-00-front.mp4",
        "2026-03-01T13.00.00Z.mp4",
        "Door 3-1-2026, 15.00.00 GMT+2.mp4",
        "1 Mar 2026 at 2.00.00 PM.mp4",
        "PXL_20260301_130000123.mp4",
        "2026-03-01/001/dav/14/14.00.00-14.00.04[M][0@0][0].mp4",
        "2026/03/01/gate/14-00-00.mp4",
        "2026-03-01/13/gate/00.00.mp4",
        "export 2026-03-09 08.00.00/gate_2026-03-01 14h00.mp4",
        f"gate-{TWO_PM:.0f}.mp4",
    ],
)
def test_a_time_is_read_from_a_name(name):
    os.utime(write_video(name, SHORT[:2]), (0, TWO_PM + 3600))
    assert start_of(name) == (TWO_PM, "name")


@pytest.mark.parametrize("name", ["a.mp4", "IMG-20260301-WA0001.mp4", "2026-03-01/000123.mp4", "20261399_140000.mp4"])
def test_with_no_time_of_its_own_a_video_is_guessed_to_end_when_it_was_written(name):
    os.utime(write_video(name, SHORT), (0, TWO_PM + 2))
    assert start_of(name) == (pytest.approx(TWO_PM), "guess")


def test_the_best_tag_counts():
    tags = {"creation_time": "2026-03-09T08:00:00Z", "com.apple.quicktime.creationdate": "2026-03-01T14:00:00+0100"}
    apple = remux(write_video("a.mp4", SHORT), "IMG_1.MOV", tags=tags, options={"movflags": "use_metadata_tags"})
    assert start_of(apple) == start_of(apple, time_zone="Asia/Tokyo") == (TWO_PM, "tag")
    # A phone in New York names the start by its own clock, and tags the end in UTC.
    assert start_of(write_video("VID_20260301_080000.mp4", SHORT, started="2026-03-01T13:00:02Z")) == (TWO_PM, "name")


def test_dahuas_frames_hold_the_clock():
    with av.open(str(write_video("a.h264", SHORT, codec="libx264", bf="0"))) as raw, Path("a.dav").open("wb") as file:
        for number, packet in enumerate(packet for packet in raw.demux() if packet.size):
            stream = struct.pack("8B", 0x80, 0, SIZE[0] // 8, SIZE[1] // 8, 0x81, 0, 2, 10)
            reading, length = 26 << 26 | 3 << 22 | 1 << 17 | 14 << 12 | number // 10, 40 + packet.size
            kind = 0xFD if packet.is_keyframe else 0xFC
            file.write(struct.pack("<4sB3x3IH2B", b"DHAV", kind, number, length, reading, 100 * number, 8, 0))
            file.write(stream + bytes(packet) + struct.pack("<4sI", b"dhav", length))
    assert start_of("a.dav") == (TWO_PM, "frames") and start_of("a.dav", time_zone="UTC")[0] == TWO_PM + 3600


def test_a_cameras_zone_and_offset_are_set_later_and_decode_nothing(tbps, refused, trained, blobs):
    for camera in ("gate", "yard"):
        write_video(f"clips/{camera}/a.mov", SHORT, who=["red"], started="2026-03-01T14:00:00Z")

    def starts(*flags):
        tbps("index", "clips", *flags, detect=True, model_path=trained("cmpm"), out="index")
        matches = sorted(json.loads(tbps("search", "index", "red", json=True).out), key=lambda match: match["path"])
        return [(match["seen_from"][11:], match["time_source"]) for match in matches]

    assert starts() == [("15:00:00+01:00", "tag")] * 2
    blobs.seen = 0
    assert starts("--time_zone", "gate=Europe/Berlin") == [("14:00:00+01:00", "tag"), ("15:00:00+01:00", "tag")]
    assert [start[:8] for start, _ in starts("--clock_offset", "-90")] == ["13:58:30", "14:58:30"] and not blobs.seen
    assert "Did you mean Europe/Berlin" in refused("index", "clips", out="index", time_zone="europe/berlin")
    assert "no folder gat" in refused("index", "clips", out="index", time_zone="gat=UTC")
    assert "number of seconds" in refused("index", "clips", out="index", clock_offset="soon")


def test_a_guess_is_shown_as_one(build, tbps):
    write_video("clips/a.mp4", SHORT)
    build()
    assert "(a guess)" in tbps("search", "index", "red").out
    assert "only guesses" in tbps("search", "index", "red", after="2020-01-01").err


def test_frigates_folders_give_the_camera_and_the_time_and_a_walk_goes_on_across_its_files(build, tbps):
    for place, since in (("13/gate/59.58", 0), ("14/gate/00.00", 2), ("14/yard/00.00", 2.1)):
        write_video(f"clips/2026-03-01/{place}.mp4", SHORT, who=["red"], since=since)
    index = build()
    (walk,), cameras = index.search("red", within="gate"), index.store.cameras()
    assert walk.when() == "2026-03-01 14:59:58 to 15:00:01 +01:00 (by its name)" and cameras == ["gate", "yard"]
    assert len(index.search("red")) == 2
    for match in index.search("red", within="gate", every_sighting=True):
        assert match.box == pytest.approx(box_of("red", (match.taken - walk.seen_from).total_seconds()), abs=3)
    tbps("forget", "index", walk.number)
    assert [match.path for match in index.search("red")] == [str(Path("clips/2026-03-01/14/yard/00.00.mp4").resolve())]


def test_a_forgotten_walk_stays_out_of_the_recorders_next_file(build, tbps):
    write_video("clips/ch1_20260301140000.mp4", SHORT)
    index = build()
    tbps("forget", "index", next(m.number for m in index.search("red") if colour_of(index.picture(m)) == "red"))
    write_video("clips/ch1_20260301140002.mp4", SHORT, since=2)
    assert [colour_of(index.picture(match)) for match in build().search("red")] == ["blue"]
    for file in index.store.files():  # only the other person's clothes are remembered
        assert sorted(walker["colours"] is None for walker in json.loads(file.ending)) == [False, True]


def test_a_mistyped_camera_is_refused_before_anything_is_made(refused):
    write_video("clips/gate/a.mp4", SHORT)
    assert "no folder gaet" in refused("index", "clips", out="index", detect=True, clock_offset="gaet=5")
    assert not Path("index").exists()


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("ch01_20260301135958.mp4", "ch01_20260301140000.mp4", True),
        ("ch01_20260301135958.mp4", "ch02_20260301140000.mp4", False),
        ("2026-03-01/001/dav/13/13.59.00-14.00.00.dav", "2026-03-02/001/dav/14/14.00.00-14.01.00.dav", True),
        ("2026-03-01/001/dav/13/13.59.00-14.00.00.dav", "2026-03-01/002/dav/14/14.00.00-14.01.00.dav", False),
        ("cam1/GOPR0009.MP4", "cam1/GOPR0010.MP4", True),
        ("cam1/a.mp4", "cam2/a.mp4", False),
    ],
)
def test_one_cameras_files_are_known_by_their_names(one, other, is_same):
    assert (series_of(one) == series_of(other)) == is_same


def test_a_span_in_the_repeated_hour_finds_both_of_its_turns(build):
    for name in ("00:30", "00:55", "01:30"):
        write_video(f"clips/{name[:2]}{name[3:]}.mp4", SHORT, who=["red"], started=f"2026-10-25T{name}:00Z")
    found = build().search("red", after="2026-10-25 02:15", before="2026-10-25 02:45")
    assert sorted(match.when()[11:38] for match in found) == [f"02:30:00 to 02:30:01 +0{n}:00" for n in (1, 2)]
