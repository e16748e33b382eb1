"""A run's curves: a line an epoch in metrics.jsonl, finer ones in steps.jsonl, and both in TensorBoard."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tbps.models.run_folder import METRICS, STEPS, TENSORBOARD, read_steps
from tbps.utils import distributed
from tbps.utils.directory import write_text
from tbps.utils.results import EpochLine, StepLine


class History:
    """The checkpoint holds the epochs' lines, and metrics.jsonl is written anew from those, so none is torn or doubled.

    No file is touched before the first `write`. `step` is where the run starts or resumes.
    """

    def __init__(self, folder: Path, lines: list[EpochLine], tensorboard: bool, *, step: int | None = None) -> None:
        self.folder, self.lines, self.tensorboard = folder, lines, tensorboard
        self._first_step = (lines[-1]["step"] if lines else 0) if step is None else step
        self._steps: list[StepLine] = []  # not yet written
        self._started, self._on_board = False, len(lines)
        self._board: Any = None

    def add_step(self, line: StepLine) -> None:
        """Records one step. It is written at once if the files are in use already."""
        if distributed.is_writer():
            self._steps.append(line)
            if self._started:
                self._write_steps()

    def write(self) -> None:
        """Brings the files and TensorBoard up to date."""
        if not distributed.is_writer():
            return
        if not self._started:
            self._start()
        self._write_steps()
        if self.lines:
            write_text(self.folder / METRICS, _json_lines(self.lines))
        for line in self.lines[self._on_board :]:
            self._plot("lr", dict(enumerate(line["lr"])), line["step"])
            self._plot("loss", line["loss"], line["step"])
            validations: list[Any] = [*line.get("val_steps", []), line]
            for validation in validations:
                if result := validation["val"]:
                    self._plot(result["split"], result["t2i"], validation["step"])
        self._on_board = len(self.lines)
        if self._board:
            self._board.flush()

    def _start(self) -> None:
        """Forgets the steps that an earlier process took after its last checkpoint: they are taken again."""
        self._started = True
        kept = [line for line in read_steps(self.folder) if line["step"] <= self._first_step]
        write_text(self.folder / STEPS, _json_lines(kept))
        if self.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            purged = self._first_step + 1 if self._first_step else None
            self._board = SummaryWriter(self.folder / TENSORBOARD, purge_step=purged)

    def _write_steps(self) -> None:
        try:
            with (self.folder / STEPS).open("a") as file:
                file.write(_json_lines(self._steps))
        except OSError:  # a full disk must not cost the steps since the last checkpoint; saving will report it
            return
        for line in self._steps:
            self._plot("step_lr", dict(enumerate(line["lr"])), line["step"])
            self._plot("step_loss", line["loss"], line["step"])
            self._plot(
                "step",
                {"gradient_norm": line["gradient_norm"], "pairs_per_second": line["pairs_per_second"]},
                line["step"],
            )
        self._steps.clear()

    def _plot(self, title: str, values: Mapping[Any, float | None], step: int) -> None:
        for name, value in values.items():
            if self._board and value is not None:
                self._board.add_scalar(f"{title}/{name}", value, step)

    def close(self) -> None:
        """Closes TensorBoard's file."""
        if self._board:
            self._board.close()


def _json_lines(lines: Iterable[object]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
