"""Choosing the cells to show, and cutting their pictures from the specimen's own pixels."""

from dataclasses import dataclass

import cv2
import numpy as np
import simplejpeg

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Pixels
from cervscan.model.info import ModelInfo
from cervscan.screening.detections import Detections
from cervscan.screening.priority import evidence
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide
from cervscan.slides.view import View

GALLERY_CELLS = 60
_FEWEST_PER_CLASS = 6
_NORMAL_CELLS = 8
_FAINTEST_SHOWN = 0.05
_CONTEXT_UM = 100
_NEIGHBOUR_GAP_UM = 6
_LONGEST_PX = 640  # keeps a page of the finest scans or largest clusters under 10 MB
_MIN_GROUP_BRIGHTNESS = 0.45  # the median that a dark group is raised to, from 0 to 1
_MIN_GAMMA = 0.45


@dataclass(frozen=True)
class CellPicture:
    """A square with a cell in its middle."""

    jpeg: bytes
    side_um: float
    outline: list[float]  # the cell's, as `outline_percent` gives it
    is_brightened: bool = False


def picture_side_um(box_level0: Floats, scale: Scale) -> float:
    """Return how much of the slide a cell's picture shows."""
    return float(max(_CONTEXT_UM, 1.3 * (geometry.sizes(box_level0) * (scale.x, scale.y)).max()))


def outline_percent(box_level0: Floats, pictured_level0: Floats, scale: Scale) -> list[float]:
    """Return a box's left, top, width and height in the picture of the cell `pictured_level0`."""
    percent = 100 * np.array([scale.x, scale.y]) / picture_side_um(pictured_level0, scale)
    corner = 50 + (box_level0[:2] - geometry.centres(pictured_level0)) * percent
    return list(np.append(corner, geometry.sizes(box_level0) * percent).round(2).tolist())


def group_neighbours(boxes_level0: Floats, scale: Scale) -> Integers:
    """Return for each cell the cell whose picture shows it too, or else itself.

    Earlier cells get the pictures. A neighbour's box is close to theirs, and wholly in the picture.
    """
    boxes_um = boxes_level0 * np.tile([scale.x, scale.y], 2)
    first, second = geometry.touching(boxes_um + np.array([-1, -1, 1, 1]) * _NEIGHBOUR_GAP_UM / 2)
    reach = np.abs(boxes_um[second] - np.tile(geometry.centres(boxes_um[first]), 2)).max(
        1, initial=0
    )
    shows, leaders = reach <= _CONTEXT_UM / 2, list(range(len(boxes_um)))
    for leader, cell in sorted(zip(first[shows].tolist(), second[shows].tolist(), strict=True)):
        if leaders[leader] == leader and leaders[cell] == cell:
            leaders[cell] = leader
    return np.array(leaders, int)


@dataclass(frozen=True)
class Gallery:
    """Some cells, and a picture of each."""

    cells: Detections
    pictures: list[CellPicture]


class CropReader:
    """Cuts pictures of an open slide's cells, at the scan's own resolution where they fit."""

    def __init__(self, slide: Slide, scale: Scale) -> None:
        self._slide, self._scale = slide, scale
        self._views: dict[float, View] = {}

    def gallery(self, cells: Detections) -> Gallery:
        """Return cells with their pictures, each in the plane where it is sharp."""
        return Gallery(
            cells, list(map(self.picture, cells.boxes_level0, cells.planes.tolist(), strict=True))
        )

    def picture(
        self, box_level0: Floats, plane: int | None = None, brightens: bool = False
    ) -> CellPicture:
        """Return the picture of one box, in one focal plane or else all in focus.

        With `brightens`, a gamma curve is applied if the box is dark.
        """
        scale = self._scale
        side_um = picture_side_um(box_level0, scale)
        mpp = min(scale.x, scale.y)
        while side_um / mpp > _LONGEST_PX:
            mpp *= 2
        if mpp not in self._views:
            self._views[mpp] = self._slide.view(scale, mpp, is_scan=False)
        view, side = self._views[mpp], round(side_um / mpp)
        box = view.from_level0(box_level0)
        x, y = (geometry.centres(box) - side / 2).round().astype(int).tolist()
        pixels, gamma = view.read(x, y, side, side, plane), 1.0
        if brightens:
            left, top, right, bottom = (box - (x, y, x, y)).round().astype(int)
            gamma = _choose_gamma(pixels[top : bottom + 1, left : right + 1])
            curve = (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8)
            pixels = np.asarray(cv2.LUT(pixels, curve), np.uint8)
        jpeg = simplejpeg.encode_jpeg(pixels, 88, colorsubsampling="420")
        return CellPicture(jpeg, side_um, outline_percent(box_level0, box_level0, scale), gamma < 1)


def _choose_gamma(pixels: Pixels) -> float:
    """The darker half of a group's box is the group, and the rest may be glass."""
    brightness = np.clip(np.quantile(pixels[::2, ::2].mean(2), 0.25) / 255, 0.01, 0.99)
    return float(np.clip(np.log(_MIN_GROUP_BRIGHTNESS) / np.log(brightness), _MIN_GAMMA, 1))


def most_suspicious(cells: Detections, threshold: float, info: ModelInfo) -> Detections:
    """Return the cells to review, strongest first, each under its likeliest abnormal class.

    Cells that reach the threshold come before those that do not, and each class's best few are
    shown even where a higher grade would fill the page.
    """
    cells = cells[cells.abnormality >= min(_FAINTEST_SHOWN, threshold)]
    cells = cells[np.argsort(-evidence(cells, info), kind="stable")].named(0, info)
    listed, reserved = cells.abnormality >= threshold, np.zeros(len(cells), bool)
    for name in info.classes:
        reserved[np.flatnonzero(listed & (cells.classes == name))[:_FEWEST_PER_CLASS]] = True
    return cells[np.sort(np.lexsort((~listed, ~reserved))[:GALLERY_CELLS])]


def typical_normals(cells: Detections, threshold: float, info: ModelInfo) -> Detections:
    """Return a few cells to compare with, spread over the surer half of the normal ones."""
    normality = cells.scores[:, info.is_normal].sum(1)
    sure = np.flatnonzero((normality > 0.5) & (cells.abnormality < threshold))
    sure = sure[np.argsort(-normality[sure], kind="stable")]
    count = min(_NORMAL_CELLS, len(sure))
    return cells[sure[np.linspace(0, max(len(sure) // 2, count - 1), count).astype(int)]]
