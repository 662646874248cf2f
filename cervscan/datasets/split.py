"""Keeping training and validation data apart, by patient or slide."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from cervscan.common.errors import LabelError
from cervscan.datasets.annotation import part_named
from cervscan.datasets.labelled import LabelledImage
from cervscan.datasets.load import Dataset

VALIDATION_SHARE = 0.2
_TRIES = 200

Images = list[LabelledImage]


def held_out(dataset: Dataset, preference: Sequence[str]) -> Images:
    """Return the first of the named parts that a source has, or else all of it."""
    parts = ([image for image in dataset.images if image.part == part] for part in preference)
    return next(filter(None, parts), dataset.images)


def split(
    training: Sequence[Dataset], validation: Sequence[Dataset], seed: int
) -> tuple[Images, Images]:
    """Return the images to train and to validate on. A source's own test part is in neither."""
    train, val = [], [image for each in validation for image in held_out(each, ("val", "test"))]
    for dataset in training:
        own_train = [image for image in dataset.images if image.part in ("train", None)]
        if not own_train:
            _require_named_part(dataset)
            train += dataset.images
            continue
        train += own_train
        if not validation:
            val += [image for image in dataset.images if image.part == "val"]
    if not val:
        train, val = _random_split(train, seed)
    _check_apart(train, val)
    return train, val


def _require_named_part(dataset: Dataset) -> None:
    """A withheld part is trained on only if it is itself what the user gave."""
    parts = sorted({str(image.part) for image in dataset.images})
    if parts != [part_named(dataset.source.parent.name, dataset.source.stem)]:
        raise LabelError(
            f"{dataset.source}: it has no training part, only {' and '.join(parts)}. "
            "Add one, or give the directory or file of the part to train on."
        )


def _random_split(images: Images, seed: int) -> tuple[Images, Images]:
    """Of many seeded draws of groups, take the one that divides every class most nearly 80:20."""
    copies: dict[str, str] = {}  # a second copy of an image follows the first
    group_of = {image: copies.setdefault(image.fingerprint, image.group) for image in images}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    scorable = set()
    for image in images:
        counts[group_of[image]].update(image.classes)
        if image.is_scorable:
            scorable.add(group_of[image])
    # Abnormal slides are held out too, once there are enough to spare a fifth.
    abnormal = {group_of[image] for image in images if image.diagnosis and not image.is_negative}
    if len(abnormal) * VALIDATION_SHARE >= 1:
        scorable |= abnormal
        for image in (image for image in images if image.diagnosis):
            counts[group_of[image]][
                "slide: negative" if image.is_negative else "slide: abnormal"
            ] += 1
    # Without a negative slide, nothing would teach what a false alarm looks like.
    negative = {group_of[image] for image in images if image.is_negative}
    if len(negative) == 1:
        scorable -= negative
    if not scorable or len(counts) < 2:
        return images, []
    groups = [group for group in counts if group in scorable]
    totals = sum(counts.values(), Counter())
    table = np.array([[counts[group][name] / totals[name] for name in totals] for group in groups])
    size = max(round(VALIDATION_SHARE * len(groups)), 1)
    rng = np.random.default_rng(seed)
    draws = (rng.choice(len(groups), size, replace=False) for _ in range(_TRIES))

    def cost(draw: np.ndarray) -> tuple[bool, float]:
        takes_all = bool(negative) and negative <= {groups[index] for index in draw}
        return takes_all, _imbalance(table[draw].sum(0))

    best = min(draws, key=cost)
    chosen = {groups[index] for index in best}
    return (
        [image for image in images if group_of[image] not in chosen],
        [image for image in images if group_of[image] in chosen],
    )


def _imbalance(shares: np.ndarray) -> float:
    return float(
        np.abs(shares - VALIDATION_SHARE).sum() + (shares == 0).sum() + 2 * (shares > 0.99).sum()
    )


def _check_apart(train: Images, val: Images) -> None:
    by_content = {image.fingerprint: image for image in train}
    by_patient = {image.group: image for image in train if not image.group_is_guess}
    for image in val:
        if twin := by_content.get(image.fingerprint):
            raise LabelError(
                f"{image.path}: the same image is in the training data, as {twin.path}. "
                "Take it out of one side."
            )
        if twin := by_patient.get(image.group):
            raise LabelError(
                f"{image.path}: its patient or slide is in the training data too, in {twin.path}. "
                "Keep each on one side."
            )
