"""What a search finds, in which order, and what it warns of."""

import itertools
import json
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tbps import Index, UserError, load_model
from tbps.inference.pytorch import TorchEncoder


@pytest.fixture
def crops(data):
    return Path(shutil.copytree(data / "imgs", "crops"))


def found(tbps, text="a red jacket", **flags):
    return json.loads(tbps("search", "index", text, json=True, **{"top_k": 1000} | flags).out)


@pytest.mark.parametrize("method", ["cmpm", "nafs", "rde", "best"])
def test_search_gives_the_evaluators_order(method, tbps, trained, data, crops):
    records = [record | {"split": "test"} for record in json.loads((data / "reid_raw.json").read_text())]
    records[3]["captions"][1] = sentence = "Someone in a red jacket and blue trousers. They have dark hair."
    Path("all.json").write_text(json.dumps(records))
    tbps("test", model_path=trained(method), image_dir=data, anno_dir="all.json", save_scores="scores.npy")
    tbps("index", crops, model_path=trained(method), out="index")
    matches, scores = found(tbps, sentence, check_outfits=False), np.load("scores.npy")[7]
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
    with closing(sqlite3.connect("index/catalogue.sqlite")) as catalogue, catalogue:
        catalogue.execute("UPDATE about SET json = json_set(json, '$.format_version', 99)")
    assert "newer tbps" in refused("search", "index", "red")


def test_a_cut_query_warns_and_a_sheet_is_saved(tbps, trained, crops):
    tbps("index", crops, model_path=trained("cmpm"), out="index")
    done = tbps("search", "index", "red " * 150, json=True, top_k=12, sheet="sheet.png")
    assert "cut off" in done.err and len(json.loads(done.out)) == 12
    with Image.open("sheet.png") as sheet:
        assert sheet.width == 8 + 10 * 158 and sheet.height > 2 * 224


@pytest.mark.parametrize("method", ["best", "nafs"])
def test_examples_steer_a_search(method, trained, crops):
    index = Index.build(crops, "index", load_model(trained(method)))
    plain = index.search("a red jacket", 24)
    liked, photo = plain[12], plain[12].path
    assert tuple(index.search(like=liked)[0]) == (photo, pytest.approx(1, abs=1e-5), liked.number)
    by_number = index.search("a red jacket", 24, like=[liked.number])
    by_photo = index.search("a red jacket", 24, like=photo)
    assert [match.score for match in by_photo] == pytest.approx([match.score for match in by_number], abs=1e-3)
    orders = [[match.number for match in found] for found in (plain, by_number, index.search(like=liked, top_k=24))]
    assert orders[1].index(liked.number) < 12 and orders[0] != orders[1] != orders[2]
    without = [match.number for match in index.search("a red jacket", 24, unlike=plain[0])]
    assert sorted(without) == sorted(orders[0][1:]) and without != orders[0][1:]


def test_any_filter_gives_what_filtering_the_whole_ranking_gives(trained, crops):
    generator = np.random.default_rng(0)
    for path in sorted(crops.rglob("*.png")):
        (
            moved := crops / generator.choice(["a", "a/b", "a.b", "a0", "ab"]) / f"{path.parent.name}{path.name}"
        ).parent.mkdir(parents=True, exist_ok=True)
        os.utime(path.rename(moved), (0, 1e9 + generator.integers(10)))
    index = Index.build(crops, "index", load_model(trained("cmpm")))
    everything = index.search("red", 24)
    for within, after in itertools.product(["", "a", "a/b", "./ab/"], range(0, 10, 3)):
        when = datetime.fromtimestamp(1e9 + after, UTC)
        passing = [m for m in everything if Path(m.path).is_relative_to(crops.resolve() / within) and m.taken >= when]
        assert [m.number for m in index.search("red", 3, within=within, after=when)] == [m.number for m in passing[:3]]


def test_an_open_index_follows_a_rebuild_and_a_move(trained, crops):
    index = Index.build(crops, "index", load_model(trained("cmpm")))
    earlier = index.search("red", 24)
    shutil.rmtree("index")
    shutil.rmtree(crops / "camera_1")
    fresh = Index.build(crops, "index", load_model(trained("nafs")))
    assert [tuple(m) for m in index.search("red")] == [
        (p, pytest.approx(s, abs=1e-5), n) for p, s, n in fresh.search("red")
    ]
    with pytest.raises(UserError, match="no longer has it"):
        index.search(like=min(earlier, key=lambda match: match.number))
    Index.build(crops.rename("moved"), "index")
    assert Path(index.search("red")[0].path).is_file()


