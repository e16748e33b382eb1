import json
import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.datasets.test_fields import write_fields
from tests.helpers import TORCHRUN, assert_same_gradients, assert_same_run, load, metrics, run_python
from tests.on_two_processes import caption

pytestmark = pytest.mark.slow  # they share one launch of torchrun


@pytest.fixture(scope="module")
def uneven(data, tmp_path_factory):
    """Its val split has 9 images and 17 captions: neither divides by the batch or by two."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("uneven") / "data")
    records = json.loads((folder / "reid_raw.json").read_text())
    records = records[:15] + [record | {"split": "val", "id": max(record["id"], 9)} for record in records[15:]]
    records[-1]["captions"].pop()
    (folder / "reid_raw.json").write_text(json.dumps(records))
    tiny.data_for("attributes", folder)  # before two processes both write it
    return folder


@pytest.fixture(scope="module")
def out(models, data, uneven, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    image = shutil.copytree(uneven, folder / "damaged") / "imgs/camera_2/00004.png"
    image.write_bytes(image.read_bytes()[:200])
    write_fields(data, folder / "fields")
    done = run_python(*TORCHRUN, 2, "-m", "tests.on_two_processes", models, uneven, folder)
    assert done.returncode == 0, done.stderr[-6000:]
    (folder / "stderr").write_text(done.stderr)
    return folder


@pytest.mark.parametrize("method", tiny.METHODS)
def test_two_processes_have_the_gradients_of_one(method, out, models, uneven):
    losses, gradients = tiny.gradients(tiny.every_loss(models, uneven)[method])
    for name in ("0 0", "0 1", "4 0", "4 1"):  # whole and in micro-batches, on each process
        found_losses, found = load(out / f"gradients {name}")[method]
        assert found_losses == pytest.approx(losses, rel=1e-5)
        assert_same_gradients(found, gradients)


@pytest.mark.parametrize("method", tiny.METHODS)
def test_two_processes_log_the_score_that_test_finds_alone(method, out, uneven, tbps):
    data = tiny.data_for(method, uneven)
    tbps("test", model_path=out / method / "last.pth.tar", image_dir=data, split="val", json="alone.json")
    alone, lines = json.loads(Path("alone.json").read_text()), metrics(out / method)
    assert len(lines) == 2 and (out / method / "train.log").read_text().count("Settings:") == 1
    assert all(lines[-1]["val"][key] == alone[key] for key in ("t2i", "i2t", "i2i", "captions", "images"))


def test_two_processes_take_the_steps_of_one(out, models, uneven, tbps):
    tbps("train", **tiny.flags_for("irra", models, uneven, checkpoint_dir="alone"))  # no dropout, no BatchNorm
    for one, two in zip(metrics(Path("alone")), metrics(out / "irra"), strict=True):
        assert (one["step"], one["lr"]) == (two["step"], two["lr"])
        assert two["loss"] == pytest.approx(one["loss"], rel=1e-5)


@pytest.mark.parametrize("method", ["nafs", "rde"])
def test_two_processes_resume_exactly(method, out):
    assert_same_run(out / method, out / f"{method} resumed")


def test_each_of_two_processes_sees_the_right_fields_of_every_pair(out):
    assert [(out / f"checked {rank}").read_text() for rank in (0, 1)] == ["32", "32"]


def test_two_processes_write_the_captions_that_one_does(out, models, uneven):
    caption(models, uneven, out / "one.jsonl")
    assert (out / "two.jsonl").read_text() == (out / "one.jsonl").read_text()


def test_a_bad_image_on_one_process_saves_and_ends_both(out):
    assert [(out / f"status {rank}").read_text() for rank in (0, 1)] == ["2", "2"]
    assert "00004.png" in (out / "stderr").read_text() and (out / "stopped/last.pth.tar").exists()
