"""The training objective: what each anchor should output, and the loss on what it does.

The loss teaches only what the labels say. It weights anchors and never selects them, so that every
step has the same shapes, as a CUDA graph needs.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cervscan.common import boxes as geometry
from cervscan.model.anchors import BOX, CLASSES_START, OBJECTNESS, anchor_grid, encode_boxes
from cervscan.model.architecture import STRIDES
from cervscan.training.data.pieces import MAP_PX, Crop

_LABEL_SMOOTHING = 0.03
_FALSE_ALARM_WEIGHT = 2
_TEACHER_WEIGHT = 0.8  # of trusted soft targets in a labelled cell's grade
_MIN_SUSPECT_SCORE = 0.05

_SIDE_IN_STRIDES = (2.5, 12)  # a level's box sizes; the first and last levels take all others


class Targets[Column](NamedTuple):
    """A row per anchor."""

    cell: Column  # objectness: 1 at a cell's centre, fading to 0
    boxes: Column  # encoded; meaningful where `cell` is above 0
    labels: Column  # likewise
    known: Column  # a flag per class: any cell of it here would be labelled
    ignored: Column


def assign(crop: Crop) -> Targets[np.ndarray]:
    """Give each anchor to the nearest cell of a size that suits its level.

    The target is 1 out to where a cell is sure to have an anchor, so that a cell's score does not
    depend on where the grid falls.
    """
    anchors = anchor_grid(len(crop.pixels))
    column, row = (anchors[:, :2] // MAP_PX).astype(int).T
    known, ignored = crop.known[row, column], crop.ignored[row, column]
    if not len(crop.boxes):
        nothing = np.zeros((len(anchors), 4), np.float32)
        return Targets(nothing[:, 0], nothing, np.zeros(len(anchors), np.int64), known, ignored)
    strides, sides = anchors[:, 2:], np.sqrt(geometry.sizes(crop.boxes).prod(1))
    low, high = _SIDE_IN_STRIDES
    suits = (sides >= low * strides) | (strides == STRIDES[0])
    suits &= (sides <= high * strides) | (strides == STRIDES[-1])
    x, y = geometry.centres(crop.boxes).T
    distances = np.where(suits, np.hypot(anchors[:, :1] - x, anchors[:, 1:2] - y), np.inf)
    nearest = distances.argmin(1)
    plateau = np.maximum(strides[:, 0] / np.sqrt(2), 0.12 * sides[nearest])
    cell = (1 - (distances.min(1) - plateau) / (0.13 * sides[nearest])).clip(0, 1) * ~ignored
    boxes = encode_boxes(crop.boxes[nearest], anchors)
    return Targets(cell.astype(np.float32), boxes, crop.labels[nearest], known, ignored)


class Losses(NamedTuple):
    """The loss's terms, per positive anchor."""

    cell: Tensor  # objectness
    box: Tensor
    abnormal: Tensor
    grade: Tensor


class SoftTargets(NamedTuple):
    """A teacher's or the starting model's predictions for each anchor."""

    objectness: Tensor  # a probability
    classes: Tensor  # probabilities of the new model's classes, given that it is a cell
    is_trusted: Tensor  # false where the starting model sees data that it may not fit

    @classmethod
    def from_outputs(
        cls, outputs: Tensor, mapping: Tensor | None = None, is_trusted: Tensor | None = None
    ) -> SoftTargets:
        """Convert a network's outputs. A class that `mapping` drops becomes no cell."""
        classes = outputs[..., CLASSES_START:].softmax(-1)
        classes = classes if mapping is None else classes @ mapping
        total = classes.sum(-1)
        return cls(
            (outputs[..., OBJECTNESS].sigmoid() * total).clamp(max=1),
            classes / total[..., None].clamp(min=1e-9),
            torch.ones_like(total, dtype=torch.bool) if is_trusted is None else is_trusted,
        )

    def fall_back_on(self, other: SoftTargets) -> SoftTargets:
        """Return these where they are trusted, and `other` elsewhere."""
        return SoftTargets(
            self.objectness.where(self.is_trusted, other.objectness),
            self.classes.where(self.is_trusted[..., None], other.classes),
            self.is_trusted | other.is_trusted,
        )


