"""Records a release: run it with that release's code, from a checkout of that commit.

    cp -r tests/release CHECKOUT/tests && cd CHECKOUT && python -m tests.release.record OUT_FOLDER

It writes interface.json and files.tar.xz. The archive holds a drawn data set and, for every method, a run that was
stopped within its second epoch, with its scores and the metrics that the run went on to reach.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import torch

from tbps.cli import main
from tbps.datasets.sample import write_sample
from tbps.models.cnn import Cnn
from tbps.recipe import RECIPES, resolve
from tbps.search.index import Index
from tbps.settings import Settings
from tbps.training.step import Stepper
from tests import tiny
from tests.helpers import as_flags
from tests.release import interface

QUERY = "a person in a red jacket and blue trousers"
# These keep the archive small. NAFS's CNN starts from coarse weights and stays there, so that it compresses well.
SMALL = {
    "nafs": {"model_path": "cnn.pth", "branch_lr_factor": 0, "optimizer": "sgd", "adam_alpha": 0, "lr": 0.01},
    "cmpm": {"cnn_stages": 2, "lstm_size": 16, "feature_size": 16},
    "irra": {"optimizer": "sgd", "adam_alpha": 0, "lr": 0.001},
}


def run(*arguments, status=0, **flags):
    assert main([*arguments, *as_flags(flags)]) == status


def stopped_after(steps):
    original, done = Stepper.update, []

    def update(self):
        done.append(original(self))
        if len(done) == steps:
            signal.raise_signal(signal.SIGUSR1)

    return patch.object(Stepper, "update", update)


def record_run(method):
    folder = Path("runs", method)
    flags = tiny.flags_for(method, Path("models"), "data", checkpoint_dir=folder, **SMALL.get(method, {}))
    with stopped_after(6):
        run("train", **flags, status=138)
    outputs = {"json": folder / "test.json", "save_scores": folder / "scores.npy"}
    run("test", model_path=folder / "last.pth.tar", image_dir="data", **outputs)
    (folder / "flags.json").write_text(json.dumps(as_flags(flags)))
    finished = shutil.copytree(folder, Path("finished", method))
    run("train", **flags | {"checkpoint_dir": finished}, resume=True)
    shutil.copy(finished / "metrics.jsonl", folder / "metrics_when_finished.jsonl")
    for name in ("train.log", ".lock"):
        (folder / name).unlink(missing_ok=True)
    if method != "cmpm":  # one example of a best model is enough
        shutil.rmtree(folder / "model_best")


def record_files(archive):
    write_sample(Path("data"), 12)
    tiny.write_bert(Path("models/bert"))
    for kind in ("clip", "siglip"):
        tiny.write_backbone(Path("models", kind), kind)
    cnn = Cnn(Settings(image_model="resnet_tiny"))
    torch.save({key: tensor.sign() / 16 for key, tensor in cnn.state_dict().items() if tensor.ndim == 4}, "cnn.pth")
    for method in tiny.RELEASED_METHODS:
        record_run(method)
    for method in ("nafs", "best"):
        run("index", "data/imgs", model_path=f"runs/{method}/last.pth.tar", out=f"indexes/{method}")
        matches = {os.path.relpath(match.path): match.score for match in Index(f"indexes/{method}").search(QUERY, 24)}
        Path(f"indexes/{method}.json").write_text(json.dumps({"query": QUERY, "matches": matches}))
    with tarfile.open(archive, "w:xz", preset=9) as files:
        for name in ("data", "models", "runs", "indexes"):
            files.add(name)


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    sections = {
        "flags": interface.flags(),
        "routes": interface.routes(),
        "recipes": {name: resolve({"recipe": name}).stored() for name in RECIPES} | {"": resolve({}).stored()},
    }
    lines = {
        title: ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in section.items())
        for title, section in sections.items()
    }
    body = ",\n".join(f' "{title}": {{\n{text}\n }}' for title, text in lines.items())
    (out / "interface.json").write_text(f"{{\n{body}\n}}\n")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_files(out / "files.tar.xz")
