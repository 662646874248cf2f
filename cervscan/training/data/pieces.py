"""Cutting a freely rotated, flipped and rescaled rectangle from a labelled image."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask, Pixels
from cervscan.datasets.labelled import LabelledImage
from cervscan.datasets.taxonomy import Taxonomy
from cervscan.model.architecture import STRIDES
from cervscan.model.info import ModelInfo
from cervscan.screening.merge import WHOLE_MARGIN_PX
from cervscan.slides.pixels import shrink
from cervscan.training.data.views import OpenViews

_OVERSAMPLING = 2  # rotating at twice the resolution keeps a crop as sharp as a real window
MAP_PX = STRIDES[0]
_SMALLEST_FRAGMENT_PX = 16


@dataclass(frozen=True)
class Crop:
    """Pixels at the model's scale, their cells, and maps of what is known about the rest."""

    pixels: Pixels
    boxes: Floats  # (cells, 4), xyxy
    labels: Integers  # (cells,), indices into the model's classes
    known: Mask  # (height / 8, width / 8, classes): labelled exhaustively there
    ignored: Mask  # (height / 8, width / 8)


class PieceCutter:
    """Cuts pieces for one model, through the reader that screening uses."""

    def __init__(self, images: Sequence[LabelledImage], info: ModelInfo) -> None:
        self._taxonomy = Taxonomy.of_model(info)
        self._labels = {image: self._taxonomy.labels(image) for image in images}
        self._widest_whole_px = info.overlap_px - WHOLE_MARGIN_PX
        self.views = OpenViews(info.mpp, _OVERSAMPLING)

    def cut(
        self,
        image: LabelledImage,
        near_level0: Floats,
        size: Integers,
        jitter: float,
        rng: np.random.Generator,
        keep_inside: bool = True,
    ) -> Crop:
        """Return a piece of (width, height) with a given point near its middle.

        `jitter` is how near, as a share of its size. With `keep_inside`, a piece at the image's
        edge is moved inwards.
        """
        view, oversampling = self.views.view(image), self.views.get_oversampling(image)
        angle = rng.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        stretch = np.exp(rng.triangular(-0.2, 0, 0.2) + rng.normal(0, 0.03, 2))
        rotation = turn * stretch * np.array([rng.choice([-1, 1]), 1])
        span = size.min() * oversampling
        middle = near_level0 / view.downsample + rng.uniform(-jitter, jitter, 2) * span
        inset = np.minimum(0.35 * span, np.divide(view.size, 2)) * keep_inside
        shift = size * oversampling / 2 - rotation @ middle.clip(inset, view.size - inset)
        pixels = self._warp(image, rotation, shift, size * oversampling)

        linear, offset = (
            rotation / view.downsample / oversampling,
            shift / oversampling,
        )  # of level 0
        sizes = geometry.sizes(image.boxes)
        turned = np.sqrt(sizes**2 @ linear.T**2)  # the box of the inscribed ellipse, once turned
        sizes = np.where(image.is_point[:, None], sizes / view.downsample / oversampling, turned)
        centres = geometry.centres(image.boxes) @ linear.T + offset
        boxes = geometry.around(centres, sizes)
        # A box wider than the overlap is cut off in screening, so it is cut off here too.
        wide = sizes.max(1) >= self._widest_whole_px
        boxes[wide] = geometry.clip(boxes[wide], tuple(size))
        shows = geometry.sizes(boxes).min(1) >= np.minimum(_SMALLEST_FRAGMENT_PX, sizes.min(1) - 1)
        inside = np.where(wide, shows, ((centres >= 0) & (centres < size)).all(1))

        columns, rows = size // MAP_PX
        points = (np.mgrid[:rows, :columns].reshape(2, -1).T[:, ::-1] + 0.5) * MAP_PX
        points_level0 = ((points - offset) @ np.linalg.inv(linear).T).clip(0, image.size)
        known, ignored = self._taxonomy.known_at(image, points_level0)
        return Crop(
            pixels,
            boxes[inside].astype(np.float32),
            self._labels[image][inside],
            known.reshape(rows, columns, -1),
            ignored.reshape(rows, columns),
        )

    def _warp(self, image: LabelledImage, linear: Floats, shift: Floats, size: Integers) -> Pixels:
        corners = (np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * size - shift) @ np.linalg.inv(
            linear
        ).T
        low, high = corners.min(0).astype(int) - 3, corners.max(0).astype(int) + 3
        source = self.views.read(image, *low.tolist(), *(high - low).tolist())
        # OpenCV puts a pixel's centre at whole coordinates, and we put its corner there.
        matrix = np.column_stack([linear, shift + linear @ (low + 0.5) - 0.5])
        oversampling = self.views.get_oversampling(image)
        flags = cv2.INTER_LINEAR if oversampling > 1 else cv2.INTER_CUBIC
        warped = np.asarray(cv2.warpAffine(source, matrix, size.tolist(), flags=flags), np.uint8)
        return shrink(warped, *(size // oversampling).tolist())
