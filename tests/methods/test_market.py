"""Market-1501's reader, its two protocols against slow and obvious versions, and the method that learns from it."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tbps import Index, export_model, load_model
from tbps.datasets import market as reader
from tbps.datasets.annotations import load_annotations
from tbps.datasets.loaders import EpochSampler
from tbps.datasets.sentences import fixed_sentence, invented_sentence, training_sentence
from tbps.datasets.words import ATTRIBUTES
from tbps.training.sweep import sweep
from tests import tiny
from tests.helpers import ROOT, metrics
from tests.market import write_labels, write_market

SOMEONE = {name: values[1] for name, values in ATTRIBUTES.items()} | {"hat": "no", "bag": "no"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released") / "Market-1501-v15.09.15"
    return folder, write_market(folder)


@pytest.fixture
def copy(released):
    return Path(shutil.copytree(released[0], "copy")).absolute()


@pytest.fixture
def model(models):
    return {"backbone": models / "clip", "image_size": "64x32"}


def scored(tbps, **flags):
    tbps("test", **flags, json="result.json")
    return json.loads(Path("result.json").read_text())


def slow_metrics(rankings):
    """Each ranking is a list of (score, is a hit)."""
    rows = []
    for ranking in rankings:
        ranks = [rank for rank, (_, hit) in enumerate(sorted(ranking, key=lambda x: (-x[0], x[1])), 1) if hit]
        if ranks:
            precision = np.mean([found / rank for found, rank in enumerate(ranks, 1)])
            rows.append([ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, precision, len(ranks) / ranks[-1]])
    return pytest.approx(dict(zip(("rank1", "rank5", "rank10", "mAP", "mINP"), 100 * np.mean(rows, 0), strict=True)))


def vectors_of(encoder, paths):
    return dict(zip(paths, encoder.encode_images(paths)["embedding"], strict=True))


def person(path):
    return int(path.name.split("_")[0])


def camera(path):
    return path.name.split("_")[1][:2]


def test_both_protocols_equal_their_obvious_versions(released, model, tbps):
    folder, labels = released
    result, encoder = scored(tbps, **model, image_dir=folder), load_model(**model)
    queries, gallery = (sorted((folder / part).glob("*.jpg")) for part in ("query", "bounding_box_test"))
    vectors = vectors_of(encoder, queries + gallery)

    attributes = reader.read_attributes(folder / "market_attribute.mat")["test"]
    rankings = {}  # by the whole vector of 27 labels
    for number, category in labels["test"].items():
        text = encoder.encode_texts(fixed_sentence(attributes[str(number)]))["embedding"][0]
        rankings[str(category)] = [
            (float(text @ vector), labels["test"][person(path)] == category)
            for path, vector in vectors.items()
            if person(path) > 0
        ]
    seen = rankings.keys() & set(map(str, labels["train"].values()))
    assert result["t2i"] == slow_metrics(rankings.values())
    assert result["t2i_seen"] == slow_metrics(rankings[category] for category in seen)
    assert result["t2i_unseen"] == slow_metrics(rankings[category] for category in rankings.keys() - seen)

    assert result["i2i"] == slow_metrics(
        [
            (float(vectors[query] @ vectors[path]), person(path) == person(query))
            for path in gallery
            if person(path) != -1 and (person(path), camera(path)) != (person(query), camera(query))
        ]
        for query in queries
    )
    assert (result["captions"], result["images"], result["photo_gallery"]) == (7, 49, 41)
    assert result["queries"] == {"t2i_seen": 1, "t2i_unseen": 6, "i2i": 16}


def test_held_out_people_are_searched_across_cameras(released, models, data, tbps):
    tbps("train", **tiny.flags_for("attributes", models, data, image_dir=released[0], checkpoint_dir="run"))
    splits = json.loads(Path("run/splits.json").read_text())
    vectors = vectors_of(load_model("run/last.pth.tar"), [released[0] / path for path in splits])
    assert set(splits.values()) == {"val"} and all(path.parent.name == "bounding_box_train" for path in vectors)
    assert metrics(Path("run"))[-1]["val"]["i2i"] == slow_metrics(
        [
            (float(vectors[query] @ vector), person(path) == person(query))
            for path, vector in vectors.items()
            if (person(path), camera(path)) != (person(query), camera(query))
        ]
        for query in vectors
    )


def test_in_another_set_each_photo_is_searched_among_all_the_others(data, model, tbps):
    paths = sorted(data.glob("imgs/*/*.png"))[1:]  # the first person is left with one picture
    rows = [{"image": str(path), "id": path.stem, "caption": "a person"} for path in paths]
    Path("all.json").write_text(json.dumps(rows))
    result, vectors = scored(tbps, **model, image_dir=data, anno_dir="all.json"), vectors_of(load_model(**model), paths)
    assert result["i2i"] == slow_metrics(
        [(float(vectors[query] @ vectors[path]), path.stem == query.stem) for path in paths if path != query]
        for query in paths
    )
    assert result["queries"] == {"i2i": 22}
    Path("all.json").write_text(json.dumps([row | {"id": number} for number, row in enumerate(rows)]))
    assert "i2i" not in scored(tbps, **model, image_dir=data, anno_dir="all.json")


def test_labels_are_read_by_name(released):
    folder, labels = released
    found = reader.read_attributes(folder / "market_attribute.mat")
    assert found["test"]["15"] == found["train"]["1"]  # the same labels, with the fields in another order
    own = dict.fromkeys(labels["train"][1], 1) | {"age": 3, "up": 2, "clothes": 2, "handbag": 2, "downbrown": 2}
    write_labels("one.mat", {"train": {1: own, 2: own}, "test": {3: own, 4: own | {"gender": 2, "upred": 2}}})
    sentences = [fixed_sentence(one) for one in reader.read_attributes(Path("one.mat"))["test"].values()]
    rest = "short-sleeved top and brown long trousers, and has no backpack, no shoulder bag, a handbag and no hat."
    assert sentences == [
        f"an adult man with short hair wears a multicolored {rest}",
        f"an adult woman with short hair wears a red {rest}",
    ]


def test_each_change_of_an_attribute_changes_the_fixed_sentence():
    others = [SOMEONE | {name: value} for name, values in ATTRIBUTES.items() for value in values]
    assert len({fixed_sentence(other) for other in others}) == len({str(other) for other in others})


def test_training_sentences_vary_leave_things_out_and_stay_true():
    generator = random.Random(0)
    sentences = [training_sentence(SOMEONE, generator) for _ in range(200)]
    assert len(set(sentences)) > 190 and 50 < sum("hair" in sentence for sentence in sentences) < 190
    for untrue in (
        "short hair",
        "no backpack",
        "no handbag",
        "a hat",
        "a cap",
        "skirt",
        "black",
        "long sleeve",
        " man",
    ):
        assert not any(untrue in sentence for sentence in sentences), untrue
    for sentence, stated in (invented_sentence(generator) for _ in range(200)):
        assert ("no backpack" in sentence or "no rucksack" in sentence) == (stated.get("backpack") == "no")


def test_the_reader_practises_on_pronouns_that_give_the_gender():
    generator, meanings = random.Random(0), set()
    for sentence, stated in (invented_sentence(generator) for _ in range(2000)):
        found = re.findall(r"\b(?:he|his|she|her)\b", sentence)
        meanings |= {(pronoun, stated.get("gender"), stated.get("age")) for pronoun in found}
    assert meanings == {("he", "male", None), ("his", "male", None), ("she", "female", None), ("her", "female", None)}


@pytest.mark.parametrize("lost", ["query/0013*", "bounding_box_test/0000*", "bounding_box_test/0014*", "*train/0002*"])
def test_a_folder_that_lacks_one_picture_is_not_called_the_benchmark(lost, copy, model, tbps, monkeypatch):
    counts = {"bounding_box_train": (12, 48), "query": (8, 16), "bounding_box_test": (8, 33), "distractors": (1, 8)}
    monkeypatch.setattr(reader, "OFFICIAL", counts)
    next(copy.glob("bounding_box_test/-1*")).unlink()  # junk is never scored
    assert scored(tbps, **model, image_dir=copy)["tested_on"] == "Market-1501"
    assert load_annotations(str(copy)).title("val") == "Market-1501 (unofficial)"  # the benchmark has no such split
    assert "0 faults, 0 warnings" in tbps("check", image_dir=copy, backbone=model["backbone"]).out
    next(copy.glob(lost)).unlink()
    assert scored(tbps, **model, image_dir=copy)["tested_on"] == "Market-1501 (unofficial)"
    assert "not the whole of Market-1501" in tbps("check", image_dir=copy, backbone=model["backbone"]).out


def test_the_labels_and_the_folder_are_found_where_users_put_them(released, copy):
    expected = list(load_annotations(str(released[0])).records)
    assert list(load_annotations(str(released[0].parent)).records) == expected
    Path("labels").mkdir()
    (copy / "market_attribute.mat").rename("labels/market_attribute.mat")
    for place in ("labels", "labels/market_attribute.mat"):
        assert list(load_annotations(str(copy), place).records) == expected
    for table in (copy / "mine.csv", copy / "annotations/mine.csv"):
        table.parent.mkdir(exist_ok=True)
        table.write_text(f"image,caption\n{expected[0].path},my own words\n")
        assert [record.captions for record in load_annotations(str(copy)).records] == [["my own words"]]
        table.unlink()


def test_missing_or_damaged_labels_are_named(released, copy, model, refused, data):
    def message():
        return refused("test", **model, image_dir=copy)

    file, labels = copy / "market_attribute.mat", released[1]
    whole = file.read_bytes()
    for content in (b"", whole[: len(whole) // 2], b"<!DOCTYPE html>" * 99):
        file.write_bytes(content)
        assert f"{file} is damaged" in message()
    for change, cause in (
        ({"age": 5}, "person 0001 has 5 for age"),
        ({"upred": 2, "upblue": 2}, "person 0001 has both up"),
    ):
        write_labels(file, labels | {"train": labels["train"] | {1: labels["train"][1] | change}})
        assert cause in message()
    write_labels(file, {"train": labels["train"]})
    assert "lacks the field 'test'" in message()
    write_labels(file, labels | {"test": {number: labels["test"][number] for number in range(14, 21)}})
    assert "no test person 0013" in message()
    file.unlink()
    assert f"there is no {file}" in message()
    assert "has no bounding_box_train" in refused("test", **model, image_dir=data, anno_dir=released[0] / file.name)


def test_a_damaged_distractor_stops_the_test(copy, model, refused):
    (broken := next(copy.glob("bounding_box_test/0000*"))).write_bytes(b"")
    assert broken.name in refused("test", **model, image_dir=copy)


def test_training_pictures_are_recognised_in_a_set_of_captions(trained, data, tbps):
    """CUHK-PEDES holds Market-1501's pictures under other paths."""
    run, folder = trained("attributes"), tiny.data_for("attributes", data)
    held_out = json.loads((run / "splits.json").read_text())
    Path("other/imgs/Market").mkdir(parents=True)
    rows = [
        {"file_path": f"Market/{Path(shutil.copy(path, 'other/imgs/Market')).name}", "id": person(path)}
        for path in folder.glob("bounding_box_train/*.jpg")
    ]
    Path("other/reid_raw.json").write_text(json.dumps([row | {"split": "test", "captions": ["a"]} for row in rows]))
    found = scored(tbps, model_path=run, image_dir="other")["seen_in_training"]
    assert found == {"images": len(rows) - len(held_out), "identities": 8}

    for path in list(Path("other/imgs/Market").iterdir()):  # other boxes in the same frames
        Image.open(path).rotate(90).save(path.with_name(path.name.replace("_00.", "_01.")))
    rows = [row | {"file_path": row["file_path"].replace("_00.", "_01."), "split": "test"} for row in rows]
    Path("other/reid_raw.json").write_text(json.dumps([row | {"captions": ["a"]} for row in rows]))
    assert scored(tbps, model_path=run, image_dir="other")["seen_in_training"] == found


