"""One table of several runs, as text, Markdown, CSV, LaTeX or JSON."""

import csv
import io
import json
import re
from collections.abc import Sequence

from tabulate import tabulate

from tbps.evaluation.reports.rows import Row, Score
from tbps.evaluation.results import HEADERS, SELECTIONS
from tbps.utils.spreadsheets import as_text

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
}


class _Number(str):
    """A cell that a spreadsheet should read as a number."""


def format_rows(rows: Sequence[Row], style: str) -> str:
    """The whole table, in the form that `--format` names."""
    if style == "json":
        return json.dumps(rows, indent=2)
    if style == "latex":
        return _latex(rows)
    table = _table(rows)
    if style == "csv":
        table = [cells + numbers for cells, numbers in zip(table, _numeric_columns(rows), strict=True)]
    return render(table, style)


def _score(score: Score | None) -> str:
    if not score:
        return ""
    if score["std"] is not None:
        return f"{score['mean']:.2f} ± {score['std']:.2f}"
    return f"{score['mean']:.2f}" + (" [{:.1f}, {:.1f}]".format(*score["interval"]) if score["interval"] else "")


def _difference(row: Row, metric: str) -> str:
    differences = row.get("difference")
    if not differences:
        return ""
    mean, interval = differences[metric]["mean"], differences[metric]["interval"]
    return f"{mean:+.2f}" + (" [{:+.1f}, {:+.1f}]".format(*interval) if interval else "")


def _scored_on(row: Row) -> str:
    return f"{row['scored_on']} ({row['seen_in_training']})" if row["seen_in_training"] else row["scored_on"]


def _table(rows: Sequence[Row]) -> list[list[str]]:
    differences = MAIN_METRICS if "difference" in rows[0] else ()
    header = ["runs", "n", *rows[0]["differs_in"], "scored on", "checkpoint", *HEADERS.values()]
    by_photo = MAIN_METRICS if any(row["photo_scores"] for row in rows) else ()
    header += [f"{HEADERS[metric]} - baseline" for metric in differences]
    table = [header + [f"{HEADERS[metric]} by photo" for metric in by_photo]]
    for row in rows:
        about = [row["name"], str(row["n"]), *row["differs_in"].values(), _scored_on(row), row["checkpoint"]]
        scores = [_score(row["scores"].get(metric)) for metric in HEADERS]
        scores += [_difference(row, metric) for metric in differences]
        table.append(about + scores + [_score(row["photo_scores"].get(metric)) for metric in by_photo])
    return table


def _numeric_columns(rows: Sequence[Row]) -> list[list[str]]:
    def numbers(row: Row) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        for metric in HEADERS:
            score, differences = row["scores"].get(metric), row.get("difference")
            found[f"{metric}_mean"], found[f"{metric}_std"] = (score["mean"], score["std"]) if score else (None, None)
            if "difference" in row:
                low, high = (differences and differences[metric]["interval"]) or (None, None)
                found[f"{metric}_difference"] = differences[metric]["mean"] if differences else None
                found[f"{metric}_difference_low"], found[f"{metric}_difference_high"] = low, high
        return found

    cells: list[list[str]] = [[_Number("" if x is None else f"{x:.4f}") for x in numbers(row).values()] for row in rows]
    return [list(numbers(rows[0])), *cells]


def render(table: list[list[str]], style: str) -> str:
    """A header and its rows as `text`, `markdown` or `csv`."""
    if style == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([_as_text(cell) for cell in row] for row in table)
        return text.getvalue().removesuffix("\n")
    table = [[_printable(cell) for cell in row] for row in table]
    if style == "markdown":
        table = [[re.sub(r"([\\`*|<>&~]|\](?=\()|\b_|_\b)", r"\\\1", cell) for cell in row] for row in table]
    return tabulate(table, "firstrow", "github" if style == "markdown" else "simple", disable_numparse=True)


def _as_text(cell: str) -> str:
    return cell if isinstance(cell, _Number) else as_text(cell)


def _printable(cell: str) -> str:
    return cell if cell.isprintable() else ascii(cell)


def _escaped(text: str) -> str:
    return _printable(text).translate(str.maketrans(LATEX_ESCAPES))


def _latex(rows: Sequence[Row]) -> str:
    """A booktabs table, with a block for each test set. A block's best mean in each column is bold."""
    differences = MAIN_METRICS if "difference" in rows[0] else ()
    header = ["Method", "Seeds", *HEADERS.values(), *(rf"$\Delta$ {HEADERS[metric]}" for metric in differences)]
    lines = [r"% needs \usepackage{booktabs}", rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule"]
    lines.append(" & ".join(header) + r" \\")
    blocks: dict[tuple[str, str | None], list[Row]] = {}
    for row in rows:
        if row["scores"]:
            blocks.setdefault((row["scored_on"], row["data_digest"]), []).append(row)
    for (scored_on, _), block in blocks.items():
        lines += [r"\midrule", rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{_escaped(scored_on)}}}}} \\"]
        best = {metric: max(round(row["scores"][metric]["mean"], 2) for row in block) for metric in HEADERS}
        for row in block:
            cells = [_escaped(_latex_name(row, block)), str(row["n"])]
            cells += [_latex_score(row["scores"][metric], best[metric]) for metric in HEADERS]
            cells += [
                f"${text}$".replace(" [", r"\ [") if (text := _difference(row, metric)) else ""
                for metric in differences
            ]
            lines.append(" & ".join(cells) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _latex_name(row: Row, block: Sequence[Row]) -> str:
    """With whatever a reader must know in order to trust the row, or to tell it from its namesakes."""
    namesakes = [other["differs_in"] for other in block if other["name"] == row["name"]]
    notes = [f"{name}={value}" for name, value in row["differs_in"].items() if any(o[name] != value for o in namesakes)]
    if row["checkpoint"] != SELECTIONS["val"]:
        notes.append(row["checkpoint"])
    if row["seen_in_training"]:
        notes.append(row["seen_in_training"])
    return f"{row['name']} ({'; '.join(notes)})" if notes else row["name"]


def _latex_score(score: Score, best: float) -> str:
    text = f"{score['mean']:.2f}"
    if round(score["mean"], 2) == best:
        text = rf"\textbf{{{text}}}"
    return text if score["std"] is None else rf"{text} $\pm$ {score['std']:.2f}"
