"""What the pixels say of each small patch of a slide: its light, its focus and any cut edge."""

from dataclasses import dataclass, fields

import cv2
import numpy as np

from cervscan.common.arrays import Floats, Mask, Pixels
from cervscan.model.info import OVERLAP_STEP_PX
from cervscan.slides.pixels import GLASS, shrink

PATCH_PX = OVERLAP_STEP_PX
BINNING = 8  # averages sensor noise away, and leaves a nucleus two pixels wide
SIDES = ((-1, 0), (1, 0), (0, -1), (0, 1))  # the steps in (row, column) to a patch's neighbours

_FAINTEST_CONTRAST = 0.025
_FLAT_CONTRAST = 1
_FILL_NOISE = 3  # how far JPEG moves a flat fill beside a sharp edge
_STAIN_CONTRAST = 24
_FEWEST_CUT_PX = 8


@dataclass(frozen=True)
class Patches:
    """Maps with one entry for each square of `PATCH_PX`."""

    lightest: Pixels  # (rows, columns, 3), after binning
    mean: Pixels  # (rows, columns, 3)
    darkest: Pixels  # of green
    contrast: Pixels  # of green, from its darkest pixel to its lightest
    steepest: Pixels  # the largest contrast within 3 × 3 pixels
    cut: Mask  # (rows, columns, sides): it is flat, and cells end abruptly on that side of it

    @classmethod
    def blank(cls, rows: int, columns: int) -> Patches:
        """Return maps of nothing but glass."""
        colour = np.full((rows, columns, 3), GLASS, np.uint8)
        level, cut = (
            np.zeros((rows, columns), np.uint8),
            np.zeros((rows, columns, len(SIDES)), bool),
        )
        return cls(colour, colour.copy(), level, level.copy(), level.copy(), cut)

    @property
    def is_flat(self) -> Mask:
        """Whether a patch has one colour, as a fill has."""
        return self.contrast <= _FLAT_CONTRAST

    def paste(self, part: Patches, row: int, column: int, rows: int, columns: int) -> None:
        """Copy a window's first rows and columns into place. Its overlap is the next window's."""
        for name in (each.name for each in fields(self) if each.name != "cut"):
            values = getattr(part, name)[:rows, :columns]
            getattr(self, name)[row : row + len(values), column : column + values.shape[1]] = values
        # Only this window sees both sides of a cut at its seam, so all its cuts are kept.
        down, across, side = np.nonzero(part.cut)
        self.cut[row + down, column + across, side] = True


def binned(pixels: Pixels, binning: int) -> Pixels:
    """Halve repeatedly, which OpenCV does several times faster than one larger reduction."""
    while binning > 1:
        pixels, binning = shrink(pixels, pixels.shape[1] // 2, len(pixels) // 2), binning // 2
    return pixels


def is_bare_glass(small: Pixels) -> bool:
    """Whether a binned window lacks any local contrast, in any colour.

    Only the strongest spot counts, so one pale cell keeps a window. Contrast is local and
    relative, so shading and a dim lamp do not.
    """
    contrast = cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    return bool(contrast.max() <= _FAINTEST_CONTRAST * small.max())


def measure(
    window: Pixels, small: Pixels, is_glass: bool, corner: Floats, tile_px: Floats
) -> Patches:
    """Measure a window of whole patches. `small` is the same window, binned.

    `corner` is its (x, y), and `tile_px` the spacing of the stored tiles.
    """
    side = PATCH_PX // BINNING
    green = np.asarray(cv2.extractChannel(small if is_glass else window, 1), np.uint8)
    pitch = side if is_glass else PATCH_PX
    darkest, lightest = (_per_patch(green, pitch, each) for each in (np.minimum, np.maximum))
    contrast = steepest = lightest - darkest
    cut = np.zeros((*contrast.shape, len(SIDES)), bool)
    if not is_glass:
        steps = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        steepest = _per_patch(np.asarray(steps, np.uint8), pitch, np.maximum)
        if (contrast <= _FLAT_CONTRAST).any():
            cut = _cuts(green, contrast, lightest, corner[::-1], tile_px[::-1])
    return Patches(
        _per_patch(small, side, np.maximum), binned(small, side), darkest, contrast, steepest, cut
    )


def _per_patch(image: Pixels, side: int, reduce: np.ufunc) -> Pixels:
    rows = reduce.reduce(image.reshape(-1, side, *image.shape[1:]), 1)
    return np.asarray(reduce.reduce(rows.reshape(len(rows), -1, side, *image.shape[2:]), 2))


def _cuts(
    green: Pixels, contrast: Pixels, lightest: Pixels, corner: Floats, tile_px: Floats
) -> Mask:
    """Find where a flat patch's fill meets stain along a straight line, as at a missing tile.

    A cell's own outline can be straight for a short way. So the line must either lie on the edge
    of a stored tile, or run all along the patch. `corner` and `tile_px` are (y, x) here.
    """
    cut, steps = np.zeros((*contrast.shape, len(SIDES)), bool), np.array(SIDES)
    flat = np.argwhere(contrast <= _FLAT_CONTRAST)
    # A step off the window's edge is clipped back to the flat patch itself, which has no stain.
    beside = np.minimum(np.maximum(flat + steps[:, None], 0), np.subtract(contrast.shape, 1))
    side, which = np.nonzero(contrast[beside[..., 0], beside[..., 1]] >= _STAIN_CONTRAST)
    if not len(side):
        return cut
    here, axis, direction = flat[which], side // 2, steps.sum(1)[side]
    tiled = green.reshape(len(contrast), PATCH_PX, -1, PATCH_PX).swapaxes(1, 2)
    # Each neighbour as lines of pixels that run along the shared edge, nearest first.
    lines = tiled[*beside[side, which].T]
    lines[axis == 1] = lines[axis == 1].mT
    lines[direction < 0] = lines[direction < 0, ::-1]
    level, pairs = lightest[*here.T].astype(np.int16)[:, None], np.arange(len(here))
    changed = np.abs(lines[:, :, ::2] - level[..., None]).sum(2) > _FILL_NOISE * PATCH_PX / 2
    depth = changed.argmax(1)
    line = lines[pairs, np.minimum(depth + 2, PATCH_PX - 1)]
    # Against a dark fill glass stands out too, so stain is judged against the patch's light.
    glass = np.maximum(lightest[*beside[side, which].T][:, None], level)
    stained = (line < glass - _STAIN_CONTRAST).sum(1) >= _FEWEST_CUT_PX
    all_along = (np.abs(line - level) > _FILL_NOISE).mean(1) >= 0.9
    at = corner[axis] + (here[pairs, axis] + (direction > 0)) * PATCH_PX + direction * depth
    on_edge = np.abs(at - np.round(at / tile_px[axis]) * tile_px[axis]) <= 1.5
    cut[*here.T, side] = changed.any(1) & stained & (all_along | on_edge)
    return cut
