"""Sweeps, from the file to the table."""

import csv
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tbps import UserError
from tbps.datasets.sample import write_sample
from tbps.evaluation.compare import compare
from tbps.models.model import Model
from tbps.settings import resolve
from tbps.training import sweep as sweeping
from tbps.training.sweep import sweep
from tbps.training.sweep_plan import read_sweep
from tests.helpers import assert_same_run, forked, load

SWEEP = """
recipe = "demo"
seeds = [0, 1]
[settings]
batch_size = 4
num_epoches = 2
ckpt_steps = 3
[variants.full]
[variants."no_cmpc&100%"]
losses = ["cmpm"]
"""


@pytest.fixture(scope="module")
def swept(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "sweep.toml").write_text(SWEEP)
    assert len(sweep(folder / "sweep.toml", folder / "out", image_dir=data, in_process=True).finished) == 4
    return folder


@pytest.mark.slow
def test_a_sweep_killed_twice_and_then_shared_by_two_processes_gives_the_same_table(swept, data, tbps, monkeypatch):
    line = ("sweep", swept / "sweep.toml", "--out", "out", "--image_dir", data)
    shutil.copytree(swept / "out/full", "out/full")  # each run that is left to do costs a new Python
    last = Path("out/no_cmpc&100%/seed_0/last.pth.tar")

    def saved_at():
        return last.exists() and last.stat().st_mtime_ns

    for kill in (os.killpg, os.kill):  # all its processes, or just it
        before, process = saved_at(), forked(*line)
        while process.is_alive() and saved_at() == before:
            time.sleep(0.005)
        kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -9
    start = sweeping._start
    monkeypatch.setattr(sweeping, "_start", lambda *run: Path(f"started by {os.getpid()}").touch() or start(*run))
    for process in (both := [forked(*line), forked(*line)]):
        process.join()
    assert all(process.exitcode == 0 and Path(f"started by {process.pid}").exists() for process in both)
    for log in Path("out").glob("*/seed_1/train.log"):
        assert log.read_text().count("Training on") == 1
    assert tbps("compare", "out", baseline="full").out == tbps("compare", swept / "out", baseline="full").out
    assert_same_run(Path("out/no_cmpc&100%/seed_0"), swept / "out/no_cmpc&100%/seed_0")


@pytest.mark.slow
def test_a_sweep_that_is_told_to_stop_saves_its_run_and_starts_no_other(data, capfd):
    Path("s.toml").write_text('recipe = "demo"\nseeds = [0, 1]\n[settings]\nbatch_size = 8\nnum_epoches = 1000')
    process = forked("sweep", "s.toml", "--out", "out", "--image_dir", data)
    while process.is_alive() and not Path("out/default/seed_0/metrics.jsonl").exists():
        time.sleep(0.02)
    os.kill(process.pid, signal.SIGTERM)
    process.join(60)
    assert process.exitcode == 143 and "The sweep is stopped" in capfd.readouterr().err
    assert [path.name for path in Path("out/default").iterdir()] == ["seed_0"]
    assert load("out/default/seed_0/last.pth.tar")["step"] >= 4 and not Path("out/default/seed_0/error.txt").exists()


def test_a_finished_sweep_loads_no_model_and_refuses_other_settings(swept, data, tbps, refused, monkeypatch):
    monkeypatch.setattr(Model, "__init__", None)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert "of which 4 are finished" in tbps("sweep", swept / "sweep.toml", out=swept / "out", image_dir=data).out
    assert "--lr: was 0.002" in refused("sweep", swept / "sweep.toml", out=swept / "out", image_dir=data, lr=1)


def test_a_setting_that_is_deleted_from_a_sweeps_file_is_a_change(swept, data, refused):
    Path("s.toml").write_text(SWEEP.replace('losses = ["cmpm"]', ""))
    assert "--losses: was {'cmpm': 1.0}, is now" in refused("sweep", "s.toml", out=swept / "out", image_dir=data)


