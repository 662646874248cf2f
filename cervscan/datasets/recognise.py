"""Telling which annotation formats a folder or file holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from cervscan.common.errors import LabelError
from cervscan.common.text import read_bytes, read_json, zipped_names
from cervscan.datasets.annotation import Annotation, ImageIndex, part_named
from cervscan.datasets.asap import read_asap
from cervscan.datasets.coco import read_coco
from cervscan.datasets.cric import read_cric_csv, read_cric_json
from cervscan.datasets.cvat import read_cvat
from cervscan.datasets.labelme import read_labelme
from cervscan.datasets.qupath import read_qupath
from cervscan.datasets.tianchi import is_filed_as_negative, read_tianchi
from cervscan.datasets.voc import Parts, read_image_sets, read_voc
from cervscan.datasets.yolo import is_label_file, read_yolo
from cervscan.slides.discovery import sort_files, walk

_JSON_ENDINGS = (".geojson", ".geojson.gz", ".geojson.zip", ".json", ".json.gz", ".zip")


@dataclass(frozen=True)
class Found:
    """What one source holds."""

    root: Path
    format: str
    annotations: list[Annotation]
    other_images: list[Path]
    unread_files: list[Path]  # that may hold labels


def _refuse(path: Path, error: OSError) -> None:
    raise LabelError(f"{path}: {error.strerror}. Check the path and its permissions.")


def slides_of(source: Path) -> dict[Path, str]:
    """Return the slides in a source, and each one's path below it."""
    slides = sort_files(walk(source, _refuse) if source.is_dir() else [source])[0]
    root = source if source.is_dir() else source.parent
    return {path: path.relative_to(root).as_posix() for path in slides}


def recognise(source: Path, is_diagnosed: bool = False) -> Found:
    """Read a folder, one annotation file, or one slide with its annotations beside it."""
    if not source.exists():
        raise LabelError(f"{source}: no such file or folder. Check the path.")
    root = source if source.is_dir() else source.parent
    if not source.is_dir() and root.absolute().name.lower() == "annotations":
        root = root.absolute().parent
    files = list(walk(root, _refuse))
    images = sort_files(files)[0]
    index = ImageIndex(images)
    if source.is_dir():
        chosen = files
    elif source in images:
        stem = source.stem.removesuffix(".ome")
        chosen = [f for f in files if f.name.startswith(f"{stem}.") and f.parent == root]
        images = [source]
    else:
        chosen = [source]

    unread: list[Path] = []
    formats = _read_json_files(chosen, index, unread)
    tables = [f for f in chosen if f.suffix.lower() == ".csv" and _is_cric_table(f)]
    if tables:  # the official download has the same cells in a JSON file too
        formats["CRIC"] = [each for table in tables for each in read_cric_csv(table, index)]
    xml_files = [path for path in chosen if path.suffix.lower() == ".xml"]
    if formats:  # one set is often exported in several formats
        unread += xml_files
    else:
        formats = _read_xml_files(xml_files, read_image_sets(chosen), index, unread)
    is_yolo_part = source.is_dir() or source.suffix.lower() in (".names", ".txt", ".yaml", ".yml")
    if not formats and is_yolo_part and (yolo := read_yolo(root, files, images)):
        if unread and not any(annotation.has_file for annotation in yolo):
            raise LabelError(
                f"{unread[0]}: its format is unknown, and no image has a YOLO label file. "
                "Export the labels as YOLO, COCO or Pascal VOC."
            )
        formats["YOLO"] = yolo
    else:
        unread += filter(is_label_file, chosen)
    if not formats and not (is_diagnosed or (root / "cervscan.toml").exists()):
        raise LabelError(
            f"{source}: no annotations found. Give a YOLO, COCO, Pascal VOC, LabelMe, CVAT, "
            "CRIC or Tianchi set, or slides with QuPath or ASAP files of the same name beside "
            "them, or give --slide-labels. A results folder needs reviews from `cervscan review`."
        )

    annotations = [each for listed in formats.values() for each in listed]
    labelled = {annotation.image for annotation in annotations}
    others = [image for image in images if image not in labelled]
    others = others if source.is_dir() or images == [source] else []
    if list(formats) == ["Tianchi"]:  # its negative slides have no file
        negative = {each for each in others if is_filed_as_negative(each.relative_to(root))}
        annotations += [Annotation(slide, abnormal_only=True) for slide in sorted(negative)]
        others = [each for each in others if each not in negative]
    for annotation in annotations:
        annotation.part = annotation.part or part_named(
            *annotation.image.relative_to(root).parts[:-1]
        )
    return Found(
        root,
        " and ".join(formats) or ("diagnoses" if is_diagnosed else "unannotated"),
        annotations,
        others,
        unread,
    )


def _is_cric_table(path: Path) -> bool:
    named = path.stem.lower() == "classifications"
    return named or b"bethesda" in read_bytes(path)[:4096].lower()


def _is_zipped_json(path: Path) -> bool:
    """QuPath names its zipped export `<slide>.zip`. Any other archive is not ours to read."""
    names = zipped_names(path)
    return len(names) == 1 and names[0].lower().endswith("json")


def _read_xml_files(
    files: Sequence[Path], parts: Parts, index: ImageIndex, unread: list[Path]
) -> dict[str, list[Annotation]]:
    """A file in no known format is added to `unread`."""
    formats: dict[str, list[Annotation]] = {}
    for path in files:
        try:
            root = ElementTree.fromstring(read_bytes(path))
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise LabelError(
                f"{path}: not valid XML ({error}). Mend or export it again."
            ) from error
        match root.tag:
            case "annotation":
                formats.setdefault("Pascal VOC", []).append(read_voc(path, root, index, parts))
            case "annotations":
                formats.setdefault("CVAT", []).extend(read_cvat(path, root, index))
            case "ASAP_Annotations":
                formats.setdefault("ASAP", []).append(read_asap(path, root, index))
            case _:
                unread.append(path)
    return formats


def _read_json_files(
    files: Sequence[Path], index: ImageIndex, unread: list[Path]
) -> dict[str, list[Annotation]]:
    """A file in no known format is added to `unread`."""
    formats: dict[str, list[Annotation]] = {}
    for path in files:
        ending = next((e for e in _JSON_ENDINGS if path.name.lower().endswith(e)), None)
        if ending is None or (ending == ".zip" and not _is_zipped_json(path)):
            continue
        content = read_json(path)
        first = content[0] if isinstance(content, list) and content else content
        keys = first.keys() if isinstance(first, dict) else set()
        stem = path.name[: -len(ending)]
        if {"images", "annotations"} <= keys:
            name, listed = "COCO", read_coco(path, content, index)
        elif "classifications" in keys:
            name, listed = "CRIC", read_cric_json(path, content, index)
        elif "geo" in ending or keys & {"features", "geometry"}:
            name, listed = (
                "QuPath",
                [read_qupath(path, content, index.find_beside(path, stem=stem))],
            )
        elif "shapes" in keys:
            name, listed = "LabelMe", [read_labelme(path, content, index)]
        elif isinstance(content, list) and {"x", "class"} <= keys:
            name, listed = (
                "Tianchi",
                [read_tianchi(path, content, index.find_beside(path, stem=stem))],
            )
        else:
            unread.append(path)
            continue
        formats.setdefault(name, []).extend(listed)
    return formats
