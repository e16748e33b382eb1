"""The names of what a run leaves, and keeping one run from destroying another."""

import json
import re
import shutil
from pathlib import Path

from tbps.errors import UserError
from tbps.results import EpochLine
from tbps.settings import Settings
from tbps.utils.directory import makedir, read_text

LAST = Path("last.pth.tar")
BEST = Path("model_best/best_model.pth.tar")
METRICS = Path("metrics.jsonl")
SETTINGS = Path("settings.toml")
SPLITS = Path("splits.json")
REPORT = Path("report.html")
TENSORBOARD = Path("tensorboard")


def run_folders(settings: Settings) -> tuple[Path, Path]:
    """The checkpoint folder and the log folder. One that is not given is the other, or else lies under runs/."""
    default = str(Path("runs") / (settings.nsave or Path(settings.recipe).stem or settings.method))
    if settings.resume and not settings.nsave and Path(settings.recipe).name == SETTINGS.name:
        default = str(Path(settings.recipe).parent)
    return (
        Path(settings.checkpoint_dir or settings.log_dir or default),
        Path(settings.log_dir or settings.checkpoint_dir or default),
    )


def make_run_folders(settings: Settings) -> None:
    """Makes the folders that a run writes to."""
    checkpoints, logs = run_folders(settings)
    makedir(logs)
    makedir(checkpoints / BEST.parent)


def numbered_checkpoints(folder: Path) -> dict[int, Path]:
    """The files that `--save_every` left, by epoch."""
    matches = ((re.fullmatch(r"(\d+)\.pth\.tar", path.name), path) for path in folder.glob("*.pth.tar"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def earlier_run(settings: Settings) -> list[Path]:
    """The files of an earlier run that this one would replace."""
    checkpoints, logs = run_folders(settings)
    files = [checkpoints / LAST, checkpoints / BEST, checkpoints / BEST.name, logs / METRICS]
    return [path for path in (*files, *numbered_checkpoints(checkpoints).values()) if path.is_file()]


def refuse_to_replace(settings: Settings) -> None:
    """Refuses to start where an earlier run is, unless `overwrite` is set."""
    if (files := earlier_run(settings)) and not settings.overwrite:
        raise UserError(
            f"{files[0]} belongs to an earlier run. Continue it with --resume, choose another --checkpoint_dir "
            "and --log_dir, or replace it with --overwrite."
        )


def remove_earlier_run(settings: Settings) -> None:
    """Deletes the files of the run that is in this one's folders."""
    logs = run_folders(settings)[1]
    for path in (*earlier_run(settings), logs / REPORT, logs / SPLITS):
        path.unlink(missing_ok=True)
    shutil.rmtree(logs / TENSORBOARD, ignore_errors=True)


def read_metrics(folder: Path) -> list[EpochLine]:
    """The lines of the folder's metrics.jsonl."""
    try:
        return [json.loads(line) for line in read_text(folder / METRICS).splitlines() if line.strip()]
    except json.JSONDecodeError as error:
        raise UserError(f"{folder / METRICS} is damaged: {error.msg}. `train --resume` writes it again.") from None
