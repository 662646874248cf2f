"""The choices that shape a slide's result."""

from dataclasses import dataclass

FEWEST_CELLS = {"liquid-based": 5000, "conventional": 8000}  # Bethesda's minimum of squamous cells


@dataclass(frozen=True)
class Settings:
    """As the options of `cervscan detect`."""

    mpp: float | None = None
    override_mpp: float | None = None
    threshold: float | None = None
    all_cells: bool = False
    preparation: str = "liquid-based"

    def __post_init__(self) -> None:
        if self.preparation not in FEWEST_CELLS:
            raise ValueError(f"preparation must be one of {', '.join(FEWEST_CELLS)}")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise ValueError("threshold must be from 0 to 1")
