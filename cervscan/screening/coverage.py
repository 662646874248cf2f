"""The coverage map: whether the cells of each patch could be judged, and if not why."""

from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask, Pixels
from cervscan.screening.patches import PATCH_PX, SIDES, Patches
from cervscan.screening.scan import Scan

_CELLULAR_CONTRAST = 48
SHARP_SHARE = 0.5  # of a patch's contrast, in its steepest step: a Gaussian blur of about 1.7 px
_DARK_BELOW = 105  # the lightest green of a patch; the model then misses a quarter of the cells
_THICK_BELOW = 60  # its mean green
_TINTED_BELOW = 112  # its lightest red, green or blue
_INK_PATCHES = 7  # a tint this wide is not a sheet of cells
_BLACK_BELOW = 16


class Cover(IntEnum):
    """What became of a patch."""

    SEEN = 0  # stained, light enough and in focus
    GLASS = 1
    UNSCANNED = 2  # not stored, and with no sign that cells lie there
    OUTSIDE = 3  # of the region that was asked for
    MISSING = 4  # not stored or blank, though the smear runs into it
    BLURRED = 5
    OBSCURED = 6
    UNREAD = 7


UNJUDGED = (Cover.MISSING, Cover.BLURRED, Cover.OBSCURED, Cover.UNREAD)


@dataclass(frozen=True)
class Coverage:
    """Every patch has exactly one `Cover`."""

    labels: Pixels  # (rows, columns)
    has_cell: Mask  # (rows, columns): a sure cell has its middle there
    glass: Floats  # its colour, RGB

    def share_of_smear(self, *kinds: Cover) -> float:
        """Return the share that some kinds have of the smear, which is all but the bare glass."""
        counts = np.bincount(self.labels.ravel(), minlength=len(Cover))
        smear = int(counts[[Cover.SEEN, *UNJUDGED]].sum())
        return int(counts[list(kinds)].sum()) / max(smear, 1)

    def share_beyond_the_edge(self) -> float:
        """Estimate how much of a round smear the image's edge has cut off, on one side only."""
        smear = _closed(self.has_cell, 9)
        lost = 0.0
        for side in range(len(SIDES)):
            rows = _facing(smear, side)
            chord, opposite = rows[:2].any(0).sum(), rows[-2:].any(0).sum()
            if chord > 10 * opposite:
                height = chord**2 / (4 * rows.any(1).sum())  # of the circle's missing segment
                lost += 2 / 3 * chord * min(height, chord / 2)
        return float(lost / max(smear.sum() + lost, 1))

    def share_of_slide(self, kind: Cover) -> float:
        """Return the share that one kind has of the whole scan."""
        return float((self.labels == kind).mean())


def map_coverage(scan: Scan, sure: Mask, region_level0: shapely.Geometry | None) -> Coverage:
    """Label each patch. `sure` says which of the scan's candidates surely are cells."""
    patches = scan.patches
    shape, patch_level0 = patches.contrast.shape, PATCH_PX * scan.downsample
    inside = np.ones(shape, bool)
    if region_level0 is not None:
        y, x = (np.indices(shape) + 0.5) * patch_level0[::-1, None, None]
        inside = shapely.intersects_xy(region_level0, x, y)
    has_cell = np.zeros(shape, bool)
    has_cell[*patch_of(scan.cells.boxes[sure], shape)] = True
    absent = _rasterise(scan.absent_level0 / np.tile(patch_level0, 2), shape, 0.5)
    unread = _rasterise(scan.unread_level0 / np.tile(patch_level0, 2), shape, 0)
    black = patches.is_flat & (patches.lightest.max(2) < _BLACK_BELOW)
    stored = inside & ~(absent | unread | black)

    glass = _glass_colour(patches, stored)
    sharp = stored & (
        patches.steepest >= SHARP_SHARE * np.maximum(patches.contrast, _CELLULAR_CONTRAST)
    )
    dark = stored & _dark(patches, has_cell)
    blurred = stored & ~dark & _blurred(patches, sharp, stored, glass)
    seen = (sharp | (has_cell & stored)) & ~(dark | blurred)
    # Ink has a soft edge. Beside the smear, as in a ring drawn around it, it hides nothing.
    dark |= blurred & _grown(dark, 3)
    blurred &= ~dark
    smear = _closed(seen | blurred, 5)
    obscured = _on_the_smear(dark, _closed(has_cell | blurred, 9) & smear)
    blank = (patches.is_flat | absent) & inside & ~unread
    cuts = patches.cut & ~_grown(dark & ~blank, 3)[..., None]  # ink has an edge too
    missing = _missing(patches, cuts, smear, blank, absent | black)

    labels = np.full(shape, Cover.GLASS, np.uint8)
    # Gaps between cells belong to the smear, so that every kind is measured alike.
    layers = (
        (smear, Cover.SEEN),
        (_closed(blurred, 5) & ~seen, Cover.BLURRED),
        (obscured, Cover.OBSCURED),
        (absent | black, Cover.UNSCANNED),
        (missing, Cover.MISSING),
        (unread, Cover.UNREAD),
        (~inside, Cover.OUTSIDE),
    )
    for mask, kind in layers:
        labels[mask] = kind
    return Coverage(labels, has_cell, glass)


