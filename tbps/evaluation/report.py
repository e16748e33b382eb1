"""Draws runs: the self-contained page about one run or test, and the plot of several runs' curves."""

import base64
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbps.datasets.images import as_jpeg, load_image
from tbps.evaluation import results
from tbps.evaluation.results import HEADERS, validations
from tbps.evaluation.runs import SeedGroup
from tbps.models.run_folder import read_steps
from tbps.settings import Flags, as_typed, listed, without_places
from tbps.utils import EpochLine, StepLine, Summary, UnreadableImage, atomic_file, write_text

THUMBNAIL = (96, 224)
DIRECTION_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")  # they could reverse the page's own text
INK = {"light": "#1c2330", "dark": "#e3e7ee"}
# These show on white and on black. Each has its own marker, for printing without colour.
STYLES = (
    ("#2f81d6", "o", "●"),
    ("#d9730d", "s", "■"),
    ("#1f9d63", "D", "◆"),
    ("#c9549b", "^", "▲"),
    ("#8f73e0", "v", "▼"),
    ("#a08a00", "P", "✚"),
    ("#d9483b", "X", "✖"),
)
MOST_POINTS = 400
MOST_RATES = 4

Curve = tuple[Sequence[float], Sequence[float]]  # x and y


class Chart(NamedTuple):
    """One picture, for a light page and a dark one, as data URLs. Its legend is text, so that it is as large."""

    title: str
    light: str
    dark: str
    legend: list[tuple[str, str, str]]  # colour, marker and label


def write_report(
    path: Path,
    settings: Flags,
    history: list[EpochLine],
    evaluation: Summary | None,
    image_root: Path | None,
    *,
    about: Mapping[str, str],
    step: int | None,
    steps: Sequence[StepLine],
    group_names: Sequence[str],
) -> None:
    """Writes the page. `evaluation` is of the model of this `step`, and `settings` are its training's.

    `about` is listed at the top. `steps` are the lines of steps.jsonl, and `group_names` name their rates. Without
    `image_root`, the page has no sample queries.
    """
    from jinja2 import Environment, PackageLoader

    facts = dict(about)
    charts = training_charts(history, steps, group_names, step)
    if evaluation:
        result = evaluation["result"]
        facts["Scored with"] = results.how_scored(result)
        facts["Versions"] = listed(result.get("environment", {}))
        cmc = range(1, len(evaluation["cmc"]) + 1), evaluation["cmc"]
        charts.insert(0, draw("CMC curve (%)", "rank", {"text to image": cmc}))

    pages = Environment(loader=PackageLoader("tbps", "evaluation"), autoescape=True, finalize=_plain)
    pages.filters["name"] = lambda path: Path(path).name if path.startswith("..") or Path(path).is_absolute() else path
    page = pages.get_template("report.html").render(
        title=Path(about.get("Run") or about["Model"]).absolute().name,
        facts={"Method": settings.get("method", "")} | without_places(facts, facts),
        settings={name: as_typed(name, value) for name, value in without_places(settings, settings).items()},
        charts=charts,
        evaluation=evaluation,
        picture=image_root and cache(partial(_thumbnail, image_root)),
        results=results,  # the page words its scores as the log does
    )
    write_text(path, page)


def _plain(value: object) -> object:
    return DIRECTION_CONTROLS.sub("", value) if type(value) is str else value


def _thumbnail(root: Path, name: str) -> str:
    with suppress(UnreadableImage):
        image = load_image(root / name, enough=THUMBNAIL)
        image.thumbnail(THUMBNAIL)
        return data_url("jpeg", as_jpeg(image))
    return "data:,"  # it has gone since it was scored; the page then shows its name


