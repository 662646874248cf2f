"""3DHISTECH MRXS: decoding its JPEG images directly, and laying them where the scanner took them.

Each picture of the camera is stored as a square of images, and may overlap the next picture.
"""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from cervscan.common.arrays import Integers, Pixels
from cervscan.slides import jpeg
from cervscan.slides.image import Image, SharedFile, Tiles
from cervscan.slides.level import Level
from cervscan.slides.pixels import GLASS
from cervscan.slides.vendor import VendorReader

# The layers that record where the pictures lie, in order of preference, and how to unpack each.
_POSITION_LAYERS = {"VIMSLIDE_POSITION_BUFFER": bytes, "StitchingIntensityLayer": zlib.decompress}
_POSITION = np.dtype([("flag", "u1"), ("place", "<i4", 2)])
_INDEX_VERSION_BYTES = 5
_COMPARED_TILES = 4
_CACHED_IMAGES = 160  # of full size: those under a row of windows, which the next row shares


class MrxsReader(VendorReader):
    """OpenSlide's view of the slide, with a faster level 0 if that shows the same pixels."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._files: list[SharedFile] = []
        (area,), properties = self.areas, self.properties
        settings = {key.removeprefix("mirax."): value for key, value in properties.items()}
        with suppress(LookupError, OSError, ValueError, zlib.error):
            folder, count = path.with_suffix(""), int(settings["DATAFILE.FILE_COUNT"])
            self._files = [
                SharedFile(folder / settings[f"DATAFILE.FILE_{k}"]) for k in range(count)
            ]
            direct = _PlacedTiles(_Index(folder, settings, self._files), self._files, area)
            if _match(direct, area.levels[0][0]):
                # Decoding level 0 at half size is faster than OpenSlide's half-size level.
                coarse = [each for each in area.levels if 3 * each[0].size[0] < direct.size[0]]
                area.levels, self.name = [[direct], *coarse], "MRXS"

    def close(self) -> None:
        super().close()
        for file in self._files:
            file.close()


class _Index:
    """Where each image of level 0 is stored, and where it lies. OpenSlide has checked these files.

    Raises ValueError unless they are JPEG images at the camera's own resolution.
    """

    def __init__(self, folder: Path, settings: Mapping[str, str], files: list[SharedFile]) -> None:
        self._settings, self._files = settings, files
        self._content = (folder / settings["HIERARCHICAL.INDEXFILE"]).read_bytes()
        levels, self._layers = self._integers(
            _INDEX_VERSION_BYTES + len(settings["GENERAL.SLIDE_ID"]), 2
        )
        level0 = settings["HIERARCHICAL.HIER_0_VAL_0_SECTION"]
        if settings[f"{level0}.IMAGE_FORMAT"] != "JPEG" or int(
            settings[f"{level0}.IMAGE_CONCAT_FACTOR"]
        ):
            raise ValueError("not the camera's own JPEG images")
        width, height = (
            int(settings[f"{level0}.DIGITIZER_{side}"]) for side in ("WIDTH", "HEIGHT")
        )
        self.image_size = (width, height)

        records = self._records(levels, 4)  # number, offset, length and file
        records = records[np.argsort(records[:, 0])]
        across = int(settings["GENERAL.IMAGENUMBER_X"])
        divisions = int(settings.get("GENERAL.CameraImageDivisionsPerSide", 1))
        picture, part = np.divmod(
            np.column_stack(np.divmod(records[:, 0], across)[::-1]), divisions
        )
        if (recorded := self._recorded_places()) is None:
            overlap = [float(settings[f"{level0}.OVERLAP_{axis}"]) for axis in "XY"]
            places = (picture * (divisions * np.array(self.image_size) - overlap)).astype(int)
        else:
            places = recorded.reshape(-1, across // divisions, 2)[picture[:, 1], picture[:, 0]]
        was_taken = places.any(1) | ~picture.any(1)  # only the first picture can lie at (0, 0)
        self.places: Integers = (places + part * self.image_size)[was_taken]
        self.extents: Integers = records[was_taken, 1:]

    def _recorded_places(self) -> Integers | None:
        """Return each picture's (x, y), if the scanner recorded them."""
        keys = (
            f"HIERARCHICAL.NONHIER_{k}"
            for k in range(int(self._settings["HIERARCHICAL.NONHIER_COUNT"]))
        )
        first_entries, entries = dict[str, int](), 0
        for key in keys:
            first_entries.setdefault(self._settings[f"{key}_NAME"], entries)
            entries += int(self._settings[f"{key}_COUNT"])
        for name, unpack in _POSITION_LAYERS.items():
            if name in first_entries:
                *_, offset, length, file = self._records(self._layers + 4 * first_entries[name], 5)[
                    0
                ]
                content = unpack(self._files[file].read(offset, length))  # type: ignore[operator]
                return np.frombuffer(content, _POSITION)["place"].astype(int)
        return None

    def _records(self, entry: int, length: int) -> Integers:
        """Follow a chain of pages. Each has a count, a pointer to the next, and its records."""
        (page,), parts, seen = self._integers(entry, 1), [], set()
        while page and page not in seen:
            seen.add(page)
            count, following = self._integers(page, 2)
            parts.append(self._integers(page + 8, length * count).reshape(-1, length))
            page = following
        return np.vstack(parts)

    def _integers(self, at: int, count: int) -> Integers:
        return np.frombuffer(self._content, "<i4", count, at).astype(int)


