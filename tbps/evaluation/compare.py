"""`tbps.compare`: one table of several runs, with each one's paired difference from a baseline."""

import csv
import io
import json
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
from tabulate import tabulate

from tbps.evaluation.report import plot_curves
from tbps.evaluation.results import HEADERS, SELECTIONS, seen_warning
from tbps.evaluation.runs import SeedGroup, find_runs, group_runs
from tbps.settings import METRICS, as_typed
from tbps.utils import (
    FIGURE_FORMATS,
    LEAST_IDENTITIES,
    PathLike,
    Result,
    UserError,
    as_text,
    check_writable,
    did_you_mean,
    printable,
)

FORMATS = ("text", "markdown", "csv", "latex", "json")
LEAST_SEEDS = 3
MAIN_METRICS = ("rank1", "mAP")
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after the end of a row, these two would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
}


class Difference(TypedDict):
    """In points. An interval is None where there is too little to estimate it from."""

    mean: float
    interval: list[float] | None  # 95%, over identities and seeds. Only this one is about the methods
    over_identities: list[float] | None  # as if these seeds were the only ones
    over_seeds: list[float] | None  # as if these people were the only ones


class MeanScore(TypedDict):
    """One metric of a row, in percent."""

    mean: float
    std: float | None  # over the seeds, if there are several
    interval: list[float] | None  # over identities, for a single run's rank1 and mAP


class ComparisonRow(TypedDict):
    """One row of a comparison, as `compare --format json` prints it."""

    name: str
    split: str | None
    n: int
    runs: list[str]
    seeds: list[int]
    differs_in: dict[str, str]  # the settings, and ways of scoring, that are not the same in all rows
    trained_on: str
    scored_on: str
    data_digest: str | None
    checkpoint: str
    seen_in_training: str  # a warning, or ""
    scores: dict[str, MeanScore]  # text to image
    photo_scores: dict[str, MeanScore]  # image to image; empty if the results have none
    cost: dict[str, int]  # as in a result of `test`; otherwise empty
    difference: NotRequired[dict[str, Difference] | None]  # from the baseline; None where there is nothing to pair with


class Comparison(list[ComparisonRow]):
    """The rows of a comparison. Printing it gives the table."""

    def format(self, style: str = "text") -> str:
        """Gives the table as text, markdown, csv, latex or json."""
        if style not in FORMATS:
            raise UserError(f"There is no format {style!r}. Choose one of: {', '.join(FORMATS)}.")
        if style == "json":
            return json.dumps(self, indent=2)
        if style in ("latex", "csv"):
            return _latex(self) if style == "latex" else _csv(self)
        is_wide = len({row["split"] for row in self}) == 1 < len({row["data_digest"] for row in self})
        return render(_wide_table(self) if is_wide else _table(self), style)

    def __str__(self) -> str:
        return self.format()


def compare(
    *folders: PathLike, baseline: str | None = None, split: str | None = None, plot: PathLike | None = None
) -> Comparison:
    """Compares runs, as `tbps compare` does. Each folder is a run, or has runs below it.

    `baseline` names the row that the others' differences are taken from. `split` keeps only the rows of that split.
    `plot` is a .png, .pdf or .svg file for the curves.
    """
    if plot:
        check_writable(plot, "--plot", FIGURE_FORMATS)
    groups = group_runs(find_runs([Path(folder) for folder in folders]))
    shown = [group for group in groups if not split or group.results[0].get("split") == split]
    if not shown:
        raise UserError(f"There is no result on a {split} split to compare. `tbps test --split {split}` adds one.")
    rows = [_row(group, differs_in) for group, differs_in in zip(shown, _differing_settings(shown), strict=True)]
    if baseline:
        bases = _baselines(shown, baseline)
        for row, group in zip(rows, shown, strict=True):
            row["difference"] = _difference(group, bases)
    if plot:
        plot_curves(groups, Path(plot))
    return Comparison(rows)


def _row(group: SeedGroup, differs_in: dict[str, str]) -> ComparisonRow:
    first = group.results[0]
    has_photos = all("i2i" in result for result in group.results)
    warnings = [seen_warning(result) for result in group.results]
    return ComparisonRow(
        name=group.name,
        split=first.get("split"),
        n=len(group.runs),
        runs=[run.name for run in group.runs],
        seeds=[run.seed for run in group.runs],
        differs_in=differs_in,
        trained_on=first.get("trained_on") or "",
        scored_on=group.scored_on,
        data_digest=first.get("data_digest"),
        checkpoint=group.checkpoint,
        seen_in_training=max(warnings, key=lambda warning: (warning.startswith("SEEN"), warning)),
        scores={metric: _score(group.results, "t2i", metric) for metric in METRICS} if first else {},
        photo_scores={metric: _score(group.results, "i2i", metric) for metric in METRICS} if has_photos else {},
        cost=first.get("cost", {}),
    )


