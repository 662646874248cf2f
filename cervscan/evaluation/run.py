"""Evaluating one model, or an old and a new one, for the command and for Python alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cervscan.batch.inputs import Input, find_inputs
from cervscan.batch.job import Job
from cervscan.batch.run import Observer, run_batch
from cervscan.common.errors import CervscanError, LabelError
from cervscan.datasets.diagnoses import left_out_note, read_diagnoses
from cervscan.datasets.load import Dataset, load_dataset
from cervscan.datasets.place import Dropped
from cervscan.datasets.reviewed import holds_reviews
from cervscan.engines.select import load_engine
from cervscan.evaluation.cells import flattered, scorable, score_cells
from cervscan.evaluation.report import Scored, write_evaluation
from cervscan.evaluation.slides import DiagnosedSlide, score_slides
from cervscan.model import bethesda
from cervscan.results.load import Result, load_results
from cervscan.results.reviews import CONCLUSIONS
from cervscan.results.worklist import ranked
from cervscan.screening.scan import Progress

_OLD_MODEL_FOLDER = "old-model"


@dataclass(frozen=True)
class Watchers:
    """Who is told how an evaluation goes."""

    read: Callable[[Sequence[Dataset], Dropped], None] = lambda datasets, dropped: None
    scanning: Callable[[], AbstractContextManager[Progress]] = lambda: nullcontext(lambda *_: None)
    screening: Callable[[], AbstractContextManager[Observer]] = lambda: nullcontext(Observer())


def evaluate(
    data: Sequence[Path],
    output: Path,
    models: Sequence[Path | None],
    table: Path | None,
    job: Job,
    watchers: Watchers,
) -> dict[str, Any]:
    """Write and return the figures of the last of `models`, compared with any before it.

    With a `table` of diagnoses, whole slides are scored. Otherwise labelled cells are. A reviewed
    results folder stands for its slides, and brings its conclusions as the table.
    """
    if len(models) > 2:
        raise CervscanError("Give one model, or two to compare: the old one, and then the new.")
    jobs = [replace(job, model=model and model.absolute()) for model in models or [None]]
    if not table and len(data) == 1 and holds_reviews(data[0]):
        table = data[0] / CONCLUSIONS
    if table:
        folders = [output / _OLD_MODEL_FOLDER, output][-len(jobs) :]
        scored = [_slides(data, table, *each, watchers) for each in zip(jobs, folders, strict=True)]
    else:
        scored = _cells(data, jobs, watchers)
    named = [(job.model, each) for job, each in zip(jobs, scored, strict=True)]
    return write_evaluation(output, named, [*data, *filter(None, [table])])


def _cells(data: Sequence[Path], jobs: Sequence[Job], watchers: Watchers) -> list[Scored]:
    """Both models are scored in the classes of the last, so that they face the same labels."""
    engines = [load_engine(job.model, job.engine, job.device) for job in jobs]
    info, settings = engines[-1].info, jobs[0].settings
    datasets = [load_dataset(source, settings.mpp, info.normal_classes) for source in data]
    dropped = sum((dataset.dropped for dataset in datasets), Counter[tuple[str, str]]())
    images = scorable(datasets, info, dropped)
    watchers.read(datasets, dropped)
    with watchers.scanning() as progress:
        return [score_cells(images, each, settings.threshold, progress, info) for each in engines]


def _slides(
    data: Sequence[Path], table: Path, job: Job, output: Path, watchers: Watchers
) -> Scored:
    reviewed = list(filter(holds_reviews, data))
    inputs = find_inputs(source for source in data if source not in reviewed).slides
    stored = (result for folder in reviewed for result in load_results(folder))
    inputs += {each.path: Input(each.path, each.slide) for each in stored if not each.area}.values()
    diagnoses = read_diagnoses(table, {each.path: each.name for each in inputs})
    labels = diagnoses.by_slide
    if len({each == bethesda.NORMAL for each in labels.values()}) < 2:
        raise LabelError(f"{table}: it needs both normal and abnormal slides. Add some.")
    with watchers.screening() as observer:
        rows = run_batch([each for each in inputs if each.path in labels], job, output, observer)
    trained_on = set(load_engine(job.model, job.engine, "cpu").info.provenance.training_images)
    slides, sha256, seen = [], "", 0
    for each, entries in rows.items():
        areas = [summary for _, summary in ranked(entries)]
        first, statuses = areas[0], {area.status for area in areas}
        results = (Result.of(output / entry.folder, entry.summary) for entry in entries)
        scores = [score for result in results for score in result.detections.abnormality.tolist()]
        mm2 = sum(area.quality.specimen_mm2 for area in areas if area.quality)
        status = first.status if len(statuses) == 1 else "unreliable"
        slides.append(
            DiagnosedSlide(first.slide, labels[each.path], status, first.priority, scores, mm2)
        )
        sha256 = first.model.sha256 if first.model else sha256
        seen += (first.source.fingerprint or "")[:16] in trained_on
    scored = score_slides(slides, sha256)
    warnings = scored.figures["warnings"]
    warnings += [flattered(seen)] * bool(seen)
    warnings += diagnoses.notes
    if unlabelled := [each.name for each in inputs if each.path not in labels]:
        warnings.append(left_out_note("slides with no diagnosis", unlabelled))
    return scored
