"""The last stages of the recipe: calibrating a trained model's grades, and its threshold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats
from cervscan.datasets.labelled import LabelledImage
from cervscan.engines.engine import Engine
from cervscan.evaluation.outcomes import Outcomes, observe, pool
from cervscan.evaluation.tasks import Tasks
from cervscan.model.anchors import CLASSES_START
from cervscan.model.info import ModelInfo
from cervscan.model.network.detector import Detector
from cervscan.screening.candidates import FLOOR
from cervscan.screening.grades import flag_high_grades

_ABNORMAL_RECALL, _HIGH_GRADE_RECALL = 0.92, 0.95
_MATCH_RADIUS_UM = 8


def calibrate_grades(network: Detector, engine: Engine, images: Sequence[LabelledImage]) -> None:
    """Fit a bias per class to the grades of labelled cells, and add it to the heads.

    Training samples rare classes more often, so without this the model names them too readily.
    The probability of NILM is kept. `engine` runs `network`.
    """
    outcomes = pool([observe(image, engine) for image in images])
    matches = Tasks(outcomes, engine.info).any_cell
    is_hit = matches.partner >= 0
    logits = torch.from_numpy(outcomes.found.scores[matches.found[is_hit]]).clamp(min=1e-4).log()
    labels = torch.from_numpy(outcomes.truth.scores[matches.partner[is_hit]].argmax(1))
    biases = torch.zeros(len(engine.info.classes), dtype=logits.dtype, requires_grad=True)
    optimizer, is_abnormal = torch.optim.Adam([biases], 0.02), labels > 0  # NILM is class 0
    for _ in range(400):
        optimizer.zero_grad()
        adjusted = logits + biases
        grade_loss = functional.cross_entropy(adjusted[is_abnormal, 1:], labels[is_abnormal] - 1)
        normal_loss = functional.binary_cross_entropy(
            adjusted.softmax(1)[:, 0], logits.softmax(1)[:, 0]
        )
        torch.autograd.backward(grade_loss + normal_loss)
        optimizer.step()
    with torch.no_grad():
        for head in network.heads:
            head.get_parameter("predict.bias")[CLASSES_START:] += biases


def choose_threshold(
    engine: Engine, labelled: Sequence[LabelledImage], negative: Sequence[LabelledImage]
) -> ModelInfo:
    """Return the engine's metadata with the highest threshold that reaches both recall targets."""
    info, parts = engine.info, [observe(image, engine) for image in labelled]
    scores, outcomes = np.concatenate(list(map(_score_labelled_cells, parts))), pool(parts)
    classes = outcomes.truth.scores.argmax(1)
    targets = (~info.is_normal, _ABNORMAL_RECALL), (flag_high_grades(info), _HIGH_GRADE_RECALL)
    limit = min(np.quantile(scores[flags[classes]], 1 - r, method="lower") for flags, r in targets)
    threshold = max(float(np.floor(100 * limit) / 100), FLOOR)

    tasks, alarms = Tasks(outcomes, info), pool([observe(image, engine) for image in negative])
    metrics = tasks.headline() | {
        "threshold": threshold,
        "recall": 100 * tasks.abnormal.recall_at(threshold),
        "false_alarms_per_mm2": (alarms.found.abnormality >= threshold).sum()
        / sum(alarms.abnormal_mm2),
    }
    validation = {name: round(float(value), 4) for name, value in metrics.items()}
    return replace(
        info,
        threshold=threshold,
        validated_on=f"{len(labelled)} microscope fields of conventional smears (CRIC) with "
        f"{tasks.abnormal.truth_count} abnormal cells and {sum(alarms.abnormal_mm2):.0f} mm² of "
        "negative liquid-based slides, all from labs that it was trained on",
        provenance=replace(info.provenance, validation=validation),
    )


def _score_labelled_cells(outcomes: Outcomes) -> Floats:
    """Return the highest abnormality near each labelled cell of one image."""
    truth, found = (geometry.centres(c.boxes_level0) for c in (outcomes.truth, outcomes.found))
    distances_um = np.linalg.norm(truth[:, None] - found, axis=2) * outcomes.images[0].scale.x
    is_near = distances_um < _MATCH_RADIUS_UM
    return np.asarray((is_near * outcomes.found.abnormality).max(1, initial=0))