def test_the_method_needs_attributes_and_all_its_losses(models, data, released, refused, tbps):
    flags = tiny.flags_for("attributes", models, data)
    assert "only Market-1501 has" in refused("train", **flags | {"image_dir": data})
    assert "only Market-1501 has" in refused("train", **flags, also_train_on=data)
    assert "the loss reading" in refused("train", **flags, losses="attributes,centre_nce")
    assert "Expected time" in tbps("train", **flags, dry_run=True).out
    mixed = tiny.flags_for("best", models, released[0], also_train_on=data, num_epoches=1, holdout=0.25)
    assert "categories of attributes" in tbps("train", **mixed).out


def test_the_balanced_sampler_visits_everyone_equally_often_and_goes_through_their_pictures():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 4], [1, 4, 8, 19]))
    batches = EpochSampler(labels, 4, 0, 2, balanced=True).batches
    assert Counter(labels[batches].flat) == dict.fromkeys([0, 1, 2, 4], 8)
    assert all(sorted(Counter(labels[batch]).values()) == [2, 2] for batch in batches)
    assert Counter(labels[np.unique(batches)]) == {0: 1, 1: 4, 2: 8, 4: 8}


@pytest.mark.slow
def test_the_method_learns_both_searches_and_exports(models, data, tbps):
    write_market(Path("many"), train=120, test=40)
    from_scratch = {"lr": 1e-3, "head_lr_factor": 5, "initial_share": 0, "patch_dropout": 0, "augment": ""}
    from_scratch |= {"frozen_layers": 0, "layer_decay": 1, "batch_size": 16, "num_epoches": 8, "temperature": 0.2}
    from_scratch |= {"training_scale": 1}  # only a pretrained tower carries over to another size
    flags = tiny.flags_for("attributes", models, data, image_dir="many", select_on="last", **from_scratch)
    generator = random.Random(0)
    words = {word for _ in range(500) for word in re.findall(r"\w+|\S", invented_sentence(generator)[0])}
    tiny.write_backbone("backbone", "siglip", sorted(words), positions=48)
    tbps("train", **flags | {"backbone": "backbone"}, checkpoint_dir="run")
    result = scored(tbps, model_path="run", image_dir="many", save_scores="scores.npy")
    assert result["t2i"]["rank1"] >= 10 * 100 / result["captions"] and result["i2i"]["rank1"] >= 10 * 100 / 40
    negated = [result["reading"][kind] for kind in ("negated_things", "negated_colours")]
    assert all(score["in_search"] > score["as_written"] for score in negated)

    export_model("run", "onnx", format="onnx")
    exported = scored(tbps, model_path="onnx", image_dir="many")
    for kind, score in result["reading"].items():
        assert exported["reading"][kind]["in_search"] == pytest.approx(score["in_search"], abs=0.01)
    assert all(exported[key] == pytest.approx(result[key], abs=0.1) for key in ("t2i", "t2i_unseen", "i2i"))
    theirs = scored(tbps, scores="scores.npy", image_dir="many")
    assert theirs["t2i_unseen"] == result["t2i_unseen"] and "i2i" not in theirs


