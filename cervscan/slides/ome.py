"""What OME metadata says of an image's scale and channels."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from cervscan.slides.scale import MICRONS

_PRIMARIES = {"red": 0, "r": 0, "ff0000": 0, "green": 1, "g": 1, "00ff00": 1}
_PRIMARIES |= {"blue": 2, "b": 2, "0000ff": 2}


def stated_mpp(pixels: Element | None) -> tuple[float, float] | None:
    """Return µm per pixel along x and y, from a `Pixels` element."""
    if pixels is None:
        return None
    try:
        sizes = [
            float(pixels.attrib[name]) * MICRONS[pixels.get(f"{name}Unit", "µm")]
            for name in ("PhysicalSizeX", "PhysicalSizeY")
            if name in pixels.attrib
        ]
        return sizes[0], sizes[-1]
    except LookupError, ValueError:
        return None


def read_page_axes(pixels: Element) -> dict[str, int]:
    """Return the sizes of the axes that a `Pixels` element's pages vary along, slowest first."""
    order = pixels.get("DimensionOrder", "XYCZT")[:1:-1]
    return {axis: size for axis in order if (size := int(pixels.get(f"Size{axis}", 1))) > 1}


def rgb_order(pixels: Element | None) -> list[int]:
    """Return which channels of a `Pixels` element are red, green and blue."""
    channels = [] if pixels is None else pixels.findall("{*}Channel")
    colours = [f"{int(each.get('Color', -1)) >> 8 & 0xFFFFFF:06x}" for each in channels]
    return order_of_primaries([each.get("Name", "") for each in channels], colours)


def order_of_primaries(*descriptions: Sequence[str]) -> list[int]:
    """Return the red, green and blue channels, by the first list of names or colours that tells."""
    for words in descriptions:
        primaries = [_PRIMARIES.get(word.lower(), -1) for word in words]
        if sorted(primaries) == [0, 1, 2]:
            return [primaries.index(k) for k in range(3)]
    return [0, 1, 2]
