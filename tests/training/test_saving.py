"""Nothing of a run is deleted before its replacement exists, and a run that fails is saved."""

import multiprocessing
import time
from pathlib import Path

import torch

from tbps.inference.pytorch import TorchEncoder
from tbps.training.step import Stepper
from tbps.utils.directory import exclusive
from tests.helpers import assert_same_run, load

BEST = "model_best/best_model.pth.tar"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*.*") if path.name != "train.log"}


def test_an_overwriting_run_that_fails_leaves_the_old_one_as_it_was(tbps, refused, demo, data):
    tbps("train", **demo)
    before = contents("run")
    assert "not finite" in refused(
        "train", init_from="run", image_dir=data, checkpoint_dir="run", overwrite=True, lr=1e30
    )
    assert contents("run") == before


def test_the_old_best_model_stays_until_there_is_a_new_one(tbps, signal_after, demo):
    tbps("train", **demo, save_every=1)
    old = Path("run", BEST).read_bytes()
    signal_after(2)
    tbps("train", **demo, seed=1, overwrite=True, status=138)
    assert Path("run/replaced", BEST).read_bytes() == old and not Path("run", BEST).exists()
    tbps("train", **demo, seed=1, resume=True)
    tbps("train", **demo | {"checkpoint_dir": "fresh"}, seed=1)
    assert_same_run(Path("run"), Path("fresh"))
    assert not Path("run/replaced").exists() and not Path("run/0.pth.tar").exists()


def test_the_old_run_outlasts_several_short_attempts_to_overwrite_it(tbps, signal_after, demo):
    tbps("train", **demo)
    old = Path("run/last.pth.tar").read_bytes()
    for seed in (1, 2):
        signal_after(2)
        assert "--resume in place of --overwrite" in tbps("train", **demo, seed=seed, overwrite=True, status=138).err
    assert Path("run/replaced/last.pth.tar").read_bytes() == old and "seed = 2" in Path("run/settings.toml").read_text()


def test_two_runs_never_share_a_log_folder(tbps, refused, signal_after, demo, monkeypatch):
    signal_after(2)
    tbps("train", **demo, log_dir="logs", status=138)
    tbps("train", **demo | {"checkpoint_dir": "second"}, log_dir="logs", seed=1)
    before = contents("logs")
    assert "another run" in refused("train", **demo, log_dir="logs", resume=True)
    assert contents("logs") == before
    Path("busy").mkdir()
    monkeypatch.setattr("tbps.utils.directory.LOCK_SECONDS", 0)
    with exclusive(Path("busy")):
        assert "Another process" in refused("train", **demo | {"checkpoint_dir": "third"}, log_dir="busy")


def test_a_report_on_other_data_gets_its_own_name_and_a_bad_name_costs_no_result(tbps, refused, demo, data):
    tbps("train", **demo)
    own = Path("run/report.html").read_bytes()
    tbps("sample", "other", identities=20)
    tbps("test", model_path="run", image_dir="other", report=True)
    assert Path("run/report.html").read_bytes() == own and Path("run/report_other_test.html").exists()
    assert "is a folder" in refused("test", model_path="absent", image_dir=data, report="run", json="r.json")


def test_running_out_of_memory_saves_the_run_which_goes_on_in_chunks(tbps, refused, demo, data, monkeypatch):
    original = Stepper.gradients

    def gradients(self, batch, step, *others):
        if step == 2 and self.chunks == 1:
            torch.empty(2**60, dtype=torch.uint8)
        return original(self, batch, step, *others)

    monkeypatch.setattr(Stepper, "gradients", gradients)
    assert "out of memory. It is saved at step 2" in refused("train", **demo)
    assert "step 2" in tbps("train", **demo, resume=True, micro_batch_size=4).out
    monkeypatch.setattr(TorchEncoder, "image_batch", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "lower --batch_size" in refused("test", model_path="run", image_dir=data)


def test_a_killed_worker_saves_the_run(tbps, refused, trained, demo, monkeypatch):
    original = Stepper.gradients
    idle = set(multiprocessing.active_children())  # joblib keeps its processes after an earlier test

    def gradients(self, batch, step, *others):
        if step == 2:
            (worker,) = set(multiprocessing.active_children()) - idle
            worker.kill()
            time.sleep(30)  # PyTorch raises from a signal handler, which ends this
        return original(self, batch, step, *others)

    monkeypatch.setattr(Stepper, "gradients", gradients)
    assert "worker was killed" in refused("train", **demo, num_workers=1)
    assert load("run/last.pth.tar")["step"] == 2
