"""The interface that both engines offer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cervscan.common.arrays import Floats, Integers, Pixels
from cervscan.model.anchors import OBJECTNESS
from cervscan.model.info import ModelInfo

CUDA_BATCH = 16


class ActiveAnchors(NamedTuple):
    """The anchors of one window that may see a cell, and any whose output is not a number."""

    anchors: Integers
    rows: Floats


class Engine(ABC):
    """A loaded model on one device. Many threads may call `predict` at once."""

    library: str
    device: str  # "cpu" or "cuda:N"
    precision: str
    info: ModelInfo
    sha256: str = ""  # of the model file
    passed_over: tuple[str, ...] = ()  # why nothing faster was chosen

    @property
    def batch_size(self) -> int:
        """Windows per call. On a CPU one is fastest, as its feature maps then fit in the cache."""
        return 1 if self.device == "cpu" else CUDA_BATCH

    def __str__(self) -> str:
        return f"{self.library} on {self.device}, {self.precision}"

    @abstractmethod
    def predict(self, windows: Pixels) -> Floats:
        """Map (batch, 640, 640, 3) to (batch, anchors, 5 + classes); see `model.anchors`."""

    def active_anchors(self, windows: Sequence[Pixels], lowest_logit: float) -> list[ActiveAnchors]:
        """Run at most a batch of windows, and keep the rows whose objectness reaches a floor."""
        found = []
        for rows in self.predict(np.stack(windows) if len(windows) > 1 else windows[0][None]):
            kept = rows[:, OBJECTNESS] >= lowest_logit
            if not np.isfinite(rows).all():
                kept |= ~np.isfinite(rows).all(1)
            anchors = np.flatnonzero(kept)
            found.append(ActiveAnchors(anchors, rows.take(anchors, 0)))
        return found
