"""Checking an image's labels against it and against each other, and putting them in its pixels."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.common.errors import LabelError
from cervscan.datasets.annotation import LINE, NOT_A_CELL, UNCLASSIFIED, Annotation, Label
from cervscan.datasets.labelled import ANY_PLANE, POINT_BOX_UM, Coverage, LabelledImage, Zone
from cervscan.model import bethesda
from cervscan.slides.frame import Frame
from cervscan.slides.slide import Slide

_THINNEST_PX = 1.5
_SAME_CELL_IOU = 0.7  # two labels on one cell; those of touching nuclei overlap less
_CORRECTION_IOU = 0.5  # an annotation that is drawn over a detection need not fit it closely

Dropped = Counter[tuple[str, str]]  # (class, reason)


@dataclass
class LeftOut:
    """The labels of a source that are not learnt."""

    dropped: Dropped = field(default_factory=Counter)
    conflicts: list[str] = field(default_factory=list)  # where two labels disagree on one cell


def place(
    annotation: Annotation, covers: Coverage, negative: bool, left_out: LeftOut
) -> LabelledImage:
    """Return an annotation as a labelled image. `negative` says that it has no abnormal cell."""
    path, labels = annotation.image, annotation.labels
    with Slide(path) as slide:
        size, scale, frame = (
            slide.size,
            annotation.scale or slide.scale(annotation.known_mpp),
            _frame(annotation, slide),
        )
        fingerprint, plane_count = slide.fingerprint[:16], len(slide.image.levels[0])
    boxes = np.array([label.box for label in labels], float).reshape(-1, 4)
    boxes *= np.tile(size, 2) if annotation.relative else 1
    inside_out = (geometry.sizes(boxes) < 0).any(1)
    if frame != Frame():
        boxes = shapely.bounds(frame.from_qupath(shapely.box(*boxes.T))).reshape(-1, 4)
    is_point = np.array([label.is_point for label in labels], bool)
    point_box = POINT_BOX_UM / np.array([scale.x, scale.y])
    boxes[is_point] = geometry.around(boxes[is_point, :2], point_box)
    middles, thinnest = geometry.centres(boxes), geometry.sizes(boxes).min(1)
    misplaced = np.asarray(inside_out | ~((middles >= 0) & (middles <= size)).all(1))
    planes = np.array([ANY_PLANE if each.plane is None else each.plane for each in labels], int)
    standard = cache(bethesda.standard_name)
    names = [standard(_checked_name(label)) for label in labels]

    left_out.dropped.update(annotation.skipped)
    ignored = [frame.from_qupath(area) for area in annotation.ignored]
    kept, seen = np.zeros(len(labels), bool), set()
    for index, (label, name) in enumerate(zip(labels, names, strict=True)):
        identity = (name, label.box, label.plane, label.is_detection)
        if name in (LINE, UNCLASSIFIED):
            left_out.dropped[name, "not a classified cell"] += 1
            if name == UNCLASSIFIED and thinnest[index] * scale.x < 4 * POINT_BOX_UM:
                ignored.append(shapely.box(*boxes[index]))  # perhaps a cell, of any class
        elif misplaced[index] and name != NOT_A_CELL:
            raise LabelError(
                f"{label.where}: the label is inside out, or outside {path.name}, which is "
                f"{size[0]}×{size[1]}. Mend or delete it."
            )
        elif not ANY_PLANE <= planes[index] < plane_count:
            raise LabelError(
                f"{label.where}: it lies in focal plane {label.plane}, but {path.name} has "
                f"{plane_count} that can be read. Use the file that was annotated, as OME-TIFF."
            )
        elif thinnest[index] < _THINNEST_PX:
            left_out.dropped[name, "1 px wide or less"] += 1
        elif identity in seen:
            left_out.dropped[name, "repeated"] += 1
        else:
            seen.add(identity)
            kept[index] = True

    def outline(index: int) -> shapely.Geometry:
        drawn = labels[index].outline
        return shapely.box(*boxes[index]) if drawn is None else frame.from_qupath(drawn)

    is_spot = np.array([name == NOT_A_CELL for name in names], bool)
    is_detection = np.array([label.is_detection for label in labels], bool)
    i, j, overlap = _overlaps(boxes, planes, kept)
    superseded = set(_corrected(i, j, is_detection, boxes).tolist())
    for spot, other in zip(*_between(i, j, is_spot & ~is_detection, is_detection), strict=True):
        if (
            shapely.contains_xy(outline(spot), *middles[other])
            and thinnest[spot] > 2 * thinnest[other]
        ):
            superseded.add(other)  # "Not a cell", drawn around several detections
    kept[list(superseded)] = False
    left_out.dropped.update((names[k], "a detection under an annotation") for k in superseded)
    disputed = set()
    same = kept[i] & kept[j] & (overlap > _SAME_CELL_IOU)
    for a, b in zip(i[same].tolist(), j[same].tolist(), strict=True):
        if bethesda.class_key(names[a]) != bethesda.class_key(names[b]):
            disputed |= {a, b}
            left_out.conflicts.append(
                f"{labels[a].where} says {names[a]}, and {labels[b].where} says {names[b]}"
            )
    kept[list(disputed)] = False
    left_out.dropped.update((names[k], "two labels on one cell") for k in disputed)
    ignored += [shapely.box(*boxes[k]) for k in sorted(disputed)]

    whole = regions = shapely.box(0, 0, *size)
    if annotation.regions is not None:
        regions = frame.from_qupath(shapely.union_all(annotation.regions))
    zones = [Zone(regions.intersection(whole), covers)] if covers != "none" else []
    spots = shapely.union_all([outline(k) for k in np.flatnonzero(kept & is_spot).tolist()])
    zones.append(Zone(spots, "all", is_spot=True))
    if negative:
        zones.append(Zone(whole, "abnormal"))
    cells = np.flatnonzero(kept & ~is_spot)
    return LabelledImage(
        path=path,
        fingerprint=fingerprint,
        size=size,
        scale=scale,
        group=annotation.group or "",
        group_is_guess=annotation.group_is_guess,
        part=annotation.part,
        boxes=boxes[cells],
        classes=tuple(names[k] for k in cells),
        is_point=is_point[cells],
        planes=planes[cells],
        zones=tuple(zone for zone in zones if zone.area.area),
        ignored=shapely.union_all(ignored),
    )


def _frame(annotation: Annotation, slide: Slide) -> Frame:
    """Return the frame that the labels are in. Labelling tools show a photograph upright."""
    size, frame, stated = slide.size, slide.image.frame, annotation.stated_size
    if stated not in (None, size):
        if frame.swaps_axes and stated == size[::-1]:  # this tool ignored the EXIF orientation
            return frame
        raise LabelError(
            f"{slide.path}: it is {size[0]}×{size[1]}, but its labels are for an image of "
            "{:g}×{:g}. Use the image that was annotated.".format(*stated or ())
        )
    if annotation.in_openslide_frame and any(origin := slide.image.origin):
        x, y = (row[2] + offset for row, offset in zip(frame.matrix, origin, strict=True))
        return Frame.shifted(x, y)
    return frame if annotation.in_qupath_frame else Frame()


def _checked_name(label: Label) -> str:
    name = " ".join(label.name.split()) if isinstance(label.name, str) else ""
    if not (name and name.isprintable()):
        raise LabelError(f"{label.where}: {label.name!r} is not a class name. Give it one.")
    return name


def _overlaps(boxes: Floats, planes: Integers, kept: Mask) -> tuple[Integers, Integers, Floats]:
    """Return the pairs of kept labels that meet in one focal plane, and their IoU."""
    which = np.flatnonzero(kept)
    i, j = (which[each] for each in geometry.touching(boxes[which]))
    i, j = i[planes[i] == planes[j]], j[planes[i] == planes[j]]
    return i, j, geometry.iou(boxes[i], boxes[j])


def _between(i: Integers, j: Integers, first: Mask, second: Mask) -> tuple[Integers, Integers]:
    """Return the pairs that join one kind to another, with the first kind first."""
    i, j = np.concatenate([i, j]), np.concatenate([j, i])
    return i[first[i] & second[j]], j[first[i] & second[j]]


def _corrected(i: Integers, j: Integers, is_detection: Mask, boxes: Floats) -> Integers:
    """Return the detections on which an annotation lies: for each annotation, the nearest one."""
    drawn, found = _between(i, j, ~is_detection, is_detection)
    distances = np.abs(geometry.centres(boxes[drawn]) - geometry.centres(boxes[found]))
    # An outline of the nucleus alone overlaps little, but lies in the middle of the detection.
    centred = (distances < geometry.sizes(boxes[found]) / 4).all(1)
    centred &= (geometry.sizes(boxes[drawn]) < 4 * geometry.sizes(boxes[found])).all(1)
    near = np.flatnonzero(centred | (geometry.iou(boxes[drawn], boxes[found]) > _CORRECTION_IOU))
    near = near[np.argsort(np.hypot(*distances[near].T), kind="stable")]
    return np.asarray(found[near[np.unique(drawn[near], return_index=True)[1]]])
