"""Groups runs into the rows of a comparison. Only runs that differ in nothing but their seed share a row."""

import json
import logging
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np

from tbps.evaluation.differences import Difference, paired_difference
from tbps.evaluation.reports.runs import SEED_FOLDER, Run
from tbps.evaluation.results import SELECTIONS, seen_warning
from tbps.settings import METRICS
from tbps.settings.resolved import as_typed
from tbps.utils.aliases import Flags
from tbps.utils.errors import UserError, did_you_mean
from tbps.utils.results import Result

log = logging.getLogger(__name__)


class Score(TypedDict):
    """One metric of a row, in percent."""

    mean: float
    std: float | None  # over the seeds, if there are several
    interval: list[float] | None  # over identities, for a single run's rank1 and mAP


class Row(TypedDict):
    """One row of a comparison, as `compare --format json` prints it."""

    name: str
    split: str | None
    n: int
    runs: list[str]
    seeds: list[int]
    differs_in: dict[str, str]  # the settings, and ways of scoring, that are not the same in all rows
    scored_on: str
    data_digest: str | None
    checkpoint: str
    seen_in_training: str  # a warning, or ""
    scores: dict[str, Score]  # text to image
    photo_scores: dict[str, Score]  # image to image; empty if the results have none
    difference: NotRequired[dict[str, Difference] | None]  # from the baseline; None where there is nothing to pair with


class Group(NamedTuple):
    """The runs of one row, in the order of their seeds."""

    scored_on: str
    checkpoint: str
    runs: list[Run]
    results: list[Result]

    @property
    def name(self) -> str:
        """The variant's name, or else the runs' folders."""
        folders = [Path(run.name) for run in self.runs]
        if self.runs[0].variant:
            return self.runs[0].variant
        if len({folder.parent for folder in folders}) == 1 and all(SEED_FOLDER.fullmatch(f.name) for f in folders):
            return str(folders[0].parent)
        return ", ".join(map(str, folders))

    @property
    def test_set(self) -> tuple[object, ...]:
        """What has to be equal for two rows' scores to be compared."""
        result = self.results[0]
        return (
            result.get("split"),
            "tested_on" in result,
            result.get("data_digest") or self.scored_on,
            result.get("captions"),
        )


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """A group for each experiment, and for each thing that it was scored on."""
    groups: dict[str, Group] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        settings = run.settings | run.idle_settings
        for (scored_on, checkpoint), result in run.results.items():
            scoring = [result.get(key) for key in ("data_digest", "scored_with", "captions", "images")]
            key = json.dumps(
                [run.variant, settings, run.training_digest, scored_on, checkpoint, scoring], sort_keys=True
            )
            group = groups.setdefault(key, Group(scored_on, checkpoint, [], []))
            if original := next((other for other in group.runs if _is_copy(run, other)), None):
                log.warning("%s repeats %s exactly, so it is counted once (%s)", run.name, original.name, scored_on)
            else:
                group.runs.append(run)
                group.results.append(result)
    order = {run.name: number for number, run in enumerate(runs)}
    return sorted(groups.values(), key=lambda group: min(order[run.name] for run in group.runs))


def _is_copy(run: Run, other: Run) -> bool:
    return bool(run.history) and [line["loss"] for line in run.history] == [line["loss"] for line in other.history]


