"""Dark, crowded groups of cells. High-grade lesions occur in them, and the model may grade none."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from cervscan.common.arrays import Floats, Mask, Pixels
from cervscan.screening.patches import BINNING, binned

MAP_BINNING = 16  # pixels of the view in one pixel of the density map

_MAX_TRANSMISSION = 0.55  # relative to glass
_MAX_DARK_LEVEL = 140  # a window with no darker spot has no group, whatever its glass
_MIN_LEVEL = 4  # darker pixels are a fill, not a specimen
_MIN_AREA_UM2 = 1000  # a disc of 36 µm: more than one dark cell
_FULL_AREA_UM2 = 3000  # a larger group does not score higher
_FULL_TEXTURE = 30
_LOG_LEVELS = (100 * np.log((np.arange(256) + 25) / 25)).astype(np.uint8)


@dataclass(frozen=True)
class CrowdedGroups:
    """Groups as columns."""

    boxes: Floats  # (n, 4), xyxy in the view's pixels
    scores: Floats  # (n,), from 0 to 1: higher is larger, darker and fuller of nuclei
    outlines: np.ndarray  # (n,), polygons

    def __getitem__(self, keep_mask: Mask) -> CrowdedGroups:
        return CrowdedGroups(*(column[keep_mask] for column in vars(self).values()))


def measure_density(window: Pixels, small: Pixels) -> Pixels | None:
    """Return a window's part of the density map, or None if it has nothing dark.

    `small` is the window binned by `BINNING`. Channel 0 is the lighter of red and green:
    haematoxylin absorbs both, and a counterstain only one. Channel 1 is the contrast of dark spots
    of a nucleus's size, which a thick clump of cytoplasm or a blot of ink lacks.
    """
    coarse = binned(small, MAP_BINNING // BINNING)
    transmission = np.maximum(coarse[..., 0], coarse[..., 1])
    if np.count_nonzero(transmission < _MAX_DARK_LEVEL) < 2:
        return None
    logarithm = cv2.LUT(cv2.cvtColor(binned(window, 4), cv2.COLOR_RGB2GRAY), _LOG_LEVELS)
    spots = cv2.morphologyEx(logarithm, cv2.MORPH_BLACKHAT, np.ones((7, 7), np.uint8))
    spots = cv2.erode(spots, np.ones((2, 2), np.uint8))  # removes folds, which are thin
    return np.dstack([transmission, binned(np.asarray(spots, np.uint8), MAP_BINNING // 4)])


def find_crowded_groups(density: Pixels, glass: Floats, mpp: float) -> CrowdedGroups:
    """Return the dark regions of a slide's density map. `mpp` is that of the view."""
    glass_level = float(glass[:2].max(initial=1))
    is_dark = cv2.inRange(density, (_MIN_LEVEL, 0), (int(_MAX_TRANSMISSION * glass_level), 255))  # type: ignore[call-overload]
    # An even kernel shifts its result, so the dilation takes the opposite anchor.
    kernel = np.ones((2, 2), np.uint8)
    is_dark = cv2.dilate(cv2.erode(is_dark, kernel, anchor=(0, 0)), kernel, anchor=(1, 1))
    boxes, scores, outlines = [], [], []
    pixel_um2 = (MAP_BINNING * mpp) ** 2
    for contour in cv2.findContours(is_dark, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        x, y, width, height = cv2.boundingRect(contour)
        is_hole = cv2.contourArea(contour, oriented=True) > 0
        if is_hole or width * height * pixel_um2 < _MIN_AREA_UM2:
            continue
        region = np.s_[y : y + height, x : x + width]
        values = density[region][is_dark[region] > 0]
        if (area_um2 := len(values) * pixel_um2) >= _MIN_AREA_UM2:
            transmission, texture = values.mean(0)
            size = min(area_um2 / _FULL_AREA_UM2, 1) ** 0.5
            boxes.append((x, y, x + width, y + height))
            scores.append(
                size * (1 - transmission / glass_level) ** 2 * min(texture / _FULL_TEXTURE, 1)
            )
            outlines.append(shapely.Polygon((contour[:, 0] + 0.5) * MAP_BINNING))
    return CrowdedGroups(
        np.reshape(boxes, (-1, 4)) * float(MAP_BINNING),
        np.array(scores),
        np.array(outlines, object),
    )
