"""Released checkpoints and exports score the same, and released runs and sweeps go on."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tbps import sweep
from tests import tiny
from tests.helpers import load, metrics
from tests.release import interface

METHODS = {
    "09b2e41": tiny.RELEASED_METHODS,
    "640e7c2": ("cmpm", "best", "nam"),
    "dd64ac5": (*tiny.RELEASED_METHODS, "nam", "attributes", "cross_encoder", "tracks", "student"),
}
RUNS = [(release, method) for release, methods in METHODS.items() for method in methods]
# The first release's nafs lacks its CNN's file. Of the latest, those that differ most will do.
REPEATED = [run for run in RUNS if run[0] != "dd64ac5" and run[1] != "nafs"]
REPEATED += [("dd64ac5", "best"), ("dd64ac5", "attributes")]
# Some of their gradient is zero but for rounding, which Adam scales up to a step that depends on the CPU.
NO_GRADIENT = ("k_proj.bias", "key.bias", "in_proj_bias", "_head.0.bias")


def data_of(method):
    return "market" if method == "attributes" else "data"


def assert_same_scores(tbps, run):
    data = data_of(run.name)
    tbps("test", model_path=run / "last.pth.tar", image_dir=data, json="now.json", save_scores="now.npy")
    np.testing.assert_allclose(np.load("now.npy"), np.load(run / "scores.npy"), rtol=1e-5, atol=1e-5)
    now = json.loads(Path("now.json").read_text())
    released = json.loads((run / "test.json").read_text())
    assert released.keys() <= now.keys()
    for key in released.keys() & {"t2i", "i2t", "i2i", "t2i_seen", "t2i_unseen", "seen_in_training", "data_digest"}:
        assert now[key] == pytest.approx(released[key]), key
    assert f"{released['tested_on']} test" in tbps("compare", run).out


def assert_same_end(run, weights_when_stopped):
    """The last epoch has the released losses, and the weights have moved as they did in the release."""
    expected = json.loads((run / "metrics_when_finished.jsonl").read_text().splitlines()[-1])
    found = metrics(run)[-1]
    assert (found["step"], found["lr"]) == (expected["step"], pytest.approx(expected["lr"]))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    if (recorded := run / "weights_when_finished.pt").exists():
        assert_same_moves(weights_when_stopped, interface.weights(run), load(recorded))


def assert_same_moves(start, found, expected):
    """A few steps move a weight very little, so the tolerance is a share of its move and not of its value."""
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        if not weight.is_floating_point():
            assert torch.equal(found[name], weight), name
        elif not name.endswith(NO_GRADIENT):
            has_start = name in start and start[name].shape == weight.shape
            move = weight - start[name] if has_start else weight
            assert (found[name] - weight).norm() <= 0.02 * move.norm() + 1e-6 * max(1, weight.norm()), name


@pytest.mark.parametrize(("release", "method"), RUNS)
def test_a_released_checkpoint_gives_its_scores_and_goes_on_by_its_own_command(method, tbps, restore):
    restore(f"runs/{method}", data_of(method), "models")
    run = Path("runs", method)
    assert_same_scores(tbps, run)
    stopped = interface.weights(run)
    assert "step 6" in tbps("train", *json.loads((run / "flags.json").read_text()), resume=True).out
    assert_same_end(run, stopped)


@pytest.mark.parametrize("method", ["best", "attributes"])
def test_a_finished_run_gives_its_scores_with_its_hubs_and_refitted_heads(method, tbps, restore):
    restore(f"finished/{method}", data_of(method))
    assert_same_scores(tbps, Path("finished", method))


@pytest.mark.parametrize("command", ["adapt", "distil"])
def test_an_interrupted_adaptation_goes_on_by_its_own_command(command, tbps, restore):
    restore(f"jobs/{command}", "finished/best", "clips", "data")
    run = Path("jobs", command)
    stopped = interface.weights(run)
    assert "step 4" in tbps(command, *json.loads((run / "flags.json").read_text())).out
    assert_same_end(run, stopped)


@pytest.mark.parametrize("release", ["09b2e41"])
def test_a_released_run_of_a_recipe_that_builds_on_best_goes_on_too(tbps, restore):
    restore("runs/best", "data", "models")
    Path("mine.toml").write_text('base = "best"')
    flags = ["mine.toml" if flag == "best" else flag for flag in json.loads(Path("runs/best/flags.json").read_text())]
    assert "mine.toml" in flags and "step 6" in tbps("train", *flags, resume=True).out
    assert load("runs/best/last.pth.tar")["settings"]["image_positions"] == "interpolated"


@pytest.mark.parametrize(("release", "method"), REPEATED)
def test_a_released_settings_toml_repeats_its_run(method, tbps, signal_after, restore):
    restore(f"runs/{method}", data_of(method), "models")
    signal_after(5)  # only the first epoch is compared
    tbps("train", recipe=f"runs/{method}/settings.toml", checkpoint_dir="again", status=138)
    released = load(f"runs/{method}/last.pth.tar")
    now = load("again/last.pth.tar")
    assert released["settings"].items() <= now["settings"].items()
    assert now["history"][0]["loss"] == pytest.approx(released["history"][0]["loss"], rel=1e-3)


@pytest.mark.parametrize(("release", "run"), [("640e7c2", "runs/best"), ("dd64ac5", "finished/best")])
@pytest.mark.parametrize("form", ["bundle", "onnx"])
def test_a_released_export_gives_its_scores(run, form, tbps, restore):
    restore(f"exports/{form}", f"{run}/scores.npy", "data")
    tbps("test", model_path=f"exports/{form}", image_dir="data", json="now.json", save_scores="now.npy")
    np.testing.assert_allclose(np.load("now.npy"), np.load(f"{run}/scores.npy"), atol=1e-4)
    assert json.loads(Path("now.json").read_text())["seen_in_training"] == {"images": 0, "identities": 0}


@pytest.mark.parametrize("release", ["640e7c2", "dd64ac5"])
def test_a_released_sweep_is_finished_and_grows_by_a_seed(tbps, monkeypatch, restore):
    restore("sweep*", "data", "models")
    monkeypatch.setattr("tbps.utils.devices.has_fast_bf16", lambda _: False)  # as where it was made
    assert "of which 2 are finished" in tbps("sweep", "sweep.toml", out="sweep").out
    Path("sweep.toml").write_text(Path("sweep.toml").read_text().replace("[0, 1]", "[0, 1, 2]"))
    sweep("sweep.toml", "sweep", in_process=True)
    (row,) = json.loads(tbps("compare", "sweep", split="test", format="json").out)
    assert row["seeds"] == [0, 1, 2]


@pytest.mark.parametrize("release", ["09b2e41_unsplit"])  # the first release's run on a file with no splits
def test_a_released_run_that_made_its_own_splits_is_scored_on_them_and_knows_its_training_images(tbps, restore):
    restore("run", "data")
    tbps("test", model_path="run/last.pth.tar", image_dir="data", json="now.json", save_scores="now.npy")
    np.testing.assert_allclose(np.load("now.npy"), np.load("run/scores.npy"), atol=1e-5)
    assert json.loads(Path("now.json").read_text())["seen_in_training"] == {"images": 0, "identities": 0}

    annotations = Path("data/reid_raw.json")
    annotations.write_text(json.dumps([row | {"split": "test"} for row in json.loads(annotations.read_text())]))
    tbps("test", model_path="run/last.pth.tar", image_dir="data", json="now.json")
    assert json.loads(Path("now.json").read_text())["seen_in_training"] == {"images": 12, "identities": 6}
