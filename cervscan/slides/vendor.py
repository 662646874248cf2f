"""Scanners' own formats, read through OpenSlide or a library with its interface."""

import threading
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
import openslide

from cervscan.common.errors import SlideError, missing_extra
from cervscan.slides.files import CONVERT
from cervscan.slides.image import Image, Reader, Tiles

_TILE_PX = 256


def detect_vendor(path: Path) -> str | None:
    """Return OpenSlide's name for the file's format, if it knows it."""
    return openslide.OpenSlide.detect_format(path)


def _stated_planes(properties: Mapping[str, str]) -> int:
    counts = ["hamamatsu.NoLayers", "ventana.Z-layers", "zeiss.Information.Image.SizeZ"]
    counts += [
        key.replace("_NAME", "_COUNT")
        for key, name in properties.items()
        if name == "Microscope focus level"
    ]
    return max(
        (int(properties[key]) for key in counts if properties.get(key, "").isdecimal()), default=1
    )


class VendorReader(Reader):
    """A slide's one reachable focal plane, cropped to its bounds as QuPath crops it."""

    def __init__(self, path: Path, library: ModuleType = openslide) -> None:
        self._path, self._library = path, library
        self.name = "OpenSlide" if library is openslide else library.__name__
        self._idle, self._lock = [self._open()], threading.Lock()
        slide = self._idle[0]
        self.properties = properties = dict(slide.properties)
        if properties.get("openslide.vendor") == "argos":  # QuPath does not crop it
            properties = {key: value for key, value in properties.items() if ".bounds-" not in key}

        def whole(name: str, default: int = 0) -> int:
            return int(properties.get(f"openslide.{name}", default))

        origin = (whole("bounds-x"), whole("bounds-y"))
        width, height = slide.dimensions
        size = (whole("bounds-width", width), whole("bounds-height", height))
        levels: list[list[Tiles]] = []
        for index, downsample in enumerate(slide.level_downsamples):
            tile = (whole(f"level[{index}].tile-width"), whole(f"level[{index}].tile-height"))
            tile = tile if min(tile) >= 128 and max(tile) <= 4096 else (_TILE_PX, _TILE_PX)
            levels.append([_VendorTiles(self, index, downsample, origin, size, tile)])
        x, y = (properties.get(f"openslide.mpp-{axis}") for axis in "xy")
        mpp, others = (float(x), float(y)) if x and y else None, _stated_planes(properties) - 1
        self.areas = [Image(levels, "", mpp, origin, unreachable_planes=max(others, 0))]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def read(self, location: tuple[int, int], index: int, size: tuple[int, int]) -> Any:
        """Read with a handle that no other thread is using, since one error kills a handle."""
        with self._lock:
            slide = self._idle.pop() if self._idle else self._open()
        try:
            region = slide.read_region(location, index, size)
        except openslide.OpenSlideError as error:
            slide.close()
            raise ValueError(error) from error
        self._idle.append(slide)
        return region

    def _create_handle(self) -> Any:
        return self._library.OpenSlide(self._path)

    def _open(self) -> Any:
        try:
            slide = self._create_handle()
        except self._library.OpenSlideError as error:
            if "Bad direction attribute" in str(error):
                raise SlideError(
                    f"{self._path}: OpenSlide cannot join the tiles of this Roche Ventana DP 200 "
                    f"layout. {CONVERT}"
                ) from error
            raise SlideError(
                f"{self._path}: {self.name} cannot open it ({error}). Copy it again, with any "
                f"folder or files that belong to it. If it is whole: {CONVERT}"
            ) from error
        if not slide.level_count:
            raise SlideError(f"{self._path}: it holds no image. Copy it again.")
        return slide


class _VendorTiles(Tiles):
    has_alpha = True

    def __init__(
        self,
        reader: VendorReader,
        index: int,
        downsample: float,
        origin: tuple[int, int],
        size_level0: tuple[int, int],
        tile_size: tuple[int, int],
    ) -> None:
        self._reader, self._index, self._downsample = reader, index, downsample
        self._origin, self.tile_size = origin, tile_size
        width, height = (max(round(side / downsample), 1) for side in size_level0)
        self.size = (width, height)

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray | None:
        left, top = column * self.tile_size[0], row * self.tile_size[1]
        x, y = (
            at + round(n * self._downsample)
            for at, n in zip(self._origin, (left, top), strict=True)
        )
        rgba = np.asarray(self._reader.read((x, y), self._index, self.tile_size))
        alpha = cv2.extractChannel(rgba, 3)
        inside = alpha[: self.size[1] - top - 1, : self.size[0] - left - 1]
        # Only level 0 can say that a place was never scanned, so a reduced tile must be whole.
        is_stored = inside.all() if self._index else alpha.any()
        return rgba if is_stored else None


class KfbReader(VendorReader):
    """A KFBIO slide, through kfbslide."""

    resident_bytes = 256 << 20  # its own tile cache

    def __init__(self, path: Path) -> None:
        try:
            import kfbslide
        except ModuleNotFoundError as error:
            raise SlideError(f"{path}: a KFBIO slide. {missing_extra(error)}") from error
        super().__init__(path, kfbslide)

    def _create_handle(self) -> Any:
        class StrictSlide(self._library.OpenSlide):  # type: ignore[name-defined, misc]
            """kfbslide would replace a damaged tile with a neighbour, and has no option for it."""

            def _try_heal_tile(self, index: int, error: Exception) -> None:
                raise ValueError(f"tile {index} is damaged") from error

        return StrictSlide(self._path)

    def read(self, location: tuple[int, int], index: int, size: tuple[int, int]) -> Any:
        """One handle serves all threads, and outlives an error."""
        try:
            return self._idle[0].read_region(location, index, size)
        except (SyntaxError, self._library.OpenSlideError) as error:
            raise ValueError(error) from error
