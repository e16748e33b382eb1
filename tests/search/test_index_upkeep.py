"""An index outlives its model and its files' names, and whoever was erased stays out."""

import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tbps import Index, forget, load_model
from tbps.footage.detection import Detection
from tbps.footage.scanning import scan_frames
from tbps.footage.tracking import WalkTracker
from tbps.footage.tracks import Mark
from tbps.search.indexing.adding import Adder, Changes
from tbps.search.records import About, Entry, File
from tbps.search.stores.folder_store import FolderStore
from tests import videos as footage
from tests.footage.test_recorders import remux
from tests.training.test_lost_work import full_disk
from tests.videos import Blobs, box_of, colour_of, everything_in, scene, scene_at, vectors_of, write_video

FIRST_SIX = np.arange(60) / 10  # seconds, in which red and blue pass


@pytest.fixture
def update(tbps, trained, blobs):
    """Indexes `clips`, as footage unless that is told otherwise."""
    return lambda **flags: tbps("index", "clips", **{"model_path": trained("cmpm"), "out": "index"} | flags)


@pytest.fixture
def crops(data, update):
    shutil.copytree(data / "imgs", "clips")
    update()
    return Index("index")


def people():
    index = Index("index")
    return sorted(colour_of(index.picture(match)) for match in index.search("a person", 99))


def forget_red():
    index = Index("index")
    forget("index", next(m.number for m in index.search("a person", 99) if colour_of(index.picture(m)) == "red"))


def by_number(index):
    return {match.number: (Path(match.path).name, match.box) for match in index.search("red", 99, every_sighting=True)}


def test_an_index_outlives_its_models_further_training_and_can_change_over(tbps, refused, demo, data):
    tbps("train", **demo, select_on="last")
    tbps("index", shutil.copytree(data / "imgs", "crops"), model_path="run", out="index")
    forget("index", 3)
    index = Index("index")
    before, old_vectors = index.search("red", 99), vectors_of(index, index.search("red", 99))
    tbps("train", **demo | {"num_epoches": 2}, select_on="last", resume=True)
    assert Index("index").search("red", 99) == before and "23 unchanged" in tbps("index", "crops", out="index").out
    assert "--new_model" in refused("index", "crops", model_path="run", out="index")
    assert "23 images encoded again" in tbps("index", "crops", out="index", new_model=True).out
    fresh = {m.path: m.score for m in Index.build("crops", "fresh", load_model("run")).search("red", 99)}
    after = index.search("red", 99)
    assert [match.score for match in after] == pytest.approx([fresh[match.path] for match in after], abs=1e-5)
    assert {(m.number, m.path) for m in after} == {(m.number, m.path) for m in before}
    assert not any(vector in everything_in("index") for vector in old_vectors)
    assert [path.name for path in Path("index").glob("model*")] == ["model.1"]


def test_a_new_model_detects_nobody_again_and_an_interruption_keeps_the_old(update, trained, blobs, monkeypatch):
    write_video("clips/a.mp4")
    update(detect=True)
    forget_red()
    before, blobs.seen, scores = by_number(Index("index")), 0, Index("index").search("red")
    with monkeypatch.context() as patch:
        patch.setattr("tbps.search.stores.catalogue.Catalogue.names_of_rows", lambda *_: signal_interrupt())
        update(model_path=trained("nafs"), new_model=True, status=130)
    assert Index("index").search("red") == scores and not list(Path("index").glob("*.1*"))
    update(model_path=trained("nafs"), new_model=True)
    assert by_number(Index("index")) == before and not blobs.seen and people() == ["blue", "green"]
    assert Index("index").model.rescores


def test_a_crop_that_was_saved_again_before_it_was_forgotten_goes_too(crops, update):
    picture = Image.open("clips/camera_1/00003.png")
    picture.save("clips/again.jpg", quality=85)
    picture.resize((2 * picture.width, 2 * picture.height)).save("clips/larger.png")
    update()
    assert forget("index", "camera_1/00003.png").files == ["again.jpg", "camera_1/00003.png", "larger.png"]
    update()
    assert len(crops) == 23


def test_a_named_model_gives_way_to_the_indexs_new_one(crops, update, trained):
    index = Index("index", model_path=trained("cmpm"))
    update(model_path=trained("nafs"), new_model=True)
    assert index.search("red") == Index("index").search("red")


def signal_interrupt():
    raise KeyboardInterrupt


def test_files_that_swap_names_or_move_keep_their_own_vectors_and_numbers(update, monkeypatch):
    Path("clips/one").mkdir(parents=True)
    for colour in ("red", "blue"):
        scene({colour: (0, 0, 20, 56)}).crop((0, 0, 20, 56)).save(f"clips/one/{colour}.bmp")
        os.utime(f"clips/one/{colour}.bmp", (1e9, 1e9))
    update()
    index = Index("index")
    before = {m.number: (m.score, colour_of(index.picture(m))) for m in index.search("red")}
    for old, new in (("red", "other"), ("blue", "red"), ("other", "blue")):
        Path(f"clips/one/{old}.bmp").rename(f"clips/one/{new}.bmp")
    with pytest.raises(ValueError, match="has changed"):
        index.picture(0)
    assert "0 images encoded, 2 unchanged" in update().out
    monkeypatch.setattr("tbps.search.indexing.updating.MANY_IMAGES", 1)
    Path("clips/one").rename("clips/two")
    assert "0 images encoded, 2 unchanged, 0 dropped" in update().out
    assert {m.number: (m.score, colour_of(index.picture(m))) for m in index.search("red")} == before


