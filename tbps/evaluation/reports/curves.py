"""One picture with the curves of several runs."""

from collections.abc import Sequence
from pathlib import Path

from tbps.evaluation.reports.charts import STYLES, thinned, validations
from tbps.evaluation.reports.rows import Group
from tbps.evaluation.results import HEADERS
from tbps.models.run_folder import read_steps
from tbps.utils.directory import atomic_file
from tbps.utils.errors import UserError

FORMATS = (".png", ".pdf", ".svg")


def plot_curves(groups: Sequence[Group], path: Path) -> None:
    """The training loss and the validation scores by step. The runs of one row share a colour."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if path.suffix.lower() not in FORMATS:
        raise UserError(f"--plot {path}: end the name with {', '.join(FORMATS)}.")
    names: dict[str, str] = {}
    runs = {run.name: run for group in groups for run in group.runs if names.setdefault(run.name, group.name)}
    styles = {name: number for number, name in enumerate(dict.fromkeys(names.values()))}
    with rc_context({"text.parse_math": False}):
        figure = Figure((12, 4), layout="constrained")
        loss, *scores = figure.subplots(1, 3)
        loss.set_title("Training loss")
        handles = {}
        for run in runs.values():
            colour, marker, _ = STYLES[styles[names[run.name]] % len(STYLES)]
            dashes = ("-", "--", ":", "-.")[styles[names[run.name]] // len(STYLES) % 4]
            style = {"color": colour, "marker": marker, "linestyle": dashes, "markersize": 4, "linewidth": 1}
            lines = read_steps(Path(run.name)) or run.history
            x, y = thinned([line["step"] for line in lines], [line["loss"]["total"] for line in lines])
            (handles[names[run.name]],) = loss.plot(x, y, markevery=len(x) // 12 + 1, **style)
            results = validations(run.history)
            on_test = any(result["split"] == "test" for result in results.values())
            for axes, metric in zip(scores, ("rank1", "mAP"), strict=True):
                axes.plot(list(results), [result["t2i"][metric] for result in results.values()], **style)
                if on_test or not axes.get_title():
                    axes.set_title(f"{HEADERS[metric]} (%), {'SELECTED ON TEST' if on_test else 'validation'}")
        for axes in (loss, *scores):
            axes.set_xlabel("step")
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
        # Matplotlib leaves out a label that starts with an underscore.
        labels = [f" {name}" for name in handles]
        figure.legend(
            list(handles.values()), labels, loc="outside lower center", ncols=min(4, len(labels)), frameon=False
        )
        with atomic_file(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
