"""How well priority ranks whole slides, given a diagnosis for each, and where to cut it off."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.evaluation import intervals
from cervscan.evaluation.intervals import proportion, ratio
from cervscan.evaluation.measurements import FalseAlarms, Measured, Support
from cervscan.evaluation.report import Scored
from cervscan.model import bethesda
from cervscan.results.cut_offs import is_review_first

_REVIEWED_SHARES = (0.25, 0.5, 0.75)
_CUT_OFFS = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90)
_FALSE_ALARMS = "false_alarms_per_negative_mm2"
_CONFIRMED = "confirmed_cells_listed"


@dataclass(frozen=True)
class DiagnosedSlide:
    """A slide's diagnosis beside what screening found."""

    slide: str
    diagnosis: str
    status: str
    priority: float | None
    scores: Sequence[float]  # of its listed cells
    mm2: float  # of specimen
    # Of the abnormal cells that a person has labelled. One that is not listed scores 0.
    confirmed_scores: Sequence[float] = ()

    @property
    def abnormal(self) -> bool:
        """Whether its diagnosis is."""
        return self.diagnosis != bethesda.NORMAL


def auc(priorities: Floats, abnormal: Mask) -> float:
    """Return the chance that an abnormal slide outranks a normal one, a tie counting half."""
    normal = np.sort(priorities[~abnormal])
    below = sum(
        np.searchsorted(normal, priorities[abnormal], side).sum() for side in ("left", "right")
    )  # type: ignore[call-overload]
    return ratio(below, 2 * len(normal) * abnormal.sum())


def score_slides(slides: Sequence[DiagnosedSlide], sha256: str) -> Scored:
    """Return the figures. A failed slide ranks last, as it does in the worklist."""
    abnormal, measured = [slide for slide in slides if slide.abnormal], _measure(slides)
    tiers = {"any abnormality": abnormal} | {
        f"{lowest}+": [s for s in abnormal if s.diagnosis in bethesda.CLASSES[start:]]
        for lowest in ("LSIL", "HSIL")
        for start in [bethesda.CLASSES.index(lowest)]
    }
    # The highest cut-off that misses none of a tier is always among the rows.
    ranked = ([s.priority or 0 for s in tier if s.status == "screened"] for tier in tiers.values())
    cut_offs = sorted({*_CUT_OFFS, *(min(each) for each in ranked if each)})
    counts = {
        "failed. They rank last, but count as reviewed at every cut-off": "failed",
        "are unreliable, and count as reviewed at every cut-off": "unreliable",
    }
    statuses = [slide.status for slide in slides]
    figures = {
        "description": f"{len(slides)} slides, {len(abnormal)} of them abnormal, ranked by "
        "priority. Brackets hold 95% confidence intervals.",
        "warnings": [
            f"{n} slides {what}." for what, s in counts.items() if (n := statuses.count(s))
        ],
        "overall": measured.overall,
        "abnormal_slides": {name: len(tier) for name, tier in tiers.items()},
        "cut_offs": [_cut_off_row(slides, tiers, cut_off) for cut_off in cut_offs],
        "slides": list(map(_described, slides)),
    }
    return Scored(sha256, figures, [measured])


def _described(slide: DiagnosedSlide) -> dict[str, Any]:
    keys = ("abnormal", "slide", "diagnosis", "status", "priority")
    return {key: getattr(slide, key) for key in keys}


def _cut_off_row(
    slides: Sequence[DiagnosedSlide], tiers: dict[str, list[DiagnosedSlide]], cut_off: float
) -> dict[str, Any]:
    def reviewed(some: Sequence[DiagnosedSlide]) -> int:
        return sum(is_review_first(slide.status, slide.priority, cut_off) for slide in some)

    negative = [slide for slide in slides if not slide.abnormal]
    missed = [slide for slide in slides if slide.abnormal and not reviewed([slide])]
    return {
        "cut_off": cut_off,
        "sensitivity": {
            name: proportion(reviewed(tier), len(tier)) for name, tier in tiers.items()
        },
        "specificity": proportion(len(negative) - reviewed(negative), len(negative)),
        "to_review": proportion(reviewed(slides), len(slides)),
        "missed": list(map(_described, sorted(missed, key=lambda slide: slide.priority or 0))),
    }