def test_the_cosine_weight_changes_sentences_and_not_images(trained, data, tbps):
    result = scored(tbps, model_path=trained("attributes"), image_dir=data, cosine_weight=3)
    assert result["scored_with"]["cosine_weight"] == 3
    one, other = (load_model(trained("attributes"), cosine_weight=weight) for weight in (1, 100))
    assert one.fingerprint() == other.fingerprint()
    Index.build(data / "imgs", "index", other)
    assert Index("index").search("red") == Index("index", other).search("red") != Index("index", one).search("red")
    assert not torch.allclose(one.encode_texts("red")["embedding"], other.encode_texts("red")["embedding"])


def write_tiny_recipe(models):
    sizes = "image_size = '64x32'\nfrozen_layers = 1\nbatch_size = 8\nnum_epoches = 1"
    Path("tiny.toml").write_text(f"base = 'market'\nbackbone = '{models / 'siglip'}'\n{sizes}")


def test_a_sweep_gives_both_searches(released, models, tbps):
    write_tiny_recipe(models)
    Path("sweep.toml").write_text("recipe = 'tiny.toml'\nseeds = [0]\n[variants.market]\n")
    sweep("sweep.toml", "out", image_dir=released[0], in_process=True)
    assert "mAP by photo" in tbps("sweep", "sweep.toml", out="out", image_dir=released[0]).out
    (row,) = json.loads(tbps("compare", "out", split="test", format="json").out)
    result = json.loads(Path("out/market/seed_0/test.json").read_text())
    assert [row[key]["mAP"]["mean"] for key in ("scores", "photo_scores")] == [result[k]["mAP"] for k in ("t2i", "i2i")]


@pytest.mark.slow
def test_one_script_goes_from_the_folder_to_the_table_and_the_report(released, models, data):
    write_tiny_recipe(models)
    line = ["bash", ROOT / "scripts/market.sh", released[0], "--recipe", "tiny.toml", "--baselines"]
    done = subprocess.run(
        [*line, "--also_test_on", data], env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    table = Path("runs/market/table.md").read_text()
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()[2:]]
    assert table in done.stdout and len(rows) == 15
    for name in ("market", "plain", "untuned"):
        result = json.loads(Path(f"runs/market/{name}/test.json").read_text())
        (row,) = (row for row in rows if row[:3] == ["Market-1501 (unofficial)", "Photo", name])
        assert row[4] == f"{result['i2i']['mAP']:.2f}"  # too few people for an interval
        assert "unseen categories" in Path(f"runs/market/{name}/report.html").read_text()
