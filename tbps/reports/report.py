"""One self-contained page about a run or a test."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tbps.datasets.images import jpeg
from tbps.evaluation.results import HEADERS, headline, result_rows
from tbps.reports.pictures import CELL
from tbps.utils.directory import write_text


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _chart(title: str, x_label: str, x: Sequence[int], curves: Mapping[str, Sequence[float]]) -> dict[str, str]:
    from matplotlib.figure import Figure  # slow to import, and needed only at a run's end

    figure, buffer = Figure((4.8, 3.1)), io.BytesIO()
    axes = figure.add_axes((0.17, 0.16, 0.8, 0.74), title=title, xlabel=x_label)
    for number, (label, values) in enumerate(curves.items()):
        axes.plot(x, values, label=label, marker="osD^v<>"[number % 7], markersize=3, markevery=len(x) // 25 + 1)
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(buffer, format="png", dpi=130)
    return {"title": title, "url": _data_url("png", buffer.getvalue())}


def _charts(history: list[Any], evaluation: Any) -> list[dict[str, str]]:
    charts, epochs = [], [line["epoch"] for line in history]
    if history:
        losses = {name: [line["loss"][name] for line in history] for name in history[0]["loss"]}
        rates: dict[tuple[float, ...], str] = {}  # groups that share a curve are drawn once
        for number, curve in enumerate(zip(*(line["lr"] for line in history), strict=True)):
            rates.setdefault(curve, f"group {number}")
        charts.append(_chart("Training loss", "epoch", epochs, losses))
        charts.append(_chart("Learning rate", "epoch", epochs, {name: c for c, name in list(rates.items())[:4]}))
    if history and (first := history[0]["val"]):
        scores = {title: [line["val"]["t2i"][name] for line in history] for name, title in HEADERS.items()}
        title = "Scores (%), SELECTED ON TEST" if first["split"] == "test" else "Validation scores (%)"
        charts.append(_chart(title, "epoch", epochs, scores))
    if evaluation:
        cmc = evaluation["cmc"]
        charts.append(_chart("CMC curve (%)", "rank", range(1, len(cmc) + 1), {"text to image": cmc}))
    return charts


def write_report(
    path: Path,
    settings: Mapping[str, Any],
    history: list[Any],
    evaluation: Any,
    image_root: Path,
    epoch: int | None,
) -> None:
    """`evaluation` is an `Evaluation.summary()`, of the model of `epoch`."""
    from jinja2 import Environment, PackageLoader

    template = Environment(loader=PackageLoader("tbps", "reports"), autoescape=True).get_template("report.html")
    page = template.render(
        settings=settings,
        epoch=epoch,
        charts=_charts(history, evaluation),
        evaluation=evaluation,
        headline=evaluation and headline(evaluation["result"]),
        headers=HEADERS.values(),
        rows=evaluation and result_rows(evaluation["result"]),
        picture=cache(lambda name: _data_url("jpeg", jpeg(image_root / name, CELL))),
    )
    write_text(path, page)
