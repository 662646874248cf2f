"""Augmentation: synthetic artefacts and copy-paste."""

import cv2
import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Pixels
from cervscan.training.data.appearance import apply_glass_colour, measure_glass_colour
from cervscan.training.data.pieces import MAP_PX, Crop

_INKS = ((20, 20, 25), (25, 45, 150), (20, 110, 70), (170, 30, 45), (80, 35, 130))

DONOR_PX = 96
_FEATHER_PX = 12
_CLUSTER_REACH_PX = 24
_RADII = np.hypot(*(np.mgrid[:DONOR_PX, :DONOR_PX] + 0.5 - DONOR_PX / 2)).astype(np.float32)


def _draw_dust(cover: Pixels, rng: np.random.Generator) -> None:
    """Jagged specks, and small smooth ones. A large smooth one would be an abnormal nucleus."""
    for _ in range(rng.integers(2, 12)):
        corners, roughness = (rng.integers(5, 12), 0.5) if rng.random() < 0.4 else (24, 0.04)
        angles = (np.arange(corners) + rng.random(corners)) * 2 * np.pi / corners
        radii = rng.uniform(3, 22 if roughness > 0.1 else 7) * rng.uniform(
            1 - roughness, 1 + roughness, corners
        )
        outline = radii * (np.cos(angles) + 1j * rng.uniform(0.3, 1) * np.sin(angles))
        outline = outline * np.exp(2j * np.pi * rng.random()) + rng.uniform(0, len(cover), 2) @ (
            1,
            1j,
        )
        cv2.fillPoly(cover, [np.column_stack([outline.real, outline.imag]).astype(np.int32)], 255)


def _draw_line(cover: Pixels, rng: np.random.Generator, widest: int) -> None:
    points = rng.uniform(-0.3, 1.3, (int(rng.integers(2, 4)), 2)) * len(cover)
    cv2.polylines(cover, [points.astype(np.int32)], False, 255, int(rng.integers(2, widest)))


def _draw_beads(cover: Pixels, rng: np.random.Generator) -> None:
    """Ink on glass gathers into drops."""
    start, end = rng.uniform(0, len(cover), (2, 2))
    count = int(rng.integers(10, 120))
    drops = np.linspace(start, end, count) + rng.normal(0, rng.uniform(10, 35), (count, 2))
    for centre in drops.astype(int).tolist():
        cv2.circle(cover, centre, int(rng.integers(2, 18)), 255, -1)


def add_artefact(pixels: Pixels, rng: np.random.Generator) -> tuple[Pixels, Pixels]:
    """Return the square crop with one artefact on it, and how opaque that is at each pixel."""
    cover = np.zeros(pixels.shape[:2], np.uint8)
    colour = rng.uniform(10, 140) + rng.normal(0, 10, 3)
    ink = np.add(_INKS[rng.integers(len(_INKS))], rng.normal(0, 15, 3))
    match rng.choice(
        ["dust", "stroke", "beads", "edge", "bubble"], p=[0.35, 0.15, 0.25, 0.1, 0.15]
    ):
        case "dust":
            _draw_dust(cover, rng)
        case "stroke":
            _draw_line(cover, rng, widest=110)
            colour = ink
        case "beads":
            _draw_beads(cover, rng)
            colour = ink
        case "edge":
            _draw_line(cover, rng, widest=14)
        case "bubble":
            centre = rng.integers(len(cover), size=2).tolist()
            radius = int(rng.integers(8, rng.choice([25, 120])))
            cv2.circle(cover, centre, radius, 255, int(rng.integers(2, 8)))
    strength = min(rng.uniform(0.6, 1.3), 1)
    opacity = cv2.GaussianBlur(cover, (0, 0), np.exp(rng.uniform(-0.7, 1.4))) * strength
    absorbed = opacity[..., None] / 255 * (1 - colour.clip(0, 255) / 255)
    return (pixels * (1 - absorbed)).astype(np.uint8), opacity.astype(np.uint8)


