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
from PIL import Image

from tbps import Index, UserError, load_model
from tbps.search.stores.folder_store import FolderStore
from tests.videos import everything_in, vectors_of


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
