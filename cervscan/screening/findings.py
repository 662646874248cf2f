"""The first gallery: at most 30 distinct findings, in a row for each category."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import shapely

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Pixels
from cervscan.model.info import ModelInfo
from cervscan.screening.crowded_groups import CrowdedGroups
from cervscan.screening.detections import Detections
from cervscan.screening.grades import compute_high_grade_probabilities
from cervscan.slides.view import View

HIGH_GRADE, LOW_GRADE, CROWDED_GROUP = "high_grade", "low_grade", "crowded_group"
ROW_TITLES = {HIGH_GRADE: "High grade", LOW_GRADE: "Low grade", CROWDED_GROUP: "Crowded groups"}
_ROW_QUOTAS = {HIGH_GRADE: 12, LOW_GRADE: 6, CROWDED_GROUP: 12}  # unused slots go to other rows
MAX_FINDINGS = sum(_ROW_QUOTAS.values())

_CLUSTER_GAP_UM = 6  # between the boxes of two cells of one cluster
_MAX_CLUSTER_RADIUS_UM = 150  # a longer chain of cells is pictured only this far from its lead cell
_MAX_COMPARED = 2 * MAX_FINDINGS  # in each row
_DESCRIPTOR_PX, _RING_PX = 64, 6
_MIN_DESCRIPTOR_DISTANCE = 0.04  # the RMS difference of two ring profiles, in log intensity
_RINGS = (
    np.hypot(*np.indices((_DESCRIPTOR_PX,) * 2) - (_DESCRIPTOR_PX - 1) / 2) // _RING_PX
).ravel()
_RING_MEANS = np.array([(k == _RINGS) / (k == _RINGS).sum() for k in range(5)], np.float32)


@dataclass(frozen=True, eq=False)
class Finding:
    """A listed cell, a cluster of them, or a crowded group."""

    category: str
    score: float  # from 0 to 1; it orders the category's row
    box_level0: Floats  # xyxy, around all of it
    cell_count: int  # of listed cells
    lead_index: int | None  # of its strongest listed cell, unless it is shown as a crowded group
    group_index: int | None = None  # of the crowded group that it covers


@dataclass(frozen=True)
class FirstGallery:
    """The findings in the order shown, and how many of each category the slide has."""

    findings: list[Finding]
    totals: dict[str, int]


def select_findings(
    listed: Detections, groups: CrowdedGroups, view: View, info: ModelInfo
) -> FirstGallery:
    """Return the first gallery of a slide's listed cells and crowded groups."""
    group_boxes = geometry.clip(groups.boxes, view.size)
    boxes = np.vstack([view.from_level0(listed.boxes_level0), group_boxes])
    cell_indices, group_indices = shapely.STRtree(groups.outlines).query(
        shapely.points(geometry.centres(boxes[: len(listed)])),
        "dwithin",
        _CLUSTER_GAP_UM / view.mpp,
    )
    labels = _label_clusters(boxes, len(listed), cell_indices, group_indices, view.mpp)

    high = compute_high_grade_probabilities(listed, info)
    is_high = high >= 0.5
    scores = (listed.abnormality * np.where(is_high, high, 1)).round(4)
    # A cluster's lead cell is its strongest high-grade cell or, if it has none, its strongest.
    order = np.lexsort((-scores, ~is_high))
    leads = order[np.sort(np.unique(labels[order], return_index=True)[1])]

    def describe_cluster(lead: int) -> Finding:
        members = np.flatnonzero(labels == labels[lead])
        cells, center = members[members < len(listed)], geometry.centres(boxes[lead])
        reach = geometry.around(center, 2 * _MAX_CLUSTER_RADIUS_UM / view.mpp)
        cells = cells[(cells == lead) | (geometry.iou(boxes[cells], reach) > 0)]
        group = next(iter(group_indices[np.isin(cell_indices, cells)].tolist()), None)
        parts = boxes[cells if group is None else [*cells, len(listed) + group]]
        box = np.concatenate([parts[:, :2].min(0), parts[:, 2:].max(0)])
        category = HIGH_GRADE if is_high[lead] else LOW_GRADE
        return Finding(category, scores[lead], view.to_level0(box), len(cells), lead, group)

    # A group with a listed cell is also reached from the list of cells, so it scores half here.
    cell_counts = np.bincount(group_indices, minlength=len(group_boxes))
    group_scores = (groups.scores / (1 + (cell_counts > 0))).round(4)

    def describe_group(index: int) -> Finding:
        box, count = view.to_level0(group_boxes[index]), int(cell_counts[index])
        return Finding(CROWDED_GROUP, group_scores[index], box, count, None, index)

    def read_center(finding: Finding) -> Pixels:
        lead = finding.lead_index
        box = view.from_level0(finding.box_level0) if lead is None else boxes[lead]
        x, y = (geometry.centres(box) - _DESCRIPTOR_PX / 2).round().astype(int).tolist()
        return view.read(x, y, _DESCRIPTOR_PX, _DESCRIPTOR_PX)

    rows = {
        HIGH_GRADE: (describe_cluster, leads[is_high[leads]]),
        LOW_GRADE: (describe_cluster, leads[~is_high[leads]]),
        CROWDED_GROUP: (describe_group, np.argsort(-group_scores, kind="stable")),
    }
    queues = {
        category: _defer_lookalikes(map(describe, indices[:_MAX_COMPARED].tolist()), read_center)
        for category, (describe, indices) in rows.items()
    }
    totals = {category: len(indices) for category, (_, indices) in rows.items()}
    findings = [replace(f, box_level0=f.box_level0.round(1)) for f in _fill_rows(queues)]
    return FirstGallery(findings, totals)


def _label_clusters(
    boxes: Floats, cell_count: int, cell_indices: Integers, group_indices: Integers, mpp: float
) -> Integers:
    """Label the cells, and then the groups. Cells that touch or share a group get one label."""
    margins = np.array([-1, -1, 1, 1]) * _CLUSTER_GAP_UM / 2 / mpp
    first, second = geometry.touching(boxes[:cell_count] + margins)
    return geometry.components(
        len(boxes), np.append(first, cell_indices), np.append(second, group_indices + cell_count)
    )


def _defer_lookalikes(
    findings: Iterable[Finding], read_center: Callable[[Finding], Pixels]
) -> Iterable[Finding]:
    """Yield findings in order, except that one which looks like an earlier one comes last."""
    descriptors, deferred = np.empty((0, len(_RING_MEANS), 3)), []
    for finding in findings:
        descriptor = np.log1p(_RING_MEANS @ read_center(finding).reshape(-1, 3))
        distances = np.sqrt(np.square(descriptors - descriptor).mean((1, 2)))
        if distances.min(initial=np.inf) < _MIN_DESCRIPTOR_DISTANCE:
            deferred.append(finding)
        else:
            descriptors = np.vstack([descriptors, descriptor[None]])
            yield finding
    yield from deferred


def _fill_rows(queues: dict[str, Iterable[Finding]]) -> list[Finding]:
    """Give each row its quota, and then the unused slots. No group is shown twice."""
    selected: list[Finding] = []

    def is_new(finding: Finding) -> bool:
        return finding.group_index is None or all(
            finding.group_index != other.group_index for other in selected
        )

    for quotas in (_ROW_QUOTAS, dict.fromkeys(queues, MAX_FINDINGS)):
        for category, queue in queues.items():
            count = min(quotas[category], MAX_FINDINGS - len(selected))
            selected += islice(filter(is_new, queue), count)
    return sorted(selected, key=lambda f: (list(queues).index(f.category), -f.score))
