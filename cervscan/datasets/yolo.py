"""YOLO: class names in `data.yaml`, `classes.txt` or `obj.names`, and a text file per image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import yaml

from cervscan.common.errors import LabelError
from cervscan.common.text import blaming, number, read_text
from cervscan.datasets.annotation import UPLOAD_PREFIX, Annotation, Label, choose_part, part_named
from cervscan.model.bethesda import class_key
from cervscan.slides.files import head

_LARGEST_YAML_BYTES = 1 << 20
_DEEPEST_YAML = 16
_LABEL_ROW = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-\d.,eE+]+){4}")

Names = dict[int, str]


def read_yolo(root: Path, files: Sequence[Path], images: Sequence[Path]) -> list[Annotation]:
    """Read the sets below `root`, if any. An image with no label file has no cells, as YOLO has it.

    A folder may hold several exports, so each label file takes the class list nearest to it.
    """
    described = {path: content for path in files if (content := _description(path))}
    if not described:
        return []
    class_lists = {path: _class_names(path, content) for path, content in described.items()}
    texts = [path for path in files if path.suffix.lower() == ".txt" and path not in described]
    label_files = _pair(images, texts, root)
    spare = sorted(set(texts) - set(label_files.values()))
    for path in spare:
        if "labels" in map(str.lower, path.relative_to(root).parts) or is_label_file(path):
            raise LabelError(
                f"{path}: there is no image for it. Add the image, or delete this file."
            )
    pose_sets = [path.parent for path, content in described.items() if "kpt_shape" in content]
    parts = _parts(described, spare, images)
    names_for = cache(lambda folder: _nearest(class_lists, folder))
    listed = []
    for image in images:
        folders, label_file = image.relative_to(root).parts[:-1], label_files.get(image)
        if label_file is None and "images" not in map(str.lower, folders) and folders:
            continue
        labels = []
        if label_file:
            has_keypoints = any(map(label_file.is_relative_to, pose_sets))
            labels = _labels(label_file, names_for(label_file.parent), has_keypoints)
        part = parts.get(image) or part_named(*folders)
        listed.append(
            Annotation(image, labels, relative=True, part=part, has_file=bool(label_file))
        )
    return listed


def is_label_file(path: Path) -> bool:
    """Whether a file begins with a row of YOLO labels."""
    return path.suffix.lower() == ".txt" and bool(_LABEL_ROW.match(head(path)))


def _description(path: Path) -> dict[str, Any] | None:
    """Return what a file says of its set, if it names classes."""
    if path.name.lower() == "classes.txt" or path.suffix.lower() == ".names":
        return {"names": list(filter(str.strip, read_text(path).splitlines()))}
    if path.suffix.lower() not in (".yaml", ".yml") or "names" not in (text := read_text(path)):
        return None
    try:
        if len(text) > _LARGEST_YAML_BYTES:
            raise yaml.YAMLError("it is over the limit of 1 MiB")
        depth = 0
        for event in yaml.parse(text):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > _DEEPEST_YAML:
                raise yaml.YAMLError("it has an alias, or nests too deeply")
        content = yaml.load(text, yaml.BaseLoader)  # all text: a class may be called "no"
    except yaml.YAMLError as error:
        raise LabelError(f"{path}: not plain YAML ({error}). Mend it.") from error
    return content if isinstance(content, dict) and "names" in content else None


def _class_names(path: Path, description: dict[str, Any]) -> Names:
    with blaming(str(path)):
        names = description["names"]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {int(index): name.strip() for index, name in pairs}


def _nearest(class_lists: dict[Path, Names], folder: Path) -> Names:
    def nearness(path: Path) -> tuple[int, bool]:
        shared = Path(os.path.commonpath([path.parent.absolute(), folder.absolute()]))
        return len(shared.parts), folder.is_relative_to(path.parent)

    best = max(map(nearness, class_lists))
    first, *others = (path for path in class_lists if nearness(path) == best)
    for other in others:
        for index in class_lists[first].keys() & class_lists[other].keys():
            if class_key(class_lists[first][index]) != class_key(class_lists[other][index]):
                raise LabelError(
                    f"{first} and {other} disagree on class {index}, and either may be meant for "
                    f"{folder}. Delete the wrong one."
                )
    return {index: name for path in (*others, first) for index, name in class_lists[path].items()}


def _pair(images: Sequence[Path], texts: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Return each image's label file: by relative path, or else the nearest of its name."""

    def key(path: Path) -> tuple[str, ...]:
        parts = path.relative_to(root).with_suffix("").as_posix().casefold().split("/")
        return tuple(part for part in parts if part not in ("images", "labels"))

    by_key = {key(path): path for path in texts}
    image_keys, uploaded = set(map(key, images)), defaultdict(list)
    for (*folders, stem), path in ((k, path) for k, path in by_key.items() if k):
        if (*folders, stem) not in image_keys:
            uploaded[*folders, UPLOAD_PREFIX.sub("", unquote(stem))].append(path)
    by_key = {k: paths[0] for k, paths in uploaded.items() if len(paths) == 1} | by_key
    paired = {image: by_key[key(image)] for image in images if key(image) in by_key}
    unpaired = _by_name(image for image in images if image not in paired)
    for path in sorted(set(texts) - set(paired.values())):
        if is_label_file(path) or not path.stat().st_size:
            directories = set(key(path)[:-1])
            shared = {i: len(directories & set(key(i))) for i in unpaired[path.stem.casefold()]}
            best = [image for image, count in shared.items() if count == max(shared.values())]
            if len(best) == 1:
                paired.setdefault(best[0], path)
    return paired


