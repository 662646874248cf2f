"""Which reader opens which slide. Each is imported only when it is needed."""

import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cervscan.common.errors import SlideError, missing_extra
from cervscan.slides import files, plain
from cervscan.slides.files import CONVERT, UNREADABLE_FORMATS
from cervscan.slides.image import Reader

_INDEX_SUFFIXES = (".mrxs", ".vms", ".vmu")  # the file only leads to the pixels


def open_reader(path: Path, parts: Sequence[Path]) -> Reader:
    """Open a slide or image, which lies in the files `parts`, with the reader that suits it."""
    if files.is_zarr(path) or files.suffix_of(path) == ".ozx":
        from cervscan.slides.ome_zarr import ZarrReader

        return ZarrReader(path)
    signature, suffix = _signature(path), files.suffix_of(path)
    if suffix in UNREADABLE_FORMATS:  # a VSI file is a TIFF that holds only a preview
        raise SlideError(
            f"{path}: this {UNREADABLE_FORMATS[suffix]} file cannot be read. {CONVERT}"
        )
    if suffix == ".mrxs":
        _check_mrxs(path)
    elif not signature:
        raise SlideError(f"{path}: the file is empty. Copy it again.")
    if signature[128:] == b"DICM" and (
        files.is_dicom(path) or suffix not in (".svs", ".tif", ".tiff")
    ):
        from cervscan.slides.dicom import DicomReader

        return DicomReader(path, parts)
    if signature[:2] in plain.DECODERS and suffix not in _INDEX_SUFFIXES:
        if suffix in files.SLIDE_SUFFIXES - files.PLAIN_SUFFIXES - {".tif", ".tiff"}:
            raise SlideError(
                f"{path}: it is a plain picture, perhaps a preview, and not a {suffix} slide. "
                "Copy the slide again, or give the picture its own suffix."
            )
        return plain.PlainReader(path, signature[:2])
    if signature.startswith(b"ZISRAWFILE") or suffix == ".isyntax":
        return _open_with_extra(path, suffix)

    from cervscan.slides.vendor import KfbReader, VendorReader, detect_vendor

    vendor = detect_vendor(path)
    if suffix == ".kfb":
        return KfbReader(path)
    if signature[:4] in files.TIFF_SIGNATURES:
        return _open_tiff(path, vendor)
    if vendor is None:
        raise SlideError(
            f"{path}: not a known slide format, or damaged. Copy it again, with any folder or "
            f"files that belong to it. If it is whole: {CONVERT}"
        )
    if vendor == "mirax":
        from cervscan.slides.mrxs import MrxsReader

        return MrxsReader(path)
    return VendorReader(path)


def _signature(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise SlideError(f"{path}: not an ordinary file. Give a slide or an image.")
        with path.open("rb") as file:
            return file.read(132)
    except OSError as error:
        raise SlideError(
            f"{path}: {error.strerror}. Check the path and its permissions."
        ) from error


def _check_mrxs(path: Path) -> None:
    folder = path.with_suffix("")
    if not (folder / files.MRXS_SETTINGS).is_file():
        raise SlideError(
            f"{path}: this file is only a preview. The scan lies in the folder {folder.name}, "
            f"which is missing or has no {files.MRXS_SETTINGS}. Copy that folder beside the file."
        )
    if path.suffix != ".mrxs":
        raise SlideError(f"{path}: OpenSlide needs its name to end in exactly .mrxs. Rename it.")


def _open_with_extra(path: Path, suffix: str) -> Reader:
    from cervscan.slides.vendor import VendorReader

    try:
        if suffix == ".isyntax":
            from cervscan.slides.isyntax import ISyntaxReader

            return ISyntaxReader(path)
        from cervscan.slides.czi import CziReader

        return CziReader(path)
    except ModuleNotFoundError as error:
        with suppress(SlideError):  # OpenSlide reads CZI unless it is compressed as JPEG XR
            return VendorReader(path)
        raise SlideError(f"{path}: {missing_extra(error)}") from error


def _open_tiff(path: Path, vendor: str | None) -> Reader:
    from cervscan.slides.tiff import TiffReader, count_full_size_pages
    from cervscan.slides.vendor import VendorReader

    if vendor not in (None, "aperio", "generic-tiff", "hamamatsu", "leica", "philips"):
        # These scanners' tiles overlap, in ways that only OpenSlide knows.
        reader = VendorReader(path)
        (area,) = reader.areas
        area.unreachable_planes = max(area.unreachable_planes, count_full_size_pages(path) - 1)
        return reader
    try:
        tiff = TiffReader(path, vendor)
    except SlideError:
        if vendor != "hamamatsu" or count_full_size_pages(path) != 1:
            raise
        return VendorReader(path)  # it can find the tiles of an NDPI file that does not list them
    if vendor == "leica" and len(tiff.areas) > 1:
        with suppress(SlideError):
            tiff.join(VendorReader(path))
    return tiff
