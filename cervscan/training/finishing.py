"""The end of a run: exporting the fast model, and comparing it with the one it started from."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cervscan.datasets.labelled import LabelledImage
from cervscan.engines.engine import Engine
from cervscan.engines.select import load_engine
from cervscan.evaluation.cells import flattered, score_cells
from cervscan.evaluation.measurements import Measured
from cervscan.evaluation.report import Scored, write_evaluation
from cervscan.evaluation.slides import DiagnosedSlide, score_slides
from cervscan.export.to_onnx import export
from cervscan.model.files import bundled_model, export_path
from cervscan.model.info import ModelInfo
from cervscan.model.weights import load_model
from cervscan.screening.pipeline import screen_slide
from cervscan.screening.scan import Progress
from cervscan.screening.settings import Settings
from cervscan.slides.slide import Slide
from cervscan.training.folder import MODEL_FILE
from cervscan.training.forgetting import measure_forgetting
from cervscan.training.plan import Plan


class Trained(NamedTuple):
    """What a run made."""

    model: Path
    info: ModelInfo
    evaluation: dict[str, Any] | None  # as evaluation.json, if there was anything to compare

    def __repr__(self) -> str:
        verdict = self.evaluation["comparison"]["verdict"] if self.evaluation else "not compared"
        return f"<Trained {self.model}: {verdict}>"


def finish(plan: Plan, info: ModelInfo, report: Callable[[str, int, int], None]) -> Trained:
    """Export the run's model. After fine-tuning, score both models on what was held out."""
    settings, model = plan.settings, plan.settings.output / MODEL_FILE
    report("Exporting", 0, 1)
    export(model, export_path(model, "int8"), "int8")
    report("Exporting", 1, 1)
    if not (settings.base and plan.base):
        return Trained(model, info, None)
    forgetting: Sequence[Measured | None] = (None, None)
    if plan.replay:
        forgetting = measure_forgetting(plan.replay, plan.base, load_model(model))
    if not (all(forgetting) or any(image.is_scorable or image.diagnosis for image in plan.val)):
        return Trained(model, info, None)
    engines = {
        "old": starting_engine(plan, settings.device),
        "new": load_engine(model, device=settings.device),
    }
    scored = [
        _score(plan, engine, measured, partial(report, f"Testing the {name} model"))
        for (name, engine), measured in zip(engines.items(), forgetting, strict=True)
    ]
    models = list(zip((settings.base, model), scored, strict=True))
    return Trained(
        model, info, write_evaluation(settings.output, models, settings.val or settings.data)
    )


def starting_engine(plan: Plan, device: str) -> Engine:
    """Return the model that a run starts from, as `detect` would run it."""
    assert plan.settings.base
    is_bundled = plan.settings.base.read_bytes() == bundled_model().read_bytes()
    return load_engine(None if is_bundled else plan.settings.base, device=device)


def _score(plan: Plan, engine: Engine, forgetting: Measured | None, progress: Progress) -> Scored:
    labelled = [image for image in plan.val if image.is_scorable and not image.diagnosis]
    diagnosed, slides = [image for image in plan.val if image.diagnosis], []
    parts = [score_cells(labelled, engine, None, progress, plan.info)] if labelled else []
    for image in diagnosed:
        slides.append(_screen(image, engine, plan.info))
        progress(len(slides), len(diagnosed))
    if slides:
        parts.append(score_slides(slides, engine.sha256))
        if seen := sum(i.fingerprint in engine.info.provenance.training_images for i in diagnosed):
            parts[-1].figures["warnings"].append(flattered(seen))
    if forgetting:
        description = f"{forgetting.support['replay_recall'].cases} remembered abnormal cells."
        metrics = {"description": description, "warnings": [], "overall": forgetting.overall}
        parts.append(Scored(engine.sha256, metrics, [forgetting]))
    figures = {key: value for part in parts for key, value in part.figures.items()}
    figures["overall"] = {k: v for part in parts for k, v in part.figures["overall"].items()}
    figures["description"] = "Held out: " + " ".join(part.figures["description"] for part in parts)
    figures["warnings"] = [each for part in parts for each in part.figures["warnings"]]
    return Scored(engine.sha256, figures, [part.measured[0] for part in parts], parts[0].tasks)


def _screen(image: LabelledImage, engine: Engine, info: ModelInfo) -> DiagnosedSlide:
    is_overridden = image.scale.source == "--override-mpp"
    settings = Settings(image.scale.x, image.scale.x if is_overridden else None)
    with Slide(image.path) as slide:
        found = screen_slide(slide, engine, settings)
    confirmed = image.boxes[~np.isin(image.classes, info.normal_classes)]
    scores = np.append(found.detections.abnormality, 0)  # `locate` gives -1 for an unlisted cell
    return DiagnosedSlide(
        *(image.path.name, str(image.diagnosis), found.status, found.priority),
        *(scores[:-1].tolist(), found.quality.specimen_mm2),
        scores[found.detections.locate(confirmed)].tolist(),
    )
