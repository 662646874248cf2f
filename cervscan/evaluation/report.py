"""An evaluation as JSON and as a page."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import cervscan
from cervscan.common.files import write_atomically
from cervscan.evaluation import words
from cervscan.evaluation.comparison import compare
from cervscan.evaluation.measurements import Measured
from cervscan.evaluation.mistakes import worst_mistakes
from cervscan.evaluation.tasks import Tasks
from cervscan.model.colours import class_colours
from cervscan.model.files import bundled_model
from cervscan.results.history import dated
from cervscan.results.pages import render
from cervscan.results.summary import now

FORMAT_VERSION = 1


class Scored(NamedTuple):
    """One model on some data."""

    sha256: str
    figures: dict[str, Any]
    measured: list[Measured]
    tasks: Tasks | None = None  # the matches behind the figures of labelled cells


def write_evaluation(
    folder: Path, models: Sequence[tuple[Path | None, Scored]], data: Sequence[Path]
) -> dict[str, Any]:
    """Write evaluation.json and evaluation.html, and return the former's content.

    `models` holds one model's file and score, or an old one's and then a new one's. An earlier
    evaluation in the folder is kept under its date.
    """
    (old_file, old), (new_file, new) = models[0], models[-1]
    figures: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "version": cervscan.__version__,
        "finished": now(),
        **_named(new_file, new),
        "data": [str(path.absolute()) for path in data],
        **new.figures,
    }
    if len(models) > 1:
        figures["comparison"] = _named(old_file, old) | compare(old.measured, new.measured)
        own = [each for each in old.figures["warnings"] if each not in figures["warnings"]]
        figures["warnings"] = [*figures["warnings"], *(f"Of the old model: {each}" for each in own)]
    tasks, plots = new.tasks, []
    if tasks:
        plots.append(_plot(figures, tasks))
    if "slides" in figures and any(slide["abnormal"] for slide in figures["slides"]):
        plots.append(_slide_plot(figures))
    page = render(
        "evaluation.html",
        figures=figures,
        subjects=words.subjects(figures),
        tables=words.tables(figures),
        missed=words.missed_slides(figures),
        plots=plots,
        mistakes=worst_mistakes(tasks, figures["threshold"]) if tasks else {},
        colours=class_colours(tasks.info) if tasks else {},
    )
    folder.mkdir(parents=True, exist_ok=True)
    texts = {"evaluation.json": json.dumps(figures, indent=1), "evaluation.html": page}
    for name, text in texts.items():
        if (path := folder / name).exists():
            path.replace(dated(path, "of"))
        write_atomically(path, text)
    return figures


def _named(model: Path | None, scored: Scored) -> dict[str, Any]:
    name = str(model.absolute()) if model and model != bundled_model() else "the bundled model"
    return {"model": name, "model_sha256": scored.sha256}


def _png(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()


def _plot(figures: dict[str, Any], tasks: Tasks) -> bytes:
    figure = Figure((12, 3.8), layout="constrained")
    precision, *rates = figure.subplots(1, 3)
    colours = {name: np.divide(rgb, 255) for name, rgb in class_colours(tasks.info).items()}
    for name, matches in (*tasks.by_class.items(), ("any abnormal", tasks.abnormal)):
        if matches.truth_count:
            hits = np.cumsum(matches.partner >= 0)
            best = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
            label = name.replace("$", r"\$")  # Matplotlib would read it as mathematics
            precision.plot(
                100 * hits / matches.truth_count,
                100 * best,
                color=colours.get(name, "black"),
                label=label,
            )
            precision.legend(fontsize="small")
    precision.set(
        xlabel="recall, %", ylabel="precision at IoU 0.5, %", xlim=(0, 100), ylim=(0, 102)
    )
    units = {"false_alarms_per_mm2": "mm²", "false_alarms_per_1000_normal": "1,000 normal cells"}
    for axes, (key, unit) in zip(rates, units.items(), strict=True):
        points = np.array([(row[key], row["recall"]) for row in figures["curve"]], float)
        chosen = np.array([figures["overall"][name]["value"] for name in (key, "recall")], float)
        axes.plot(*points.T, color="black")
        axes.plot(*chosen, "o", color="tab:red", label=f"threshold {figures['threshold']:g}")
        axes.set_xscale("symlog", linthresh=10)
        axes.set(
            xlabel=f"false alarms per {unit}",
            ylabel="abnormal cells found, %",
            xlim=(0, None),
            ylim=(0, 102),
        )
        axes.legend(loc="lower right")
    return _png(figure)


def _slide_plot(figures: dict[str, Any]) -> bytes:
    ranked = sorted(
        figures["slides"],
        key=lambda s: (s["priority"] is None, -(s["priority"] or 0), s["abnormal"]),
    )
    found = np.cumsum([0, *(slide["abnormal"] for slide in ranked)])
    figure = Figure((12, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.linspace(0, 100, len(found)), 100 * found / found[-1], color="black")
    axes.set(
        xlabel="worklist reviewed, %",
        ylabel="abnormal slides reached, %",
        xlim=(0, 100),
        ylim=(0, 102),
    )
    return _png(figure)
