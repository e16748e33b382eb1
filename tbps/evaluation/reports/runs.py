"""Finds runs, and reads what a comparison needs of each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbps.evaluation.results import SELECTIONS, position, selection_score, split_title
from tbps.models.run_folder import METRICS, RECORD, REPLACED, SETTINGS, SPLITS, read_metrics, read_record, read_settings
from tbps.settings import ABOUT, Settings
from tbps.utils.aliases import Flags
from tbps.utils.directory import read_json
from tbps.utils.errors import UserError
from tbps.utils.results import EpochLine, Result, RunRecord

SEED_FOLDER = re.compile(r"seed_\d+")


@dataclass(frozen=True)
class Run:
    """What a comparison needs of one run."""

    name: str  # its folder
    settings: Flags  # those that are compared, and that had an effect
    results: dict[tuple[str, str], Any]  # by what was scored, and how the model was selected; {} if there is none yet
    idle_settings: Flags = field(default_factory=dict)  # those that should have had no effect
    variant: str = ""  # where it was found below a folder: its path from there, without `seed_N`
    seed: int = 0
    history: list[EpochLine] = field(default_factory=list)
    training_digest: str = ""  # the first release recorded none


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Each folder is a run, or has runs below it."""
    runs = []
    for folder in folders:
        below = [] if (folder / SETTINGS).is_file() else _runs_below(folder)
        for path in below:
            parts = path.relative_to(folder).parts
            parts = parts[:-1] if SEED_FOLDER.fullmatch(parts[-1]) else parts
            prefix = [str(folder)] if len(folders) > 1 else []
            runs.append(read_run(path, variant="/".join([*prefix, *parts]) or folder.resolve().name))
        if not below:
            runs.append(read_run(folder))
    return runs


def _runs_below(folder: Path) -> list[Path]:
    found = [path.parent for path in folder.rglob(METRICS.name) if (path.parent / SETTINGS).is_file()]
    return sorted((path for path in found if path.name != REPLACED.name), key=_natural_order)


def _natural_order(path: Path) -> list[int | str]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def read_run(folder: Path, *, variant: str = "") -> Run:
    """Reads a run's log folder. It imports no plug-in."""
    if not (folder / SETTINGS).is_file() or not (folder / METRICS).is_file() or not (lines := read_metrics(folder)):
        raise UserError(
            f"{folder} has no {SETTINGS} and {METRICS}, and no run below it. "
            "Give the log folder of a run that has finished an epoch."
        )
    settings = read_settings(folder)
    record, how = read_record(folder), SELECTIONS[settings.select_on]
    best_step, validation = _selected(settings, lines, record)
    results: dict[tuple[str, str], Any] = {}
    if validation:
        done = lines[-1]["epoch"] + 1
        unfinished = f", {done} of {settings.num_epoches} epochs" if done < settings.num_epoches else ""
        results[f"{split_title(validation)}, in training{unfinished}", how] = validation
    for path, result in saved_results(folder):
        step = _step_in_run(result, lines, record)
        if step is None:
            chosen = "NOT OF THIS RUN"
        elif step == best_step and result["selected_on"] != "none":
            chosen = how
        else:
            chosen = f"{position(result['epoch'], step, result.get('within_epoch', False))}, not selected"
        scored_on = split_title(result)
        results[f"{scored_on} ({path.name})" if (scored_on, chosen) in results else scored_on, chosen] = result

    values = {name: value for name, value in settings.stored().items() if name not in ABOUT or ABOUT[name].compared}
    if Path(settings.image_dir).parts[-2:] == (folder.name, "sample"):
        values["image_dir"] = "generated sample"
    idle = {name: value for name, value in values.items() if name in ABOUT and not ABOUT[name].used(settings)}
    return Run(
        name=str(folder),
        settings={name: value for name, value in values.items() if name not in idle},
        results=results or {("nothing yet", how): {}},
        idle_settings=idle,
        variant=variant,
        seed=settings.seed,
        history=lines,
        training_digest=record["training_digest"] if record else "",
    )


def _selected(settings: Settings, lines: list[EpochLine], record: RunRecord | None) -> tuple[int, Result | None]:
    """The selected model's step, and its validation result."""
    if record and record["selected_step"] is not None:
        return record["selected_step"], record["selected"]
    best = max(lines, key=lambda line: selection_score(settings, line))
    return best["step"], best["val"]


def _step_in_run(result: Result, lines: list[EpochLine], record: RunRecord | None) -> int | None:
    """The step of the model that was tested, or None if it was another run's."""
    if record and "run_id" in result:
        return result["step"] if result["run_id"] == record["run_id"] else None
    # The first release had no ids, but an epoch's mean losses are as good as one.
    return next((line["step"] for line in lines if line["loss"] == result.get("training_loss")), None)


def saved_results(folder: Path) -> Iterator[tuple[Path, Any]]:
    """Each result that `test --json` wrote into the folder, with its file."""
    for path in sorted(set(folder.glob("*.json")) - {folder / RECORD, folder / SPLITS}):
        content = read_json(path)
        for result in content if isinstance(content, list) else [content]:
            if isinstance(result, dict) and {"t2i", "tested_on", "split", "selected_on"} <= result.keys():
                yield path, result
