"""False alarm rates of two models at equal recall, which their own thresholds do not affect."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from cervscan.common.arrays import Floats
from cervscan.evaluation.intervals import RESAMPLES, with_interval
from cervscan.evaluation.measurements import Measured

SUFFIX = "_at_equal_recall"
# In order of preference. Reviewers confirm mostly what the old model listed, which biases those.
_RECALL_METRICS = ("recall", "replay_recall", "confirmed_cells_listed", "slides_with_a_listed_cell")


def measure_at_equal_recall(
    old: Sequence[Measured], new: Sequence[Measured]
) -> list[tuple[Measured, Measured]]:
    """Return both models' rates, with each threshold raised to the lower of their two recalls.

    The list is empty if there is no abnormal cell or slide that both models list.
    """
    by_model = [{k: v for part in parts for k, v in part.positives.items()} for parts in (old, new)]
    names = (name for name in _RECALL_METRICS if all(np.any(p.get(name)) for p in by_model))
    if (name := next(names, None)) is None:
        return []
    rng, count = np.random.default_rng(0), len(by_model[0][name])
    scores = np.stack([positives[name] for positives in by_model])
    draws = (scores[:, rng.integers(count, size=count)] for _ in range(RESAMPLES))
    thresholds = np.array(list(map(_equalize_thresholds, chain([scores], draws)))).T
    return [
        (_measure_rate(first, thresholds[0]), _measure_rate(second, thresholds[1]))
        for first, second in zip(old, new, strict=True)
        if second.false_alarms and second.false_alarms.areas_mm2.sum()
    ]


def _equalize_thresholds(scores: Floats) -> Floats:
    """Return for each row the score of its k-th best positive, where both rows list k."""
    listed_count = np.count_nonzero(scores, 1).min()
    return np.sort(scores)[:, -listed_count] if listed_count else np.full(len(scores), np.inf)


def _measure_rate(measured: Measured, thresholds: Floats) -> Measured:
    """`thresholds` has the value for all of the data, and then one for each resampling."""
    alarms = measured.false_alarms
    assert alarms
    counts = np.array([len(s) - np.searchsorted(np.sort(s), thresholds) for s in alarms.scores]).T
    size = len(alarms.scores)
    draws = np.random.default_rng(0).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    weights = np.vstack([np.ones(size), draws])
    with np.errstate(invalid="ignore", divide="ignore"):
        value, *resampled = (weights * counts).sum(1) / (weights @ alarms.areas_mm2)
    name = alarms.metric + SUFFIX
    return Measured(
        {name: with_interval(value, resampled)},
        [{name: rate} for rate in resampled],
        {name: measured.support[alarms.metric]},
    )
