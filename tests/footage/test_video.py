"""Decoding: frames as a player shows them, with their true times."""

import multiprocessing
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tbps import UserError
from tbps.footage.tracks import FrameRef
from tbps.footage.video import Video, read_frame
from tests.footage.test_tracking import assert_the_walkers, tracks_of
from tests.videos import SHORT, SIZE, colour_of, remux, scene, write_fragments, write_video


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "libx264"), ("a.ts", "mpeg2video"), ("a.h264", "libx264")]
)
def test_any_frame_is_found_again(name, codec):
    path = write_video(name, codec=codec, bf="2")
    with Video(path) as video:
        pictures = [video.picture(frame) for frame in video.frames()]
        assert len(pictures) == 120 and not video.damage()
    times = [mark.time for _, mark in pictures]
    assert all(np.diff(times) > 0) and times == pytest.approx(
        np.arange(120) / 10, abs=0.21
    )  # AVI has only a rough order
    for picture, mark in pictures[::13]:
        assert read_frame(path, mark).tobytes() == picture.tobytes()


def test_a_clock_that_starts_again_loses_no_frame_and_confuses_none():
    parts = [write_video(f"{who}.ts", who=[who], codec="mpeg2video").read_bytes() for who in ("red", "blue")]
    (path := Path("joined.ts")).write_bytes(b"".join(parts))
    red, blue = tracks_of(path)
    assert (red.start, blue.start) == pytest.approx((0, 12), abs=0.51)
    for name, track in (("red", red), ("blue", blue)):
        assert {colour_of(read_frame(path, one.frame_ref).crop(one.box)) for one in track.sightings} == {name}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_process_can_be_forked_after_a_thread_has_read_a_frame():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(read_frame, write_video("a.mp4"), FrameRef(0, 0, None, 0)).result()
        (worker := multiprocessing.get_context("fork").Process(target=int)).start()
        worker.join(30)
        worker.kill()
    assert worker.exitcode == 0


def test_a_damaged_packet_costs_only_its_own_frames_and_is_named():
    path = write_video("a.avi", codec="mjpeg")
    with av.open(str(path)) as container:
        packet = [bytes(packet) for packet in container.demux()][30]
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))
    with Video(path) as video:
        times = [frame.time for frame in video.frames()]
        assert video.damage() == "1 of its frames cannot be decoded"
    assert times == pytest.approx(np.delete(np.arange(120), 30) / 10)


def test_a_playlist_is_not_followed():
    write_video("real.mp4")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(UserError, match="Cannot read the video"):
        Video(Path("list.mp4"))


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


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.ts", "mpeg2video")])
def test_an_interlaced_frame_is_not_combed(name, codec):
    woven = np.array(scene({"red": (40, 20, 60, 76)}))
    woven[1::2] = np.array(scene({"red": (48, 20, 68, 76)}))[1::2]
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, {"flags": "+ildct+ilme", "qmax": "3"}, width=SIZE[0], height=SIZE[1])
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(woven)))
        container.mux(stream.encode())
    with Video(Path(name)) as video:
        picture, mark = video.picture(list(video.frames())[1])
    legs = np.asarray(picture)[60:72].max(2) < 60
    assert picture.size == SIZE and legs[:, 42:48].all() and not legs[:, 60:].any()
    assert read_frame(Path(name), mark) == picture


def test_an_interlaced_frames_checksum_is_of_fields_that_keep_their_own_colours():
    """Stored indexes hold such checksums, by which they find their frames and know the forgotten."""
    planes = np.random.default_rng(0).integers(16, 236, (96, 64), np.uint8)
    with av.open("a.ts", "w") as container:
        stream = container.add_stream("mpeg2video", 25, {"flags": "+ildct+ilme"}, width=64, height=64)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    with Video(Path("a.ts")) as video:
        _, mark = video.picture(frame := next(video.frames()))
    luma, chroma = np.split(frame.decoded.to_ndarray(), [64])
    woven = np.empty((64, 64, 3), np.uint8)
    for first in (0, 1):
        field = np.vstack([luma[first::2], chroma.reshape(-1, 32)[first::2].reshape(-1, 64)])
        woven[first::2] = av.VideoFrame.from_ndarray(field, "yuv420p").to_ndarray(format="rgb24", threads=1)
    assert mark.checksum == zlib.crc32(woven.tobytes())


@pytest.mark.parametrize("options", [{"flags": "+ildct+ilme"}, {"aspect": "4/3"}])
def test_a_videos_colours_do_not_depend_on_which_was_read_before(options):
    def first_picture(name, **tags):
        with Video(write_video(name, SHORT, codec="libx264", size=(208, 112), **options, **tags)) as video:
            return video.picture(next(video.frames()))

    untagged = first_picture("a.mp4")
    first_picture("b.mp4", colorspace="bt709")
    assert first_picture("a.mp4") == untagged


@pytest.mark.parametrize(("pixels", "height"), [("yuv420p", 38), ("yuv410p", 36), ("yuv422p", 38)])
def test_an_interlaced_frame_is_read_whatever_the_heights_of_its_fields(pixels, height):
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, {"field_order": "tt"}, width=72, height=height, pix_fmt=pixels)
        graph = av.filter.Graph()
        source = graph.add("color", f"red:size=72x{height}")
        graph.link_nodes(source, graph.add("format", pixels), graph.add("setfield", "tff"), graph.add("buffersink"))
        container.mux([*stream.encode(graph.pull()), *stream.encode()])
    with Video(Path("a.mkv")) as video:
        frame = next(video.frames())
        assert frame.decoded.interlaced_frame
        assert video.picture(frame)[0].getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=5)


def test_a_tag_in_another_encoding_than_utf8_is_no_obstacle():
    path = remux(write_video("a.mp4", SHORT), "b.avi", tags={"title": "Tur Sud"})
    path.write_bytes(path.read_bytes().replace(b"Tur Sud", "Tür Süd".encode("latin-1")))
    with Video(path) as video:
        assert len(list(video.frames())) == len(SHORT) and video.tags["title"].startswith("T")


def test_a_fragment_is_read_with_its_own_init_segment_and_is_refused_without_one():
    for stream, size in enumerate([SIZE, (160, 80)]):
        pieces = [f"chunk-stream{stream}-{number:05}.m4s" for number in (1, 10, 11)]
        write_fragments(f"init-stream{stream}.m4s", pieces, size=size)
    for stream, size in enumerate([SIZE, (160, 80)]):
        with Video(path := Path(f"chunk-stream{stream}-00011.m4s")) as video:
            pictures = [video.picture(frame) for frame in video.frames()]
            assert video.duration == pytest.approx(2, abs=0.1) and not video.damage()
        picture, mark = pictures[15]
        assert picture.size == size and mark.time == 1.5 and read_frame(path, mark) == picture
    Path("alone").mkdir()
    with pytest.raises(UserError, match="no init segment"):
        Video(path.rename("alone/a.m4s"))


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
