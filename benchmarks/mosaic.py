"""Stitch CRIC fields into a pyramidal Aperio-style slide whose cell positions are known.

    python mosaic.py FIELDS out.svs --mpp 0.5 --diameter-mm 20   # a ThinPrep-sized disc
    python mosaic.py FIELDS out.svs --mpp 0.25                   # every field once

FIELDS holds images/ and classifications.csv. The cells go to out.truth.csv, in level-0 pixels.
It shares no code with cervscan, so that it can judge it.
"""

import argparse
import csv
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import tifffile

FIELD_MPP = 0.25
SLOT_W, SLOT_H = 1376, 1024  # a field, padded so that every pyramid level divides it
GLASS = 244
NORMAL = "Negative for intraepithelial lesion"


@dataclass
class Field:
    """RGB pixels at 0.25 µm/px, and their (class, x, y) nuclei."""

    number: int
    pixels: np.ndarray
    cells: list[tuple[str, int, int]] = field(default_factory=list)

    @property
    def is_normal(self) -> bool:
        return all(name == "NILM" for name, _, _ in self.cells)


def cric(part: str) -> Path:
    """Return the `train` or `val` folder below CERVSCAN_TEST_DATA."""
    if "CERVSCAN_TEST_DATA" not in os.environ:
        raise SystemExit("Set CERVSCAN_TEST_DATA to the folder that holds cric/train and cric/val.")
    return Path(os.environ["CERVSCAN_TEST_DATA"], "cric", part)


def read_fields(folder: Path) -> list[Field]:
    """Read a CRIC folder, in order of file name."""
    images = {path.stem: path for path in (folder / "images").iterdir()}
    fields = {}
    with (folder / "classifications.csv").open(newline="") as rows:
        for row in csv.DictReader(rows):
            image = images[Path(row["image_filename"]).stem]
            if image not in fields:
                fields[image] = Field(
                    int(row["image_id"]), cv2.imread(str(image), cv2.IMREAD_COLOR_RGB)
                )
            name = "NILM" if row["bethesda_system"] == NORMAL else row["bethesda_system"]
            fields[image].cells.append((name, int(row["nucleus_x"]), int(row["nucleus_y"])))
    return [fields[image] for image in sorted(fields)]


def lay_out(count: int, diameter_mm: float | None = None, seed: int = 0) -> np.ndarray:
    """Return a grid of field numbers, with -1 for bare glass."""
    rng = np.random.default_rng(seed)
    if diameter_mm is None:
        side = math.ceil(math.sqrt(count))
        grid = np.full(side * side, -1)
        grid[:count] = rng.permutation(count)
        return np.pad(grid.reshape(side, side), 1, constant_values=-1)
    radius = diameter_mm * 500 / FIELD_MPP
    rows, columns = (math.ceil(2.1 * radius / size) for size in (SLOT_H, SLOT_W))
    y, x = np.mgrid[:rows, :columns] + 0.5
    inside = np.hypot((x - columns / 2) * SLOT_W, (y - rows / 2) * SLOT_H) <= radius
    return np.where(inside, rng.integers(count, size=inside.shape), -1)


def tiles(slots: list[np.ndarray], grid: np.ndarray, tile: int) -> Iterator[np.ndarray]:
    """Yield one level's tiles in row order, holding a single band of fields at a time."""
    band = np.empty((0, grid.shape[1] * slots[0].shape[1], 3), np.uint8)
    for number, row in enumerate(grid, 1):
        band = np.vstack([band, np.hstack([slots[index] for index in row])])
        while len(band) >= tile or (number == len(grid) and len(band)):
            for x in range(0, band.shape[1], tile):
                yield np.ascontiguousarray(band[:tile, x : x + tile])
            band = band[tile:]


def write_mosaic(
    path: Path,
    fields: Sequence[Field],
    grid: np.ndarray | None = None,
    mpp: float = 0.5,
    quality: int = 85,
    aperio_rgb: bool = False,
    jpeg2000: bool = False,
) -> Path:
    """Write the slide, and return the path of its truth."""
    grid = lay_out(len(fields)) if grid is None else grid
    scale, tile = FIELD_MPP / mpp, 240 if aperio_rgb else 256
    slot_w, slot_h = (math.ceil(side * scale / 16) * 16 for side in (SLOT_W, SLOT_H))
    full_w, full_h = round(slot_w / scale), round(slot_h / scale)
    padded = [
        np.pad(
            f.pixels,
            ((0, full_h - f.pixels.shape[0]), (0, full_w - f.pixels.shape[1]), (0, 0)),
            "edge",
        )
        for f in fields
    ]
    padded.append(np.full((full_h, full_w, 3), GLASS, np.uint8))
    coding = {"level": quality} | ({"outcolorspace": "rgb"} if aperio_rgb else {})
    if jpeg2000:
        coding = {"level": 40, "reversible": False, "codecformat": "j2k"}  # 40 dB
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (1, 4, 16):
            width, height = slot_w // downsample, slot_h // downsample
            slots = [cv2.resize(p, (width, height), interpolation=cv2.INTER_AREA) for p in padded]
            shape = (grid.shape[0] * height, grid.shape[1] * width, 3)
            tiff.write(
                tiles(slots, grid, tile),
                shape=shape,
                dtype=np.uint8,
                tile=(tile, tile),
                photometric="rgb",
                compression=33005 if jpeg2000 else "jpeg",
                compressionargs=coding,
                maxworkers=os.cpu_count(),
                buffersize=1 << 26,
                description=f"Aperio Image Library\n{shape[1]}x{shape[0]} JPEG/RGB Q={quality}"
                f"|AppMag = {10 / mpp:g}|MPP = {mpp}",
                metadata=None,
            )
    truth = path.with_suffix(".truth.csv")
    with truth.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["class", "x", "y"])
        for row, column in np.argwhere(grid >= 0):
            for name, x, y in fields[grid[row, column]].cells:
                table.writerow([name, column * slot_w + x * scale, row * slot_h + y * scale])
    return truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fields", type=Path)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--mpp", type=float, default=0.5)
    parser.add_argument("--diameter-mm", type=float)
    parser.add_argument("--normal-only", action="store_true", help="fields with no abnormal cell")
    parser.add_argument("--aperio-rgb", action="store_true", help="RGB JPEG in 240 px tiles")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    fields = [f for f in read_fields(args.fields) if f.is_normal or not args.normal_only]
    grid = lay_out(len(fields), args.diameter_mm, args.seed)
    write_mosaic(args.slide, fields, grid, args.mpp, aperio_rgb=args.aperio_rgb)


if __name__ == "__main__":
    main()
