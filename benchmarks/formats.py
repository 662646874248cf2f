"""Time `cervscan detect` on one 40× disc in each scanner's format, and on stacks. Run it idle.

    python formats.py SCRATCH [--diameter-mm X]

The files are synthetic: a mosaic's pixels, laid out as each scanner lays out its own.
"""

import argparse
import sys
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import scanners
import tifffile
from mosaic import cric, lay_out, read_fields, write_mosaic
from speed import measure

scanners.TILE, scanners.QUALITY = 256, 85  # as the mosaic's own
_NDPI_INTERVAL_PX = 2048


def write_stack(path, pixels, count):
    """An Aperio stack at 20×, which is sharp in its middle plane."""
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for z in range(count):
            blur = min(abs(z - count // 2) * 0.6, 3)
            plane = cv2.GaussianBlur(pixels, (0, 0), blur) if blur else pixels
            coding = {"compression": "jpeg", "compressionargs": {"level": 85}}
            tiff.write(plane, tile=(256, 256), **coding, **scanners.APERIO)


def slides(scratch, diameter_mm):
    """Return groups of slides by name, each with its baseline first. They are written once."""

    def mosaic(path, **options):
        fields = read_fields(cric("val"))
        write_mosaic(path, fields, lay_out(len(fields), diameter_mm), 0.25, **options)

    @cache
    def pixels():
        return tifffile.imread(scratch / "SVS.svs")

    def ndpi(path):
        wide = np.pad(
            pixels(), ((0, 0), (0, -pixels().shape[1] % _NDPI_INTERVAL_PX), (0, 0)), "edge"
        )
        scanners.write_ndpi(path, [wide], wide.shape[1] // _NDPI_INTERVAL_PX, 0.25)

    def mrxs(path):
        layout = {"overlap": 48, "levels": 4, "divisions": 4, "layer": "StitchingIntensityLayer"}
        scanners.write_mrxs(path, pixels(), mpp=0.25, **layout)

    formats = {
        "SVS.svs": mosaic,
        "NDPI.ndpi": ndpi,
        "DICOM.dcm": lambda path: scanners.write_dicom(path, [pixels()], 0.25),
        "MRXS.mrxs": mrxs,
        "JPEG 2000.svs": lambda path: mosaic(path, jpeg2000=True),
    }
    stacks = {
        f"{n} planes.svs": lambda path, n=n: write_stack(path, scanners.halved(pixels()), n)
        for n in (1, 5, 21)
    }
    scratch.mkdir(parents=True, exist_ok=True)
    for name, write in (formats | stacks).items():
        if not (scratch / name).exists():
            write(scratch / name)
    return [[scratch / name for name in group] for group in (formats, stacks)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--diameter-mm", type=float, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    folder = args.scratch / f"formats-{args.diameter_mm:g}mm"
    detect = [sys.executable, "-m", "cervscan", "detect", "--force", "-o", folder / "results"]
    for group in slides(folder, args.diameter_mm):
        runs = np.median(
            [[measure([*detect, path]) for path in group] for _ in range(args.repeats)], 0
        )
        for path, (seconds, memory) in zip(group, runs, strict=True):
            print(
                f"{path.stem}: {seconds:.1f} s ({seconds / runs[0, 0]:.2f}×), {memory:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
