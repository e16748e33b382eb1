"""Finds runs, reads what a comparison needs of each, and groups those that differ in nothing but their seed."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from tbps.evaluation.results import SELECTIONS, position, selection_score, split_title
from tbps.models import run_folder
from tbps.models.run_folder import ERROR, METRICS, SETTINGS
from tbps.settings import ABOUT, Settings
from tbps.utils import EpochLine, Result, RunRecord, UserError, log, read_json

SEED_FOLDER = re.compile(r"seed_\d+")
DATA_IN_NAME = re.compile(r"(^|,|(?<=/))(image_dir|anno_dir|columns)=[^,]*")  # of a variant in a sweep's grid
NO_RESULT = cast(Result, {})


class RunLog:
    """What a comparison needs of a run's log folder. Reading it imports no plug-in."""

    def __init__(self, folder: Path, variant: str = "") -> None:
        if (folder / ERROR).is_file():
            raise UserError(f"{folder} has failed, as its {ERROR} says. Repeat the sweep, or else delete that file.")
        has_logs = (folder / SETTINGS).is_file() and (folder / METRICS).is_file()
        self.history = run_folder.read_metrics(folder) if has_logs else []
        if not self.history:
            raise UserError(
                f"{folder} has no {SETTINGS} and {METRICS}, and no run below it. "
                "Give the log folder of a run that has finished an epoch."
            )
        settings = run_folder.read_settings(folder)
        record = run_folder.read_record(folder)
        self.name = str(folder)
        self.variant = variant  # where it was found below a folder: its path from there, without `seed_N`
        self.seed = settings.seed
        self.losses = [line["loss"] for line in self.history]  # two runs with the same are copies
        self.training_digest = record["training_digest"] if record else ""  # the first release recorded none
        self.results = _results(folder, settings, self.history, record)

        values = {name: value for name, value in settings.stored().items() if name not in ABOUT or ABOUT[name].compared}
        if Path(settings.image_dir).parts[-2:] == (folder.name, "sample"):
            values["image_dir"] = "generated sample"
        # The idle settings are those that should have had no effect.
        self.idle_settings = {name: values[name] for name in values if name in ABOUT and not ABOUT[name].used(settings)}
        self.settings = {name: values[name] for name in values if name not in self.idle_settings}


class SeedGroup(NamedTuple):
    """The runs of one row, in the order of their seeds."""

    scored_on: str
    checkpoint: str
    runs: list[RunLog]
    results: list[Result]

    @property
    def name(self) -> str:
        """The variant's name without its data set, or else the runs' folders."""
        folders = [Path(run.name) for run in self.runs]
        if variant := DATA_IN_NAME.sub("", self.runs[0].variant).replace("/,", "/").strip(",/"):
            data = Path(self.runs[0].settings["image_dir"].rstrip("/").removesuffix("/imgs")).name
            return "/".join(part for part in variant.split("/") if part != data) or variant
        if len({folder.parent for folder in folders}) == 1 and all(SEED_FOLDER.fullmatch(f.name) for f in folders):
            return "default" if self.runs[0].variant else str(folders[0].parent)  # a grid of nothing but data sets
        return ", ".join(map(str, folders))

    @property
    def test_set(self) -> tuple[object, ...]:
        """What has to be equal for two rows' scores to be compared."""
        result = self.results[0]
        data = result.get("data_digest") or self.scored_on
        return result.get("split"), "tested_on" in result, data, result.get("captions")


def find_runs(folders: Sequence[Path]) -> list[RunLog]:
    """Reads the runs in these folders. Each is a run, or has runs below it."""
    runs = []
    for folder in folders:
        below = [] if (folder / SETTINGS).is_file() else _runs_below(folder)
        for path in below:
            parts = path.relative_to(folder).parts
            parts = parts[:-1] if SEED_FOLDER.fullmatch(parts[-1]) else parts
            prefix = [str(folder)] if len(folders) > 1 else []
            runs.append(RunLog(path, "/".join([*prefix, *parts]) or folder.resolve().name))
        if not below:
            runs.append(RunLog(folder))
    return runs


