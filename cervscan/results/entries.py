"""Reading a results folder: which folders below it hold a slide's results, and whose."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from cervscan.common.files import PARTIAL_SUFFIX
from cervscan.results.summary import Summary, read_record
from cervscan.slides.discovery import CLAIM

CLAIM_VERSION = 2
LOCK = ".cervscan-lock"
SUPERSEDED = "superseded"
_UNFINISHED = "not screened yet. If the run has stopped, run it again."
_REGION_NOTE = "only the given region was screened"


@dataclass
class Claim:
    """The file that says whose results a folder holds. Format 1 has only the first three."""

    format_version: int
    slide: str
    path: str
    folder: str | None = None  # where it was written, so that a copy of the folder is known as one
    content: str | None = None  # the slide's fingerprint
    area: int | None = None
    region: str | None = None  # a digest of the region, if only that was screened
    unfinished: bool = False  # a run set out to screen the file at this path, and has not
    displaced: bool = False  # another file at this path failed, so the result is in `superseded`

    @property
    def subject(self) -> tuple[object, ...]:
        """What was screened."""
        return self.content or self.path, self.area, self.region


@dataclass(eq=False)
class Entry:
    """A row of the worklist."""

    folder: str  # below the results folder
    claim: Claim
    stored: Summary | None  # None unless its files are all there
    is_copy: bool = False  # someone copied or renamed the folder, so it is never written

    @property
    def has_result(self) -> bool:
        """Whether a slide's result lies in the folder itself."""
        return self.stored is not None and self.stored.status != "failed"

    @property
    def summary(self) -> Summary:
        """What its row says. Until a slide is done, that is `failed`."""
        if self.stored and not self.claim.unfinished:
            return self.stored
        return Summary.failure(
            self.claim.slide, self.claim.path, _UNFINISHED + earlier(self.stored)
        )


def earlier(summary: Summary | None) -> str:
    """Return a sentence on the result that a failed row stands in front of, if there is one."""
    if summary is None or summary.finished is None or summary.priority is None:
        return ""
    date = summary.finished[:10]
    return f" This path's result of {date}, with priority {summary.priority}, is kept."


def survey(root: Path, tidy: bool = False) -> list[Entry]:
    """Return a results folder's rows. `tidy` deletes the half-written files of a killed run."""
    entries = []
    for top, folders, names in os.walk(root):
        directory = Path(top)
        folders.sort()
        if directory != root and LOCK in names:
            folders.clear()  # another results folder, or a backup of this one
            continue
        entry = read_entry(root, directory.relative_to(root).as_posix()) if CLAIM in names else None
        if entry:
            entries.append(entry)
        if tidy and (directory == root or (entry and not entry.is_copy)):
            for name in names:
                if name.endswith(PARTIAL_SUFFIX):
                    (directory / name).unlink(missing_ok=True)
    # A copy is listed only if its slide has no other row, as when the original was renamed.
    kept = {id(each): each for each in entries if not each.is_copy}
    slides = {each.claim.subject for each in kept.values()}
    originals = {each.folder for each in kept.values()}
    for entry in entries:
        if entry.claim.subject not in slides and entry.claim.folder not in originals:
            kept[id(entry)] = entry
            slides.add(entry.claim.subject)
    return list(kept.values())


def whole_summary(directory: Path) -> Summary | None:
    """Return a folder's summary if the files that it lists are there, edited or not."""
    summary = Summary.read(directory)
    is_whole = summary and all((directory / name).is_file() for name in summary.files)
    return summary if is_whole else None


def earlier_summaries(directory: Path) -> list[tuple[Path, Summary]]:
    """Return the folder and summary of each of a slide's earlier results, newest first."""
    previous = directory / SUPERSEDED
    folders = [previous, *sorted(filter(Path.is_dir, previous.glob("*")), reverse=True)]
    return [(each, summary) for each in folders if (summary := whole_summary(each))]


def read_entry(root: Path, folder: str) -> Entry | None:
    """Return one row as it is now."""
    claim = read_record(root / folder / CLAIM, Claim, CLAIM_VERSION)
    return _entry(root / folder, folder, claim) if claim else None


def _entry(directory: Path, folder: str, claim: Claim) -> Entry:
    stored = whole_summary(directory)
    if claim.format_version > 1:
        return Entry(folder, claim, stored, is_copy=claim.folder != folder)
    result = stored if stored and stored.quality else Summary.read(directory / SUPERSEDED)
    if result and result.quality:
        claim.content = result.source.fingerprint
        claim.region = "unknown" if _REGION_NOTE in result.quality.notes else None
        claim.displaced = result is not stored
    is_original = re.fullmatch(rf"{re.escape(claim.slide)}( \(\d+\))?", folder)
    return Entry(folder, claim, stored, is_copy=not is_original)