def log_share(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the log of the probability that falls on the flagged classes."""
    return logits.masked_fill(~classes, -1e4).logsumexp(-1) - logits.logsumexp(-1)


def _side_loss(logits: Tensor, abnormal: Tensor, is_normal: Tensor) -> Tensor:
    """Return the cross-entropy between normal and abnormal, whatever the grade."""
    as_normal = log_share(logits, is_normal) * is_normal.any()
    return -abnormal * log_share(logits, ~is_normal) - (1 - abnormal) * as_normal


def detection_loss(
    outputs: Tensor, targets: Targets[Tensor], is_normal: Tensor, soft: SoftTargets | None = None
) -> Losses:
    """Compare a batch of outputs with its targets. `is_normal` has a flag per class.

    Where every abnormal class is excluded, as on a negative slide, an unlabelled anchor may become
    either a normal cell or no cell. Where only some are, as on an LSIL slide, its abnormality moves
    to the other grades. `soft` supplies what the labels leave open. Where it is trusted, it also
    has the weight `_TEACHER_WEIGHT` in the grades of labelled cells.
    """
    objectness, logits = outputs[..., OBJECTNESS], outputs[..., CLASSES_START:]
    is_labelled = (targets.cell > 0) | targets.known.all(-1)
    is_open = ~is_labelled & ~targets.ignored
    allowed_grades = ~targets.known & ~is_normal
    limits_grade = is_open & allowed_grades.any(-1) & (targets.known & ~is_normal).any(-1)
    has_exclusions = is_open & targets.known.any(-1) & ~limits_grade
    is_label = targets.labels[..., None] == torch.arange(len(is_normal), device=outputs.device)
    classes = (1 - _LABEL_SMOOTHING) * is_label + _LABEL_SMOOTHING / len(is_normal)
    objectness_targets, objectness_weights = targets.cell, is_labelled.float()
    class_weights = targets.cell
    if soft is not None:
        trusted = soft.objectness * soft.is_trusted * is_labelled
        class_weights = torch.maximum(targets.cell, trusted)
        label_weights = (1 - _TEACHER_WEIGHT) * targets.cell / class_weights.clamp(min=1e-6)
        classes = soft.classes.lerp(
            classes, label_weights.masked_fill(~soft.is_trusted, 1)[..., None]
        )

        # An untrusted prediction of an abnormal cell may be a false alarm, so it is not taught.
        abnormal_total = (soft.classes * ~is_normal).sum(-1)
        is_suspect = soft.objectness * abnormal_total >= _MIN_SUSPECT_SCORE
        is_followed = is_open & (soft.is_trusted | ~is_suspect)
        gains = abnormal_total / (soft.classes * allowed_grades).sum(-1).clamp(min=1e-9)
        allowed = soft.classes * (gains[..., None] * allowed_grades + (is_normal & ~targets.known))
        allowed_total = allowed.sum(-1)
        excluded = (1 - allowed_total) * (soft.objectness / _MIN_SUSPECT_SCORE).clamp(max=1)
        objectness_targets = targets.cell.where(is_labelled, soft.objectness)
        objectness_weights = objectness_weights + (1 - excluded).where(has_exclusions, is_followed)
        class_weights = class_weights + soft.objectness * allowed_total * is_followed
        allowed = allowed / allowed_total[..., None].clamp(min=1e-9)
        classes = classes.where(is_labelled[..., None], allowed)

    cell = functional.binary_cross_entropy_with_logits(
        objectness, objectness_targets, objectness_weights, reduction="sum"
    )
    box = functional.smooth_l1_loss(outputs[..., BOX], targets.boxes, reduction="none", beta=0.05)
    grade = -(classes * logits.log_softmax(-1)).sum(-1) * class_weights
    # Calling an abnormal cell normal costs more than confusing two grades.
    abnormal = _side_loss(logits, (classes * ~is_normal).sum(-1), is_normal) * class_weights
    log_prob_allowed = functional.logsigmoid(objectness) + log_share(logits, ~targets.known)
    log_prob_not_excluded = torch.logaddexp(functional.logsigmoid(-objectness), log_prob_allowed)
    abnormal = abnormal - _FALSE_ALARM_WEIGHT * log_prob_not_excluded * has_exclusions
    log_prob_abnormal = log_share(logits, ~is_normal)
    abnormality = (objectness.sigmoid() * log_prob_abnormal.exp()).detach()
    log_prob_allowed_grade = log_share(logits, allowed_grades) - log_prob_abnormal
    grade = grade - log_prob_allowed_grade * (abnormality * limits_grade)
    positives = targets.cell.sum().clamp(min=len(outputs))
    terms = (cell, box.sum(-1) * targets.cell, abnormal, grade)
    return Losses(*(term.sum() / positives for term in terms))
