"""Random training crops, drawn more often around the cells of rare classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats
from cervscan.datasets.labelled import LabelledImage
from cervscan.model.info import ModelInfo
from cervscan.screening.detections import Detections
from cervscan.training.data.appearance import (
    ColourStyle,
    add_noise_and_compress,
    apply_colour_style,
    jitter_colour,
    jitter_sharpness,
    measure_colour_style,
)
from cervscan.training.data.augmentation import DONOR_PX, add_artefact, copy_paste, paste_cluster
from cervscan.training.data.pieces import MAP_PX, Crop, PieceCutter

_HIDDEN_OPACITY = 150
_FALSE_ALARM_SHARE = 0.3  # of the pieces
_CROPS_PER_DIAGNOSED_SLIDE = 10  # in an epoch
_FEWEST_DIAGNOSED_SLIDES = 16  # fewer are trained on for as long, or little would be learnt
_MODEL_LABEL_WEIGHT = 0.5  # how often a diagnosed slide's cell is drawn, beside a labelled one
_STYLE_SAMPLES = 96
_PATCH_FALSE_ALARM_FRACTION = 0.1
_DIAGNOSED_FRACTION = 0.25  # of the cells drawn: abnormal ones of diagnosed slides, if any


class CropSampler:
    """Draws augmented square crops from labelled images.

    Pieces are recoloured in each other's styles or, nearly always, in `foreign_styles` if given.
    Those are the styles of replayed cells, which colour must not separate from these images.
    """

    def __init__(
        self,
        images: Sequence[LabelledImage],
        info: ModelInfo,
        side_px: int,
        false_alarms: Mapping[LabelledImage, Detections] | None = None,
        foreign_styles: Sequence[ColourStyle] = (),
    ) -> None:
        self._images, self._side, self._crop_um2 = images, side_px, (side_px * info.mpp) ** 2
        self._cutter = PieceCutter(images, info)
        self._cells = [
            (image, centre) for image in images for centre in geometry.centres(image.boxes)
        ]
        self._cell_classes = [name for image in images for name in image.classes]
        overall = Counter(name for image in images for name in image.classes)
        weights = []
        for image in images:
            local = Counter(image.classes)  # so that one crowded field does not dominate its class
            trust = _MODEL_LABEL_WEIGHT if image.diagnosis else 1
            weights += [
                trust * overall[name] ** -0.7 * local[name] ** -0.3 for name in image.classes
            ]
        self._cumulative = np.cumsum(weights)
        self._diagnosed_indices = [
            index
            for index, ((image, _), name) in enumerate(
                zip(self._cells, self._cell_classes, strict=True)
            )
            if image.diagnosis and name not in info.normal_classes
        ]
        areas = ((image, image.exhaustive_area) for image in images)
        self._areas = [(image, shapely.get_parts(area)) for image, area in areas if area.area]
        self._area_weights = np.cumsum([image.exhaustive_um2**0.5 for image, _ in self._areas])
        negative_share = sum(not image.classes for image, _ in self._areas) / len(images)
        self._anywhere = np.clip(negative_share, 0.2, 0.5) * bool(self._areas) if self._cells else 1
        mined = (false_alarms or {}).items()
        self._alarms = [
            (i, at) for i, cells in mined for at in geometry.centres(cells.boxes_level0)
        ]
        scores = np.concatenate([[], *(cells.abnormality for _, cells in mined)])
        self._alarm_weights = np.cumsum(scores)
        self._has_labelled_cells = any(image.classes and not image.diagnosis for image in images)
        self.own_styles = self._sample_styles()
        self._styles = list(foreign_styles) or self.own_styles
        self._restyle_probability = 0.85 if foreign_styles else 0.5
        self._match_glass = any(image.diagnosis for image in images)
        self.site_count = len(self._cells) + len(self._alarms)

    def crops_per_epoch(self) -> int:
        """Return how many crops cover the labelled area. A vast, empty area counts as small."""
        labelled = (image for image in self._images if not image.diagnosis)
        counts = (
            np.clip(image.exhaustive_um2 / self._crop_um2, cells / 16, 16 + 2 * cells)
            for image in labelled
            for cells in [len(image.classes)]
        )
        diagnosed = sum(bool(image.diagnosis) for image in self._images)
        if diagnosed:
            diagnosed = max(diagnosed, _FEWEST_DIAGNOSED_SLIDES)
        return max(round(sum(counts)) + _CROPS_PER_DIAGNOSED_SLIDE * diagnosed, 1)

    def draw(self, rng: np.random.Generator) -> Crop:
        """Return one piece of an image or, more often, four pieces: mosaic augmentation."""
        side = self._side
        xs = ys = [0, side]
        if rng.random() < 0.6:
            xs, ys = (
                [0, round(c * side / MAP_PX) * MAP_PX, side] for c in rng.uniform(0.35, 0.65, 2)
            )
        rows = [
            [self._piece(left, top, right, bottom, rng) for left, right in pairwise(xs)]
            for top, bottom in pairwise(ys)
        ]
        pixels, known, ignored = (
            np.vstack([np.hstack([getattr(piece, name) for piece in row]) for row in rows])
            for name in ("pixels", "known", "ignored")
        )
        boxes = np.vstack([piece.boxes for row in rows for piece in row])
        labels = np.concatenate([piece.labels for row in rows for piece in row])
        crop = Crop(pixels, boxes, labels, known, ignored)
        if self._cells and rng.random() < 0.4:
            for _ in range(rng.integers(1, 4)):
                site = self._alarm(rng) if self._alarms and rng.random() < 0.25 else self._cell(rng)
                donor = self._cut(*site, (DONOR_PX, DONOR_PX), 0.03, rng)
                crop = copy_paste(donor, crop, rng, self._match_glass)
        if self._cells and rng.random() < 0.1:
            site = self._cell(rng)
            crop = paste_cluster(self._cut(*site, (DONOR_PX, DONOR_PX), 0, rng), crop, rng)
        # A clump of false alarms looks like a high-grade cluster. Without labelled cells to show
        # the difference, the model would learn to miss those clusters.
        if self._alarms and self._has_labelled_cells and rng.random() < 0.15:
            site = self._alarm(rng)
            crop = paste_cluster(self._cut(*site, (DONOR_PX, DONOR_PX), 0, rng), crop, rng)
        if rng.random() < 0.2:
            pixels, opacity = add_artefact(crop.pixels, rng)
            x, y = geometry.centres(crop.boxes).clip(0, side - 1).astype(int).T
            visible = opacity[y, x] < _HIDDEN_OPACITY
            crop = replace(
                crop, pixels=pixels, boxes=crop.boxes[visible], labels=crop.labels[visible]
            )
        return replace(crop, pixels=add_noise_and_compress(crop.pixels, rng))

    def draw_patch(
        self, side_px: int, rng: np.random.Generator
    ) -> tuple[LabelledImage, str | None, Crop]:
        """Return a source image, and the class and crop of a cell. A false alarm has no class."""
        if self._alarms and (not self._cells or rng.random() < _PATCH_FALSE_ALARM_FRACTION):
            (image, point), name = self._alarm(rng), None
        else:
            index = self._draw_cell_index(rng)
            (image, point), name = self._cells[index], self._cell_classes[index]
        crop = self._cut(image, point, (side_px, side_px), 0.04, rng, keep_inside=False)
        return image, name, replace(crop, pixels=add_noise_and_compress(crop.pixels, rng))

    def close(self) -> None:
        """Close the images that are open."""
        self._cutter.views.close()

    def _cell(self, rng: np.random.Generator) -> tuple[LabelledImage, Floats]:
        return self._cells[self._draw_cell_index(rng)]

    def _draw_cell_index(self, rng: np.random.Generator) -> int:
        """A diagnosed slide's abnormal cells are few, and must balance the false alarms."""
        if self._diagnosed_indices and rng.random() < _DIAGNOSED_FRACTION:
            return self._diagnosed_indices[rng.integers(len(self._diagnosed_indices))]
        return _weighted_index(self._cumulative, rng)

    def _alarm(self, rng: np.random.Generator) -> tuple[LabelledImage, Floats]:
        return self._alarms[_weighted_index(self._alarm_weights, rng)]

    def _sample_styles(self) -> list[ColourStyle]:
        """Return the colour styles around some cells and false alarms."""
        rng, styles = np.random.default_rng(0), []
        for k in range(min(_STYLE_SAMPLES, len(self._cells) + len(self._alarms))):
            is_alarm = self._alarms and (k % 2 == 0 or not self._cells)
            site = self._alarm(rng) if is_alarm else self._cell(rng)
            piece = self._cutter.cut(*site, np.array([192, 192]), 0, rng)
            styles.append(measure_colour_style(piece.pixels))
        self.close()
        return styles

    def _piece(
        self, left: int, top: int, right: int, bottom: int, rng: np.random.Generator
    ) -> Crop:
        if self._alarms and rng.random() < _FALSE_ALARM_SHARE:
            image, point = self._alarm(rng)
        elif rng.random() < self._anywhere:
            image, parts = self._areas[_weighted_index(self._area_weights, rng)]
            point = _point_in(parts[rng.integers(len(parts))], rng)
        else:
            image, point = self._cell(rng)
        piece = self._cut(image, point, (right - left, bottom - top), 0.3, rng)
        return replace(piece, boxes=piece.boxes + np.array([left, top, left, top], np.float32))

    def _cut(
        self,
        image: LabelledImage,
        point: Floats,
        size: tuple[int, int],
        jitter: float,
        rng: np.random.Generator,
        keep_inside: bool = True,
    ) -> Crop:
        piece = self._cutter.cut(image, point, np.array(size), jitter, rng, keep_inside)
        pixels = piece.pixels
        # Abnormal and negative slides may differ in stain and light, which must not separate them.
        if self._styles and rng.random() < self._restyle_probability:
            pixels = apply_colour_style(pixels, self._styles[rng.integers(len(self._styles))])
        return replace(piece, pixels=jitter_sharpness(jitter_colour(pixels, rng), rng))


def _weighted_index(cumulative: Floats, rng: np.random.Generator) -> int:
    return int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))


def _point_in(area: shapely.Geometry, rng: np.random.Generator) -> Floats:
    points = rng.uniform(area.bounds[:2], area.bounds[2:], (32, 2))
    return np.asarray(points[shapely.intersects_xy(area, points).argmax()])
