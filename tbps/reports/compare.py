"""One table of several runs. Runs that differ only in their seed share a row."""

import csv
import io
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from tbps.errors import UserError
from tbps.evaluation.results import HEADERS, SELECTIONS, selection_score, with_interval
from tbps.run_folder import METRICS, SETTINGS, read_metrics
from tbps.settings import ABOUT, read_recipe, validate
from tbps.utils.directory import read_text

UNLISTED = {name for name, about in ABOUT.items() if not about.compared}


@dataclass(frozen=True)
class Run:
    """What a comparison needs of one run."""

    name: str
    settings: dict[str, Any]
    results: dict[tuple[str, str], dict[str, Any]]  # by what was scored, and how the model was selected


def read_run(folder: Path) -> Run:
    """Reads a run's log folder."""
    if not (folder / SETTINGS).is_file() or not (folder / METRICS).is_file() or not (lines := read_metrics(folder)):
        raise UserError(f"{folder} has no {SETTINGS} and {METRICS}. Give the --log_dir of a run with a finished epoch.")
    settings = validate(read_recipe(str(folder / SETTINGS), plugins=False))
    best, how = max(lines, key=lambda line: selection_score(settings, line)), SELECTIONS[settings.select_on]
    results: dict[tuple[str, str], Any] = {}
    if best["val"]:
        done = lines[-1]["epoch"] + 1
        unfinished = f", {done} of {settings.num_epoches} epochs" if done < settings.num_epoches else ""
        results[f"{best['val']['split']}, in training{unfinished}", how] = best["val"]
    for path, result in _test_results(folder):
        # An epoch's mean losses tell this run's model from that of a run that it replaced.
        line = next((line for line in lines if line["loss"] == result.get("training_loss")), None)
        chosen = (
            how if line is best and result["selected_on"] != "none" else f"epoch {result.get('epoch')}, not selected"
        )
        key = (f"{result['tested_on']} {result['split']}", chosen if line else "NOT OF THIS RUN")
        results[(f"{key[0]} ({path.name})", key[1]) if key in results else key] = result
    values = settings.stored()
    shown = {
        name: values[name]
        for name in values
        if name not in ABOUT or (ABOUT[name].compared and ABOUT[name].used(settings))
    }
    if Path(settings.image_dir).parts[-2:] == (folder.name, "sample"):
        shown["image_dir"] = "generated sample"
    return Run(str(folder), shown, results or {("nothing yet", how): {}})


def _test_results(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(folder.glob("*.json")):
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise UserError(f"{path} is not valid JSON, at line {error.lineno}. Write it again, or move it.") from None
        for result in content if isinstance(content, list) else [content]:
            if isinstance(result, dict) and {"t2i", "tested_on", "split", "selected_on"} <= result.keys():
                yield path, result


def _setting(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(name if weight == 1 else f"{name}:{weight:g}" for name, weight in value.items())
    return ",".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def _score(results: list[dict[str, Any]], metric: str) -> str:
    if not all(results):
        return ""
    if len(results) == 1:
        return with_interval(results[0], "t2i", metric)
    values = [result["t2i"][metric] for result in results]
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def comparison(runs: Sequence[Run]) -> list[list[str]]:
    """The header, then the rows."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if len({_setting(run.settings.get(name)) for run in runs}) > 1]
    groups: dict[tuple[str, ...], dict[str, dict[str, Any]]] = defaultdict(dict)
    for run in runs:
        for key, result in run.results.items():
            groups[*(_setting(run.settings.get(name)) for name in differing), *key][run.name] = result
    rows = [
        [", ".join(group), str(len(group)), *key, *(_score(list(group.values()), metric) for metric in HEADERS)]
        for key, group in groups.items()
    ]
    return [["runs", "n", *differing, "scored on", "checkpoint", *HEADERS.values()], *rows]


def render(table: list[list[str]], style: str) -> str:
    """The table as text, Markdown or CSV."""
    if style == "csv":
        text = io.StringIO()
        # A leading apostrophe keeps a spreadsheet from reading the cell as a formula.
        cells = [[f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell for cell in row] for row in table]
        csv.writer(text, lineterminator="\n").writerows(cells)
        return text.getvalue().removesuffix("\n")
    table = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in table]
    if style == "markdown":
        table = [[re.sub(r"([\\`*|<>&~]|\](?=\()|\b_|_\b)", r"\\\1", cell) for cell in row] for row in table]
    return tabulate(table, "firstrow", "github" if style == "markdown" else "simple", disable_numparse=True)
