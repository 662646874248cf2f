import csv
import json
import sys
import time

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from cervscan.cli.main import main
from cervscan.common.boxes import around
from cervscan.model.files import bundled_model
from cervscan.model.weights import load_model
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide
from cervscan.slides.synthetic import draw_smear, write_slide
from cervscan.training.data.pieces import Crop

COMMAND = [sys.executable, "-m", "cervscan"]
QUICK = ["--crop=128", "--batch-size=4"]


def run(*arguments, expect=0):
    """Run the command line in this process, and return all that it printed."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def read_all(path, downsample=1, area=None):
    """Return all of a slide's pixels, and the view that read them."""
    with Slide(path, area) as slide:
        view = slide.view(Scale(1, 1, ""), downsample)
        return view.read(0, 0, *view.size), view


def rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def worklist(folder):
    return {row["folder"]: row for row in rows(folder / "worklist.csv")}


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def misses_px(points, boxes):
    """Return how far each point is from the nearest box's centre."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return np.hypot(*(points[:, None] - centres).T).min(0)


def feature(name, box, kind="annotation"):
    """Return a rectangle as QuPath exports it."""
    x0, y0, x1, y1 = map(float, box)
    ring = [[x0, y0], [x0, y1], [x1, y1], [x1, y0], [x0, y0]]
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"objectType": kind, "classification": {"name": name, "color": [1, 2, 3]}},
    }


def write_features(path, features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def annotated(folder, normal, abnormal, side=384, abnormal_cells=2):
    """Three synthetic slides with QuPath annotations. `normal` may be None, to leave those out."""
    folder.mkdir()
    for seed in range(3):
        pixels, nuclei, flags = draw_smear(side, abnormal_cells, seed)
        write_slide(folder / f"{seed}.tiff", pixels)
        names = [abnormal if flag else normal for flag in flags]
        cells = [feature(n, box) for n, box in zip(names, around(nuclei, 50), strict=True) if n]
        write_features(folder / f"{seed}.geojson", [feature("Region*", (0, 0, side, side)), *cells])
    return folder


def crop_of(boxes, side=128, known=True, shade=0):
    maps = np.full((side // 8, side // 8, 3), known), np.zeros((side // 8, side // 8), bool)
    return Crop(
        np.full((side, side, 3), shade, np.uint8),
        np.array(boxes, np.float32).reshape(-1, 4),
        np.full(len(boxes), 2),
        *maps,
    )


def learnt(folder):
    """Return how a run changed the bundled weights, as one vector."""
    start, end = (
        load_model(path)[0].state_dict() for path in (bundled_model(), folder / "model.safetensors")
    )
    return torch.cat([(end[name] - start[name]).flatten() for name in sorted(start)])


def tiny_teacher(parent):
    """Return a folder with an untrained DINOv2 of two narrow layers."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
    Dinov2Model(config).save_pretrained(parent / "teacher")
    return parent / "teacher"


def assert_shows(path, expected, downsample=1, tolerance=2.5, area=None):
    pixels, view = read_all(path, downsample, area)
    height, width = expected.shape[:2]
    assert cv2.absdiff(pixels[:height, :width], expected).mean() <= tolerance
    assert not len(view.unread_level0)


def write_czi(path, scenes):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(path)) as file:
        for scene, (at, planes) in enumerate(scenes.items()):
            for z, plane in enumerate(planes):
                file.write(plane[..., ::-1].copy(), at, {"Z": z}, scene=scene)
        file.write_metadata(scale_x=0.5e-6, scale_y=0.5e-6)
    return path


def image(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (400, 250), (shade, 200, 200)).save(path)


def files(folder, texts, picture="a.jpg"):
    image(folder / picture)
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text), newline="")
    return folder
