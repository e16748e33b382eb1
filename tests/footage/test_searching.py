"""From a folder of clips to a person, a camera and a time."""

import csv
import json
import os
import re
import shlex
import shutil
import sqlite3
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tbps import Index, load_model
from tbps.footage import scanning
from tbps.search.indexing import Indexer
from tests.videos import (
    box_of,
    colour_of,
    everything_in,
    scene_at,
    vectors_of,
    write_detector,
    write_video,
)


@pytest.fixture
def indexed(clips, tbps, trained):
    return tbps("index", clips, detect=True, model_path=trained("cmpm"), out="index")


def found(tbps, *arguments, **flags):
    return json.loads(tbps("search", "index", *arguments, json=True, **{"top_k": 99} | flags).out)


def people(index=None, **query):
    index = Index("index") if index is None else index
    return sorted(colour_of(index.picture(match)) for match in index.search("a person", 99, **query))


def test_a_match_says_who_where_and_when(indexed, tbps):
    assert "3 files scanned with 5 people or tracks" in indexed.out
    assert people() == ["blue", "blue", "green", "red", "white"]
    scene_at(9).crop(box_of("green", 9)).save("photo.png")
    first, *others = found(tbps, like="photo.png")
    assert first["path"].endswith("gate/a.mp4") and (first["start"], first["end"]) == (8, 11)
    assert first["frame"] == 10 * first["time"] and first["box"] == pytest.approx(box_of("green", first["time"]), abs=2)
    assert datetime.fromisoformat(first["seen_from"]) == datetime(2026, 3, 1, 14, 2, 18, tzinfo=UTC)
    still = next(match for match in others if match["path"].endswith("still.jpg"))
    assert still.keys() == {"path", "score", "number", "fits", "misfits", "taken", "time_source", "camera", "box"}
    assert datetime.fromisoformat(still["taken"]) == datetime(2026, 3, 2, 8, tzinfo=UTC)
    every = [
        match for match in found(tbps, like="photo.png", every_sighting=True) if match.get("track") == first["track"]
    ]
    assert len(every) == 3 and every[0] == first and len(found(tbps, "red", top_k=4)) == 4
    assert f"#{first['number']} " in tbps("search", "index", like="photo.png", top_k=1).out


def test_filters_apply_before_ranking(indexed, tbps, refused):
    seen = partial(people, Index("index"))
    assert seen(within="gate") == seen(within=Path("clips/gate/a.mp4").resolve()) == ["blue", "green", "red"]
    assert seen(within="yard\\") == seen(after="2026-03-02T00:00Z") == ["blue", "white"]
    assert seen(within="gate", after="2026-03-01 14:02:16+00:00") == ["green"]
    # No sighting lies within this tenth of a second, but two tracks span it.
    assert seen(after="2026-03-01T14:02:12.2Z", before="2026-03-01T14:02:12.3Z") == ["blue", "red"]
    assert len(found(tbps, "red", within="yard", top_k=2)) == 2
    assert "passes the filters" in tbps("search", "index", "red", within="gate 2").err
    assert "Did you mean yard" in refused("search", "index", "red", within="yart")
    assert "year first" in refused("search", "index", "red", after="01/03/2026")
    assert "not earlier" in refused("search", "index", "red", after="2026-03-02", before="2026-03-01")


def test_later_runs_need_only_the_folder_and_decode_nothing_twice(indexed, tbps, refused, blobs, clips):
    before, blobs.seen = found(tbps, "red"), 0
    os.utime("clips/gate/a.mp4")
    assert "0 files scanned with 0 people or tracks, 3 unchanged" in tbps("index", clips, out="index").out
    assert not blobs.seen and found(tbps, "red") == before
    write_video("clips/gate/a.mp4", who=["green"])
    assert "1 files scanned with 1 people" in tbps("index", "clips/gate/a.mp4", out="index").out
    index = Index("index")
    assert people(index) == ["blue", "green", "white"]
    (new,) = found(tbps, "red", within="gate")
    assert new["number"] > max(match["number"] for match in before)
    assert Path("index/embedding.f32").stat().st_size == 11 * len(vectors_of(index, [index.match(new["number"])])[0])
    assert "made with --fps 2" in refused("index", clips, out="index", fps=5)


def test_a_folder_of_videos_needs_no_flags(clips, tbps, models, monkeypatch):
    monkeypatch.setattr("tbps.search.indexing.models.DEFAULT_BACKBONE", str(models / "siglip"))
    first = tbps("index", clips.rename("my clips"))
    assert "my clips.index: 3 files scanned" in first.out
    search = shlex.split(re.search("Next: tbps (.*), or", first.err)[1])
    assert "a.mp4" in tbps(*search).out
    again = tbps("index", "my clips/")
    assert "3 unchanged" in again.out and "Next" not in again.err


def test_only_the_default_model_has_the_narrower_size(clips, tbps, models, monkeypatch):
    monkeypatch.setattr("tbps.search.indexing.models.DEFAULT_BACKBONE", str(models / "siglip"))
    tbps("index", clips, out="default")
    tbps("index", clips, out="sized", image_size="64x32")
    tbps("index", clips, out="named", backbone=models / "siglip")
    sizes = [Index(name).model.image_size for name in ("default", "sized", "named")]
    assert sizes == [(224, 160), (64, 32), load_model(backbone=models / "siglip").image_size]
    assert "3 unchanged" in tbps("index", clips, out="default", backbone=models / "siglip").out


def test_among_more_pictures_videos_are_passed_over_with_a_hint(clips, tbps, refused, trained):
    model = {"model_path": trained("cmpm"), "out": "index"}
    for name in ("second.png", "third.png"):
        Image.new("RGB", (8, 16)).save(clips / name)
    assert "Add --detect" in refused("index", clips, **model, fps=1)
    assert "above 0" in refused("index", clips, **model, detect=True, fps="nan")
    assert "2 videos (--detect" in tbps("index", clips, **model).err
    assert "index of crops" in refused("index", clips, **model, detect=True)


