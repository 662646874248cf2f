"""Pixels of the scans themselves: tiles for the viewer, and pictures of cells."""

import threading
import weakref
from pathlib import Path

import numpy as np
import simplejpeg

from cervscan.common.arrays import Floats
from cervscan.results.summary import Source
from cervscan.screening.gallery import CropReader
from cervscan.slides.pixels import GLASS
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide
from cervscan.slides.view import View

TILE_PX = 256
COARSEST_LEVEL = 12  # each level halves the one before
_MOST_SHRUNK = 8  # a tile is never made from more than 8×8 tiles' worth of stored pixels
_SMALL_PX = 8192  # unless the whole of the stored level is smaller than this
_OPEN_SLIDES = 12


class Scan:
    """The slide that a result was made from. Readers give only its specimen, never its label."""

    def __init__(self, source: Source) -> None:
        self._slide = slide = Slide.reopen(
            Path(source.path), source.area, source.fingerprint, source.size
        )
        weakref.finalize(self, slide.close)  # once the last request has finished with it
        assert source.mpp
        self._scale = Scale(*source.mpp, "")
        self._crops, self._views = CropReader(slide, self._scale), dict[int, View]()
        self._opening = threading.Lock()
        self.plane_count = len(slide.image.levels[0])

    def tile(self, level: int, column: int, row: int, plane: int) -> bytes | None:
        """Return a JPEG, or None if no level of the slide's pyramid makes it quickly."""
        with self._opening:
            if level not in self._views:
                square = Scale(mpp := self._scale.x, mpp, "")
                self._views[level] = self._slide.view(square, mpp * 2**level, is_scan=False)
        view = self._views[level]
        is_small = max(self._slide.size) / view.stored_downsample < _SMALL_PX
        if 2**level > _MOST_SHRUNK * view.stored_downsample and not is_small:
            return None
        x, y = column * TILE_PX, row * TILE_PX
        width, height = (min(TILE_PX, side) for side in (view.size[0] - x, view.size[1] - y))
        if min(width, height) <= 0:
            return None
        pixels = np.full((TILE_PX, TILE_PX, 3), GLASS, np.uint8)
        pixels[:height, :width] = view.read(x, y, width, height, self._plane(plane))
        return bytes(simplejpeg.encode_jpeg(pixels, 88, colorsubsampling="422"))

    def picture(self, box_level0: Floats, plane: int) -> bytes:
        """Return a JPEG of a cell amid its surroundings."""
        return self._crops.picture(box_level0, self._plane(plane)).jpeg

    def _plane(self, plane: int) -> int:
        return min(plane, self.plane_count - 1)


class Scans:
    """Keeps the slides that were used last open."""

    def __init__(self) -> None:
        self._open: dict[Source, Scan] = {}
        self._lock = threading.Lock()

    def get(self, source: Source, afresh: bool = False) -> Scan:
        """Return a result's slide, or raise `SlideError`. `afresh` checks that it is there."""
        with self._lock:
            scan = self._open.pop(source, None)
            if scan and not afresh:
                self._open[source] = scan
                return scan
        scan = Scan(source)
        with self._lock:
            self._open[source] = scan
            for oldest in list(self._open)[:-_OPEN_SLIDES]:
                del self._open[oldest]
        return scan
