"""The slides of a results folder, and where the review of each stands."""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from cervscan.common.errors import CervscanError
from cervscan.results import cases, reviews
from cervscan.results.cut_offs import CutOffs
from cervscan.results.entries import Entry, read_entry
from cervscan.results.load import read_entries
from cervscan.results.review_log import ReviewedSlide, ReviewLog
from cervscan.results.summary import Summary
from cervscan.results.worklist import INDEX, ranked

PENDING, IN_REVIEW, SIGNED, DISPUTED = "pending", "in-review", "signed", "disagreement"
_OPEN_SECONDS = 90  # an open page reports more often than this


class NoSuchSlide(CervscanError):
    """An address names no row of the worklist."""


@dataclass(frozen=True)
class Row:
    """A row of the worklist."""

    folder: str
    summary: Summary
    key: str  # under which its reviews are filed

    @classmethod
    def of(cls, entry: Entry) -> Row:
        """Return an entry's row."""
        return cls(entry.folder, entry.summary, reviews.slide_key(entry))

    @cached_property
    def id(self) -> str:
        """Its name in addresses, which are never turned into paths."""
        return hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:16]

    @property
    def link(self) -> str:
        """Its page."""
        return f"/slide/{self.id}"

    @cached_property
    def result(self) -> str:
        """What tells this screening of the slide from any other."""
        summary = self.summary
        made = (self.key, summary.finished, summary.model, summary.engine, summary.settings)
        return hashlib.sha256(repr(made).encode()).hexdigest()[:16]

    @property
    def model_sha256(self) -> str | None:
        """The model that screened it, unless it failed."""
        return self.summary.model.sha256 if self.summary.model else None

    @property
    def reviewed(self) -> ReviewedSlide:
        """The slide, for the log."""
        return ReviewedSlide(self.key, self.summary.slide, self.folder, self.summary.source.path)


class State(NamedTuple):
    """Where a row's review stands."""

    name: str
    detail: str
    link: str


class Catalogue:
    """Holds the worklist in memory. `refresh` reads it again if a screening run has changed it."""

    def __init__(self, root: Path) -> None:
        self.root, self.log = root, ReviewLog(root)
        self.rows: dict[str, Row] = {}  # by id, most urgent first
        self.cases, self.cut_offs, self.version = cases.Cases(), CutOffs(), ""
        self._keys: dict[str, str] = {}
        self._open: dict[str, tuple[str, float]] = {}  # by reviewer: which slide, and when
        self._choosing = threading.Lock()
        self.refresh()
        self.log.create()

    def refresh(self) -> None:
        """Read the folder again, if its worklist has been written since."""
        version = "none"
        with suppress(OSError):
            version = str((self.root / INDEX).stat().st_mtime_ns)
        if version == self.version:
            return
        entries = read_entries(self.root)
        by_folder = {entry.folder: Row.of(entry) for entry in entries}
        self._keys = reviews.renewed_keys(self.root, entries, self.log.slides())
        self.cases, self.cut_offs = cases.Cases.load(self.root), CutOffs.load(self.root)
        self.rows = {(row := by_folder[folder]).id: row for folder, _ in ranked(entries)}
        self.rendered_rows: dict[tuple[object, ...], str] = {}  # the page keeps its rows here
        self.version = version

    def follow(self, stop: threading.Event, notify: Callable[[str], None]) -> None:
        """Keep refreshing. A long list is read less often, so that tiles stay quick."""
        seconds, said = 0.0, ""
        while not stop.wait(max(1, 5 * seconds)):
            started = time.monotonic()
            try:
                self.refresh()
            except (CervscanError, OSError) as error:
                if said != str(error):
                    notify(said := str(error))
            seconds = time.monotonic() - started

    def row(self, identity: str) -> Row:
        """Return a row as it is on the disk now."""
        listed = self.rows.get(identity)
        if entry := listed and read_entry(self.root, listed.folder):
            return Row.of(entry)
        raise NoSuchSlide("That slide is not in this results folder. Go back to the worklist.")

    def keys(self, row: Row) -> list[str]:
        """Return all that a row's reviews may be filed under."""
        return [row.key, *(old for old, new in self._keys.items() if old != new == row.key)]

    def conclusions(self) -> dict[str, reviews.Conclusion]:
        """Return the conclusion on each signed slide, by key."""
        return reviews.conclusions(self.log.sign_outs(), self._keys)

    def mark_open(self, reviewer: str, row: Row | None) -> None:
        """Note which slide a reviewer is looking at."""
        self._open[reviewer] = (row.key if row else "", time.monotonic())

    def open_by(self) -> dict[str, str]:
        """Return who is looking at each open slide."""
        since = time.monotonic() - _OPEN_SECONDS
        return {key: reviewer for reviewer, (key, at) in list(self._open.items()) if at > since}

    def states(self, rows: list[Row]) -> dict[str, State]:
        """Return the state of some rows, by folder."""
        concluded, open_by = self.conclusions(), self.open_by()
        begun = {self._keys.get(each.slide, each.slide) for each in self.log.slides()}
        states = {}
        for row in rows:
            if conclusion := concluded.get(row.key):
                name = DISPUTED if conclusion.is_disputed else SIGNED
                detail = reviews.opinions_text(conclusion)
                if conclusion.history[-1].result != row.result:
                    detail += "; screened again since"
            else:
                name = IN_REVIEW if row.key in begun or row.key in open_by else PENDING
                detail = open_by.get(row.key, "")
            states[row.folder] = State(name, detail, row.link)
        return states

    def next_after(self, current: Row | None, reviewer: str) -> Row | None:
        """Return the next slide down the list that is not signed and that nobody has open.

        Slides that a cut-off marks come before the others. The slide counts as open from now, so
        that two reviewers are never sent to the same one.
        """
        rows = list(self.rows.values())
        start = list(self.rows).index(current.id) + 1 if current and current.id in self.rows else 0
        concluded, rows = self.conclusions(), rows[start:] + rows[:start]
        rows = [*compress(rows, self.cut_offs.marks(row.summary for row in rows)), *rows]
        with self._choosing:
            taken = {key for key, name in self.open_by().items() if name != reviewer}
            taken |= {*concluded, current.key if current else ""}
            free = (row for row in rows if row.key not in taken)
            self.mark_open(reviewer, row := next(free, None))
        return row
