"""How an image's pixels lie in QuPath's frame."""

from dataclasses import dataclass

import numpy as np
import shapely

from cervscan.common.arrays import Floats, Pixels

# By EXIF orientation: whether upright pixels are the stored ones with their axes swapped, and then
# mirrored left to right, and top to bottom.
_ORIENTATIONS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class Frame:
    """The map from our level-0 pixels to QuPath's. For most slides they are the same.

    They differ for a photograph with an EXIF orientation, which QuPath ignores, and for one of
    several scanned areas that QuPath shows on one canvas.
    """

    matrix: tuple[tuple[int, int, int], tuple[int, int, int]] = ((1, 0, 0), (0, 1, 0))

    @classmethod
    def shifted(cls, x: int, y: int) -> Frame:
        """Return the frame of an area whose corner lies at (x, y) in QuPath."""
        return cls(((1, 0, x), (0, 1, y)))

    @classmethod
    def oriented(cls, orientation: int, stored_size: tuple[int, int]) -> Frame:
        """Return the frame of a photograph that is turned upright by its EXIF orientation."""
        swap, mirror_x, mirror_y = _ORIENTATIONS.get(orientation, (False, False, False))
        width, height = stored_size[::-1] if swap else stored_size
        x = (-1, 0, width) if mirror_x else (1, 0, 0)
        y = (0, -1, height) if mirror_y else (0, 1, 0)
        return cls((y, x) if swap else (x, y))

    @property
    def swaps_axes(self) -> bool:
        """Whether our x is QuPath's y."""
        return self.matrix[0][0] == 0

    def upright(self, stored: Pixels) -> Pixels:
        """Turn a photograph's stored pixels into ours."""
        x_step, y_step, _ = np.sum(self.matrix, 0).tolist()
        return (stored.swapaxes(0, 1) if self.swaps_axes else stored)[::y_step, ::x_step]

    def to_qupath(self, boxes_level0: Floats) -> Floats:
        """Move xyxy boxes to QuPath's frame."""
        matrix = np.array(self.matrix)
        corners: Floats = boxes_level0.reshape(-1, 2, 2) @ matrix[:, :2].T + matrix[:, 2]
        return np.sort(corners, 1).reshape(boxes_level0.shape).round(1)

    def boxes_from_qupath(self, boxes: Floats) -> Floats:
        """Move xyxy boxes from QuPath's frame to ours."""
        return np.asarray(shapely.bounds(self.from_qupath(shapely.box(*boxes.T))).round(1))

    def from_qupath(self, shapes: shapely.Geometry) -> shapely.Geometry:
        """Move a shape, or an array of them, from QuPath's frame to ours."""
        matrix = np.array(self.matrix)
        return shapely.transform(shapes, lambda points: (points - matrix[:, 2]) @ matrix[:, :2])