def _differences(groups: Sequence[Group]) -> list[dict[str, str]]:
    """For each group, its values of whatever tells the groups apart."""

    def differing(values: list[Flags]) -> list[dict[str, str]]:
        typed = [{name: as_typed(name, value) for name, value in one.items()} for one in values]
        names = dict.fromkeys(name for one in typed for name in one)
        names = {name: None for name in names if len({one.get(name, "") for one in typed}) > 1}
        return [{name: one.get(name, "") for name in names} for one in typed]

    firsts = [(group.runs[0], group.results[0]) for group in groups]
    shown = differing([run.settings for run, _ in firsts])
    # A test may have been scored in another way than its run was trained.
    scoring = [
        {f"scored with {name}": value for name, value in result.get("scored_with", {}).items()} for _, result in firsts
    ]
    for name in dict.fromkeys(name for one in scoring for name in one):
        own, values = name.removeprefix("scored with "), [as_typed(name.split()[-1], one.get(name)) for one in scoring]
        explained = all(value in ("", row.get(own)) for value, row in zip(values, shown, strict=True))
        if len(set(values) - {""}) > 1 and not explained:
            shown = [row | {name: value} for row, value in zip(shown, values, strict=True)]
    # These columns appear only where rows would otherwise look alike.
    for more in (
        [run.idle_settings for run, _ in firsts],
        [{"training data": run.training_digest[:8]} for run, _ in firsts],
        [{"scored data": result.get("data_digest", "")[:8]} for _, result in firsts],
    ):
        looks = [(*row.values(), group.scored_on, group.checkpoint) for row, group in zip(shown, groups, strict=True)]
        if len(set(looks)) < len(looks):
            extra = differing(more)
            shown = [
                row | {name: value or row.get(name, "") for name, value in one.items()}
                for row, one in zip(shown, extra, strict=True)
            ]
    return shown


def _score(results: list[Result], direction: Literal["t2i", "i2i"], metric: str) -> Score:
    values = [result[direction][metric] for result in results]
    if len(values) > 1:
        return {"mean": statistics.mean(values), "std": statistics.stdev(values), "interval": None}
    return {"mean": values[0], "std": None, "interval": results[0].get("intervals", {}).get(direction, {}).get(metric)}


def make_rows(groups: Sequence[Group], baseline: str | None = None) -> list[Row]:
    """The rows. With the name of a `baseline`, each gets its paired difference from that one on the same test set."""
    bases = _baselines(groups, baseline) if baseline else []
    rows = []
    for group, differs_in in zip(groups, _differences(groups), strict=True):
        first, has_photos = group.results[0], all("i2i" in result for result in group.results)
        row = Row(
            name=group.name,
            split=first.get("split"),
            n=len(group.runs),
            runs=[run.name for run in group.runs],
            seeds=[run.seed for run in group.runs],
            differs_in=differs_in,
            scored_on=group.scored_on,
            data_digest=first.get("data_digest"),
            checkpoint=group.checkpoint,
            seen_in_training=max(
                map(seen_warning, group.results), key=lambda warning: (warning.startswith("SEEN"), warning)
            ),
            scores={metric: _score(group.results, "t2i", metric) for metric in METRICS} if first else {},
            photo_scores={metric: _score(group.results, "i2i", metric) for metric in METRICS} if has_photos else {},
        )
        if baseline:
            row["difference"] = _difference(group, bases)
        rows.append(row)
    return rows


def _baselines(groups: Sequence[Group], name: str) -> list[Group]:
    def names(group: Group) -> list[str]:
        return [group.name, *(run.name for run in group.runs)]

    found = [group for group in groups if {name, str(Path(name))} & set(names(group))]
    found = found or [group for group in groups if Path(group.name).name == name]
    if len({group.name for group in found}) != 1 and not all(name in names(group) for group in found or groups):
        known = list(dict.fromkeys(group.name for group in groups))
        raise UserError(
            f"--baseline {name} names no one row.{did_you_mean(name, known)} The rows are: {'; '.join(known)}."
        )
    return found


def _difference(group: Group, bases: Sequence[Group]) -> dict[str, Difference] | None:
    candidates = [base for base in bases if base.test_set == group.test_set and base.results[0]]
    if not candidates:
        return None
    scored_with = group.results[0].get("scored_with")
    base = max(
        candidates,
        key=lambda one: (one.checkpoint in SELECTIONS.values(), one.results[0].get("scored_with") == scored_with),
    )
    same_seeds = [run.seed for run in group.runs] == [run.seed for run in base.runs]
    by_identity = all("per_identity" in result for result in (*group.results, *base.results))

    def sums(results: list[Result], metric: str) -> np.ndarray:
        # The first release kept only totals. They count as one identity, which leaves the interval over seeds.
        return np.array([r["per_identity"][metric] if by_identity else [r["t2i"][metric] / 100] for r in results])

    queries = np.array(group.results[0]["per_identity"]["queries"] if by_identity else [1])
    return {
        metric: paired_difference(
            sums(group.results, metric), sums(base.results, metric), queries, same_seeds=same_seeds
        )
        for metric in METRICS
    }
