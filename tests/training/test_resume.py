import json
import os
import shutil
import signal
import subprocess
import time
from functools import cache
from pathlib import Path

import pytest
import torch

from tbps.datasets import pedes
from tbps.datasets.sample import write_sample
from tbps.settings import changed_settings, resolve
from tests import tiny
from tests.disk import full_disk
from tests.helpers import ROOT, as_flags, assert_same_run, command, forked, load, metrics


@pytest.mark.slow
def test_a_run_killed_three_times_ends_as_if_it_had_not_been(tbps, tmp_path):
    write_sample(tmp_path / "data", 60)  # 42 steps an epoch
    flags = {"recipe": "demo", "image_dir": "data", "batch_size": 4, "num_epoches": 3, "ckpt_steps": 5}
    flags |= {
        "augment": "flip,crop,erase",
        "cnn_dropout_keep": 0.8,
        "scheduler": "warmup_cosine_lr",
        "warmup_epochs": 2,
    }
    tbps("train", **flags, checkpoint_dir="whole")
    line = [*as_flags(flags), "--checkpoint_dir", "cut", "--num_workers", 2, "--resume"]
    last = Path("cut/last.pth.tar")
    saved_step = cache(lambda modified: load(last)["step"])  # reading it all the time would slow the run down
    # The last stop is a polite one, sent to the workers too, as a terminal or a cluster does.
    for step, number in ((10, signal.SIGKILL), (50, signal.SIGKILL), (65, signal.SIGKILL), (90, signal.SIGTERM)):
        process = forked("train", *line)
        while process.is_alive() and not (last.exists() and saved_step(last.stat().st_mtime_ns) >= step):
            time.sleep(0.02)
        os.killpg(process.pid, number)
        process.join(60)
        assert process.exitcode == (143 if number == signal.SIGTERM else -9)
        assert load(last)["current"]["batches_done"]
    subprocess.run(command(ROOT / "train.py", *line), check=True, stdout=subprocess.DEVNULL)
    assert_same_run(Path("whole"), Path("cut"))


@pytest.mark.parametrize("method", tiny.METHODS)
def test_every_method_resumes_exactly(method, tbps, signal_after, trained, models, data):
    whole, flags = trained(method), tiny.flags_for(method, models, data, checkpoint_dir="run", resume=True)
    for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):  # mid-epoch, before validation, and mid-epoch
        signal_after(2, number)
        assert number.name in tbps("train", **flags, status=128 + number).err
    tbps("train", **flags)
    assert_same_run(whole, Path("run"))


def test_plateaus_the_scaler_and_the_best_score_resume(tbps, signal_after, demo):
    flags = demo | {"num_epoches": 4, "scheduler": "plateau", "plateau_patience": 1, "plateau_threshold": 1000}
    flags |= {"losses": "sdm", "adapt_setting": "temperature", "adapt_change": "multi", "adapt_factor": 2}
    flags |= {"adapt_patience": 1, "adapt_threshold": 1000, "precision": "fp16", "image_size": 32}
    tbps("train", **flags | {"checkpoint_dir": "whole"})
    signal_after(9)
    tbps("train", **flags, status=138)
    tbps("train", **flags, resume=True)
    assert_same_run(Path("whole"), Path("run"))
    assert metrics(Path("run"))[3]["temperature"] == 0.04
    whole, resumed = load("whole/last.pth.tar"), load("run/last.pth.tar")
    assert whole["scaler"] and (whole["scaler"], whole["best"]) == (resumed["scaler"], resumed["best"])


def test_resuming_decodes_no_skipped_batch(tbps, signal_after, demo, monkeypatch):
    signal_after(2)
    tbps("train", **demo, status=138)
    assert load("run/last.pth.tar")["epoch"] == -1
    decoded, original = [], pedes.load_image
    monkeypatch.setattr(pedes, "load_image", lambda path: decoded.append(path) or original(path))
    tbps("train", **demo, resume=True)
    assert len(decoded) == 16


