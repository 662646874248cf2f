"""Settling a slide's µm/px, which is never guessed."""

import math
from dataclasses import dataclass
from pathlib import Path

from cervscan.common.errors import SlideError

# Below is finer than light resolves. Above is a printer's DPI (600 dpi is 42 µm/px).
PLAUSIBLE_MPP = (0.04, 40.0)
COARSEST_MPP = 2.0  # a nucleus is then four pixels wide
MICRONS = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "micron": 1.0, "mm": 1e3, "cm": 1e4}
MICRONS |= {"m": 1e6, "inch": 25400.0, "\\u00B5m": 1.0}
MICRONS |= {
    "nanometer": 1e-3,
    "micrometer": 1.0,
    "millimeter": 1e3,
    "centimeter": 1e4,
    "meter": 1e6,
}


@dataclass(frozen=True)
class Scale:
    """The size of a level-0 pixel in µm, and who said so."""

    x: float
    y: float
    source: str  # "file", "--mpp" or "--override-mpp"


def is_plausible(*values: float) -> bool:
    """Whether these can be the sides of a microscope's pixel, in µm."""
    low, high = PLAUSIBLE_MPP
    return all(low <= value <= high for value in values) and max(values) <= 4 * min(values)


def is_same_scale(first: float, second: float) -> bool:
    """Whether two µm/px differ by no more than rounding and padding explain."""
    return math.isclose(first, second, rel_tol=0.1)


def require_consistent_scale(path: Path, stated: tuple[float, float], mpp: float | None) -> None:
    """Refuse a file that states two scales, unless `mpp` is one of them."""
    if mpp is None or not any(is_same_scale(mpp, value) for value in stated):
        raise SlideError(
            f"{path}: its metadata gives two scales, {stated[0]:.3g} and {stated[1]:.3g} µm/px. "
            "Give the right one with --mpp."
        )


def settle_scale(
    path: Path, stated: tuple[float, float] | None, mpp: float | None, override_mpp: float | None
) -> Scale:
    """Prefer `override_mpp`, then a plausible value in the file, then `mpp`."""
    if override_mpp is not None:
        scale = Scale(override_mpp, override_mpp, "--override-mpp")
    elif stated and is_plausible(*stated):
        scale = Scale(*stated, "file")
    elif mpp is not None:
        scale = Scale(mpp, mpp, "--mpp")
    else:
        cause = f"claims an absurd {stated[0]:.3g} µm/px" if stated else "does not state its µm/px"
        raise SlideError(
            f"{path}: {cause}. Give the scale with --mpp (about 0.25 for a 40× scan, 0.5 for 20×)."
        )
    if not is_plausible(scale.x, scale.y):
        raise SlideError(f"{path}: {scale.source} {scale.x:g} is absurd. Give µm per pixel.")
    if max(scale.x, scale.y) > COARSEST_MPP:
        option = "--mpp" if scale.source == "--mpp" else "--override-mpp"
        raise SlideError(
            f"{path}: {max(scale.x, scale.y):.3g} µm/px is too coarse to show nuclei. "
            f"Scan at 20× or 40×, or correct a wrong scale with {option}."
        )
    return scale
