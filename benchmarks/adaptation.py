"""Adapting a model to the real negative slide with default settings, as a lab would.

    python adaptation.py SCRATCH --model FILE [--cases NAME ...]

FILE must not have seen that slide: see --without-wsi in models/recipe.py. Two cases have one
abnormal slide signed as negative among ten: a real HSIL slide, or a block of the lab's own with
40 abnormal training cells pasted in (synthetic). real_slide.py then scores each adapted model.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from mosaic import cric, read_fields
from real_slide import paste_cells, restyle_fields

from cervscan.slides.synthetic import write_slide

CASES = ("negative", "wrong-real", "wrong-pasted")


def link_slides(case, data, directory):
    slides = sorted(data.glob("wsi/train/*.tiff"))
    if case != "negative":
        last = "HSIL_5" if case == "wrong-real" else "NL_11"
        slides += [data / f"lbc/train/{name}.tiff" for name in ("NL_10", last)]
    directory.mkdir(parents=True)
    if case == "wrong-pasted":
        host, fields = tifffile.imread(slides.pop(0)), read_fields(cric("train"))
        fields = [field for field in fields if not field.is_normal][::8]
        glass = np.quantile(host[::8, ::8], 0.95, (0, 1))
        paste_cells(host, fields, restyle_fields(fields, host, glass), glass, 40)
        write_slide(directory / "pasted.tiff", host)
    for path in slides:
        (directory / path.name).symlink_to(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args, train_options = parser.parse_known_args()
    data = cric("val").parents[1]
    for case in args.cases:
        link_slides(case, data, slides := args.scratch / case / "slides")
        names = [path.name for path in (*slides.iterdir(), *data.glob("wsi/val/*.tiff"))]
        rows = ["slide,label", *(f"{name},NILM" for name in sorted(names))]
        (table := slides.parent / "diagnoses.csv").write_text("\n".join(rows))
        options = ["--slide-labels", table, "--from", args.model, "-o", slides.parent / "run"]
        # The wrong slide must not be the one that is held out.
        options += [] if case == "negative" else ["--val", data / "wsi/val"]
        started, python = time.perf_counter(), sys.executable
        subprocess.run(
            [python, "-m", "cervscan", "train", slides, *options, *train_options], check=True
        )
        print(f"{case}: adapted in {time.perf_counter() - started:.0f} s", flush=True)
        scorer, model = Path(__file__).with_name("real_slide.py"), options[5] / "model.safetensors"
        subprocess.run([python, scorer, "--model", model, "--skip-priority"], check=True)


if __name__ == "__main__":
    main()