@pytest.mark.slow
def test_a_grid_a_plugin_and_a_run_that_crashes(data, capfd):
    Path("files").mkdir()
    Path("files/crash.py").write_text(
        "import os, tbps\n"
        "class Crash(tbps.Options):\n    status: int = 0\n"
        "@tbps.register_loss('crash', options=Crash)\n"
        "def crash(batch):\n    return os._exit(9) if batch.settings.status else batch.cosines.mean()\n"
    )
    Path("files/grid.toml").write_text(
        'recipe = "demo"\nplugin = "crash.py"\nseeds = [0]\n[grid]\nstatus = [9, 0]\n[test]\nsplit = "val"'
    )
    flags = ("--image_dir", data, "--losses", "crash", "--num_epoches", 1)
    (process := forked("sweep", "files/grid.toml", "--out", "out", *flags)).join()
    assert process.exitcode == 1 and "status=9/seed_0 failed: its process ended with status 9" in capfd.readouterr().err
    assert "status 9" in Path("out/status=9/seed_0/error.txt").read_text()
    assert json.loads(Path("out/status=0/seed_0/test.json").read_text())["split"] == "val"


def test_a_finished_sweep_notices_that_its_annotations_have_changed(data):
    Path("s.toml").write_text('recipe = "demo"\nseeds = [0]\n[settings]\nbatch_size = 32')
    rows = json.loads((data / "reid_raw.json").read_text())

    def repeat():
        Path("own.json").write_text(json.dumps(rows))
        return sweep("s.toml", "out", image_dir=data, anno_dir="own.json", num_epoches=1, in_process=True)

    repeat()
    rows[-1]["captions"].append("one more for the test split")
    assert repeat().finished and json.loads(Path("out/default/seed_0/test.json").read_text())["captions"] == 9
    rows[0]["captions"][0] = "another for training"
    outcome = repeat()
    assert not outcome.finished and "the same settings and data" in outcome.failed["default/seed_0"]


def test_a_finished_sweep_notices_that_its_images_have_changed(data):
    Path("s.toml").write_text('recipe = "demo"\nseeds = [0]\n[settings]\nbatch_size = 32\nnum_epoches = 1')
    shutil.copytree(data, "own")
    rows = json.loads((data / "reid_raw.json").read_text())

    def repeat_with_blank(row):
        Image.new("RGB", (48, 128)).save(Path("own/imgs", row["file_path"]))
        return sweep("s.toml", "out", image_dir="own", in_process=True)

    sweep("s.toml", "out", image_dir="own", in_process=True)
    result = Path("out/default/seed_0/test.json")
    scored = json.loads(result.read_text())["data_digest"]
    assert repeat_with_blank(rows[-1]).finished and json.loads(result.read_text())["data_digest"] != scored
    assert "changed images" in repeat_with_blank(rows[0]).failed["default/seed_0"]


def test_a_run_that_fails_on_changed_data_is_in_no_table_until_that_is_restored(data, tbps, refused):
    Path("s.toml").write_text('recipe = "demo"\nseeds = [0]\n[grid]\nanno_dir = ["a.json", "b.json"]')
    original = (data / "reid_raw.json").read_text()
    Path("a.json").write_text(original)
    for text, rows in ((original, 4), (original.replace("red", "pink", 1), 2), (original, 4)):
        Path("b.json").write_text(text)
        outcome = sweep("s.toml", "out", image_dir=data, batch_size=32, num_epoches=1, in_process=True)
        assert len(compare(outcome.folder)) == rows  # a run has one row for its validation, and one for its test
        assert ("b.json/seed_0 has failed" in tbps("compare", "out").err) == bool(outcome.failed) == (rows == 2)
        for name in outcome.failed:
            assert "has failed" in refused("compare", "out/anno_dir=a.json/seed_0", f"out/{name}")


def test_a_sweep_is_refused_once_the_model_that_it_started_from_has_been_trained_again(swept, data):
    Path("s.toml").write_text('seeds = [0]\n[settings]\ninit_from = "start"\nbatch_size = 32\nnum_epoches = 1')
    shutil.copytree(swept / "out/full/seed_0", "start")
    for _ in range(2):
        assert sweep("s.toml", "out", image_dir=data, in_process=True).finished
        Path("start/model_best/best_model.pth.tar").touch()
    shutil.copytree(swept / "out/full/seed_1", "start", dirs_exist_ok=True)
    with pytest.raises(UserError, match="seed_0 started from weights that have changed"):
        sweep("s.toml", "out", image_dir=data, in_process=True)


