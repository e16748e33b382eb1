"""The rows that `tbps.compare` gives, and their layout as text, Markdown, CSV or LaTeX."""

import json
import re
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NotRequired, TypedDict

from tabulate import tabulate

from tbps.evaluation.results import HEADERS, SELECTIONS
from tbps.utils import UserError, csv_bytes, printable

FORMATS = ("text", "markdown", "csv", "latex", "json")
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
    if row["trained_on"] and not re.match(rf"{re.escape(row['trained_on'])}( \(.*\))? (val|test)\b", row["scored_on"]):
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
    numbers: list[Iterable[object]] = [[value and round(value, 4) for value in _numbers(row).values()] for row in rows]
    table = [[*cells, *more] for cells, more in zip(_table(rows), [_numbers(rows[0]), *numbers], strict=True)]
    return csv_bytes(table).decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")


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
