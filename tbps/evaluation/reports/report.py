"""One self-contained page about a run or a test."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from tbps.datasets.images import jpeg
from tbps.evaluation.reports.charts import data_url, draw, training_charts
from tbps.evaluation.results import (
    HEADERS,
    READING_HEADERS,
    headline,
    how_scored,
    reading_rows,
    result_rows,
    seen_warning,
)
from tbps.settings.resolved import as_typed, without_places
from tbps.utils.aliases import Flags
from tbps.utils.directory import write_text
from tbps.utils.environment import describe_environment
from tbps.utils.errors import UnreadableImage
from tbps.utils.results import EpochLine, StepLine, Summary

THUMBNAIL = (96, 224)
DIRECTION_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")  # they could reverse the page's own text


def write_report(
    path: Path,
    settings: Flags,
    history: list[EpochLine],
    evaluation: Summary | None,
    image_root: Path,
    epoch: int | None,
    *,
    about: Mapping[str, str] | None = None,
    step: int | None = None,
    steps: Sequence[StepLine] = (),
    group_names: Sequence[str] = (),
) -> None:
    """Writes the page. `evaluation` is of the model of this `epoch` and `step`, and `settings` are its training's.

    `about` is listed at the top. `steps` are the lines of steps.jsonl, and `group_names` name their rates.
    """
    from jinja2 import Environment, PackageLoader

    facts = dict(about or ({} if epoch is None else {"Model": f"epoch {epoch}"}))
    title = Path(facts.get("Run") or facts.get("Model") or "tbps").absolute().name
    if step is None:
        step = next((line["step"] for line in history if line["epoch"] == epoch), None)
    charts, scores = training_charts(history, steps, group_names, step), {}
    if evaluation:
        result, cmc = evaluation["result"], evaluation["cmc"]
        facts |= {"Scored with": how_scored(result), "Versions": describe_environment(result.get("environment", {}))}
        charts.insert(0, draw("CMC curve (%)", "rank", {"text to image": (range(1, len(cmc) + 1), cmc)}))
        scores = {
            "headline": headline(result),
            "warning": seen_warning(result),
            "metrics": HEADERS.values(),
            "rows": result_rows(result),
            "reading_headers": READING_HEADERS,
            "reading_rows": reading_rows(result),
        }

    @cache
    def picture(name: str) -> str:
        try:
            return data_url("jpeg", jpeg(image_root / name, THUMBNAIL))
        except UnreadableImage:  # it has gone since it was scored; the page then shows its name
            return "data:,"

    def plain(value: object) -> object:
        return DIRECTION_CONTROLS.sub("", value) if type(value) is str else value

    pages = Environment(loader=PackageLoader("tbps", "evaluation/reports"), autoescape=True, finalize=plain)
    pages.filters["name"] = lambda path: Path(path).name if path.startswith("..") or Path(path).is_absolute() else path
    page = pages.get_template("report.html").render(
        title=title,
        facts={"Method": settings.get("method", "")} | without_places(facts, facts),
        settings={name: as_typed(name, value) for name, value in without_places(settings, settings).items()},
        charts=charts,
        evaluation=evaluation,
        picture=picture,
        **scores,
    )
    write_text(path, page)
