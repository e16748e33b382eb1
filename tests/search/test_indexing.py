"""An index outlives its model and its files' names."""

import os
import shutil
import sqlite3
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from tbps import Index, forget, load_model
from tbps.footage.detection import Detection
from tbps.footage.scanning import scan_frames
from tbps.footage.tracking import Tracker
from tbps.footage.tracks import FrameRef
from tbps.search.indexing.adding import Adder, Changes
from tbps.search.records import File, IndexInfo
from tbps.search.stores.folder import FolderStore
from tests.videos import (
    Blobs,
    box_of,
    colour_of,
    everything_in,
    forget_red,
    people,
    scene,
    scene_at,
    vectors_of,
    write_video,
)

FIRST_SIX = np.arange(60) / 10  # seconds, in which red and blue pass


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
        patch.setattr(FolderStore, "_remove_files", Mock(side_effect=KeyboardInterrupt))
        update(model_path=trained("nafs"), new_model=True, status=130)
    assert Index("index").search("red") == scores and not list(Path("index").glob("*.1*"))
    update(model_path=trained("nafs"), new_model=True)
    assert by_number(Index("index")) == before and not blobs.seen and people() == ["blue", "green"]
    assert Index("index").model.rescores


def test_a_named_model_gives_way_to_the_indexs_new_one(crops, update, trained):
    index = Index("index", model_path=trained("cmpm"))
    update(model_path=trained("nafs"), new_model=True)
    assert index.search("red") == Index("index").search("red")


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
    monkeypatch.setattr("tbps.search.indexing.updating.MANY_LOST", 1)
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


def test_the_catalogue_is_opened_by_its_path_as_a_windows_share_needs(crops, monkeypatch):
    original, opened = sqlite3.connect, []
    monkeypatch.setattr(sqlite3, "connect", lambda place, **more: opened.append(place) or original(place, **more))
    assert crops.search("red") and set(opened) == {Path("index/catalogue.sqlite")}


def test_frames_can_come_from_a_generator(trained):
    model, detection = load_model(trained("cmpm")), Detection(Blobs())
    store = FolderStore.create(Path("index"), IndexInfo(str(Path.cwd()), model.record(), detection.record()))
    frames = ((scene_at(step / 2), FrameRef(step, step / 2)) for step in range(24))
    with store.changing():
        for tracks, _ in scan_frames(frames, detection.detector, Tracker(detection)):
            Adder(store, lambda: model, Changes()).add_tracks({File(b"live", 0, 0, 0, 0, 1e9, "frames"): tracks})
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