def _parts(
    described: dict[Path, dict[str, Any]], texts: Sequence[Path], images: Sequence[Path]
) -> dict[Path, str | None]:
    """Return the split that `data.yaml` gives, or that lists such as `train.txt` give."""
    lists = {path: part for path in texts if (part := part_named(path.stem))}
    members: dict[str, set[Path]] = defaultdict(set)
    folders, by_name = _by_name({p for image in images for p in image.parents}), _by_name(images)
    for path, description in described.items():
        for part in ("train", "val", "test"):
            stated = description.get(part) or []
            for entry in map(str, stated if isinstance(stated, list) else [stated]):
                lists |= dict.fromkeys(_meant(entry, _by_name(texts), path), part)
                named = _meant(entry, folders, path)
                members[part] |= {image for image in images if not named.isdisjoint(image.parents)}
    for path, part in lists.items():
        for line in filter(str.strip, read_text(path).splitlines()):
            members[part].update(_meant(line, by_name, path))
    # A part that repeats an earlier one is a placeholder. Else the one held furthest back wins.
    distinct = {frozenset(members[part]): part for part in ("test", "val", "train")}
    return {
        image: choose_part(*(part for paths, part in distinct.items() if image in paths))
        for image in images
    }


def _by_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    by_name = defaultdict(list)
    for path in paths:
        by_name[path.stem.casefold()].append(path)
    return by_name


def _meant(entry: str, by_name: dict[str, list[Path]], source: Path) -> set[Path]:
    """Return the paths that end most like an entry, whose start is seldom right after a copy."""
    wanted = PureWindowsPath(entry.strip().casefold())

    def fit(path: Path) -> tuple[bool, int]:
        folders = [part.casefold() for part in path.parent.parts[::-1]]
        pairs = zip(folders, wanted.parent.parts[::-1], strict=False)
        shared = sum(takewhile(bool, (ours == theirs for ours, theirs in pairs)))
        return path.is_relative_to(source.parent), shared

    paths = by_name.get(wanted.stem, [])
    best = max(map(fit, paths), default=None)
    return {path for path in paths if fit(path) == best}


def _labels(path: Path, names: Names, has_keypoints: bool) -> list[Label]:
    labels = []
    for count, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        with blaming(where := f"{path}, line {count}"):
            index, *values = map(number, line.split())
            if index not in names:
                raise ValueError(f"there is no class {index:g}")
            values = values[:4] if has_keypoints else values
            if len(values) < 4:
                raise ValueError("expected `class cx cy w h`")
            if max(values) > 1.1:
                raise ValueError("positions must be fractions of the image, from 0 to 1")
            values = values[: len(values) // 2 * 2]  # a model's own labels end with its confidence
            if len(values) == 4:
                x, y, width, height = values
                box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            else:  # an outline
                box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
            labels.append(Label(names[int(index)], box, where))
    return labels
