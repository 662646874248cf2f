"""review.html: a slide's findings, its most suspicious cells, and its coverage map."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np
import simplejpeg

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Pixels
from cervscan.common.files import fingerprint
from cervscan.model.colours import Colour, class_colours
from cervscan.results.findings_table import FindingRow
from cervscan.results.pages import data_uri, render
from cervscan.results.summary import Summary
from cervscan.screening.coverage import Cover, Coverage
from cervscan.screening.detections import SAME_CELL_ACROSS_RUNS_IOU, Detections
from cervscan.screening.findings import ROW_TITLES
from cervscan.screening.gallery import CellPicture, outline_percent
from cervscan.screening.grades import assign_grades
from cervscan.screening.patches import PATCH_PX
from cervscan.screening.pipeline import Screening
from cervscan.screening.scan import Scan
from cervscan.screening.verdict import Quality
from cervscan.slides.pixels import shrink
from cervscan.slides.slide import Slide

# Each kind's words and tint. No class has these colours, so no area looks like a cell's dot.
_KINDS: dict[Cover, tuple[str, Colour | None]] = {
    Cover.SEEN: ("seen well", None),
    Cover.GLASS: ("bare glass", (205, 212, 222)),
    Cover.UNSCANNED: ("never scanned", (120, 128, 140)),
    Cover.OUTSIDE: ("outside the region", (165, 150, 130)),
    Cover.MISSING: ("missing from the smear", (0, 190, 170)),
    Cover.BLURRED: ("blurred", (30, 110, 255)),
    Cover.OBSCURED: ("obscured", (170, 230, 0)),
    Cover.UNREAD: ("unread", (0, 0, 0)),
}
_OPACITY = 0.6
_LONGEST_PX = 1024


@dataclass(frozen=True)
class Tile:
    """A picture in a gallery, and the cell in its middle."""

    id: str
    name: str
    abnormality: float | None  # None for a cell that the model does not show
    box: list[float]  # in QuPath's frame
    plane: int
    source: str  # the picture's address
    side_um: float
    outline: list[float]  # left, top, width and height, in percent of the picture
    neighbours: list[dict[str, Any]] = field(default_factory=list)  # that are decided with it
    grade: str = ""  # shown in place of `name`, if it is broader
    finding: FindingRow | None = None  # what the picture shows, in the first gallery
    is_brightened: bool = False


def review_page(
    screening: Screening, summary: Summary, findings: Sequence[FindingRow], slide: Slide
) -> str:
    """Return the page."""
    assert screening.galleries
    cells, normals = (_build_tiles(screening, g.cells, g.pictures) for g in screening.galleries)
    listed = [cell for cell in cells if (cell.abnormality or 0) >= screening.threshold]
    groups = [
        (name, members)
        for name in reversed(screening.model.classes)
        if (members := [cell for cell in listed if cell.name == name])
    ]
    finding_tiles = _build_finding_tiles(screening, findings)
    boxes = np.vstack(
        [*(row.box_level0 for row in findings), screening.galleries[0].cells.boxes_level0]
    )
    positions = (100 * geometry.centres(boxes) / screening.size).round(2).tolist()
    dots = {
        tile.id: (tile, xy) for tile, xy in zip([*finding_tiles, *cells], positions, strict=True)
    }
    picture = coverage_picture(screening.scan, screening.coverage)
    return render(
        "review.html",
        name=summary.slide,
        summary=summary,
        groups=groups,
        doubtful=[cell for cell in cells if cell not in listed],
        normals=normals,
        finding_rows=arrange_finding_rows(finding_tiles, summary),
        dots=list(dots.values())[::-1],
        overview=simplejpeg.encode_jpeg(picture, 80, colorsubsampling="420"),
        legend=legend(screening.quality),
        colours=(colours := class_colours(screening.model)),
        slide={
            "key": screening.fingerprint,
            # 0.2.0 stored decisions under the fingerprint of a slide's first file alone.
            "earlierKey": fingerprint(slide.files[0]) if slide.area is None else None,
            "sameCellIou": SAME_CELL_ACROSS_RUNS_IOU,
            "stem": screening.path.stem,
            "colours": colours,
        },
    )


def _build_tiles(
    screening: Screening, cells: Detections, pictures: Sequence[CellPicture]
) -> list[Tile]:
    columns = (screening.ids(cells), assign_grades(cells, screening.model), pictures)
    return [
        Tile(
            cell_id,
            str(cells.classes[k]),
            float(cells.abnormality[k]),
            screening.frame.to_qupath(cells.boxes_level0[k]).tolist(),
            int(cells.planes[k]),
            data_uri(picture.jpeg),
            picture.side_um,
            picture.outline,
            grade=grade,
            is_brightened=picture.is_brightened,
        )
        for k, (cell_id, grade, picture) in enumerate(zip(*columns, strict=True))
    ]


def _build_finding_tiles(screening: Screening, rows: Sequence[FindingRow]) -> list[Tile]:
    """A cluster's tile stands for its lead cell, and outlines that cell."""
    assert screening.first_gallery
    tiles, columns = [], (screening.first_gallery.findings, screening.finding_pictures, rows)
    for index, (finding, picture, row) in enumerate(zip(*columns, strict=True)):
        if finding.lead_index is None:
            box = screening.frame.to_qupath(finding.box_level0).tolist()
            tile = build_group_tile(index, box, data_uri(picture.jpeg), picture.side_um)
        else:
            lead = screening.candidates[finding.lead_index : finding.lead_index + 1]
            outline = outline_percent(lead.boxes_level0[0], finding.box_level0, screening.scale)
            (tile,) = _build_tiles(screening, lead, [replace(picture, outline=outline)])
        tiles.append(replace(tile, finding=row, is_brightened=picture.is_brightened))
    return tiles


