"""findings.csv: the first gallery, in order."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from cervscan.common.text import as_text, blaming, csv_text, number, read_table
from cervscan.screening.detections import BOX_COLUMNS
from cervscan.screening.grades import assign_grades
from cervscan.screening.pipeline import Screening

_HEADER = ("category", "score", "grade", "cell_count", "cell_id", *BOX_COLUMNS, "plane")


@dataclass(frozen=True)
class FindingRow:
    """One finding. A crowded group has no `grade` and no `cell_id`."""

    category: str
    score: float
    grade: str
    cell_count: int
    cell_id: str  # of its strongest listed cell
    x_min: float
    y_min: float
    x_max: float
    y_max: float
    plane: int | None  # a crowded group is pictured with all planes in focus

    @property
    def box_level0(self) -> list[float]:
        """Its box, as xyxy."""
        return [self.x_min, self.y_min, self.x_max, self.y_max]


def build_finding_rows(screening: Screening) -> list[FindingRow]:
    """Return the rows of a screening that was made with pictures."""
    assert screening.first_gallery
    rows = []
    for finding in screening.first_gallery.findings:
        grade, cell_id, plane = "", "", None
        if finding.lead_index is not None:
            lead = screening.candidates[finding.lead_index : finding.lead_index + 1]
            (grade,), (cell_id,) = assign_grades(lead, screening.model), screening.ids(lead)
            plane = int(lead.planes[0])
        x_min, y_min, x_max, y_max = finding.box_level0.tolist()
        rows.append(
            FindingRow(
                *(finding.category, float(finding.score), grade, finding.cell_count, cell_id),
                *(x_min, y_min, x_max, y_max, plane),
            )
        )
    return rows


def format_findings(rows: Sequence[FindingRow]) -> str:
    """Return the table's text."""
    cells = ((row.category, row.score, as_text(row.grade), *astuple(row)[3:]) for row in rows)
    return csv_text(_HEADER, cells)


def read_findings(path: Path) -> list[FindingRow]:
    """Read the output of `format_findings`."""
    rows = []
    for location, (category, score, grade, count, cell_id, *box, plane) in read_table(
        path, _HEADER
    ):
        with blaming(location):
            x_min, y_min, x_max, y_max = map(number, box)
            rows.append(
                FindingRow(
                    *(category, number(score), grade, int(number(count)), cell_id),
                    *(x_min, y_min, x_max, y_max, int(number(plane)) if plane else None),
                )
            )
    return rows
