"""How urgent a slide is. This orders a worklist; it is not clinically validated."""

import numpy as np

from cervscan.common.arrays import Floats
from cervscan.model import bethesda
from cervscan.model.info import Classes
from cervscan.screening.detections import Detections

_OTHER_WEIGHT = 0.3  # of an organism, or another finding that is not a Bethesda category
_RANK_WEIGHTS = 0.6 ** np.arange(10)  # the top three cells carry four fifths


def grade_weights(info: Classes) -> Floats:
    """Return each class's weight. A user's own classes rise evenly in order of severity."""
    abnormal = [name for name in info.classes if name not in info.normal_classes]
    merged = info.merged
    categories = {name: list(map(bethesda.category, merged.get(name, [name]))) for name in abnormal}
    rising = np.linspace(1, _OTHER_WEIGHT, len(abnormal)).tolist()
    weights = dict(zip(abnormal[::-1], rising, strict=True))
    # "Malignant" alone is as likely to top a scale of the user's own.
    if any(set(each) - {None, "Other malignancy"} for each in categories.values()):
        weights = {
            name: max(bethesda.WEIGHTS.get(each or "", _OTHER_WEIGHT) for each in members)
            for name, members in categories.items()
        }
    return np.array([weights.get(name, 0) for name in info.classes])


def evidence(cells: Detections, info: Classes) -> Floats:
    """Return each cell's expected grade weight, times its abnormality, to favour sure cells."""
    weighted: Floats = (cells.scores @ grade_weights(info)) * cells.abnormality
    return weighted


def priority(cells: Detections, info: Classes) -> float:
    """Return 0 to 100: a falling-weight mean of the ten strongest cells' evidence.

    Neither a sum, which grows with every doubtful cell, nor a share, which normal cells dilute.
    """
    top = np.sort(evidence(cells, info))[::-1][: len(_RANK_WEIGHTS)]
    return round(100 * float(top @ _RANK_WEIGHTS[: len(top)] / _RANK_WEIGHTS.sum()), 1)
