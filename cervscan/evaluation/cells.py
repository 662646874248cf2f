"""Evaluating a model on labelled cells."""

from collections.abc import Sequence

from cervscan.common.errors import LabelError
from cervscan.datasets.labelled import LabelledImage
from cervscan.datasets.load import Dataset
from cervscan.datasets.place import Dropped
from cervscan.datasets.split import held_out
from cervscan.datasets.taxonomy import Taxonomy
from cervscan.engines.engine import Engine
from cervscan.evaluation.figures import Figures
from cervscan.evaluation.outcomes import observe, pool
from cervscan.evaluation.report import Scored
from cervscan.evaluation.tasks import Tasks
from cervscan.model.info import ModelInfo
from cervscan.screening.scan import Progress


def scorable(datasets: Sequence[Dataset], info: ModelInfo, dropped: Dropped) -> list[LabelledImage]:
    """Return the images that have an exhaustively labelled area, in a model's classes.

    Of a source with a split of its own, only the test part counts, or else the validation part.
    """
    taxonomy = Taxonomy.of_model(info)
    chosen = [image for dataset in datasets for image in held_out(dataset, ("test", "val"))]
    images = [taxonomy.apply(image, dropped) for image in chosen if image.is_scorable]
    if not images:
        raise LabelError(
            f"{datasets[0].source}: no area is labelled exhaustively. "
            "Mark some with Region* in QuPath."
        )
    names = {name for image in chosen for name in image.classes}
    if names and not any(image.classes for image in images):
        raise LabelError(
            f"{datasets[0].source}: none of its classes ({', '.join(sorted(names))}) is among the "
            f"model's ({', '.join(info.classes)}). Rename them, or train a model on them."
        )
    return images


def flattered(seen: int) -> str:
    """Return the warning for data of which a model has seen some."""
    return f"The model was trained on {seen} of these images, so the figures flatter it."


def score_cells(
    images: Sequence[LabelledImage],
    engine: Engine,
    threshold: float | None,
    progress: Progress,
    info: ModelInfo | None = None,
) -> Scored:
    """Scan labelled images whose classes are those of `info`, or else of the engine's model."""
    parts = []
    for image in images:
        parts.append(observe(image, engine, info))
        progress(len(parts), len(images))
    tasks = Tasks(pool(parts), info or engine.info)
    figures = Figures(tasks, engine.info.threshold if threshold is None else threshold)
    trained_on = set(engine.info.provenance.training_images)
    seen = sum(image.fingerprint in trained_on for image in images)
    description = (
        f"{len(images)} images, with {engine}. Figures are percentages or rates, with 95% "
        f"intervals from resampling their {figures.group_count} slides, patients or blocks."
    )
    warnings = [flattered(seen)] * bool(seen)
    summary = {"description": description, "warnings": warnings} | figures.summary()
    return Scored(engine.sha256, summary, [figures.measured], tasks)
