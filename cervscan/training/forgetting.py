"""The test for forgetting: a model's figures on the held-out part of the replay memory."""

from dataclasses import replace

import numpy as np

from cervscan.common.arrays import Integers
from cervscan.evaluation.intervals import RESAMPLES, proportion_bounds, ratio, with_interval
from cervscan.evaluation.measurements import Measured, Support
from cervscan.evaluation.slides import auc
from cervscan.model.info import ModelInfo
from cervscan.model.network.detector import Detector
from cervscan.screening.grades import compute_high_grade_probabilities, flag_high_grades
from cervscan.training.replay import Replay
from cervscan.training.replay_memory import Part
from cervscan.training.replay_scoring import (
    calibrate_threshold,
    flag_abnormal_patches,
    score_patches,
)


def measure_forgetting(
    replay: Replay, base: tuple[Detector, ModelInfo], trained: tuple[Detector, ModelInfo]
) -> tuple[Measured | None, Measured | None]:
    """Score both models, at thresholds that give equal recall of the calibration patches."""
    network, info = trained
    info = replace(info, threshold=calibrate_threshold(replay, base, network, info))
    return _measure_model(replay, info, *base), _measure_model(replay, info, network, info)


def _measure_model(
    replay: Replay, label_info: ModelInfo, network: Detector, info: ModelInfo
) -> Measured | None:
    """Score a model, or return None if no abnormal patch is held out.

    `label_info` has the classes of `replay`'s labels, and `info` those of `network`.
    """
    patches = replay.patches[Part.TEST]
    if not (is_abnormal := flag_abnormal_patches(patches, label_info)).any():
        return None
    is_high = is_abnormal & flag_high_grades(label_info)[[p.center_label for p in patches]]
    cells = score_patches(network, info, patches, replay.scales)
    is_listed = cells.abnormality >= info.threshold
    is_graded_high = is_listed & (compute_high_grade_probabilities(cells, info) >= 0.5)

    def compute_metrics(draw: Integers) -> dict[str, float]:
        abnormal, high = draw[is_abnormal[draw]], draw[is_high[draw]]
        return {
            "replay_recall": ratio(100 * is_listed[abnormal].sum(), len(abnormal)),
            "replay_high_grades": ratio(100 * is_graded_high[high].sum(), len(high)),
            "replay_AUC": 100 * auc(cells.abnormality[draw], is_abnormal[draw]),
        }

    rng, count = np.random.default_rng(0), len(patches)
    resampled = [compute_metrics(rng.integers(count, size=count)) for _ in range(RESAMPLES)]
    overall, support = {}, {}
    for name, value in compute_metrics(np.arange(count)).items():
        if np.isfinite(value):
            items = int((is_high if name == "replay_high_grades" else is_abnormal).sum())
            bounds = proportion_bounds(round(value * items / 100), items)
            overall[name] = with_interval(value, (row[name] for row in resampled), bounds)
            support[name] = Support(items, "remembered cells", items)
    positives = {"replay_recall": (cells.abnormality * is_listed)[is_abnormal]}
    return Measured(overall, resampled, support, positives)
