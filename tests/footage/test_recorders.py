"""Indexing the files of real recorders: their damage, their clocks, and walks that span two files."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tbps import Index, load_model
from tbps.footage import scanning
from tbps.footage.video import Video
from tests.videos import SHORT, WALKERS, Blobs, box_of, colour_of, remux, write_fragments, write_video

pytestmark = pytest.mark.usefixtures("in_berlin")


@pytest.fixture
def build(trained):
    model = load_model(trained("cmpm"))
    return lambda **options: Index.build("clips", "index", model, detect=True, detector=Blobs(), **options)


def test_nothing_is_left_out_in_silence(tbps, trained, blobs):
    Path("clips").mkdir()
    source = write_video("a.mp4")
    whole = remux(source, "clips/whole.mkv", sound=15).read_bytes()
    Path("clips/cut.mkv").write_bytes(whole[: len(whole) // 2])
    remux(source, "clips/two.mkv", streams=2)
    remux(write_video("a.avi", codec="mjpeg"), "clips/parts.mjpg", format="mpjpeg")
    write_video("clips/odd colours.mkv", SHORT, codec="libx264", colorspace="ycgco")
    done = tbps("index", "clips", detect=True, model_path=trained("cmpm"), out="index")
    *warnings, advice = done.err.splitlines()
    problems = {Path(line.split("video ")[1].split(".mkv")[0]).name: line for line in warnings}
    assert advice.startswith("Next: tbps search")
    assert problems.keys() == {"cut", "two", "odd colours"}
    assert "claims a length" in problems["cut"] and "2 video streams" in problems["two"]
    assert len(Index("index").search("red", within="parts.mjpg")) == 3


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


def test_the_times_that_an_earlier_release_misread_are_mended_with_no_decoding(build, monkeypatch):
    write_video("clips/gate_20260301_140000-20260301_140002.mp4", SHORT, who=["red"])
    store = build().store
    (file,) = store.files()
    with store.changing():  # as that release took the end for the start
        store.replace_files({file.name: replace(file, taken=file.taken + 2)})
        store.set_info(replace(store.info(), clocks_applied=True))
    assert Index("index").search("red")[0].when().startswith("2026-03-01 14:00:02")
    with monkeypatch.context() as patched:
        patched.delattr(Video, "_decode")
        updated = build()
    (walk,) = updated.search("red")
    assert walk.when() == "2026-03-01 14:00:00 to 14:00:01 +01:00 (by its name)"


def test_a_slow_stream_that_states_no_rate_loses_nobody(build, monkeypatch):
    monkeypatch.setitem(WALKERS, "red", (0.3, 2.3, 10, 50, 10))  # between its frames 0 and 13
    write_video("clips/a.mjpeg", [number / 5 for number in range(15)], who=["red"], codec="mjpeg")
    (walk,) = build().search("red")
    assert walk.time_source == "guess"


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
    # As it was drawn, the yard's video is a trimmed copy of the gate's, which `forget` would erase too.
    write_video(yard := "clips/2026-03-01/14/yard/00.00.mp4", SHORT, who=["blue"], since=2.1)
    index = build()
    tbps("forget", "index", walk.number)
    assert [match.path for match in index.search("red")] == [str(Path(yard).resolve())]


@pytest.mark.parametrize("suffix", ["m4s", "mp4"])
def test_the_fragments_of_an_mp4_are_one_recording(suffix, tbps, trained, blobs):
    write_fragments("clips/init.mp4", [f"clips/177237000{second}.{suffix}" for second in (0, 2, 4)], who=["red"])
    assert "Cannot read" not in tbps("index", "clips", detect=True, model_path=trained("cmpm"), out="index").err
    (walk,) = Index("index").search("red")
    assert walk.when() == "2026-03-01 14:00:00 to 14:00:05 +01:00 (by its name)"


def test_a_forgotten_walk_stays_out_of_the_recorders_next_file(build, tbps):
    write_video("clips/ch1_20260301140000.mp4", SHORT)
    index = build()
    tbps("forget", "index", next(m.number for m in index.search("red") if colour_of(index.picture(m)) == "red"))
    write_video("clips/ch1_20260301140002.mp4", SHORT, since=2)
    assert [colour_of(index.picture(match)) for match in build().search("red")] == ["blue"]
    for file in index.store.files():  # only the other person's clothes are remembered
        assert sorted(walker["colours"] is None for walker in json.loads(file.ending)) == [False, True]


def test_a_forgotten_walk_with_no_bystander_stays_out_of_the_next_files(build, tbps):
    write_video("clips/ch1_20260301140000.mp4", SHORT, who=["red"])
    tbps("forget", "index", build().search("red")[0].number)
    for since in (2, 4):
        write_video(f"clips/ch1_2026030114000{since}.mp4", SHORT, who=["red"], since=since)
        index = build()
        assert index.search("red") == []
    assert {tracklet["colours"] for file in index.store.files() for tracklet in json.loads(file.ending)} == {None}


def test_a_walk_that_is_forgotten_during_an_interrupted_scan_stays_out(build, tbps, trained, monkeypatch):
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)
    write_video("clips/ch1_20260301140000.mp4", SHORT, who=["red"])
    (walk,) = build().search("red")
    write_video("clips/ch1_20260301140002.mp4", [n / 10 for n in range(30)], who=["red"], since=2)
    with pytest.raises(KeyboardInterrupt):
        Index.build("clips", "index", load_model(trained("cmpm")), detect=True, detector=Blobs(stop_after=5))
    assert [file.is_unfinished for file in Index("index").store.files()] == [False, True]
    tbps("forget", "index", walk.number)
    assert build().search("red") == []


def test_a_mistyped_camera_is_refused_before_anything_is_made(refused):
    write_video("clips/gate/a.mp4", SHORT)
    assert "no folder gaet" in refused("index", "clips", out="index", detect=True, clock_offset="gaet=5")
    assert not Path("index").exists()


def test_a_span_in_the_repeated_hour_finds_both_of_its_turns(build):
    for name in ("00:30", "00:55", "01:30"):
        write_video(f"clips/{name[:2]}{name[3:]}.mp4", SHORT, who=["red"], started=f"2026-10-25T{name}:00Z")
    found = build().search("red", after="2026-10-25 02:15", before="2026-10-25 02:45")
    assert sorted(match.when()[11:38] for match in found) == [f"02:30:00 to 02:30:01 +0{n}:00" for n in (1, 2)]
