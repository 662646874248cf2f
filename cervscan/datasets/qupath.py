"""GeoJSON as QuPath exports it."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import shapely
from shapely.geometry import shape

from cervscan.common.errors import LabelError
from cervscan.common.text import blaming, read_json, spelling_key
from cervscan.datasets.annotation import LINE, NOT_A_CELL, UNCLASSIFIED, Annotation, Label
from cervscan.model import bethesda


class _Object(NamedTuple):
    where: str
    name: str
    kind: str  # "annotation", "detection" or "tile"
    geometry: shapely.Geometry
    plane: int | None

    @property
    def base_class(self) -> str:
        """The key of `A` in a derived class `A: B`."""
        return spelling_key(self.name.partition(":")[0])

    @property
    def area(self) -> shapely.Geometry:
        return shapely.make_valid(self.geometry, method="structure", keep_collapsed=False)


def _objects(path: Path, content: Any) -> Iterator[_Object]:
    """Yield every object, those in `childObjects` too."""
    with blaming(str(path)):
        features = content if isinstance(content, list) else content.get("features", [content])
        waiting = [(f"{path}, feature {n}", each) for n, each in enumerate(features, 1)][::-1]
    while waiting:
        where, feature = waiting.pop()
        with blaming(where):
            properties = feature.get("properties") or {}
            children = enumerate(properties.get("childObjects") or (), 1)
            waiting += [(f"{where}.{n}", child) for n, child in children][::-1]
            # Before 0.4, the id held the type.
            stated = properties.get("objectType") or properties.get("object_type")
            kind = re.sub("^path|object$", "", str(stated or feature.get("id")).lower())
            if kind in ("root", "tmacore"):
                continue
            stored = feature["geometry"]
            if stored["type"] == "MultiPoint" and not stored["coordinates"]:
                continue  # QuPath's points tool leaves one behind
            try:
                with np.errstate(invalid="ignore"):
                    geometry = _geometry(stored)
            except shapely.errors.ShapelyError as error:
                raise ValueError(error) from error
            if geometry.is_empty or not np.isfinite(shapely.get_coordinates(geometry)).all():
                raise ValueError("its coordinates are missing or not numbers")
            kind = {"cell": "detection", "detection": kind, "tile": kind}.get(kind, "annotation")
            plane = int(stored["plane"].get("z", 0)) if stored.get("plane") else None
            name = _class_name(properties.get("classification"))
        yield _Object(where, name, kind, geometry, plane)


def _geometry(stored: Any) -> shapely.Geometry:
    """Nearly all objects are one ring, which this builds several times faster than `shape`."""
    if stored["type"] == "Polygon" and len(rings := stored["coordinates"]) == 1 and rings[0]:
        return shapely.polygons(rings[0])
    return shape(stored)


def _class_name(classification: Any) -> str:
    """GIS tools and GeoPandas save the classification as text, or as its name alone."""
    if isinstance(classification, str) and classification.lstrip().startswith("{"):
        classification = json.loads(classification)
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names")
    if isinstance(classification, list):
        classification = ": ".join(classification)
    return str((classification or "").strip())


def _is_ignored_class(name: str) -> bool:
    return any(
        part.strip().endswith("*") for part in unicodedata.normalize("NFKC", name).split(":")
    )


def read_qupath(path: Path, content: Any, slide: Path) -> Annotation:
    """Read one slide's objects: `Region*` is exhaustive, other starred classes are left out."""
    regions: list[shapely.Geometry] = []
    annotation = Annotation(slide, regions=regions, in_qupath_frame=True)
    objects = [each for each in _objects(path, content) if each.kind != "tile"]
    starred = []
    for each in objects:
        if each.base_class == "region":
            regions += [each.area] if each.kind == "annotation" else []
        elif each.base_class == "ignore":
            annotation.ignored.append(each.area)
        elif _is_ignored_class(each.name):
            starred.append(each.area)
        else:
            annotation.labels += _labels(each)
    # QuPath leaves out plane 0. A file that names no plane may come from a view that had only one.
    if any(each.plane for each in objects):
        annotation.labels = [replace(each, plane=each.plane or 0) for each in annotation.labels]
    # A starred outline around labelled cells only groups them.
    corners = np.array([label.box for label in annotation.labels]).reshape(-1, 2, 2)
    middles = shapely.STRtree(shapely.points(corners.mean(1)))
    annotation.ignored += [area for area in starred if not len(middles.query(area, "contains"))]
    # Our own results list only abnormal cells. Regrading a few of them does not label all normals.
    cells = [label for label in annotation.labels if label.name != NOT_A_CELL]
    normals = sum(bethesda.standard_name(label.name) == bethesda.NORMAL for label in cells)
    has_detections = any(each.kind == "detection" for each in objects)
    annotation.abnormal_only = has_detections and 2 * normals < len(cells)
    return annotation


def _labels(each: _Object) -> Iterator[Label]:
    is_rejection = each.base_class == spelling_key(NOT_A_CELL)
    is_single = each.geometry.geom_type in ("Point", "Polygon")
    for part in [each.geometry] if is_single else shapely.get_parts(each.geometry):
        dimensions = shapely.get_dimensions(part)
        name = (
            LINE if dimensions == 1 else NOT_A_CELL if is_rejection else each.name or UNCLASSIFIED
        )
        outline = each._replace(geometry=part).area if is_rejection and dimensions == 2 else None
        yield Label(
            name,
            part.bounds,
            each.where,
            dimensions == 0,
            each.plane,
            each.kind == "detection",
            outline,
        )


def read_decisions(name: Path, content: Any) -> list[tuple[str, Label]]:
    """Return the id and the label of each object that a review page exported."""
    objects = list(_objects(name, content))
    with blaming(str(name)):
        ids = [str(UUID(feature["id"])) for feature in content["features"]]
        return list(zip(ids, (label for each in objects for label in _labels(each)), strict=True))


def read_region(path: Path) -> shapely.Geometry:
    """Return all the areas drawn in a file, less those of class `Ignore*`, in QuPath's frame."""
    drawn: list[shapely.Geometry] = []
    ignored: list[shapely.Geometry] = []
    for each in _objects(path, read_json(path)):
        if each.kind == "annotation":
            (ignored if each.base_class == "ignore" else drawn).append(each.area)
    region = shapely.difference(shapely.union_all(drawn), shapely.union_all(ignored))
    if not region.area:
        raise LabelError(
            f"{path}: no area is drawn in it. Export a rectangle or polygon from QuPath."
        )
    return region
