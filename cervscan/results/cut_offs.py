"""The priority cut-offs that a lab has chosen, and the marks that they give in a worklist."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import platformdirs

from cervscan.common.errors import CervscanError
from cervscan.common.files import write_atomically
from cervscan.results.summary import Summary, read_record, record_text

REVIEW_FIRST, QUALITY_CONTROL = "review first", "quality control"
_IN_RESULTS = ".cervscan-cut-offs"
_FORMAT_VERSION = 1


def is_review_first(status: str, priority: float | None, cut_off: float) -> bool:
    """A slide that was not properly read is never put off for its low priority."""
    return status != "screened" or (priority or 0) >= cut_off


@dataclass(frozen=True)
class CutOff:
    """What a lab chose for one model."""

    priority: float | None  # None once it has been removed
    qc_share: float  # of the slides below it
    seed: int
    saved: datetime = field(default_factory=lambda: datetime.now(UTC))


@dataclass(frozen=True)
class CutOffs:
    """Cut-offs by the SHA-256 of a model file.

    They are saved with the user's settings, and copied into each results folder that the user
    screens into. So the folder shows the same marks on any computer.
    """

    by_model: dict[str, CutOff] = field(default_factory=dict)
    format_version: int = _FORMAT_VERSION

    @classmethod
    def load(cls, root: Path) -> CutOffs:
        """Return those of a results folder."""
        return cls._read(root / _IN_RESULTS)

    @classmethod
    def update(cls, root: Path) -> CutOffs:
        """Give a results folder the user's newer cut-offs, and return all that it has."""
        before = cls.load(root)
        both = [*before.by_model.items(), *cls._read(settings_file()).by_model.items()]
        after = cls(dict(sorted(both, key=lambda each: each[1].saved)))
        if after != before:
            write_atomically(root / _IN_RESULTS, record_text(after))
        return after

    @classmethod
    def save(cls, digests: Iterable[str], cut_off: CutOff) -> None:
        """Keep a cut-off for a model's files."""
        by_model = cls._read(path := settings_file()).by_model | dict.fromkeys(digests, cut_off)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, record_text(cls(by_model)))

    def of(self, summary: Summary) -> CutOff | None:
        """Return the cut-off of the model that screened a slide."""
        cut_off = self.by_model.get(summary.model.sha256) if summary.model else None
        return cut_off if cut_off and cut_off.priority is not None else None

    def marks(self, summaries: Iterable[Summary]) -> list[str]:
        """Return each slide's mark, or nothing at all if no cut-off applies to any of them.

        The draw for quality control depends only on the seed and the slide, so it never changes.
        """
        pairs = [(each, self.of(each)) for each in summaries]
        return [_mark(*pair) for pair in pairs] if any(cut_off for _, cut_off in pairs) else []

    @classmethod
    def _read(cls, path: Path) -> CutOffs:
        stored = read_record(path, cls, _FORMAT_VERSION)
        if stored is None and os.path.lexists(path):
            raise CervscanError(f"{path}: it is damaged. Delete it, and save your cut-off again.")
        return stored or cls()


def settings_file() -> Path:
    """Return where the user's cut-offs are saved."""
    return platformdirs.user_config_path("cervscan", appauthor=False) / "cut-offs.json"


def _mark(summary: Summary, cut_off: CutOff | None) -> str:
    """A slide of a model that has no cut-off cannot be said to lie below one."""
    if not cut_off or is_review_first(summary.status, summary.priority, cut_off.priority or 0):
        return REVIEW_FIRST
    draw = hashlib.sha256(f"{cut_off.seed} {summary.source.fingerprint}".encode()).digest()
    return QUALITY_CONTROL if int.from_bytes(draw[:8]) < cut_off.qc_share * 2**64 else ""
