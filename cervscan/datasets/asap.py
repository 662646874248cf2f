"""ASAP: an XML file per slide. An annotation's group is its class, as a class is in QuPath."""

from pathlib import Path
from xml.etree.ElementTree import Element

import shapely

from cervscan.common.text import blaming, number, spelling_key
from cervscan.datasets.annotation import (
    LINE,
    UNCLASSIFIED,
    Annotation,
    ImageIndex,
    Label,
    bound_points,
)


def read_asap(path: Path, root: Element, images: ImageIndex) -> Annotation:
    """Read the `ASAP_Annotations` element of one file."""
    regions: list[shapely.Geometry] = []
    annotation = Annotation(images.find_beside(path), regions=regions, in_openslide_frame=True)
    for index, shape in enumerate(root.iterfind("Annotations/Annotation"), 1):
        with blaming(location := f"{path}, annotation {index}"):
            kind, group = shape.attrib["Type"], shape.get("PartOfGroup", "None").strip()
            vertices = shape.iterfind("Coordinates/Coordinate")
            points = [(_parse_coordinate(v, "X"), _parse_coordinate(v, "Y")) for v in vertices]
            if (key := spelling_key(group.rstrip("*"))) in ("region", "ignore"):
                area = shapely.make_valid(shapely.Polygon(points))
                (regions if key == "region" else annotation.ignored).append(area)
                continue
            name = LINE if kind == "Measurement" else UNCLASSIFIED if group == "None" else group
            is_point = kind in ("Dot", "PointSet")
            for part in [[point] for point in points] if is_point else [points]:
                annotation.labels.append(Label(name, bound_points(part), location, is_point))
    return annotation


def _parse_coordinate(vertex: Element, axis: str) -> float:
    """A comma is the locale's decimal separator: ASAP never groups thousands."""
    return number(vertex.attrib[axis].replace(",", "."))
