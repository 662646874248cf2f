"""The µm/px that a TIFF page's tags and description state."""

import math
import re
from contextlib import suppress
from xml.etree import ElementTree

import tifffile

from cervscan.slides.scale import COARSEST_MPP, MICRONS, is_plausible, is_same_scale

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_X_RESOLUTION, _Y_RESOLUTION = 282, 283
_APERIO_SIZE = re.compile(r"(?<![(\d])(\d+)x(\d+)")  # a size in brackets is the tiles'

Mpp = tuple[float, float]


def read_tagged_scale(
    tiff: tifffile.TiffFile, page: tifffile.TiffPage
) -> tuple[Mpp | None, float | None]:
    """Return µm per pixel along x and y, and any value that contradicts it.

    A converter may resize a slide and copy its Aperio description, whose size is then stale.
    """
    tagged, described = _read_resolution(tiff, page), _read_aperio_mpp(page)
    if described is None:
        return tagged, None
    sizes = _APERIO_SIZE.findall(re.split("[|;]", page.description)[0])
    width, height = map(int, sizes[-1]) if sizes else (page.imagewidth, page.imagelength)
    is_stale = not is_same_scale(width, page.imagewidth)
    is_usable = tagged and is_plausible(*tagged) and max(tagged) <= COARSEST_MPP
    if tagged and is_usable and not is_same_scale(tagged[0], described):
        return (tagged, None) if is_stale else ((described, described), tagged[0])
    ratio = width / page.imagewidth
    may_be_resized = is_stale and math.isclose(ratio, height / page.imagelength, rel_tol=0.01)
    return (described, described), described * ratio if may_be_resized else None


def read_philips_mpp(tiff: tifffile.TiffFile) -> Mpp | None:
    """Return µm per pixel along x and y from Philips metadata."""
    xpath = './/*[@ObjectType="PixelDataRepresentation"]/*[@Name="DICOM_PIXEL_SPACING"]'
    with suppress(ElementTree.ParseError, ValueError):
        spacing = ElementTree.fromstring(tiff.philips_metadata or "").findtext(xpath, "")
        y_mm, x_mm = map(float, spacing.replace('"', "").split())
        return 1000 * x_mm, 1000 * y_mm
    return None


def _read_aperio_mpp(page: tifffile.TiffPage) -> float | None:
    with suppress(ValueError):
        if match := re.search(r"\|\s*MPP\s*=\s*([^|;\s]+)", page.description):
            return float(match[1].replace(",", "."))  # some scanners write the locale's comma
    return None


def _read_resolution(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Mpp | None:
    with suppress(LookupError, ValueError, ZeroDivisionError):
        unit = (tiff.imagej_metadata or {}).get("unit") or _RESOLUTION_UNITS[page.resolutionunit]
        x, y = (page.tags[code].value for code in (_X_RESOLUTION, _Y_RESOLUTION))
        return MICRONS[unit] * x[1] / x[0], MICRONS[unit] * y[1] / y[0]
    return None
