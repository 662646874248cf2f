"""Signing a slide out, and conclusions.csv for the lab's system."""

import json
import threading
from collections.abc import Callable
from typing import Annotated

import msgspec

from cervscan.common.errors import CervscanError
from cervscan.common.text import as_text, csv_text
from cervscan.model import bethesda
from cervscan.results import reviews
from cervscan.results.kept_table import KeptTable
from cervscan.results.review_log import SignOut
from cervscan.results.reviews import CONCLUSIONS
from cervscan.results.summary import now
from cervscan.results.worklist import with_case_headings
from cervscan.review.catalogue import DISPUTED, SIGNED, Catalogue, Row

LONGEST_COMMENT = 10_000
_HEADER = (
    *("slide", "adequacy", "category", "comment", "reviewer", "signed_at", "state", "opinions"),
    *("sign_outs", "model_status", "model_priority", "model_sha256", "folder", "path"),
)


class Form(msgspec.Struct, frozen=True):
    """What a reviewer fills in."""

    adequacy: str
    category: str = ""
    comment: Annotated[str, msgspec.Meta(max_length=LONGEST_COMMENT)] = ""
    settles: int = 0  # how many sign-outs they saw, if theirs is to take the place of those


class SignOutDesk:
    """Takes sign-outs, and keeps conclusions.csv in step with the log."""

    def __init__(self, catalogue: Catalogue, notify: Callable[[str], None]) -> None:
        self._catalogue, self._lock = catalogue, threading.RLock()
        self._table = KeptTable(catalogue.root / CONCLUSIONS, notify)
        self.warning: str | None = None  # why the table is out of date
        self.write_table()

    def history(self, row: Row) -> list[SignOut]:
        """Return a slide's sign-outs, oldest first."""
        return self._catalogue.log.sign_outs(self._catalogue.keys(row))

    def sign(self, row: Row, form: Form, reviewer: str) -> None:
        """Store a sign-out."""
        allowed = {reviews.SATISFACTORY: bethesda.CLASSES, reviews.UNSATISFACTORY: ("",)}
        if form.category not in allowed.get(form.adequacy, ()):
            raise CervscanError("Choose Satisfactory with a category, or Unsatisfactory with none.")
        summary = row.summary
        entry = SignOut(
            *(row.key, form.adequacy, form.category, form.comment.strip(), int(form.settles > 0)),
            *(reviewer, now(), row.result, row.model_sha256),
            *(summary.status, summary.priority, json.dumps(summary.counts or {})),
        )
        with self._lock:
            if form.settles not in (0, len(self.history(row))):
                raise CervscanError("Someone has signed this slide since you opened it. Reload.")
            self._catalogue.log.add(row.reviewed, [entry])
            self.write_table()

    def table(self) -> str:
        """Return a row for each signed slide, even one whose results have been deleted."""
        catalogue = self._catalogue
        slides = {each.slide: each for each in catalogue.log.slides()}
        slides |= {row.key: row.reviewed for row in reversed(catalogue.rows.values())}
        headings, rows = catalogue.cases.headings, []
        for key, conclusion in catalogue.conclusions().items():
            slide, final = slides[key], conclusion.final
            state = DISPUTED if conclusion.is_disputed else SIGNED
            cells = [
                *(slide.name, final.adequacy, final.category, final.comment, final.reviewer),
                *(final.at, state, reviews.opinions_text(conclusion), len(conclusion.history)),
                *(final.model_status, final.model_priority, final.model, slide.folder, slide.path),
                *catalogue.cases.cells(slide.name, headings),
            ]
            rows.append([as_text(each) if isinstance(each, str) else each for each in cells])
        return csv_text(with_case_headings(_HEADER, headings), rows)

    def write_table(self) -> None:
        """Write conclusions.csv. If that fails, the log still has everything."""
        with self._lock:
            try:
                self.warning = self._table.write(self.table())
            except OSError as error:
                self.warning = f"{CONCLUSIONS} is out of date: {error.strerror}."
