"""Slides of the TIFF family, read through tifffile."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile

from cervscan.common.errors import SlideError
from cervscan.slides.areas import are_focal_planes, scanned_areas
from cervscan.slides.files import ASSOCIATED_NAME
from cervscan.slides.frame import Frame
from cervscan.slides.image import (
    AS_RGB,
    MAX_PIXELS,
    Channels,
    Image,
    Reader,
    SharedFile,
    Tiles,
    check_tiles,
)
from cervscan.slides.level import UNREAD, Level
from cervscan.slides.ome import read_page_axes, rgb_order, stated_mpp
from cervscan.slides.plain import Photograph
from cervscan.slides.tiff_scale import read_philips_mpp, read_tagged_scale
from cervscan.slides.tiff_tiles import NdpiTiles, Page, TiffTiles

_ORIENTATION = 274
_NDPI_MAGNIFICATION, _NDPI_Z_OFFSET = 65421, 65424
# tifffile meets a damaged header with whichever error its parsing runs into.
_DAMAGE = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ElementTree.ParseError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
)


def count_full_size_pages(path: Path) -> int:
    """Count a TIFF's pages of the largest size, as a z-stack has one for each plane.

    Returns 0 for a vendor's file that tifffile cannot parse.
    """
    try:
        with tifffile.TiffFile(path) as tiff:
            sizes = [page.size for page in tiff.pages]
            return sizes.count(max(sizes))
    except _DAMAGE:
        return 0


class TiffReader(Reader):
    """Aperio, Hamamatsu, Leica, Philips, OME, ImageJ and plain TIFF."""

    name = "tifffile"
    resident_bytes = 8 << 20

    def __init__(self, path: Path, vendor: str | None = None) -> None:
        self._path = path
        self._files: dict[str, SharedFile] = {}
        self._whole: Reader | None = None
        try:
            with tifffile.TiffFile(path, is_ndpi=vendor == "hamamatsu" or None) as tiff:
                if vendor in ("aperio", "hamamatsu"):
                    self.areas = [self._scanner_pyramid(tiff)]
                elif tiff.is_scn:
                    self.areas = self._leica_areas(tiff)
                else:
                    self.areas = self._areas(tiff)
            if not self.areas:
                raise SlideError(f"{path}: it holds only a label or a preview. Export the scan.")
            for area in self.areas:
                for tiles in area.levels[0]:
                    self._check(tiles)
                area.levels = [planes for planes in area.levels if self._is_sound(planes)]
        except SlideError:
            self.close()
            raise
        except _DAMAGE as error:
            self.close()
            raise SlideError(
                f"{path}: damaged or incomplete TIFF ({error}). Copy or export it again."
            ) from error

    def join(self, whole: Reader) -> None:
        """Take over another reader of this file, which shows all its areas on one canvas."""
        self.canvas, self._whole = whole.areas[0], whole

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        if self._whole:
            self._whole.close()

    def _tiles(self, page: Page | None) -> TiffTiles:
        if page is None:
            raise ValueError("a page, or another file of its set, is missing")
        where = page.parent.filehandle.path
        file = self._files.setdefault(where, SharedFile(Path(where)))
        is_intervals = page.keyframe and page.keyframe.jpegheader
        return (NdpiTiles if is_intervals else TiffTiles)(self._path, page, file)

    def _check(self, tiles: Tiles) -> None:
        for each in tiles.channels if isinstance(tiles, Channels) else [tiles]:
            if isinstance(each, TiffTiles):
                each.check()

    def _is_sound(self, planes: Sequence[Tiles]) -> bool:
        """A reduced level that cannot be read costs only time."""
        try:
            for tiles in planes:
                self._check(tiles)
        except SlideError, ValueError:
            return False
        return True

    def _scanner_pyramid(self, tiff: tifffile.TiffFile) -> Image:
        """In Aperio's and Hamamatsu's files, the pages of one size are a level's focal planes."""
        by_size = defaultdict(list)
        pages = [page.aspage() for page in tiff.pages]
        for page in sorted(pages, key=lambda page: page.tags.valueof(_NDPI_Z_OFFSET, 0)):
            if tiff.is_ndpi:
                is_specimen = page.tags.valueof(_NDPI_MAGNIFICATION, 1) > 0
            else:
                is_specimen = page.is_tiled and not re.search(r"\n(label|macro) ", page.description)
            if is_specimen:
                by_size[page.imagewidth, page.imagelength].append(self._tiles(page))
        levels: list[list[Tiles]] = []
        for size in sorted(by_size, reverse=True):
            levels.append(list(by_size[size]))
            # Aperio makes each level from the one before, so an empty tile spoils all coarser ones.
            if len(levels) > 1 and not all(each.byte_counts().all() for each in by_size[size]):
                break
        mpp, conflicting_mpp = read_tagged_scale(tiff, by_size[max(by_size)][0].page.aspage())
        return Image(levels, stated_mpp=mpp, conflicting_mpp=conflicting_mpp)

    def _leica_areas(self, tiff: tifffile.TiffFile) -> list[Image]:
        """Each area has a place on the glass. The one that fills the glass is its photograph."""
        glass = ElementTree.fromstring(tiff.pages.first.description).findall("{*}collection")[0]
        areas = []
        for element in glass.iterfind("{*}image"):
            view = {key: int(n) for key, n in element.findall("{*}view")[0].attrib.items()}
            if all(view[key] == int(glass.attrib[key]) for key in ("sizeX", "sizeY")):
                continue
            pages: dict[int, dict[int, Tiles]] = defaultdict(dict)
            for each in element.iterfind("{*}pixels/{*}dimension"):
                if int(each.get("c", 0)):
                    raise SlideError(f"{self._path}: it holds several channels. {AS_RGB}")
                page = tiff.pages[int(each.attrib["ifd"])]
                pages[int(each.get("r", 0))][int(each.get("z", 0))] = self._tiles(page)
            levels = [[pages[r][z] for z in sorted(pages[r])] for r in sorted(pages)]
            nanometres = np.divide((view["sizeX"], view["sizeY"]), levels[0][0].size)
            x, y = (np.divide((view["offsetX"], view["offsetY"]), nanometres[0]) + 1e-6).tolist()
            mpp_x, mpp_y = (nanometres / 1000).tolist()
            areas.append(Image(levels, element.get("name", ""), (mpp_x, mpp_y), (int(x), int(y))))
        left, top = (min((area.origin[axis] for area in areas), default=0) for axis in (0, 1))
        return [
            replace(
                a, origin=(left, top), frame=Frame.shifted(a.origin[0] - left, a.origin[1] - top)
            )
            for a in areas
        ]

    def _areas(self, tiff: tifffile.TiffFile) -> list[Image]:
        described = tiff.ome_metadata and ElementTree.fromstring(tiff.ome_metadata).findall(
            "{*}Image/{*}Pixels"
        )
        all_series = tiff.series
        is_ome = bool(described) and all_series[0].kind == "ome"
        if is_ome and len(all_series) != len(described or ()):
            raise ValueError("an image that it describes is missing")
        images: list[Image] = []
        for index, series in enumerate(all_series):
            # Without TiffData elements, tifffile ignores the OME-XML, and the pages are in order.
            is_described = is_ome or len(described or ()) == len(all_series) == 1
            pixels = described[index] if is_described and described else None
            name = series.name or series.keyframe.description[:40]
            try:
                if series.keyframe.is_reduced and index and not is_ome:
                    continue  # a thumbnail, or a level of an odd size
                images += self._images(tiff, series, pixels, name)
            except SlideError:
                if not ASSOCIATED_NAME.search(name):
                    raise
        for image in images:
            check_tiles(self._path, image.levels[0][0])
        areas = scanned_areas(images)
        orientation = tiff.pages.first.tags.valueof(_ORIENTATION, 1)
        if orientation != 1 and not (is_ome or tiff.pages.first.is_tiled):
            return [self._upright(area, orientation) for area in areas]
        return areas

    def _images(
        self,
        tiff: tifffile.TiffFile,
        series: tifffile.TiffPageSeries,
        pixels: ElementTree.Element | None,
        name: str,
    ) -> Iterator[Image]:
        """Yield a series as one image, or as several if its pages show different places."""
        stacks = [self._stacks(level, pixels) for level in series.levels]
        mpp, conflicting_mpp = read_philips_mpp(tiff) or stated_mpp(pixels), None
        if not mpp:
            mpp, conflicting_mpp = read_tagged_scale(tiff, series.keyframe)
        for index, planes in enumerate(stacks[0]):
            levels = [each[index] for each in stacks if len(each) == len(stacks[0])]
            # ImageJ calls any stack's axis Z, even where each slice is another field.
            is_declared = "Z" in series.axes and series.kind != "imagej"
            if is_declared or are_focal_planes(planes):
                groups = [levels]
            else:
                whole = [each for each in levels if len(each) == len(planes)]
                groups = [[[each[z]] for each in whole] for z in range(len(planes))]
            for group in groups:
                yield from _declared_pyramid(
                    group, series, Image(group[:1], name, mpp, conflicting_mpp=conflicting_mpp)
                )

    def _stacks(
        self, level: tifffile.TiffPageSeries, pixels: ElementTree.Element | None
    ) -> list[list[Tiles]]:
        """Return the focal planes of each time point or position in one level of a series."""
        pages = list(map(self._tiles, level.pages))
        sizes = zip(level.axes, level.shape, strict=True)
        axes = {axis: size for axis, size in sizes if axis not in "YX" and size > 1}
        if level.keyframe.samplesperpixel > 1:
            axes.pop("S", None)
        if pixels is not None and level.kind != "ome" and level.keyframe.samplesperpixel == 1:
            axes = read_page_axes(pixels)
        if np.prod(list(axes.values())) != len(pages):
            axes = {"I": len(pages)}
        is_grey = level.keyframe.samplesperpixel == 1 and level.keyframe.colormap is None
        colour = "C" if "C" in axes else "S" if "S" in axes else None
        if colour and not (is_grey and axes[colour] == 3):
            raise SlideError(f"{self._path}: it holds several channels that are not RGB. {AS_RGB}")
        depth = "Z" if "Z" in axes else next((axis for axis in axes if axis != colour), None)
        order = sorted(
            range(len(axes)), key=lambda k: [list(axes)[k] == a for a in (colour, depth)]
        )
        numbers = np.arange(len(pages)).reshape(list(axes.values())).transpose(order)
        numbers = numbers.reshape(-1, axes.get(depth or "", 1), 3 if colour else 1)
        return [
            [
                Channels([pages[each[k]] for k in rgb_order(pixels)]) if colour else pages[each[0]]
                for each in stack
            ]
            for stack in numbers.tolist()
        ]

    def _upright(self, area: Image, orientation: int) -> Image:
        """Turn a camera's TIFF as its JPEG would be turned."""
        (width, height), planes = area.size, area.levels[0]
        if width * height > MAX_PIXELS:
            return area

        def decode(tiles: Tiles) -> np.ndarray:
            pixels = (level := Level(tiles)).read(0, 0, width, height)
            if len(level.gaps_level0(UNREAD)):
                raise ValueError("a strip is damaged")
            return pixels

        for tiles in planes:
            self._check(tiles)
        turned = [Photograph(area.size, orientation, partial(decode, tiles)) for tiles in planes]
        frame, mpp = turned[0].frame, area.stated_mpp
        mpp = mpp[::-1] if mpp and frame.swaps_axes else mpp
        return replace(area, levels=[list(turned)], frame=frame, stated_mpp=mpp)


def _declared_pyramid(
    levels: list[list[Tiles]],
    series: tifffile.TiffPageSeries,
    image: Image,
) -> Iterator[Image]:
    """tifffile takes any page of half the size for a level. Trust only those that say they are."""
    yield image
    for planes, level in zip(levels[1:], series.levels[1:], strict=False):
        page = level.keyframe
        if series.kind != "generic" or page.is_reduced or page.is_subifd:
            image.levels.append(planes)
        else:
            yield Image([planes], page.description[:40], read_tagged_scale(page.parent, page)[0])