def _score(results: list[Result], direction: Literal["t2i", "i2i"], metric: str) -> MeanScore:
    values = [result[direction][metric] for result in results]
    if len(values) > 1:
        return {"mean": statistics.mean(values), "std": statistics.stdev(values), "interval": None}
    return {"mean": values[0], "std": None, "interval": results[0].get("intervals", {}).get(direction, {}).get(metric)}


def _differing_settings(groups: Sequence[SeedGroup]) -> list[dict[str, str]]:
    """Gives each group's values of whatever tells the groups apart."""
    runs = [group.runs[0] for group in groups]
    results = [group.results[0] for group in groups]
    rows = _differing([run.settings for run in runs])

    # A test may have been scored in another way than its run was trained.
    scoring = [result.get("scored_with", {}) for result in results]
    for name in dict.fromkeys(name for own in scoring for name in own):
        values = [as_typed(name, own.get(name)) for own in scoring]
        is_explained = all(value in ("", row.get(name)) for value, row in zip(values, rows, strict=True))
        if len(set(values) - {""}) > 1 and not is_explained:
            rows = [row | {f"scored with {name}": value} for row, value in zip(rows, values, strict=True)]

    # These columns appear only where rows would otherwise look alike.
    for more in (
        [run.idle_settings for run in runs],
        [{f"scored with {name}": value for name, value in own.items()} for own in scoring],
        [{"training data": run.training_digest[:8]} for run in runs],
        [{"scored data": result.get("data_digest", "")[:8]} for result in results],
    ):
        looks = {(*row.values(), group.scored_on, group.checkpoint) for row, group in zip(rows, groups, strict=True)}
        if len(looks) < len(rows):
            for row, extra in zip(rows, _differing(more), strict=True):
                row |= {name: value or row.get(name, "") for name, value in extra.items()}
    return rows


def _differing(settings: Sequence[Mapping[str, object]]) -> list[dict[str, str]]:
    """Keeps the settings that are not the same everywhere, as they would be typed."""
    typed = [{name: as_typed(name, value) for name, value in own.items()} for own in settings]
    names = dict.fromkeys(name for own in typed for name in own)
    differing = [name for name in names if len({own.get(name, "") for own in typed}) > 1]
    return [{name: own.get(name, "") for name in differing} for own in typed]


def _baselines(groups: Sequence[SeedGroup], name: str) -> list[SeedGroup]:
    """Finds the rows that `--baseline` names, by their own name or by a run's."""
    wanted = {name, str(Path(name))}
    found = [group for group in groups if wanted & {group.name, *(n for r in group.runs for n in (r.name, r.variant))}]
    by_last_part = [group for group in groups if Path(group.name).name == name]
    if not found and len({group.name for group in by_last_part}) != 1:
        known = list(dict.fromkeys(group.name for group in groups))
        raise UserError(f"--baseline {name} names no one row of: {'; '.join(known)}.{did_you_mean(name, known)}")
    return found or by_last_part


def _difference(group: SeedGroup, bases: Sequence[SeedGroup]) -> dict[str, Difference] | None:
    """Pairs a group with the baseline on the same test set, at best one that was made and scored alike."""
    candidates = [base for base in bases if base.test_set == group.test_set and base.results[0]]
    if not candidates:
        return None
    alike = [(key, group.results[0].get(key)) for key in ("trained_on", "scored_with")]
    candidates.sort(key=lambda one: [one.results[0].get(key) != value for key, value in alike])
    base = max(candidates, key=lambda one: one.checkpoint in SELECTIONS.values())
    same_seeds = [run.seed for run in group.runs] == [run.seed for run in base.runs]
    by_identity = all("per_identity" in result for result in (*group.results, *base.results))

    def sums(own: SeedGroup, metric: str) -> np.ndarray:
        # The first release kept only totals. They count as one identity, which leaves the interval over seeds.
        return np.array([r["per_identity"][metric] if by_identity else [r["t2i"][metric] / 100] for r in own.results])

    queries = np.array(group.results[0]["per_identity"]["queries"] if by_identity else [1])
    return {
        metric: paired_difference(sums(group, metric), sums(base, metric), queries, same_seeds=same_seeds)
        for metric in METRICS
    }


