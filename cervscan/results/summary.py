"""summary.json as types, and the names of the files beside it. See docs/results.md."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import msgspec

from cervscan.common.errors import CervscanError
from cervscan.screening.settings import Settings
from cervscan.screening.verdict import Quality

FORMAT_VERSION = 1
SUMMARY = "summary.json"
GEOJSON = "detections.geojson"
CSV = "detections.csv"
FINDINGS = "findings.csv"
REVIEW = "review.html"
RESULT_FILES = (SUMMARY, GEOJSON, CSV, FINDINGS, REVIEW)

# 0.2.0 stored no codes. Its problems are known by these words.
_CODES_BY_WORDS = {
    "could not be read": "unread",
    "not a brightfield": "not_brightfield",
    "no cells": "empty",
}


@dataclass(frozen=True)
class Source:
    """The slide. One that failed has only its path."""

    path: str
    fingerprint: str | None = None
    reader: str | None = None
    size: tuple[int, int] | None = None
    origin: tuple[int, int] | None = None
    mpp: tuple[float, float] | None = None
    mpp_source: str | None = None
    area: int | None = None
    to_qupath: tuple[tuple[int, int, int], tuple[int, int, int]] | None = None
    replaced: bool = False  # its path has since held another slide


@dataclass(frozen=True)
class Windows:
    """How many were read, and how many of them were not bare glass."""

    read: int
    screened: int
    by_plane: tuple[int, ...]


@dataclass(frozen=True)
class ModelRecord:
    """The model that a slide was screened with."""

    sha256: str
    classes: tuple[str, ...]
    normal_classes: tuple[str, ...]
    mpp: float
    validated_on: str
    merged: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)


class Summary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A slide's result. What has a default is left out for a slide that failed."""

    format_version: int
    slide: str
    status: str
    reason: str
    priority: float | None
    source: Source
    counts: dict[str, int] | None = None
    listed: int | None = None
    findings: dict[str, int] | None = None  # how many of each category there are, shown or not
    validated_false_alarms_per_mm2: float | None = None  # None below the model's threshold
    quality: Quality | None = None
    windows: Windows | None = None
    model: ModelRecord | None = None
    engine: str | None = None
    settings: Settings | None = None
    version: str | None = None
    finished: str | None = None
    seconds: dict[str, float] | None = None
    run_key: str | None
    files: dict[str, int]  # their sizes
    sha256: dict[str, str] | None = None  # of those files, to tell when one has been edited

    @classmethod
    def failure(cls, slide: str, path: str, reason: str, finished: str | None = None) -> Summary:
        """Return the summary of a slide that has no result."""
        return cls(
            format_version=FORMAT_VERSION,
            slide=slide,
            status="failed",
            reason=reason,
            priority=None,
            source=Source(path),
            finished=finished,
            run_key=None,
            files={},
        )

    @classmethod
    def read(cls, folder: Path) -> Summary | None:
        """Return the summary in a folder, if it has a sound one."""
        summary = read_record(folder / SUMMARY, cls, FORMAT_VERSION)
        if summary and (quality := summary.quality) and quality.problems and not quality.codes:
            codes = tuple(
                next((c for words, c in _CODES_BY_WORDS.items() if words in p), p.split(":")[0])
                for p in quality.problems
            )
            return msgspec.structs.replace(summary, quality=replace(quality, codes=codes))
        return summary


@dataclass(frozen=True)
class Report:
    """A slide's results, ready to be written. `area_count` is that of its file."""

    summary: Summary
    files: dict[str, bytes] = field(default_factory=dict)
    area_count: int = 1


def now() -> str:
    """Return the local time, as summaries hold it."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def area_name(name: str, area: int | None) -> str:
    """Return the name of a file's row, or of the row of one of its several scanned areas."""
    return name if area is None else f"{name} - area {area}"


def record_text(record: object) -> str:
    """Return a typed record as JSON. The standard library can write a name that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(record), indent=1)


def read_record[Stored](path: Path, kind: type[Stored], newest_version: int) -> Stored | None:
    """Return a typed record from JSON. A missing or damaged file counts as nothing."""
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] <= newest_version:
            return msgspec.convert(content, kind)
    except KeyError, OSError, TypeError, ValueError, msgspec.ValidationError:
        return None
    raise CervscanError(f"{path}: written by a newer release. Upgrade cervscan, or use another -o.")
