"""What a model found beside what was labelled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Integers, Mask
from cervscan.datasets.labelled import LabelledImage
from cervscan.datasets.taxonomy import Taxonomy
from cervscan.engines.engine import Engine
from cervscan.model.info import ModelInfo
from cervscan.screening.detections import Detections
from cervscan.screening.pipeline import find_cells
from cervscan.slides.slide import Slide
from cervscan.slides.view import require_whole


@dataclass(frozen=True, eq=False)
class Cells(Detections):
    """Labelled or found cells of several images. A labelled cell scores 1 for its class."""

    known: Mask  # (n, classes): the classes that are labelled exhaustively where it lies
    image: Integers  # (n,)


@dataclass(frozen=True)
class Outcomes:
    """Labels and detections on some images."""

    images: list[LabelledImage]
    abnormal_mm2: list[float]  # of each image, where every abnormal cell is labelled
    truth: Cells
    found: Cells


def observe(image: LabelledImage, engine: Engine, info: ModelInfo | None = None) -> Outcomes:
    """Scan the exhaustively labelled part of an image.

    The image's classes are already those of `info`, or else of the engine's own model.
    """
    taxonomy = Taxonomy.of_model(info := info or engine.info)
    with Slide(image.path) as slide:
        found, scan = find_cells(slide, image.scale, engine, image.exhaustive_area)
    require_whole(image.path, scan.unread_level0)
    if info.classes != engine.info.classes:
        found = found.in_classes(engine.info, info)

    def placed(cells: Detections) -> Cells:
        known = taxonomy.known_for(image, cells.boxes_level0)
        return Cells(**vars(cells), known=known, image=np.zeros(len(cells), int))

    labels = np.eye(len(taxonomy.classes))[taxonomy.labels(image)]
    boxes = geometry.clip(image.boxes, image.size)
    truth = placed(Detections.from_scores(boxes, labels, image.planes, info))
    zones = [
        zone for zone in image.zones if taxonomy.covered(zone.covers)[~taxonomy.is_normal].all()
    ]
    return Outcomes(
        [image],
        [replace(image, zones=tuple(zones)).exhaustive_um2 / 1e6],
        truth,
        placed(found),
    )


def pool(parts: Sequence[Outcomes]) -> Outcomes:
    """Join the outcomes of single images."""

    def joined(sides: list[Cells]) -> Cells:
        images = np.repeat(np.arange(len(sides)), list(map(len, sides)))
        return replace(Cells.join(sides), image=images)

    images = [part.images[0] for part in parts]
    return Outcomes(
        images,
        [part.abnormal_mm2[0] for part in parts],
        joined([p.truth for p in parts]),
        joined([p.found for p in parts]),
    )
