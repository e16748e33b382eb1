"""The difference between two methods, with an interval that counts both the test people and the seeds as samples."""

from typing import TypedDict

import numpy as np

from tbps.utils.results import LEAST_IDENTITIES

LEAST_SEEDS = 3


class Difference(TypedDict):
    """In points. An interval is None where there is too little to estimate it from."""

    mean: float
    interval: list[float] | None  # 95%, over identities and seeds. Only this one is about the methods
    over_identities: list[float] | None  # as if these seeds were the only ones
    over_seeds: list[float] | None  # as if these people were the only ones


Component = tuple[float, int]  # a variance of the mean, and its degrees of freedom


def paired_difference(
    variant: np.ndarray, baseline: np.ndarray, queries: np.ndarray, *, same_seeds: bool
) -> Difference:
    """`variant` and `baseline` are [seeds, identities]: each identity's sum of a metric over its `queries`.

    Both were scored on the same people, so differences are taken person by person. With `same_seeds` they are taken
    seed by seed too. The variance is that of a two-way random-effects model: the part from the identities, plus what
    the seeds add beyond the noise that is already counted there.
    """
    mean = 100 * (variant.mean(0) - baseline.mean(0)).sum() / queries.sum()
    # Scaled so that a row's mean is that seed's score, although identities have different numbers of queries.
    variant, baseline = (100 * sums / queries.mean() for sums in (variant, baseline))
    deviations = variant.mean(0) - baseline.mean(0) - mean * queries / queries.mean()
    people = [(deviations.var(ddof=1) / len(queries), len(queries) - 1)] if len(queries) >= LEAST_IDENTITIES else []

    seeds, added = [], []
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


def _interval(mean: float, components: list[Component]) -> list[float] | None:
    """Each part has its own Student's t (Banerjee, 1961). With few seeds, Satterthwaite's pooled t is too narrow."""
    from scipy.special import stdtrit

    half_width = sum(stdtrit(freedom, 0.975) ** 2 * variance for variance, freedom in components) ** 0.5
    return (
        [float(max(mean - half_width, -100)), float(min(mean + half_width, 100))] if 1e-9 < half_width < 100 else None
    )
