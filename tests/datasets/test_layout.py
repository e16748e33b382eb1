"""Finding a data set's files, and the splits that it has or lacks."""

import json
import unicodedata
from pathlib import Path

import pytest

from tbps.datasets.images import load_image
from tbps.datasets.pedes import CuhkPedes
from tests.datasets.files import COCO, ONE_ROW, SPLIT, TWO_PEOPLE, csv_text, lay_out, read, rows_of, with_sample_images
from tests.helpers import load, metrics


def without_val(records):
    return [record | {"split": record["split"].replace("val", "train")} for record in records]


def by_split(records, pattern):
    return {pattern.format(s): [r for r in records if r["split"] == s] for s in ("train", "val", "test")}


LAYOUTS = {
    "CUHK-PEDES": lambda rs: {"reid_raw.json": [r | {"processed_tokens": [["a"]]} for r in rs], "caption_all.json": []},
    "ICFG-PEDES": lambda rs: {"ICFG_PEDES.json": without_val(rs)},
    "RSTPReid": lambda rs: {"data_captions.json": [{"img_path": r.pop("file_path"), **r} for r in rs]},
    "UFine6926": lambda rs: {
        "UFine6926_Annotations.json": [r | {"file_path": "images/" + r["file_path"]} for r in without_val(rs)]
    },
    "cmpm": lambda rs: by_split(rs, "{}_reid.json"),
    "rasa": lambda rs: by_split(rs, "processed_data/{}.json"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_needs_only_image_dir(name, tbps, demo, data, records):
    folder = with_sample_images(
        data, f"sets/{name}", LAYOUTS[name](records), "images" if name == "UFine6926" else "imgs"
    )
    log = tbps("train", **demo | {"image_dir": folder}).out
    official = name not in ("cmpm", "rasa")
    assert f"recognised as {name if official else 'your own data'}" in log and "  test: 2 identities, 4 images" in log
    first_of_test = load_image(data / "imgs/camera_1/00011.png")
    assert ("held out" in log) == (name in ("ICFG-PEDES", "UFine6926"))
    for place in (folder, next(folder.glob("im*")), *[folder.parent] * official):
        assert CuhkPedes(place, None, "test", 100).load(0).tobytes() == first_of_test.tobytes()
    tbps("test", model_path="run", image_dir=folder, split="val", json="val.json")
    assert json.loads(Path("val.json").read_text())["t2i"] == metrics(Path("run"))[0]["val"]["t2i"]
    tbps("test", model_path="run", image_dir=data, json="other.json")
    result = json.loads(Path("other.json").read_text())
    assert (result["trained_on"], result["tested_on"]) == (name, "people")


def test_selecting_the_last_epoch_or_on_test(tbps, demo, data, records):
    flags = demo | {
        "image_dir": with_sample_images(data, "set", {"ICFG-PEDES.json": without_val(records)}),
        "num_epoches": 2,
    }
    tbps("train", **flags, select_on="last")
    assert [(line["step"], line["val"]) for line in metrics(Path("run"))] == [(5, None), (10, None)]
    assert load("run/model_best/best_model.pth.tar")["epoch"] == 1
    shown = [tbps("train", **flags, select_on="test", overwrite=True).out, Path("run/report.html").read_text()]
    shown += [tbps("test", model_path="run", image_dir="set").out, tbps("compare", "run").out]
    assert all("SELECTED ON TEST" in text for text in shown)


def test_a_file_with_no_ids_and_no_splits(tbps, demo, data, records):
    rows = [row[1::-1] for row in rows_of(records)]
    folder = with_sample_images(data, "set", {"mine.csv": csv_text(rows, ("Captions", "IMG_PATH"))})
    tbps("train", **demo | {"image_dir": folder}, split_seed=4)
    made = json.loads(Path("run/splits.json").read_text())
    assert sorted(made.values()) == ["test"] * 2 + ["train"] * 20 + ["val"] * 2
    tbps("test", model_path="run", image_dir=folder, report=True)
    shown = [path for path in made if path in next(Path("run").glob("report_*_test.html")).read_text()]
    assert [made[path] for path in shown] == ["test", "test"]
    Path("other.csv").write_text(
        csv_text([[f"Other. {caption}", path] for caption, path in rows], ("caption", "image"))
    )
    assert "4 captions, 2 images" in tbps("test", model_path="run", image_dir=folder, anno_dir="other.csv").out
    tbps("train", **demo | {"image_dir": folder}, overwrite=True)
    assert json.loads(Path("run/splits.json").read_text()) != made


def test_a_folder_for_each_split():
    folders = {"train": "train", "val": "validation", "test": "test"}
    files = {f"{folders[s]}/metadata.jsonl": {"file_name": f"{n}.png", "text": c, "id": i} for n, i, s, c in SPLIT}
    lay_out(files, [f"{folders[split]}/{name}.png" for name, _, split, _ in SPLIT])
    assert read() == SPLIT


def test_cocos_own_folders():
    def part(number):
        return {key: COCO[key][number : number + 1] for key in ("images", "annotations")}

    files = {"annotations/captions_train2017.json": part(0), "annotations/captions_val2017.json": part(1)}
    lay_out(files | {"annotations/instances_val2017.json": {}}, ["train2017/a.png", "val2017/b.png"])
    assert [record[2:] for record in read()] == [("train", "red"), ("val", "pink")]


def test_a_pattern_joins_files_of_any_names():
    lay_out({f"{name}.csv": ONE_ROW.format(name, caption, identity) for name, identity, _, caption in TWO_PEOPLE})
    assert read("set/*.csv") == TWO_PEOPLE


def test_a_pattern_keeps_the_splits_in_the_files_names():
    rows = [("a", "1", "train", "red"), ("b", "2", "train", "pink"), ("c", "3", "test", "blue")]
    files = {f"{name}_{split}.csv": ONE_ROW.format(name, caption, person) for name, person, split, caption in rows}
    lay_out(files, ["a.png", "b.png", "c.png"])
    assert read("set/*.csv") == rows


@pytest.mark.parametrize("names", [("trainval", "test"), ("trainset", "testset"), ("TrainData", "TestData")])
def test_a_split_may_be_joined_to_another_word_in_a_files_name(names):
    rows = [("a", "1", "train", "red"), ("c", "3", "test", "blue")]
    lay_out(
        {f"{name}.csv": ONE_ROW.format(row[0], row[3], row[1]) for name, row in zip(names, rows, strict=True)},
        ["a.png", "c.png"],
    )
    assert sorted(read("set/*.csv")) == rows


def test_a_patterns_test_file_is_never_pooled_with_a_file_that_names_no_split(refused):
    lay_out({"gate.csv": ONE_ROW.format("a", "red", 1), "test.csv": ONE_ROW.format("b", "blue", 2)})
    assert "has no split" in refused("train", recipe="demo", image_dir="set", anno_dir="set/*.csv")


def test_an_image_that_training_skipped_does_not_become_a_test_image(tbps, demo, data, records):
    rows = [row[1::-1] for row in rows_of(records)]
    folder = with_sample_images(data, "set", {"mine.csv": csv_text(rows, ("caption", "image"))})
    flags = demo | {"image_dir": folder, "overwrite": True}
    tbps("train", **flags)
    trained = next(path for path, split in json.loads(Path("run/splits.json").read_text()).items() if split == "train")
    damaged = next(Path(folder).rglob(Path(trained).name))
    damaged.unlink()
    damaged.write_bytes(b"no image")
    tbps("train", **flags, skip_unreadable=0.2)
    assert "4 captions, 2 images" in tbps("test", model_path="run", image_dir=folder).out


def test_a_name_is_found_however_its_accent_is_spelled(refused):
    lay_out({"a.csv": ONE_ROW.format("caf\xe9", "red", 1)}, [unicodedata.normalize("NFD", "caf\xe9.png"), "b.png"])
    assert len(read()) == 1
    lay_out({"a.csv": "image,caption,split\nB.PNG,red,test"})
    assert "is there as b.png" in refused("test", image_dir="set", backbone="any")


@pytest.mark.parametrize("name", ["x" * 300, "x" * 300 + "/a", "\xe9" * 200])
def test_a_path_that_is_too_long_for_the_disk_is_a_missing_image(name, refused):
    lay_out({"a.csv": f"image,caption,split\n{name}.png,red,test\nb.png,pink,test"})
    assert "1 of 2 images are missing" in refused("test", image_dir="set", backbone="any")


def test_missing_images_are_counted_by_folder(refused):
    rows = [f"{name}.png,red,test" for name in ("a", "gate/1", "yard/1", "yard/2")]
    lay_out({"a.csv": "\n".join(["image,caption,split", *rows])})
    said, root = refused("test", image_dir="set", backbone="any"), Path("set").absolute()
    assert f"{root / 'gate/1.png'} is missing" in said and f"(2 in {root / 'yard'}; 1 in {root / 'gate'})" in said
