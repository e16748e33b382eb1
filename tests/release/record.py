"""Records what a release stores. Run it with that release's code, from a checkout of its commit.

    cp tests/release/record.py CHECKOUT/tests/release && cd CHECKOUT && python -m tests.release.record COMMIT.tar.xz

The archive holds a drawn data set; runs that were stopped within their second epoch, with their scores and the metrics
that they went on to reach; exports; a sweep; and indexes of crops and of footage, with their answers to one query.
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

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", ORT_DISABLE_TELEMETRY="1")

from tbps import Index, forget, load_model
from tbps.cli import main
from tbps.datasets.sample import write_sample
from tbps.training.step import Stepper
from tests import tiny
from tests.helpers import as_flags
from tests.videos import Blobs, write_video

QUERY = "a person in a red jacket and blue trousers"
RUNS = {"cmpm": {"cnn_stages": 2, "lstm_size": 16, "feature_size": 16}, "best": {}, "nam": {}}
SWEEP = """recipe = "best"
seeds = [0, 1]
[settings]
backbone = "models/siglip"
image_dir = "data"
image_size = "64x32"
frozen_layers = 2
batch_size = 8
num_epoches = 1
[variants.only]
"""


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
    flags = tiny.flags_for(method, Path("models"), "data", checkpoint_dir=folder, **RUNS[method])
    with stopped_after(6):
        run("train", **flags, status=138)
    outputs = {"json": folder / "test.json", "save_scores": folder / "scores.npy"}
    run("test", model_path=folder / "last.pth.tar", image_dir="data", **outputs)
    (folder / "flags.json").write_text(json.dumps(as_flags(flags)))
    finished = shutil.copytree(folder, Path("finished", method))
    run("train", **flags | {"checkpoint_dir": finished}, resume=True)
    shutil.copy(finished / "metrics.jsonl", folder / "metrics_when_finished.jsonl")


def record_index(name, source, model, **options):
    """Someone is forgotten before the answers are taken."""
    folder = Path("indexes", name)
    forget(folder, Index.build(source, folder, load_model(model), **options).search(QUERY)[0].number)
    matches = [
        {"path": os.path.relpath(match.path), "score": match.score, "number": match.number}
        | {"box": match.box, "frame": match.frame, "start": match.start, "end": match.end}
        for match in Index(folder).search(QUERY, 99)
    ]
    folder.with_suffix(".json").write_text(json.dumps({"query": QUERY, "matches": matches}))


def record_files(archive):
    write_sample(Path("data"), 12)
    tiny.write_backbone(Path("models/siglip"), "siglip")
    for method in RUNS:
        record_run(method)
    for form in ("bundle", "onnx"):
        run("export", "runs/best/last.pth.tar", format=form, out=f"exports/{form}")
    write_video("clips/gate/a.mp4", started="2026-03-01T14:02:10Z")
    record_index("crops", "data/imgs", "exports/onnx")
    record_index("footage", "clips", "runs/best/last.pth.tar", detect=True, detector=Blobs())
    Path("sweep.toml").write_text(SWEEP)
    run("sweep", "sweep.toml", out="sweep")
    for unneeded in [*Path().rglob("*.log"), *Path().rglob("report.html")]:
        unneeded.unlink()
    with tarfile.open(archive, "w:xz", preset=9) as files:
        for name in ("data", "clips", "models", "runs", "exports", "indexes", "sweep", "sweep.toml"):
            files.add(name)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_files(archive)
