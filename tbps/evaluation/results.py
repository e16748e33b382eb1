"""How results are ranked and shown."""

from typing import Any

from tabulate import tabulate

from tbps.settings import METRICS, Settings

DIRECTIONS = {"t2i": "text to image", "t2i_reranked": "text to image, re-ranked", "i2t": "image to text"}
HEADERS = dict(zip(METRICS, ("Rank-1", "Rank-5", "Rank-10", "mAP", "mINP"), strict=True))
SELECTIONS = {
    "val": "selected on val",
    "last": "last epoch",
    "test": "SELECTED ON TEST (optimistic)",
    "nafs": "written by NAFS, which selects on test",
    "none": "not the run's selected model",
    "untuned": "untuned",
}


def selection_score(settings: Settings, line: dict[str, Any]) -> list[float]:
    """Of a line of metrics.jsonl. The first epoch with the highest is selected; mAP breaks ties."""
    if settings.select_on == "last":
        return [line["epoch"]]
    return [line["val"]["t2i"][settings.select_metric], line["val"]["t2i"]["mAP"]]


def with_interval(result: dict[str, Any], direction: str, metric: str) -> str:
    interval = result.get("intervals", {}).get(direction, {}).get(metric)
    return f"{result[direction][metric]:.2f}" + (" [{:.1f}, {:.1f}]".format(*interval) if interval else "")


def result_rows(result: dict[str, Any]) -> list[list[str]]:
    return [
        [title, *(with_interval(result, direction, metric) for metric in METRICS)]
        for direction, title in DIRECTIONS.items()
        if direction in result
    ]


def headline(result: dict[str, Any]) -> str:
    where = f"{result['tested_on']} " if "tested_on" in result else ""
    notes = [f"{result['captions']:,} captions, {result['images']:,} images"]
    notes += [f"trained on {result['trained_on']}"] if result.get("trained_on") else []
    if "tested_on" in result or result["selected_on"] == "test":
        notes.append(SELECTIONS[result["selected_on"]])
    return f"Scores on the {where}{result['split']} split ({'; '.join(notes)})"


def describe(result: dict[str, Any]) -> str:
    table = tabulate(result_rows(result), ["in %, with [95% interval]", *HEADERS.values()], disable_numparse=True)
    return f"{headline(result)}\n{table}"
