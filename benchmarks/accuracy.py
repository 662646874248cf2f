"""Score a model on mosaics of CRIC's validation fields, clean and as other scanners would see them.

python accuracy.py [--model FILE] [--engine onnx|torch] [--device D] [--only clean]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from mosaic import cric, read_fields, write_mosaic
from score import score

import cervscan


def turn_hue(pixels, degrees):
    hsv = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + degrees) % 360
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).round().clip(0, 255).astype(np.uint8)


def blur(pixels, sigma_um):
    return cv2.GaussianBlur(pixels, (0, 0), sigma_um / 0.25)


# A change to each field's pixels, and how the mosaic is written.
CONDITIONS = {
    "clean": (None, {}),
    "without ids 85-101": (None, {}),
    "40×": (None, {"mpp": 0.25}),
    "hue +15°": (lambda p: turn_hue(p, 15), {}),
    "hue -15°": (lambda p: turn_hue(p, -15), {}),
    "brightness +15%": (lambda p: cv2.convertScaleAbs(p, alpha=1.15), {}),
    "brightness -15%": (lambda p: cv2.convertScaleAbs(p, alpha=0.85), {}),
    "JPEG quality 50": (None, {"quality": 50}),
    "scale +15%": (None, {"mpp": 0.5 / 1.15}),
    "scale -15%": (None, {"mpp": 0.5 / 0.85}),
    **{f"blur σ {s} µm": (lambda p, s=s: blur(p, s), {}) for s in (0.5, 0.75, 1, 2)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    args = parser.parse_args()
    screener, clean = (
        cervscan.Screener(args.model, args.engine, args.device),
        read_fields(cric("val")),
    )
    print(screener.engine)
    for name in args.only:
        change, written = CONDITIONS[name]
        fields = [replace(f, pixels=change(f.pixels)) if change else f for f in clean]
        if name.startswith("without"):
            fields = [f for f in fields if not 85 <= f.number <= 101]
        with tempfile.TemporaryDirectory() as scratch:
            slide = Path(scratch, "mosaic.svs")
            truth = write_mosaic(slide, fields, **written)
            mpp = 0.5 if name.startswith("scale") else written.get("mpp", 0.5)  # the wrong scale
            result = screener.detect(
                slide, override_mpp=mpp, all_cells=True, output=Path(scratch, "out")
            )
            figures = score(truth, Path(scratch, "out", slide.name, "detections.csv"), mpp)
        quality = result.quality
        print(
            f"{name:20} {figures} cells {quality.cell_count}, blurred {quality.blurred_share:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
