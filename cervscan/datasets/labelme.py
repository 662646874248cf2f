"""LabelMe and X-AnyLabeling: a JSON file per image."""

import math
from pathlib import Path
from typing import Any

from cervscan.common.text import blaming, number
from cervscan.datasets.annotation import LINE, Annotation, ImageIndex, Label, bound_points


def read_labelme(path: Path, content: dict[str, Any], images: ImageIndex) -> Annotation:
    """Read one file's content."""
    annotation = Annotation(images.find_beside(path, content.get("imagePath")))
    with blaming(str(path)):
        if content.get("imageWidth") and content.get("imageHeight"):
            annotation.stated_size = number(content["imageWidth"]), number(content["imageHeight"])
        shapes = list(content["shapes"])
    for index, shape in enumerate(shapes, 1):
        with blaming(location := f"{path}, shape {index}"):
            kind = shape.get("shape_type") or "polygon"
            points = [(number(x), number(y)) for x, y in shape["points"]]
            if kind == "circle":  # its center, and a point on its rim
                (x, y), radius = points[0], math.dist(*points)
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            name = LINE if kind in ("line", "linestrip") else shape["label"]
            is_point = kind in ("point", "points")
            for part in [[point] for point in points] if is_point else [points]:
                annotation.labels.append(Label(name, bound_points(part), location, is_point))
    return annotation
