"""How results are chosen between, and how they are put into words."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tabulate import tabulate

from tbps.settings import METRICS, Settings, as_typed, without_places
from tbps.utils import EpochLine, Result

Direction = Literal["t2i", "t2i_seen", "t2i_unseen", "t2i_reranked", "i2t", "i2i"]
DIRECTIONS = {
    "t2i": "text to image",
    "t2i_seen": "text to image, seen categories",
    "t2i_unseen": "text to image, unseen categories",
    "t2i_reranked": "text to image, re-ranked",
    "i2t": "image to text",
    "i2i": "image to image",
}
HEADERS = dict(zip(METRICS, ("Rank-1", "Rank-5", "Rank-10", "mAP", "mINP"), strict=True))
READING = {
    "negated_things": "negated bags and hats",
    "negated_colours": "negated colours",
    "binding": "an outfit against its reverse",
}
READING_HEADERS = ("AUC; chance is 0.5", "As written", "In a search", "Queries")
SELECTIONS = {
    "val": "selected on val",
    "last": "last epoch",
    "test": "SELECTED ON TEST (optimistic)",
    "nafs": "written by NAFS, which selects on test",
    "none": "not the run's selected model",
    "untuned": "untuned",
    "unknown": "selection unknown",
}


def selection_score(settings: Settings, epoch: int, validation: Result | None) -> list[float]:
    """Gives what a model is judged by. The first with the highest is selected, and mAP breaks ties."""
    if settings.select_on == "last" or not validation:
        return [epoch]
    return [validation["t2i"][settings.select_metric], validation["t2i"]["mAP"]]


def validations(history: Sequence[EpochLine]) -> dict[int, Result]:
    """Collects every validation result of a run, by step."""
    found: dict[int, Result] = {}
    for line in history:
        found |= {validation["step"]: validation["val"] for validation in line.get("val_steps", [])}
        if line["val"]:
            found[line["step"]] = line["val"]
    return found


def seen_warning(result: Result) -> str:
    """Gives the warning for a score whose images the model was, or may have been, trained on."""
    seen = result.get("seen_in_training", {"images": 0, "identities": 0})
    if seen is None:
        return "unknown whether it was trained on these images"
    if not seen["images"]:
        return ""
    return f"SEEN IN TRAINING: {seen['images']:,} of {result['images']:,} images, of {seen['identities']:,} identities"


def split_title(result: Result) -> str:
    """Names what was scored on, for a table."""
    title = " ".join(filter(None, [result.get("tested_on") or result.get("validated_on"), result["split"]]))
    return f"{title} ({result['caption_source']})" if "caption_source" in result else title


def position(epoch: int, step: int | None, within_epoch: bool | None) -> str:
    """Puts a checkpoint's place in its run into words."""
    if step == 0 or (step is None and epoch < 0):
        return "before training" if step == 0 else "epoch unknown"
    return f"step {step}, within epoch {epoch}" if within_epoch else f"epoch {epoch}"


def how_scored(result: Result) -> str:
    """Lists the settings that the scores depend on, in one line."""
    scored_with = without_places(result.get("scored_with", {}), ["detector"])  # reports and model cards are handed on
    return ", ".join(f"{name}={as_typed(name, value)}" for name, value in scored_with.items())


def with_interval(result: Mapping[str, Any], direction: str, metric: str) -> str:
    """Gives one score as text, followed by its interval if it has one."""
    interval = result.get("intervals", {}).get(direction, {}).get(metric)
    return f"{result[direction][metric]:.2f}" + (" [{:.1f}, {:.1f}]".format(*interval) if interval else "")


def result_rows(result: Result) -> list[list[str]]:
    """Gives a table's row for each direction."""
    return [
        [title, *(with_interval(result, direction, metric) for metric in METRICS)]
        for direction, title in DIRECTIONS.items()
        if direction in result
    ]


def reading_rows(result: Result) -> list[list[str]]:
    """Gives a table's row for each kind of query that tests how a sentence is read."""
    return [
        [READING[kind], f"{score['as_written']:.2f}", f"{score['in_search']:.2f}", str(len(score["queries"]))]
        for kind, score in result.get("reading", {}).items()
    ]


def trapezoid_note(result: Result) -> str:
    """Lists the mAP of each direction by the trapezoid rule, if the result has it."""
    scores = [f"{DIRECTIONS[direction]}: {score:.2f}" for direction, score in result.get("mAP_trapezoid", {}).items()]
    return f"mAP_trapezoid, as Market-1501's own kit computes it ({'; '.join(scores)})" if scores else ""


def headline(result: Result) -> str:
    """Says in one line what was scored."""
    where = f"{name} " if (name := result.get("tested_on") or result.get("validated_on")) else ""
    captions = f"{result['caption_source']} captions" if "caption_source" in result else "captions"
    queries = result.get("queries", {})
    if "t2i_seen" in queries or "t2i_unseen" in queries:
        captions = f"categories of attributes, {queries.get('t2i_unseen', 0):,} of them unseen"
    notes = [f"{result['captions']:,} {captions}, {result['images']:,} images"]
    if "i2i" in queries and (queries["i2i"], result["photo_gallery"]) != (result["images"],) * 2:
        notes.append(f"{queries['i2i']:,} photos are searched among {result['photo_gallery']:,}")
    if "detections" in result:
        notes.append(f"{result['detections']:,} detections, which find {result['boxes_found']:.1f}% of the true boxes")
    if result.get("trained_on"):
        notes.append(f"trained on {result['trained_on']}")
    if result.get("written_by", "tbps") not in ("tbps", "NAFS"):  # for NAFS, the selection below says it
        notes.append(f"written by {result['written_by']}")
    if "tested_on" in result or result["selected_on"] == "test":
        notes.append(SELECTIONS[result["selected_on"]])
    if warning := seen_warning(result):
        notes.append(warning)
    return f"Scores on the {where}{result['split']} split ({'; '.join(notes)})"


def describe(result: Result) -> str:
    """Gives the headline and the table, for the log."""
    table = tabulate(result_rows(result), ["in %, with [95% interval]", *HEADERS.values()], disable_numparse=True)
    lines = [headline(result), table, trapezoid_note(result)]
    if rows := reading_rows(result):
        lines.append(tabulate(rows, READING_HEADERS, disable_numparse=True))
    if "tested_on" in result and "scored_with" in result:
        lines.append(f"Scored with {how_scored(result)}")
    if cut := result.get("cut_captions"):
        lines.append(f"{cut:,} of the captions are longer than the model reads, and were cut")
    return "\n".join(filter(None, lines))
