"""Showing what was read from annotated data."""

from collections.abc import Sequence

from rich.console import Console

from cervscan.cli.display import table
from cervscan.datasets.load import Dataset
from cervscan.datasets.place import Dropped

_SHOWN_CONFLICTS = 20


def describe_datasets(datasets: Sequence[Dataset], dropped: Dropped, console: Console) -> None:
    """Print each source's format, size and coverage, and the labels that were left out."""
    rows = []
    for dataset in datasets:
        images = dataset.images
        coverage = {zone.covers for image in images for zone in image.zones}
        names = sorted(c if isinstance(c, str) else "+".join(sorted(c)) for c in coverage)
        cells = sum(len(image.classes) for image in images)
        area = f"{sum(image.exhaustive_um2 for image in images) / 1e6:.2f}"
        groups = len({image.group for image in images})
        rows.append(
            [
                dataset.source,
                dataset.format,
                ", ".join(names) or "none",
                area,
                len(images),
                groups,
                cells,
            ]
        )
    console.print(
        table(
            ["Source", "format", "exhaustive for", "in mm²", "images", "groups", "cells"], rows, 3
        )
    )
    for dataset in datasets:
        if dataset.unannotated_images:
            console.print(
                f"{dataset.source}: {dataset.unannotated_images} images have no annotations, "
                "and are left out."
            )
        for note in dataset.notes:
            console.print(note)
    conflicts = [each for dataset in datasets for each in dataset.conflicts]
    for conflict in conflicts[:_SHOWN_CONFLICTS]:
        console.print(f"Two labels on one cell, so neither is used: {conflict}.")
    if dropped:
        console.print(
            table(
                ["Dropped", "why", "labels"], [(*key, n) for key, n in sorted(dropped.items())], 2
            )
        )
