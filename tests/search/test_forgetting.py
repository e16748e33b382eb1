"""Whoever was erased is gone from the disk, and stays out of later updates."""

import os
import shutil
import time
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from tbps import Index, UserError, forget
from tbps.footage.video import read_frame
from tbps.search.indexing import erasures
from tbps.search.records import ErasureRow
from tbps.search.stores.folder import FolderStore
from tests import videos as footage
from tests.disk import full_disk
from tests.videos import colour_of, everything_in, forget_red, people, remux, scene_at, vectors_of, write_video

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
    assert not update().err and people() == ["white"]
    monkeypatch.setitem(footage.WALKERS, "red", (0, 5, 10, 50, 90))  # as after cutting off a part of the frame
    write_video("clips/a.mp4", FIRST_SIX, who=["red"])
    assert "Held back" in update().err and people() == []
    blobs.seen = 0
    assert "a.mp4: someone was forgotten" in update().err and not blobs.seen
    Path("clips/a.mp4").rename("clips/someone else.mp4")
    assert not update().err and people() == ["red"]


def test_a_forgotten_person_stays_out_of_a_still_that_is_saved_again(update):
    Path("clips").mkdir()
    scene_at(1).save("clips/a.png")
    update(detect=True)
    forget_red()
    Path("clips/a.png").unlink()
    scene_at(1).resize((480, 240)).save("clips/b.jpg", quality=90)
    update()
    assert people() == ["blue"]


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


@pytest.mark.parametrize("target", [[3], ["--before", "0.001h"]])
def test_forget_on_a_full_disk_says_that_nobody_was_erased(target, crops, refused):
    before = crops.search("red", 99)
    with full_disk(100):
        assert "Nobody was erased" in refused("forget", "index", *target)
    assert Index("index").search("red", 99) == before


def test_someone_who_is_forgotten_stays_out_when_their_recording_grows(recording, update):
    Path("clips", NAME).write_bytes(recording[: len(recording) // 2])
    update(detect=True)
    index = Index("index")
    forget(
        "index", next(match.number for match in index.search("a person") if colour_of(index.picture(match)) == "red")
    )
    Path("clips", NAME).write_bytes(recording)
    update()
    assert sorted(colour_of(index.picture(match)) for match in index.search("a person")) == ["blue", "green"]


def test_forget_before_erases_the_earlier_people_for_good(recording, update, tbps, refused):
    Path("clips", NAME).write_bytes(recording)
    update(detect=True)
    index = Index("index")
    early = [match for match in index.search("a person", 99, every_sighting=True) if match.time < 6]
    vectors = vectors_of(index, early)
    assert f"erased {len(early)} items" in tbps("forget", "index", before="2026-03-01 14:00:06").out
    assert not any(vector in everything_in("index") for vector in vectors)
    Path("clips/gate/gate_20260228_090000.ts").write_bytes(recording + bytes(188))
    Path("clips", NAME).write_bytes(recording + 2 * bytes(188))
    assert "from before the time" in update().err
    assert [colour_of(index.picture(match)) for match in index.search("a person")] == ["green"]
    assert "in the future" in refused("forget", "index", before="2999-01-01")
    assert "Say what to forget" in refused("forget", "index")
    days = (datetime.now() - datetime(2026, 3, 1)).days
    assert forget("index", before=f"{days + 2}d").items == 0 and forget("index", before="1 hour").items == 3
    with pytest.raises(UserError, match="not a date"):
        forget("index", before="soon")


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
