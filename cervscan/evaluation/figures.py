"""The figures of an evaluation, with intervals bootstrapped by slide or patient."""

from functools import cached_property
from typing import Any

import numpy as np

from cervscan.common.arrays import Floats
from cervscan.evaluation.intervals import (
    RESAMPLES,
    Figure,
    plain,
    proportion_bounds,
    ratio,
    with_interval,
)
from cervscan.evaluation.measurements import FalseAlarms, Measured, Support
from cervscan.evaluation.tasks import COCO_FIGURES, Tasks
from cervscan.screening.candidates import FLOOR
from cervscan.screening.detections import COUNTED_FROM

_WANTED_RECALLS = (80, 90, 95)
_CURVE_THRESHOLDS = np.arange(1, 100) / 100
MISSED, NO_LABEL = "(not found)", "(no label)"


class Figures:
    """Computes each figure with any weight on each image, which is all that a bootstrap needs."""

    def __init__(self, tasks: Tasks, threshold: float) -> None:
        self._tasks, self._threshold = tasks, threshold
        outcomes, is_normal = tasks.outcomes, tasks.info.is_normal
        self._truth, self._found = outcomes.truth, outcomes.found
        count = len(outcomes.images)
        self._mm2 = np.array(outcomes.abnormal_mm2)
        counted = self._truth.scores[:, is_normal].any(1) & self._truth.known.all(1)
        self._normals = np.bincount(self._truth.image[counted], minlength=count)
        groups = np.unique([image.group for image in outcomes.images], return_inverse=True)[1]
        self.group_count = int(groups.max()) + 1
        draws = np.random.default_rng(0).multinomial(
            self.group_count, np.full(self.group_count, 1 / self.group_count), RESAMPLES
        )
        self._draws = draws[: RESAMPLES * (self.group_count > 1)].astype(float)
        self._groups = groups

    @cached_property
    def measured(self) -> Measured:
        """The overall figures."""
        tasks = self._tasks
        resampled = [self._weighted(draw[self._groups]) for draw in self._draws]
        overall = {
            name: with_interval(value, (row[name] for row in resampled))
            for name, value in tasks.headline().items()
        } | self._at(self._threshold)
        with_cells = len(set(self._groups[self._truth.image[tasks.abnormal.truth]]))
        finding = Support(
            with_cells, "slides or patients with abnormal cells", tasks.abnormal.truth_count
        )
        support = dict.fromkeys(overall, Support(self.group_count, "slides or patients"))
        support |= {"recall": finding, "abnormal_AP50": finding}
        matches, scores = tasks.abnormal, np.zeros(len(self._truth))
        is_listed, is_hit = matches.scores >= self._threshold, matches.partner >= 0
        scores[matches.partner[is_listed & is_hit]] = matches.scores[is_listed & is_hit]
        groups = np.where(is_listed & ~is_hit, self._groups[self._found.image[matches.found]], -1)
        false_alarms = FalseAlarms(
            "false_alarms_per_mm2",
            [matches.scores[groups == group] for group in range(self.group_count)],
            np.bincount(self._groups, self._mm2),
        )
        return Measured(
            overall, resampled, support, {"recall": scores[matches.truth]}, false_alarms
        )

    def summary(self) -> dict[str, Any]:
        """Return everything, in percent or per the unit in its name."""
        tasks, values = self._tasks, self._tasks.figures()

        def figure(name: str, value: float) -> Figure:
            return with_interval(value, (row[name] for row in self.measured.resampled))

        return {
            "threshold": self._threshold,
            "images": len(self._groups),
            "groups": self.group_count,
            "overall": self.measured.overall,
            "thresholds": list(map(self._for_recall, _WANTED_RECALLS)),
            "classes": {
                name: {"cells": matches.truth_count}
                | {key: figure(f"{name}/{key}", values[f"{name}/{key}"]) for key in COCO_FIGURES}
                for name, matches in tasks.by_class.items()
            },
            "curve": [
                {"threshold": threshold}
                | {
                    k: plain(v)
                    for k, v in self._operating(threshold, np.ones(len(self._groups))).items()
                }
                for threshold in _CURVE_THRESHOLDS.tolist()
            ],
            "confusion": self._confusion(),
        }

    def _for_recall(self, percent: int) -> dict[str, Any]:
        """Return the highest threshold that lists so many of the abnormal cells, and its cost."""
        matches = self._tasks.abnormal
        hits, needed = (
            matches.scores[matches.partner >= 0],
            -(-percent * matches.truth_count // 100),
        )
        if not 0 < needed <= len(hits) or hits[needed - 1] < FLOOR:
            return {"wanted": percent, "threshold": None}
        threshold = float(np.floor(hits[needed - 1] * 1000 + 1e-6) / 1000)
        return {"wanted": percent, "threshold": threshold} | self._at(threshold)

    def _at(self, threshold: float) -> dict[str, Figure]:
        resampled = [self._operating(threshold, draw[self._groups]) for draw in self._draws]
        values, count = (
            self._operating(threshold, np.ones(len(self._groups))),
            self._tasks.abnormal.truth_count,
        )
        least = (
            {"recall": proportion_bounds(round(values["recall"] * count / 100), count)}
            if count
            else {}
        )
        return {
            name: with_interval(value, (row[name] for row in resampled), least.get(name))
            for name, value in values.items()
        }

    def _weighted(self, weights: Floats) -> dict[str, float]:
        return self._tasks.figures(weights) | self._operating(self._threshold, weights)

    def _operating(self, threshold: float, weights: Floats) -> dict[str, float]:
        """A false alarm is a listed cell that matches no labelled abnormal cell."""
        matches = self._tasks.abnormal
        listed, hit = matches.scores >= threshold, matches.partner >= 0
        each = weights[self._found.image[matches.found]]
        among_normals = self._found.known[matches.found].all(1)
        return {
            "recall": ratio(
                100 * each[listed & hit].sum(), weights[self._truth.image[matches.truth]].sum()
            ),
            "false_alarms_per_mm2": ratio(each[listed & ~hit].sum(), (weights * self._mm2).sum()),
            "false_alarms_per_1000_normal": ratio(
                1000 * each[listed & ~hit & among_normals].sum(), (weights * self._normals).sum()
            ),
        }

    def _confusion(self) -> dict[str, Any]:
        """Rows are labels and columns are calls, as `detect` would make them."""
        info, found = self._tasks.info, self._found
        listed, names = (
            found.abnormality >= self._threshold,
            found.named(self._threshold, info).classes,
        )
        if info.normal_classes:  # what is not listed has, to a user, been called normal
            names[~listed] = np.array(info.normal_classes)[
                found.scores[~listed][:, info.is_normal].argmax(1)
            ]
        called = listed | ((found.objectness >= COUNTED_FROM) & bool(info.normal_classes))
        matches = self._tasks.pair(called)
        labels = np.array(info.classes)[self._truth.scores.argmax(1)]
        rows, columns = [*info.classes, NO_LABEL], [*info.classes, MISSED]
        counts = np.zeros((len(rows), len(columns)), int)
        for index, partner in zip(matches.found, matches.partner, strict=True):
            column = columns.index(names[index])
            if partner >= 0 or found.known[index, column]:
                counts[rows.index(labels[partner]) if partner >= 0 else -1, column] += 1
        for index in np.setdiff1d(matches.truth, matches.partner):
            counts[rows.index(labels[index]), -1] += 1
        return {"labelled": rows, "called": columns, "counts": counts.tolist()}
