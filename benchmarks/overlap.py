"""What a smaller overlap would cost: how well a cell is seen near the edge of a window.

    python overlap.py [--model FILE]

A cell in the middle of an overlap is half of it away from the edges of two windows. Each abnormal
cell of CRIC's validation fields is put so near each of the four edges, and scored alone.
"""

import argparse

import cv2
import numpy as np
from mosaic import GLASS, cric, read_fields

import cervscan
from cervscan.common.boxes import centres
from cervscan.screening.candidates import FLOOR_LOGIT, window_candidates

NEAR_PX = 12


def abnormality(engine, around, distance):
    """Score the cell in the middle of a square of 1,280 px, with the left edge so near it."""
    window = np.ascontiguousarray(around[320:960, 640 - distance : 1280 - distance])
    cells = window_candidates(engine.active_anchors([window], FLOOR_LOGIT)[0], np.zeros(2, int))
    is_near = np.hypot(*(centres(cells.boxes) - (distance, 320)).T) < NEAR_PX
    return cells.scores[is_near][:, ~engine.info.is_normal].sum(1).max(initial=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    engine, squares = cervscan.Screener(parser.parse_args().model).engine, []
    for field in read_fields(cric("val")):
        pixels = cv2.resize(field.pixels, None, None, 0.5, 0.5, cv2.INTER_AREA)
        pixels = np.pad(pixels, ((640, 640), (640, 640), (0, 0)), constant_values=GLASS)
        places = ((x // 2, y // 2) for name, x, y in field.cells if name != "NILM")
        squares += [pixels[y : y + 1280, x : x + 1280] for x, y in places]
    squares = [np.rot90(each, turns) for each in squares for turns in range(4)]
    inside = np.array([abnormality(engine, each, 320) for each in squares])
    listed = inside >= engine.info.threshold
    print(f"In the middle of a window, {listed.sum()} of {len(squares)} are listed.")
    for overlap in (64, 48, 32, 16):
        scores = np.array([abnormality(engine, each, overlap // 2) for each in squares])
        print(
            f"Overlap {overlap} px, {(576 / (640 - overlap)) ** 2:.0%} of the windows: "
            f"{(scores < engine.info.threshold)[listed].mean():.1%} of those are not listed, "
            f"and scores move by {np.abs(scores - inside).mean():.3f}"
        )


if __name__ == "__main__":
    main()
