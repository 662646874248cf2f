"""Which candidates of a diagnosed slide are unlikely to be false alarms, and in which classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.datasets.diagnosis_wording import ABNORMAL
from cervscan.datasets.labelled import LabelledImage
from cervscan.model import bethesda
from cervscan.model.info import ModelInfo
from cervscan.screening.detections import Detections
from cervscan.training.candidate_cache import CandidateCache

_MAX_FALSE_DISCOVERY_RATE = 0.3
_MIN_PICK_SCORE = 1 - _MAX_FALSE_DISCOVERY_RATE  # the model's own estimate must meet that rate too
_MAX_PICKS = 200  # on a slide
_PICKS_PER_FIELD, _FIELD_UM = 4, 250
_OUTLIER_FALSE_DISCOVERY_RATE = 0.1
_MIN_OUTLIER_SCORE = 0.5
_MIN_OUTLIER_CELLS = 10
_MIN_OTHER_NEGATIVES = 2
_GLANDULAR = ("AGC", "AGC-FN", "AIS", "Adenocarcinoma", "Other malignancy")


def pick_abnormal_cells(
    image: LabelledImage,
    cache: CandidateCache,
    negatives: Sequence[CandidateCache],
    info: ModelInfo,
) -> Detections:
    """Return the cells of an abnormal slide that false alarms alone cannot explain."""
    allowed = _flag_allowed_classes(image.diagnosis, info)
    count = _count_discoveries(cache, negatives, _MIN_PICK_SCORE, _MAX_FALSE_DISCOVERY_RATE)
    cells = cache.suspects[: count * allowed.any()]
    centers_um = geometry.centres(cells.boxes_level0) * (image.scale.x, image.scale.y)
    cells = cells[_rank_within(centers_um // _FIELD_UM) < _PICKS_PER_FIELD][:_MAX_PICKS]
    grades = np.where(allowed, cells.scores, -1).argmax(1)
    return replace(cells, classes=np.array(info.classes)[grades])


def is_outlier(cache: CandidateCache, others: Sequence[CandidateCache]) -> bool:
    """Whether a negative slide has far more confident candidates than the `others` explain."""
    count = _count_discoveries(cache, others, _MIN_OUTLIER_SCORE, _OUTLIER_FALSE_DISCOVERY_RATE)
    return len(others) >= _MIN_OTHER_NEGATIVES and count >= _MIN_OUTLIER_CELLS


def find_excluded_classes(diagnosis: str | None, info: ModelInfo) -> frozenset[str]:
    """Return the classes that are more severe than a squamous `diagnosis`, as a zone names them."""
    allowed = _flag_allowed_classes(diagnosis, info)
    if diagnosis in _GLANDULAR or not allowed.any():
        return frozenset()
    names = np.array(info.classes)[~allowed & ~info.is_normal].tolist()
    members = (member for name in names for member in info.merged.get(name, [name]))
    return frozenset(filter(bethesda.is_lesion, members))


def _count_discoveries(
    cache: CandidateCache, negatives: Sequence[CandidateCache], min_score: float, max_rate: float
) -> int:
    """Return how many of the top candidates have a false discovery rate of at most `max_rate`.

    The false alarm rate above each score is the higher of two estimates: the pooled rate with one
    more false alarm than was seen, and the 90th percentile over slides, which differ widely.
    """
    if not negatives:
        return 0
    scores = cache.suspects.abnormality[cache.suspects.abnormality >= min_score]
    counts = np.array(
        [np.searchsorted(-n.suspects.abnormality, -scores, "right") for n in negatives]
    )
    windows = np.array([max(negative.windows, 1) for negative in negatives])
    pooled_rate = (counts.sum(0) + 1) / windows.sum()
    slide_rate = np.quantile(counts / windows[:, None], 0.9, 0)
    expected = cache.windows * np.maximum(pooled_rate, slide_rate)
    accepted = np.flatnonzero(expected <= max_rate * np.arange(1, len(scores) + 1))
    return int(accepted.max(initial=-1)) + 1


def _flag_allowed_classes(diagnosis: str | None, info: ModelInfo) -> Mask:
    """Flag the abnormal classes that are no more severe than a diagnosis."""
    members = (info.merged.get(name, [name]) for name in info.classes)
    categories = [list(map(bethesda.category, names)) for names in members]
    if diagnosis in _GLANDULAR:  # its squamous cells may all be normal
        return np.array([diagnosis in names for names in categories])
    most = bethesda.CLASSES.index(bethesda.CLASSES[-1] if diagnosis == ABNORMAL else str(diagnosis))
    is_graded = any(map(any, categories))
    within = [any(c and bethesda.CLASSES.index(c) <= most for c in names) for names in categories]
    return np.asarray(~info.is_normal & (np.array(within) | (not is_graded)))


def _rank_within(groups: Floats) -> Integers:
    """Return for each row how many earlier rows are equal to it."""
    return np.asarray(np.tril((groups[:, None] == groups).all(2), -1).sum(1))
