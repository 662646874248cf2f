"""From one window's raw predictions to one candidate per cell."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.common.errors import ModelError
from cervscan.engines.engine import ActiveAnchors
from cervscan.model.anchors import (
    BOX,
    CLASSES_START,
    OBJECTNESS,
    SIZE_IN_STRIDES,
    anchor_grid,
    decode_boxes,
)
from cervscan.model.architecture import STRIDES, WINDOW_PX

FLOOR = 0.01  # the lowest score of a candidate
SAME_CELL_IOU = 0.55  # nuclei 7 µm apart, in boxes of 25 µm
_COARSE_LEVEL_PENALTY = 3  # in logits
FLOOR_LOGIT = float(np.log(FLOOR / (1 - FLOOR)))


@dataclass(frozen=True)
class Candidates:
    """Possible cells, as columns, in the view's pixels."""

    boxes: Floats  # (n, 4), xyxy
    scores: Floats  # (n, classes): that it is a cell, and of that class
    corners: Integers  # (n, 2): the window that saw it
    planes: Integers  # (n,): the focal plane in which it is sharp

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, which: Mask | Integers) -> Candidates:
        rows = np.arange(len(self))[which]
        return Candidates(*(column.take(rows, 0) for column in vars(self).values()))

    @classmethod
    def join(cls, parts: Sequence[Candidates], class_count: int) -> Candidates:
        """Concatenate any number of parts."""
        return cls(
            np.vstack([np.empty((0, 4)), *(part.boxes for part in parts)]),
            np.vstack([np.empty((0, class_count), np.float32), *(part.scores for part in parts)]),
            np.vstack([np.empty((0, 2), int), *(part.corners for part in parts)]),
            np.concatenate([np.empty(0, int), *(part.planes for part in parts)]),
        )


def window_candidates(active: ActiveAnchors, corner: Integers) -> Candidates:
    """Let the anchors that see one cell vote on its box and class, whatever class each prefers."""
    if not np.isfinite(active.rows).all():
        raise ModelError("The model gives values that are not numbers. Export or train it again.")
    # NumPy is several times faster along a long column than along a short row.
    rows = np.asfortranarray(active.rows)
    anchors = np.asfortranarray(anchor_grid(WINDOW_PX).take(active.anchors, 0))
    boxes = decode_boxes(rows[:, BOX], anchors)
    sizes, strides = geometry.sizes(boxes), anchors[:, 2]
    # A coarse level may merge two small neighbours into one box. So its objectness is lowered for
    # boxes that a finer level also predicts. Its vote on their class keeps its full weight.
    coarse = (strides > STRIDES[0]) & (sizes[:, 0] * sizes[:, 1] < (SIZE_IN_STRIDES * strides) ** 2)
    objectness = _sigmoid(rows[:, OBJECTNESS] - _COARSE_LEVEL_PENALTY * coarse)
    standing = np.flatnonzero(objectness > FLOOR)
    if not len(standing):
        return Candidates.join([], rows.shape[1] - CLASSES_START)
    columns = np.vstack([boxes.T[:2], sizes.T]).take(standing, 1).tolist()
    xywh = list(zip(*columns, strict=True))  # OpenCV reads these faster than an array
    leaders = standing[cv2.dnn.NMSBoxes(xywh, objectness[standing].tolist(), 0, SAME_CELL_IOU),]

    cell, voter = geometry.overlapping(boxes[leaders], boxes)
    leader, starts = leaders[cell], np.searchsorted(cell, np.arange(len(leaders)))
    voters = boxes.T.take(voter, 1)
    nearness = np.square(np.square(geometry.iou(boxes.T.take(leader, 1).T, voters.T)))
    nearest = np.zeros(len(rows), nearness.dtype)
    np.maximum.at(nearest, voter, nearness)
    follows = (nearness == nearest[voter]) & (objectness[voter] <= objectness[leader])

    def voted(columns: Floats, weights: Floats) -> Floats:
        sums = np.add.reduceat(columns * weights, starts, 1)
        return np.asarray(sums / np.add.reduceat(weights, starts)).T

    logits = rows[:, CLASSES_START:].T
    odds = np.exp(logits - logits.max(0))
    classes = voted(
        (odds / odds.sum(0)).take(voter, 1), nearness * _sigmoid(rows[:, OBJECTNESS])[voter]
    )
    return Candidates(
        voted(voters, nearness * objectness[voter] * follows) + np.concatenate([corner, corner]),
        objectness[leaders, None] * classes,
        corner[None].repeat(len(leaders), 0),
        np.zeros(len(leaders), int),
    )


def _sigmoid(logits: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-logits)), np.float32)
