"""Whether a slide was good enough for finding nothing in it to mean anything."""

from collections.abc import Iterator

import shapely

from cervscan.model.info import ModelInfo
from cervscan.screening import specimen
from cervscan.screening.coverage import UNJUDGED, Cover, Coverage
from cervscan.screening.detections import COUNTED_FROM, Detections
from cervscan.screening.scan import Scan
from cervscan.screening.settings import FEWEST_CELLS, Settings
from cervscan.screening.verdict import Quality
from cervscan.slides.image import Image
from cervscan.slides.scale import Scale

MOST_UNJUDGED_SHARE = 0.1
LARGEST_FIELD_MM2 = 1.5  # a camera's field through a 10× objective
_COARSEST_RATIO = 1.5  # of a scan's pixels to the model's
_NOTED_SHARE = 0.01
# For each way to go unjudged: its code, what it means, and the remedy.
_CAUSES = {
    Cover.MISSING: ("incomplete", "lies in missing or blank tiles", "copy or scan it again"),
    Cover.BLURRED: ("blurred", "is out of focus", "scan it again"),
    Cover.OBSCURED: (
        "obscured",
        "is too thick or dark, or under ink",
        "clean the slide and scan it again, or take a new sample",
    ),
    Cover.UNREAD: ("unread", "could not be read", "copy it again"),
}

Problem = tuple[str, str]  # a code, and the cause with its remedy


def judge(
    scan: Scan,
    coverage: Coverage,
    cells: Detections,
    image: Image,
    scale: Scale,
    scale_error: float | None,
    info: ModelInfo,
    settings: Settings,
    in_region: bool,
) -> Quality:
    """Judge a scan. `cells` are all its candidates, whatever is later listed."""
    pixel_mm2 = scale.x * scale.y / 1e6
    area_mm2 = image.size[0] * image.size[1] * pixel_mm2
    unread_mm2 = shapely.union_all(shapely.box(*scan.unread_level0.T)).area * pixel_mm2
    unjudged = coverage.share_of_smear(*UNJUDGED)
    problems = [
        *_specimen_problems(scan, coverage, scale, scale_error, info),
        *_coverage_problems(coverage, unread_mm2, image.unreachable_planes),
    ]
    is_whole_slide = area_mm2 > LARGEST_FIELD_MM2 and not in_region
    cut_off = coverage.share_beyond_the_edge() if is_whole_slide else 0
    if cut_off >= MOST_UNJUDGED_SHARE and "incomplete" not in dict(problems):
        cause = f"about {cut_off:.0%} of the smear lies beyond the scanned area"
        problems.append(("incomplete", f"{cause} (scan all of it)"))
    notes = ["only the given region was screened"] if in_region else []
    if _NOTED_SHARE <= unjudged < MOST_UNJUDGED_SHARE:
        notes.append(f"{unjudged:.0%} of the smear could not be judged")

    seen = int((cells.objectness >= COUNTED_FROM).sum())
    preparation = settings.preparation
    count, fewest = seen if info.normal_classes else None, FEWEST_CELLS[preparation]
    if count == 0 or not (seen or coverage.share_of_smear(Cover.SEEN, *UNJUDGED)):
        problems.append(
            ("empty", "no cells were seen (check the scanned area, or take a new sample)")
        )
    if count is None:
        notes.append("cellularity cannot be estimated, as the model has no normal class")
    elif in_region:
        notes.append("cellularity not judged")
    elif area_mm2 <= LARGEST_FIELD_MM2:
        notes.append("a single field: cellularity not judged")
    elif count < fewest:
        remedy = "" if problems else " (take a new sample)"
        cause = f"about {count:,} squamous cells, where {preparation} needs {fewest:,}"
        problems.append(("scant", f"{cause}{remedy}"))
    return Quality(
        cell_count=count,
        blurred_share=round(coverage.share_of_smear(Cover.BLURRED), 4),
        unjudged_share=round(unjudged, 4),
        unread_mm2=round(unread_mm2, 6),
        area_mm2=round(area_mm2, 4),
        coverage_mm2={
            kind.name.lower(): round(area_mm2 * coverage.share_of_slide(kind), 4) for kind in Cover
        },
        codes=tuple(code for code, _ in problems),
        problems=tuple(f"{code.replace('_', ' ')}: {text}" for code, text in problems),
        notes=tuple(notes),
        unread_level0=tuple(map(tuple, scan.unread_level0.tolist())),
    )


def _specimen_problems(
    scan: Scan, coverage: Coverage, scale: Scale, scale_error: float | None, info: ModelInfo
) -> Iterator[Problem]:
    """Only the first fault of the specimen is named, as it makes the later measures meaningless."""
    mpp, density = max(scale.x, scale.y), specimen.nuclear_density(scan.patches, coverage)
    if specimen.is_tissue_section(scan.patches, coverage):
        yield "wrong_specimen", "it looks like H&E tissue, not a smear (check which slide it is)"
    elif wrong_light := specimen.not_brightfield(scan.patches, coverage):
        yield "not_brightfield", f"{wrong_light} (scan or export it again, in brightfield colour)"
    elif scale_error:
        yield (
            "wrong_scale",
            f"its normal cells have the right size at about {mpp * scale_error:.2g} µm/px, not at "
            f"{mpp:.3g} (check the scale, and give the true one with --override-mpp)",
        )
    elif density is not None and density < specimen.PALEST_DENSITY:
        yield (
            "stain",
            (
                f"the nuclei are too pale to grade: their optical density is {density:.2f}, below "
                f"{specimen.PALEST_DENSITY} (restain the slide, and scan it again)"
            ),
        )
    if mpp > _COARSEST_RATIO * info.mpp:
        yield (
            "coarse",
            f"{mpp:.2g} µm/px, where the model needs {info.mpp:g} (scan it at 20× or 40×)",
        )


def _coverage_problems(
    coverage: Coverage, unread_mm2: float, unreachable_planes: int
) -> Iterator[Problem]:
    total = coverage.share_of_smear(*UNJUDGED)
    for kind, (code, meaning, remedy) in _CAUSES.items():
        share = coverage.share_of_smear(kind)
        if kind == Cover.UNREAD:  # any damage at all means that the copy is bad
            if unread_mm2:
                yield code, f"{unread_mm2:.2g} mm² {meaning} ({remedy})"
        elif total >= MOST_UNJUDGED_SHARE and share >= MOST_UNJUDGED_SHARE / len(_CAUSES):
            yield code, f"{share:.0%} of the smear {meaning} ({remedy})"
    if unreachable_planes:
        yield (
            "planes",
            f"{unreachable_planes} of its focal planes cannot be read (copy all its files, or "
            "export it as OME-TIFF or DICOM)",
        )
