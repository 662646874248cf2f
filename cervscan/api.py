"""The Python interface."""

from __future__ import annotations  # so that `inspect` needs no lazily imported name

import os
import shlex
import warnings
from collections.abc import Collection, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import shapely

from cervscan.common.errors import SlideError
from cervscan.engines.select import load_engine
from cervscan.screening.pipeline import Screening, screen_slide
from cervscan.screening.scan import Progress
from cervscan.screening.settings import Settings
from cervscan.slides.slide import Slide

if TYPE_CHECKING:
    from cervscan.results.load import Result
    from cervscan.training.finishing import Trained

StrPath = str | PathLike[str]


class Screener:
    """A model that is loaded once, for any number of slides."""

    def __init__(
        self, model: StrPath | None = None, engine: str = "auto", device: str = "auto"
    ) -> None:
        self.engine = load_engine(_path(model), engine, device)

    def detect(
        self,
        path: StrPath,
        *,
        area: int | None = None,
        mpp: float | None = None,
        override_mpp: float | None = None,
        threshold: float | None = None,
        all_cells: bool = False,
        preparation: str = "liquid-based",
        region: StrPath | None = None,
        output: StrPath | None = None,
        progress: Progress | None = None,
    ) -> Screening:
        """Screen a slide or image, with the options of `cervscan detect`.

        `area` chooses one of a file's several scanned areas, from 1. Nothing is written unless
        `output` names a results folder. `progress` is called with the windows done and their
        total. Raises `SlideError` if the slide cannot be screened, which `output` then records.
        """
        settings, drawn = (
            Settings(mpp, override_mpp, threshold, all_cells, preparation),
            _drawn(region),
        )
        if output is None or not os.path.lexists(path):
            with Slide(Path(path), area) as slide:
                return screen_slide(slide, self.engine, settings, drawn, progress)

        from cervscan.batch.job import region_digest
        from cervscan.results.report import report
        from cervscan.results.store import Store, Subject

        subject = Subject.at(Path(path), Path(path).name, region_digest(drawn and drawn.wkb))
        area_count = 1
        try:
            with Slide(Path(path), area) as slide:
                area_count = len(slide.reader.areas)
                screening = screen_slide(
                    slide, self.engine, settings, drawn, progress, pictures=True
                )
                made = report(screening, slide)
        except SlideError as error:
            if area_count == 1 or area in range(1, area_count + 1):  # else the call is at fault
                with Store(Path(output), warnings.warn) as store:
                    store.admit([subject])
                    reason = str(error).removeprefix(f"{Path(path)}: ")
                    store.fail(subject, reason, area if area_count > 1 else None, area_count)
            raise
        with Store(Path(output), warnings.warn) as store:
            store.admit([subject])
            store.finish(subject, made)
        return screening


def detect(
    path: StrPath,
    *,
    model: StrPath | None = None,
    engine: str = "auto",
    device: str = "auto",
    **options: Any,
) -> Screening:
    """Screen one slide or image. `options` are those of `Screener.detect`."""
    return Screener(model, engine, device).detect(path, **options)


