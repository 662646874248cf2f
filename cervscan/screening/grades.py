"""The narrowest grade that a cell's scores support."""

import numpy as np

from cervscan.common.arrays import Floats, Mask
from cervscan.model import bethesda
from cervscan.model.info import Classes
from cervscan.screening.detections import Detections
from cervscan.screening.priority import grade_weights

HIGH_GRADE, LOW_GRADE, UNGRADED = "High grade", "Low grade", "Abnormal"
_MIN_PROBABILITY = 0.7  # of a grade, given that the cell is abnormal
_MIN_GRADED_ABNORMALITY = 0.5  # a cell that is probably benign gets no class as its caption


def flag_high_grades(info: Classes) -> Mask:
    """Flag the classes that weigh as much in priority as ASC-H, or more."""
    return grade_weights(info) >= bethesda.WEIGHTS["ASC-H"]


def compute_high_grade_probabilities(cells: Detections, info: Classes) -> Floats:
    """Return for each cell the probability of ASC-H, AGC or worse, given that it is abnormal."""
    return np.asarray(_normalize_abnormal_scores(cells, info) @ flag_high_grades(info))


def assign_grades(cells: Detections, info: Classes) -> list[str]:
    """Return each cell's class or, where no abnormal class is probable enough, a broader grade."""
    high = compute_high_grade_probabilities(cells, info)
    is_narrow: Mask = _normalize_abnormal_scores(cells, info).max(1) >= _MIN_PROBABILITY
    is_narrow &= cells.abnormality >= _MIN_GRADED_ABNORMALITY
    is_narrow |= np.isin(cells.classes, info.normal_classes)
    conditions = [is_narrow, high >= _MIN_PROBABILITY, 1 - high >= _MIN_PROBABILITY]
    return list(np.select(conditions, [cells.classes, HIGH_GRADE, LOW_GRADE], UNGRADED).tolist())


def _normalize_abnormal_scores(cells: Detections, info: Classes) -> Floats:
    scores = cells.scores * ~np.isin(info.classes, info.normal_classes)
    return np.asarray(scores / scores.sum(1, keepdims=True).clip(1e-9))