@pytest.mark.parametrize("line", ["lr = 1e-5", 'init_from = "start"'])
def test_a_line_that_is_deleted_from_a_sweeps_own_recipe_is_a_change(line, swept, data):
    shutil.copytree(next(swept.glob("out/*/seed_0")), "start")
    Path("s.toml").write_text('recipe = "mine.toml"\nseeds = [0]')
    Path("mine.toml").write_text(f'base = "demo"\n{line}')
    assert sweep("s.toml", "out", image_dir=data, num_epoches=1, in_process=True).finished
    Path("mine.toml").write_text('base = "demo"')
    with pytest.raises(UserError, match=f"--{line.split()[0]}: was"):
        sweep("s.toml", "out", image_dir=data, num_epoches=1, in_process=True)


def test_a_sweep_notices_other_columns_and_edits_to_the_tests_own_annotations(data):
    rows = [row | {"more": "a person"} for row in json.loads((data / "reid_raw.json").read_text())]
    Path("own.json").write_text(json.dumps(rows))
    Path("s.toml").write_text(
        'recipe = "demo"\nseeds = [0]\n[settings]\nreranking = true\n[test]\nanno_dir = "test.json"'
    )
    flags = {"image_dir": data, "anno_dir": "own.json", "num_epoches": 1, "in_process": True}
    for tested, images in ((rows, 4), (rows[:-1], 3)):
        Path("test.json").write_text(json.dumps(tested))
        sweep("s.toml", "out", **flags)
        result = json.loads(Path("out/default/seed_0/test.json").read_text())
        assert result["images"] == images and "t2i_reranked" in result
    assert "same settings and data" in sweep("s.toml", "out", **flags, columns="caption=more").failed["default/seed_0"]


def test_a_variant_with_another_kind_of_schedule_keeps_the_recipes_warm_up():
    text = '[settings]\nscheduler = "annealed_cosine_lr"\n[variants.a]\nscheduler = "annealed_cosine"'
    Path("s.toml").write_text(f'recipe = "irra"\n{text}')
    assert resolve(read_sweep(Path("s.toml"), {}).variants["a"]).warmup_epochs == 5


def test_a_test_option_that_only_training_takes_is_refused_at_once(refused, data):
    Path("s.toml").write_text('recipe = "demo"\n[test]\nwarmup_epochs = 2')
    assert "does not take warmup_epochs" in refused("sweep", "s.toml", out="out", image_dir=data)


def test_a_failed_run_is_named_and_a_longer_sweep_goes_on(data):
    Path("s.toml").write_text('recipe = "demo"\nseeds = [0]\n[variants.wild]\nlr = 1e30\n[variants.calm]')
    for epochs in (1, 2):
        outcome = sweep("s.toml", "out", image_dir=data, num_epoches=epochs, select_on="last", in_process=True)
        assert outcome.finished == ["calm/seed_0"] and "not finite" in outcome.failed["wild/seed_0"]
        assert json.loads(Path("out/calm/seed_0/test.json").read_text())["epoch"] == epochs - 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[variants.a]\n[variants.b]\nbatchsize = 3", "variant b: There is no setting 'batchsize'"),
        ("[variants.a]\n[variants.b]\nlosses = ['nope']", "no loss 'nope'"),
        ("[variants.a]\n[variants.b]\nbatch_size = 99", "32 pairs"),
        ("[variants.a]\n[variants.b]\nmicro_batch_size = 1", "BatchNorm"),
        ("[variants.a]\n[variants.b]\nlanguage_model = 'nobody/nothing'", "Cannot download"),
        ("[variants.'../up']", "folder of its own"),
        ("[variants.a]\n[variants.A]", "folder of its own"),
        ("[variants.a]\nseed = 1", "sets seed itself"),
        ("seeds = [1, 1]", "different whole numbers"),
        ("seed = 1", "Did you mean seeds?"),
        ("[grid]\nlr = 1", "list of values"),
        ("[test]\nimage_dir = 'nowhere'", "nowhere"),
    ],
)
def test_every_variant_is_checked_before_the_first_trains(text, message, refused, data):
    Path("s.toml").write_text(f'recipe = "demo"\n{text}')
    assert message in refused("sweep", "s.toml", out="out", image_dir=data)
    assert not Path("out").exists()