def test_changes_are_refused_with_their_difference(tbps, refused, demo, data):
    tbps("train", **demo | {"num_epoches": 2})
    message = refused("train", **demo, resume=True, lr=0.5, seed=3)
    assert "--lr: was 0.002, is now 0.5" in message and "--seed" in message and "--num_epoches" in message
    records = json.loads((data / "reid_raw.json").read_text())
    records[0]["captions"][0] += " Changed."
    Path("edited.json").write_text(json.dumps(records))
    assert "train split" in refused("train", **demo | {"num_epoches": 2}, resume=True, anno_dir="edited.json")


def test_a_moved_run_goes_on_for_more_epochs(tbps, demo, data):
    tbps("train", **demo)
    shutil.move("run", "moved")
    flags = demo | {"image_dir": shutil.copytree(data, "elsewhere"), "checkpoint_dir": "moved", "resume": True}
    with Path("moved/metrics.jsonl").open("a") as file:
        file.write('{"epoch": 1, "st')
    assert "already finished" in tbps("train", **flags).out
    assert "new length's schedule" in tbps("train", **flags | {"num_epoches": 4, "num_workers": 1}).out
    assert [line["lr"][0] for line in metrics(Path("moved"))] == pytest.approx([2e-3, 2e-3, 2e-3, 2e-4])


def test_a_run_resumed_into_another_folder_takes_its_best_model(tbps, trained, models, data):
    flags = tiny.flags_for("cmpm", models, data, checkpoint_dir="run", resume=True)
    tbps("train", **flags, model_path=trained("cmpm") / "last.pth.tar")
    best = "model_best/best_model.pth.tar"
    assert Path("run", best).read_bytes() == (trained("cmpm") / best).read_bytes()


