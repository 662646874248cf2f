"""What a worker is told."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cervscan
from cervscan.model.files import bundled_model
from cervscan.results.summary import Summary
from cervscan.screening.settings import Settings
from cervscan.slides.files import Identity


class Task(NamedTuple):
    """A slide, or one of its several scanned areas."""

    path: Path
    area: int | None = None


@dataclass(frozen=True)
class Job:
    """How to screen every slide of a run. Paths are absolute."""

    settings: Settings
    model: Path | None = None
    engine: str = "auto"
    device: str = "auto"
    region: bytes | None = None  # in QuPath's frame, as WKB
    stall_seconds: float = 300  # a slide that makes no progress for this long has hung

    @property
    def region_digest(self) -> str | None:
        """What tells this region's results from the whole slide's."""
        return region_digest(self.region)

    @cached_property
    def _recipe(self) -> list[object]:
        model = hashlib.sha256((self.model or bundled_model()).read_bytes()).hexdigest()
        return [cervscan.__version__, asdict(replace(self.settings, mpp=None)), self.engine, model]

    def key(self, slide: Identity | None) -> str | None:
        """Return a digest of what a slide's result depends on, but for its name and `--mpp`."""
        state = slide and json.dumps([self._recipe, slide.fingerprint, slide.states])
        return hashlib.sha256(state.encode()).hexdigest() if state else None

    def made(self, slide: Identity | None, summary: Summary) -> bool:
        """Whether this job would give a stored result again. `--mpp` counts only if it was used."""
        used = (
            summary.settings.mpp
            if summary.settings and summary.source.mpp_source == "--mpp"
            else None
        )
        same_scale = None in (used, self.settings.mpp) or used == self.settings.mpp
        return same_scale and slide is not None and summary.run_key == self.key(slide)


def region_digest(wkb: bytes | None) -> str | None:
    """Return a short name for a region."""
    return None if wkb is None else hashlib.sha256(wkb).hexdigest()[:16]
