"""`tbps.compare`: one table of several runs, with each one's paired difference from a baseline."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from tbps.evaluation.comparison import Comparison, ComparisonRow, Difference, MeanScore
from tbps.evaluation.report import plot_curves
from tbps.evaluation.results import SELECTIONS, how_scored, seen_warning
from tbps.evaluation.runs import SeedGroup, find_runs, group_runs
from tbps.settings import METRICS, as_typed
from tbps.utils import FIGURE_FORMATS, LEAST_IDENTITIES, PathLike, Result, UserError, check_writable, did_you_mean

LEAST_SEEDS = 3


def compare(
    *folders: PathLike, baseline: str | None = None, split: str | None = None, plot: PathLike | None = None
) -> Comparison:
    """Compares runs, as `tbps compare` does. Each folder is a run, or has runs below it.

    `baseline` names the row that the others' differences are taken from. `split` keeps only the rows of that split.
    `plot` is a .png, .pdf or .svg file for the curves.
    """
    if plot:
        check_writable(plot, "--plot", FIGURE_FORMATS)
    groups = group_runs(find_runs([Path(folder) for folder in folders]))
    shown = [group for group in groups if not split or group.results[0].get("split") == split]
    if not shown:
        raise UserError(f"There is no result on a {split} split to compare. `tbps test --split {split}` adds one.")
    rows = [_row(group, differs_in) for group, differs_in in zip(shown, _differing_settings(shown), strict=True)]
    if baseline:
        bases = _baselines(shown, baseline)
        for row, group in zip(rows, shown, strict=True):
            row["difference"] = _difference(group, bases)
    if plot:
        plot_curves(groups, Path(plot))
    return Comparison(rows)


def _row(group: SeedGroup, differs_in: dict[str, str]) -> ComparisonRow:
    first = group.results[0]
    has_photos = all("i2i" in result for result in group.results)
    warnings = [seen_warning(result) for result in group.results]
    return ComparisonRow(
        name=group.name,
        split=first.get("split"),
        n=len(group.runs),
        runs=[run.name for run in group.runs],
        seeds=[run.seed for run in group.runs],
        differs_in=differs_in,
        trained_on=first.get("trained_on") or "",
        scored_on=group.scored_on,
        data_digest=first.get("data_digest"),
        checkpoint=group.checkpoint,
        seen_in_training=max(warnings, key=lambda warning: (warning.startswith("SEEN"), warning)),
        scores={metric: _score(group.results, "t2i", metric) for metric in METRICS} if first else {},
        photo_scores={metric: _score(group.results, "i2i", metric) for metric in METRICS} if has_photos else {},
        cost=first.get("cost", {}),
    )


def _score(results: list[Result], direction: Literal["t2i", "i2i"], metric: str) -> MeanScore:
    values = [result[direction][metric] for result in results]
    if len(values) > 1:
        return {"mean": statistics.mean(values), "std": statistics.stdev(values), "interval": None}
    return {"mean": values[0], "std": None, "interval": results[0].get("intervals", {}).get(direction, {}).get(metric)}


def _differing_settings(groups: Sequence[SeedGroup]) -> list[dict[str, str]]:
    """Gives each group's values of whatever tells the groups apart."""
    runs = [group.runs[0] for group in groups]
    results = [group.results[0] for group in groups]
    rows = _differing([run.settings for run in runs])

    # A test may have been scored in another way than its run was trained.
    scoring = [result.get("scored_with", {}) for result in results]
    for name in dict.fromkeys(name for own in scoring for name in own):
        values = [as_typed(name, own.get(name)) for own in scoring]
        is_explained = all(value in ("", row.get(name)) for value, row in zip(values, rows, strict=True))
        if len(set(values) - {""}) > 1 and not is_explained:
            rows = [row | {f"scored with {name}": value} for row, value in zip(rows, values, strict=True)]

    # These columns appear only where rows would otherwise look alike.
    for more in (
        [run.idle_settings for run in runs],
        [{f"scored with {name}": value for name, value in own.items()} for own in scoring],
        [{"training data": run.training_digest[:8]} for run in runs],
        [{"scored data": result.get("data_digest", "")[:8]} for result in results],
    ):
        looks = {(*row.values(), group.scored_on, group.checkpoint) for row, group in zip(rows, groups, strict=True)}
        if len(looks) < len(rows):
            for row, extra in zip(rows, _differing(more), strict=True):
                row |= {name: value or row.get(name, "") for name, value in extra.items()}
    return rows


def _differing(settings: Sequence[Mapping[str, object]]) -> list[dict[str, str]]:
    """Keeps the settings that are not the same everywhere, as they would be typed."""
    typed = [{name: as_typed(name, value) for name, value in own.items()} for own in settings]
    names = dict.fromkeys(name for own in typed for name in own)
    differing = [name for name in names if len({own.get(name, "") for own in typed}) > 1]
    return [{name: own.get(name, "") for name in differing} for own in typed]


