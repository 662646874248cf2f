"""`cervscan info`."""

import platform
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

import cervscan
from cervscan.cli import options

if TYPE_CHECKING:
    from cervscan.engines.engine import Engine

Rows = list[tuple[str, object]]

_LIBRARIES: tuple[str, ...] = (
    "onnxruntime-gpu",
    "onnxruntime",
    "torch",
    "openslide-bin",
    "tifffile",
    "pydicom",
)
_LIBRARIES += ("zarr", "pylibCZIrw", "pyisyntax", "kfbslide", "distributed")


@click.command(
    short_help="Describe a slide, a model or this installation.",
    epilog=options.examples(
        "cervscan info", "cervscan info slide.svs", "cervscan info run/model.safetensors"
    ),
)
@click.argument("path", metavar="[SLIDE|MODEL]", required=False, type=options.PATH)
def info(path: Path | None) -> None:
    """Describe a slide, a model, or this installation and what it will use."""
    from cervscan.cli.display import make_console, table
    from cervscan.engines.select import load_engine

    if path is None:
        rows = _installation(load_engine())
    elif path.suffix.lower() in (".onnx", ".safetensors", ".pt", ".pth"):
        rows = _model(
            load_engine(path, "torch" if path.suffix.lower() == ".safetensors" else "auto", "cpu")
        )
    else:
        rows = _slide(path)
    make_console().print(table(["", ""], rows, 2))


def _installation(engine: Engine) -> Rows:
    from importlib import metadata

    from cervscan.common.cores import usable_cores
    from cervscan.engines.cuda import cuda_device_count

    rows: Rows = [("cervscan", cervscan.__version__), ("Python", platform.python_version())]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            rows.append((name, metadata.version(name)))
    rows += [("Cores", usable_cores()), ("CUDA devices", cuda_device_count())]
    rows += [("Will use", engine), ("Why", " ".join(engine.passed_over) or "It is the fastest.")]
    return [*rows, ("Model", "the bundled one"), *_model(engine)]


def _model(engine: Engine) -> Rows:
    model = engine.info
    figures = model.provenance.validation or {}
    rows: Rows = [
        (
            "Classes",
            ", ".join(f"{c} (normal)" if c in model.normal_classes else c for c in model.classes),
        ),
        ("Scale", f"{model.mpp:g} µm/px, with {model.overlap_px} px of overlap"),
        ("Threshold", model.threshold),
        ("Precision", model.precision),
        ("Validated on", model.validated_on),
        (
            "Validation",
            ", ".join(f"{k} {v:.1f}" for k, v in figures.items() if "AP" in k or k == "recall"),
        ),
        ("Started from", model.provenance.started_from),
        ("SHA-256", engine.sha256),
    ]
    return [row for row in rows if row[1] not in (None, "")]


def _slide(path: Path) -> Rows:
    from cervscan.common.errors import SlideError
    from cervscan.slides.slide import Slide

    with Slide(path) as slide:
        rows: Rows = [("Reader", slide.reader.name), ("Files", len(slide.files))]
        areas = slide.reader.areas
    for number, image in enumerate(areas, 1):
        width, height = image.size
        rows += [("Area", f"{number} of {len(areas)} {image.name}")] if len(areas) > 1 else []
        rows += [("Size", f"{width} × {height} px"), ("Origin", image.origin)]
        rows += [("Focal planes", len(image.levels[0]) + image.unreachable_planes)]
        try:
            scale = slide.scale(image=image)
        except SlideError as error:
            rows += [("Scale", str(error).removeprefix(f"{path}: "))]
            continue
        extent = f"{width * scale.x / 1000:.2f} × {height * scale.y / 1000:.2f} mm"
        rows += [("Scale", f"{scale.x:.4g} × {scale.y:.4g} µm/px"), ("Extent", extent)]
    return rows
