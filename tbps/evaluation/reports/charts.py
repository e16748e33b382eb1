"""The report's charts. Their legends are part of the page, so that they are as large as its text."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tbps.evaluation.results import HEADERS
from tbps.utils.results import EpochLine, Result, StepLine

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
    """One picture, for a light page and for a dark one, as data URLs."""

    title: str
    light: str
    dark: str
    legend: list[tuple[str, str, str]]  # colour, marker and label


def data_url(kind: str, content: bytes) -> str:
    """An image that stands in the page itself."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thinned(x: Sequence[float], y: Sequence[float]) -> Curve:
    """At most `MOST_POINTS` points, each the mean of its neighbours."""
    if len(x) <= MOST_POINTS:
        return x, y
    means = [part.mean(0) for part in np.array_split(np.column_stack([x, y]), MOST_POINTS)]
    return [point[0] for point in means], [point[1] for point in means]


def draw(title: str, x_label: str, curves: Mapping[str, Curve], mark: float | None = None) -> Chart:
    """`mark` is the place of the model that the report is about."""
    from matplotlib import rc_context  # slow to import, and needed only at a run's end
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    ink: Any = dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK["light"]
    )
    legend, buffer = [], io.StringIO()
    with rc_context(ink | {"font.size": 10, "svg.fonttype": "none", "axes.formatter.limits": (-3, 6)}):
        figure = Figure((3.6, 2.3))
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
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    light, dark = (buffer.getvalue().replace(INK["light"], colour).encode() for colour in INK.values())
    return Chart(title, data_url("svg+xml", light), data_url("svg+xml", dark), legend)


def validations(history: Sequence[EpochLine]) -> dict[int, Result]:
    """Every validation result of a run, by step."""
    found: dict[int, Result] = {}
    for line in history:
        found |= {validation["step"]: validation["val"] for validation in line.get("val_steps", [])}
        if line["val"]:
            found[line["step"]] = line["val"]
    return found


def training_charts(
    history: Sequence[EpochLine], steps: Sequence[StepLine], group_names: Sequence[str], step: int | None
) -> list[Chart]:
    """A run's curves, by step. Without `steps`, they have one point for each epoch."""
    charts = []
    if results := validations(history):
        scores = {
            name: (list(results), [result["t2i"][key] for result in results.values()]) for key, name in HEADERS.items()
        }
        on_test = next(iter(results.values()))["split"] == "test"
        charts.append(
            draw("Scores (%), SELECTED ON TEST" if on_test else "Validation scores (%)", "step", scores, step)
        )
    lines: Sequence[StepLine | EpochLine] = steps or history
    if lines:
        x = [line["step"] for line in lines]
        losses = {name: (x, [line["loss"][name] for line in lines]) for name in lines[0]["loss"]}
        charts.append(draw("Training loss", "step", losses, step))
        starts = x if steps else [0, *x[:-1]]  # an epoch's line holds the rates at its start
        charts.append(
            draw("Learning rate", "step", {name: (starts, y) for name, y in _rates(lines, group_names).items()})
        )
    if norms := {line["step"]: line["gradient_norm"] for line in steps if line["gradient_norm"] is not None}:
        charts.append(draw("Gradient norm", "step", {"before clipping": (list(norms), list(norms.values()))}))
    if steps:
        speed = [line["step"] for line in steps], [line["pairs_per_second"] for line in steps]
        charts.append(draw("Pairs a second", "step", {"with the wait for data": speed}))
    return charts


def _rates(lines: Sequence[StepLine | EpochLine], names: Sequence[str]) -> dict[str, Sequence[float]]:
    """The distinct curves, each named after what it trains. Of many, the highest ones and the lowest."""
    labels: dict[tuple[float, ...], list[str]] = {}
    for number, curve in enumerate(zip(*(line["lr"] for line in lines), strict=True)):
        labels.setdefault(curve, []).append(names[number] if number < len(names) else f"up to {max(curve):.2g}")
    curves = sorted(labels, key=max, reverse=True)
    shown = curves if len(curves) <= MOST_RATES else [*curves[: MOST_RATES - 1], curves[-1]]
    named = {}
    for curve in shown:
        with_their_weights = {f"{name}, biases" for name in labels[curve]}
        label = "; ".join(name for name in dict.fromkeys(labels[curve]) if name not in with_their_weights)
        named[f"{label} (up to {max(curve):.2g})" if label in named else label] = curve
    return dict(named)
