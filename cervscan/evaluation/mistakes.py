"""Pictures of the worst misses and false alarms."""

from typing import Any

import numpy as np

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Integers
from cervscan.evaluation.matching import overlaps
from cervscan.evaluation.outcomes import Cells
from cervscan.evaluation.tasks import Tasks
from cervscan.screening.gallery import CropReader
from cervscan.slides.slide import Slide

_SHOWN = 18
_ON_THE_CELL_IOU = 0.35  # a box of 25 µm that is under about 10 µm off


def worst_mistakes(tasks: Tasks, threshold: float) -> dict[str, list[dict[str, Any]]]:
    """Return the most severe, lowest scored misses and the highest scored false alarms.

    A label that matches no detection may still have one on it, which a neighbouring label took.
    """
    matches, truth, found = tasks.abnormal, tasks.outcomes.truth, tasks.outcomes.found
    is_listed, hit = matches.scores >= threshold, matches.partner >= 0
    missed = np.setdiff1d(matches.truth, matches.partner[hit & is_listed])
    given = np.zeros(len(truth.boxes_level0))
    label, cell, overlap = overlaps(tasks.outcomes)
    is_on = overlap > _ON_THE_CELL_IOU
    np.maximum.at(given, label[is_on], found.abnormality[cell[is_on]])
    is_near = given[missed] >= threshold
    missed = missed[np.lexsort((given[missed], -truth.scores[missed].argmax(1), is_near))]
    misses = _cards(tasks, truth, missed[:_SHOWN], given)
    for card in misses:
        if card["score"] >= threshold:
            card["place"] += ". Listed, but the box is off its label or matched a neighbour's"
    alarms = matches.found[~hit & is_listed]
    near = f", {is_near.sum():,} of them with a listed box nearby" * bool(is_near.any())
    return {
        f"The worst of {len(missed):,} misses{near}": misses,
        f"The worst of {len(alarms):,} false alarms": _cards(
            tasks, found, alarms[:_SHOWN], found.abnormality
        ),
    }


def _cards(tasks: Tasks, cells: Cells, which: Integers, scores: Floats) -> list[dict[str, Any]]:
    cards, names = [], cells.named(0, tasks.info).classes
    for index in which:
        image = tasks.outcomes.images[cells.image[index]]
        with Slide(image.path) as slide:
            picture = CropReader(slide, image.scale).picture(cells.boxes_level0[index])
        x, y = geometry.centres(cells.boxes_level0[index])
        cards.append(
            {
                "name": str(names[index]),
                "score": scores[index],
                "place": f"{image.path.name} at {x:.0f}, {y:.0f}",
                "picture": picture,
            }
        )
    return cards
