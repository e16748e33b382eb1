"""A result says what was scored, how, and how much of it the model was trained on."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tbps.api.comparing import compare
from tbps.api.testing import test as score
from tbps.api.training import train
from tbps.datasets.annotations import load_annotations
from tbps.datasets.sample import write_sample
from tbps.datasets.sources import cuhk_pedes
from tbps.settings import resolve
from tests.helpers import ROOT, images_that_are_checked, load, metrics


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
    torch.save(content | {"format_version": 1}, "run/last.pth.tar")
    signal_after(1)
    tbps("train", **flags, status=138)
    tbps("train", **flags)
    assert [line["lr"][0] for line in metrics(Path("run"))] == [2e-3, 2e-3]


def test_flags_that_do_nothing_are_named(tbps, demo, data):
    done = tbps("train", "--image_dir", "first", **demo, holdout=0.2, split_seed=1, back_translation=0.5)
    assert "no effect: --holdout, --split_seed" in done.out and "--back_translation has no effect" in done.out
    assert "first is ignored" in done.err and "plateau_patience" not in done.out
