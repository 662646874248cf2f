"""Time what is off the main path: commands as whole processes, then Python's calls. Run it idle.

python errands.py SCRATCH
"""

import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from mosaic import cric, lay_out, read_fields, write_mosaic
from speed import disc, measure

import cervscan

ANNOTATIONS = 100_000


def timed(name, *arguments, repeats=1):
    runs = [measure([sys.executable, "-m", "cervscan", *arguments]) for _ in range(repeats)]
    seconds, memory = map(statistics.median, zip(*runs, strict=True))
    print(f"{name}: {seconds:.2f} s, {memory:.0f} MB", flush=True)


def annotate(slide, side_px):
    """Put synthetic QuPath annotations beside a slide."""
    corners = np.random.default_rng(0).integers(side_px - 50, size=(ANNOTATIONS, 2)).tolist()
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x, y], [x + 50, y], [x + 50, y + 50], [x, y + 50], [x, y]]],
            },
            "properties": {"objectType": "annotation", "classification": {"name": "LSIL"}},
        }
        for x, y in corners
    ]
    collection = {"type": "FeatureCollection", "features": features}
    slide.with_suffix(".geojson").write_text(json.dumps(collection))


def analyse(slide, folder):
    """Time each of Python's calls on all the listed cells of a slide."""

    def call(name, function, *arguments):
        started, answer = time.perf_counter(), function(*arguments)
        print(f"{slide.name}, {name}: {time.perf_counter() - started:.2f} s", flush=True)
        return answer

    call("detect_many", cervscan.detect_many, slide, folder)
    (result,) = call("load", cervscan.load, folder)
    for name in ("to_pandas", "crops", "features", "plot"):
        call(name, getattr(result, name))
    print(f"{len(result.detections):,} cells")


def main():
    scratch = Path(sys.argv[1], "errands")
    (scratch / "annotated").mkdir(parents=True)
    fields, detect = read_fields(cric("val")), ["detect", "--force", "-o", scratch / "results"]
    slides = {name: scratch / f"{name}.svs" for name in ("usual", "crowded")}
    write_mosaic(slides["usual"], fields, grid := lay_out(len(fields), 4))
    write_mosaic(slides["crowded"], [max(fields, key=lambda f: len(f.cells))], grid.clip(None, 0))
    annotate(Path(shutil.copy(slides["usual"], scratch / "annotated")), 8000)
    images = cric("train") / "images"

    timed("--help", "--help", repeats=5)
    timed("One field", *detect, min(images.iterdir()), "--mpp=0.25", repeats=5)
    timed("163 fields", *detect, images, "--mpp=0.25")
    timed("A 4 mm disc", *detect, slides["usual"])
    timed("The same with PyTorch", *detect, slides["usual"], "--engine=torch")
    timed("The same, all of the most crowded field", *detect, slides["crowded"])
    timed("evaluate, 32 fields", "evaluate", cric("val"), "-o", scratch / "evaluation")
    liquid, models = cric("val").parents[1] / "lbc/val", ["--model=bundled"] * 2
    diagnosed = [liquid, "--slide-labels", liquid / "diagnoses.csv", "-o", scratch / "comparison"]
    timed("evaluate, two models on 13 small slides", "evaluate", *diagnosed, *models)
    dry_run = ["train", scratch / "annotated", "--dry-run", "-o", scratch / "run"]
    timed(f"Loading {ANNOTATIONS:,} annotations", *dry_run)
    for slide in (slides["usual"], disc(scratch.parent, "20mm-20x")):
        analyse(slide, scratch / f"python-{slide.stem}")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