class _PlacedTiles(Tiles):
    """Level 0 as a grid of tiles, each made of the images that reach into it."""

    reductions = jpeg.JPEG_REDUCTIONS

    def __init__(self, index: _Index, files: list[SharedFile], area: Image) -> None:
        self.size, self.tile_size = area.size, index.image_size
        first, within = np.divmod(index.places - area.origin, self.tile_size)
        steps = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
        touched = first[:, None] + steps
        reaches = (steps <= within[:, None]) & (touched >= 0) & (touched < self.grid)
        image, step = np.nonzero(reaches.all(2))
        tiles = touched[image, step] @ (1, self.grid[0])
        order = np.argsort(tiles, kind="stable")  # as in OpenSlide, a later image lies on top
        # Each part of a tile: its image's x and y in the tile, and offset, length and file.
        self._parts = np.hstack(
            [within[image] - steps[step] * self.tile_size, index.extents[image]]
        )[order]
        self._starts = np.searchsorted(tiles[order], np.arange(np.prod(self.grid) + 1))
        self._images = {
            k: lru_cache(_CACHED_IMAGES * min(k, 2) ** 2 * bool(within.any()))(
                partial(_decode, files, self.tile_size, k)
            )
            for k in self.reductions
        }

    def byte_counts(self) -> np.ndarray:
        return np.diff(np.append(0, self._parts[:, 3].cumsum())[self._starts])

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray | None:
        number = row * self.grid[0] + column
        if not (parts := self._parts[self._starts[number] : self._starts[number + 1]].tolist()):
            return None
        width, height = (side // reduction for side in self.tile_size)
        tile = np.full((height, width, 3), GLASS, np.uint8)
        for left, top, *extent in parts:
            x, y = ((at + reduction // 2) // reduction for at in (left, top))
            shown = self._images[reduction](*extent)[
                max(-y, 0) : height - y, max(-x, 0) : width - x
            ]
            tile[max(y, 0) : height + y, max(x, 0) : width + x] = shown
        return tile


def _decode(
    files: list[SharedFile], size: tuple[int, int], reduction: int, at: int, length: int, file: int
) -> Pixels:
    return jpeg.decode_jpeg(files[file].read(at, length), reduction, None, size)


def _match(ours: Tiles, theirs: Tiles) -> bool:
    """Whether the busiest tiles are OpenSlide's own, but for the rounding of two JPEG decoders."""
    ours_level, their_level = Level(ours, cache_bytes=0), Level(theirs, cache_bytes=0)
    width, height = ours.tile_size
    places = [
        (c * width, r * height, width, height)
        for c, r in islice(ours.busy_tiles(), _COMPARED_TILES)
    ]
    return all(cv2.absdiff(ours_level.read(*at), their_level.read(*at)).mean() < 1 for at in places)
