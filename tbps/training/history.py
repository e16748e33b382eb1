"""A run's line an epoch, in metrics.jsonl and TensorBoard."""

import json
from pathlib import Path
from typing import Any

from tbps.results import EpochLine
from tbps.run_folder import METRICS, TENSORBOARD
from tbps.utils import distributed
from tbps.utils.directory import write_text


class History:
    """The checkpoint's copy is the true one. The file is written anew from it, so no line is ever torn or doubled."""

    def __init__(self, folder: Path, lines: list[EpochLine], tensorboard: bool) -> None:
        self.folder, self.lines = folder, lines
        self._board: Any = None
        self._on_board = len(lines)
        if tensorboard and distributed.is_writer():
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(folder / TENSORBOARD, purge_step=lines[-1]["step"] + 1 if lines else None)

    def write(self) -> None:
        """Brings the file and TensorBoard up to date."""
        if not self.lines or not distributed.is_writer():
            return
        write_text(self.folder / METRICS, "".join(json.dumps(line) + "\n" for line in self.lines))
        for line in self.lines[self._on_board :] if self._board else []:
            scalars: dict[str, dict[Any, float]] = {"lr": dict(enumerate(line["lr"])), "loss": line["loss"]}
            if line["val"]:
                scalars[line["val"]["split"]] = line["val"]["t2i"]
            for title, values in scalars.items():
                for name, value in values.items():
                    self._board.add_scalar(f"{title}/{name}", value, line["step"])
            self._board.flush()
        self._on_board = len(self.lines)

    def close(self) -> None:
        """Closes TensorBoard's file."""
        if self._board:
            self._board.close()