def test_each_variants_method_checks_the_data_that_they_share(refused, models, data):
    shared = f"[settings]\nbackbone = '{models / 'siglip'}'\nimage_size = '64x32'\nbatch_size = 8\nselect_on = 'val'"
    variants = "[variants.a]\nrecipe = 'best'\n[variants.b]\nrecipe = 'market'"
    Path("s.toml").write_text(f"{shared}\n{variants}")
    assert "variant b: --method attributes learns from" in refused("sweep", "s.toml", out="out", image_dir=data)
    assert not Path("out").exists()


def test_compare_names_variants_and_pairs_them_in_every_format(swept, tbps, refused):
    def table(style, **flags):
        return tbps("compare", swept / "out", baseline="full", format=style, split="test", **flags).out

    full, other = json.loads(table("json", plot="curves.png"))
    assert [(row["name"], row["split"], row["n"]) for row in (full, other)] == [
        ("full", "test", 2),
        ("no_cmpc&100%", "test", 2),
    ]
    scores = [
        [json.loads(path.read_text())["t2i"]["mAP"] for path in sorted(variant.glob("*/test.json"))]
        for variant in sorted((swept / "out").iterdir())
    ]
    difference = other["difference"]["mAP"]
    assert difference["mean"] == pytest.approx(np.mean(scores[1]) - np.mean(scores[0]), abs=1e-5)
    assert difference["interval"] is None and "says nothing about the methods" in table("text")  # with two seeds
    assert full["difference"]["mAP"]["mean"] == 0 and Path("curves.png").read_bytes().startswith(b"\x89PNG")

    row = list(csv.DictReader(table("csv").splitlines()))[1]
    assert float(row["mAP_difference"]) == pytest.approx(difference["mean"], abs=1e-3) and not row["mAP_difference_low"]
    latex, best = table("latex"), max(row["scores"]["mAP"]["mean"] for row in (full, other))
    assert r"no\_cmpc\&100\% & 2 &" in latex and rf"\textbf{{{best:.2f}}}" in latex and r"\toprule" in latex
    assert "Did you mean full?" in refused("compare", swept / "out", baseline="ful")
    assert ".png" in refused("compare", swept / "out", plot="curves.txt")


def test_three_seeds_are_the_default_and_give_a_paired_t_test(refused, data):
    Path("s.toml").write_text("# nothing yet")
    assert "s.toml is empty" in refused("sweep", "s.toml", out="out", image_dir=data)
    write_sample(Path("set"), 70)
    Path("s.toml").write_text('recipe = "demo"\n[grid]\nlr = [1e-3, 2e-3]')
    outcome = sweep("s.toml", "out", image_dir="set", num_epoches=1, batch_size=98, image_size=32, in_process=True)
    rows = compare(outcome.folder, baseline="lr=0.001", split="test")
    scores = [[json.loads(Path(run, "test.json").read_text())["t2i"]["mAP"] for run in row["runs"]] for row in rows]
    found, half_width = rows[1]["difference"]["mAP"], 4.3027 * np.subtract(*scores).std(ddof=1) / 3**0.5
    assert found["over_seeds"] == pytest.approx([found["mean"] - half_width, found["mean"] + half_width], abs=1e-3)
    row = list(csv.DictReader(rows.format("csv").splitlines()))[1]
    assert float(row["mAP_difference_low"]) == pytest.approx(found["interval"][0], abs=1e-3) and row["n"] == "3"
    assert "[" in compare("out/lr=0.001/seed_0").format()
