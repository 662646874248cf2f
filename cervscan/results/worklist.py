"""worklist.csv and index.html: every slide of a results folder, most urgent first."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from cervscan.common.errors import CervscanError
from cervscan.common.files import write_atomically
from cervscan.common.text import as_text, csv_text
from cervscan.results.cases import Cases
from cervscan.results.cut_offs import CutOffs
from cervscan.results.entries import Entry
from cervscan.results.kept_table import KeptTable
from cervscan.results.model_fit import format_misfit_warning
from cervscan.results.pages import render
from cervscan.results.summary import Summary

WORKLIST = "worklist.csv"
INDEX = "index.html"
_REPLACED = "its path has since held another slide"

Row = tuple[str, Summary]  # a folder, and what it holds


def ranked(entries: Iterable[Entry]) -> list[Row]:
    """Order rows by priority. A failed slide has none, and comes last."""
    return sorted(
        ((entry.folder, entry.summary) for entry in entries),
        key=lambda row: (row[1].priority is None, -(row[1].priority or 0), row[0]),
    )


def reason(summary: Summary) -> str:
    """Return a row's reason."""
    return "; ".join(filter(None, (_REPLACED * summary.source.replaced, summary.reason)))


def render_row(macro: Callable[..., str], *values: object) -> Markup:
    """Return a row with no space between its cells, which would double a browser's work."""
    return Markup(re.sub(r">\s+<(?=td|/tr)", "><", macro(*values)))


def page_values(rows: Sequence[Row], cases: Cases, cut_offs: CutOffs) -> dict[str, Any]:
    """Return what the worklist's page shows."""
    models = {each.model.sha256: each.model for _, each in rows if each.model}
    thresholds = sorted({each.settings.threshold or 0 for _, each in rows if each.settings})
    warnings = {}
    if len(models) > 1:
        warnings["models"] = (
            f"These slides were screened with {len(models)} different model files, so their "
            "priorities may not be comparable."
        )
    if len(thresholds) > 1:
        warnings["thresholds"] = (
            f"These slides were screened at different thresholds ({thresholds[0]:g} to "
            f"{thresholds[-1]:g}), so their counts of cells are not comparable."
        )
    return {
        "rows": rows,
        "rendered": render_row,
        "reason": reason,
        "classes": list(dict.fromkeys(name for _, each in rows for name in each.counts or ())),
        "models": list(models.values()),
        "warnings": warnings,
        "misfit": format_misfit_warning((summary for _, summary in rows), "RESULTS"),
        "marks": cut_offs.marks(each for _, each in rows),
        "cut_offs": list(dict.fromkeys(filter(None, (cut_offs.of(each) for _, each in rows)))),
        "cases": cases,
        "headings": cases.headings,
        "unmatched": cases.unmatched(each.slide for _, each in rows),
    }


def with_case_headings(header: Sequence[str], headings: Sequence[str]) -> list[str]:
    """Return a table's header, followed by the lab's headings. Those never repeat one of ours."""
    return [*header, *(as_text(f"case {h}" if h.lower() in header else h) for h in headings)]


class Worklist:
    """Writes both files."""

    def __init__(self, root: Path, notify: Callable[[str], None]) -> None:
        self._root, self._notify, self._said = root, notify, set[str]()
        self._classes: Sequence[str] = ()  # as last written
        self._cases, self._cut_offs = Cases(), CutOffs()
        self._table = KeptTable(root / WORKLIST, notify)

    def check_ownership(self) -> None:
        """Refuse a folder in which either file is someone else's."""
        signs = {INDEX: b'name="generator" content="cervscan"', WORKLIST: b"slide,status,reason,"}
        # A worklist saved again from a spreadsheet is still ours, if the page beside it is.
        for name, sign in signs.items():
            if (path := self._root / name).exists():
                if sign in path.read_bytes()[:1024]:
                    return
                raise CervscanError(
                    f"{path}: cervscan did not write it, and will not replace it. Use another -o."
                )

    def write(self, entries: Sequence[Entry]) -> None:
        """List a folder's rows."""
        rows, cases = ranked(entries), Cases.load(self._root)
        self._cases, self._cut_offs = cases, CutOffs.update(self._root)
        values = page_values(rows, cases, self._cut_offs)
        self._classes = values["classes"]
        write_atomically(self._root / INDEX, render("index.html", **values))
        header, records = _tabulate(rows, values["classes"], values["marks"], cases)
        escaped = ([as_text(v) if isinstance(v, str) else v for v in record] for record in records)
        locked = self._table.write(csv_text(header, escaped))
        for topic, warning in (values["warnings"] | {"locked": locked}).items():
            if warning:
                self._say_once(topic, warning)

    def build_record(self, entry: Entry) -> dict[str, object]:
        """Return one row by column, with the cases and cut-offs of the last `write`."""
        self._classes = list(dict.fromkeys([*self._classes, *(entry.summary.counts or ())]))
        marks = self._cut_offs.marks([entry.summary])
        header, (record,) = _tabulate(ranked([entry]), self._classes, marks, self._cases)
        return dict(zip(header, record, strict=True))

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._notify(text)


def _tabulate(
    rows: Sequence[Row], classes: Sequence[str], marks: Sequence[str], cases: Cases
) -> tuple[list[str], Iterable[list[object]]]:
    header = ["slide", "status", "reason", "priority", "abnormal_cells"]
    header += [f"count_{name}" for name in classes]
    header += ["cell_count", "blurred_share", "unread_mm2", "folder", "path"]
    header += ["screened_at", "threshold"] + ["triage"] * bool(marks)
    headings = cases.headings

    def cells(index: int, folder: str, summary: Summary) -> list[object]:
        counts, quality = summary.counts or {}, summary.quality
        measures = quality and (quality.cell_count, quality.blurred_share, quality.unread_mm2)
        return [
            *(summary.slide, summary.status, reason(summary), summary.priority),
            *(sum(counts.values()) if counts else None, *map(counts.get, classes)),
            *(measures or (None,) * 3),
            *(folder, summary.source.path, summary.finished),
            summary.settings and summary.settings.threshold,
            *marks[index : index + 1],
            *cases.cells(summary.slide, headings),
        ]

    return with_case_headings(header, headings), (cells(k, *row) for k, row in enumerate(rows))