def paired_difference(
    variant: np.ndarray, baseline: np.ndarray, queries: np.ndarray, *, same_seeds: bool
) -> Difference:
    """Gives the difference between two methods, with an interval that counts both people and seeds as samples.

    `variant` and `baseline` are [seeds, identities]: each identity's sum of a metric over its `queries`. Both were
    scored on the same people, so differences are taken person by person. With `same_seeds` they are taken seed by seed
    too. The variance is that of a two-way random-effects model: the part from the identities, plus what the seeds add
    beyond the noise that is already counted there.
    """
    mean = 100 * (variant.mean(0) - baseline.mean(0)).sum() / queries.sum()
    # Scaled so that a row's mean is that seed's score, although identities have different numbers of queries.
    variant, baseline = (100 * sums / queries.mean() for sums in (variant, baseline))
    deviations = variant.mean(0) - baseline.mean(0) - mean * queries / queries.mean()
    people = [(deviations.var(ddof=1) / len(queries), len(queries) - 1)] if len(queries) >= LEAST_IDENTITIES else []

    seeds = []
    added = []
    for table in [variant - baseline] if same_seeds else [variant, baseline]:
        if (count := len(table)) > 1:
            between = table.mean(1).var(ddof=1) / count
            residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
            noise = np.square(residuals).sum() / max(1, (count - 1) * (len(queries) - 1)) / table.size
            seeds.append((between, count - 1))
            added.append((max(between - noise, 0), count - 1))
    has_seeds = min(len(variant), len(baseline)) >= LEAST_SEEDS
    return {
        "mean": float(mean),
        "interval": _interval(mean, people + added) if has_seeds and people else None,
        "over_identities": _interval(mean, people),
        "over_seeds": _interval(mean, seeds) if has_seeds else None,
    }


def _interval(mean: float, components: list[tuple[float, int]]) -> list[float] | None:
    """Gives a 95% interval. Each component is a variance of the mean, and its degrees of freedom.

    Each has its own Student's t (Banerjee, 1961). With few seeds, Satterthwaite's pooled t is too narrow.
    """
    from scipy.special import stdtrit

    half_width = sum(stdtrit(freedom, 0.975) ** 2 * variance for variance, freedom in components) ** 0.5
    interval = [float(max(mean - half_width, -100)), float(min(mean + half_width, 100))]
    return interval if 1e-9 < half_width < 100 else None


def _score_cell(score: MeanScore | None) -> str:
    if not score:
        return ""
    if score["std"] is not None:
        return f"{score['mean']:.2f} ± {score['std']:.2f}"
    return f"{score['mean']:.2f}" + (" [{:.1f}, {:.1f}]".format(*score["interval"]) if score["interval"] else "")


def _difference_cell(row: ComparisonRow, metric: str) -> str:
    if not (differences := row.get("difference")):
        return ""
    interval = differences[metric]["interval"]
    return f"{differences[metric]['mean']:+.2f}" + (" [{:+.1f}, {:+.1f}]".format(*interval) if interval else "")


def _table(rows: Sequence[ComparisonRow]) -> list[list[str]]:
    differences = MAIN_METRICS if "difference" in rows[0] else ()
    header = ["runs", "n", *rows[0]["differs_in"], "scored on", "checkpoint", *HEADERS.values()]
    by_photo = MAIN_METRICS if any(row["photo_scores"] for row in rows) else ()
    header += [f"{HEADERS[metric]} - baseline" for metric in differences]
    table = [header + [f"{HEADERS[metric]} by photo" for metric in by_photo] + list(costs := _cost_cells(rows))]
    for row in rows:
        scored_on = f"{row['scored_on']} ({row['seen_in_training']})" if row["seen_in_training"] else row["scored_on"]
        about = [row["name"], str(row["n"]), *row["differs_in"].values(), scored_on, row["checkpoint"]]
        scores = [_score_cell(row["scores"].get(metric)) for metric in HEADERS]
        scores += [_difference_cell(row, metric) for metric in differences]
        scores += [_score_cell(row["photo_scores"].get(metric)) for metric in by_photo]
        table.append(about + scores + [_cost_cells([row]).get(name, "") for name in costs])
    return table


def _cost_cells(rows: Iterable[ComparisonRow]) -> dict[str, str]:
    """Gives the cost of the first of these rows that has one, by the columns' names."""
    if not (cost := next((row["cost"] for row in rows if row["cost"]), None)):
        return {}
    return {"Params (M)": f"{cost['parameters'] / 1e6:.1f}", "GFLOPs": f"{cost['flops'] / 1e9:.2f}"}


def _wide_table(rows: Sequence[ComparisonRow]) -> list[list[str]]:
    """Lays out the field's table, with a row for each method. A data set's columns are headed `title: metric`."""
    methods: dict[str, dict[tuple[str, str | None], ComparisonRow]] = {}
    for row in (row for row in rows if row["scores"]):
        methods.setdefault(_method(row, rows), {})[row["scored_on"], row["data_digest"]] = row
    data_sets = dict.fromkeys(data for own in methods.values() for data in own)
    differences = MAIN_METRICS if "difference" in rows[0] else ()
    headers = [*HEADERS.values(), *(f"Δ {HEADERS[metric]}" for metric in differences)]
    costs = _cost_cells(rows)
    table = [["Method", "Seeds", *costs, *(f"{title}: {header}" for title, _ in data_sets for header in headers)]]
    for name, own in methods.items():
        name += "".join(f" ({r['scored_on']}: {r['seen_in_training']})" for r in own.values() if r["seen_in_training"])
        cells = [name, "/".join(dict.fromkeys(str(row["n"]) for row in own.values()))]
        cells += [_cost_cells(own.values()).get(header, "") for header in costs]
        for found in map(own.get, data_sets):
            cells += [_score_cell(found["scores"][metric]).partition(" [")[0] if found else "" for metric in HEADERS]
            cells += [_difference_cell(found, metric) if found else "" for metric in differences]
        table.append(cells)
    return table


