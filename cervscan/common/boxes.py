"""Pure functions on xyxy boxes."""

import numpy as np

from cervscan.common.arrays import Floats, Integers


def centres(boxes: Floats) -> Floats:
    """Return (x, y) for each box."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sizes(boxes: Floats) -> Floats:
    """Return (width, height) for each box."""
    return boxes[..., 2:] - boxes[..., :2]


def around(points: Floats, extents: Floats | float) -> Floats:
    """Return boxes of the given (width, height) centred on points."""
    return np.concatenate([points - extents / 2, points + extents / 2], -1)


def clip(boxes: Floats, size: tuple[float, float]) -> Floats:
    """Cut boxes to an image of (width, height)."""
    return boxes.clip(0, np.tile(size, 2).astype(boxes.dtype))


def intersection(a: Floats, b: Floats) -> Floats:
    """Return the box common to each pair, which has no area if they are apart."""
    low = np.maximum(a[..., :2], b[..., :2])
    return np.concatenate([low, np.maximum(np.minimum(a[..., 2:], b[..., 2:]), low)], -1)


def iou(a: Floats, b: Floats) -> Floats:
    """Return intersection over union, broadcasting over the leading axes."""
    ax0, ay0, ax1, ay1, bx0, by0, bx1, by1 = (each[..., k] for each in (a, b) for k in range(4))
    width = np.maximum(np.minimum(ax1, bx1) - np.maximum(ax0, bx0), 0)
    common = width * np.maximum(np.minimum(ay1, by1) - np.maximum(ay0, by0), 0)
    union = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - common
    ratio: Floats = common / np.maximum(union, 1e-9)
    return ratio


def overlapping(a: Floats, b: Floats) -> tuple[Integers, Integers]:
    """Return the index pairs of boxes that meet, in order, by trying all: quick for one window."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = a.T[..., None], b.T.copy()
    meet = (ax0 <= bx1) & (bx0 <= ax1) & (ay0 <= by1) & (by0 <= ay1)
    return np.divmod(np.flatnonzero(meet), len(b))


def touching(a: Floats, b: Floats | None = None) -> tuple[Integers, Integers]:
    """Return the index pairs of boxes that meet, however many there are. Within `a` alone, i < j.

    The plane is cut into horizontal bands, and each band is swept from left to right.
    """
    if b is not None:
        i, j = touching(np.vstack([a, b]))
        across = (i < len(a)) & (j >= len(a))
        return i[across], j[across] - len(a)
    if not len(a):
        return np.empty(0, int), np.empty(0, int)
    x0, y0, x1, y1 = np.array(a.T - np.tile(a[:, :2].min(0), 2)[:, None], float)
    height = max(2 * (y1 - y0).mean(), y1.max() / len(a), 1e-9)
    first, last = (y0 // height).astype(int), (y1 // height).astype(int)
    box, band = _spans(first, last + 1)
    along = band * (x1.max() + 1)  # the bands are laid end to end
    order = np.argsort(along + x0[box])
    box, band, along = box[order], band[order], along[order]
    ends = np.searchsorted(along + x0[box], along + x1[box], "right")
    entry, other = _spans(np.arange(1, len(box) + 1), ends)
    i, j = box[entry], box[other]
    # Two boxes may share several bands, and count only in the first of them.
    meet = (y0[i] <= y1[j]) & (y0[j] <= y1[i]) & (band[entry] == np.maximum(first[i], first[j]))
    return np.minimum(i, j)[meet], np.maximum(i, j)[meet]


def _spans(starts: Integers, stops: Integers) -> tuple[Integers, Integers]:
    """Return every integer in some ranges, beside the index of its range."""
    counts = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]


def components(count: int, i: Integers, j: Integers) -> Integers:
    """Label each of `count` items with the lowest index that the pairs connect it to."""
    labels = np.arange(count)
    while (labels[i] != labels[j]).any():
        low, high = np.minimum(labels[i], labels[j]), np.maximum(labels[i], labels[j])
        np.minimum.at(labels, high, low)
        while (labels != labels[labels]).any():
            labels = labels[labels]
    return labels
