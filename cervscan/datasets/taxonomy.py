"""A model's classes, and how the data's classes map to them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.common.errors import LabelError
from cervscan.datasets.labelled import Coverage, LabelledImage
from cervscan.datasets.place import Dropped
from cervscan.model import bethesda
from cervscan.model.bethesda import class_key, standard_name
from cervscan.model.info import ModelInfo


@dataclass(frozen=True)
class Taxonomy:
    """Classes from least to most severe. `merged` gives the members of any merged class."""

    classes: tuple[str, ...]
    normal: tuple[str, ...]
    merged: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of_model(cls, info: ModelInfo) -> Taxonomy:
        """Return the taxonomy that a model was trained with."""
        return cls(info.classes, info.normal_classes, info.provenance.merged)

    @property
    def is_normal(self) -> Mask:
        """A flag for each class."""
        return np.isin(self.classes, self.normal)

    def members(self, name: str) -> set[str]:
        """Return the keys of the data's classes that count as one of ours."""
        return {class_key(member) for member in (name, *self.merged.get(name, ()))}

    def labels(self, image: LabelledImage) -> Integers:
        """Return the index of each cell's class, for an image that has been through `apply`."""
        return np.array([self.classes.index(name) for name in image.classes], np.int64)

    def apply(self, image: LabelledImage, dropped: Dropped) -> LabelledImage:
        """Rename an image's cells to our classes, and drop those that have none.

        A dropped abnormal cell is ignored, not taught as background: it is no normal cell.
        """
        ours = {key: name for name in self.classes for key in self.members(name)}
        renamed = {name: ours.get(class_key(name)) for name in set(image.classes)}
        kept = np.array([renamed[name] is not None for name in image.classes], bool)
        dropped.update((name, "class not used") for name in image.classes if not renamed[name])
        unknown = ~kept & np.array([name != bethesda.NORMAL for name in image.classes], bool)
        return replace(
            image,
            boxes=image.boxes[kept],
            classes=tuple(filter(None, map(renamed.get, image.classes))),
            is_point=image.is_point[kept],
            planes=image.planes[kept],
            ignored=shapely.union_all([image.ignored, *shapely.box(*image.boxes[unknown].T)]),
        )

    def covered(self, covers: Coverage) -> Mask:
        """Return a flag for each class: whether a zone's labels are exhaustive for it."""
        if isinstance(covers, str):
            return ~self.is_normal | (covers == "all")
        keys = set(map(class_key, covers))
        wanted = (set(map(class_key, self.merged.get(name, [name]))) for name in self.classes)
        return np.array([members <= keys for members in wanted])

    def known_at(self, image: LabelledImage, points_level0: Floats) -> tuple[Mask, Mask]:
        """Return for each point the classes exhaustive there, and whether it is ignored."""
        known = np.zeros((len(points_level0), len(self.classes)), bool)
        for zone in image.zones:
            shapely.prepare(zone.area)
            known[shapely.intersects_xy(zone.area, points_level0)] |= self.covered(zone.covers)
        shapely.prepare(image.ignored)
        ignored = shapely.intersects_xy(image.ignored, points_level0)
        return known & ~ignored[:, None], ignored

    def known_for(self, image: LabelledImage, boxes_level0: Floats) -> Mask:
        """Return for each box the classes that are exhaustive at its centre."""
        return self.known_at(image, geometry.centres(boxes_level0))[0]


def choose_taxonomy(
    images: Iterable[LabelledImage],
    base: ModelInfo | None,
    selected: Sequence[str] = (),
    merged: Mapping[str, Sequence[str]] | None = None,
    normal: Sequence[str] = (),
) -> Taxonomy:
    """Settle the classes to train, from the data, the user's choices and the starting model."""
    counts = Counter(name for image in images for name in image.classes)
    found = {class_key(name): name for name, _ in reversed(counts.most_common())}
    merged = {standard_name(k): tuple(map(standard_name, v)) for k, v in (merged or {}).items()}
    if base and not (selected or merged or normal):
        inherited = Taxonomy.of_model(base)
        if found.keys() <= set().union(*map(inherited.members, inherited.classes)):
            return inherited
    known = found.keys() | map(class_key, (*bethesda.CLASSES, *merged))
    for name in (*selected, *normal, *(member for group in merged.values() for member in group)):
        if class_key(name) not in known:
            listed = ", ".join(sorted(found.values()))
            raise LabelError(f"The data has no class {name!r}. Its classes are {listed}.")
    normal_keys = {class_key(name) for name in (bethesda.NORMAL, *normal)}
    for name, members in merged.items():
        found = {k: v for k, v in found.items() if k not in map(class_key, members)}
        found[class_key(name)] = name
        if normal_keys.issuperset(map(class_key, members)):
            normal_keys.add(class_key(name))
    if base and not selected and not normal_keys & found.keys():  # keeps it able to count cells
        found |= {class_key(name): name for name in base.normal_classes}
        normal_keys |= set(map(class_key, base.normal_classes))

    def severity(name: str) -> tuple[bool, int, str]:
        members = merged.get(name, [name])
        grade = max(
            bethesda.CLASSES.index(bethesda.category(m) or bethesda.NORMAL) for m in members
        )
        return class_key(name) not in normal_keys, grade, name

    classes = list(dict.fromkeys(found.get(class_key(n), standard_name(n)) for n in selected))
    if not classes or set(classes) <= set(bethesda.CLASSES):
        classes = sorted(classes or found.values(), key=severity)
    normals = tuple(name for name in classes if class_key(name) in normal_keys)
    if len(normals) == len(classes):
        raise LabelError("No abnormal cell is labelled. Add some, or start from a trained model.")
    return Taxonomy(tuple(classes), normals, {k: v for k, v in merged.items() if k in classes})
