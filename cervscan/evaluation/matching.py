"""Matching detections to labels with pycocotools, at any number of them."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.evaluation.outcomes import Outcomes

_RECALL_POINTS = np.linspace(0, 1, 101)
_CONFIDENCE = 0.9  # of each bound
_FEWEST_CELLS = 20  # cells of one slide are alike, so a handful says less than the bounds assume
_GROUPS_PER_BUCKET = 8


@dataclass(frozen=True)
class Matches:
    """One class's ranked detections and their verdicts."""

    truth: Integers  # indices of the labels that count
    found: Integers  # indices of the detections that count, best first
    scores: Floats
    partner: Integers  # for each of `found`, the label that it matches at IoU 0.5, or -1
    hits: Sequence[Integers]  # at each of COCO's ten IoUs, the places in `found` that match

    @property
    def truth_count(self) -> int:
        """How many labels there are to find."""
        return len(self.truth)

    def recall_at(self, threshold: float) -> float:
        """Return the share of labels that are found at a threshold."""
        hits = (self.partner[self.scores >= threshold] >= 0).sum()
        return float(hits / self.truth_count) if self.truth_count else np.nan

    def threshold_near(self, current: float, recall: float) -> float:
        """Move a threshold only as far as the labels show that it must, to reach a recall.

        The threshold that gives the recall is a quantile of the labelled cells' scores. This is the
        nearest value within that quantile's confidence interval, to three decimals.
        """
        if (count := self.truth_count) < _FEWEST_CELLS:
            return current
        scores = np.zeros(count + 2)  # best first; a missed cell scores 0
        scores[0], hits = 1, self.scores[self.partner >= 0]
        scores[1 : len(hits) + 1] = hits
        found = np.arange(1, count + 1)
        log_ways = np.cumsum(np.log((count + 1 - found) / found))
        odds = np.append(0, log_ways + found * np.log(recall / (1 - recall)))
        chances = np.cumsum(np.exp(odds - np.logaddexp.reduce(odds)))  # binomial, cumulative
        fewest, most = np.searchsorted(chances, [1 - _CONFIDENCE, _CONFIDENCE])
        return float(
            np.floor(np.clip(current, scores[most + 1], scores[fewest]) * 1000 + 1e-6) / 1000
        )

    def coco_figures(self, truth_weights: Floats, found_weights: Floats) -> Floats:
        """Return AP, AP50 and AR as COCO defines them, or NaN. Each cell counts by its weight."""
        if not (total := truth_weights[self.truth].sum()):
            return np.full(3, np.nan)
        weights = found_weights[self.found]
        ranks, aps, recalls = np.maximum(np.cumsum(weights), 1e-9), [], []
        for at in self.hits:
            found = np.cumsum(weights[at])
            envelope = np.maximum.accumulate(np.append(found / ranks[at], 0)[::-1])[::-1]
            aps.append(envelope[np.searchsorted(found / total, _RECALL_POINTS)].mean())
            recalls.append(weights[at].sum() / total)
        return np.array([np.mean(aps), aps[0], np.mean(recalls)])


def overlaps(outcomes: Outcomes) -> tuple[Integers, Integers, Floats]:
    """Return each label and detection that meet on one image, and their IoU."""
    spacing = max(image.size[0] for image in outcomes.images) + 1
    truth, found = (
        cells.boxes_level0 + np.outer(cells.image * spacing, (1, 0, 1, 0))
        for cells in (outcomes.truth, outcomes.found)
    )
    i, j = geometry.touching(truth, found)
    return i, j, geometry.iou(truth[i], found[j])


def neighbourhoods(outcomes: Outcomes) -> tuple[Integers, Integers]:
    """Bucket labels and detections so that no two in different buckets could ever match.

    COCO's matching is quadratic in the boxes of one image. Handing it each bucket as an image
    gives the same matches, and makes a whole slide feasible.
    """
    truth, found = outcomes.truth, outcomes.found
    i, j, overlap = overlaps(outcomes)
    close = overlap > 0.49
    count = len(truth.boxes_level0)
    groups = geometry.components(count + len(found.boxes_level0), i[close], j[close] + count)
    # Labels come first, so each group with a label is numbered by one.
    buckets = np.where(groups < count, groups // _GROUPS_PER_BUCKET, count + groups // 4096)
    return buckets[:count], buckets[count:]


def match(
    outcomes: Outcomes, buckets: tuple[Integers, Integers], truth: Mask, found: Mask, scores: Floats
) -> Matches:
    """Score the flagged detections against the flagged labels, as one class."""
    labels = np.flatnonzero(truth)
    ranked = np.flatnonzero(found)[np.argsort(-scores[found], kind="stable")]
    partners = np.full((10, len(scores)), -1)

    def matches() -> Matches:
        hits = [np.flatnonzero(row >= 0) for row in partners[:, ranked]]
        return Matches(labels, ranked, scores[ranked], partners[0, ranked], hits)

    if not (len(labels) and len(ranked)):
        return matches()
    used = np.union1d(buckets[0][labels], buckets[1][ranked])
    images = np.searchsorted(used, buckets[0]), np.searchsorted(used, buckets[1])
    with contextlib.redirect_stdout(io.StringIO()):
        run = COCOeval(
            _coco(outcomes.truth.boxes_level0, labels, images[0], np.ones(len(truth)), len(used)),
            _coco(outcomes.found.boxes_level0, ranked, images[1], scores, len(used)),
            "bbox",
        )
        run.params.maxDets = [len(ranked)]
        run.params.areaRng, run.params.areaRngLbl = [[0, np.inf]], ["all"]
        run.evaluate()
    for result in filter(None, run.evalImgs):
        partners[:, np.array(result["dtIds"], int) - 1] = result["dtMatches"] - 1
    return matches()


def _coco(
    boxes: Floats, which: Integers, images: Integers, scores: Floats, image_count: int
) -> COCO:
    xywh = np.hstack([boxes[:, :2], geometry.sizes(boxes)])
    rows = zip(
        which.tolist(),
        images[which].tolist(),
        xywh[which].tolist(),
        scores[which].tolist(),
        strict=True,
    )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(image_count)],
        "categories": [{"id": 1}],
        "annotations": [
            {
                "id": index + 1,
                "image_id": image,
                "category_id": 1,
                "bbox": box,
                "score": score,
                "area": 1,
                "iscrowd": 0,
            }
            for index, image, box, score in rows
        ],
    }
    coco.createIndex()
    return coco
