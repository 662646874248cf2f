"""Learning from diagnoses: hard-negative mining on negative slides, pseudo-labels on abnormal ones.

Each slide is scanned once, and its best candidates are kept in a cache. Later rounds run the model
in training on a limited number of windows, those with the highest scores in the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Mask
from cervscan.datasets.labelled import LabelledImage, Zone
from cervscan.engines.engine import Engine
from cervscan.model import bethesda
from cervscan.model.info import ModelInfo
from cervscan.screening.detections import Detections
from cervscan.screening.grid import window_boxes
from cervscan.screening.pipeline import find_cells
from cervscan.slides.slide import Slide
from cervscan.slides.view import require_whole
from cervscan.training.candidate_cache import CandidateCache
from cervscan.training.pseudo_labels import find_excluded_classes, is_outlier, pick_abnormal_cells

ROUNDS = 4
MINED_FOLDER = "mined"

_CACHED_CELLS = 1000  # the most abnormal of each slide
_FAINTEST = 0.02
_NORMAL_CELLS = 128  # of each negative slide
_SURELY_NORMAL = 0.5
_RESCANNED_WINDOWS = (32, 1500)  # in a round: at least so many of each slide, and so many in all


@dataclass(frozen=True)
class Mined:
    """The training images of one round."""

    images: list[LabelledImage]  # a diagnosed slide has model-labelled cells besides its own
    model_labelled: list[LabelledImage]  # the abnormal slides, with those cells alone
    false_alarms: dict[LabelledImage, Detections]


class Miner:
    """Keeps the caches in the run's directory, so that a resumed run scans nothing again."""

    def __init__(self, images: Sequence[LabelledImage], info: ModelInfo, directory: Path) -> None:
        self._images, self._info, self._directory = list(images), info, directory
        self._diagnosed = [image for image in images if image.diagnosis]

    def scan(
        self, round_: int, engine: Callable[[], Engine], progress: Callable[[int, int], None]
    ) -> None:
        """Write a round's caches that do not exist yet."""
        missing = [image for image in self._diagnosed if not self._path(round_, image).exists()]
        loaded = engine() if missing else None
        for done, image in enumerate(missing, 1):
            assert loaded
            if (previous := self._path(round_ - 1, image)).exists():
                cache = self._rescan(CandidateCache.load(previous), image, loaded)
            else:
                cache = self._first_scan(image, loaded)
            cache.save(self._path(round_, image))
            progress(done, len(missing))

    def exclude_outliers(self) -> list[LabelledImage]:
        """Stop using the diagnosis of each negative slide that looks abnormal in round 0.

        Returns those slides. Their labelled cells are still used.
        """
        caches = self._load_caches(0)
        negatives = [image for image in caches if image.diagnosis == bethesda.NORMAL]
        outliers = [
            image
            for image in negatives
            if is_outlier(
                caches[image], [caches[other] for other in negatives if other is not image]
            )
        ]
        for image in outliers:
            zones = tuple(zone for zone in image.zones if zone.covers != "abnormal")
            self._images[self._images.index(image)] = replace(image, diagnosis=None, zones=zones)
            self._diagnosed.remove(image)
        return outliers

    def mined(self, round_: int) -> Mined:
        """Return the images to train on. A round that was not scanned adds no cells."""
        history = [self._load_caches(index) for index in range(round_, -1, -1)]
        caches = history[0]
        result = Mined([], [], {})
        for image in self._images:
            if (cache := caches.get(image)) is None:
                result.images.append(image)
            elif image.diagnosis == bethesda.NORMAL:
                result.images.append(_with_cells(image, cache.normals))
                result.false_alarms[result.images[-1]] = cache.suspects
            else:
                picks, zones = self._pick_cells(image, history), image.zones
                if excluded := find_excluded_classes(image.diagnosis, self._info):
                    zones += (Zone(shapely.box(0, 0, *image.size), excluded),)
                result.images.append(_with_cells(replace(image, zones=zones), picks))
                result.model_labelled.append(_with_cells(image.without_cells(), picks))
        return result

    def _pick_cells(
        self, image: LabelledImage, history: Sequence[dict[LabelledImage, CandidateCache]]
    ) -> Detections:
        """Return the picks of the round with the most, as hard negatives lower all later scores."""

        def pick_in_round(caches: dict[LabelledImage, CandidateCache]) -> Detections:
            negatives = [caches[each] for each in caches if each.diagnosis == bethesda.NORMAL]
            return pick_abnormal_cells(image, caches[image], negatives, self._info)

        return max((pick_in_round(caches) for caches in history if image in caches), key=len)

    def _load_caches(self, round_: int) -> dict[LabelledImage, CandidateCache]:
        paths = {image: self._path(round_, image) for image in self._diagnosed}
        return {image: CandidateCache.load(path) for image, path in paths.items() if path.exists()}

    def _path(self, round_: int, image: LabelledImage) -> Path:
        return self._directory / str(round_) / f"{image.fingerprint}.npz"

    def _find(
        self, image: LabelledImage, engine: Engine, region: shapely.Geometry | None = None
    ) -> tuple[Detections, Floats, int]:
        """Return cells in the new model's classes, the windows' boxes, and how many had cells."""
        with Slide(image.path) as slide:
            cells, scan = find_cells(slide, image.scale, engine, region)
        require_whole(image.path, scan.unread_level0)
        cells = cells.in_classes(engine.info, self._info)
        windows = window_boxes(scan.corners) * np.tile(scan.downsample, 2)
        return cells[~_is_settled(image, cells)], windows, int(scan.screened.sum())

    def _first_scan(self, image: LabelledImage, engine: Engine) -> CandidateCache:
        cells, _, windows = self._find(image, engine)
        normal = np.flatnonzero(cells.objectness - cells.abnormality >= _SURELY_NORMAL)
        spread = np.linspace(0, len(normal) - 1, min(_NORMAL_CELLS, len(normal))).astype(int)
        return CandidateCache(
            _strongest(cells), cells[normal[spread]].named(2, self._info), windows
        )

    def _rescan(
        self, cache: CandidateCache, image: LabelledImage, engine: Engine
    ) -> CandidateCache:
        fewest, total = _RESCANNED_WINDOWS
        count = max(fewest, total // len(self._diagnosed))
        middles = geometry.centres(cache.suspects.boxes_level0)
        region = None if cache.windows <= count else shapely.multipoints(middles[:count])
        cells, windows, _ = self._find(image, engine, region)
        stale = np.ones(len(middles), bool)
        stale[geometry.touching(np.tile(middles, 2), windows)[0]] = False
        return replace(cache, suspects=_strongest(Detections.join([cells, cache.suspects[stale]])))


def _strongest(cells: Detections) -> Detections:
    order = np.argsort(-cells.abnormality, kind="stable")[:_CACHED_CELLS]
    return cells[order[cells.abnormality[order] >= _FAINTEST]]


def _is_settled(image: LabelledImage, cells: Detections) -> Mask:
    """Whether a person has labelled or ignored a place, or ruled out abnormal cells there."""
    closed = [image.ignored, *shapely.box(*image.boxes.T)]
    if image.diagnosis != bethesda.NORMAL:
        closed += [zone.area for zone in image.zones]
    middles = geometry.centres(cells.boxes_level0)
    return np.asarray(shapely.intersects_xy(shapely.union_all(closed), middles), bool)


def _with_cells(image: LabelledImage, cells: Detections) -> LabelledImage:
    return replace(
        image,
        boxes=np.vstack([image.boxes, cells.boxes_level0]),
        classes=(*image.classes, *cells.classes.tolist()),
        is_point=np.concatenate([image.is_point, np.ones(len(cells), bool)]),
        planes=np.concatenate([image.planes, cells.planes]),
    )
