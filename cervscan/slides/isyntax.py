"""Philips iSyntax, through the `isyntax` extra."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from isyntax import ISyntax
from isyntax.lowlevel.libisyntax import LibISyntaxError

from cervscan.common.errors import SlideError
from cervscan.slides.image import Image, Reader, Tiles

# libisyntax allocates thread-local memory when it is first used, and crashes on any other thread.
_LIBRARY_THREAD = ThreadPoolExecutor(1)
_UNKNOWN_MPP = 1.0  # what it reports for a file that states none


class _ISyntaxTiles(Tiles):
    has_alpha = True
    damage = (*Tiles.damage, LibISyntaxError)

    def __init__(self, file: ISyntax) -> None:
        self._file = file
        self.size, self.tile_size = file.dimensions, (file.tile_width, file.tile_height)

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray:
        width, height = self.tile_size
        region = (column * width, row * height, width, height)
        return np.asarray(_LIBRARY_THREAD.submit(self._file.read_region, *region).result())


class ISyntaxReader(Reader):
    """Only level 0 is read, as the wavelet transform shifts the others by a few pixels."""

    name = "pyisyntax"
    resident_bytes = 512 << 20  # its own tile cache

    def __init__(self, path: Path) -> None:
        try:
            self._file = file = _LIBRARY_THREAD.submit(ISyntax.open, path).result()
        except LibISyntaxError as error:
            raise SlideError(f"{path}: damaged or incomplete iSyntax. Copy it again.") from error
        mpp = None if file.mpp_x == file.mpp_y == _UNKNOWN_MPP else (file.mpp_x, file.mpp_y)
        self.areas = [Image([[_ISyntaxTiles(file)]], stated_mpp=mpp)]

    def close(self) -> None:
        _LIBRARY_THREAD.submit(self._file.close).result()
