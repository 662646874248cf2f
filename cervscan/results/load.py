"""Stored results, for Python."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import simplejpeg

from cervscan.common.arrays import Pixels
from cervscan.common.errors import CervscanError
from cervscan.results.entries import Entry, earlier_summaries, survey
from cervscan.results.stored_gallery import StoredGallery
from cervscan.results.summary import CSV, REVIEW, ModelRecord, Summary
from cervscan.results.tables import read_detections
from cervscan.results.worklist import INDEX, ranked, reason
from cervscan.screening.analysis import Analysis
from cervscan.screening.detections import Detections
from cervscan.screening.verdict import Quality
from cervscan.slides.scale import Scale


@dataclass(frozen=True, eq=False, repr=False)
class Result(Analysis):
    """A row of a results folder. It has a `Screening`'s attributes, or None if the slide failed."""

    folder: Path
    summary: Summary
    slide: str
    path: Path
    status: str
    reason: str
    priority: float | None
    counts: dict[str, int]
    quality: Quality | None
    threshold: float | None
    size: tuple[int, int] | None
    origin: tuple[int, int] | None
    scale: Scale | None
    model: ModelRecord | None
    model_sha256: str | None
    fingerprint: str | None
    area: int | None

    @classmethod
    def of(cls, folder: Path, summary: Summary) -> Result:
        """Return the result that a summary describes. Its cells are read on demand."""
        source = summary.source
        return cls(
            folder=folder,
            summary=summary,
            slide=summary.slide,
            path=Path(source.path),
            status=summary.status,
            reason=reason(summary),
            priority=summary.priority,
            counts=summary.counts or {},
            quality=summary.quality,
            threshold=summary.settings.threshold if summary.settings else None,
            size=source.size,
            origin=source.origin,
            scale=source.mpp and Scale(*source.mpp, source.mpp_source or ""),
            model=summary.model,
            model_sha256=summary.model.sha256 if summary.model else None,
            fingerprint=source.fingerprint,
            area=source.area,
        )

    @property
    def detections(self) -> Detections:
        """The listed cells. A slide that failed has none."""
        return self._table[1]

    def ids(self) -> list[str]:
        """Return each listed cell's UUID."""
        return self._table[0]

    def overview(self) -> Pixels:
        """Return the slide in small, tinted as its coverage map. It needs no slide."""
        return np.asarray(simplejpeg.decode_jpeg(StoredGallery(self.folder / REVIEW).coverage_map))

    def history(self) -> list[Result]:
        """Return the slide's earlier results, newest first."""
        return [Result.of(*each) for each in earlier_summaries(self.folder)]

    @cached_property
    def _table(self) -> tuple[list[str], Detections]:
        if self.model is None:
            none = np.empty(0)
            return [], Detections(
                none.reshape(0, 4), none.astype(str), none, none.reshape(0, 0), none.astype(int)
            )
        return read_detections(self.folder / CSV, self.model.classes, self.summary.listed or 0)


def read_entries(root: Path) -> list[Entry]:
    """Return the rows of what must be a results folder. Nothing is written."""
    entries = survey(root)
    if not (entries or (root / INDEX).is_file()):
        raise CervscanError(f"{root}: not a results folder. Give the -o of `cervscan detect`.")
    return entries


def load_results(root: Path) -> list[Result]:
    """Return the results in a folder, most urgent first."""
    return [Result.of(root / folder, summary) for folder, summary in ranked(read_entries(root))]
