"""What the review log amounts to: each cell's standing decision, and each slide's conclusion."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cervscan.model import bethesda
from cervscan.results.entries import Entry, earlier_summaries
from cervscan.results.review_log import Decision, ReviewedSlide, SignOut
from cervscan.slides.files import area_fingerprint

CONCLUSIONS = "conclusions.csv"
SATISFACTORY, UNSATISFACTORY = "Satisfactory", "Unsatisfactory"
_BY_PATH = "path "
_BY_SEVERITY = (bethesda.NORMAL, "", *bethesda.CLASSES[1:])  # an unsatisfactory slide has none


@dataclass(frozen=True)
class DecidedCell:
    """Each reviewer's last word on one cell, oldest first."""

    entries: tuple[Decision, ...]

    @property
    def standing(self) -> list[Decision]:
        """Those that were not withdrawn. The last is the cell's decision."""
        return [each for each in self.entries if each.name]

    @property
    def is_disputed(self) -> bool:
        """Whether two reviewers call it different things."""
        return len({each.name for each in self.standing}) > 1


def decided_cells(decisions: Iterable[Decision]) -> list[DecidedCell]:
    """Sum up one slide's decisions, given oldest first."""
    by_cell: dict[str, dict[str, Decision]] = defaultdict(dict)
    for each in decisions:
        by_cell[each.cell].pop(each.reviewer, None)
        by_cell[each.cell][each.reviewer] = each
    return [DecidedCell(tuple(each.values())) for each in by_cell.values()]


@dataclass(frozen=True)
class Conclusion:
    """One slide's sign-outs, oldest first."""

    history: Sequence[SignOut]

    @cached_property
    def opinions(self) -> list[SignOut]:
        """Each reviewer's last, since the last that settled a disagreement."""
        latest: dict[str, SignOut] = {}
        for each in self.history:
            others = {} if each.settles else latest
            latest = {name: kept for name, kept in others.items() if name != each.reviewer}
            latest[each.reviewer] = each
        return list(latest.values())

    @property
    def is_disputed(self) -> bool:
        """Whether two reviewers disagree."""
        return len({each.category for each in self.opinions}) > 1

    @property
    def final(self) -> SignOut:
        """The last. While reviewers disagree it is the most severe, so that none is overlooked."""
        return max(reversed(self.opinions), key=lambda each: _BY_SEVERITY.index(each.category))


def opinions_text(conclusion: Conclusion) -> str:
    """Return who concluded what."""
    return "; ".join(f"{e.category or e.adequacy} ({e.reviewer})" for e in conclusion.opinions)


def slide_key(entry: Entry) -> str:
    """Return what a row's reviews are filed under: its slide's content, or else its path."""
    claim = entry.claim
    if entry.has_result and entry.stored and entry.stored.source.fingerprint:
        return entry.stored.source.fingerprint
    if claim.content and not claim.displaced:
        return area_fingerprint(claim.content, claim.area)
    return f"{_BY_PATH}{claim.path!a}"


def renewed_keys(
    root: Path, entries: Sequence[Entry], reviewed: Iterable[ReviewedSlide]
) -> dict[str, str]:
    """Return today's key for each reviewed slide.

    0.2.0 knew a slide of many files by the first alone, so screening it again changes its key.
    """
    present = {entry.folder: slide_key(entry) for entry in entries}
    known, keys = set(present.values()), {}
    for key, _, folder, _ in reviewed:
        was_here = (
            key not in known
            and folder in present
            and any(key == each.source.fingerprint for _, each in earlier_summaries(root / folder))
        )
        keys[key] = present[folder] if was_here and _BY_PATH not in present[folder] else key
    return keys


def conclusions(sign_outs: Iterable[SignOut], keys: dict[str, str]) -> dict[str, Conclusion]:
    """Return the conclusion on each signed slide, by the key that `renewed_keys` gave it."""
    by_slide = defaultdict(list)
    for each in sign_outs:
        by_slide[keys.get(each.slide, each.slide)].append(each)
    return {key: Conclusion(history) for key, history in by_slide.items()}
