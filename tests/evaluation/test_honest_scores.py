"""A result says what was scored, how, and how much of it the model was trained on."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tbps import compare, evaluate_scores, export_model, train
from tbps import test as score
from tbps.datasets.annotations import load_annotations
from tbps.datasets.sample import write_sample
from tbps.datasets.sources import cuhk_pedes
from tbps.datasets.splits import hold_out
from tbps.evaluation.compare import paired_difference
from tbps.settings import resolve
from tests.helpers import ROOT, images_that_are_checked, load, metrics
from tests.videos import COLOURS, scene


@pytest.fixture
def rewritten(data):
    """Writes the annotations again, each record changed by a function, and gives the keywords that name them."""

    def write(change, name="other.json"):
        records = [change(record) for record in json.loads((data / "reid_raw.json").read_text())]
        Path(name).write_text(json.dumps(records))
        return {"image_dir": data, "anno_dir": name}

    return write


def unsplit(record):
    return record | {"split": ""}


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


def test_a_start_that_no_epoch_beats_stays_the_best_model(tbps, signal_after, demo, data, monkeypatch):
    train(**demo)
    scores = iter([[5], [3], [5], [5], [9]])
    for name in ("validation_score", "selection_score"):
        monkeypatch.setattr(f"tbps.training.trainer.{name}", lambda *_: next(scores))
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


@pytest.mark.parametrize("ids", ["tracks", "none"])
def test_people_who_come_back_stay_on_one_side_of_a_made_split(ids):
    rows = []
    Path("set").mkdir()
    for number, colour in enumerate(list(COLOURS) * 10):
        scene({colour: (number % 3, 0, 20, 56)}).crop((0, 0, 20, 56)).save(f"set/{number:02}.jpg")
        origin = {"id": number, "source_box": "0 0 20 56"} if ids == "tracks" else {}
        rows.append({"image": f"{number:02}.jpg", "caption": colour, **origin})
    Path("set/captions.json").write_text(json.dumps(rows))
    made = hold_out(load_annotations("set"), resolve({}))[0]
    assert sorted(split for split, _ in {(r.split, *r.captions) for r in made.records}) == [
        "test",
        "train",
        "train",
        "val",
    ]
    as_released = hold_out(load_annotations("set"), resolve({"group_repeats": False}))[0]
    assert len({(record.split, *record.captions) for record in as_released.records}) > 4


def test_the_tracks_that_are_held_out_follow_each_other_in_time():
    Path("set").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 4, 1, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((8, 32), Image.Resampling.NEAREST).save(f"set/{number:02}.png")
    Path("set/a.csv").write_text("image,caption,id,source_box\n" + "".join(f"{n:02}.png,x,{n},-\n" for n in range(40)))
    splits = [record.split for record in hold_out(load_annotations("set"), resolve({}))[0].records]
    assert "test " * 4 + "val " * 4 in " ".join(splits * 2)


def test_no_interval_is_given_that_means_nothing():
    few, many = (evaluate_scores(np.eye(count), range(count), range(count))["intervals"]["t2i"] for count in (4, 50))
    assert few == {"rank1": None, "mAP": None} and many["rank1"] == pytest.approx([92.9, 100], abs=0.05)
    sums, queries = np.random.default_rng(0).random((2, 3, 50)), np.ones(50)
    for seeds, people, has_one in ((1, 50, False), (2, 50, False), (3, 4, False), (3, 50, True)):
        found = paired_difference(*sums[:, :seeds, :people], queries[:people], same_seeds=True)
        assert bool(found["interval"]) == has_one


def test_reports_and_checkpoints_do_not_say_where_the_data_lies(tbps, demo, data, rewritten, tmp_path):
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


def test_resuming_reads_only_the_images_that_changed(demo, data, monkeypatch):
    flags = demo | {"image_dir": shutil.copytree(data, "set")}
    train(**flags)
    read = images_that_are_checked(monkeypatch)
    monkeypatch.setenv("TBPS_CACHE", "as_on_another_machine")
    image = Path("set/imgs/camera_1/00003.png")
    image.write_bytes(image.read_bytes() + b"repaired")
    train(**flags | {"num_epoches": 2}, resume=True)
    assert read == ["00003.png"] and len(load("run/last.pth.tar")["data"]["seen_before"]) == 1


@pytest.mark.parametrize("many", [False, True])
def test_resuming_notices_a_picture_that_changed_and_kept_its_size(many, tbps, demo, data, monkeypatch):
    monkeypatch.setattr("tbps.datasets.image_checks.MANY_IMAGES", 19 if many else 100)
    flags = demo | {"image_dir": shutil.copytree(data, "set")}
    train(**flags)
    image = Path("set/imgs/camera_1/00003.png")
    image.write_bytes(image.read_bytes()[:-1] + b"x")
    assert "1 of the run's images have changed" in tbps("train", **flags | {"num_epoches": 2}, resume=True).out


def test_a_benchmarks_name_goes_only_with_its_official_split(demo, data, monkeypatch):
    records = [unsplit(record) for record in json.loads((data / "reid_raw.json").read_text())]
    shutil.copytree(data / "imgs", "CUHK-PEDES/imgs")
    Path("CUHK-PEDES/caption_all.json").write_text(json.dumps(records))
    flags = demo | {"image_dir": "CUHK-PEDES"}
    assert train(**flags).test()["tested_on"] == "CUHK-PEDES (unofficial)"
    counts, last_ids = load_annotations(str(data)).counts(), {"train": 8, "val": 10, "test": 12}
    monkeypatch.setattr(cuhk_pedes, "SOURCE", replace(cuhk_pedes.SOURCE, counts=counts, last_ids=last_ids))
    result = train(**flags | {"checkpoint_dir": "official"}).test()
    assert result["tested_on"] == "CUHK-PEDES" and result["data_digest"] == score("run", image_dir=data)["data_digest"]
    assert len(train(**flags | {"num_epoches": 2}, resume=True).history) == 2  # with the splits that it began with


def test_cuhk_pedes_is_divided_by_its_ids():
    records, first = [], 1
    for identities, images, _ in cuhk_pedes.SOURCE.counts.values():
        records += [{"id": first + n % identities, "file_path": f"{first}_{n}", "captions": "a"} for n in range(images)]
        first += identities
    Path("caption_all.json").write_text(json.dumps(records))
    assert [counts[:2] for counts in load_annotations(".").counts().values()] == [
        (11003, 34054),
        (1000, 3078),
        (1000, 3074),
    ]


def test_compare_averages_only_seeds(demo, data, caplog):
    for seed in range(3):
        train(**demo | {"checkpoint_dir": f"r{seed}"}, seed=seed).test(json=f"r{seed}/test.json")
    score("r2", image_dir=data, image_size="48x16", json="r2/test.json")
    shutil.copytree("r0", "copy")
    write_sample(Path("elsewhere/people"), 13)
    train(**demo | {"checkpoint_dir": "namesake", "image_dir": "elsewhere/people"}, seed=5)
    train(**demo | {"checkpoint_dir": "idle"}, seed=6, margin=0.5)
    rows = compare("r0", "r1", "r2", "copy", "namesake", "idle")
    assert [(row["split"], row["runs"]) for row in rows] == [
        ("val", ["r0", "r1", "r2"]),
        ("test", ["r0", "r1"]),
        ("test", ["r2"]),
        ("val", ["namesake"]),
        ("val", ["idle"]),
    ]
    assert rows[2]["differs_in"]["scored with image_size"] == "48x16" and rows[4]["differs_in"]["margin"] == "0.5"
    assert "copy repeats r0" in caplog.text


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


def test_a_report_draws_no_other_runs_curves(demo, data, trained):
    train(**demo)
    shutil.copytree(trained("nafs"), "logs")
    score("run", image_dir=data, log_dir="logs", report="page.html")
    assert "</b> cmpc" in Path("page.html").read_text() and "</b> cont" not in Path("page.html").read_text()


def test_a_recipes_base_stretches_as_the_flag_does(demo):
    Path("long.toml").write_text('base = "demo"\nnum_epoches = 30')
    assert resolve({"recipe": "long.toml"}).stored() == resolve({"recipe": "demo", "num_epoches": 30}).stored()
    assert resolve({"recipe": "long.toml"}).epoches_decay == (25,)


def test_a_run_that_the_release_started_from_such_a_recipe_goes_on_unstretched(tbps, signal_after, demo):
    Path("short.toml").write_text('base = "demo"\nnum_epoches = 2')
    del demo["num_epoches"]
    flags = demo | {"recipe": "short.toml", "resume": True}
    signal_after(2)
    tbps("train", **flags, epoches_decay=5, status=138)
    content = load("run/last.pth.tar")
    del content["settings"]["from_recipe"]
    torch.save(content | {"format_version": 1}, "run/last.pth.tar")
    signal_after(1)
    tbps("train", **flags, status=138)
    tbps("train", **flags)
    assert [line["lr"][0] for line in metrics(Path("run"))] == [2e-3, 2e-3]


def test_flags_that_do_nothing_are_named(tbps, demo, data):
    done = tbps("train", "--image_dir", "first", **demo, holdout=0.2, split_seed=1, back_translation=0.5)
    assert "no effect: --holdout, --split_seed" in done.out and "--back_translation has no effect" in done.out
    assert "first is ignored" in done.err and "plateau_patience" not in done.out
