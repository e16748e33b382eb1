import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tbps import Index, load_model
from tbps.search.store import Store


@pytest.fixture
def crops(data):
    return Path(shutil.copytree(data / "imgs", "crops"))


def found(tbps, text="a red jacket", **flags):
    return json.loads(tbps("search", "index", text, json=True, **{"top_k": 1000} | flags).out)


@pytest.mark.parametrize("method", ["cmpm", "nafs", "rde", "best"])
def test_search_gives_the_evaluators_order(method, tbps, trained, data, crops):
    records = [record | {"split": "test"} for record in json.loads((data / "reid_raw.json").read_text())]
    Path("all.json").write_text(json.dumps(records))
    tbps("test", model_path=trained(method), image_dir=data, anno_dir="all.json", save_scores="scores.npy")
    tbps("index", crops, model_path=trained(method), out="index")
    matches, scores = found(tbps, records[3]["captions"][1]), np.load("scores.npy")[7]
    assert [match["path"] for match in matches] == [
        str(crops.resolve() / records[i]["file_path"]) for i in np.argsort(-scores)
    ]
    assert [match["score"] for match in matches] == pytest.approx(np.sort(scores)[::-1], abs=1e-5)


def test_nafs_rescores_a_shortlist_by_the_global_score(trained, crops):
    model = load_model(trained("nafs"))
    paths = sorted(crops.resolve().rglob("*.png"))
    by_global = (model.encode_images(paths)["embedding"] @ model.encode_texts(["red"])["embedding"][0]).topk(4).indices
    everything = Index.build(crops, "index", model).search("red", 100)
    expected = [match.path for match in everything if Path(match.path) in [paths[i] for i in by_global]]
    assert [match.path for match in Index("index", shortlist=4).search("red", 3)] == expected[:3]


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
    original, calls = Store.add, []

    def add(*arguments):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(original(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(Store, "add", add)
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


def test_bad_input_gets_one_message(tbps, refused, trained, crops, data):
    model = {"model_path": shutil.copy(trained("cmpm") / "last.pth.tar", "model.pth.tar")}
    tbps("index", crops, **model, out="index")
    assert "different model" in refused("index", crops, model_path=trained("nafs"), out="index")
    assert "different model" in refused("index", crops, **model, image_size="96x32", out="index")
    assert "is the index of" in refused("index", data, **model, out="index")
    assert "not an index" in refused("index", crops, **model, out=crops)
    assert "not an index" in refused("search", crops, "red")
    assert "blank" in refused("search", "index", "  ")
    assert "limit" in refused("search", "index", "x" * 2001)
    assert "at least 1" in refused("search", "index", "red", top_k=0)
    Store(Path("index")).update_about({"format_version": 2})
    assert "newer tbps" in refused("search", "index", "red")


def test_a_cut_query_warns_and_a_sheet_is_saved(tbps, trained, crops):
    tbps("index", crops, model_path=trained("cmpm"), out="index")
    done = tbps("search", "index", "red " * 150, json=True, top_k=12, sheet="sheet.png")
    assert "cut off" in done.err and len(json.loads(done.out)) == 12
    with Image.open("sheet.png") as sheet:
        assert sheet.size == (1048, 512)
