"""Keeping reviewers' decisions on their cells, however often a slide is screened again."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Annotated, Any
from uuid import UUID

import msgspec
import numpy as np

from cervscan.results.review_log import Decision
from cervscan.results.reviews import DecidedCell, decided_cells
from cervscan.results.summary import now
from cervscan.review.catalogue import Catalogue
from cervscan.review.findings import Cell, Findings, boxes_of
from cervscan.screening.detections import cell_id, same_cells

Coordinate = Annotated[float, msgspec.Meta(ge=0, le=1e7)]
Box = tuple[Coordinate, Coordinate, Coordinate, Coordinate]


class Change(msgspec.Struct, frozen=True):
    """What a page sends to decide a cell. The place counts only for a cell that is new."""

    id: UUID
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=200)] | None
    box: Box  # in QuPath's frame
    plane: Annotated[int, msgspec.Meta(ge=0, le=10_000)]


class SlideDecisions:
    """The log's decisions on one slide, each placed on a cell of its present result."""

    def __init__(self, catalogue: Catalogue, findings: Findings) -> None:
        self._log, self._findings, row = catalogue.log, findings, findings.row
        self._unlisted: dict[str, Cell] = {}  # the decided cells that the result does not have
        self.cells = ChainMap(findings.cells, self._unlisted)
        self._decided: dict[str, DecidedCell] = {}  # by the id of the cell that each is on
        earlier, taken = [], set[Box]()
        for each in decided_cells(self._log.decisions(catalogue.keys(row))):
            last = each.entries[-1]
            cell = None if last.box in taken else findings.by_box.get(last.box)
            taken.add(last.box)
            if cell or last.result == row.result:
                self._place(each, cell)  # so a mark stays apart from the listed cell beside it
            else:
                earlier.append(each)
        free = [c for box, c in findings.by_box.items() if box not in taken] if earlier else []
        boxes = np.array([each.entries[-1].box for each in earlier], float).reshape(-1, 4)
        matches = same_cells(findings.frame.boxes_from_qupath(boxes), boxes_of(free))
        for each, match in zip(earlier, matches, strict=True):
            self._place(each, free[match] if match >= 0 else None)

    def unlisted(self) -> list[Cell]:
        """Return the decided cells that the result does not have."""
        return [cell for cell in self._unlisted.values() if self.is_decided(cell.id)]

    def is_decided(self, identity: str) -> bool:
        """Whether a decision on a cell stands."""
        return identity in self._decided and bool(self._decided[identity].standing)

    def for_page(self, reviewer: str) -> dict[str, dict[str, Any]]:
        """Return the standing decisions, as review.js takes them."""
        return {
            identity: {
                "name": standing[-1].name,
                "box": self.cells[identity].box,
                "boxLevel0": self.cells[identity].box_level0,
                "plane": self.cells[identity].plane,
                "by": f"{standing[-1].reviewer}, {standing[-1].at[:16].replace('T', ' ')}",
                "own": next((each.name for each in standing if each.reviewer == reviewer), None),
                "disputed": decided.is_disputed
                and "; ".join(f"{each.reviewer}: {each.name}" for each in standing),
            }
            for identity, decided in self._decided.items()
            if (standing := decided.standing)
        }

    def record(self, changes: Sequence[Change], reviewer: str) -> None:
        """Add to the log. What this object holds is then out of date."""
        row, entries = self._findings.row, []
        for change in changes:
            identity = str(change.id)
            cell = self.cells.get(identity) or self._findings.unlisted(
                identity, change.box, change.plane
            )
            logged_as = (
                self._decided[identity].entries[0].cell if identity in self._decided else identity
            )
            x_min, y_min, x_max, y_max = cell.box
            entries.append(
                Decision(
                    *(row.key, logged_as, change.name, x_min, y_min, x_max, y_max, cell.plane),
                    *(reviewer, now(), row.result, row.model_sha256),
                    *(cell.name or None, cell.abnormality),
                )
            )
        self._log.add(row.reviewed, entries)

    def _place(self, decided: DecidedCell, cell: Cell | None) -> None:
        last = decided.entries[-1]
        if cell is None:
            identity = cell_id(self._findings.row.key, self._findings.to_level0(last.box))
            cell = self._findings.unlisted(identity, last.box, last.plane)
        if cell.id not in self._findings.cells:
            self._unlisted[cell.id] = cell
        self._decided[cell.id] = decided