def patch_of(boxes: Floats, shape: tuple[int, ...]) -> Integers:
    """Return the rows and the columns of the patches that hold the middles of a view's boxes."""
    places = (geometry.centres(boxes)[:, ::-1] // PATCH_PX).astype(int)
    return np.asarray(places.clip(0, np.subtract(shape, 1)).T)


def _glass_colour(patches: Patches, stored: Mask) -> Floats:
    """The lightest spots beside cells. A fill around the scan may be lighter, and is not glass."""
    beside_cells = stored & (patches.contrast >= _CELLULAR_CONTRAST / 2)
    lightest = patches.lightest[beside_cells if beside_cells.any() else stored]
    if not len(lightest):
        return np.full(3, 255.0)
    brightness = lightest.sum(1)
    low, high = np.quantile(brightness, [0.7, 0.9], method="nearest")
    return np.asarray(np.median(lightest[(brightness >= low) & (brightness <= high)], 0))


def _dark(patches: Patches, has_cell: Mask) -> Mask:
    """Too little light comes through, or too little of one colour, widely or with no cell found."""
    tinted = patches.lightest.min(2) < _TINTED_BELOW
    tinted = (tinted & ~_grown(has_cell, 3)) | opened(tinted, _INK_PATCHES)
    dark = (patches.lightest[..., 1] < _DARK_BELOW) | (patches.mean[..., 1] < _THICK_BELOW) | tinted
    return np.asarray(dark & (_neighbours(dark, 3) >= 3))


def _blurred(patches: Patches, sharp: Mask, stored: Mask, glass: Floats) -> Mask:
    """Slight blur leaves contrast but widens its edges. Heavy blur leaves only a stain."""
    soft = stored & (patches.contrast >= _CELLULAR_CONTRAST) & ~sharp
    slight = soft & (_neighbours(soft, 3) > _neighbours(sharp, 3))
    green = np.where(stored, patches.mean[..., 1], np.uint8(glass[1]))
    # Shading is wider than this, so it does not count as a dip.
    dip = cv2.morphologyEx(green, cv2.MORPH_BLACKHAT, np.ones((7, 7), np.uint8))
    stained = ~patches.is_flat & ((dip > 0.04 * glass[1]) | (green < 0.8 * glass[1]))
    no_detail = opened(~sharp, 5)
    return np.asarray(slight | (stained & no_detail))


def _on_the_smear(dark: Mask, cells: Mask) -> Mask:
    """Keep each dark area unless it lies clear of the cells, with glass all round it."""
    if not cells.any():
        return dark
    count, areas = cv2.connectedComponents(_grown(dark, 7).view(np.uint8))
    areas = np.asarray(areas, np.int32)
    rim = (areas > 0) & ~dark
    beside, around = (np.bincount(areas[each], minlength=count) for each in (rim & cells, rim))
    return np.asarray(dark & (beside >= 0.05 * around)[areas])


def _missing(patches: Patches, all_cuts: Mask, smear: Mask, blank: Mask, absent: Mask) -> Mask:
    """Return the blank areas that cut through cells, as far as the smear would have reached."""
    missing = np.zeros_like(blank)
    fills = patches.mean[..., 1] // 4
    for fill in np.unique(fills[all_cuts.any(2) & blank]):
        gap = blank & (fills == fill)
        cuts = all_cuts & gap[..., None]
        # Where glass is flat, now and then a cell's own outline looks like a cut.
        edge = gap & _grown(patches.contrast >= _CELLULAR_CONTRAST, 3)
        nearby = _neighbours(cuts.any(2), 11)
        cuts &= ((nearby >= 3) & (nearby >= 0.2 * _neighbours(edge, 11)))[..., None]
        if cuts.any():
            missing |= _closed(_behind_cuts(cuts, gap, smear & ~gap, absent), 5) & gap
    return missing


def _behind_cuts(cuts: Mask, gap: Mask, smear: Mask, absent: Mask) -> Mask:
    """Follow each cut into its gap, straight across to the smear beyond.

    Where there is none beyond, the smear was cut short on one side. That counts as far as the
    margin that the opposite side has. A smear with a cut on both sides is a montage of fields or a
    chosen area, and is whole as it stands.
    """
    behind, enclosed, open_ended = np.zeros_like(gap), [], []
    for side in range(len(SIDES)):
        cut, blank, cells = (_facing(each, side) for each in (cuts[..., side], gap, smear))
        rows = np.arange(len(cut), dtype=np.int32)[:, None]
        last_cut = np.maximum.accumulate(np.where(cut, rows, -1))
        last_cell = np.maximum.accumulate(np.where(~blank, rows, -1))
        ray = blank & (last_cut > last_cell)
        beyond = np.logical_or.accumulate(cells[::-1])[::-1]
        filled = np.flatnonzero(cells.any(1))
        if len(filled):
            ray &= (rows - last_cut <= np.ptp(filled)) & (rows < len(cut) - filled[0])
            # A stored fill in one corner is the unused end of a montage's last row.
            ray &= beyond | _facing(absent, side) | (rows > filled[-1])
        enclosed.append(ray & beyond)
        open_ended.append(((cut & ~beyond).sum(), ray & ~beyond))
    for side, (count, ray) in enumerate(open_ended):
        one_sided = count > 3 * open_ended[side ^ 1][0]
        _facing(behind, side)[enclosed[side] | (ray & one_sided)] = True
    return behind


def _facing(patch_map: Mask, side: int) -> Mask:
    """Return a view of a map in which a cut on `side` leads down the rows, away from the cells."""
    return patch_map.swapaxes(0, side // 2)[:: -sum(SIDES[side])]


def _rasterise(boxes: Floats, shape: tuple[int, ...], share: float) -> Mask:
    """Mark the patches that boxes cover by more than `share`, along each axis."""
    low, high = np.floor(boxes[:, :2] + share), np.ceil(boxes[:, 2:] - share)
    mask = np.zeros(shape, bool)
    for left, top, right, bottom in np.hstack([low, high]).astype(int).tolist():
        mask[top:bottom, left:right] = True
    return mask


def _neighbours(mask: Mask, side: int) -> Floats:
    sums = cv2.boxFilter(
        mask.view(np.uint8), -1, (side, side), normalize=False, borderType=cv2.BORDER_CONSTANT
    )
    return np.asarray(sums)


def _grown(mask: Mask, side: int) -> Mask:
    return np.asarray(cv2.dilate(mask.view(np.uint8), np.ones((side, side), np.uint8)) > 0)


def opened(mask: Mask, side: int) -> Mask:
    """Keep the parts of a map that are at least `side` patches across."""
    return _grown(~_grown(~mask, side), side)


def _closed(mask: Mask, side: int) -> Mask:
    return ~_grown(~_grown(mask, side), side)
