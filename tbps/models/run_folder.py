"""The names of what a run leaves, and keeping one run from destroying another."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import cast

from tbps.settings import Settings, read_recipe, upgraded, validate
from tbps.utils import EpochLine, RunRecord, StepLine, UserError, check_format, makedir, read_json, read_text, refusing
from tbps.utils.jobs import read_journal

LAST = Path("last.pth.tar")
BEST = Path("model_best/best_model.pth.tar")
METRICS = Path("metrics.jsonl")
SETTINGS = Path("settings.toml")
SPLITS = Path("splits.json")
REPORT = Path("report.html")
TENSORBOARD = Path("tensorboard")
STEPS = Path("steps.jsonl")
RECORD = Path("run.json")
ERROR = Path("error.txt")  # why a run of a sweep has failed
REPLACED = Path("replaced")  # holds an overwritten run until the new one has a best model
DATA_PLACE = Path(".data_place")  # beside the checkpoints, which are handed on and so do not say where the data lies
RECORD_VERSION = 1


def run_folders(settings: Settings) -> tuple[Path, Path]:
    """Gives the checkpoint folder and the log folder. One that is not given is the other, or else lies under runs/."""
    default = str(Path("runs") / (settings.nsave or Path(settings.recipe).stem or settings.method))
    is_named = settings.nsave or settings.checkpoint_dir or settings.log_dir
    if settings.resume and not is_named and Path(settings.recipe).name == SETTINGS.name:
        original = Path(settings.recipe).parent
        if Path(default, LAST).is_file() and not original.samefile(default):  # without --resume, a repeat goes there
            raise UserError(f"Which run do you want to resume, {original} or {default}? Give it as --checkpoint_dir.")
        default = str(original)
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
    """Finds the files that `--save_every` left, by epoch."""
    matches = ((re.fullmatch(r"(\d+)\.pth\.tar", path.name), path) for path in folder.glob("*.pth.tar"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def earlier_run(settings: Settings) -> list[Path]:
    """Finds the files of an earlier run that this one would replace."""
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


def set_earlier_run_aside(settings: Settings) -> None:
    """Moves the files of the run that is in this one's folders into `replaced/`.

    If an older run is still there, the one in between never had a best model. So it is that one which is deleted.
    """
    checkpoints, logs = run_folders(settings)
    is_taken = (checkpoints / REPLACED / BEST).is_file()
    for path in (*earlier_run(settings), *(logs / name for name in (SETTINGS, RECORD, STEPS, REPORT, SPLITS))):
        if is_taken:
            path.unlink(missing_ok=True)
        elif path.is_file():
            folder = checkpoints if path.suffix == ".tar" else logs
            makedir(target := (folder / REPLACED / path.relative_to(folder)).parent)
            path.replace(target / path.name)
    shutil.rmtree(logs / TENSORBOARD, ignore_errors=True)


def delete_replaced_run(settings: Settings) -> None:
    """Deletes what `set_earlier_run_aside` kept, and nothing else."""
    for folder in (place / REPLACED for place in run_folders(settings)):
        names = (LAST, BEST, BEST.name, METRICS, SETTINGS, RECORD, STEPS, REPORT, SPLITS)
        for path in (*(folder / name for name in names), *numbered_checkpoints(folder).values()):
            path.unlink(missing_ok=True)
        for emptied in (folder / BEST.parent, folder):
            with suppress(OSError):
                emptied.rmdir()


def read_settings(folder: Path) -> Settings:
    """Reads a run's settings, whichever release wrote them. Its plug-ins are not loaded."""
    return validate(upgraded(read_recipe(str(folder / SETTINGS), plugins=False), folder / SETTINGS))


def read_record(folder: Path) -> RunRecord | None:
    """Reads the folder's run.json. The first release wrote none."""
    record = read_json(folder / RECORD) if (folder / RECORD).is_file() else None
    if not isinstance(record, dict) or "training_digest" not in record:
        return None
    check_format(folder / RECORD, record["format_version"], RECORD_VERSION)
    return cast(RunRecord, record)


def read_steps(folder: Path) -> list[StepLine]:
    """Reads the lines of the folder's steps.jsonl. One that a kill has cut short is left out."""
    return list(read_journal(folder / STEPS)) if (folder / STEPS).is_file() else []


def read_metrics(folder: Path) -> list[EpochLine]:
    """Reads the lines of the folder's metrics.jsonl."""
    fix = "`tbps train --resume` writes it again."
    with refusing(f"{folder / METRICS} is damaged", fix, ValueError, RecursionError):
        return [json.loads(line) for line in read_text(folder / METRICS).splitlines() if line.strip()]