def test_a_search_says_what_is_amiss(tbps, refused, trained, models, crops):
    backbone = Path(shutil.copytree(models / "siglip", "backbone"))
    tbps("index", crops, backbone=backbone, out="index")
    assert not tbps("search", "index", "A red jacket, blue!", top_k=24).err
    assert "cannot guide it: veste, rouge." in tbps("search", "index", "a veste rouge").err
    (crops / "camera_1/00001.png").unlink()
    shutil.copy(crops / "camera_2/00002.png", crops / "camera_1/00002.png")
    os.utime(crops / "camera_1/00003.png")
    notices = tbps("search", "index", "red", top_k=24).err
    assert "00001.png is gone" in notices and "00002.png has changed" in notices and "00003" not in notices
    tbps("forget", "index", "camera_1", "camera_2")
    assert "index is empty" in tbps("search", "index", "red").err
    vocabulary = backbone / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"pink"', '"rose"'))
    assert "the tokenizer is not" in refused("search", "index", "red", backbone=backbone)


def test_a_search_hashes_the_weights_only_of_a_model_that_it_is_given(tbps, trained, data, monkeypatch):
    tbps("index", data / "imgs", model_path=trained("cmpm"), out="index")
    with monkeypatch.context() as patch:
        patch.setattr(TorchEncoder, "fingerprint", None)
        assert tbps("search", "index", "red").out
    changed = load_model(trained("cmpm"))
    with torch.no_grad():
        changed.model.text_projection.bias += 1
    with pytest.raises(ValueError, match="different model"):
        Index("index", changed)


def test_search_takes_a_file_of_queries(tbps, refused, trained, data):
    tbps("index", data / "imgs", model_path=trained("cmpm"), out="index")
    Path("q.txt").write_bytes("\ufeffa red jacket \r\n\r\nblue, shorts\r\n".encode())
    expected = [
        {"query": q, "matches": json.loads(tbps("search", "index", "--json", q).out)}
        for q in ("a red jacket", "blue, shorts")
    ]
    assert json.loads(tbps("search", "index", queries="q.txt", json=True).out) == expected
    assert "blue, shorts\n  1 " in tbps("search", "index", queries="q.txt").out
    assert "either" in refused("search", "index") and "either" in refused("search", "index", "red", queries="q.txt")
    Path("q.txt").write_text("red\n" + "x" * 3000)
    assert "line 2" in refused("search", "index", queries="q.txt")


@pytest.mark.slow
def test_a_large_model_answers_sentences_without_being_opened(tbps, trained, crops, monkeypatch):
    monkeypatch.setattr("tbps.search.indexing.models.LARGE_BYTES", 0)
    tbps("index", crops, model_path=trained("best"), out="index", precision="fp32")
    whole, photo = Index("index"), crops / "camera_1/00001.png"

    def assert_same(matches, expected):
        assert [match["path"] for match in matches] == [match.path for match in expected]
        assert [match["score"] for match in matches] == pytest.approx([match.score for match in expected], abs=1e-5)

    sentence = "a red jacket and blue trousers, no backpack"
    with monkeypatch.context() as patch:
        patch.setattr(TorchEncoder, "build", None)
        assert_same(found(tbps, sentence), whole.search(sentence, 1000))
        with_look_alikes = found(tbps, sentence, look_alikes=True)
    assert_same(with_look_alikes, Index("index", look_alikes=True).search(sentence, 1000))
    assert_same(found(tbps, sentence, like=photo), whole.search(sentence, 1000, like=photo))


def test_an_export_that_fails_is_neither_used_nor_tried_again(tbps, trained, crops, monkeypatch):
    def write_onnx(encoder, info, folder, **_):
        info.write(folder)
        raise UserError("The exported text features differ.")

    tbps("index", crops, model_path=trained("best"), out="index")
    expected = found(tbps)
    monkeypatch.setattr("tbps.search.indexing.models.LARGE_BYTES", 0)
    monkeypatch.setattr("tbps.inference.export_onnx.write_onnx", write_onnx)
    first, second = (tbps("search", "index", "a red jacket", json=True, top_k=1000) for _ in range(2))
    assert json.loads(first.out) == json.loads(second.out) == expected
    assert "features differ" in first.err and "only once" not in second.err