def detect_many(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath = "cervscan-results",
    *,
    model: StrPath | None = None,
    engine: str = "auto",
    device: str = "auto",
    region: StrPath | None = None,
    cases: StrPath | None = None,
    force: bool = False,
    cluster: str | None = None,
    timeout: float = 300,
    **settings: Any,
) -> list[Result]:
    """Do what `cervscan detect` does, and return the inputs' results in their order.

    A slide that cannot be screened raises nothing: its result's status is `failed`. `settings` are
    `mpp`, `override_mpp`, `threshold`, `all_cells` and `preparation`.
    """
    from cervscan.batch.inputs import find_inputs
    from cervscan.batch.job import Job
    from cervscan.batch.run import Observer, run_batch
    from cervscan.results.cases import CaseTable
    from cervscan.results.load import Result
    from cervscan.results.model_fit import format_misfit_warning

    root = Path(output)
    drawn, found = _drawn(region), find_inputs(_paths(inputs), root)
    if found.passed_over:
        warnings.warn(f"Not slides: {', '.join(map(str, found.passed_over))}", stacklevel=2)
    weights = None if model is None else Path(model).absolute()
    job = Job(Settings(**settings), weights, engine, device, drawn and drawn.wkb, timeout)
    table = None if cases is None else CaseTable.read(Path(cases))
    rows = run_batch(found.slides, job, root, Observer(), force, cluster, table)
    results = [Result.of(root / e.folder, e.summary) for entries in rows.values() for e in entries]
    if warning := format_misfit_warning((r.summary for r in results), shlex.quote(str(root))):
        warnings.warn(warning, stacklevel=2)
    return results


def load(folder: StrPath) -> list[Result]:
    """Return the results that are stored in a folder, most urgent first."""
    from cervscan.results.load import load_results

    return load_results(Path(folder))


def train(
    data: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    start: StrPath | None = None,
    val: StrPath | Iterable[StrPath] = (),
    slide_labels: StrPath | None = None,
    teachers: StrPath | Iterable[StrPath] = (),
    dinov2: StrPath | None = None,
    size: str | None = None,
    without: Collection[str] = (),
    **settings: Any,
) -> Trained | None:
    """Do what `cervscan train` does. Under torchrun, only the first process returns anything.

    `start` is --from. `settings` are `epochs`, `batch_size`, `crop_px`, `learning_rate`, `seed`,
    `classes`, `merged`, `normal`, `mpp`, `model_mpp`, `device` and `resume`.
    """
    from cervscan.training import run
    from cervscan.training.folder import run_folder
    from cervscan.training.plan import make_plan
    from cervscan.training.settings import TrainingSettings

    settings |= {"data": _paths(data), "val": _paths(val), "teachers": _paths(teachers)}
    settings |= {
        "output": Path(output),
        "slide_labels": _path(slide_labels),
        "dinov2": _path(dinov2),
    }
    chosen = TrainingSettings.with_defaults(
        None if start is None else os.fspath(start), size, without, **settings
    )
    with run_folder(chosen):
        plan = make_plan(chosen)
        for note in (*plan.notes, *(note for each in plan.datasets for note in each.notes)):
            warnings.warn(note, stacklevel=2)
        return run.train(
            plan, lambda step: warnings.warn(step.warning, stacklevel=2) if step.warning else None
        )


def evaluate(
    data: StrPath | Iterable[StrPath],
    output: StrPath = "cervscan-evaluation",
    *,
    model: StrPath | Sequence[StrPath | None] | None = None,
    slide_labels: StrPath | None = None,
    engine: str = "auto",
    device: str = "auto",
    mpp: float | None = None,
    threshold: float | None = None,
) -> dict[str, Any]:
    """Do what `cervscan evaluate` does, and return the content of evaluation.json.

    `model` may be a pair, an old model and a new one. None is the bundled model.
    """
    from cervscan.batch.job import Job
    from cervscan.evaluation import run

    models = [model] if model is None or isinstance(model, str | PathLike) else model
    job = Job(Settings(mpp=mpp, threshold=threshold), None, engine, device)
    return run.evaluate(
        _paths(data),
        Path(output),
        list(map(_path, models)),
        _path(slide_labels),
        job,
        run.Watchers(),
    )


def _path(given: StrPath | None) -> Path | None:
    return None if given is None else Path(given)


def _paths(given: StrPath | Iterable[StrPath]) -> tuple[Path, ...]:
    return tuple(map(Path, [given] if isinstance(given, str | PathLike) else given))


def _drawn(region: StrPath | None) -> shapely.Geometry | None:
    if region is None:
        return None
    from cervscan.datasets.qupath import read_region

    return read_region(Path(region))