def _method(row: ComparisonRow, rows: Sequence[ComparisonRow]) -> str:
    """Names a row, with whatever a reader must know in order to trust it, or to tell it from its namesakes."""
    place = itemgetter("name", "trained_on", "scored_on", "data_digest")
    namesakes = [other["differs_in"] for other in rows if place(other) == place(row)]
    notes = [f"{name}={value}" for name, value in row["differs_in"].items() if any(o[name] != value for o in namesakes)]
    if row["checkpoint"] != SELECTIONS["val"]:
        notes.append(row["checkpoint"])
    if row["trained_on"] and not row["scored_on"].startswith(f"{row['trained_on']} "):
        notes.append(f"trained on {row['trained_on']}")
    return f"{row['name']} ({'; '.join(notes)})" if notes else row["name"]


def _numbers(row: ComparisonRow) -> dict[str, float | None]:
    """Gives a row's scores and differences as single numbers, by their columns' names."""
    found: dict[str, float | None] = {}
    for metric in HEADERS:
        score = row["scores"].get(metric)
        found[f"{metric}_mean"] = score["mean"] if score else None
        found[f"{metric}_std"] = score["std"] if score else None
        if "difference" in row:
            difference = row["difference"][metric] if row["difference"] else None
            interval = (difference and difference["interval"]) or (None, None)
            found[f"{metric}_difference"] = difference["mean"] if difference else None
            found[f"{metric}_difference_low"], found[f"{metric}_difference_high"] = interval
    return found


def _csv(rows: Sequence[ComparisonRow]) -> str:
    """Lays out the table for a spreadsheet, followed by columns with one number in each cell."""
    numbers = [["" if value is None else f"{value:.4f}" for value in _numbers(row).values()] for row in rows]
    text = io.StringIO()
    for cells, more in zip(_table(rows), [list(_numbers(rows[0])), *numbers], strict=True):
        csv.writer(text, lineterminator="\n").writerow([*map(as_text, cells), *more])
    return text.getvalue().removesuffix("\n")


def render(table: list[list[str]], style: str) -> str:
    """Lays out a header and its rows as `text` or `markdown`."""
    cells = [[as_markdown(cell) if style == "markdown" else printable(cell) for cell in row] for row in table]
    return tabulate(cells, "firstrow", "github" if style == "markdown" else "simple", disable_numparse=True)


def as_markdown(text: str) -> str:
    """Escapes a user's name for something, so that Markdown shows it as it is."""
    return re.sub(r"([\\`*|<>&~]|\](?=\()|\b_|_\b)", r"\\\1", printable(text))


def _escaped(text: str) -> str:
    return printable(text).translate(str.maketrans(LATEX_ESCAPES))


def _latex(rows: Sequence[ComparisonRow]) -> str:
    """Lays out the field's table with booktabs. The best mean of each metric is bold."""
    header, *body = _wide_table(rows)
    titles, _, names = zip(*(cell.rpartition(": ") for cell in header), strict=True)
    body = [[_escaped(cells[0]), *(_escaped(cell).replace("-", "$-$") for cell in cells[1:])] for cells in body]
    for column in (column for column, name in enumerate(names) if name in HEADERS.values()):
        best = max((cells[column].split()[0] for cells in body if cells[column]), key=float)
        for cells in (cells for cells in body if cells[column].startswith(best)):
            cells[column] = cells[column].replace(best, rf"\textbf{{{best}}}", 1)
    width = len(HEADERS) + len(MAIN_METRICS) * ("difference" in rows[0])  # of each data set's group
    starts = range(titles.count(""), len(header), width)
    groups = [rf"\multicolumn{{{width}}}{{c}}{{{_escaped(titles[start])}}}" for start in starts]
    rules = "".join(rf"\cmidrule(lr){{{start + 1}-{start + width}}}" for start in starts)
    lines = [r"% needs \usepackage{booktabs}", rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule"]
    top, head, *rest = (" & ".join(row) + r" \\" for row in ([""] * starts.start + groups, map(_escaped, names), *body))
    return "\n".join([*lines, top, rules, head, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}"])
