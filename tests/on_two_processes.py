"""Launched by test_distributed.py under torchrun. One launch does all the work, as each costs seconds."""

import io
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from tbps.cli import main
from tbps.evaluation import report
from tbps.training.step import Stepper
from tbps.utils import distributed
from tests import tiny
from tests.datasets.test_fields import train_the_example
from tests.helpers import as_flags
from tests.shortcuts import blank_chart, take_shortcuts


def train(flags, stop_after=0):
    original, updates = Stepper.update, []

    def update(self):
        updates.append(original(self))
        if len(updates) == stop_after and distributed.rank() == 1:  # one process alone is told
            signal.raise_signal(signal.SIGUSR1)

    with patch.object(Stepper, "update", update):
        assert main(["train", *as_flags(flags), "--resume"]) == (138 if stop_after else 0)


def caption(models, data, out):
    flags = {"captioner": models / "llava", "per_image": 1, "batch_size": 5, "precision": "fp32"}
    with redirect_stdout(said := io.StringIO()):
        assert main(["caption", str(data / "imgs"), "--out", str(out), *as_flags(flags)]) == 0
    assert said.getvalue().count("Wrote") == distributed.is_writer()


if __name__ == "__main__":
    take_shortcuts()
    report.draw = blank_chart
    models, data, out = map(Path, sys.argv[1:])
    caption(models, data, out / "two.jsonl")
    for micro in (0, 4):
        found = {name: tiny.gradients(f) for name, f in tiny.every_loss(models, data, micro_batch_size=micro).items()}
        torch.save(found, out / f"gradients {micro} {distributed.rank()}")
    for method in tiny.METHODS:
        train(tiny.flags_for(method, models, data, checkpoint_dir=out / method))
    for method in ("nafs", "rde"):
        for stop_after in (3, 3, 0):
            train(tiny.flags_for(method, models, data, checkpoint_dir=out / f"{method} resumed"), stop_after)
    checked = train_the_example(models, out / "fields", micro_batch_size=3, checkpoint_dir=out / "example")
    (out / f"checked {distributed.rank()}").write_text(str(checked))
    damaged = {"recipe": "demo", "image_dir": out / "damaged", "batch_size": 8, "checkpoint_dir": out / "stopped"}
    (out / f"status {distributed.rank()}").write_text(str(main(["train", *as_flags(damaged)])))
