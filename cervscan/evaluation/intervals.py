"""Figures with 95% confidence intervals that stay honest when there are few cases."""

from collections.abc import Iterable
from typing import Any, SupportsFloat

import numpy as np

RESAMPLES = 1000
Z = 1.96

Figure = dict[str, Any]  # {"value": x, "interval": [low, high]}; either may be None
Bounds = tuple[float, float]


def with_interval(value: float, resampled: Iterable[float], least: Bounds | None = None) -> Figure:
    """Return a value with the middle 95% of its resampled values, widened to hold `least`.

    Resampling alone gives no width at all where a few cases happen to agree.
    """
    finite = [x for x in resampled if np.isfinite(x)]
    ends = [*(np.quantile(finite, [0.025, 0.975]) if finite else ()), *(least or ())]
    is_known = ends and np.isfinite(value)
    interval = [plain(min(ends)), plain(max(ends))] if is_known else None
    return {"value": plain(value), "interval": interval}


def proportion(part: float, whole: int) -> Figure:
    """Return a percentage with its exact interval (Clopper and Pearson)."""
    return with_interval(ratio(100 * part, whole), (), proportion_bounds(part, whole))


def proportion_bounds(part: float, whole: int) -> Bounds:
    """Return the percentages at which a count as low, or as high, has a chance of 2.5%."""
    counts = np.arange(whole + 1)
    log_ways = np.append(0, np.cumsum(np.log(counts[:0:-1] / counts[1:])))

    def bound(tail: np.ndarray, is_upper: bool) -> float:
        low, high = 0.0, 1.0
        for _ in range(30):
            p = (low + high) / 2
            chance = np.exp(log_ways + counts * np.log(p) + (whole - counts) * np.log1p(-p))
            low, high = (p, high) if (chance[tail].sum() > 0.025) == is_upper else (low, p)
        return 100 * p

    return bound(counts >= part, False), bound(counts <= part, True)


def count_bounds(count: float) -> Bounds:
    """Return the interval of a Poisson count, by Byar's approximation."""
    low, high = (
        n * (1 - 1 / (9 * n) + z / (3 * n**0.5)) ** 3 if n else 0
        for n, z in ((count, -Z), (count + 1, Z))
    )
    return low, high


def auc_bounds(auc: float, abnormal: int, normal: int) -> Bounds:
    """Return the AUCs, in percent, that lie within 1.96 of their own standard errors of this one.

    The error is Hanley and McNeil's, as Newcombe (2006) made it symmetric.
    """
    a, others = np.linspace(0, 1, 10_001), (abnormal + normal) / 2 - 1
    variance = a * (1 - a) * (1 + others * ((1 - a) / (2 - a) + a / (1 + a))) / (abnormal * normal)
    held = a[np.abs(a - auc / 100) <= Z * np.sqrt(variance) + 1e-4]
    return 100 * float(held.min()), 100 * float(held.max())


def ratio(part: SupportsFloat, whole: SupportsFloat) -> float:
    """Return a quotient, or NaN."""
    return float(part) / float(whole) if whole else np.nan


def plain(value: float) -> float | None:
    """Return a number as JSON holds it."""
    return round(float(value), 2) if np.isfinite(value) else None
