"""Taking in the decisions that a static review page exported."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.errors import LabelError
from cervscan.common.text import blaming
from cervscan.datasets.annotation import Label
from cervscan.datasets.qupath import read_decisions
from cervscan.results.entries import earlier_summaries
from cervscan.results.summary import Summary
from cervscan.review.catalogue import Catalogue, Row
from cervscan.review.decisions import Change, SlideDecisions
from cervscan.review.findings import Findings, boxes_of
from cervscan.screening.detections import cell_id, same_cells
from cervscan.slides.frame import Frame

_TRIED_CELLS = 5
_REPEAT_IOU = 0.7  # two cells of one screening never overlap this much


def import_decisions(
    catalogue: Catalogue,
    findings_of: Callable[[Row], Findings],
    name: str,
    content: bytes,
    reviewer: str,
) -> str:
    """Log a file's decisions as a reviewer's, except on decided cells. Says what it did."""
    with blaming(name):
        exported = read_decisions(Path(name), json.loads(content))
    row = _owner(catalogue, name, exported)
    findings = findings_of(row)
    decisions = SlideDecisions(catalogue, findings)
    labels = _without_repeats([label for _, label in exported])
    known = list(decisions.cells.values())
    boxes = findings.frame.boxes_from_qupath(np.array([label.box for label in labels]))
    changes = []
    for label, box, match in zip(labels, boxes, same_cells(boxes, boxes_of(known)), strict=True):
        identity = known[match].id if match >= 0 else cell_id(row.key, box.tolist())
        change = {"id": identity, "name": label.name, "box": label.box, "plane": label.plane or 0}
        if not decisions.is_decided(identity):
            with blaming(label.where):
                changes.append(msgspec.convert(change, Change))
    if changes:
        decisions.record(changes, reviewer)
    kept = len(labels) - len(changes)
    return f"{name}: {len(changes)} decisions added to {row.summary.slide}." + (
        f" {kept} cells were already decided here, and stay as they are." * bool(kept)
    )


def _owner(catalogue: Catalogue, name: str, exported: Sequence[tuple[str, Label]]) -> Row:
    """A cell's id is made from its box and its slide's content, so it shows whose a file is."""
    tried = exported[:_TRIED_CELLS]
    boxes = np.array([label.box for _, label in tried]).reshape(-1, 4)

    def made_them(summary: Summary) -> bool:
        source = summary.source
        own = Frame(source.to_qupath).boxes_from_qupath(boxes) if source.to_qupath else boxes
        ids = (cell_id(source.fingerprint or "", box) for box in own.tolist())
        return any(ours == theirs for ours, (theirs, _) in zip(ids, tried, strict=True))

    for row in catalogue.rows.values():
        is_namesake = name.startswith(Path(row.summary.source.path).stem)
        earlier = earlier_summaries(catalogue.root / row.folder) if is_namesake else []
        if row.summary.model and any(map(made_them, (row.summary, *(each for _, each in earlier)))):
            return catalogue.row(row.id)
    raise LabelError(
        f"{name}: it has no decision on any slide that is screened here. "
        "Choose a file that Export decisions saved, for a slide in this worklist."
    )


def _without_repeats(labels: Sequence[Label]) -> list[Label]:
    """0.2.0 exported a cell twice if it was decided after each of two runs. The later counts."""
    boxes = np.array([label.box for label in labels])
    first, second = geometry.touching(boxes)
    repeated = set(first[geometry.iou(boxes[first], boxes[second]) > _REPEAT_IOU].tolist())
    return [label for k, label in enumerate(labels) if k not in repeated]
