"""Whoever was erased is gone from the disk, and stays out of later updates."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from tbps import Index, UserError, forget
from tbps.footage import scanning
from tbps.footage.video import read_frame
from tbps.search.indexing import adding, erasures
from tbps.search.records import ErasureRow
from tbps.search.stores.folder import FolderStore
from tests import videos as footage
from tests.disk import full_disk
from tests.videos import colour_of, everything_in, forget_red, people, remux, scene, scene_at, vectors_of, write_video

FIRST_SIX = np.arange(60) / 10  # seconds, in which red and blue pass


NAME = "gate/gate_20260301_140000.ts"


def test_a_crop_that_was_saved_again_before_it_was_forgotten_goes_too(crops, update):
    picture = Image.open("clips/camera_1/00003.png")
    picture.save("clips/again.jpg", quality=85)
    picture.resize((2 * picture.width, 2 * picture.height)).save("clips/larger.png")
    update()
    assert forget("index", "camera_1/00003.png").files == ["again.jpg", "camera_1/00003.png", "larger.png"]
    update()
    assert len(crops) == 23


def test_all_the_copies_of_a_forgotten_folders_crop_go_however_many_they_are(crops, update):
    picture = Image.open("clips/camera_1/00003.png")
    for quality in range(70, 95):
        picture.save(f"clips/{quality}.jpg", quality=quality)
    update()
    assert forget("index", "camera_1").items == 12 + 25
    assert {match.camera for match in crops.search("red", 99)} == {"camera_2"} and len(crops) == 12


COPIES = {
    "remuxed": lambda original, path: remux(original, path.with_suffix(".mkv")),
    "scaled": lambda _, path: write_video(path, FIRST_SIX, size=(480, 240)),
    "encoded again": lambda _, path: write_video(path, FIRST_SIX, codec="libx264", qmax="30"),
    "trimmed": lambda _, path: write_video(path, FIRST_SIX[:50], since=0.7),
    "grown": lambda _, path: write_video(path, np.arange(75) / 10),
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """One video, and each kind of copy of it."""
    original = write_video(tmp_path_factory.mktemp("videos") / "a.mp4", FIRST_SIX)
    copies = {kind: make(original, tmp_path_factory.mktemp("copy") / "b.mp4") for kind, make in COPIES.items()}
    return {"original": original, **copies}


@pytest.mark.parametrize("name", ["a.mp4", "renamed"])
@pytest.mark.parametrize("copy", COPIES)
def test_a_forgotten_track_stays_out_of_any_copy(copy, name, videos, update):
    shutil.copytree(videos["original"].parent, "clips")
    update(detect=True)
    forget_red()
    Path("clips/a.mp4").unlink()
    shutil.copy(videos[copy], "clips/a.mp4" if name == "a.mp4" else "clips")
    assert "1 people who were forgotten" in update().err and people() == ["blue"]


@pytest.mark.parametrize(("target", "left"), [("track", ["blue", "blue", "red"]), ("file", ["red"])])
def test_a_copy_that_was_indexed_earlier_goes_and_another_occasion_stays(target, left, videos, update, monkeypatch):
    shutil.copytree(videos["original"].parent, "clips")
    shutil.copy(videos["scaled"], "clips/copy.mp4")
    monkeypatch.setitem(footage.WALKERS, "red", (0, 5, 10, 50, 95))
    write_video("clips/another day.mp4", FIRST_SIX, who=["red"])
    update(detect=True)
    index = Index("index")
    red = next(m for m in index.search("red", within="a.mp4") if colour_of(index.picture(m)) == "red")
    assert forget("index", red.number if target == "track" else "a.mp4").files == ["a.mp4", "copy.mp4"]
    assert people() == left
    update()
    assert people() == left


def test_a_copy_with_the_bystander_painted_out_goes_and_a_darker_coat_on_the_same_path_stays(update, monkeypatch):
    write_video("clips/a.mp4", FIRST_SIX)
    write_video("clips/redacted.mp4", FIRST_SIX, who=["red"])
    with monkeypatch.context() as patch:
        patch.setitem(footage.COLOURS, "dark red", (190, 30, 30))
        patch.setitem(footage.WALKERS, "dark red", footage.WALKERS["red"])
        write_video("clips/someone else.mp4", FIRST_SIX, who=["dark red", "blue"])
    update(detect=True)
    index = Index("index")
    red = next(m for m in index.search("red", within="a.mp4") if colour_of(index.picture(m)) == "red")
    assert forget("index", red.number).files == ["a.mp4", "redacted.mp4"] and people() == ["blue", "blue", "red"]


def test_a_deleted_video_whose_size_changes_is_known_by_each_frames_own_size(videos, update):
    small = write_video("small.ts", FIRST_SIX[:52])
    large = write_video("large.ts", FIRST_SIX[:10], since=6, size=(640, 320))
    Path("clips").mkdir()
    Path("clips/a.ts").write_bytes(small.read_bytes() + large.read_bytes())
    update(detect=True)
    index = Index("index")
    red = next(match for match in index.search("red") if colour_of(index.picture(match)) == "red")
    Path("clips/a.ts").unlink()
    forget("index", red.number)
    shutil.copy(videos["scaled"], "clips/copy.mp4")
    update(drop_missing=True)
    assert people() == ["blue"]


def test_if_the_original_is_gone_an_identical_copy_stands_in_or_else_the_stored_hashes(videos, update, tbps):
    shutil.copytree(videos["original"].parent, "clips")
    shutil.copy("clips/a.mp4", "clips/identical.mp4")
    shutil.copy(videos["scaled"], "clips/scaled.mp4")
    update(detect=True)
    index = Index("index")
    numbers = {colour_of(index.picture(match)): match.number for match in index.search("red", within="a.mp4")}
    Path("clips/a.mp4").unlink()
    done = tbps("forget", "index", numbers["red"])
    assert "'a.mp4', 'identical.mp4', 'scaled.mp4'" in done.out and not done.err
    Path("clips/identical.mp4").unlink()
    done = tbps("forget", "index", numbers["blue"])
    assert "'a.mp4', 'identical.mp4', 'scaled.mp4'" in done.out and "a.mp4 is gone, so not every kind" in done.err


@pytest.mark.parametrize("target", ["track", "file", "period"])
@pytest.mark.parametrize("copy", ["scaled", "encoded again"])
def test_a_copy_stays_out_although_the_original_was_deleted_before_the_forget(copy, target, videos, update):
    film_days_ago("clips/a.mp4", 40)
    update(detect=True)
    index = Index("index")
    red = next(match for match in index.search("red") if colour_of(index.picture(match)) == "red")
    Path("clips/a.mp4").unlink()
    if target == "period":
        forget("index", before="30d", yes=True)
    else:
        forget("index", red.number if target == "track" else "a.mp4")
    shutil.copy(videos[copy], "clips/copy.mp4")
    update(drop_missing=True)
    assert people() == (["blue"] if target == "track" else [])


@pytest.mark.parametrize("by_number", [True, False])
def test_the_copies_of_a_deleted_crop_go_and_stay_out(by_number, crops, update, tbps):
    picture = Image.open("clips/camera_1/00003.png").copy()
    picture.save("clips/earlier.jpg", quality=85)
    update()
    number = crops.search("red", within="camera_1/00003.png")[0].number
    Path("clips/camera_1/00003.png").unlink()
    done = tbps("forget", "index", number if by_number else "camera_1/00003.png")
    assert "'camera_1/00003.png', 'earlier.jpg'" in done.out and not done.err
    picture.resize((70, 170)).save("clips/later.png")
    update()
    assert len(crops) == 23


@pytest.mark.parametrize("detect", [False, True])
def test_a_copy_goes_too_while_neither_file_can_be_read(detect, update):
    Path("clips").mkdir()
    picture = scene_at(1) if detect else scene({"red": (20, 4, 150, 88), "blue": (90, 40, 300, 150)})
    picture.save("clips/a.png")
    picture.save("clips/b.jpg", quality=95)
    scene({"green": (150, 4, 180, 88)}).save("clips/other.png")
    update(**{"detect": True} if detect else {})
    number = Index("index").search("red", within="a.png")[0].number
    Path("clips").rename("unmounted")
    assert forget("index", number) == (2, ["a.png", "b.jpg"])


def test_a_person_in_a_deleted_still_stays_out_of_its_copy(update):
    Path("clips").mkdir()
    scene_at(1).save("clips/a.png")
    update(detect=True)
    index = Index("index")
    red = next(match for match in index.search("red") if colour_of(index.picture(match)) == "red")
    Path("clips/a.png").unlink()
    forget("index", red.number)
    scene_at(1).resize((480, 240)).save("clips/b.jpg", quality=90)
    update()
    assert people() == ["blue"]


@pytest.mark.parametrize("target", ["track", "file"])
def test_any_second_of_a_forgotten_walk_stays_out(target, update):
    write_video("clips/a.mp4", FIRST_SIX, who=["red"])
    update(detect=True)
    forget_red() if target == "track" else forget("index", "a.mp4")
    for since in (0.2, 1.3, 2.1, 3.4, 4.1):
        write_video(f"clips/from {since} on.mp4", FIRST_SIX[:8], who=["red"], since=since)
    update()
    assert people() == []


def test_someone_who_walks_in_front_of_the_forgotten_stays(update, monkeypatch):
    monkeypatch.setitem(footage.WALKERS, "blue", (0, 5, 260, -50, 10))  # at second 2.5, blue hides red
    write_video("clips/a.mp4", FIRST_SIX)
    update(detect=True)
    forget_red()
    write_video("clips/b.mp4", FIRST_SIX, codec="libx264")
    update()
    assert people() == ["blue", "blue"]


def test_a_forgotten_video_does_not_hold_back_the_cameras_next_one(update, monkeypatch):
    write_video("clips/1.mp4", FIRST_SIX[:41], who=["red"])
    update(detect=True)
    forget("index", "1.mp4")
    monkeypatch.setitem(footage.WALKERS, "red", (0, 5, 210, 0, 10))  # they have sat down
    write_video("clips/2.mp4", FIRST_SIX)
    assert "Held back" not in update().err and people() == ["blue"]


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize("copy", ["remuxed", "grown"])
def test_a_forgotten_video_stays_out_under_another_name(copy, is_indexed, videos, update):
    write_video("clips/other.mp4", who=["green"])
    update(detect=True)
    shutil.copy(videos["original"], "clips")
    if is_indexed:
        update()
    forget("index", "a.mp4")
    Path("clips/a.mp4").unlink()
    name = Path(shutil.copy(videos[copy], "clips")).name
    for _ in range(2):
        assert f"{name}: it has frames of a video that was forgotten" in update().err and people() == ["green"]


def test_under_the_same_name_a_likeness_is_held_back_and_another_person_is_indexed(update, blobs, monkeypatch):
    write_video("clips/a.mp4", FIRST_SIX, who=["red"])
    update(detect=True)
    forget_red()
    monkeypatch.setitem(footage.WALKERS, "white", footage.WALKERS["red"])
    write_video("clips/a.mp4", FIRST_SIX, who=["white"])
    assert update().err.startswith("Next: ") and people() == ["white"]  # with no warning before that
    monkeypatch.setitem(footage.WALKERS, "red", (0, 5, 10, 50, 90))  # as after cutting off a part of the frame
    write_video("clips/a.mp4", FIRST_SIX, who=["red"])
    assert "Held back" in update().err and people() == []
    blobs.seen = 0
    assert "a.mp4: someone was forgotten" in update().err and not blobs.seen
    Path("clips/a.mp4").rename("clips/someone else.mp4")
    assert update().err.startswith("Next: ") and people() == ["red"]


def test_a_forgotten_person_stays_out_of_a_still_that_is_saved_again(update):
    Path("clips").mkdir()
    scene_at(1).save("clips/a.png")
    update(detect=True)
    forget_red()
    Path("clips/a.png").unlink()
    scene_at(1).resize((480, 240)).save("clips/b.jpg", quality=90)
    update()
    assert people() == ["blue"]


def test_a_still_that_may_show_a_forgotten_person_somewhere_else_is_held_back(update):
    Path("clips").mkdir()
    scene_at(1).save("clips/a.png")
    update(detect=True)
    forget_red()
    scene_at(4).save("clips/a.png")
    assert "1 held back" in update().out and not people()


def test_a_recording_that_grows_into_a_forgotten_one_goes(recording, update, monkeypatch):
    Path("clips/whole.ts").write_bytes(recording)
    update(detect=True)
    forget("index", "whole.ts")
    with monkeypatch.context() as patch:  # as if its first part had shown nobody who can be recognised
        patch.setattr(erasures.Screening, "__call__", lambda *arguments: [False] * len(arguments[-1]))
        Path("clips", NAME).write_bytes(recording[: len(recording) // 3])
        update()
    vectors = vectors_of(Index("index"), Index("index").search("a person", 99, every_sighting=True))
    Path("clips", NAME).write_bytes(recording)
    update()
    assert vectors and not len(Index("index")) and not any(vector in everything_in("index") for vector in vectors)


def test_a_still_that_is_forgotten_by_its_path_stays_out_as_a_jpeg(update):
    Path("clips").mkdir()
    (picture := scene({"white": (150, 4, 180, 88)})).save("clips/a.png")  # a plain figure has an unsteady hash
    update(detect=True)
    forget("index", "a.png")
    picture.save("clips/b.jpg")
    scene({"green": (150, 4, 180, 88)}).save("clips/someone else.jpg")
    update()
    assert people() == ["green"]


def test_a_forgotten_crop_stays_out_when_it_is_saved_again(crops, update):
    number = crops.search("red", within="camera_1/00001.png")[0].number
    forget("index", number, "camera_1/00002.png")
    for name in ("00001", "00002"):
        picture = Image.open(f"clips/camera_1/{name}.png")
        picture.save(f"clips/{name}.jpg")
        picture.resize((70, 170)).save(f"clips/{name} larger.png")
        picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(f"clips/{name} mirrored.png")
    picture = Image.open("clips/camera_1/00001.png")
    picture.crop((4, 9, 44, 120)).save("clips/camera_1/00001.png")
    done = update()
    assert "0 images encoded" in done.out and "7 files that were forgotten" in done.err
    assert "camera_1/00001.png: someone was forgotten" in done.err and len(crops) == 22


def test_a_forgotten_folder_keeps_out_what_was_not_indexed_yet(crops, update):
    for name, colour in (("early", "red"), ("late", "blue")):
        Image.new("RGB", (8, 16), colour).save(f"clips/camera_1/{name}.png")
        if name == "early":
            forget("index", "camera_1")
    Path("clips/camera_1/early.png").rename("clips/moved.png")
    Path("clips/camera_2/00001.png").rename("clips/camera_1/put here.png")
    assert "late.png: its folder was forgotten" in update().err and len(crops) == 11


@pytest.mark.parametrize("killed", ["update", "forget"])
def test_the_next_command_clears_what_a_kill_has_left(killed, crops, update, tbps, monkeypatch):
    vectors = vectors_of(crops, crops.search("red", 99, within="camera_1"))
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "scrub", Mock(side_effect=KeyboardInterrupt))
        if killed == "update":
            shutil.rmtree("clips/camera_1")
            update(status=130)
        else:
            tbps("forget", "index", "camera_1", status=130)
    assert all(vector in everything_in("index") for vector in vectors)
    tbps("search", "index", "red")
    assert not any(vector in everything_in("index") for vector in vectors)
    assert killed == "update" or "erased already" in tbps("forget", "index", "camera_1").out


@pytest.mark.parametrize("target", [[3], ["--before", "0h", "--yes"]])
def test_forget_on_a_full_disk_says_that_nobody_was_erased(target, crops, refused):
    before = crops.search("red", 99)
    with full_disk(100):
        assert "Nobody was erased" in refused("forget", "index", *target)
    assert Index("index").search("red", 99) == before


def states_in_index():
    """The stored trackers' open tracks."""
    files = list(FolderStore(Path("index")).files())
    progress = [json.loads(file.progress)["tracks"] for file in files if file.progress]
    return [track for state in progress + [json.loads(file.ending or "[]") for file in files] for track in state]


