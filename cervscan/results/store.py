"""Writing a results folder. A result belongs to a slide's content, and none is ever destroyed."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self

import filelock
from msgspec.structs import replace as updated

from cervscan.common.files import PARTIAL_SUFFIX, write_atomically
from cervscan.results import history
from cervscan.results.cases import Cases, CaseTable
from cervscan.results.entries import (
    CLAIM_VERSION,
    LOCK,
    SUPERSEDED,
    Claim,
    Entry,
    earlier,
    survey,
    whole_summary,
)
from cervscan.results.pages import placed_review_page, renamed_review_page
from cervscan.results.summary import (
    REVIEW,
    SUMMARY,
    Report,
    Summary,
    area_name,
    now,
    record_text,
)
from cervscan.results.worklist import Worklist
from cervscan.slides.discovery import CLAIM
from cervscan.slides.files import Identity, identify, locate

_WORKLIST_SECONDS = 5
_LONGEST_NAME_BYTES = 240  # leaves room for " (2)" within the 255 that file systems allow


@dataclass(frozen=True)
class Subject:
    """A slide as a run finds it."""

    path: str
    name: str  # its path below the folder that was given
    identity: Identity | None  # None if its files cannot be read
    region: str | None = None  # a digest of the region to screen

    @classmethod
    def at(cls, path: Path, name: str, region: str | None = None) -> Subject:
        """Identify the slide at a path."""
        return cls(str(locate(path)), name, identify(path), region)

    @property
    def content(self) -> str | None:
        """Its fingerprint."""
        return self.identity and self.identity.fingerprint


class Store:
    """Holds the folder's lock while in use, and keeps its worklist up to date.

    A slide's summary is written last and moved away first, so it vouches for the files beside it.
    `notify` is told what a person should know, such as that an edited file was set aside.
    """

    def __init__(self, root: Path, notify: Callable[[str], None] = lambda text: None) -> None:
        self.root, self._notify = root, notify
        self._by_path: dict[str, list[Entry]] = defaultdict(list)
        self._copies: list[Entry] = []
        self._lock = filelock.FileLock(root / LOCK)
        self._worklist, self._list_at = Worklist(root, notify), 0.0

    def __enter__(self) -> Self:
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            self._notify(f"Waiting for another run to finish with {self.root}.")
            self._lock.acquire()
        try:
            self._worklist.check_ownership()
            for entry in survey(self.root, tidy=True):
                (self._copies if entry.is_copy else self._by_path[entry.claim.path]).append(entry)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.write_worklist()
        finally:
            self._lock.release()

    def admit(self, subjects: Sequence[Subject]) -> None:
        """Recognise the slides of a run. The results of one that was moved or renamed follow it."""
        for parent in {str(parent) for each in subjects for parent in Path(each.path).parents}:
            for entry in list(self._by_path.get(parent, ())):
                self._drop(entry)  # the row of a folder that was empty or could not be listed
        for subject in subjects:
            first_file = subject.identity and subject.identity.of_first_file
            for claim in (entry.claim for entry in self._by_path.get(subject.path, ())):
                if claim.format_version == 1 and claim.content == first_file:
                    claim.content = subject.content  # format 1 knew a slide by its first file
        paths = defaultdict(set)
        for entry in self._entries():
            paths[entry.claim.content].add(entry.claim.path)
        held = {subject.path: subject.content for subject in subjects}
        for subject in subjects:
            if subject.content is None or subject.path in paths[subject.content]:
                continue
            for path in sorted(paths[subject.content]):
                if (held.get(path) or Subject.at(Path(path), "").content) != subject.content:
                    self._follow(path, subject)
                    paths[subject.content].remove(path)
                    break

    def add_cases(self, table: CaseTable, subjects: Iterable[Subject]) -> dict[str, list[str]]:
        """Keep a lab's columns for the slides here and those to come. Returns what is unmatched."""
        names = [*(each.claim.slide for each in self._entries()), *(each.name for each in subjects)]
        return Cases.load(self.root).add(table, names, self.root).unmatched(names)

    def entries(self, subject: Subject) -> list[Entry]:
        """Return a slide's rows: its own, or else those of the file that had its path before."""
        here = [each for each in self._by_path[subject.path] if each.claim.region == subject.region]
        own = [each for each in here if each.claim.content == subject.content]
        before = [each for each in here if not (each.stored and each.stored.source.replaced)]
        return sorted(own or before, key=lambda each: each.claim.area or 0)

    def is_done(self, entry: Entry, subject: Subject, fits: Callable[[Summary], bool]) -> bool:
        """Whether a row holds a whole result for this slide, of which `fits` approves."""
        stored = entry.stored
        if not (stored and entry.has_result and entry.claim.content == subject.content):
            return False
        return fits(stored) and not history.edited_files(self.root / entry.folder, stored, False)

    def keep(self, entry: Entry, subject: Subject) -> None:
        """Let a result that is already done stand."""
        if entry.claim.unfinished or entry.summary.source.replaced:
            self._set_replaced(entry, False)
            self._write_claim(entry, unfinished=False)
        self._release_path(subject)

    def begin(self, subject: Subject, entries: Sequence[Entry]) -> None:
        """Mark rows as unfinished until their slide is done, however the run ends."""
        for entry in entries or [self._create(subject, None)]:
            if not entry.claim.unfinished:
                self._write_claim(entry, unfinished=True)

    def finish(self, subject: Subject, report: Report, run_key: str | None = None) -> Entry:
        """Store a result. Any earlier one of the slide is set aside."""
        entry = self._own_entry(subject, report.summary.source.area, report.area_count)
        files = report.files | {REVIEW: placed_review_page(report.files[REVIEW], entry.folder)}
        sizes = {name: len(content) for name, content in files.items()}
        digests = {name: history.digest(content) for name, content in files.items()}
        summary = updated(report.summary, run_key=run_key, files=sizes, sha256=digests)
        self._replace(entry, summary, files)
        self._release_path(subject)
        return entry

    def fail(
        self, subject: Subject, reason: str, area: int | None = None, area_count: int = 1
    ) -> list[Entry]:
        """Store the failure of one area, or of a whole file.

        A file that cannot be read may be a damaged copy of the slide that had its path before. So
        that slide's row fails too, until the path holds a slide that can be screened.
        """
        entries = [self._own_entry(subject, area, area_count)] if area else self.entries(subject)
        for entry in (entries := entries or [self._create(subject, None)]):
            claim, directory = entry.claim, self.root / entry.folder
            if entry.has_result:
                claim.displaced = claim.content != subject.content
            kept = entry.stored if entry.has_result else Summary.read(directory / SUPERSEDED)
            if kept is None:
                claim.content = subject.content
            summary = Summary.failure(claim.slide, claim.path, reason + earlier(kept), now())
            self._replace(entry, summary, {})
        return entries

    def build_record(self, entry: Entry) -> dict[str, object]:
        """Return a row of the worklist by column."""
        return self._worklist.build_record(entry)

    def write_worklist(self) -> None:
        """Write worklist.csv and index.html."""
        started, entries = time.monotonic(), self._entries()
        if self._copies:
            slides = {each.claim.subject for each in entries}
            entries += [each for each in self._copies if each.claim.subject not in slides]
        self._worklist.write(entries)
        # A long list is written less often, so that it never takes a growing share of the run.
        self._list_at = started + max(_WORKLIST_SECONDS, 100 * (time.monotonic() - started))

    def _entries(self) -> list[Entry]:
        return [entry for entries in self._by_path.values() for entry in entries]

    def _own_entry(self, subject: Subject, area: int | None, area_count: int) -> Entry:
        """Return an area's row, having made sure that each area of the file has one."""
        own = {}
        for entry in self.entries(subject):
            if not self._holds_any_result(entry) and not (area and entry.claim.area):
                if area or entry.claim.area:
                    self._drop(entry)
                    continue
                entry.claim.content = subject.content
            if entry.claim.content == subject.content:
                own[entry.claim.area] = entry
        if area and None in own and 1 not in own:  # it was screened as one before
            own[1] = own.pop(None)
            self._write_claim(own[1], area=1, slide=area_name(subject.name, 1))
        for number in range(1, area_count + 1) if area else [None]:
            own[number] = own.get(number) or self._create(subject, number)
        return own[area]

    def _replace(self, entry: Entry, summary: Summary, files: dict[str, bytes]) -> None:
        directory = self.root / entry.folder
        if not entry.claim.unfinished or entry.claim.displaced:
            self._write_claim(entry, unfinished=True)
        entry.stored = None
        try:
            for copy in history.supersede(directory):
                self._notify(f"{copy} keeps a file that had been edited.")
        except PermissionError as error:  # on Windows, a file that is open cannot be moved
            self._notify(f"{error.filename}: cannot be moved. Close it, and run again.")
            return
        for name, content in files.items():
            write_atomically(directory / name, content)
        self._write_summary(entry, summary)
        self._write_claim(entry, unfinished=False, displaced=entry.claim.displaced and not files)
        if time.monotonic() > self._list_at:
            self.write_worklist()

    def _release_path(self, subject: Subject) -> None:
        """A path's earlier slides get their rows back, once the new one has a row of its own."""
        for entry in list(self._by_path[subject.path]):
            if entry.claim.content == subject.content:
                if entry.claim.region not in (None, subject.region):
                    self._drop(entry)  # if it is only the failure of a mistaken region
            elif not self._holds_any_result(entry):
                self._drop(entry)
            elif entry.claim.unfinished or not entry.summary.source.replaced:
                self._reinstate(entry)
                self._set_replaced(entry, True)

    def _reinstate(self, entry: Entry) -> None:
        if entry.claim.displaced and not entry.has_result:
            history.restore(self.root / entry.folder)
            entry.stored = whole_summary(self.root / entry.folder)
        self._write_claim(entry, unfinished=False, displaced=False)

    def _follow(self, old_path: str, subject: Subject) -> None:
        for entry in list(self._by_path[old_path]):
            if entry.claim.content != subject.content:
                continue
            self._by_path[old_path].remove(entry)
            self._by_path[subject.path].append(entry)
            old_name = area_name(Path(old_path).name, entry.claim.area)
            entry.claim.path = subject.path
            entry.claim.slide = area_name(subject.name, entry.claim.area)
            self._reinstate(entry)
            if not (stored := entry.stored):
                continue
            page = self.root / entry.folder / REVIEW
            if REVIEW in stored.files and page not in history.edited_files(
                page.parent, stored, True
            ):
                new_name = area_name(Path(subject.path).name, entry.claim.area)
                stems = (Path(path).stem for path in (old_path, subject.path))
                content = renamed_review_page(page.read_bytes(), (old_name, new_name), *stems)
                write_atomically(page, content)
                digests = (stored.sha256 or {}) | {REVIEW: history.digest(content)}
                stored = updated(
                    stored, files=stored.files | {REVIEW: len(content)}, sha256=digests
                )
            self._write_summary(
                entry, updated(stored, source=replace(stored.source, replaced=False))
            )

    def _set_replaced(self, entry: Entry, replaced: bool) -> None:
        if (stored := entry.stored) and stored.source.replaced != replaced:
            source = replace(stored.source, replaced=replaced)
            self._write_summary(entry, updated(stored, source=source))

    def _write_summary(self, entry: Entry, summary: Summary) -> None:
        source = replace(summary.source, path=entry.claim.path)
        summary = updated(summary, slide=entry.claim.slide, source=source)
        write_atomically(self.root / entry.folder / SUMMARY, record_text(summary))
        entry.stored = summary

    def _write_claim(self, entry: Entry, **changes: object) -> None:
        changes |= {"format_version": CLAIM_VERSION, "folder": entry.folder}
        entry.claim = replace(entry.claim, **changes)  # type: ignore[arg-type]
        write_atomically(self.root / entry.folder / CLAIM, record_text(entry.claim))

    def _create(self, subject: Subject, area: int | None) -> Entry:
        """Make a slide's folder. A name that holds anything else is passed over."""
        name = area_name(subject.name, area)
        parent, slash, leaf = name.rpartition("/")
        leaf = os.fsencode(leaf)[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "slide"
        names = (f"{parent}{slash}{leaf}" + (f" ({n})" if n > 1 else "") for n in count(1))
        folder = next(each for each in names if _is_free(self.root / each))
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        claim = Claim(
            CLAIM_VERSION, name, subject.path, folder, subject.content, area, subject.region
        )
        self._by_path[subject.path].append(entry := Entry(folder, claim, None))
        self._write_claim(entry, unfinished=True)
        return entry

    def _holds_any_result(self, entry: Entry) -> bool:
        names = {path.name for path in (self.root / entry.folder).iterdir()}
        return bool(names - {CLAIM, SUMMARY})

    def _drop(self, entry: Entry) -> None:
        """Remove a row that has only ever failed."""
        if not self._holds_any_result(entry):
            self._by_path[entry.claim.path].remove(entry)
            for name in (SUMMARY, CLAIM):
                (self.root / entry.folder / name).unlink(missing_ok=True)
            (self.root / entry.folder).rmdir()


def _is_free(directory: Path) -> bool:
    if not os.path.lexists(directory):
        return True
    return directory.is_dir() and all(
        entry.name.endswith(PARTIAL_SUFFIX) for entry in directory.iterdir()
    )
