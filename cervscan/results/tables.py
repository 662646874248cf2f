"""Detections as GeoJSON for QuPath, and as CSV."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

import cervscan
from cervscan.common.errors import CervscanError
from cervscan.common.text import as_text, blaming, csv_text, number, read_table
from cervscan.model.colours import class_colours
from cervscan.results.summary import FORMAT_VERSION
from cervscan.screening.detections import BOX_COLUMNS, Detections, measurement_names
from cervscan.screening.pipeline import Screening


def geojson(screening: Screening, ids: Sequence[str]) -> bytes:
    """Return a FeatureCollection of rectangular detections, in QuPath's frame."""
    cells, names = screening.detections, measurement_names(screening.model.classes)
    colours = class_colours(screening.model)
    rows = zip(
        ids,
        cells.classes.tolist(),
        zip(cells.abnormality.tolist(), *cells.scores.T.tolist(), strict=True),
        *screening.frame.to_qupath(cells.boxes_level0).T.tolist(),
        cells.planes.tolist(),
        strict=True,
    )
    features = []
    for identity, name, scores, x0, y0, x1, y1, z in rows:
        ring = [(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]
        plane = {"plane": {"c": -1, "z": z, "t": 0}} if z else {}
        feature = {
            "type": "Feature",
            "id": identity,
            "geometry": {"type": "Polygon", "coordinates": [ring], **plane},
            "properties": {
                "objectType": "detection",
                "classification": {"name": name, "color": colours[name]},
                "measurements": dict(zip(names, scores, strict=True)),
            },
        }
        features.append(msgspec.Raw(msgspec.json.encode(feature)))  # a tenth of the memory
    provenance = {
        "format_version": FORMAT_VERSION,
        "version": cervscan.__version__,
        "model_sha256": screening.model_sha256,
        "origin": screening.origin,
    }
    collection = {"type": "FeatureCollection", "cervscan": provenance, "features": features}
    return msgspec.json.encode(collection) + b"\n"


def table(screening: Screening, ids: Sequence[str]) -> str:
    """Return a row per cell."""
    cells = screening.detections
    numbers = np.column_stack([cells.abnormality, cells.scores, cells.boxes_level0])
    # Printing a float is slow, and rounded ones repeat.
    distinct, places = np.unique(numbers.T, return_inverse=True)
    texts = np.array(list(map(str, distinct.tolist())), object)[places].tolist()
    header = ["id", "class", *measurement_names(screening.model.classes), *BOX_COLUMNS, "plane"]
    names = map(as_text, cells.classes.tolist())
    return csv_text(header, zip(ids, names, *texts, cells.planes.tolist(), strict=True))


def read_detections(path: Path, classes: Sequence[str], count: int) -> tuple[list[str], Detections]:
    """Return the ids and the cells of a table that was written with `count` rows."""
    ids, names, numbers, parse = [], [], list[float](), cache(number)  # rounded numbers repeat
    written = {as_text(name): name for name in classes}
    columns = ["id", "class", *measurement_names(classes), *BOX_COLUMNS, "plane"]
    for where, (identity, name, *values) in read_table(path, columns):
        with blaming(where):
            numbers += map(parse, values)
        ids.append(identity)
        names.append(written.get(name, name))
    if len(ids) != count:
        raise CervscanError(
            f"{path}: it has {len(ids)} cells, but had {count}. Screen the slide again."
        )
    grid = np.array(numbers).reshape(-1, len(columns) - 2)
    return ids, Detections(
        grid[:, -5:-1],
        np.array(names, str),
        grid[:, 0],
        grid[:, 1:-5],
        grid[:, -1].astype(int),
    )
