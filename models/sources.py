"""The two training sources that the recipe derives: marked nuclei, and synthetic smears."""

import json
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import pandas
import shapely
import tifffile

from cervscan.common.arrays import Floats, Pixels
from cervscan.common.boxes import around
from cervscan.datasets.labelled import POINT_BOX_UM
from cervscan.slides import synthetic

MPP = 0.64
TRAINING_ROWS_PX = 4 * 384
_AREA_RANGE_UM2 = (17, 50)
_RING_RADIUS_UM = 8
_MAX_GLASS_FRACTION = 0.25
_MIN_NEIGHBOUR_UM = 12
_SYNTHETIC_SEEDS = range(1000, 1008)  # the demo and the tests use others


def read_nuclei(directory: Path) -> tuple[Pixels, Floats, Floats, Floats]:
    """Return the pixels, and each nucleus's (x, y), area and fraction of glass around it."""
    pixels = tifffile.imread(directory / "nuclei.tiff")
    table = pandas.read_csv(directory / "nuclei.csv")
    points, angles = table[["x", "y"]].to_numpy(), np.linspace(0, 2 * np.pi, 16, endpoint=False)
    ring = points[:, None] + _RING_RADIUS_UM / MPP * np.stack([np.cos(angles), np.sin(angles)], 1)
    x, y = ring.clip(0, np.subtract(pixels.shape[1::-1], 1)).astype(int).T
    is_glass = cv2.blur(pixels, (3, 3)).min(2)[y, x] > 245
    return pixels, points, table["area_um2"].to_numpy(), is_glass.mean(0)


def write_nuclei_source(directory: Path, output_directory: Path) -> Path:
    """Write the training rows of `directory`'s nuclei.tiff with GeoJSON labels.

    Zhang et al.'s marks have no classes, and some are leukocytes or atypical cells. A nucleus is
    labelled NILM by rule: it has a normal size, lies in cytoplasm, and has no close neighbour.
    """
    pixels, points, areas, glass_fractions = read_nuclei(directory)
    distances_um = np.sort(np.linalg.norm(points[:, None] - points, axis=2))[:, 1] * MPP
    keep_mask = (areas >= _AREA_RANGE_UM2[0]) & (areas <= _AREA_RANGE_UM2[1])
    keep_mask &= (glass_fractions <= _MAX_GLASS_FRACTION) & (distances_um >= _MIN_NEIGHBOUR_UM)
    keep_mask &= points[:, 1] < TRAINING_ROWS_PX
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / "nuclei.tiff"
    tifffile.imwrite(path, pixels[:TRAINING_ROWS_PX], tile=(256, 256))
    _write_labels(path, points[keep_mask], ["NILM"] * keep_mask.sum(), MPP)
    return output_directory


def write_synthetic_source(output_directory: Path) -> Path:
    """Write smears whose abnormal cells have a large, very dark nucleus.

    Real training cells seldom have one, and negative slides teach that dark discs are debris.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    for seed in _SYNTHETIC_SEEDS:
        pixels, nuclei, is_abnormal = synthetic.draw_smear(768, 24, seed)
        synthetic.write_slide(path := output_directory / f"{seed}.tiff", pixels)
        _write_labels(path, nuclei, np.where(is_abnormal, "LSIL", "NILM").tolist(), synthetic.MPP)
    return output_directory


def _write_labels(image: Path, points: Floats, classes: Iterable[str], mpp: float) -> None:
    features = [
        {
            "type": "Feature",
            "geometry": shapely.box(*box).__geo_interface__,
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for box, name in zip(around(points, POINT_BOX_UM / mpp), classes, strict=True)
    ]
    image.with_suffix(".geojson").write_text(json.dumps(features))
    image.with_name("cervscan.toml").write_text(f'mpp = {mpp}\nexhaustive = "none"\n')