def test_a_renamed_camera_is_not_decoded_again(update, blobs):
    write_video("clips/cam1/a.mp4", FIRST_SIX)
    update(detect=True)
    before, blobs.seen = by_number(Index("index")), 0
    Path("clips/cam1").rename("clips/gate")
    update()
    assert by_number(Index("index")) == before and not blobs.seen and Index("index").search("red", within="gate")


COPIES = {
    "remuxed": lambda: remux("original.mp4", "clips/b.mkv"),
    "scaled": lambda: write_video("clips/b.mp4", FIRST_SIX, size=(480, 240)),
    "encoded again": lambda: write_video("clips/b.mp4", FIRST_SIX, codec="libx264", qmax="30"),
    "trimmed": lambda: write_video("clips/b.mp4", FIRST_SIX[:50], since=0.7),
    "grown": lambda: write_video("clips/b.mp4", np.arange(75) / 10),
}


@pytest.mark.parametrize("name", ["a.mp4", "renamed"])
@pytest.mark.parametrize("copy", COPIES)
def test_a_forgotten_track_stays_out_of_any_copy(copy, name, update):
    shutil.copy(write_video("clips/a.mp4", FIRST_SIX), "original.mp4")
    update(detect=True)
    forget_red()
    Path("clips/a.mp4").unlink()
    if name == "a.mp4":
        COPIES[copy]().rename("clips/a.mp4")
    else:
        COPIES[copy]()
    assert "1 people who were forgotten" in update().err and people() == ["blue"]


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize("copy", ["remuxed", "grown"])
def test_a_forgotten_video_stays_out_under_another_name(copy, is_indexed, update):
    write_video("clips/other.mp4", who=["green"])
    update(detect=True)
    shutil.copy(write_video("clips/a.mp4", FIRST_SIX), "original.mp4")
    if is_indexed:
        update()
    forget("index", "a.mp4")
    Path("clips/a.mp4").unlink()
    name = COPIES[copy]().name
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
        patch.setattr(FolderStore, "scrub", lambda _: signal_interrupt())
        if killed == "update":
            shutil.rmtree("clips/camera_1")
            update(status=130)
        else:
            tbps("forget", "index", "camera_1", status=130)
    assert all(vector in everything_in("index") for vector in vectors)
    tbps("search", "index", "red")
    assert not any(vector in everything_in("index") for vector in vectors)
    assert killed == "update" or "erased already" in tbps("forget", "index", "camera_1").out


def test_forget_on_a_full_disk_says_that_nobody_was_erased(crops, refused):
    before = crops.search("red", 99)
    with full_disk(100):
        assert "Nobody was erased" in refused("forget", "index", 3)
    assert Index("index").search("red", 99) == before


def test_the_catalogue_is_opened_by_its_path_as_a_windows_share_needs(crops, monkeypatch):
    original, opened = sqlite3.connect, []
    monkeypatch.setattr(sqlite3, "connect", lambda place, **more: opened.append(place) or original(place, **more))
    assert crops.search("red") and set(opened) == {Path("index/catalogue.sqlite")}


def test_frames_can_come_from_a_generator(trained):
    model, detection = load_model(trained("cmpm")), Detection(Blobs())
    store = FolderStore.create(Path("index"), About(str(Path.cwd()), model.record(), detection.record()))
    frames = ((scene_at(step / 2), Mark(step, step / 2)) for step in range(24))
    with store.changing():
        for tracks, _ in scan_frames(frames, detection.detector, WalkTracker(detection)):
            Adder(store, lambda: model, Changes()).add_tracks([Entry(File(b"live", 0, 0, 0, 0, 1e9, "frames"), tracks)])
    first, *others = Index("index", model).search(like=scene_at(9).crop(box_of("green", 9)))
    assert (first.start, first.end, first.seen_from.timestamp(), len(others)) == (8, 11, 1e9 + 8, 2)


def test_another_model_or_any_object_can_rerank(crops, trained):
    other, shortlist = load_model(trained("nafs")), crops.search("a red jacket", 8)
    scores = other.score(other.encode_texts(["a red jacket"]), other.encode_images([m.path for m in shortlist]))[0]
    found = Index("index", reranker=other, shortlist=8).search("a red jacket", 3)
    assert [match.number for match in found] == [shortlist[place].number for place in scores.topk(3).indices]
    assert [match.score for match in found] == pytest.approx(scores.topk(3).values.tolist(), abs=1e-4)

    class Brightest:
        shortlist = 99

        def rerank(self, candidates):
            return [len(candidates.sentence) * np.mean(picture) for picture in candidates.pictures]

    brightest = max(Path("clips").resolve().rglob("*.png"), key=lambda path: np.mean(Image.open(path)))
    assert Index("index", reranker=Brightest()).search("red")[0].path == str(brightest)
