"""A model on the blocks of a real negative slide, beside what it keeps of known abnormal cells.

    python real_slide.py [--model FILE] [--engine onnx|torch] [--keep DIR]

Pasted cells and groups are synthetic arrangements of real pixels. Their colours are matched by
Reinhard's method, which training does not use. --keep saves those slides and their results.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import cv2
import lbc
import numpy as np
import tifffile
from liquid_based import HIGH_GRADES, fields_of, near, paste
from mosaic import cric, read_fields

import cervscan
from cervscan.screening.detections import Detections
from cervscan.screening.priority import priority
from cervscan.slides.synthetic import write_slide

CELL_RADIUS_PX, GROUP_RADIUS_PX, GROUP_COUNT = 44, 110, 6
EQUAL_RECALL = 0.9


def measure_sharpness(pixels):
    """Return the ratio of the finest detail to slightly coarser detail."""
    green = pixels[..., 1].astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(green, (0, 0), sigma) for sigma in (0.8, 2))
    return np.abs(green - fine).mean() / np.abs(fine - coarse).mean()


def measure_lab_statistics(pixels):
    """Return the mean and deviation, in CIELAB, of the stained pixels."""
    lab = cv2.cvtColor(pixels.astype(np.float32) / 255, cv2.COLOR_RGB2Lab).reshape(-1, 3)
    stained = lab[lab[:, 0] < 0.9 * np.quantile(lab[:, 0], 0.95)]
    return stained.mean(0), stained.std(0)


def restyle(pixels, statistics, glass, sharpness):
    """Give a field another slide's glass, chroma and sharpness. Its lightness is kept."""
    pixels = (pixels / np.quantile(pixels, 0.95, (0, 1)) * glass).clip(0, 255)
    (source_mean, source_deviation), (mean, deviation) = measure_lab_statistics(pixels), statistics
    lab = cv2.cvtColor(pixels.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    staining = ((np.quantile(lab[..., 0], 0.95) - lab[..., :1]) / 12).clip(0, 1)
    matched = (lab - source_mean) * deviation / source_deviation + mean
    lab[..., 1:] += (staining * (matched - lab))[..., 1:]
    pixels = 255 * cv2.cvtColor(lab, cv2.COLOR_Lab2RGB)
    detail = pixels - cv2.GaussianBlur(pixels, (0, 0), 1)
    variants = [(pixels + gain * detail).clip(0, 255) for gain in np.arange(-1, 3, 0.25)]
    return min(variants, key=lambda variant: abs(measure_sharpness(variant) - sharpness))


def shrink_field(field):
    return cv2.resize(field.pixels, None, None, 0.5, 0.5, cv2.INTER_AREA)


def restyle_fields(fields, host, glass):
    """Return the light that passes through each field, in the style of the image `host`."""
    style = measure_lab_statistics(host[::8, ::8]), glass, measure_sharpness(host[:2048, :2048])
    return [restyle(shrink_field(field), *style) / glass for field in fields]


def paste_cells(host, fields, lights, glass, limit=None):
    """Paste abnormal cells into `host` on a grid, and return their positions."""
    cells = [(light, *xy) for f, light in zip(fields, lights, strict=True) for xy in list_points(f)]
    cells, columns = cells[:: len(cells) // (limit or len(cells))][:limit], host.shape[1] // 204
    points = [(120 + 200 * (k % columns), 120 + 250 * (k // columns)) for k in range(len(cells))]
    for cell, point in zip(cells, points, strict=True):
        paste(host, cut_square(*cell, CELL_RADIUS_PX), *point, glass, 10)
    return np.array(points)


def cut_square(pixels, x, y, radius):
    padded = np.pad(pixels, ((radius,) * 2, (radius,) * 2, (0, 0)), "reflect")
    return padded[y : y + 2 * radius, x : x + 2 * radius]


def list_points(field, classes=None):
    """Return the nuclei of some classes, or of all abnormal ones, at 0.5 µm/px."""
    cells = [c for c in field.cells if (c[0] in classes if classes else c[0] != "NILM")]
    return np.array([(x // 2, y // 2) for _, x, y in cells], int).reshape(-1, 2)


def score_points(points, cells, radius_px):
    """Return for each point the highest abnormality within a radius."""
    centers = cells.boxes_level0.reshape(-1, 2, 2).mean(1)
    is_near = np.linalg.norm(points[:, None] - centers, axis=2) < radius_px
    return (is_near * cells.abnormality).max(1, initial=0)


def report_listing(screener, data, fields, scratch):
    """Returns the candidates of each CRIC field."""
    threshold, candidates, scores, is_high = screener.engine.info.threshold, [], [], []
    for field in fields:
        tifffile.imwrite(scratch / "field.tiff", field.pixels)
        candidates.append(screener.detect(scratch / "field.tiff", mpp=0.25).candidates)
        scores += score_points(2 * list_points(field), candidates[-1], 32).tolist()
        is_high += [name in HIGH_GRADES for name, _, _ in field.cells if name != "NILM"]
    is_listed = np.array(scores) >= threshold
    print(
        f"cric/val at {threshold}: {is_listed.mean():.1%} of {len(scores)} abnormal cells "
        f"and {is_listed[is_high].mean():.1%} of {sum(is_high)} high grades listed"
    )
    blocks = [screener.detect(path) for path in sorted(data.glob("wsi/val/*.tiff"))]
    area_mm2 = sum(block.quality.area_mm2 for block in blocks)
    alarms = np.concatenate([block.candidates.abnormality for block in blocks])
    equal = np.quantile(scores, 1 - EQUAL_RECALL)
    print(
        f"wsi/val: {(alarms >= threshold).sum() / area_mm2:.2f} false alarms per mm², and "
        f"{(alarms >= equal).sum() / area_mm2:.2f} at {EQUAL_RECALL:.0%} of cric/val; "
        f"{sum(block.quality.cell_count for block in blocks):,} cells counted"
    )
    return candidates


def report_liquid_based(screener, data, scratch):
    for path in sorted(data.glob("lbc/val/*.tiff")):
        result = screener.detect(path, all_cells=True, output=scratch / "lbc")
        if not path.name.startswith("NL"):
            print(f"{path.name}: priority {result.priority}, {result.counts}")
    print("lbc/val:", lbc.score(data / "lbc/val/diagnoses.csv", scratch / "lbc"))


def report_pasted(screener, data, fields, scratch):
    host = np.hstack([tifffile.imread(path) for path in sorted(data.glob("wsi/val/*.tiff"))])
    glass = np.quantile(host[::8, ::8], 0.95, (0, 1))
    originals = [small / np.quantile(small, 0.95, (0, 1)) for small in map(shrink_field, fields)]
    variants = {"as they are": originals, "in its style": restyle_fields(fields, host, glass)}
    for name, lights in variants.items():
        points = paste_cells(pixels := host.copy(), fields, lights, glass)
        write_slide(path := scratch / f"cells {name}.tiff", pixels)
        is_listed = near(points, screener.detect(path).detections)
        print(f"Pasted into wsi/val {name}: {is_listed.mean():.1%} of {len(points)} cells listed")

    groups = []
    for index, field in enumerate(fields):
        if len(nuclei := list_points(field, HIGH_GRADES)):
            counts = (np.linalg.norm(nuclei[:, None] - nuclei, axis=2) < 80).sum(1)
            groups.append((counts.max(), index, *nuclei[counts.argmax()]))
    for name, lights in variants.items():
        pixels, centers = host.copy(), [(700 + 1350 * k, 900 + 450 * k) for k in range(GROUP_COUNT)]
        for (_, index, x, y), center in zip(sorted(groups)[::-1], centers, strict=False):
            paste(pixels, cut_square(lights[index], x, y, GROUP_RADIUS_PX), *center, glass, 16)
        write_slide(path := scratch / f"groups {name}.tiff", pixels)
        screener.detect(path, output=scratch / "groups")
        rows = lbc.read_rows(scratch / "groups" / path.name / "findings.csv")
        boxes = np.array(
            [[r[k] for k in ("x_min", "y_min", "x_max", "y_max")] for r in rows], float
        )
        offsets = np.abs(np.array(centers)[:, None] - boxes.reshape(-1, 2, 2).mean(1))
        ranks = [(np.flatnonzero(row) + 1).tolist() for row in (offsets < GROUP_RADIUS_PX).all(2)]
        print(f"High-grade groups pasted {name} are the findings {ranks} of {len(rows)}")


def report_priority(screener, data, fields, candidates, scratch):
    """A field is added by joining its candidates to the slide's."""
    blocks = [tifffile.imread(path) for path in sorted(data.glob("wsi/*/*.tiff"))]
    write_slide(scratch / "slide.tiff", np.vstack([np.hstack(blocks[:5]), np.hstack(blocks[5:])]))
    slide = screener.detect(scratch / "slide.tiff", output=scratch / "slide")
    print(f"Ten blocks as one slide: {slide.status}, priority {slide.priority}, {slide.counts}")
    additions = {}
    for field, cells in zip(fields, candidates, strict=True):
        names = Counter(name for name, _, _ in field.cells)
        worst = next((n for n in ("SCC", "HSIL", "ASC-H", "LSIL", "ASC-US") if names[n]), "NILM")
        additions.setdefault(f"cric {worst}", []).append(cells)
    for row in lbc.read_rows(data / "lbc/val/diagnoses.csv"):
        for pixels in fields_of(data / "lbc/val", row) if row["label"] != "NILM" else ():
            tifffile.imwrite(scratch / "field.tiff", pixels)
            cells = screener.detect(scratch / "field.tiff", mpp=0.48).candidates
            additions.setdefault(f"lbc {row['label']}", []).append(cells)
    for name, parts in sorted(additions.items()):
        values = [priority(Detections.join([slide.candidates, p]), slide.model) for p in parts]
        low, median, high = np.quantile(values, [0, 0.5, 1])
        print(f"  plus one of {len(parts)} {name} fields: {median:.0f} ({low:.0f}–{high:.0f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--skip-priority", action="store_true")
    args = parser.parse_args()
    screener, data = cervscan.Screener(args.model, args.engine), cric("val").parents[1]
    fields = read_fields(cric("val"))
    with tempfile.TemporaryDirectory() as name:
        (scratch := args.keep or Path(name)).mkdir(exist_ok=True)
        candidates = report_listing(screener, data, fields, scratch)
        report_liquid_based(screener, data, scratch)
        report_pasted(screener, data, fields, scratch)
        if not args.skip_priority:
            report_priority(screener, data, fields, candidates, scratch)


if __name__ == "__main__":
    main()
