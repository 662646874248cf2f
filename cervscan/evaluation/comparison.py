"""Is a new model better than an old one? Paired differences, and a verdict."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cervscan.evaluation.equal_recall import SUFFIX, measure_at_equal_recall
from cervscan.evaluation.intervals import Figure, Z, with_interval
from cervscan.evaluation.measurements import Measured, Support
from cervscan.evaluation.words import WORDS, shown_difference

BETTER, WORSE, UNCLEAR = "better", "worse", "too few cases to tell"
FEWEST_CASES = 5
_UNNOTICED_LOSS = 10  # in points: the most that the interval may leave open for "better"

# Metrics that show lost cells, and by how many points each may fall. These need no threshold,
# or are at thresholds that give equal recall on other cells of the replay memory:
_RANKING = {"abnormal_AP50": 0, "AUC": 0, "replay_AUC": 2}
_RANKING |= {"replay_recall": 2, "replay_high_grades": 5}
# These are at each model's own threshold, so they can prevent "better" but decide nothing else.
# Reviewers mostly confirm what the old model listed, so it has an advantage on those cells.
_AT_THRESHOLD = {"recall": 0, "slides_with_a_listed_cell": 0, "confirmed_cells_listed": 10}
_FINDING = _RANKING | _AT_THRESHOLD
_LAB_RANKING = {"abnormal_AP50", "AUC"}  # the replay memory cannot show a gain for the lab


def compare(old: Sequence[Measured], new: Sequence[Measured]) -> dict[str, Any]:
    """Return each figure of both models with their difference, a verdict, and its reasons."""
    figures, support = {}, {}
    for first, second in (*zip(old, new, strict=True), *measure_at_equal_recall(old, new)):
        for name, after in second.overall.items():
            before, support[name] = first.overall.get(name), second.support[name]
            if not before or None in (before["value"], after["value"]):
                continue
            change, items = after["value"] - before["value"], support[name].items
            # Models that agree on all of n items may still differ by this much (Agresti and Min).
            margin = 100 * Z / (items + 2) if items else 0
            pairs = zip(first.resampled, second.resampled, strict=True)
            least = (change - margin, change + margin) if second.resampled else None
            difference = with_interval(change, (b[name] - a[name] for a, b in pairs), least)
            figures[name] = {"old": before, "new": after, "difference": difference}
    verdict, why = _verdict({name: row["difference"] for name, row in figures.items()}, support)
    return {"verdict": verdict, "why": why, "figures": figures}


def _verdict(changes: dict[str, Figure], support: dict[str, Support]) -> tuple[str, list[str]]:
    """Losing abnormal cells is worse, however many false alarms go with them."""
    gains, losses, doubts, shortfalls, why = set(), set(), set(), set(), []
    for name in (name for name in changes if name in _FINDING or name.endswith(SUFFIX)):
        cases, kind, _ = support[name]
        sign, allowed = (1, _FINDING[name]) if name in _FINDING else (-1, 0)
        low, high = sorted(sign * end for end in changes[name]["interval"] or (-np.inf, np.inf))
        if cases < FEWEST_CASES:
            doubts.add(name)
            judged = f"It rests on {cases} {kind}, and needs {FEWEST_CASES} or more."
        elif high < -allowed and name in _AT_THRESHOLD:
            shortfalls.add(name)
            judged = "Clearly fewer at its own threshold."
        elif high < -allowed:
            losses.add(name)
            judged = "Clearly worse."
        elif low > 0 and name in _AT_THRESHOLD:
            judged = "Clearly more at its own threshold."
        elif low > 0:
            gains.add(name)
            judged = "Clearly better."
        elif name in _FINDING and low < -allowed - _UNNOTICED_LOSS:
            doubts.add(name)
            judged = f"With only {cases} {kind}, a real loss cannot be ruled out."
        elif name in _FINDING and high < 0:
            judged = f"Within the {allowed} points allowed."
        else:
            judged = "No clear difference."
        why.append(f"{WORDS[name]}: {shown_difference(changes[name])}. {judged}")
    if not (finding := _FINDING.keys() & changes.keys()):
        why.append("No abnormal cell or slide was held out, so lost cells would not show.")
    gains -= _RANKING.keys() - _LAB_RANKING
    if losses & finding or (losses and not gains):
        return WORSE, why
    is_safe = finding - doubts and not any(changes[name]["value"] < 0 for name in finding & doubts)
    is_gain = gains & _LAB_RANKING or (gains and not losses)
    return BETTER if is_safe and is_gain and not shortfalls else UNCLEAR, why