@pytest.mark.parametrize("target", ["track", "time"])
def test_after_a_forget_a_growing_recording_goes_on_where_it_was(target, recording, update, blobs):
    Path("clips", NAME).write_bytes(recording[: int(0.45 * len(recording))])
    update(detect=True)
    if target == "track":
        forget_red()
        assert sorted(track["colours"] is None for track in states_in_index()) == [False, False, True, True]
    else:
        forget("index", before="2026-03-01 14:00:00.2")
    numbers = []
    for ending, most_frames in ((b"", 13), (bytes(188), 5)):  # a whole scan shows the detector 19
        Path("clips", NAME).write_bytes(recording + ending)
        blobs.seen = 0
        update()
        assert blobs.seen <= most_frames
        numbers.append([match.number for match in FolderStore(Path("index")).sightings_in([NAME.encode()])][:3])
    assert numbers[0] == numbers[1]
    assert people() == (["blue", "green"] if target == "track" else ["blue", "green", "red"])


def test_an_interrupted_scan_loses_the_clothes_of_someone_who_is_forgotten(update, blobs, monkeypatch):
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)
    write_video("clips/gate_20260301_140000.ts", np.arange(10) / 10)
    update(detect=True)
    write_video("clips/gate_20260301_140001.ts", np.arange(60) / 10, since=1)
    blobs.seen, blobs.stop_after = 0, 6
    update(status=130)
    forget_red()
    assert sorted(track["colours"] is None for track in states_in_index()) == [False, False, True, True]
    blobs.stop_after = None
    update()
    assert people() == ["blue"]


