"""The one pipeline that an open slide passes through: scan, merge, judge, rank, cut pictures."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Pixels
from cervscan.common.cores import usable_cores
from cervscan.common.errors import SlideError
from cervscan.engines.engine import Engine
from cervscan.model import bethesda
from cervscan.model.info import ModelInfo
from cervscan.screening.analysis import Analysis
from cervscan.screening.coverage import Coverage, map_coverage
from cervscan.screening.crowded_groups import find_crowded_groups
from cervscan.screening.detections import COUNTED_FROM, Detections
from cervscan.screening.findings import FirstGallery, select_findings
from cervscan.screening.gallery import (
    CellPicture,
    CropReader,
    Gallery,
    most_suspicious,
    typical_normals,
)
from cervscan.screening.priority import priority
from cervscan.screening.quality import judge
from cervscan.screening.scan import Progress, Scan, scan
from cervscan.screening.settings import Settings
from cervscan.screening.specimen import scale_error
from cervscan.screening.verdict import Quality
from cervscan.slides.frame import Frame
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide


@dataclass(frozen=True, eq=False, repr=False)
class Screening(Analysis):
    """One slide's result."""

    path: Path
    area: int | None  # from 1, if the file has several scanned areas
    area_count: int
    detections: Detections  # those that the settings list
    priority: float  # 0 to 100; higher is more urgent
    quality: Quality
    threshold: float
    size: tuple[int, int]  # in level-0 pixels
    origin: tuple[int, int]  # where QuPath's (0, 0) lies in OpenSlide's frame
    frame: Frame  # leads from these pixels to QuPath's
    scale: Scale
    reader: str
    plane_count: int
    fingerprint: str
    model: ModelInfo
    model_sha256: str
    engine: str
    settings: Settings
    seconds: float
    candidates: Detections  # every possible cell, listed or not
    scan: Scan
    coverage: Coverage
    galleries: tuple[Gallery, Gallery] | None  # suspicious, and normal
    first_gallery: FirstGallery | None  # its cell indices are into `candidates`
    finding_pictures: list[CellPicture]

    @property
    def status(self) -> str:
        """`screened` or `unreliable`. A slide that fails raises `SlideError` instead."""
        return self.quality.status

    @property
    def reason(self) -> str:
        """What made it unreliable, and what was not judged."""
        return self.quality.reason

    @property
    def counts(self) -> dict[str, int]:
        """How many cells of each abnormal class reach the threshold."""
        listed = self.candidates.classes[self.candidates.abnormality >= self.threshold]
        abnormal = (name for name in self.model.classes if name not in self.model.normal_classes)
        return {name: int((listed == name).sum()) for name in abnormal}

    def ids(self, cells: Detections | None = None) -> list[str]:
        """Return a UUID for each listed cell, or each of `cells`, that is the same on every run."""
        return (self.detections if cells is None else cells).ids(self.fingerprint)

    def overview(self) -> Pixels:
        """Return the slide in small."""
        return self.scan.overview


def find_cells(
    slide: Slide,
    scale: Scale,
    engine: Engine,
    region_level0: shapely.Geometry | None = None,
    progress: Progress | None = None,
    cores: int | None = None,
) -> tuple[Detections, Scan]:
    """Scan the windows that meet a region, and merge their cells. Evaluation stops here."""
    view = slide.view(scale, engine.info.mpp)
    found = scan(view, engine, region_level0, progress, cores)
    slide.require_unchanged()
    boxes = geometry.clip(view.to_level0(found.cells.boxes), slide.size).round(1)
    cells = Detections.from_scores(boxes, found.cells.scores, found.cells.planes, engine.info)
    cells = cells[np.asarray((geometry.sizes(boxes) > 0).all(1))]
    return cells[np.argsort(-cells.abnormality, kind="stable")], found


def screen_slide(
    slide: Slide,
    engine: Engine,
    settings: Settings,
    region_qupath: shapely.Geometry | None = None,
    progress: Progress | None = None,
    cores: int | None = None,
    pictures: bool = False,
) -> Screening:
    """Screen a slide, or a region of it. `pictures` cuts those that a review page needs."""
    started, info, cores = time.perf_counter(), engine.info, cores or usable_cores()
    scale, region = slide.scale(settings.mpp, settings.override_mpp), _within(slide, region_qupath)
    threshold = info.threshold if settings.threshold is None else settings.threshold

    cells, found = find_cells(slide, scale, engine, region, progress, cores)
    if threshold != info.threshold:
        cells = cells.named(threshold, info)
    if region is not None:
        cells = cells[shapely.intersects_xy(region, geometry.centres(cells.boxes_level0))]

    coverage = map_coverage(found, found.cells.scores.sum(1) >= COUNTED_FROM, region)
    error = None
    if bethesda.NORMAL in info.normal_classes:  # another normal class may have any size
        error = scale_error(found, coverage, partial(slide.view, scale), engine, cores)
    quality = judge(
        found, coverage, cells, slide.image, scale, error, info, settings, region is not None
    )

    galleries, first_gallery, finding_pictures = None, None, []
    if pictures:
        reader, view = CropReader(slide, scale), slide.view(scale, info.mpp, is_scan=False)
        galleries = (
            reader.gallery(most_suspicious(cells, threshold, info)),
            reader.gallery(typical_normals(cells, threshold, info)),
        )
        groups = find_crowded_groups(found.density, coverage.glass, info.mpp)
        if region is not None:
            groups = groups[
                shapely.intersects(region, shapely.box(*view.to_level0(groups.boxes).T))
            ]
        first_gallery = select_findings(cells[cells.abnormality >= threshold], groups, view, info)
        for finding in first_gallery.findings:
            is_group, lead = finding.group_index is not None, finding.lead_index
            plane = None if is_group or lead is None else int(cells.planes[lead])
            finding_pictures.append(reader.picture(finding.box_level0, plane, is_group))
    return Screening(
        path=slide.path,
        area=slide.area,
        area_count=len(slide.reader.areas) if slide.area else 1,
        detections=cells if settings.all_cells else cells[cells.abnormality >= threshold],
        priority=priority(cells, info),
        quality=quality,
        threshold=threshold,
        size=slide.size,
        origin=slide.image.origin,
        frame=slide.image.frame,
        scale=scale,
        reader=slide.reader.name,
        plane_count=len(slide.image.levels[0]),
        fingerprint=slide.fingerprint,
        model=info,
        model_sha256=engine.sha256,
        engine=str(engine),
        settings=settings,
        seconds=time.perf_counter() - started,
        candidates=cells,
        scan=found,
        coverage=coverage,
        galleries=galleries,
        first_gallery=first_gallery,
        finding_pictures=finding_pictures,
    )


def _within(slide: Slide, region_qupath: shapely.Geometry | None) -> shapely.Geometry | None:
    """Return a region in the slide's own pixels."""
    if region_qupath is None:
        return None
    region = slide.image.frame.from_qupath(region_qupath)
    if not region.intersection(shapely.box(0, 0, *slide.size)).area:
        raise SlideError(
            f"{slide.path}: the region lies outside it. Draw the region on this slide."
        )
    return region