def test_a_requeued_command_may_still_name_its_pretrained_weights(tbps, signal_after, demo):
    torch.save({"conv1.weight": torch.full((16, 3, 7, 7), 0.01)}, "cnn.pth")
    signal_after(2)
    assert "Filled 1 of" in tbps("train", **demo, model_path="cnn.pth", resume=True, status=138).out
    assert "step 2" in tbps("train", **demo, model_path="cnn.pth", resume=True).out


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tbps, refused, demo):
    tbps("train", **demo)
    before = Path("run/last.pth.tar").read_bytes()
    with full_disk(len(before) // 2):
        message = refused("train", **demo | {"num_epoches": 2}, resume=True)
    assert "Cannot write" in message and Path("run/last.pth.tar").read_bytes() == before
    assert len(metrics(Path("run"))) == 1 and not list(Path("run").rglob("*.partial"))


def test_a_loss_that_is_not_finite_is_named_and_keeps_the_checkpoint(refused, demo, monkeypatch):
    from tbps import losses

    original, factors = losses.cmpc, iter([1, 1, torch.nan])
    monkeypatch.setattr(losses, "cmpc", lambda *inputs: original(*inputs) * next(factors))
    assert "term cmpc is not finite at step 2" in refused("train", **demo, ckpt_steps=1)
    saved = load("run/last.pth.tar")
    assert saved["step"] == 2 and all(tensor.isfinite().all() for tensor in saved["network"].values())


@pytest.mark.parametrize(("name", "workers"), [("00003.png", 0), ("00003.png", 2), ("00009.png", 0)])
def test_a_corrupt_image_saves_and_stops_the_run(name, workers, tbps, refused, trained, models, data):
    image = Path(shutil.copytree(data, "copy"), "imgs/camera_1", name)
    whole = image.read_bytes()
    image.write_bytes(whole[: len(whole) // 2])
    flags = tiny.flags_for("cmpm", models, "copy", checkpoint_dir="run", num_workers=workers)
    assert f"camera_1/{name}" in refused("train", **flags) and Path("run/last.pth.tar").exists()
    image.write_bytes(whole)
    tbps("train", **flags, resume=True)
    assert_same_run(trained("cmpm"), Path("run"))


def test_init_from_takes_the_weights_and_rebuilds_the_classifier(tbps, trained, tmp_path):
    write_sample(tmp_path / "more", 20)
    for method, classifier in (("cmpm", "objective.W"), ("irra", "objective.classifier.bias")):
        source = trained(method) / "last.pth.tar"
        tbps("train", init_from=source, image_dir="more", lr=1e-12, num_epoches=1, checkpoint_dir=method)
        old, new = load(source)["network"], load(f"{method}/last.pth.tar")["network"]
        assert (old[classifier].shape[-1], new[classifier].shape[-1]) == (8, 14)
        for key in [key for key in old if key.startswith("language_model")]:
            torch.testing.assert_close(new[key], old[key])


def test_a_resumed_run_keeps_the_model_that_it_started_from_and_gets_no_other(tbps, refused, demo):
    tbps("train", **demo)
    shutil.copytree("run", "copy")
    assert "--init_from: was , is now copy" in refused("train", **demo, resume=True, init_from="copy")
    assert changed_settings(resolve({}), resolve({"init_from": "."})) == ["--init_from: was , is now ."]
    second = demo | {"checkpoint_dir": "second"}
    tbps("train", **second, init_from="copy")
    tbps("train", **second | {"num_epoches": demo["num_epoches"] + 1}, resume=True)
    assert 'init_from = "copy"' in Path("second/settings.toml").read_text()
    second |= {"num_epoches": demo["num_epoches"] + 1, "resume": True, "init_from": "run"}
    assert "--init_from: was copy, is now run" in refused("train", **second)
    shutil.rmtree("copy")  # as if it had been moved
    tbps("train", **second)


def test_more_epochs_do_not_excuse_another_schedule(tbps, refused, demo):
    tbps("train", **demo, epoches_decay="1_2")
    assert "--epoches_decay: was [1, 2]" in refused("train", **demo | {"num_epoches": 2}, resume=True, epoches_decay=7)
    tbps("train", recipe="run/settings.toml", resume=True, num_epoches=2)
    assert len(metrics(Path("run"))) == 2


def test_a_resumed_run_starts_from_its_stored_settings(tbps, refused, signal_after, trained, models, data):
    Path("mine.toml").write_text('base = "demo"\nlr = 0.5')
    signal_after(2)
    tbps("train", **tiny.flags_for("irra", models, data, checkpoint_dir="run"), status=138)
    place = {"image_dir": data, "checkpoint_dir": "run", "resume": True}
    assert "--method: was irra" in refused("train", **place, recipe="demo")
    assert "is now 0.5" in refused("train", **place, recipe="mine.toml")
    tbps("train", **place)
    assert_same_run(trained("irra"), Path("run"))


def test_resume_never_starts_afresh_over_something(tbps, refused, demo, models, data):
    tbps("train", **demo)
    assert "metrics.jsonl" in refused("train", **demo | {"checkpoint_dir": "new"}, log_dir="run", resume=True)
    assert "no checkpoint" in refused("train", **tiny.flags_for("clip", models, data), resume=True, model_path="a/typo")


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_best_aside(tbps, signal_after, demo, data):
    flags = demo | {"num_epoches": 3, "select_on": "last", "save_every": 1}
    tbps("train", **flags)
    assert "not the run's selected" in tbps("test", model_path="run/0.pth.tar", image_dir=data).out
    signal_after(1)
    tbps("train", **flags, resume=True, model_path="run/0.pth.tar", status=138)
    assert [load(f"run/model_best/{name}.pth.tar")["epoch"] for name in ("best_model", "earlier_best_2")] == [0, 2]
    assert "step 5" in tbps("train", **flags, resume=True, model_path="run/0.pth.tar").out
    assert 'model_path = ""' in Path("run/settings.toml").read_text()


def test_a_repeat_of_a_run_is_resumed_and_the_original_is_left_alone(tbps, refused, signal_after, demo):
    tbps("train", **demo)
    original = Path("run/last.pth.tar").read_bytes()
    signal_after(2)
    tbps("train", recipe="run/settings.toml", num_epoches=2, status=138)
    again = {"recipe": "run/settings.toml", "num_epoches": 2, "resume": True}
    assert "run or runs/settings?" in refused("train", **again)
    tbps("train", **again, checkpoint_dir="runs/settings")
    assert len(metrics(Path("runs/settings"))) == 2 and Path("run/last.pth.tar").read_bytes() == original


def test_a_run_grows_when_only_the_length_in_its_recipe_is_raised(tbps, data):
    for epochs in (1, 4):
        Path("mine.toml").write_text(f'base = "demo"\nnum_epoches = {epochs}\nwarmup_epochs = 1')
        tbps("train", recipe="mine.toml", image_dir=data, epoch_steps=1, resume=True)
    assert len(metrics(Path("runs/mine"))) == 4
