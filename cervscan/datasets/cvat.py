"""CVAT for images 1.1: one XML file for a whole task or project."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from cervscan.common.errors import LabelError
from cervscan.common.text import blaming, number
from cervscan.datasets.annotation import (
    LINE,
    Annotation,
    Box,
    ImageIndex,
    Label,
    bound_points,
    part_named,
    turned_box,
)


def read_cvat(path: Path, root: Element, images: ImageIndex) -> list[Annotation]:
    """Read the `annotations` element of one file."""
    if root.find("track") is not None:
        raise LabelError(f"{path}: it holds video tracks. Export it as CVAT for images.")
    annotations = []
    for index, image in enumerate(root.findall("image"), 1):
        with blaming(location := f"{path}, image {index}"):
            annotation = Annotation(images.find(image.attrib["name"], location, path))
            annotation.stated_size = number(image.attrib["width"]), number(image.attrib["height"])
        annotation.part = part_named(image.get("subset", ""))
        for position, shape in enumerate(image, 1):
            with blaming(shape_location := f"{location}, shape {position}"):
                name = LINE if shape.tag == "polyline" else shape.attrib["label"]
                boxes = list(_read_boxes(shape))
            is_point = shape.tag == "points"
            annotation.labels += [Label(name, box, shape_location, is_point) for box in boxes]
            annotation.skipped += [] if boxes else [(name, f"a CVAT {shape.tag}")]
        annotations.append(annotation)
    return annotations


def _read_boxes(shape: Element) -> Iterator[Box]:
    def read_numbers(*names: str) -> list[float]:
        return [number(shape.attrib[name]) for name in names]

    degrees = number(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            x0, y0, x1, y1 = read_numbers("xtl", "ytl", "xbr", "ybr")
            yield turned_box((x0, y0, x1, y1), degrees)
        case "ellipse":
            x, y, rx, ry = read_numbers("cx", "cy", "rx", "ry")
            yield turned_box((x - rx, y - ry, x + rx, y + ry), degrees)
        case "mask":
            x, y, width, height = read_numbers("left", "top", "width", "height")
            yield x, y, x + width, y + height
        case "polygon" | "polyline" | "points":
            pairs = (pair.split(",") for pair in shape.attrib["points"].split(";"))
            points = [(number(x), number(y)) for x, y in pairs]
            yield from map(
                bound_points, [[p] for p in points] if shape.tag == "points" else [points]
            )
