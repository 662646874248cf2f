"""A slide seen at a wanted µm/px, with each place in its sharpest focal plane."""

import math
from pathlib import Path

import cv2
import numpy as np

from cervscan.common.arrays import Floats, Integers, Pixels
from cervscan.common.errors import SlideError
from cervscan.slides.image import Image
from cervscan.slides.level import ABSENT, SCALE_TOLERANCE, UNREAD, Level, open_levels
from cervscan.slides.pixels import shrink
from cervscan.slides.scale import Scale

_FOCUS_BLOCK_UM = 4  # a plane is chosen for each such square
_FOCUS_SIGMA_BLOCKS = 1.5  # by the detail within about a nucleus's width of it
_LONGEST_GRID_PX = 1024
_DEFAULT_GRID_PX = 128


class View:
    """Resampled pixels of an image. This is the one place where view and level-0 frames meet."""

    def __init__(self, image: Image, scale: Scale, mpp: float, is_scan: bool = True) -> None:
        wanted = np.array([mpp / scale.x, mpp / scale.y])
        self._planes = open_levels(image, wanted.min(), is_scan)
        self.stored_downsample = self._planes[0].stored_downsample  # of the level that is read
        stored = np.full(2, float(self._planes[0].downsample))
        # Whole factors are averaged away, and only what is left is interpolated.
        self._binning = max(int((wanted / stored).min() * (1 + SCALE_TOLERANCE)), 1)
        step = wanted / stored / self._binning
        self._step = None if np.abs(step - 1).max() <= SCALE_TOLERANCE else step
        self.downsample: Floats = stored * self._binning if self._step is None else wanted
        width, height = np.ceil(image.size / self.downsample - 1e-6).astype(int).tolist()
        self.size: tuple[int, int] = (width, height)
        self.mpp, self.plane_count = mpp, len(self._planes)
        self.focus_block_px = max(round(_FOCUS_BLOCK_UM / mpp), 2)
        tile = np.array(image.levels[0][0].tile_size)
        is_square = tile.max() <= _LONGEST_GRID_PX and (tile < image.size).all() and tile.min() > 32
        # The spacing of the stored tiles' edges, along which a missing tile cuts cells.
        self.tile_px: Floats = (tile if is_square else _DEFAULT_GRID_PX) / self.downsample

    def to_level0(self, boxes: Floats) -> Floats:
        """Move xyxy boxes from this view's pixels to level-0 pixels."""
        return boxes * np.tile(self.downsample, 2)

    def from_level0(self, boxes: Floats) -> Floats:
        """Move xyxy boxes from level-0 pixels to this view's pixels."""
        return boxes / np.tile(self.downsample, 2)

    @property
    def unread_level0(self) -> Floats:
        """The tiles met so far that are damaged in any plane, as xyxy boxes."""
        return np.unique(np.vstack([plane.gaps_level0(UNREAD) for plane in self._planes]), axis=0)

    @property
    def absent_level0(self) -> Floats:
        """The tiles met so far that no plane stores, as xyxy boxes."""
        boxes = np.vstack([plane.gaps_level0(ABSENT) for plane in self._planes])
        boxes, counts = np.unique(boxes, axis=0, return_counts=True)
        return np.asarray(boxes[counts == self.plane_count])

    def read(self, x: int, y: int, width: int, height: int, plane: int | None = None) -> Pixels:
        """Return a rectangle of one plane, or else all in focus. Outside the slide is glass."""
        if plane is None:
            return self.read_in_focus(x, y, width, height)[0]
        return self._resampled(self._planes[plane], x, y, width, height)

    def read_in_focus(
        self, x: int, y: int, width: int, height: int
    ) -> tuple[Pixels, Integers | None]:
        """Return a rectangle with each place from its sharpest plane, as focus stacking does.

        Also returns the plane of each square of `focus_block_px`, or None if there is only one.
        """
        pixels = self.read(x, y, width, height, 0)
        if self.plane_count == 1:
            return pixels, None
        best = self._detail(pixels)
        chosen = np.zeros(best.shape, np.uint16)
        for plane in range(1, self.plane_count):
            other = self.read(x, y, width, height, plane)
            detail = self._detail(other)
            sharper = detail > best
            if not sharper.any():
                continue
            best, chosen[sharper] = np.maximum(best, detail), plane
            k = self.focus_block_px
            mask = sharper.view(np.uint8).repeat(k, 1).repeat(k, 0)[:height, :width]
            cv2.copyTo(other, np.ascontiguousarray(mask), pixels)
        return pixels, chosen

    def forget(self) -> None:
        """Free the decoded tiles."""
        for plane in self._planes:
            plane.forget()

    def _detail(self, pixels: Pixels) -> Floats:
        """Return the energy of the Laplacian around each block, with sensor noise smoothed away."""
        green = cv2.GaussianBlur(cv2.extractChannel(pixels, 1), (3, 3), 0)
        edges, k = cv2.Laplacian(green, cv2.CV_16S).astype(np.float32), self.focus_block_px
        blocks = (-(-pixels.shape[1] // k), -(-len(pixels) // k))
        energy = cv2.resize(np.square(edges, out=edges), blocks, interpolation=cv2.INTER_AREA)
        return np.asarray(cv2.GaussianBlur(energy, (0, 0), _FOCUS_SIGMA_BLOCKS))

    def _resampled(self, level: Level, x: int, y: int, width: int, height: int) -> Pixels:
        if self._step is None:
            return self._binned(level, x, y, width, height)
        step_x, step_y = self._step
        first_x, first_y = (x + 0.5) * step_x - 0.5, (y + 0.5) * step_y - 0.5
        left, top = math.floor(first_x) - 2, math.floor(first_y) - 2
        pixels = self._binned(level, left, top, int(width * step_x) + 7, int(height * step_y) + 7)
        matrix = np.array([[step_x, 0, first_x - left], [0, step_y, first_y - top]])
        interpolation = cv2.INTER_CUBIC if self._step.max() < 1 else cv2.INTER_LINEAR
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return np.asarray(cv2.warpAffine(pixels, matrix, (width, height), flags=flags), np.uint8)

    def _binned(self, level: Level, x: int, y: int, width: int, height: int) -> Pixels:
        k = self._binning
        pixels = level.read(x * k, y * k, width * k, height * k)
        return pixels if k == 1 else shrink(pixels, width, height)


def require_whole(path: Path, unread_level0: Floats) -> None:
    """Refuse labelled data in which a damaged tile was met: its cells would read as glass."""
    if len(unread_level0):
        raise SlideError(f"{path}: a tile is damaged. Copy the slide again, or leave it out.")