def test_a_busy_update_gives_way_to_forget_and_goes_on(update, blobs, monkeypatch):
    write_video("clips/a.mp4", FIRST_SIX, who=["red"])
    update(detect=True)
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)
    monkeypatch.setattr("tbps.utils.directory.LOCK_SECONDS", 0)
    detect, forgets, was_done = blobs.detect, [], []

    def detect_beside_a_forget(pictures):
        if not forgets:
            forgets.append(other.submit(forget, "index", "a.mp4"))
            while not FolderStore(Path("index")).is_wanted() and not forgets[0].done():
                time.sleep(0.01)
        was_done.append(not FolderStore(Path("index")).files_named([b"a.mp4"]))
        return detect(pictures)

    monkeypatch.setitem(footage.WALKERS, "red", (0, 5, 10, 50, 95))
    write_video(Path("clips", NAME))
    monkeypatch.setattr(blobs, "detect", detect_beside_a_forget)
    with ThreadPoolExecutor(1) as other:
        assert "1 files scanned with 3 people" in update().out
    assert forgets[0].result().items == 3 and np.mean(was_done) > 0.5 and people() == ["blue", "green", "red"]


def test_forget_before_erases_the_earlier_people_for_good(recording, update, tbps, refused):
    Path("clips", NAME).write_bytes(recording)
    update(detect=True)
    index = Index("index")
    early = [match for match in index.search("a person", 99, every_sighting=True) if match.time < 6]
    vectors = vectors_of(index, early)
    assert f"erased {len(early)} items" in tbps("forget", "index", before="2026-03-01 14:00:06", yes=True).out
    assert not any(vector in everything_in("index") for vector in vectors)
    Path("clips/gate/gate_20260228_090000.ts").write_bytes(recording + bytes(188))
    Path("clips", NAME).write_bytes(recording + 2 * bytes(188))
    assert "from before the time" in update().err
    assert [colour_of(index.picture(match)) for match in index.search("a person")] == ["green"]
    assert "in the future" in refused("forget", "index", before="2999-01-01")
    assert "Say what to forget" in refused("forget", "index")
    days = (datetime.now() - datetime(2026, 3, 1)).days
    assert forget("index", before=f"{days + 2}d").items == 0 and forget("index", before="1 hour", yes=True).items == 3
    with pytest.raises(UserError, match="not a date"):
        forget("index", before="soon")


