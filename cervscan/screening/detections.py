"""Cells as columns. This is the one place that says how abnormal a cell is, and what to call it."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.model.info import ModelInfo

COUNTED_FROM = 0.5  # the objectness at which missed and spurious cells balance
SAME_CELL_ACROSS_RUNS_IOU = 0.4  # two models' boxes for one cell overlap by more than this
BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
_ID_NAMESPACE = uuid.UUID("7d1f4b0e-52c3-4a8e-9b57-0c6a3e91d2f4").bytes


@dataclass(frozen=True, eq=False)
class Detections:
    """Cells as columns, most abnormal first. Index it with a mask or indices to select some."""

    boxes_level0: Floats  # (n, 4): x_min, y_min, x_max, y_max
    classes: np.ndarray  # (n,), names
    abnormality: Floats  # (n,): that this is a cell of any abnormal class
    scores: Floats  # (n, classes), in the model's order
    planes: Integers  # (n,): the focal plane in which it is sharp

    @classmethod
    def from_scores(
        cls, boxes_level0: Floats, scores: Floats, planes: Integers, info: ModelInfo
    ) -> Detections:
        """Return cells in the order given, named at the model's threshold.

        Scores are rounded here, so that every output agrees on which cells reach a threshold.
        """
        scores = scores.astype(float)
        abnormality = scores[:, ~info.is_normal].sum(1).clip(0, 1).round(4)
        exact = cls(boxes_level0, np.empty(0), abnormality, scores, planes)
        return replace(exact.named(info.threshold, info), scores=scores.round(4))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate one or more."""
        return cls(
            *(np.concatenate([getattr(p, each.name) for p in parts]) for each in fields(cls))
        )

    def __len__(self) -> int:
        return len(self.boxes_level0)

    def __getitem__(self, which: Mask | Integers | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[which] for column in fields(self)))

    @property
    def objectness(self) -> Floats:
        """That each is a cell at all."""
        return np.asarray(self.scores.sum(1))

    def named(self, threshold: float, info: ModelInfo) -> Self:
        """Name cells that reach a threshold by their likeliest abnormal class, others by any."""
        barred = (self.abnormality >= threshold)[:, None] & info.is_normal
        likeliest = np.where(barred, -1, self.scores).argmax(1)
        return replace(self, classes=np.array(info.classes)[likeliest])

    def in_classes(self, own: ModelInfo, other: ModelInfo) -> Detections:
        """Return the cells in another model's classes.

        The score of a class that it lacks is shared among its normal or its abnormal classes.
        """
        same = np.equal.outer(own.classes, other.classes)
        shares = np.where(
            same.any(1, keepdims=True), same, np.equal.outer(own.is_normal, other.is_normal)
        )
        scores = self.scores @ (shares / shares.sum(1, keepdims=True).clip(1))
        return Detections.from_scores(self.boxes_level0, scores, self.planes, other)

    def ids(self, fingerprint: str) -> list[str]:
        """Return UUIDs that are the same on every run of one model on the slide `fingerprint`."""
        return [cell_id(fingerprint, box) for box in self.boxes_level0.tolist()]

    def locate(self, boxes_level0: Floats) -> Integers:
        """Return the index of the cell that each box of another run shows, or else -1."""
        return same_cells(boxes_level0, self.boxes_level0)


def measurement_names(classes: Sequence[str]) -> list[str]:
    """Return what tables call a cell's abnormality and its scores."""
    return ["abnormality", *(f"score_{name}" for name in classes)]


def same_cells(theirs: Floats, ours: Floats) -> Integers:
    """Return for each of their boxes the index of ours that shows the same cell, or else -1.

    A cell is recognised by where it is. The closest pairs are taken first, each cell once.
    """
    i, j = geometry.touching(theirs, ours)
    overlap = geometry.iou(theirs[i], ours[j])
    found, taken = np.full(len(theirs), -1), set()
    for pair in np.argsort(-overlap, kind="stable")[: (overlap > SAME_CELL_ACROSS_RUNS_IOU).sum()]:
        if found[i[pair]] < 0 and j[pair] not in taken:
            found[i[pair]] = j[pair]
            taken.add(j[pair])
    return found


def cell_id(fingerprint: str, box_level0: Sequence[float]) -> str:
    """Return the UUID of a box on a slide."""
    # This is `uuid.uuid5`, which takes three times as long.
    name = _ID_NAMESPACE + f"{fingerprint}{list(box_level0)}".encode()
    h = hashlib.sha1(name, usedforsecurity=False).hexdigest()
    return f"{h[:8]}-{h[8:12]}-5{h[13:16]}-{'89ab'[int(h[16], 16) % 4]}{h[17:20]}-{h[20:32]}"
