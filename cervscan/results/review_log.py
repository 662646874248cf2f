"""reviews.sqlite: every cell decision and sign-out, in a log that only grows."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from cervscan.common.errors import CervscanError

DATABASE = "reviews.sqlite"
FORMAT_VERSION = 1
_APPLICATION_ID = 0x43525653  # "CRVS"
_BUSY_SECONDS = 5


class ReviewedSlide(NamedTuple):
    """A slide, as it was known when it was first reviewed."""

    slide: str  # its fingerprint
    name: str
    folder: str
    path: str


class Decision(NamedTuple):
    """What a reviewer called a cell. The box is in QuPath's frame."""

    slide: str
    cell: str  # stays the same when the slide is screened again
    name: str | None  # None withdraws this reviewer's earlier decision
    x_min: float
    y_min: float
    x_max: float
    y_max: float
    plane: int
    reviewer: str
    at: str
    result: str  # which screening was on the screen
    model: str | None  # its SHA-256
    model_class: str | None  # None if the model did not show this cell
    model_abnormality: float | None

    @property
    def box(self) -> tuple[float, float, float, float]:
        """As xyxy."""
        return self.x_min, self.y_min, self.x_max, self.y_max


class SignOut(NamedTuple):
    """A reviewer's conclusion on a slide."""

    slide: str
    adequacy: str
    category: str  # empty if the slide is unsatisfactory
    comment: str
    settles: int  # 1 if it takes the place of the other reviewers' conclusions
    reviewer: str
    at: str
    result: str
    model: str | None
    model_status: str
    model_priority: float | None
    model_counts: str  # JSON


_TABLES: dict[str, type[ReviewedSlide | Decision | SignOut]] = {
    "slides": ReviewedSlide,
    "decisions": Decision,
    "sign_outs": SignOut,
}


class LogError(CervscanError):
    """The log cannot be read or written."""


class ReviewLog:
    """An entry is on the disk when `add` returns. Reading a folder with no log writes nothing."""

    def __init__(self, root: Path) -> None:
        self.path, self._writing = root / DATABASE, threading.Lock()

    def create(self) -> None:
        """Make the log if there is none."""
        with self._open("rwc") as database:
            database.execute("BEGIN IMMEDIATE")
            if database.execute("PRAGMA user_version").fetchone()[0]:
                return
            for table, entry in _TABLES.items():
                columns = ", ".join(entry._fields)
                database.execute(f"CREATE TABLE {table} (number INTEGER PRIMARY KEY, {columns})")
                unique = "UNIQUE" * (entry is ReviewedSlide)
                database.execute(f"CREATE {unique} INDEX {table}_by_slide ON {table} (slide)")
                for verb in ("UPDATE", "DELETE"):
                    database.execute(
                        f"CREATE TRIGGER no_{verb.lower()}_of_{table} BEFORE {verb} ON {table} "
                        "BEGIN SELECT RAISE(ABORT, 'the log only grows'); END"
                    )
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def add(self, slide: ReviewedSlide, entries: Sequence[Decision | SignOut]) -> None:
        """Store all of some entries on one slide, or none of them."""
        tables = {entry: table for table, entry in _TABLES.items()}
        with self._writing, self._open("rw") as database:
            for entry in (slide, *entries):
                # SQLite takes only whole UTF-8, which a file's name need not be.
                values = [
                    each.encode(errors="replace").decode() if isinstance(each, str) else each
                    for each in entry
                ]
                database.execute(
                    f"INSERT {'OR IGNORE' * (entry is slide)} INTO {tables[type(entry)]} "
                    f"VALUES (NULL{', ?' * len(values)})",
                    values,
                )

    def slides(self) -> list[ReviewedSlide]:
        """Return the slides that have any entry."""
        return list(map(ReviewedSlide._make, self._select("slides")))

    def decisions(self, slides: Sequence[str]) -> list[Decision]:
        """Return some slides' decisions, oldest first."""
        return list(map(Decision._make, self._select("decisions", slides)))

    def sign_outs(self, slides: Sequence[str] | None = None) -> list[SignOut]:
        """Return the sign-outs of some slides or of all, oldest first."""
        return list(map(SignOut._make, self._select("sign_outs", slides)))

    def _select(self, table: str, slides: Sequence[str] | None = None) -> list[Sequence[object]]:
        if not self.path.exists():
            return []
        where = "" if slides is None else f"WHERE slide IN ({', '.join('?' * len(slides))})"
        with self._open("rw") as database:  # SQLite opens a write-protected file for reading
            query = f"SELECT * FROM {table} {where} ORDER BY number"
            return [row[1:] for row in database.execute(query, slides or ())]

    @contextmanager
    def _open(self, mode: str) -> Iterator[sqlite3.Connection]:
        """Run one transaction.

        The rollback journal keeps the log in one file and, unlike WAL, works on a network share.
        """
        try:
            location = self.path.absolute().as_uri().removeprefix("file:")
            # SQLite wants a Windows share's host as part of the path.
            address = f"file:{'' if location.startswith('///') else '//'}{location}?mode={mode}"
            with (
                closing(sqlite3.connect(address, timeout=_BUSY_SECONDS, uri=True)) as database,
                database,
            ):
                database.execute("PRAGMA synchronous = EXTRA")
                if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                    raise LogError(f"{self.path}: written by a newer release. Upgrade cervscan.")
                yield database
        except sqlite3.Error as error:
            raise LogError(
                f"{self.path}: {error}. Check its permissions and the free space, and close any "
                "other program that has it open. If it is damaged, restore it from a backup."
            ) from error