def build_group_tile(index: int, box_qupath: list[float], source: str, side_um: float) -> Tile:
    """Return the tile of the crowded group that is finding `index`. It stands for no one cell."""
    return Tile(f"group-{index}", "", None, box_qupath, 0, source, side_um, [])


def arrange_finding_rows(
    tiles: Sequence[Tile], summary: Summary
) -> list[tuple[str, str, list[Tile]]]:
    """Return the title, subtitle and tiles of each row of the first gallery that has any."""
    return [
        (title, f"{len(row)} of {(summary.findings or {}).get(category, len(row)):,}", row)
        for category, title in ROW_TITLES.items()
        if (row := [tile for tile in tiles if tile.finding and tile.finding.category == category])
    ]


def coverage_picture(scan: Scan, coverage: Coverage) -> Pixels:
    """Return the slide in small, tinted where its cells were not seen well."""
    height, width = scan.overview.shape[:2]
    zoom = min(_LONGEST_PX / max(width, height), 1)
    picture = shrink(scan.overview, max(round(width * zoom), 1), max(round(height * zoom), 1))
    rows, columns = (
        ((np.arange(count) + 0.5) * side / count / PATCH_PX).astype(int)
        for count, side in zip(picture.shape[:2], scan.grid.size[::-1], strict=True)
    )
    labels = coverage.labels[rows][:, columns]
    for kind, (_, colour) in _KINDS.items():
        if colour and (mask := labels == kind).any():
            tint = np.column_stack([np.eye(3) * (1 - _OPACITY), np.multiply(colour, _OPACITY)])
            cv2.copyTo(cv2.transform(picture, tint), np.ascontiguousarray(mask, np.uint8), picture)
    return picture


def legend(quality: Quality) -> list[tuple[str, Colour | None, float]]:
    """Return the words, tint and mm² of each kind that the slide has."""
    areas = quality.coverage_mm2  # 0.2.0 stored none
    return [(*_KINDS[kind], mm2) for kind in Cover if (mm2 := areas.get(kind.name.lower()))]