def _runs_below(folder: Path) -> list[Path]:
    found = [path.parent for path in folder.rglob(METRICS.name) if (path.parent / SETTINGS).is_file()]
    for path in [path for path in found if (path / ERROR).is_file()]:  # its results may be of data that has changed
        log.warning("%s has failed, so it is left out. Its %s says why", path, ERROR)
        found.remove(path)
    return sorted((path for path in found if path.name != run_folder.REPLACED.name), key=_natural_order)


def _natural_order(path: Path) -> list[int | str]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def _results(
    folder: Path, settings: Settings, lines: list[EpochLine], record: RunRecord | None
) -> dict[tuple[str, str, str], Result]:
    """Collects the selected model's validation and the saved tests, by what was scored, which model, and how."""
    how = SELECTIONS[settings.select_on]
    if record and record["selected_step"] is not None:
        best_step = record["selected_step"]
        validation = record["selected"]
    else:
        best = max(lines, key=lambda line: selection_score(settings, line["epoch"], line["val"]))
        best_step = best["step"]
        validation = best["val"]
    results = {}
    done = lines[-1]["epoch"] + 1
    unfinished = f", {done} of {settings.num_epoches} epochs" if done < settings.num_epoches else ""
    if validation:
        if record:
            validation.setdefault("validated_on", record["trained_on"])
        results[f"{split_title(validation)}, in training{unfinished}", how, _scoring(validation)] = validation
    for path, result in saved_results(folder):
        step = _step_in_run(result, lines, record)
        if step is None:
            chosen = "NOT OF THIS RUN"
        elif step == best_step and result["selected_on"] != "none":
            chosen = how + unfinished
        else:
            chosen = f"{position(result['epoch'], step, result.get('within_epoch', False))}, not selected"
        chosen += ", CHANGED CODE" if "changed_code" in result.get("scored_with", {}) else ""
        key = split_title(result), chosen, _scoring(result)
        if results.setdefault(key, result)["t2i"] != result["t2i"]:  # otherwise it is the same test, saved twice
            results[f"{key[0]} ({path.name})", *key[1:]] = result
    return results or {("nothing yet", how, ""): NO_RESULT}


def _scoring(result: Result) -> str:
    """Says what a result's scores depend on, besides the model. Re-ranked scores are not compared."""
    options = {name: value for name, value in result.get("scored_with", {}).items() if name != "rerank_weight"}
    return json.dumps([options, *map(result.get, ("data_digest", "captions", "images"))], sort_keys=True)


def _step_in_run(result: Result, lines: list[EpochLine], record: RunRecord | None) -> int | None:
    """Gives the step of the model that was tested, or None if it was another run's."""
    if record and "run_id" in result:
        return result["step"] if result["run_id"] == record["run_id"] else None
    # The first release had no ids, but an epoch's mean losses are as good as one.
    return next((line["step"] for line in lines if line["loss"] == result.get("training_loss")), None)


def saved_results(folder: Path) -> Iterator[tuple[Path, Result]]:
    """Yields each result that `test` wrote into the folder, with its file."""
    for path in sorted(set(folder.glob("*.json")) - {folder / run_folder.RECORD, folder / run_folder.SPLITS}):
        content = read_json(path)
        for result in content if isinstance(content, list) else [content]:
            if isinstance(result, dict) and {"t2i", "tested_on", "split", "selected_on"} <= result.keys():
                yield path, cast(Result, result)


def run_folder_of(checkpoint: Path) -> Path:
    """Gives the folder of the run that a checkpoint file lies in."""
    return checkpoint.parent.parent if checkpoint.parent.name == run_folder.BEST.parent.name else checkpoint.parent


def group_runs(runs: Sequence[RunLog]) -> list[SeedGroup]:
    """Makes a group for each experiment, and for each thing that it was scored on."""
    groups: dict[str, SeedGroup] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        for (scored_on, checkpoint, scoring), result in run.results.items():
            key = [run.variant, run.settings | run.idle_settings, run.training_digest, scored_on, checkpoint, scoring]
            group = groups.setdefault(json.dumps(key, sort_keys=True), SeedGroup(scored_on, checkpoint, [], []))
            if original := next((other for other in group.runs if other.losses == run.losses), None):
                log.warning("%s repeats %s exactly, so it is counted once (%s)", run.name, original.name, scored_on)
            else:
                group.runs.append(run)
                group.results.append(result)
    order = {run.name: number for number, run in enumerate(runs)}
    return sorted(groups.values(), key=lambda group: min(order[run.name] for run in group.runs))
