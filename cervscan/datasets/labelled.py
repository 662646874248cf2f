"""The one type that every source becomes."""

from dataclasses import dataclass, replace
from pathlib import Path

import shapely

from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.model.bethesda import NORMAL
from cervscan.slides.scale import Scale

POINT_BOX_UM = 25.0  # the box given to a cell that is labelled by a point
ANY_PLANE = -1

Coverage = str | frozenset[str]  # "all", "abnormal" or class names


@dataclass(frozen=True)
class Zone:
    """An area in which every cell of some classes is labelled."""

    area: shapely.Geometry
    covers: Coverage
    is_spot: bool = False  # a rejected detection


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """A slide or field and what is known of it, in its level-0 pixels."""

    path: Path
    fingerprint: str
    size: tuple[int, int]
    scale: Scale
    group: str  # a patient or slide: never on both sides of a split
    group_is_guess: bool  # then it guides our own split, but does not overrule the user's
    part: str | None
    boxes: Floats  # (cells, 4), xyxy
    classes: tuple[str, ...]
    is_point: Mask
    planes: Integers  # (cells,): the focal plane that each was labelled in, or `ANY_PLANE`
    zones: tuple[Zone, ...]
    ignored: shapely.Geometry
    diagnosis: str | None = None  # of the whole slide, from a table of them

    def without_cells(self) -> LabelledImage:
        """Return it with no labelled cell."""
        none = {
            name: getattr(self, name)[:0] for name in ("boxes", "classes", "is_point", "planes")
        }
        return replace(self, **none)

    @property
    def is_scorable(self) -> bool:
        """Whether it has an exhaustive area, other than single spots marked "Not a cell"."""
        return any(not zone.is_spot for zone in self.zones)

    @property
    def is_negative(self) -> bool:
        """Whether all of it is known to have no abnormal cell, with no need of labels."""
        whole = self.size[0] * self.size[1]
        is_covered = any(z.covers == "abnormal" and z.area.area >= whole for z in self.zones)
        return self.diagnosis == NORMAL or (is_covered and not self.classes)

    @property
    def exhaustive_area(self) -> shapely.Geometry:
        """Where the labels are exhaustive for any class."""
        return shapely.union_all([zone.area for zone in self.zones]).difference(self.ignored)

    @property
    def exhaustive_um2(self) -> float:
        """The size of `exhaustive_area`."""
        return float(self.exhaustive_area.area) * self.scale.x * self.scale.y
