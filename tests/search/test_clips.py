"""Clips, visits, and the order of time."""

import csv
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tbps import Index, UserError, load_model
from tbps.footage.tracks import Sighting
from tbps.footage.video import Video
from tbps.search import clips, contact_sheets
from tbps.search.records import File, Match
from tbps.search.visits import grouped
from tests.videos import COLOURS, Blobs, box_of, colour_of, write_video, yellow_box


@pytest.fixture
def build(trained):
    return lambda: Index.build("clips", "index", load_model(trained("cmpm")), detect=True, detector=Blobs())


def wearing(colour, index):
    return next(match for match in index.search("red") if colour_of(index.picture(match)) == colour)


def frames_of(path):
    with av.open(str(path)) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        return [(frame.time, frame.to_image()) for frame in container.decode(video=0)]


def assert_follows(colour, frames, since):
    for time, image in frames:
        if box := box_of(colour, round(since + time, 3)):
            assert yellow_box(image) == pytest.approx(box, abs=4) and colour_of(image.crop(box)) == colour
        elif not any(box_of(colour, since + time + step) for step in (-0.3, 0.3)):
            assert not yellow_box(image)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"turn": 90}),
        ("a.ts", {"bf": "2"}),
        ("a.avi", {"codec": "mjpeg"}),
        ("a.h264", {"codec": "libx264", "qmax": "20"}),
        ("a.mkv", {"codec": "libx264", "qmax": "20", "g": "50"}),
    ],
)
def test_a_clip_begins_before_the_person_and_follows_them(name, options, build, tbps):
    write_video(f"clips/{name}", **options)
    match = wearing("green", build())
    tbps("clip", "index", f"#{match.number}", out="out.mp4")
    frames = frames_of("out.mp4")
    assert len(frames) == 60 and frames[0][1].size == (320, 160)
    assert_follows("green", frames, 6)
    with av.open("out.mp4") as container:
        frame = list(container.decode(video=0))[30]
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)  # BT.709
    left, top, _, _ = box_of("green", 9)
    played = frame.to_image(src_colorspace="ITU709").getpixel((left + 10, top + 22))
    assert played == pytest.approx(COLOURS["green"], abs=8)


@pytest.mark.parametrize("name", ["a.ts", "a.mp4"])
def test_a_clip_needs_only_the_frames_near_it(name):
    with Video(write_video(name, bf="2")) as video:
        refs = [video.picture(frame)[1] for frame in video.frames()]
    for time in (0.0, 0.05, 5.05, 8.9):
        with Video(Path(name)) as video:
            start = video.frame_before(refs[90], time)
            assert start[:4] == refs[start.frame][:4] and time - 0.11 < start.time <= time
            assert [video.picture(frame)[1] for frame in video.frames(start)] == refs[start.frame :]


def test_no_frame_is_found_by_counting_back_across_a_pause_that_the_times_leave_out():
    times = np.r_[0:50, 200:300] / 10
    with Video(write_video("a.ts", times, codec="libx264", bf="0")) as video:
        refs = [video.picture(frame)[1] for frame in video.frames()]
    with Video(Path("a.ts")) as video:
        found = [video.picture(frame)[1] for frame in video.frames(video.frame_before(refs[54], 3.4))]
    assert found == refs[found[0].frame :] and found[0].time <= 3.4


def test_a_clip_goes_on_across_files_and_is_cut_to_its_longest(build, monkeypatch):
    for since, count in ((0, 30), (3, 50)):
        write_video(f"clips/gate_20260301_14000{since}.ts", np.arange(count) / 10, since=since)
    match = wearing("red", index := build())
    index.clip(match, "whole.mp4")
    assert len(frames_of("whole.mp4")) == 71
    assert_follows("red", frames_of("whole.mp4"), 0)
    monkeypatch.setattr(clips, "LONGEST_SECONDS", 2)
    index.clip(match, "part.mp4")
    with Video(Path("part.mp4")) as video:
        began = datetime.fromisoformat(video.tags["creation_time"])
    assert len(frames_of("part.mp4")) <= 21 and began <= match.taken <= began + timedelta(seconds=3)