def test_an_interruption_within_a_video_loses_little(indexed, tbps, trained, blobs, clips, monkeypatch):
    expected, whole = found(tbps, "red", every_sighting=True), blobs.seen
    shutil.rmtree("index")
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)
    blobs.seen, blobs.stop_after = 0, 21
    tbps("index", clips, detect=True, model_path=trained("cmpm"), out="index", status=130)
    assert people(within="gate") == ["blue", "red"]
    blobs.seen, blobs.stop_after = 0, None
    tbps("index", clips, out="index")
    resumed = found(tbps, "red", every_sighting=True)
    assert blobs.seen == whole - 18  # the last three frames had not settled
    resumed, expected = ({match["number"]: match for match in matches} for matches in (resumed, expected))
    assert resumed == {n: match | {"score": pytest.approx(match["score"], abs=0.01)} for n, match in expected.items()}


def test_damaged_videos_are_listed_and_stop_nothing(clips, trained):
    whole = write_video("whole.avi", codec="mjpeg").read_bytes()
    (clips / os.fsdecode(b"\xe9half.avi")).write_bytes(whole[: len(whole) * 6 // 10])
    (clips / "cut.mp4").write_bytes(Path("clips/gate/a.mp4").read_bytes()[:3000])
    (clips / "empty.MOV").touch()
    for _ in range(2):
        changes = Indexer(clips, Path("index"), detect=True, settings={"model_path": trained("cmpm")}).prepare().run()
        for text, message in zip(
            ("cut.mp4", "empty.MOV", "half.avi was read only in part"), changes.unreadable, strict=True
        ):
            assert text in message
    assert people(within=os.fsdecode(b"\xe9half.avi")) == ["blue", "red"]


def test_results_go_to_a_table_and_a_sheet(indexed, tbps):
    matches = found(tbps, "=red", csv="found.csv", sheet="found.png", top_k=5)
    rows = list(csv.DictReader(Path("found.csv").read_text().splitlines()))
    assert [(row["query"], int(row["number"]), row["taken"], int(row["left"])) for row in rows] == [
        ("'=red", match["number"], match["taken"], match["box"][0]) for match in matches
    ]
    with Image.open("found.png") as sheet:
        shown = [colour_of(sheet.crop((8 + 158 * n, 32, 88 + 158 * n, 256))) for n in range(5)]
    index = Index("index")
    assert shown == [colour_of(index.picture(match["number"])) for match in matches]


def test_a_forgotten_track_is_gone_for_good(indexed, tbps, refused, clips):
    shutil.copy("clips/gate/a.mp4", "clips/gate/copy.mp4")
    tbps("index", clips, out="index")
    index = Index("index")
    red = [m for m in index.search("red", 99, every_sighting=True) if colour_of(index.picture(m)) == "red"]
    vectors = vectors_of(index, red)
    assert "no match 99" in refused("forget", "index", red[0].number, 99) and "red" in people()
    assert "erased 6 items" in tbps("forget", "index", red[0].number).out
    assert not any(vector in everything_in("index") for vector in vectors)
    write_video("clips/gate/a.mp4", np.arange(130) / 10)  # as a recording that has gone on
    Path("clips/gate/copy.mp4").rename("clips/moved.mp4")
    tbps("index", clips, out="index")
    assert people() == ["blue", "blue", "blue", "green", "green", "white"]


def test_a_forgotten_track_stays_out_when_its_renamed_recording_goes_on(blobs, tbps, trained):
    whole = write_video("whole.ts", who=["red"], codec="mpeg2video", g="1").read_bytes()
    Path("clips").mkdir()
    Path("clips/a.ts").write_bytes(whole[: len(whole) // 5])
    detect = blobs.detect  # its confidence grows, so the longer track keeps other sightings
    blobs.detect = lambda pictures: [[(*row[:4], 0.8 + row[0] ** 2) for row in rows] for rows in detect(pictures)]
    tbps("index", "clips", detect=True, model_path=trained("cmpm"), out="index")
    tbps("forget", "index", 0)
    Path("clips/a.ts").rename("clips/b.ts").write_bytes(whole)
    assert "1 people who were forgotten" in tbps("index", "clips", out="index").err and people() == []


def test_a_file_whose_people_are_all_forgotten_loses_its_name(indexed, tbps, blobs, clips):
    tbps("forget", "index", "clips/gate", *(match["number"] for match in found(tbps, "red", within="yard")))
    blobs.seen = 0
    assert "2 files that were forgotten" in tbps("index", clips, out="index").err and not blobs.seen
    assert people() == [] and b"still.jpg" not in everything_in("index") and b"a.mp4" not in everything_in("index")
    with sqlite3.connect("index/catalogue.sqlite") as catalogue:
        assert catalogue.execute("SELECT name FROM files").fetchall() == [(b"gate 2/=empty.avi",)]


def test_the_commands_run_a_real_detector(tbps, trained):
    write_video("clips/a.mp4", np.arange(10) / 5)
    tbps("index", "clips", detect=True, detector=write_detector("detr"), model_path=trained("nafs"), out="index")
    os.utime("clips/a.mp4", (0, 1e9))
    Path("moved").mkdir()
    for name in ("clips", "detr", "index"):
        shutil.move(name, "moved")
    assert "1 unchanged" in tbps("index", "moved/clips", out="moved/index").out
    assert min(match.seen_from for match in Index("moved/index").search("red")).timestamp() == pytest.approx(
        1e9 - 2, abs=0.2
    )
