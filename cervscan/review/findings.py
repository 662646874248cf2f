"""The cells of one stored result, as the station's galleries show them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats
from cervscan.common.errors import CervscanError
from cervscan.datasets.labelled import POINT_BOX_UM
from cervscan.results.findings_table import FindingRow, read_findings
from cervscan.results.load import Result
from cervscan.results.review_page import Tile, build_group_tile
from cervscan.results.stored_gallery import StoredCell, StoredGallery
from cervscan.results.summary import FINDINGS, REVIEW
from cervscan.review.catalogue import Row
from cervscan.screening import gallery
from cervscan.screening.detections import cell_id
from cervscan.screening.grades import assign_grades
from cervscan.screening.priority import evidence
from cervscan.slides.frame import Frame
from cervscan.slides.scale import Scale

LISTED, DOUBTFUL, NORMAL, MARKED = "listed", "doubtful", "normal", "marked"
_SAME_NUCLEUS_UM = 4


@dataclass(frozen=True, slots=True)
class Cell:
    """A cell that can be decided."""

    id: str
    kind: str
    name: str  # the model's call
    abnormality: float | None
    box_level0: list[float]
    box: list[float]  # in QuPath's frame
    plane: int
    grade: str = ""


class Findings:
    """Every listed cell, strongest evidence first, and then the static page's other cells."""

    def __init__(self, root: Path, row: Row) -> None:
        self.row, result = row, Result.of(root / row.folder, row.summary)
        source = row.summary.source
        self.frame = Frame(source.to_qupath) if source.to_qupath else Frame()
        self.scale = result.scale or Scale(1, 1, "")
        self.cells: dict[str, Cell] = {}
        self.pictures: dict[str, bytes] = {}
        self.coverage_map = b""
        self.first_gallery: list[Tile] = []
        if result.model is None:
            return
        found, ids = result.detections, result.ids()
        order = np.argsort(-evidence(found, result.model), kind="stable")
        order = order[found.abnormality[order] >= (result.threshold or 0)]
        listed = found[order]
        columns = (
            listed.classes,
            listed.abnormality,
            listed.boxes_level0,
            self.frame.to_qupath(listed.boxes_level0),
            listed.planes,
            np.array(assign_grades(listed, result.model)),
        )
        for k, *values in zip(order, *(column.tolist() for column in columns), strict=True):
            self.cells[ids[k]] = Cell(ids[k], LISTED, *values)
        stored = StoredGallery(result.folder / REVIEW)
        self.coverage_map = stored.coverage_map
        for each in stored.cells:
            kind, box = NORMAL if each.is_normal else DOUBTFUL, each.box_qupath
            cell = Cell(
                each.id, kind, each.name, each.abnormality, self.to_level0(box), box, each.plane
            )
            self.cells.setdefault(each.id, cell)
            self.pictures[each.id] = each.jpeg
        if FINDINGS in row.summary.files:
            rows = read_findings(result.folder / FINDINGS)
            if [r.cell_id for r in rows] != [
                cell.id if cell.name else "" for cell in stored.findings
            ]:
                raise CervscanError(
                    f"{result.folder / FINDINGS}: it has been edited. Screen the slide again."
                )
            self.first_gallery = [
                self._build_finding_tile(index, *pair)
                for index, pair in enumerate(zip(rows, stored.findings, strict=True))
            ]

    @cached_property
    def by_box(self) -> dict[tuple[float, ...], Cell]:
        """Its cells by their boxes in QuPath's frame."""
        return {tuple(cell.box): cell for cell in self.cells.values()}

    def of_kind(self, kind: str) -> list[Cell]:
        """Return some cells, in order."""
        return [cell for cell in self.cells.values() if cell.kind == kind]

    def to_level0(self, box_qupath: Sequence[float]) -> list[float]:
        """Move a box from QuPath's frame to the slide's own."""
        return list(self.frame.boxes_from_qupath(np.array([box_qupath], float))[0].tolist())

    def unlisted(self, identity: str, box_qupath: Sequence[float], plane: int) -> Cell:
        """Return a cell that this result does not have."""
        return Cell(identity, MARKED, "", None, self.to_level0(box_qupath), list(box_qupath), plane)

    def mark(self, point_level0: Floats, plane: int, others: Sequence[Cell]) -> Cell:
        """Return the cell that a reviewer points at: one of `others`, or else a new one."""
        mpp = np.array([self.scale.x, self.scale.y])
        distances = np.hypot(*((geometry.centres(boxes_of(others)) - point_level0) * mpp).T)
        if distances.min(initial=np.inf) <= _SAME_NUCLEUS_UM:
            return others[int(distances.argmin())]
        box = geometry.around(point_level0, POINT_BOX_UM / mpp)
        box = geometry.clip(box, self.row.summary.source.size or (0, 0)).round(1)
        identity = cell_id(self.row.key, box.tolist())
        return self.unlisted(identity, self.frame.to_qupath(box).tolist(), plane)

    def groups(self, cells: Sequence[Cell], together: bool) -> list[list[Cell]]:
        """Return the cells of each tile. With `together`, neighbours in one plane share one."""
        if not together:
            return [[cell] for cell in cells]
        leaders = gallery.group_neighbours(boxes_of(cells), self.scale).tolist()
        groups = defaultdict(list)
        for cell, leader in zip(cells, leaders, strict=True):
            groups[leader, cell.plane].append(cell)
        return [
            part
            for (leader, _), group in groups.items()
            for part in ([group] if group[0] is cells[leader] else [[cell] for cell in group])
        ]

    def tile(self, group: Sequence[Cell]) -> Tile:
        """Return the tile of some cells, with the first in its middle.

        They share one outline, as a box for each would hide their nuclei.
        """
        boxes = boxes_of(group)
        around = np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
        first, pictured = group[0], np.array(group[0].box_level0)
        return Tile(
            *(first.id, first.name, first.abnormality, first.box, first.plane),
            self._format_picture_url(first.id, first.box_level0, first.plane),
            gallery.picture_side_um(pictured, self.scale),
            gallery.outline_percent(around, pictured, self.scale),
            [{"id": c.id, "name": c.name, "box": c.box, "plane": c.plane} for c in group[1:]],
            first.grade,
        )

    def _build_finding_tile(self, index: int, row: FindingRow, stored: StoredCell) -> Tile:
        self.pictures[key := f"finding-{index}"] = stored.jpeg
        pictured, url = np.array(row.box_level0), self._format_picture_url(key, row.box_level0, 0)
        side_um = gallery.picture_side_um(pictured, self.scale)
        if lead := self.cells.get(row.cell_id):
            outline = gallery.outline_percent(np.array(lead.box_level0), pictured, self.scale)
            tile = replace(self.tile([lead]), source=url, side_um=side_um, outline=outline)
        else:
            tile = build_group_tile(index, stored.box_qupath, url, side_um)
        return replace(tile, finding=row, is_brightened=stored.is_brightened)

    def _format_picture_url(self, key: str, box_level0: Sequence[float], plane: int) -> str:
        box = ",".join(map(str, box_level0))
        return f"{self.row.link}/picture?result={self.row.result}&id={key}&box={box}&plane={plane}"


def boxes_of(cells: Sequence[Cell]) -> Floats:
    """Return some cells' boxes in level-0 pixels."""
    return np.array([cell.box_level0 for cell in cells], float).reshape(-1, 4)
