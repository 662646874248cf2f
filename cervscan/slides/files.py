"""Which files make up a slide, and what identifies their content. No native library is used."""

import hashlib
import os
import re
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from cervscan.common.files import fingerprint

CONVERT = "Export it as SVS or OME-TIFF from the scanner's software."
UNREADABLE_FORMATS = {
    ".i2syntax": "Philips iSyntax 2",
    ".mds": "Motic MDS",
    ".mdsx": "Motic MDS",
    ".sdpc": "Sqray SDPC",
    ".vsi": "Olympus VSI",
}
PLAIN_SUFFIXES = frozenset((".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".webp"))
SLIDE_SUFFIXES = PLAIN_SUFFIXES.union(
    UNREADABLE_FORMATS,
    (".btf", ".qptiff", ".tf2", ".tf8", ".tif", ".tiff"),
    (".avs", ".bif", ".czi", ".dcm", ".isyntax", ".kfb", ".mrxs", ".ndpi", ".scn", ".svs"),
    (".ozx", ".svslide", ".vms", ".vmu"),
)
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MRXS_SETTINGS = "Slidedat.ini"
# Whole words only, so that an area called "relabelled" or "labelled cells" is kept.
ASSOCIATED_NAME = re.compile(
    r"(?<![a-z])(label|macro|overview|preview|thumbnail|thumb)(image)?(?![a-z])", re.IGNORECASE
)
_SAMPLED_FILES = 64

FileStates = list[tuple[str, int, int]]  # name, size, and time of the last change


def suffix_of(path: Path) -> str:
    """Return a file's type as its name gives it, whatever its case or trailing spaces."""
    return Path(path.name.strip().rstrip(".")).suffix.lower()


def head(path: Path, count: int = 132) -> bytes:
    """Return a file's first bytes, or none if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(count)
    return b""


def is_zarr(path: Path) -> bool:
    """Whether a path is a folder that is one OME-Zarr slide."""
    marks = (".zgroup", "zarr.json")
    return path.is_dir() and (suffix_of(path) == ".zarr" or any((path / m).exists() for m in marks))


def is_dicom(path: Path) -> bool:
    """DICOM files are often named by a number or a UID alone. Some are TIFF files as well."""
    if suffix_of(path) in SLIDE_SUFFIXES or path.name.upper() == "DICOMDIR":
        return suffix_of(path) == ".dcm"
    return head(path)[128:] == b"DICM"


class Identity(NamedTuple):
    """What a slide's files hold now."""

    fingerprint: str
    of_first_file: str
    states: list[tuple[int, int]]  # each file's size and time of change, which a move keeps


def identify(slide: Path) -> Identity | None:
    """Return a slide's identity, or None if its files cannot be read."""
    try:
        files = slide_files(slide) if slide.is_file() or is_zarr(slide) else []
        if not all(path.is_file() for path in files) or not files:
            return None
        whole = slide_fingerprint(files)
        states = sorted(state[1:] for state in file_states(files))
        return Identity(whole, fingerprint(files[0]) if files[1:] else whole, states)
    except OSError:
        return None


def locate(path: Path) -> Path:
    """Return one path for a file however its folder was reached. A link keeps its own name."""
    return path.absolute().parent.resolve() / path.name


def slide_files(slide: Path) -> list[Path]:
    """Return all the files that a slide's pixels may lie in, the named one first."""
    suffix, others = suffix_of(slide), list[Path]()
    if slide.is_dir():
        return _below(slide)
    if suffix == ".mrxs":
        others = _below(slide.with_suffix(""))
    elif suffix == ".vsi":
        others = _below(slide.with_name(f"_{slide.stem}_"))
    elif suffix in (".vms", ".vmu"):
        names = re.findall(rb"(?m)^\w+(?:\([\d, ]+\))?=(.+?)\s*$", head(slide, 1 << 20))
        named = (slide.parent / Path(os.fsdecode(name)).name for name in names)
        others = [path for path in named if os.path.isfile(path)]  # noqa: PTH113 (any name)
    elif ".ome." in slide.name.lower():
        others = _ome_files(slide)
    elif is_dicom(slide):
        others = _dicom_files(slide)
    return [slide, *sorted(set(others) - {slide})]


def file_states(files: Sequence[Path]) -> FileStates:
    """Return what changes when any of some files does. Raises OSError if one is gone."""
    return [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]


def slide_fingerprint(files: Sequence[Path]) -> str:
    """Identify a slide by its content, whatever its files are called and wherever they are."""
    if len(files) == 1:
        return fingerprint(files[0])
    sizes = {path: path.stat().st_size for path in files}
    largest = sorted(files, key=sizes.__getitem__, reverse=True)[:_SAMPLED_FILES]
    content = (sorted(sizes.values()), sorted(map(fingerprint, largest)))
    return hashlib.sha256(repr(content).encode()).hexdigest()


def area_fingerprint(whole: str, area: int | None) -> str:
    """Identify one of a slide's several scanned areas."""
    return whole if area is None else hashlib.sha256(f"{whole} {area}".encode()).hexdigest()


def _below(folder: Path) -> list[Path]:
    """Leave out what a file browser adds when it shows the folder."""
    return sorted(
        Path(top, name)
        for top, _, names in os.walk(folder)
        for name in names
        if not name.lower().startswith(("._", ".ds_store", "thumbs.db", "desktop.ini"))
    )


def _ome_files(slide: Path) -> list[Path]:
    import tifffile

    with suppress(Exception), tifffile.TiffFile(slide) as tiff:  # reading it will name the damage
        named = ElementTree.fromstring(tiff.ome_metadata or "").iterfind(".//{*}UUID")
        paths = {slide.parent / Path(each.attrib["FileName"]).name for each in named}
        # A copy that was renamed still gives its old name, and needs no other file.
        return [path for path in paths if path.is_file()] if len(paths) > 1 else []
    return []


def _dicom_files(slide: Path) -> list[Path]:
    """A folder may hold thousands of series, so it is sorted out again only if it has changed."""
    while wanted := _series_now(slide):
        series = _dicom_folder(slide.parent, tuple(os.listdir(slide.parent)))  # noqa: PTH208
        # A file that was being copied when it was last seen may have a header by now.
        members = [path for path, each in series.items() if each in (wanted, None)]
        if series.get(slide, wanted) == wanted and all(
            series[p] == _series_now(p) for p in members
        ):
            return [path for path in members if series[path]]
        _dicom_folder.cache_clear()
    return []


@lru_cache(4)
def _dicom_folder(folder: Path, names: tuple[str, ...]) -> dict[Path, str | None]:
    """Return the series of each DICOM file in a folder."""
    paths = (folder / name for name in names if name[0] != ".")
    return {
        path: _series_now(path) for path in paths if suffix_of(path) == ".dcm" or is_dicom(path)
    }


def _series_now(path: Path) -> str | None:
    return _dicom_series(path, file_states([path])[0]) if path.is_file() else None


@lru_cache(1 << 16)
def _dicom_series(path: Path, state: tuple[str, int, int]) -> str | None:
    """`state` is there so that a changed file is read again."""
    if not is_dicom(path):
        return None
    from pydicom.errors import BytesLengthException, InvalidDicomError
    from pydicom.filereader import read_partial

    damage = (BytesLengthException, EOFError, InvalidDicomError, NotImplementedError, struct.error)
    with suppress(*damage, OSError, ValueError), warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        header = read_partial(file, lambda tag, *_: tag.group > 0x0020)
        return str(header.get("SeriesInstanceUID") or "") or None
    return None