def _measure(slides: Sequence[DiagnosedSlide]) -> Measured:
    priorities = np.array(
        [-1 if each.priority is None else each.priority for each in slides], float
    )
    abnormal, mm2 = np.array([s.abnormal for s in slides]), np.array([s.mm2 for s in slides], float)
    listed, confirmed, confirmed_listed = np.array(
        [
            (len(s.scores), len(s.confirmed_scores), np.count_nonzero(s.confirmed_scores))
            for s in slides
        ]
    ).T

    def figures(draw: Integers) -> dict[str, float]:
        negative, positive = draw[~abnormal[draw]], draw[abnormal[draw]]
        return (_ranking(priorities[draw], abnormal[draw]) if is_mixed else {}) | {
            "slides_with_a_listed_cell": ratio(100 * (listed[positive] > 0).sum(), len(positive)),
            _FALSE_ALARMS: ratio(listed[negative].sum(), mm2[negative].sum()),
            _CONFIRMED: ratio(100 * confirmed_listed[draw].sum(), confirmed[draw].sum()),
        }

    sides, rng = (np.flatnonzero(abnormal), np.flatnonzero(~abnormal)), np.random.default_rng(0)
    positives, negatives = map(len, sides)
    is_mixed = positives and negatives
    resampled = [
        figures(np.concatenate([rng.choice(side, len(side)) for side in sides]))
        for _ in range(intervals.RESAMPLES)
    ]
    scarcer = min((positives, "abnormal slides"), (negatives, "negative slides"))
    special = {
        "AUC": Support(*scarcer, scarcer[0]),
        _FALSE_ALARMS: Support(negatives, "negative slides"),
        _CONFIRMED: Support(
            int((confirmed > 0).sum()), "slides with such cells", int(confirmed.sum())
        ),
    }
    overall, support = {}, {}
    for name, value in figures(np.arange(len(slides))).items():
        if np.isnan(value):
            continue
        support[name] = special.get(name, Support(positives, "abnormal slides", positives))
        if name == "AUC":
            least = intervals.auc_bounds(value, positives, negatives)
        elif items := support[name].items:
            least = intervals.proportion_bounds(round(value * items / 100), items)
        else:
            low, high = intervals.count_bounds(listed[~abnormal].sum())
            least = low / mm2[~abnormal].sum(), high / mm2[~abnormal].sum()
        overall[name] = intervals.with_interval(value, (row[name] for row in resampled), least)
    positive_scores: dict[str, Floats] = {
        _CONFIRMED: np.array([score for s in slides for score in s.confirmed_scores]),
        "slides_with_a_listed_cell": np.array([max(s.scores, default=0) for s in slides])[abnormal],
    }
    alarm_scores = [np.array(slide.scores) for slide in slides if not slide.abnormal]
    false_alarms = FalseAlarms(_FALSE_ALARMS, alarm_scores, mm2[~abnormal])
    return Measured(overall, resampled, support, positive_scores, false_alarms)


def _ranking(priorities: Floats, abnormal: Mask) -> dict[str, float]:
    figures = {"AUC": 100 * auc(priorities, abnormal)}
    order = np.lexsort((abnormal, -priorities))  # a tie goes against us
    for share in _REVIEWED_SHARES:
        found = abnormal[order[: round(share * len(order))]].sum()
        figures[f"sensitivity_in_top_{share:.0%}"] = 100 * found / abnormal.sum()
    for specificity in (0.5, 0.9):
        cut = np.quantile(priorities[~abnormal], specificity, method="inverted_cdf")
        figures[f"sensitivity_at_{specificity:.0%}_specificity"] = (
            100 * (priorities[abnormal] > cut).mean()
        )
    return figures
