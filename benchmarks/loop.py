"""From reviews to a new model, end to end, on the liquid-based slides.

    python loop.py SCRATCH [--model FILE]

The reviews are simulated from the diagnoses, through the station. Each slide is signed out with its
own. On a negative slide the strongest listed cells are called normal. No cell of an abnormal slide
is decided, as nobody has labelled those.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import lbc
from mosaic import cric
from stations import Reviewer, station

REVIEWED_CELLS = 20


def cervscan(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cervscan", *arguments], check=True)
    print(f"{arguments[0]} took {time.perf_counter() - started:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", help="the .safetensors file to start from")
    args = parser.parse_args()
    data, results, run = (
        cric("val").parents[1] / "lbc",
        args.scratch / "results",
        args.scratch / "run",
    )
    cervscan("detect", data / "train", "-o", results, *(["--model", args.model] * bool(args.model)))
    with station(results) as (link, _):
        reviewer = Reviewer(link, "Simulated")
        for row in lbc.read_rows(data / "train/diagnoses.csv"):
            slide = reviewer.open(row["slide"])
            if row["label"] == "NILM":
                slide.decide(slide.listed[:REVIEWED_CELLS], "NILM").raise_for_status()
            slide.sign(row["label"]).raise_for_status()
    cervscan("train", results, "-o", run, *(["--from", args.model] * bool(args.model)))
    models = ["--model", args.model or "bundled", "--model", run / "model.safetensors"]
    labels = ["--slide-labels", data / "val/diagnoses.csv", "-o", args.scratch / "evaluation"]
    cervscan("evaluate", data / "val", *labels, *models)


if __name__ == "__main__":
    main()