def copy_paste(
    donor: Crop, host: Crop, rng: np.random.Generator, match_glass: bool = False
) -> Crop:
    """Blend a disc from the middle of `donor` into `host`, unless that would cut a large box.

    The network then cannot know a rare class by its background.
    """
    radius = rng.uniform(26, (DONOR_PX - _FEATHER_PX) / 2)
    column, row = rng.integers((len(host.pixels) - DONOR_PX) // MAP_PX + 1, size=2)
    x, y = column * MAP_PX, row * MAP_PX
    place = np.array([x, y, x + DONOR_PX, y + DONOR_PX], np.float32)
    moved = donor.boxes + np.tile(place[:2], 2)
    affected = np.vstack([moved, host.boxes[geometry.iou(host.boxes, place) > 0]])
    if (geometry.sizes(affected) > 2 * radius).any():
        return host

    def in_disc(boxes: Floats) -> np.ndarray:
        return np.asarray(np.hypot(*(geometry.centres(boxes) - geometry.centres(place)).T) < radius)

    pixels, known, ignored = host.pixels.copy(), host.known.copy(), host.ignored.copy()
    opacity = (0.5 + (radius - _RADII) / _FEATHER_PX).clip(0, 1)[..., None]
    under = pixels[y : y + DONOR_PX, x : x + DONOR_PX]
    pasted = (
        apply_glass_colour(donor.pixels, measure_glass_colour(under))
        if match_glass
        else donor.pixels
    )
    under[:] = pasted * opacity + under * (1 - opacity) + 0.5
    disc = _RADII[MAP_PX // 2 :: MAP_PX, MAP_PX // 2 :: MAP_PX] < radius
    there = np.s_[row : row + len(disc), column : column + len(disc)]
    known[there][disc], ignored[there][disc] = donor.known[disc], donor.ignored[disc]
    stays, comes = ~in_disc(host.boxes), in_disc(moved)
    boxes = np.vstack([host.boxes[stays], moved[comes]])
    return Crop(
        pixels, boxes, np.concatenate([host.labels[stays], donor.labels[comes]]), known, ignored
    )


def paste_cluster(donor: Crop, host: Crop, rng: np.random.Generator) -> Crop:
    """Paste copies of what is in the donor's middle close together, as in a crowded group.

    That is a cell or, if none is labelled there, a false alarm. Without groups of those, a clump
    of leukocytes would look like a group of high-grade cells.
    """
    offsets = np.hypot(*(geometry.centres(donor.boxes) - DONOR_PX / 2).T)
    is_cell = offsets.min(initial=np.inf) <= 3
    if geometry.sizes(donor.boxes).max(initial=0) > DONOR_PX * 0.7 or not (
        is_cell or (offsets > _CLUSTER_REACH_PX).all()
    ):
        return host
    spacing, side = rng.uniform(16, 30) if is_cell else rng.uniform(11, 24), len(host.pixels)
    grid = np.mgrid[: rng.integers(2, 6), : rng.integers(2, 6)].reshape(2, -1).T @ (1, 1j)
    grid += 0.5 * rng.integers(2) * (grid.imag % 2)
    grid = (grid - grid.mean()) * spacing * np.exp(2j * np.pi * rng.random())
    middles = np.column_stack([grid.real, grid.imag]) + rng.uniform(0.3, 0.7, 2) * side
    middles = (middles + rng.normal(0, 1.2 if is_cell else 3, middles.shape)).round().astype(int)
    middles = middles[
        ((middles >= _CLUSTER_REACH_PX) & (middles <= side - _CLUSTER_REACH_PX)).all(1)
    ]
    if not len(middles):
        return host
    # Each pixel shows the nearest cell, with a soft edge between neighbours.
    square = np.s_[DONOR_PX // 2 - _CLUSTER_REACH_PX : DONOR_PX // 2 + _CLUSTER_REACH_PX]
    cell, radii = (
        apply_glass_colour(donor.pixels, measure_glass_colour(host.pixels))[square, square],
        _RADII[square, square],
    )
    weight = np.exp((_CLUSTER_REACH_PX - 5 - radii) / 1.2)[..., None]
    total, weights = host.pixels.astype(np.float32), np.ones((side, side, 1), np.float32)
    for x, y in (middles - _CLUSTER_REACH_PX).tolist():
        there = np.s_[y : y + len(cell), x : x + len(cell)]
        total[there] += weight * np.rot90(cell, int(rng.integers(4)))[:: rng.choice([-1, 1])]
        weights[there] += weight
    distances = np.hypot(*(geometry.centres(host.boxes)[:, None] - middles).T).min(0)
    stays, pixels = distances > _CLUSTER_REACH_PX - 5, (total / weights + 0.5).astype(np.uint8)
    boxes, labels, known = host.boxes[stays], host.labels[stays], host.known.copy()
    if is_cell:
        chosen = offsets.argmin()
        added = geometry.around(middles.astype(np.float32), geometry.sizes(donor.boxes[chosen]))
        boxes = np.vstack([boxes, added])
        labels = np.concatenate([labels, donor.labels[chosen].repeat(len(middles))])
    else:
        middle = DONOR_PX // MAP_PX // 2
        covered = weights[MAP_PX // 2 :: MAP_PX, MAP_PX // 2 :: MAP_PX, 0] > 2
        known[covered] = donor.known[middle, middle]
    return Crop(pixels, boxes, labels, known, host.ignored)
