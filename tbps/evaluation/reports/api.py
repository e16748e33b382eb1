"""`tbps.compare`"""

from pathlib import Path

from tbps.evaluation.reports.compare import format_rows
from tbps.evaluation.reports.curves import plot_curves
from tbps.evaluation.reports.rows import Row, group_runs, make_rows
from tbps.evaluation.reports.runs import find_runs
from tbps.utils.directory import PathLike, check_writable
from tbps.utils.errors import UserError

FORMATS = ("text", "markdown", "csv", "latex", "json")


class Comparison(list[Row]):
    """The rows of a comparison. Printing it gives the table."""

    def format(self, style: str = "text") -> str:
        """The table as text, markdown, csv, latex or json."""
        if style not in FORMATS:
            raise UserError(f"There is no format {style!r}. Choose one of: {', '.join(FORMATS)}.")
        return format_rows(self, style)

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
        check_writable(plot, "--plot")
    groups = group_runs(find_runs([Path(folder) for folder in folders]))
    shown = [group for group in groups if not split or group.results[0].get("split") == split]
    if not shown:
        raise UserError(
            f"There is no result{f' on a {split} split' if split else ''} to compare. Give runs that have one."
        )
    rows = make_rows(shown, baseline)
    if plot:
        plot_curves(groups, Path(plot))
    return Comparison(rows)
