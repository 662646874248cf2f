"""What every format's reader yields: one image's labels, as its file states them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

import shapely

from cervscan.common.errors import LabelError
from cervscan.slides.scale import Scale

NOT_A_CELL = "Not a cell"
UNCLASSIFIED = "(no class)"
LINE = "(a line)"
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to an uploaded file's name
_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_PARTS |= {"val": "val", "valid": "val", "validation": "val"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ASSAY = re.compile(r"(pap|hpv|smear|co)[\W_]?test(ing)?", re.IGNORECASE)  # not a part of a split

Box = tuple[float, float, float, float]  # xyxy


@dataclass(frozen=True)
class Label:
    """A cell. A point is a box whose corners coincide."""

    name: str
    box: Box
    where: str  # file and line, for errors
    is_point: bool = False
    plane: int | None = None
    is_detection: bool = False  # a model drew it, and a person may have regraded it
    outline: shapely.Geometry | None = None  # of an area marked "Not a cell"


@dataclass
class Annotation:
    """An image's labels, in its level-0 pixels unless `relative`."""

    image: Path
    labels: list[Label] = field(default_factory=list)
    regions: list[shapely.Geometry] | None = None  # the exhaustive areas; None is the whole image
    ignored: list[shapely.Geometry] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(
        default_factory=list
    )  # the class and kind of other records
    in_qupath_frame: bool = False
    in_openslide_frame: bool = False
    has_file: bool = True  # in YOLO, an image with no label file has no cells
    relative: bool = False  # boxes are fractions of the image
    abnormal_only: bool = False  # whatever else its source labels, normal cells are unlabelled here
    stated_size: tuple[float, float] | None = None
    known_mpp: float | None = None
    scale: Scale | None = None  # that it was screened at, whatever its file states
    group: str | None = None
    group_is_guess: bool = False
    part: str | None = None  # "train", "val" or "test", where the source has a split of its own


def part_named(*names: str) -> str | None:
    """Return the part of a split that the last telling folder or file name stands for."""
    words = (word for name in reversed(names) for word in _WORD.findall(_ASSAY.sub("", name)))
    return next((_PARTS[word.lower()] for word in words if word.lower() in _PARTS), None)


def choose_part(*parts: str | None) -> str | None:
    """Return the most withheld of the parts that claim one image."""
    return next((part for part in ("test", "val", "train") if part in parts), None)


def bound_points(points: Sequence[tuple[float, float]]) -> Box:
    """Return the box around one or more (x, y)."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def turned_box(box: Box, degrees: float) -> Box:
    """Return the upright box around one that is turned about its middle, as CVAT stores it."""
    if not degrees:
        return box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, width, height = box[0] + box[2], box[1] + box[3], box[2] - box[0], box[3] - box[1]
    width, height = width * cos + height * sin, width * sin + height * cos
    return (x - width) / 2, (y - height) / 2, (x + width) / 2, (y + height) / 2


class ImageIndex:
    """Finds the image that an annotation names, whatever its folder, case or file type now is."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_stem = defaultdict(list)
        for image in images:
            stem = image.stem.casefold()
            for key in {stem, stem.removesuffix(".ome")}:
                self._by_stem[key].append(image)

    def find_beside(self, path: Path, stated_name: str | None = None, stem: str = "") -> Path:
        """Return the image of the annotation file `path`, by the file's name or else `stated_name`.

        `a.1.json` goes with `a.1.svs` before `a.svs`. A stated name goes stale on renaming.
        `stem` is for a file with several suffixes.
        """
        stem = stem or path.stem
        for name in (f"{stem}.*", stem):
            with suppress(LabelError):
                return self.find(name, str(path), path)
        return self.find(str(stated_name or stem), str(path), path)

    def find(self, name: str, where: str, near: Path) -> Path:
        """Return the image that fits `name` best; `near` is the annotation file."""
        named = PureWindowsPath(name.casefold())  # takes either kind of slash
        found = self._by_stem.get(named.stem) or self._by_stem.get(named.name)
        found = found or self._by_stem.get(UPLOAD_PREFIX.sub("", unquote(named.stem)))
        if not found:
            raise LabelError(f"{where}: there is no image {name!r}. Add it, or delete its labels.")
        if len(found) == 1:
            return found[0]

        def fit(image: Path) -> tuple[bool, ...]:
            return (
                PureWindowsPath(image).match(str(named)),
                image.is_relative_to(near.parent),
                image.parent.name == near.parent.name,
                part_named(*image.parent.parts[-2:]) == part_named(*near.parts[-3:-1], near.stem),
            )

        best, second = sorted(found, key=fit, reverse=True)[:2]
        if fit(best) == fit(second):
            raise LabelError(f"{where}: {name!r} may be {best} or {second}. Rename one.")
        return best
