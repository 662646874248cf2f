"""Pascal VOC: an XML file per image."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import shapely

from cervscan.common.text import blaming, number, read_text
from cervscan.datasets.annotation import (
    Annotation,
    ImageIndex,
    Label,
    choose_part,
    part_named,
    turned_box,
)

Parts = dict[tuple[str, ...], str | None]  # by the components of a listed path


def read_image_sets(files: Sequence[Path]) -> Parts:
    """Return the split that the lists in `ImageSets/Main` give."""
    parts: Parts = {}
    for path in files:
        is_list = path.parent.name.lower() in ("main", "imagesets") and path.suffix == ".txt"
        if is_list and (part := part_named(path.stem)):
            for line in filter(str.strip, read_text(path).splitlines()):
                entry = line.strip().casefold().removesuffix(" -1").removesuffix(" 1").strip()
                key = PureWindowsPath(entry).parts
                parts[key] = choose_part(part, parts.get(key))
    return parts


def read_voc(path: Path, root: Element, images: ImageIndex, parts: Parts) -> Annotation:
    """Read the `annotation` element of one file. A difficult object is an area to ignore."""
    annotation = Annotation(images.find_beside(path, root.findtext("filename")))
    names = (path.with_suffix(""), annotation.image, annotation.image.with_suffix(""))
    components = [PureWindowsPath(str(name).casefold()).parts for name in names]
    endings = sorted((c[k:] for c in components for k in range(len(c))), key=len, reverse=True)
    annotation.part = next((parts[ending] for ending in endings if ending in parts), None)
    with blaming(str(path)):
        width, height = (number(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    annotation.stated_size = (width, height) if width and height else None
    for position, item in enumerate(root.findall("object"), 1):
        with blaming(where := f"{path}, object {position}"):
            corners = ("xmin", "ymin", "xmax", "ymax")
            x0, y0, x1, y1 = (number(item.findtext(f"bndbox/{corner}")) for corner in corners)
            degrees = number(item.findtext("attributes/attribute[name='rotation']/value") or 0)
        box = turned_box((x0, y0, x1, y1), degrees)
        if item.findtext("difficult", "").strip() == "1":
            annotation.ignored.append(shapely.box(*box))
            annotation.skipped.append((item.findtext("name", ""), "marked difficult"))
        else:
            annotation.labels.append(Label(item.findtext("name", ""), box, where))
    return annotation