def data_url(kind: str, content: bytes) -> str:
    """Encodes an image so that it stands in the page itself."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thinned(x: Sequence[float], y: Sequence[float]) -> Curve:
    """Thins a curve to at most `MOST_POINTS` points, each the mean of its neighbours."""
    means = [part.mean(0) for part in np.array_split(np.column_stack([x, y]), min(len(x), MOST_POINTS))]
    return [point[0] for point in means], [point[1] for point in means]


def draw(title: str, x_label: str, curves: Mapping[str, Curve], mark: float | None = None) -> Chart:
    """Draws one chart. `mark` is the place of the model that the report is about."""
    import matplotlib.figure  # slow to import, and needed only at a run's end

    inked = ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color")
    ink: Any = dict.fromkeys(inked, INK["light"])
    legend = []
    buffer = io.StringIO()
    with matplotlib.rc_context(ink | {"font.size": 10, "svg.fonttype": "none", "axes.formatter.limits": (-3, 6)}):
        figure = matplotlib.figure.Figure((3.6, 2.3))
        axes = figure.add_axes((0.16, 0.19, 0.8, 0.72), xlabel=x_label)
        for number, (label, curve) in enumerate(curves.items()):
            colour, marker, symbol = STYLES[number % len(STYLES)]
            x, y = thinned(*curve)
            axes.plot(x, y, color=colour, marker=marker, markersize=4, markevery=len(x) // 12 + 1, linewidth=1.3)
            legend.append((colour, symbol, label))
        if mark is not None:
            axes.axvline(mark, color=INK["light"], linestyle="--", linewidth=1)
            legend.append(("inherit", "┆", "this model"))
        low, high = axes.get_xlim()
        if high - low < 1:  # a single point
            axes.set_xlim((low + high) / 2 - 0.6, (low + high) / 2 + 0.6)
        axes.locator_params(nbins=5)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    light, dark = (buffer.getvalue().replace(INK["light"], colour).encode() for colour in INK.values())
    return Chart(title, data_url("svg+xml", light), data_url("svg+xml", dark), legend)


def training_charts(
    history: Sequence[EpochLine], steps: Sequence[StepLine], group_names: Sequence[str], step: int | None
) -> list[Chart]:
    """Draws a run's curves, by step. Without `steps`, they have one point for each epoch."""
    charts = []
    if scored := validations(history):
        scores = {name: (list(scored), [one["t2i"][key] for one in scored.values()]) for key, name in HEADERS.items()}
        on_test = next(iter(scored.values()))["split"] == "test"
        title = "Scores (%), SELECTED ON TEST" if on_test else "Validation scores (%)"
        charts.append(draw(title, "step", scores, step))
    lines: Sequence[StepLine | EpochLine] = steps or history
    x = [line["step"] for line in lines]
    if lines:
        losses = {name: (x, [line["loss"][name] for line in lines]) for name in lines[0]["loss"]}
        charts.append(draw("Training loss", "step", losses, step))
        starts = x if steps else [0, *x[:-1]]  # an epoch's line holds the rates at its start
        rates = {name: (starts, y) for name, y in _rates(lines, group_names).items()}
        charts.append(draw("Learning rate", "step", rates))
    if norms := {line["step"]: line["gradient_norm"] for line in steps if line["gradient_norm"] is not None}:
        charts.append(draw("Gradient norm", "step", {"before clipping": (list(norms), list(norms.values()))}))
    if steps:
        speeds = [line["pairs_per_second"] for line in steps]
        charts.append(draw("Pairs a second", "step", {"with the wait for data": (x, speeds)}))
    return charts


def _rates(lines: Sequence[StepLine | EpochLine], names: Sequence[str]) -> dict[str, Sequence[float]]:
    """Names each distinct curve of rates after what it trains. Of many, it keeps the highest ones and the lowest."""
    labels: dict[tuple[float, ...], dict[str, str]] = {}
    for number, curve in enumerate(zip(*(line["lr"] for line in lines), strict=True)):
        name = names[number] if number < len(names) else f"group {number}"
        labels.setdefault(curve, {}).setdefault(name.removesuffix(", biases"), name)  # those go with their weights
    curves = sorted(labels, key=max, reverse=True)
    shown = curves if len(curves) <= MOST_RATES else [*curves[: MOST_RATES - 1], curves[-1]]
    return {f"{'; '.join(labels[curve].values())} (up to {max(curve):.2g})": curve for curve in shown}


@contextmanager
def figure_file(path: Path, inches: tuple[float, float], font_size: int = 10) -> Iterator[Any]:
    """Gives a Matplotlib figure to draw on, and then saves it. A PDF gets TrueType fonts, as publishers ask."""
    import matplotlib.figure

    style: Any = {"text.parse_math": False, "pdf.fonttype": 42, "font.size": font_size, "image.interpolation": "none"}
    with matplotlib.rc_context(style), atomic_file(path) as file:
        yield (figure := matplotlib.figure.Figure(inches, layout="constrained"))
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=300)


def plot_curves(groups: Sequence[SeedGroup], path: Path) -> None:
    """Plots the training loss and the validation scores by step. The runs of one row share a colour."""
    runs = {run: run.variant or group.name for group in reversed(groups) for run in group.runs}  # with their first rows
    rows = list(dict.fromkeys(reversed(runs.values())))
    on_test = any(result["split"] == "test" for run in runs for result in validations(run.history).values())
    kind = "SELECTED ON TEST" if on_test else "validation"
    with figure_file(path, (12, 4)) as figure:
        loss, *scores = figure.subplots(1, 3)
        handles = {}
        for run, row in reversed(runs.items()):
            turn, place = divmod(rows.index(row), len(STYLES))
            colour, marker, _ = STYLES[place]
            dashes = ("-", "--", ":", "-.")[turn % 4]
            style = {"color": colour, "marker": marker, "linestyle": dashes, "markersize": 4, "linewidth": 1}
            lines = read_steps(Path(run.name)) or run.history
            x, y = thinned([line["step"] for line in lines], [line["loss"]["total"] for line in lines])
            (handles[row],) = loss.plot(x, y, markevery=len(x) // 12 + 1, **style)
            scored = validations(run.history)
            for axes, metric in zip(scores, ("rank1", "mAP"), strict=True):
                axes.plot(list(scored), [result["t2i"][metric] for result in scored.values()], **style)
        for axes, title in zip(figure.axes, ("Training loss", f"Rank-1 (%), {kind}", f"mAP (%), {kind}"), strict=True):
            axes.set(title=title, xlabel="step")
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
        # Matplotlib leaves out a label that starts with an underscore.
        labels = [f" {name}" for name in handles]
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=4, frameon=False)
