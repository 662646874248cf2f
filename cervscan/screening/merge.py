"""One detection per cell, wherever the seams between windows fall."""

from dataclasses import replace

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers
from cervscan.screening.candidates import SAME_CELL_IOU, Candidates
from cervscan.screening.grid import Grid

_TOUCH_PX = 3  # a box this near a seam may be cut by it
WHOLE_MARGIN_PX = 10  # a box this much narrower than the overlap is surely whole in some window
_SAME_CLUSTER_IOU = 0.6
# Two boxes that show one cell still meet when both are shrunk to this share of their size.
_CORE = (1 - SAME_CELL_IOU) / (1 + SAME_CELL_IOU)


def merge(seen: Candidates, grid: Grid) -> Candidates:
    """Merge what all the windows saw, with no regard to class and no cap on the count."""
    seams = grid.seams(seen.corners)
    clearance = np.hstack([seen.boxes[:, :2] - seams[:, :2], seams[:, 2:] - seen.boxes[:, 2:]])
    reach = clearance + np.tile(geometry.sizes(seen.boxes), 2)  # from a seam to the box's far side
    cut = clearance < _TOUCH_PX
    # A cut box within the overlap is not needed: the neighbour sees all of it, and the rest too.
    needed = np.flatnonzero(~(cut & (reach < grid.overlap_px - WHOLE_MARGIN_PX)).any(1))
    nearest = clearance[needed].min(1)
    # A cell near a seam lacks context, so the window that has it further inside counts for more.
    trust = (0.5 + nearest / grid.overlap_px).clip(0.5, 1)
    seen, trust = _join_fragments(seen[needed], trust, nearest, grid)
    return _suppress_repeats(seen, trust)


def _join_fragments(
    seen: Candidates, trust: Floats, clearance: Floats, grid: Grid
) -> tuple[Candidates, Floats]:
    """Unite a cut box with the box in the next window that matches it where both windows see."""
    cut, shares = (np.flatnonzero(clearance < px) for px in (_TOUCH_PX, grid.overlap_px))
    if not len(cut):
        return seen, trust
    i, j = geometry.touching(seen.boxes[cut], seen.boxes[shares])
    i, j = cut[i], shares[j]
    adjacent = np.abs(seen.corners[i] - seen.corners[j]).sum(1) == grid.stride_px
    i, j = i[adjacent], j[adjacent]
    shared = geometry.intersection(grid.seams(seen.corners[i]), grid.seams(seen.corners[j]))
    agreement = geometry.iou(*(geometry.intersection(seen.boxes[k], shared) for k in (i, j)))
    # A fragment takes only its best match in each neighbour, so that it cannot join two cells.
    best_first = np.argsort(-agreement)
    sides = np.column_stack([i, seen.corners[j]])[best_first]
    best = best_first[np.unique(sides, axis=0, return_index=True)[1]]
    best = best[agreement[best] > _SAME_CLUSTER_IOU]
    owners = geometry.components(len(seen), i[best], j[best])
    boxes, trust = seen.boxes.copy(), trust.copy()
    np.minimum.at(boxes[:, :2], owners, seen.boxes[:, :2])
    np.maximum.at(boxes[:, 2:], owners, seen.boxes[:, 2:])
    scores = _pooled_scores(seen.scores, trust, owners)
    np.maximum.at(trust, owners, trust.copy())
    kept = owners == np.arange(len(seen))
    return replace(seen, boxes=boxes, scores=scores)[kept], trust[kept]


def _suppress_repeats(seen: Candidates, trust: Floats) -> Candidates:
    """Greedy non-maximum suppression over the whole slide, vectorised in rounds."""
    order = np.argsort(-seen.scores.sum(1) * trust, kind="stable")
    seen, trust = seen[order], trust[order]
    cores = geometry.around(geometry.centres(seen.boxes), _CORE * geometry.sizes(seen.boxes))
    i, j = geometry.touching(cores)  # i outranks j
    same = geometry.iou(seen.boxes.take(i, 0), seen.boxes.take(j, 0)) > SAME_CELL_IOU
    i, j = i[same], j[same]
    everyone = np.arange(len(seen))
    owners = everyone.copy()
    while len(i):
        challenged = np.zeros(len(seen), bool)
        challenged[j] = True
        np.minimum.at(owners, j[~challenged[i]], i[~challenged[i]])
        undecided = (owners[i] == i) & (owners[j] == j)
        i, j = i[undecided], j[undecided]
    scores = _pooled_scores(seen.scores, trust, owners)
    return replace(seen, scores=scores)[owners == everyone]


def _pooled_scores(scores: Floats, trust: Floats, owners: Integers) -> Floats:
    """Give each owner its group's highest objectness and its trust-weighted mix of classes."""
    objectness, mix = scores.sum(1), scores * trust[:, None]
    members = np.flatnonzero(owners != np.arange(len(owners)))
    np.maximum.at(objectness, owners[members], objectness[members])
    np.add.at(mix, owners[members], mix[members])
    pooled: Floats = (mix * (objectness / mix.sum(1))[:, None]).astype(np.float32)
    return pooled
