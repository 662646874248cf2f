"""A picture of the labels as they were understood, to look at before training for hours."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cervscan.common import boxes as geometry
from cervscan.common.files import write_atomically
from cervscan.datasets.labelled import LabelledImage
from cervscan.model.colours import class_colours
from cervscan.model.info import ModelInfo
from cervscan.training.data.views import OpenViews

_COLUMNS = 8
_TILE_PX = 192
_TITLE_PX = 24


def write_contact_sheet(path: Path, images: Sequence[LabelledImage], info: ModelInfo) -> None:
    """Draw a row of examples for each class, at the model's scale, with all labels in sight."""
    colours, views = class_colours(info), OpenViews(info.mpp)
    present = {name for image in images for name in image.classes}
    names = [name for name in info.classes if name in present] or info.classes[:1]
    sheet = Image.new("RGB", (_COLUMNS * _TILE_PX, len(names) * (_TILE_PX + _TITLE_PX)), "white")
    for row, name in enumerate(names):
        cells = [
            (image, k) for image in images for k, each in enumerate(image.classes) if each == name
        ]
        top = row * (_TILE_PX + _TITLE_PX)
        ImageDraw.Draw(sheet).text(
            (4, top + 4), f"{name}: {len(cells)}", colours[name], font_size=16
        )
        picks = np.linspace(0, len(cells) - 1, min(_COLUMNS, len(cells))).astype(int)
        for column, (image, index) in enumerate(cells[pick] for pick in picks):
            boxes = views.view(image).from_level0(image.boxes)
            x, y = (geometry.centres(boxes[index]) - _TILE_PX / 2).astype(int).tolist()
            tile = Image.fromarray(views.read(image, x, y, _TILE_PX - 4, _TILE_PX))
            pen = ImageDraw.Draw(tile)
            boxes = boxes - (x, y, x, y)
            for k in np.flatnonzero((boxes[:, :2] < _TILE_PX).all(1) & (boxes[:, 2:] > 0).all(1)):
                width = 3 if k == index else 1
                pen.rectangle(boxes[k].tolist(), None, colours[image.classes[k]], width)
            sheet.paste(tile, (column * _TILE_PX, top + _TITLE_PX))
    views.close()
    sheet.save(encoded := io.BytesIO(), "JPEG", quality=90)
    write_atomically(path, encoded.getvalue())
