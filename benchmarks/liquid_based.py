"""A model on real liquid-based slides, and checks that it knows cells and not their slides.

python liquid_based.py [--model FILE] [--engine onnx|torch] [--discs]

The pasted cells, the clusters and the discs are synthetic arrangements of real pixels.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import cv2
import lbc
import numpy as np
import tifffile
from cervscan.models.sources import TRAINING_ROWS_PX, read_nuclei
from mosaic import Field, cric, lay_out, read_fields, write_mosaic
from score import score

import cervscan

HIGH_GRADES = ("ASC-H", "HSIL", "SCC")
NEAR_PX = 16  # 8 µm


def middles(cells):
    return cells.boxes_level0.reshape(-1, 2, 2).mean(1)


def near(points, cells, reach=NEAR_PX):
    """Return for each point whether a cell lies near it."""
    return (np.linalg.norm(points[:, None] - middles(cells), axis=2) < reach).any(1)


def fields_of(folder, row):
    pixels, side = tifffile.imread(folder / row["slide"]), lbc.FIELD_PX
    tiles = pixels.reshape(-1, side, pixels.shape[1] // side, side, 3).swapaxes(1, 2)
    return list(tiles.reshape(-1, side, side, 3)[: int(row["fields"])])


def as_field(pixels):
    """Return a liquid-based field at the size and scale of a mosaic's."""
    wide = np.pad(pixels, ((0, 0), (0, 205), (0, 0)), "reflect")
    return Field(0, cv2.resize(wide, None, None, 1.92, 1.92, cv2.INTER_CUBIC)[:, :1376])


