"""Making and updating an index of crops, and forgetting some of them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tbps import Index, load_model
from tbps.search.stores.folder import FolderStore
from tests.videos import everything_in, vectors_of


@pytest.fixture
def crops(data):
    return Path(shutil.copytree(data / "imgs", "crops"))


def found(tbps, text="a red jacket", **flags):
    return json.loads(tbps("search", "index", text, json=True, **{"top_k": 1000} | flags).out)


def test_indexing_again_encodes_only_what_changed(tbps, models, crops):
    def index():
        return tbps("index", crops, backbone=models / "siglip", out="index")

    (crops / "camera_1/00001.png").rename(crops / os.fsdecode(b"odd \xff\n'name.PNG"))
    (crops / "notes.txt").write_text("passed over")
    (crops / "broken.JpG").write_text("not an image")
    first = index()
    assert "24 images encoded" in first.out and "broken.JpG" in first.err and "notes" not in first.err
    shutil.copy(crops / "camera_1/00002.png", crops / "new.png")
    shutil.copy(crops / "camera_1/00002.png", crops / "camera_1/00003.png")
    for name in ("00004.png", "00005.png", "00006.png"):
        (crops / "camera_1" / name).unlink()
    assert "2 images encoded, 20 unchanged, 3 dropped" in index().out
    updated = {match["path"]: match["score"] for match in found(tbps)}
    assert len(tbps("search", "index", "red", top_k=99).out.splitlines()) == 22
    shutil.rmtree("index")
    index()
    assert updated == pytest.approx({match["path"]: match["score"] for match in found(tbps)}, abs=0.01)


def test_an_interrupted_run_keeps_its_finished_batches(tbps, trained, crops, monkeypatch):
    original, calls = FolderStore.add, []

    def add(*arguments):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(original(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "add", add)
        tbps("index", crops, model_path=trained("cmpm"), out="index", status=130)
    with Path("index/embedding.f32").open("ab") as array:
        array.write(b"half a batch")
    assert "8 images encoded, 16 unchanged" in tbps("index", crops, model_path=trained("cmpm"), out="index").out
    assert len(found(tbps)) == 24


def test_an_index_moves_with_its_images_and_model(tbps, trained, data):
    shutil.copytree(data / "imgs", "old/crops")
    tbps("index", "old/crops", model_path=shutil.copy(trained("cmpm") / "last.pth.tar", "old"), out="old/index")
    shutil.move("old", "new")
    assert Path(Index("new/index").search("red")[0].path).is_file()


def test_a_forgotten_crop_leaves_no_trace_and_stays_out(tbps, refused, trained, crops):
    for name in ("secret one.png", "secret copy.png"):
        shutil.copy(crops / "camera_1/00001.png", crops / name)
    (crops / "camera_1/00001.png").unlink()
    (crops / "camera_1/00002.png").rename(crops / "secret two.png")
    index = Index.build(crops, "index", load_model(trained("nafs")))
    secrets = [match for match in index.search("red", 99) if "secret" in match.path]
    vectors = vectors_of(index, secrets)
    assert "holds no file" in refused("forget", "index", "nowhere.png")
    number = next(match.number for match in secrets if "two" in match.path)
    assert "erased 3 items" in tbps("forget", "index", "secret one.png", number).out
    (crops / "secret two.png").rename(crops / "secret renamed.png")
    Image.new("RGB", (8, 16)).save(crops / "secret one.png")
    Image.open(crops / "secret renamed.png").save(crops / "secret two.png", compress_level=0)
    assert "0 images encoded, 22 unchanged" in tbps("index", crops, out="index").out
    stored = everything_in("index")
    assert b"secret" not in stored and not any(vector in stored for vector in vectors) and len(index) == 22
    assert "no longer has it" in refused("search", "index", like=number)
    assert "erased already" in tbps("forget", "index", number).out
    Image.new("RGB", (8, 32)).save(crops / "secret two.png")  # a camera uses the name again
    assert "1 images encoded" in tbps("index", crops, out="index").out


def test_forget_refuses_what_could_mean_someone_else(refused, trained, crops, monkeypatch):
    shutil.copy(crops / "camera_2/00001.png", crops)
    (crops / "camera_2").rename(crops / "2")
    index = Index.build(crops, folder := Path("index").resolve(), load_model(trained("cmpm")))
    assert "both a number and a folder" in refused("forget", folder, 2)
    assert "holds no file" in refused("forget", folder, shutil.copy(crops / "00001.png", Path("photo.png").resolve()))
    monkeypatch.chdir(crops / "camera_1")
    assert "could mean" in refused("forget", folder, "./00001.png") and len(index) == 25
