"""From what the user named to a list of slides, and of the files that were passed over."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cervscan.common.errors import SlideError
from cervscan.slides.discovery import DOCUMENT_SUFFIXES, sort_files, walk
from cervscan.slides.files import SLIDE_SUFFIXES, is_zarr, locate, suffix_of

NO_SLIDES = "this folder holds no slides or images. Check the path, and that its drive is mounted."
_LARGEST_STRAY_BYTES = 8 << 20  # a larger file of an unknown type may well be a slide


@dataclass(frozen=True)
class Input:
    """A slide, and its name in the results: its path below the folder that was given."""

    path: Path
    name: str
    problem: str | None = None  # why it is already known to fail


@dataclass
class Inputs:
    """What a search found."""

    slides: list[Input] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)


def find_inputs(named: Iterable[Path], output: Path | None = None) -> Inputs:
    """Expand folders. A folder that cannot be listed, or has no slides, becomes a failed input.

    Files in the results folder `output` are not reported as passed over.
    """
    named, found = list(named), Inputs()
    for path in named:
        if not os.path.lexists(path):
            raise SlideError(f"{path}: no such file or folder. Check the path, and its drive.")
    files = [locate(path) for path in named if not path.is_dir() or is_zarr(path)]
    # Naming each file of a DICOM series, as a shell's * does, still names one slide.
    slides, others = sort_files(files)
    chosen = {*slides, *others}
    found.slides += [Input(path, path.name) for path in files if path in chosen]
    for folder in (path.resolve() for path in named if path.is_dir() and not is_zarr(path)):
        _search(folder, found)
    first_names = {each.path: each for each in reversed(found.slides)}
    found.slides = [each for each in found.slides if first_names.pop(each.path, None)]
    if output:
        results = output.resolve()
        found.passed_over = [path for path in found.passed_over if results not in path.parents]
    return found


def _search(folder: Path, found: Inputs) -> None:
    count = len(found.slides)

    def add(path: Path, problem: str | None = None) -> None:
        is_below = folder in path.parents
        name = path.relative_to(folder).as_posix() if is_below else path.name or "root"
        found.slides.append(Input(locate(path), name, problem))

    def unlisted(path: Path, error: OSError) -> None:
        add(path, f"this folder cannot be listed ({error.strerror}). Check its permissions.")

    slides, others = sort_files(walk(folder, unlisted, found.passed_over.append))
    for path in slides:
        add(path)
    for path in others:
        if _may_be_a_slide(path):
            add(path)
        else:
            found.passed_over.append(path)
    if len(found.slides) == count:
        add(folder, NO_SLIDES)


def _may_be_a_slide(path: Path) -> bool:
    is_unknown = suffix_of(path) not in DOCUMENT_SUFFIXES | SLIDE_SUFFIXES
    return is_unknown and path.is_file() and path.stat().st_size > _LARGEST_STRAY_BYTES