def film_days_ago(name, days, **options):
    os.utime(write_video(name, FIRST_SIX, **options), (time.time() - days * 86400,) * 2)


def test_erasing_most_needs_a_yes_except_daily_and_a_longer_period_undoes_it(update, refused, monkeypatch):
    film_days_ago("clips/old.mp4", 40, who=["green"], since=8)
    film_days_ago("clips/a.mp4", 5)
    update(detect=True)
    forget("index", before="30d")
    assert "would erase 6 of 6 items" in refused("forget", "index", before="3h") and people() == ["blue", "red"]
    forget("index", before="3h", yes=True)
    update()
    assert people() == []
    forget("index", before="5.5d")
    assert "1 files scanned" in update().out and people() == ["blue", "red"]
    assert forget("index", before="4.5d").items == 6  # as a day later


def test_neither_a_touch_nor_a_fresh_copy_escapes_the_retention_period(update, monkeypatch):
    film_days_ago("clips/a.mp4", 40)
    update(detect=True)
    Path("clips/a.mp4").touch()
    update()
    assert forget("index", before="30d", yes=True).items == 6
    Path("clips/a.mp4").unlink()
    write_video("clips/copy.mp4", FIRST_SIX, codec="libx264")
    write_video(f"clips/gate_{datetime.now():%Y%m%d_%H%M%S}.mp4", FIRST_SIX, who=["red"])  # it states its time
    assert "2 people who were forgotten" in update().err and people() == ["red"]


