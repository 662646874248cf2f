"""What a comparison needs to know of one model on one kind of data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cervscan.common.arrays import Floats
from cervscan.evaluation.intervals import Figure


class Support(NamedTuple):
    """What a figure rests on."""

    cases: int  # slides or patients
    kind: str  # of those, in words
    items: int | None = None  # the cells or slides that it is a percentage of


class FalseAlarms(NamedTuple):
    """The listed false alarms of each slide or patient."""

    metric: str  # the name of their rate
    scores: Sequence[Floats]
    areas_mm2: Floats


@dataclass(frozen=True)
class Measured:
    """One model's figures. Every model is measured on the same resamplings of the same data."""

    overall: dict[str, Figure]
    resampled: Sequence[dict[str, float]]
    support: dict[str, Support]
    # For each recall metric, the score of every abnormal cell or slide, or 0 if it is not listed.
    positives: dict[str, Floats] = field(default_factory=dict)
    false_alarms: FalseAlarms | None = None
