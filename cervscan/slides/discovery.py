"""Finding the slides below a folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from cervscan.common.files import OUTPUT_MARKER, marked_as_ours
from cervscan.slides.files import (
    ASSOCIATED_NAME,
    MRXS_SETTINGS,
    PLAIN_SUFFIXES,
    SLIDE_SUFFIXES,
    TIFF_SIGNATURES,
    head,
    is_dicom,
    is_zarr,
    slide_files,
    suffix_of,
)

CLAIM = ".cervscan-slide"  # a file in each folder of results, that says which slide they are of
_SYSTEM_NAMES = ("__macosx", "@eadir", "$recycle.bin", "system volume information")
DOCUMENT_SUFFIXES = frozenset(
    [
        ".csv",
        ".docx",
        ".geojson",
        ".html",
        ".ini",
        ".json",
        ".log",
        ".md",
        ".onnx",
        ".pdf",
        ".qpdata",
        ".safetensors",
        ".sqlite",
        ".toml",
        ".tsv",
        ".txt",
        ".xlsx",
        ".xml",
        ".yaml",
        ".yml",
    ]
)


def walk(
    folder: Path,
    on_error: Callable[[Path, OSError], None],
    on_hidden: Callable[[Path], None] = lambda path: None,
) -> Iterator[Path]:
    """Yield the visible files below a folder in order, following links but never in a loop.

    An OME-Zarr folder counts as a file. So does an MRXS folder, under its `.mrxs` file's name.
    """
    visited = set()
    for top, folders, names in os.walk(
        folder, onerror=lambda error: on_error(Path(error.filename), error), followlinks=True
    ):
        here, real = Path(top), os.path.realpath(top)
        if real in visited or MRXS_SETTINGS in names or is_zarr(here):
            if real not in visited and MRXS_SETTINGS not in names:
                yield here
            elif real not in visited and (here == folder or not _has_index(here)):
                yield here.absolute().with_name(f"{here.absolute().name}.mrxs")
            visited.add(real)
            folders.clear()
            continue
        visited.add(real)
        # An MRXS or VSI slide's tiles lie in a folder that is named after it.
        skipped = {name[:-5].lower() for name in names if name.lower().endswith(".mrxs")}
        skipped |= {f"_{name[:-4]}_".lower() for name in names if name.lower().endswith(".vsi")}
        ours = set(marked_as_ours(here) if OUTPUT_MARKER in names else ())
        if CLAIM in names:  # only a slide that someone keeps beside the results is of interest
            ours |= {name for name in names if suffix_of(here / name) in DOCUMENT_SUFFIXES}
            ours.add("superseded")
        for name in sorted((*folders, *names)):
            if _is_hidden(name) and not name.startswith(OUTPUT_MARKER):
                on_hidden(here / name)
        folders[:] = sorted(
            name for name in folders if not (_is_hidden(name) or name.lower() in skipped | ours)
        )
        yield from (here / n for n in sorted(names) if not (_is_hidden(n) or n in ours))


def _is_hidden(name: str) -> bool:
    return name[0] == "." or name.lower() in _SYSTEM_NAMES


def _has_index(folder: Path) -> bool:
    return os.path.lexists(f"{folder}.mrxs")


def sort_files(files: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Return one path for each slide, though it may be many files, and the files of no slide."""
    files = list(files)
    slides, others, taken = [], [], set()
    # A picture may be part of a slide, so the slides claim their files first.
    for path in sorted(files, key=lambda path: suffix_of(path) in PLAIN_SUFFIXES):
        if path in taken:
            continue
        if not _is_slide(path):
            others.append(path)
            continue
        slides.append(path)
        if not path.is_dir() and suffix_of(path) not in (".mrxs", *PLAIN_SUFFIXES):
            taken.update(slide_files(path))
    scans = {(each.parent, each.stem) for each in slides if suffix_of(each) not in PLAIN_SUFFIXES}
    sidecars = {each for each in slides if _is_sidecar(each, scans)}
    kept, left = set(slides) - sidecars, (set(others) - taken) | sidecars
    return [path for path in files if path in kept], [path for path in files if path in left]


def _is_slide(path: Path) -> bool:
    suffix = suffix_of(path)
    if suffix in SLIDE_SUFFIXES or suffix in DOCUMENT_SUFFIXES:
        return suffix in SLIDE_SUFFIXES
    return path.is_dir() or is_dicom(path) or head(path, 4) in TIFF_SIGNATURES


def _is_sidecar(path: Path, scans: set[tuple[Path, str]]) -> bool:
    """Whether it is a picture such as `case_label.jpg`, that a scanner or converter saved.

    A label or macro image shows the patient's name, and may arrive before its scan does.
    """
    name, suffix = path.stem.removesuffix(".ome"), suffix_of(path)
    word = ASSOCIATED_NAME.search(name)
    if not word or suffix not in (*PLAIN_SUFFIXES, ".tif", ".tiff", ".zarr", ".ozx"):
        return False
    stem, ends_name = name[: word.start()].rstrip(" ._-"), word.end() == len(name)
    if not stem:
        return ends_name and suffix in PLAIN_SUFFIXES
    if ends_name and word[1].lower() in ("label", "macro", "thumbnail"):
        return True
    return (path.parent, stem) in scans or (path.parent, Path(stem).stem) in scans