def test_a_touched_file_that_a_longer_period_lets_in_again_keeps_its_age(update, tbps, monkeypatch):
    film_days_ago("clips/a.mp4", 40, who=["red"])
    update(detect=True)
    forget("index", before="30d", yes=True)
    Path("clips/a.mp4").touch()
    update()
    forget("index", before="50d")
    with monkeypatch.context() as patch:
        patch.setattr(adding, "scan_video", Mock(side_effect=KeyboardInterrupt))
        tbps("index", "clips", out="index", status=130)
    update()
    assert people() == ["red"] and forget("index", before="35d", yes=True).items == 3


def test_a_clock_flag_moves_a_touched_files_time_by_just_its_offset(update):
    film_days_ago("clips/gate/a.mp4", 40, who=["red"])
    update(detect=True)
    (first,) = FolderStore(Path("index")).files()
    for flags, offset in (({"time_zone": "UTC"}, 0), ({"clock_offset": 90}, 90), ({"clock_offset": "gate=-5"}, -5)):
        Path("clips/gate/a.mp4").touch()
        update(**flags)
        assert [file.taken - first.taken for file in FolderStore(Path("index")).files()] == [
            pytest.approx(offset, 0, 0.1)
        ]


@pytest.mark.parametrize("name", ["a.mp4", "a.png"])
def test_an_identical_copy_of_any_expired_file_is_as_old_as_that(name, update, monkeypatch):
    monkeypatch.setattr("tbps.search.indexing.forgetting.RECOGNISED_EXPIRED", 0)
    path = write_video("clips/a.mp4", FIRST_SIX)
    if name == "a.png":
        path.unlink(), scene_at(1).save(path := Path("clips/a.png"))
    os.utime(path, (time.time() - 40 * 86400,) * 2)
    update()
    assert forget("index", before="30d", yes=True).items
    shutil.copy(path, f"clips/copy of {name}")
    assert "from before the time" in update().err and people() == []


