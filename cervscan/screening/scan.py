"""Reading and running every window of a slide, on every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import cv2
import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask, Pixels
from cervscan.common.cores import usable_cores
from cervscan.engines.engine import Engine
from cervscan.model.architecture import WINDOW_PX
from cervscan.screening.candidates import FLOOR_LOGIT, Candidates, window_candidates
from cervscan.screening.crowded_groups import MAP_BINNING, measure_density
from cervscan.screening.grid import Grid, window_boxes
from cervscan.screening.merge import merge
from cervscan.screening.patches import BINNING, PATCH_PX, Patches, binned, is_bare_glass, measure
from cervscan.slides.pixels import GLASS
from cervscan.slides.view import View

Progress = Callable[[int, int], None]  # done, total

_OVERVIEW_PX = 2048
_EDGE_PX = 3  # interpolation mixes this much of a slide's edge with the padding beyond
_KEPT_BYTES = 16 << 20
_RUN_WINDOWS = 4  # neighbours share tiles, so one thread takes several in a row


@dataclass(frozen=True)
class Scan:
    """All that one pass over a view learns."""

    cells: Candidates
    grid: Grid
    corners: Integers  # (windows, 2): those that were read
    screened: Mask  # (windows,): not bare glass
    planes: Integers  # (windows,): the focal plane that most of its cells are sharp in
    patches: Patches
    overview: Pixels
    density: Pixels  # the map in which crowded groups are found
    downsample: Floats  # level-0 pixels in a pixel of the view, along x and y
    unread_level0: Floats  # (damaged tiles, 4), xyxy
    absent_level0: Floats  # (tiles that the file does not store, 4), xyxy


def scan(
    view: View,
    engine: Engine,
    region_level0: shapely.Geometry | None = None,
    progress: Progress | None = None,
    cores: int | None = None,
) -> Scan:
    """Find the cells in a view, or in the windows that meet a region of it."""
    # Once glibc's malloc has freed a block of this size, it keeps smaller ones for reuse. It would
    # otherwise give a window's arrays back to the system, and fetch them again for the next.
    np.empty(_KEPT_BYTES, np.uint8)
    grid = Grid(view.size, engine.info.overlap_px)
    corners = grid.corners()
    if region_level0 is not None:
        shapely.prepare(region_level0)
        windows = shapely.box(*view.to_level0(window_boxes(corners)).T)
        corners = corners[shapely.intersects(region_level0, windows)]
    scanner = _Scanner(view, engine, grid, corners)
    cores = cores or usable_cores()
    length = max(engine.batch_size, min(_RUN_WINDOWS, len(corners) // (4 * cores)))
    runs = [range(len(corners))[start : start + length] for start in range(0, len(corners), length)]
    seen = []
    pool = ThreadPoolExecutor(cores)
    try:
        for run, found in zip(runs, pool.map(scanner.run, runs), strict=True):
            seen += found
            if progress:
                progress(run.stop, len(corners))
    finally:
        pool.shutdown(cancel_futures=True)
        view.forget()
    (width, height), k = view.size, scanner.binning
    return Scan(
        merge(Candidates.join(seen, len(engine.info.classes)), grid),
        grid,
        corners,
        scanner.screened,
        scanner.planes,
        scanner.patches,
        scanner.overview[: -(-height // k), : -(-width // k)],
        scanner.density[: -(-height // MAP_BINNING), : -(-width // MAP_BINNING)],
        view.downsample,
        view.unread_level0,
        view.absent_level0,
    )


class _Scanner:
    """What the threads share. Each reads its own windows and then runs them."""

    def __init__(self, view: View, engine: Engine, grid: Grid, corners: Integers) -> None:
        self._view, self._engine, self._grid, self._corners = view, engine, grid, corners
        self.screened = np.zeros(len(corners), bool)
        self.planes = np.zeros(len(corners), int)
        fits = (k for k in (1, 2, 4, 8, 16, 32) if max(view.size) <= k * _OVERVIEW_PX)
        self.binning = next(fits, 64)
        canvas = np.array(view.size[::-1]) + WINDOW_PX
        self.overview = np.full((*canvas // self.binning, 3), GLASS, np.uint8)
        self.density = np.zeros((*canvas // MAP_BINNING, 2), np.uint8)
        self.patches = Patches.blank(*(-(-side // PATCH_PX) for side in view.size[::-1]))

    def run(self, indices: range) -> list[Candidates]:
        """Screen some windows."""
        windows = [(index, *self._read(index)) for index in indices]
        windows = [each for each in windows if self.screened[each[0]]]
        size, outputs, found = self._engine.batch_size, [], []
        # Each step is taken for all the windows in turn, while its code is in the cache.
        for start in range(0, len(windows), size):
            batch = [window for _, window, _ in windows[start : start + size]]
            outputs += self._engine.active_anchors(batch, FLOOR_LOGIT)
        for (index, _, plane_map), active in zip(windows, outputs, strict=True):
            cells = window_candidates(active, self._corners[index])
            found.append(cells if plane_map is None else self._placed(cells, index, plane_map))
        return found

    def _placed(self, cells: Candidates, index: int, plane_map: Integers) -> Candidates:
        """Give each cell the focal plane that its middle was taken from."""
        blocks = (geometry.centres(cells.boxes) - cells.corners) // self._view.focus_block_px
        columns, rows = blocks.astype(int).clip(0, len(plane_map) - 1).T
        planes = plane_map[rows, columns].astype(int)
        self.planes[index] = np.bincount(planes, cells.scores.sum(1), 1).argmax()
        return replace(cells, planes=planes)

    def _read(self, index: int) -> tuple[Pixels, Integers | None]:
        corner, view = self._corners[index], self._view
        x, y = corner.tolist()
        window, plane_map = view.read_in_focus(x, y, WINDOW_PX, WINDOW_PX)
        own = _within(window, corner, view.size)
        small, k = binned(own, BINNING), self.binning
        is_glass = is_bare_glass(small)
        self.screened[index] = not is_glass
        tiny = binned(small, k // BINNING) if k >= BINNING else binned(own, k)
        self.overview[y // k :, x // k :][: len(tiny), : tiny.shape[1]] = tiny
        is_last = corner + WINDOW_PX >= view.size
        columns, rows = np.where(is_last, WINDOW_PX, self._grid.stride_px) // PATCH_PX
        measured = measure(own, small, is_glass, corner, view.tile_px)
        self.patches.paste(measured, y // PATCH_PX, x // PATCH_PX, rows, columns)
        if not is_glass and (density := measure_density(own, small)) is not None:
            density = density[: rows * PATCH_PX // MAP_BINNING, : columns * PATCH_PX // MAP_BINNING]
            target = self.density[y // MAP_BINNING :, x // MAP_BINNING :]
            target[: len(density), : density.shape[1]] = density
        return window, plane_map


def _within(window: Pixels, corner: Integers, size: tuple[int, int]) -> Pixels:
    """Return the whole patches of a window that meet the slide, mirrored at the slide's edge.

    The padding beyond the edge would otherwise count as sharp, or as a gap that cuts cells.
    """
    left = np.subtract(size, corner)
    if corner.all() and (left > WINDOW_PX).all():
        return window
    extent = np.minimum(left, WINDOW_PX)
    trim = _EDGE_PX * (extent > 2 * _EDGE_PX)
    (x0, y0), (x1, y1) = trim * (corner == 0), extent - trim * (left <= WINDOW_PX)
    width, height = -(-extent // PATCH_PX) * PATCH_PX
    padding = (y0, height - y1, x0, width - x1)
    return np.asarray(
        cv2.copyMakeBorder(window[y0:y1, x0:x1], *padding, cv2.BORDER_REFLECT), np.uint8
    )