def slides(screener, folder, scratch):
    """The scorer's figures, with 95% intervals from resampling slides."""
    rows, rng = lbc.read_rows(folder / "diagnoses.csv"), np.random.default_rng(0)
    for row in rows:
        screener.detect(folder / row["slide"], all_cells=True, output=scratch / "out")
    sides = [[row for row in rows if (row["label"] == "NILM") == side] for side in (True, False)]
    draws = []
    for _ in range(100):
        with (scratch / "draw.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, rows[0])
            table.writeheader()
            table.writerows(row for side in sides for row in rng.choice(side, len(side)))
        draws.append(list(lbc.score(scratch / "draw.csv", scratch / "out").values()))
    figures = lbc.score(folder / "diagnoses.csv", scratch / "out").items()
    for (name, value), (low, high) in zip(
        figures, np.quantile(draws, [0.025, 0.975], 0).T, strict=True
    ):
        print(f"{name}: {value} ({low:.1f}–{high:.1f})")


def mosaic(screener, fields, scratch):
    truth = write_mosaic(scratch / "cric.svs", fields)
    result = screener.detect(scratch / "cric.svs", all_cells=True, output=scratch / "out")
    listed = result.detections[result.detections.abnormality >= result.threshold]
    rows = [row for row in lbc.read_rows(truth) if row["class"] != "NILM"]
    found = near(np.array([(row["x"], row["y"]) for row in rows], float), listed)
    high = found[[row["class"] in HIGH_GRADES for row in rows]]
    print(f"CRIC mosaic: {score(truth, scratch / 'out/cric.svs/detections.csv', 0.5)}")
    print(
        f"Listed at {result.threshold}: {found.mean():.0%} of abnormal cells, "
        f"{high.mean():.0%} of high grades"
    )


def cut_cells(fields, classes, radius):
    """Return the share of light that passes through each of some cells, at 0.5 µm/px."""
    cut = []
    for field in fields:
        small = cv2.resize(field.pixels, None, None, 0.5, 0.5, cv2.INTER_AREA)
        light = small / np.quantile(small, 0.95, (0, 1))
        padded = np.pad(light, ((radius,) * 2, (radius,) * 2, (0, 0)), "reflect")
        places = ((x // 2, y // 2) for name, x, y in field.cells if name in classes)
        cut += [padded[y : y + 2 * radius, x : x + 2 * radius] for x, y in places]
    return cut


def paste(host, cell, x, y, glass, feather):
    radius = len(cell) // 2
    distances = np.hypot(*(np.indices(cell.shape[:2]) - radius + 0.5))
    opacity = ((radius - distances) / feather).clip(0, 1)[..., None]
    under = host[y - radius : y + radius, x - radius : x + radius]
    under[:] = (opacity * cell * glass + (1 - opacity) * under).clip(0, 255)


def listed_in(screener, pixels, scratch):
    tifffile.imwrite(scratch / "made.tif", pixels, tile=(256, 256))
    return screener.detect(scratch / "made.tif", mpp=0.5).detections


def pasted(screener, fields, negatives, scratch):
    """Put each abnormal CRIC cell into a negative liquid-based field, in that field's light."""
    cells, rng = cut_cells(fields, ("ASC-US", "LSIL", *HIGH_GRADES), 36), np.random.default_rng(0)
    hosts = [negatives[k].copy() for k in rng.permutation(len(negatives))[: -(-len(cells) // 4)]]
    points = []
    for k, cell in enumerate(cells):
        host, x, y = hosts[k // 4], 160 + 192 * (k % 2), 160 + 192 * (k // 2 % 2)
        paste(host, cell, x, y, np.quantile(host, 0.95, (0, 1)), 10)
        points.append((x + k // 4 * lbc.FIELD_PX, y))
    found = near(np.array(points), listed_in(screener, np.hstack(hosts), scratch))
    print(f"Pasted into negative fields: {found.mean():.0%} of {len(cells)} abnormal cells listed")


def cluster(screener, fields, scratch):
    """36 high-grade cells in a square, 9 µm apart. Each needs a detection of its own."""
    cells, rng, counts = cut_cells(fields, HIGH_GRADES, 12), np.random.default_rng(0), []
    points = np.argwhere(np.ones((6, 6))) * 18 + 270
    for _ in range(5):
        pixels = np.full((640, 640, 3), 244, np.uint8)
        for (x, y), k in zip(points, rng.permutation(len(cells)), strict=False):
            paste(pixels, cells[k], x, y, 244, 3)
        counts.append(int(near(points, listed_in(screener, pixels, scratch), 9).sum()))
    print(f"Clusters at 9 µm: {counts} of 36 listed")


def nuclei(screener, folder):
    cells = screener.detect(folder / "nuclei.tiff", all_cells=True).detections
    cells = cells[cells.objectness >= 0.5]
    _, marked, _, glass_fractions = read_nuclei(folder)
    is_bare = glass_fractions > 0.7
    distances = np.linalg.norm(middles(cells)[:, None] - marked, axis=2)
    on_nucleus = distances.min(1) < 10
    print(
        f"nuclei.tiff: {len(cells)} cells counted, {on_nucleus.sum()} on a marked nucleus, "
        f"{(on_nucleus & is_bare[distances.argmin(1)]).sum()} on one of {is_bare.sum()} bare ones, "
        f"{(middles(cells)[:, 1] >= TRAINING_ROWS_PX).sum()} in the fields that are held out"
    )


def discs(screener, negatives, abnormal, scratch):
    """Priority of a mosaic that has each negative field once, and of a 6 mm disc that repeats them.

    Each is measured alone, and with one abnormal field.
    """
    fields = list(map(as_field, negatives))
    for name, diameter in (("each negative field once", None), ("a 6 mm disc of them", 6)):
        priorities, grid = [], lay_out(len(fields), diameter)
        for extra in [None, *map(as_field, abnormal)]:
            grid[1, 0] = -1 if extra is None else len(fields)
            write_mosaic(scratch / "disc.svs", [*fields, extra or fields[0]], grid)
            priorities.append(screener.detect(scratch / "disc.svs").priority)
        print(f"Priority of {name}: {priorities[0]}; with one abnormal field: {priorities[1:]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--discs", action="store_true")
    args = parser.parse_args()
    screener, fields = cervscan.Screener(args.model, args.engine), read_fields(cric("val"))
    folder = cric("val").parents[1] / "lbc/val"
    rows = lbc.read_rows(folder / "diagnoses.csv")
    negatives = [each for row in rows if row["label"] == "NILM" for each in fields_of(folder, row)]
    with tempfile.TemporaryDirectory() as name:
        slides(screener, folder, scratch := Path(name))
        mosaic(screener, fields, scratch)
        pasted(screener, fields, negatives, scratch)
        cluster(screener, fields, scratch)
        nuclei(screener, folder.parent)
        if args.discs:
            abnormal = [fields_of(folder, row)[0] for row in rows if row["label"] != "NILM"]
            discs(screener, negatives, abnormal, scratch)


if __name__ == "__main__":
    main()