def test_a_corrected_clock_brings_back_footage_whose_time_is_a_guess(update):
    film_days_ago("clips/a.mp4", 40)
    update(detect=True)
    forget("index", before="30d", yes=True)
    update(clock_offset=39 * 86400)
    assert people() == ["blue", "red"]


@pytest.mark.parametrize("numbers", [("01", "02"), ("02", "02"), ("02_0005", "02_0006")])
def test_a_forgotten_walk_stays_out_of_the_next_file_whatever_its_number_means(numbers, update):
    if numbers[0].startswith("02"):  # a channel, and not a counter
        write_video(f"clips/2026-03-01_14-00-00_01{numbers[0][2:]}.mp4", FIRST_SIX[:30], who=["blue"])
    write_video(f"clips/2026-03-01_14-00-00_{numbers[0]}.mp4", FIRST_SIX[:30], who=["red"])
    update(detect=True)
    forget_red()
    write_video(f"clips/2026-03-01_14-00-03_{numbers[1]}.mp4", FIRST_SIX[:30], who=["red"], since=3)
    assert "1 people who were forgotten" in update().err


@pytest.mark.parametrize("removal", ["deleted", "forgotten", "expired"])
def test_a_forgotten_walk_stays_out_of_the_next_file_after_its_own_has_gone(removal, update):
    write_video("clips/gate_20260301_150000.mp4", FIRST_SIX[:10], who=[])
    first = write_video("clips/gate_20260301_140000.mp4", FIRST_SIX[:30])
    update(detect=True)
    forget_red()
    if removal == "deleted":
        first.unlink()
        update()
    elif removal == "forgotten":
        forget("index", first)
    else:
        forget("index", before="2026-03-01 14:00:04", yes=True)
    write_video("clips/gate_20260301_140003.mp4", FIRST_SIX[:30], since=3)
    assert "1 people who were forgotten" in update().err
    assert people() == ["blue"]


