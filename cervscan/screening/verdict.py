"""What is concluded about a slide's quality. It loads no heavy library, as summaries hold it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quality:
    """A slide is `unreliable` if it has any `problems`. `notes` say what was not judged."""

    cell_count: int | None  # estimated squamous cells; None if the model has no normal class
    blurred_share: float  # of the smear
    unread_mm2: float
    area_mm2: float
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    codes: tuple[str, ...] = ()  # one for each problem
    unjudged_share: float | None = None  # of the smear: blurred, obscured, missing or unread
    coverage_mm2: dict[str, float] = field(default_factory=dict, hash=False)  # of all the area
    unread_level0: tuple[tuple[float, ...], ...] = field(default=(), repr=False)  # xyxy boxes

    @property
    def status(self) -> str:
        """`screened` or `unreliable`."""
        return "unreliable" if self.problems else "screened"

    @property
    def specimen_mm2(self) -> float:
        """The area that is neither bare glass nor left out of the scan."""
        empty = (self.coverage_mm2.get(kind, 0) for kind in ("glass", "unscanned", "outside"))
        return max(self.area_mm2 - sum(empty), 0)

    @property
    def reason(self) -> str:
        """The problems and notes. `scant` comes last, as any other problem may be its cause."""
        first = len(self.problems) - ("scant" in self.codes)
        return "; ".join((*self.problems[:first], *self.notes, *self.problems[first:]))