def _baselines(groups: Sequence[SeedGroup], name: str) -> list[SeedGroup]:
    """Finds the rows that `--baseline` names, by their own name or by a run's."""
    wanted = {name, str(Path(name))}
    found = [group for group in groups if wanted & {group.name, *(n for r in group.runs for n in (r.name, r.variant))}]
    by_last_part = [group for group in groups if Path(group.name).name == name]
    if not found and len({group.name for group in by_last_part}) != 1:
        known = list(dict.fromkeys(group.name for group in groups))
        raise UserError(f"--baseline {name} names no one row of: {'; '.join(known)}.{did_you_mean(name, known)}")
    return found or by_last_part


def _mismatch(group: SeedGroup, base: SeedGroup) -> tuple[int, ...]:
    """Measures how poor a baseline is for the group, with what matters most first."""
    scoring = [set(how_scored(one.results[0]).split(", ")) for one in (group, base)]
    return (
        base.checkpoint not in SELECTIONS.values(),
        base.results[0].get("trained_on") != group.results[0].get("trained_on"),
        base.runs[0].training_digest != group.runs[0].training_digest,
        len(scoring[0] ^ scoring[1]),
    )


def _difference(group: SeedGroup, bases: Sequence[SeedGroup]) -> dict[str, Difference] | None:
    """Pairs a group with the baseline on the same test set, at best one that was made and scored alike."""
    candidates = [base for base in bases if base.test_set == group.test_set and base.results[0]]
    if not candidates:
        return None
    base = min(candidates, key=lambda one: _mismatch(group, one))
    same_seeds = [run.seed for run in group.runs] == [run.seed for run in base.runs]
    by_identity = all("per_identity" in result for result in (*group.results, *base.results))

    def sums(own: SeedGroup, metric: str) -> np.ndarray:
        # The first release kept only totals. They count as one identity, which leaves the interval over seeds.
        return np.array([r["per_identity"][metric] if by_identity else [r["t2i"][metric] / 100] for r in own.results])

    queries = np.array(group.results[0]["per_identity"]["queries"] if by_identity else [1])
    return {
        metric: paired_difference(sums(group, metric), sums(base, metric), queries, same_seeds=same_seeds)
        for metric in METRICS
    }


def paired_difference(
    variant: np.ndarray, baseline: np.ndarray, queries: np.ndarray, *, same_seeds: bool
) -> Difference:
    """Gives the difference between two methods, with an interval that counts both people and seeds as samples.

    `variant` and `baseline` are [seeds, identities]: each identity's sum of a metric over its `queries`. Both were
    scored on the same people, so differences are taken person by person. With `same_seeds` they are taken seed by seed
    too. The variance is that of a two-way random-effects model: the part from the identities, plus what the seeds add
    beyond the noise that is already counted there.
    """
    mean = 100 * (variant.mean(0) - baseline.mean(0)).sum() / queries.sum()
    # Scaled so that a row's mean is that seed's score, although identities have different numbers of queries.
    variant, baseline = (100 * sums / queries.mean() for sums in (variant, baseline))
    deviations = variant.mean(0) - baseline.mean(0) - mean * queries / queries.mean()
    people = [(deviations.var(ddof=1) / len(queries), len(queries) - 1)] if len(queries) >= LEAST_IDENTITIES else []

    seeds = []
    added = []
    for table in [variant - baseline] if same_seeds else [variant, baseline]:
        if (count := len(table)) > 1:
            between = table.mean(1).var(ddof=1) / count
            residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
            noise = np.square(residuals).sum() / max(1, (count - 1) * (len(queries) - 1)) / table.size
            seeds.append((between, count - 1))
            added.append((max(between - noise, 0), count - 1))
    has_seeds = min(len(variant), len(baseline)) >= LEAST_SEEDS
    return {
        "mean": float(mean),
        "interval": _interval(mean, people + added) if has_seeds and people else None,
        "over_identities": _interval(mean, people),
        "over_seeds": _interval(mean, seeds) if has_seeds else None,
    }


def _interval(mean: float, components: list[tuple[float, int]]) -> list[float] | None:
    """Gives a 95% interval. Each component is a variance of the mean, and its degrees of freedom.

    Each has its own Student's t (Banerjee, 1961). With few seeds, Satterthwaite's pooled t is too narrow.
    """
    from scipy.special import stdtrit

    half_width = sum(stdtrit(freedom, 0.975) ** 2 * variance for variance, freedom in components) ** 0.5
    interval = [float(max(mean - half_width, -100)), float(min(mean + half_width, 100))]
    return interval if 1e-9 < half_width < 100 else None