def test_a_deleted_files_forgotten_walk_keeps_nobody_out_of_another_channel(update, monkeypatch):
    first = write_video("clips/2026-03-01_14-00-00_01.mp4", FIRST_SIX[:30], who=["red"])
    write_video("clips/2026-03-01_14-00-00_02.mp4", FIRST_SIX[:30], who=[])
    update(detect=True)
    forget_red()
    first.unlink()
    monkeypatch.setitem(footage.WALKERS, "blue", footage.WALKERS["red"])
    for channel, name in (("01", "red"), ("02", "blue")):
        write_video(f"clips/2026-03-01_14-00-03_{channel}.mp4", FIRST_SIX[:30], who=[name], since=3)
    update()
    assert people() == ["blue"]


def test_a_forgotten_walk_that_expired_and_came_back_keeps_no_companion_out(update, monkeypatch):
    write_video("clips/gate_20260301_150000.mp4", FIRST_SIX[:10], who=[])
    write_video("clips/gate_20260301_140000.mp4", FIRST_SIX[:30], who=["red", "blue"])
    update(detect=True)
    forget_red()
    forget("index", before="2026-03-01 14:00:04", yes=True)
    forget("index", before="2026-01-01")
    update()
    start, end, left, *rest = footage.WALKERS["red"]
    monkeypatch.setitem(footage.WALKERS, "green", (start, end, left - 30, *rest))
    write_video("clips/gate_20260301_140003.mp4", FIRST_SIX[:30], who=["red", "green"], since=3)
    update()
    assert people() == ["blue", "green"]


def test_a_forgotten_walk_stays_out_where_a_folder_numbers_the_channel(update):
    write_video("clips/2026-03-01/01/14-00-00.mp4", FIRST_SIX[:30], who=[])
    write_video("clips/2026-03-01/02/14-00-00.mp4", FIRST_SIX[:30], who=["red"])
    update(detect=True)
    forget_red()
    write_video("clips/2026-03-01/02/14-00-03.mp4", FIRST_SIX[:30], who=["red"], since=3)
    assert "1 people who were forgotten" in update().err


def test_a_track_does_not_go_on_in_another_channel_that_was_empty(update):
    write_video("clips/2026-03-01_14-00-00_01.mp4", FIRST_SIX[:30], who=["red"])
    write_video("clips/2026-03-01_14-00-00_02.mp4", FIRST_SIX[:30], who=[])
    write_video("clips/2026-03-01_14-00-03_02.mp4", FIRST_SIX[:30], who=["red"], since=3)
    update(detect=True)
    assert people() == ["red", "red"]


def test_a_walk_across_the_cut_off_goes_on_in_the_next_file(update):
    write_video("clips/gate_20260301_150000.mp4", FIRST_SIX[:10], who=[])
    update(detect=True)
    forget("index", before="2026-03-01 14:00:03")
    for since in (0, 3):
        write_video(f"clips/gate_20260301_14000{since}.mp4", FIRST_SIX[:30], since=since)
    update()
    assert people() == ["blue", "red"]


def test_a_longer_period_brings_back_those_who_expired_before_the_last_person_was_forgotten(update):
    write_video("clips/gate_20260301_140000.mp4", np.arange(130) / 10, who=["red", "green"])
    update(detect=True)
    forget("index", before="2026-03-01 14:00:07", yes=True)
    forget("index", Index("index").search("a person")[0].number)
    forget("index", before="2026-01-01")
    update()
    assert people() == ["red"]


