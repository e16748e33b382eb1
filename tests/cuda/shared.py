"""The checks that are the same on one GPU and on two."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tbps import load_model
from tbps.datasets.annotations import load_annotations
from tbps.evaluation.split import eval_split
from tests import tiny
from tests.helpers import TORCHRUN, as_flags, assert_same_run, load, metrics, run_python

REAL = os.environ.get("TBPS_CUDA_CHECKS") == "real"
only_real = pytest.mark.skipif(not REAL, reason="pretend GPUs do not cover this")
only_pretend = pytest.mark.skipif(REAL, reason="this needs GPUs whose kind the test can choose")

off_the_gpus = _disable_current_modes  # pretend GPUs would look at each of the CPU's operations, which takes long


def train_resume_test_index_and_search(tbps, signal_after, flags, devices):
    assert f"Training on {devices} in" in tbps("train", **flags, checkpoint_dir="whole").out
    signal_after(1)
    tbps("train", **flags, checkpoint_dir="run", status=138)
    assert "step 1" in tbps("train", **flags, checkpoint_dir="run", resume=True).out
    if REAL:  # its fastest kernels are not deterministic
        assert metrics(Path("run"))[0]["loss"] == pytest.approx(metrics(Path("whole"))[0]["loss"], rel=0.02, abs=0.01)
    else:
        assert_same_run(Path("whole"), Path("run"))

    model = {"model_path": "run", "precision": "fp32", "num_workers": 0}
    for device in ("cuda", "cpu"):
        tbps("test", **model, image_dir=flags["image_dir"], device=device, save_scores=f"{device}.npy", reranking=True)
    tolerance = 5e-3 if REAL else 1e-5  # cuDNN convolves in TF32
    np.testing.assert_allclose(np.load("cuda.npy"), np.load("cpu.npy"), atol=tolerance)
    tested = eval_split(load_annotations(str(flags["image_dir"])), "test")
    tbps("index", tested.image_root, **model, out="index")
    matches = json.loads(tbps("search", "index", "a red jacket", json=True, top_k=999).out)
    score = next(match["score"] for match in matches if match["path"].endswith(tested.paths[-1]))
    on_cpu = load_model("run", device="cpu", precision="fp32")
    expected = on_cpu.score(
        on_cpu.encode_texts("a red jacket"), on_cpu.encode_images(tested.image_root / tested.paths[-1])
    )
    assert score == pytest.approx(expected.item(), abs=tolerance)


def waits_of_a_step(waits, flags):
    """By place, in the second step: the first also sets the optimizer up."""
    stepper, batch = tiny.build(flags)
    for step in range(2):
        with waits() as found:
            stepper.gradients(batch, step, 0.5, stepper.settings)
            stepper.update()
    return found


def has_the_cpus_gradients(flags):
    with off_the_gpus():
        losses, gradients = tiny.gradients(flags | {"device": "cpu"})
    with torch.backends.cudnn.flags(enabled=False):  # its LSTM has no backward pass in evaluation mode
        found_losses, found = tiny.gradients(flags)
    assert found_losses == pytest.approx(losses, rel=1e-4)
    assert all(gradient.is_cuda for gradient in found.values())
    largest = max(gradient.abs().max().item() for gradient in gradients.values())
    torch.testing.assert_close({name: g.cpu() for name, g in found.items()}, gradients, rtol=1e-3, atol=1e-4 * largest)


def trains_under_torchrun(processes, flags, tbps):
    done = run_python(*TORCHRUN, processes, "train.py", *as_flags(flags | {"checkpoint_dir": Path("run").resolve()}))
    assert done.returncode == 0 and "Training on cuda:0" in done.stdout, done.stderr[-4000:]
    tbps("test", model_path="run", image_dir=flags["image_dir"], split="val", json="alone.json")
    assert json.loads(Path("alone.json").read_text())["t2i"] == load("run/last.pth.tar")["history"][0]["val"]["t2i"]
