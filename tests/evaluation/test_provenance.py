"""A result says what was scored, how, and how much of it the model was trained on."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tbps import compare, export_model, train
from tbps import test as score
from tbps.datasets.sample import write_sample
from tests.helpers import ROOT, load


def unsplit(record):
    return record | {"split": ""}


@pytest.fixture
def rewritten(data):
    """Writes the annotations again, each record changed by a function, and gives the keywords that name them."""

    def write(change, name="other.json"):
        records = [change(record) for record in json.loads((data / "reid_raw.json").read_text())]
        Path(name).write_text(json.dumps(records))
        return {"image_dir": data, "anno_dir": name}

    return write


def test_training_images_are_counted_and_marked_everywhere(tbps, demo, rewritten):
    run = train(**demo)
    assert run.test()["seen_in_training"] == run.history[0]["val"]["seen_in_training"] == {"images": 0, "identities": 0}
    shown = [tbps("test", model_path="run", **rewritten(unsplit), json="run/all.json", report="page.html").out]
    assert json.loads(Path("run/all.json").read_text())["seen_in_training"] == {"images": 16, "identities": 8}
    shown += [
        Path("page.html").read_text(),
        *(compare("run").format(style) for style in ("text", "csv", "latex", "json")),
    ]
    assert all("SEEN IN TRAINING: 16 of 24 images, of 8 identities" in text for text in shown)


def test_made_splits_are_found_by_content_and_stored_as_digests(demo, data, rewritten):
    expected = train(**demo | rewritten(unsplit, "mine.json")).test()
    moved = Path(shutil.copytree(data / "imgs", "moved")).resolve()
    changes = {"split": "", "captions": "someone"}
    result = score("run", **rewritten(lambda r: r | changes | {"file_path": str(moved / r["file_path"])}))
    assert (result["images"], result["seen_in_training"]) == (expected["images"], {"images": 0, "identities": 0})
    trained_on = [path for path, split in json.loads(Path("run/splits.json").read_text()).items() if split == "train"]
    stored = Path("run/last.pth.tar").read_bytes()
    assert not any(path.encode() in stored for path in trained_on)
    later = score("run", **rewritten(lambda r: r | {"split": "test"}))
    assert later["seen_in_training"]["images"] == len(trained_on)


def test_a_parents_images_count_through_init_from(demo, data):
    write_sample(Path("other"), 30)
    for image in Path("other/imgs").rglob("*.png"):
        image.write_bytes(image.read_bytes() + b"another copy")
    train(**demo)
    train(init_from="run", image_dir="other", num_epoches=1, checkpoint_dir="child")
    shutil.rmtree("run")
    grandchild = train(init_from="child", image_dir="other", num_epoches=1, checkpoint_dir="grandchild")
    shutil.copy(data / "imgs/camera_1/00001.png", "other/imgs/camera_1/00030.png")
    assert grandchild.test()["seen_in_training"] == {"images": 1, "identities": 1}


def test_a_training_picture_is_recognised_when_it_is_saved_again_resized_or_mirrored(demo, data):
    train(**demo)
    export_model("run", "bundle")
    changes = [lambda one: one, lambda one: one.resize((96, 200)), ImageOps.mirror, lambda one: one.reduce(2)]
    Path("copies").mkdir()
    for number, path in enumerate(sorted((data / "imgs/camera_1").iterdir())):  # the first eight were trained on
        changes[number % 4](Image.open(path)).save(f"copies/{number}.{('jpg', 'webp', 'png')[number % 3]}")
    rows = [{"image": path.name, "caption": "someone"} for path in Path("copies").iterdir()]
    Path("copies/a.json").write_text(json.dumps(rows))
    for model in ("run", "bundle"):
        assert score(model, image_dir="copies")["seen_in_training"] == {"images": 8, "identities": 8}


def test_a_model_of_too_many_images_to_hash_does_not_claim_that_it_saw_no_copy(tbps, demo, data, monkeypatch):
    for module in ("training.data", "training.saving", "evaluation.split"):
        monkeypatch.setattr(f"tbps.{module}.MANY_IMAGES", 15, raising=False)
    train(**demo)
    Path("copies").mkdir()
    Image.open(data / "imgs/camera_1/00001.png").save("copies/1.jpg")
    Path("copies/a.csv").write_text("image,caption\n1.jpg,someone")
    assert "unknown whether it was trained on" in tbps("test", model_path="run", image_dir="copies").out


def test_a_start_that_no_epoch_beats_stays_the_best_model(tbps, signal_after, demo, data, monkeypatch):
    train(**demo)
    scores = iter([[5], [3], [5], [5], [9]])
    monkeypatch.setattr("tbps.training.trainer.selection_score", lambda *_: next(scores))
    flags = {"init_from": "run", "image_dir": data, "num_epoches": 2, "checkpoint_dir": "harmed", "resume": True}
    signal_after(1)
    tbps("train", **flags, status=138)
    said = tbps("train", **flags).out
    assert "No epoch beat" in said and "(before training, selected on val)" in said
    kept, start = (score(run, image_dir=data, save_scores=f"{run}.npy") for run in ("harmed", "run"))
    assert (kept["step"], kept["selected_on"]) == (0, "val") and np.array_equal(
        np.load("harmed.npy"), np.load("run.npy")
    )
    assert compare("harmed")[0]["scores"]["mAP"]["mean"] == score("run", image_dir=data, split="val")["t2i"]["mAP"]
    train(**flags | {"checkpoint_dir": "helped", "num_epoches": 1})
    assert load("helped/model_best/best_model.pth.tar")["step"] == 4 and start["step"] == 4


def test_reports_and_checkpoints_do_not_say_where_the_data_lies(real_charts, demo, data, rewritten, tmp_path):
    absolute = rewritten(lambda record: record | {"file_path": str(data / "imgs" / record["file_path"])})
    run = train(**demo | absolute | {"anno_dir": tmp_path / "other.json", "checkpoint_dir": tmp_path / "run"})
    run.test(report="page.html")
    for file in ("run/report.html", "page.html", "run/last.pth.tar"):
        assert str(tmp_path.parent).encode() not in Path(file).read_bytes(), file
    assert "data:," not in Path("page.html").read_text()


def test_a_checkpoint_that_cannot_tell_says_so(tbps, data):
    with tarfile.open(ROOT / "tests/release/09b2e41.tar.xz") as files:
        files.extractall(members=[member for member in files if member.name.startswith("runs/cmpm")], filter="data")
    assert "unknown whether" in tbps("test", model_path="runs/cmpm", image_dir=data).out
    assert train(init_from="runs/cmpm", image_dir=data, num_epoches=1, nsave="child").test()["seen_in_training"] is None


def test_a_result_says_which_checkpoint_it_is_of_and_how_it_was_scored(tbps, signal_after, demo, data):
    flags = demo | {"num_epoches": 3, "select_on": "test", "max_length": 8, "lr": 1e-9, "save_every": 1}
    signal_after(2)
    assert "training captions are longer" in tbps("train", **flags, status=138).out
    said = tbps("test", model_path="run/last.pth.tar", image_dir=data, image_size="48x16", report="page.html").out
    for text in (said, Path("page.html").read_text()):
        assert "step 2, within epoch 0" in text and "image_size=48x16" in text and "8 of the captions" in text
    train(**flags, resume=True)
    results = score("run", image_dir=data, epoch_start=0)
    assert sorted(result["selected_on"] for result in results) == ["none", "none", "test"]
    assert torch.__version__.startswith(results[0]["environment"]["torch"])
    assert (
        "Versions: tbps" in Path("run/train.log").read_text()
        and "cpu" in json.loads(Path("run/run.json").read_text())["environment"]["device"]
    )
