"""COCO JSON, and Comparison Detector's variant of it."""

from pathlib import Path
from typing import Any

import shapely

from cervscan.common.text import blaming, number
from cervscan.datasets.annotation import Annotation, Box, ImageIndex, Label, part_named, turned_box

_DATUMARO_INFO_KEYS = ("contributor", "date_created", "description", "url", "version", "year")


def read_coco(path: Path, content: dict[str, Any], images: ImageIndex) -> list[Annotation]:
    """Read one COCO file's content. A crowd is an area to ignore.

    CVAT and Datumaro write an `info` of empty fields, and set `iscrowd` on every painted mask.
    """
    is_datumaro = content.get("info") == dict.fromkeys(_DATUMARO_INFO_KEYS, "")
    part = part_named(path.parent.name, path.stem)
    listed: list[Annotation] = []
    by_id: dict[str, Annotation] = {}
    by_name = {}
    with blaming(str(path)):
        names = {str(category["id"]): category["name"] for category in content["categories"]}
        records = list(content["annotations"])
        for position, image in enumerate(content["images"], 1):
            with blaming(where := f"{path}, image {position}"):
                annotation = Annotation(images.find(image["file_name"], where, path), part=part)
                if image.get("width") and image.get("height"):
                    annotation.stated_size = (number(image["width"]), number(image["height"]))
                key = str(image.get("id", image["file_name"]))
                if by_id.setdefault(key, annotation) is not annotation:
                    raise ValueError(f"id {key} is used twice")
                # Comparison Detector refers to an image by its file name.
                by_name[image["file_name"]] = by_name[annotation.image.stem] = annotation
                listed.append(annotation)
    by_id = by_name | by_id
    for position, record in enumerate(records, 1):
        with blaming(where := f"{path}, annotation {position}"):
            annotation = by_id[str(record["image_id"])]
            box = _box(record)
            is_painted = is_datumaro and isinstance(record.get("segmentation"), dict)
            if int(record.get("iscrowd") or 0) and not is_painted:
                annotation.ignored.append(shapely.box(*box))
                annotation.skipped.append(
                    (str(names.get(str(record.get("category_id")))), "a crowd")
                )
            else:
                annotation.labels.append(Label(names[str(record["category_id"])], box, where))
    return listed


def _box(record: dict[str, Any]) -> Box:
    """Return an annotation's box, or that of its outline or mask if it has none."""
    stated, outline = record.get("bbox"), record.get("segmentation")
    if outline and not any(map(number, stated or ())):
        if isinstance(outline, list):
            values = [number(value) for polygon in outline for value in polygon]
            return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        from pycocotools import mask

        if isinstance(outline["counts"], list):
            outline = mask.frPyObjects(outline, *outline["size"])
        stated = mask.toBbox(outline).tolist()
    x, y, width, height = map(number, stated or record["bbox"])
    degrees = (record.get("attributes") or {}).get("rotation") or record.get("rotation") or 0
    return turned_box((x, y, x + width, y + height), number(degrees))