@pytest.mark.parametrize("mend", ["offset", "name"])
def test_a_camera_whose_clock_was_reset_is_named_and_is_indexed_once_that_is_mended(mend, update):
    write_video("clips/yard/a.mp4", FIRST_SIX, who=["blue"])
    update(detect=True)
    forget("index", before="30d")
    path = write_video("clips/gate/gate_20000101_000000.mp4", FIRST_SIX, who=["red"])
    assert "(dated 2000-01 by gate; see --clock_offset)" in update().err and people() == ["blue"]
    if mend == "name":
        path.rename(path.with_name(f"gate_{datetime.now():%Y%m%d_%H%M%S}.mp4"))
    flags = {"clock_offset": f"gate={time.time() - datetime(2000, 1, 1).timestamp()}"} if mend == "offset" else {}
    assert "1 files scanned with 1 people or tracks, 1 unchanged" in update(**flags).out and people() == ["blue", "red"]


def test_only_its_owner_can_read_an_index_unless_a_group_is_let_in(crops, update):
    def permissions():
        return {path.stat().st_mode & 0o077 for path in (Path("index"), *Path("index").iterdir())}

    assert permissions() == {0}
    for mode, expected in ((0o755, {0}), (0o750, {0o050})):
        for path in (Path("index"), *Path("index").iterdir()):
            path.chmod(mode)
        update()
        assert permissions() == expected


def test_forget_before_also_keeps_old_crops_out(data, trained, tmp_path):
    (tmp_path / "crops").mkdir()
    for age, image in enumerate(sorted(data.rglob("*.png"))[:4]):
        (copy := tmp_path / "crops" / f"{age}.png").write_bytes(image.read_bytes())
        os.utime(copy, (time.time() - age * 86400,) * 2)
    Path("crops/3.png").rename("late.png")
    Index.build("crops", "index", model_path=trained("cmpm"))
    assert forget("index", before="36h") == (1, ["2.png"])
    Path("late.png").rename("crops/3.png")
    assert sorted(Path(match.path).name for match in Index.build("crops", "index").search("a person")) == [
        "0.png",
        "1.png",
    ]


def test_a_still_from_a_forgotten_video_is_held_back(update):
    write_video("clips/a.mp4", FIRST_SIX)
    update(detect=True)
    frame = read_frame(Path("clips/a.mp4"), Index("index").match(0).sighting.frame_ref)
    forget("index", "a.mp4")
    frame.save("clips/still.png")
    assert "still.png: it has frames of a video that was forgotten" in update().err and people() == []


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (erasures.ErasedFile, ErasureRow(name=1, content=2, whole_file=True)),
        (erasures.ErasedFile, ErasureRow(content=2, whole_file=True)),
        (erasures.ErasedCrop, ErasureRow(name=1, content=2, whole_file=True, number=0, person=0)),
        (erasures.ErasedCrop, ErasureRow(name=1, content=2, pixels=0, whole_file=True)),
        (erasures.ErasedCrop, ErasureRow(look=bytes(32), whole_file=True)),
        (erasures.ErasedFrame, ErasureRow(pixels=3, frame=0, whole_file=True)),
        (erasures.ErasedBox, ErasureRow(1, 2, 3, 0, [0, 0, 4, 8], number=5, person=4)),
        (erasures.ErasedBox, ErasureRow(content=2, box=[0, 0, 4, 8])),
        (erasures.ErasedAppearance, ErasureRow(1, 2, 3, None, [0, 0, 4, 8], [0, 0, 0.5, 1], bytes(32), person=4)),
        (
            erasures.ErasedAppearance,
            ErasureRow(None, None, 3, 0, [0, 0, 4, 8], [0, 0, 0.5, 1], bytes(32), whole_file=True),
        ),
    ],
)
def test_each_stored_row_is_one_kind_of_erasure_and_is_stored_again_unchanged(kind, row):
    erasure = erasures.from_row(row)
    assert type(erasure) is kind and erasures.to_row(erasure) == row
