"""Whether a scan shows a well-stained brightfield smear, at the scale that it states."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers
from cervscan.engines.engine import Engine
from cervscan.model.architecture import WINDOW_PX
from cervscan.screening.candidates import FLOOR_LOGIT, Candidates, window_candidates
from cervscan.screening.coverage import SHARP_SHARE, Cover, Coverage, opened, patch_of
from cervscan.screening.detections import COUNTED_FROM
from cervscan.screening.patches import PATCH_PX, Patches
from cervscan.screening.scan import Scan
from cervscan.slides.view import View

PALEST_DENSITY = 1.05  # the natural logarithm of how much green a typical nucleus absorbs
_FEWEST_NUCLEI = 5
# A true scale over the stated one: the other objective, or centimetres taken for inches.
_SCALE_ERRORS = (1 / 4, 1 / 2.54, 1 / 2, 2)
_SURELY_RIGHT_SHARE = 0.35  # of a slide's cells that are clearly normal
_PLAUSIBLE_SHARE = 0.15  # the same, at another scale
_LEAST_GAIN = 2.5  # times as many clearly normal cells at that scale


def not_brightfield(patches: Patches, coverage: Coverage) -> str | None:
    """Return what shows that a scan is not a colour image of a specimen lit from behind."""
    shown = ~patches.is_flat & (coverage.labels != Cover.OUTSIDE)
    if not shown.any():
        return None
    red, green, blue = np.maximum(coverage.glass, 1)
    if coverage.glass.max() < 110 or (patches.mean[shown].max(1) < 100).mean() > 0.75:
        return "its background is dark"
    if np.ptp(patches.mean[shown], axis=1).max() <= 2 and patches.contrast.max() > 20:
        return "it has no colour"
    # Lamps run from yellow to blue, but never to green or magenta.
    if not (0.6 < red / blue < 1.7 and 0.82 < green / np.sqrt(red * blue) < 1.22):
        return f"its glass has an impossible colour (RGB {red:.0f}, {green:.0f}, {blue:.0f})"
    return None


def is_tissue_section(patches: Patches, coverage: Coverage) -> bool:
    """Whether it looks like H&E: nearly all pink or purple, and in unbroken sheets.

    A Papanicolaou smear has blue, green or orange cells too, or else glass between its cells.
    """
    # A section may have no glass between its cells, so the light is taken from the whole scan.
    shown = patches.lightest[~patches.is_flat]
    light = np.quantile(shown, 0.98, axis=0).clip(1) if len(shown) else 255
    red, green, blue = np.moveaxis(patches.mean / light, 2, 0)
    stained = (green < 0.8) & np.isin(coverage.labels, (Cover.SEEN, Cover.BLURRED))
    pink = stained & (red > green + 0.05) & (blue > green + 0.03)
    total = stained.sum()
    return bool(total >= 50 and pink.sum() > 0.85 * total and opened(pink, 5).sum() > 0.5 * total)


def nuclear_density(patches: Patches, coverage: Coverage) -> float | None:
    """Return how dark the nuclei in focus are, or None if there are too few to tell."""
    in_focus = coverage.has_cell & (patches.steepest >= SHARP_SHARE * patches.contrast)
    if in_focus.sum() < _FEWEST_NUCLEI:
        return None
    return float(np.log(max(coverage.glass[1], 1) / max(np.median(patches.darkest[in_focus]), 1)))


def scale_error(
    scan: Scan, coverage: Coverage, view_at: Callable[[float], View], engine: Engine, cores: int
) -> float | None:
    """Return the true scale over the stated one, if normal cells clearly have the wrong size.

    The model calls a cell normal only at about the size that normal cells have. So where it finds
    few, some windows are run again at other scales, to see whether they then find far more.
    """
    own = _clearly_normal(scan.cells, engine)
    if own.sum() >= _SURELY_RIGHT_SHARE * max((scan.cells.scores.sum(1) >= COUNTED_FROM).sum(), 10):
        return None
    stained = np.argwhere(np.isin(coverage.labels, (Cover.SEEN, Cover.BLURRED)))[:, ::-1]
    inside, (x, y) = coverage.labels != Cover.OUTSIDE, geometry.centres(scan.cells.boxes).T.copy()
    views = {error: view_at(engine.info.mpp / error) for error in _SCALE_ERRORS}
    zooms = {error: scan.downsample / view.downsample for error, view in views.items()}

    def counts(error: float, corner: Integers) -> tuple[float, float, float]:
        """Return a window's clearly normal cells as scanned and as rescaled, and all its cells."""
        window, zoom = views[error].read(corner[0], corner[1], WINDOW_PX, WINDOW_PX), zooms[error]
        cells = window_candidates(engine.active_anchors([window], FLOOR_LOGIT)[0], corner)
        cells = cells[inside[*patch_of(cells.boxes / np.tile(zoom, 2), inside.shape)]]
        (left, top), (right, bottom) = corner / zoom, (corner + WINDOW_PX) / zoom
        before = own[(x >= left) & (x < right) & (y >= top) & (y < bottom)].sum()
        counted = (cells.scores.sum(1) >= COUNTED_FROM).sum()
        return float(before), float(_clearly_normal(cells, engine).sum()), float(counted)

    gains = {}
    with ThreadPoolExecutor(cores) as pool:
        running = {}
        for error, zoom in zooms.items():
            most = 3 if error < 1 else int(np.clip(len(scan.corners) // 2, 2, 8))
            corners = _sample_windows((stained + 0.5) * PATCH_PX * zoom, most)
            running[error] = pool.map(partial(counts, error), corners)
        for error, windows in running.items():
            before, after, counted = np.sum([(0, 0, 0), *windows], 0)
            # Enlarged high-grade cells can pass for normal ones, but only a small share do.
            gains[error] = after / (before + 1) if after >= _PLAUSIBLE_SHARE * counted else 0
    best, error = max(zip(gains.values(), gains, strict=True))
    return error if best > _LEAST_GAIN else None


def _clearly_normal(cells: Candidates, engine: Engine) -> Floats:
    """A soft count: the fourth power keeps the many doubtful cells from adding up."""
    return np.asarray(cells.scores[:, engine.info.is_normal].sum(1) ** 4)


def _sample_windows(points: Floats, most: int) -> Integers:
    """Return the corners of a few separate windows, spread over those that hold many points."""
    if not len(points):
        return np.empty((0, 2), int)
    first = np.maximum(points.min(0) - PATCH_PX, 0).astype(int)
    columns, rows = ((points - first) / WINDOW_PX).astype(int).T
    height = rows.max() + 1
    counts = np.bincount(columns * height + rows)
    full = np.column_stack(np.divmod(np.flatnonzero(counts >= counts.max() / 2), height))
    spread = np.unique(np.linspace(0, len(full) - 1, most).round().astype(int))
    return np.asarray(first + full[spread] * WINDOW_PX)