def test_a_recording_that_has_grown_still_shows_but_another_does_not(build):
    whole = write_video("whole.ts").read_bytes()
    Path("clips").mkdir()
    Path("clips/a.ts").write_bytes(whole[: len(whole) * 9 // 10])
    match = wearing("red", index := build())
    Path("clips/a.ts").write_bytes(whole)
    assert colour_of(index.picture(match)) == "red"
    token, match = match.token, wearing("red", build())
    assert match.token == token
    write_video("clips/a.ts", np.arange(200) / 10, who=["blue", "green"])
    with pytest.raises(UserError, match="has changed"):
        index.clip(match, "out.mp4")


def test_clip_refuses_a_still_a_wrong_number_and_an_existing_file(build, refused):
    before = write_video("clips/a.mp4", np.arange(30) / 10).read_bytes()
    picture = Image.new("RGB", (64, 64), (128, 128, 128))
    picture.paste("red", (10, 4, 30, 60))
    picture.save("clips/b.png")
    video, still = (build().search("red", 1, within=name)[0].number for name in ("a.mp4", "b.png"))
    assert "still picture" in refused("clip", "index", still, out="out.mp4")
    assert "no match 99" in refused("clip", "index", 99, out="out.mp4")
    assert "not a match's number" in refused("clip", "index", "red", out="out.mp4")
    assert "with .mp4" in refused("clip", "index", video, out="out.avi")
    assert "exists already" in refused("clip", "index", video, out="clips/a.mp4")
    assert Path("clips/a.mp4").read_bytes() == before and not list(Path().glob("out*"))


def test_a_visit_has_to_be_like_all_the_others_and_at_another_time():
    def visit(number, camera, start):
        first, last = (datetime.fromtimestamp(1e9 + start + n, UTC) for n in (0, 10))
        file = File(b"a.mp4", 0, 0, 0, 0, 1e9)
        return replace(Match(f"/{camera}/a.mp4", 0, number, file, Sighting(), number), seen_from=first, seen_to=last)

    matches = [
        visit(0, "gate", 0),
        visit(1, "gate", 5),
        visit(2, "yard", 5),
        visit(3, "gate", 60),
        visit(4, "gate", 90),
    ]
    angles = np.radians([0, 25, 10, -68, 170])
    found = grouped(matches, np.stack([np.cos(angles), np.sin(angles)], 1) + 5, np.full((3, 2), 5.0))
    assert [match.likely_same_as for match in found] == [None, None, 0, None, None]


def test_the_order_of_time_keeps_each_rank_and_names_the_camera(build, tbps):
    write_video("clips/gate/a.mp4", started="2026-03-01T14:00:00Z")
    write_video("clips/yard/b.mp4", who=["blue"], started="2026-03-01T13:00:00Z")
    index = build()
    best, in_time = index.search("red"), index.search("red", order="time")
    assert [match.camera for match in in_time] == ["yard", "gate", "gate", "gate"]
    assert colour_of(index.picture(in_time[-1])) == "green"
    lines = tbps("search", "index", "red", order="time", csv="found.csv").out.splitlines()
    assert [int(line.split()[0]) for line in lines] == [best.index(match) + 1 for match in in_time]
    assert (
        "  yard  " in lines[0] and next(csv.DictReader(Path("found.csv").read_text().splitlines()))["camera"] == "yard"
    )
    printed = json.loads(tbps("search", "index", "red", json=True).out)
    first, second = (match.number for match in best if colour_of(index.picture(match)) == "blue")
    assert {one["number"]: one["likely_same_as"] for one in printed if "likely_same_as" in one} == {second: first}


@pytest.mark.parametrize("sentence", ["qwerty zxcv", "🙂 ?!"])
def test_a_sentence_with_no_known_word_finds_nobody(sentence, build, tbps):
    write_video("clips/a.mp4", np.arange(30) / 10)
    index, done = build(), tbps("search", "index", sentence)
    assert not done.out and "knows no word" in done.err
    assert index.search(sentence, like=0) == index.search(like=0)


def test_a_sheet_takes_a_letter_from_any_font_that_has_it(monkeypatch):
    fonts, letter = list(contact_sheets._fonts()[:1]), "\u2a3f"
    monkeypatch.setattr(contact_sheets, "_fonts", lambda: fonts)
    monkeypatch.setattr(contact_sheets, "_font_of", contact_sheets._font_of.__wrapped__)
    assert contact_sheets.wrapped(f"é {letter}门\n", 999) == ["é \\u2a3f\\u95e8\\n"]
    fonts.append(fonts[0].font_variant(Path(fonts[0].path).with_name("STIXGeneral.ttf")))
    assert contact_sheets.wrapped(f"é {letter}", 999) == [f"é {letter}"] and contact_sheets._font_of(letter) is fonts[1]
