"""Reading any rectangle of one level, and choosing which level to read."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import islice

import cv2
import numpy as np

from cervscan.common.arrays import Floats, Pixels
from cervscan.slides.image import Image, Tiles, UnreadableTile
from cervscan.slides.pixels import GLASS, shrink

SCALE_TOLERANCE = 0.02  # pixels this close to the wanted size are used as they are
ABSENT, UNREAD = 1, 2  # a tile that was never scanned, and one that is damaged

_CACHE_BYTES = 64 << 20
_FEWEST_CACHE_BYTES = 24 << 20  # a row of a band's windows
_CACHE_ROWS_PX = 3000  # strips span the slide, so the cache must hold a window's height of them
_OVERVIEW = 4  # a level this coarse, when it is only looked at
_COMPARED_PX = 64
_COMPARED_PATCHES = 3


class Level:
    """Pixels at one downsample, with each tile decoded once. Safe to read from many threads.

    What a reduced level lacks is read from `finest`. What that lacks reads as glass and is
    recorded, so that a caller can never take it for clean.
    """

    def __init__(
        self,
        tiles: Tiles,
        stored_downsample: int = 1,
        reduction: int = 1,
        finest: Level | None = None,
        cache_bytes: int = _CACHE_BYTES,
        is_overview: bool = False,
    ) -> None:
        self._tiles, self._reduction, self._finest = tiles, reduction, finest
        self.stored_downsample, self._is_overview = stored_downsample, is_overview
        self.downsample: int = stored_downsample * reduction
        self.size = (-(-tiles.size[0] // reduction), -(-tiles.size[1] // reduction))
        self._tile_size = (tiles.tile_size[0] // reduction, tiles.tile_size[1] // reduction)
        self._gaps: dict[tuple[int, int], int] = {}
        tile_bytes = 3 * self._tile_size[0] * self._tile_size[1]
        self._lock = threading.Lock() if tile_bytes > _CACHE_BYTES // 8 else nullcontext()
        capacity = max(cache_bytes // tile_bytes, _CACHE_ROWS_PX // self._tile_size[1] + 2)
        self._tile = lru_cache(capacity)(self._load)

    def read(self, x: int, y: int, width: int, height: int) -> Pixels:
        """Return a rectangle in this level's pixels. Outside the slide is glass."""
        pixels = np.empty((height, width, 3), np.uint8)
        tile_width, tile_height = self._tile_size
        right, bottom = min(x + width, self.size[0]), min(y + height, self.size[1])
        if min(x, y) < 0 or (right, bottom) != (x + width, y + height):
            pixels.fill(GLASS)
        if right <= max(x, 0) or bottom <= max(y, 0):
            return pixels
        for top in range(max(y, 0) // tile_height * tile_height, bottom, tile_height):
            for left in range(max(x, 0) // tile_width * tile_width, right, tile_width):
                with self._lock:
                    tile = self._tile(left // tile_width, top // tile_height)
                x0, x1 = max(x, left), min(right, left + tile_width)
                y0, y1 = max(y, top), min(bottom, top + tile_height)
                part = GLASS if tile is None else tile[y0 - top : y1 - top, x0 - left : x1 - left]
                pixels[y0 - y : y1 - y, x0 - x : x1 - x] = part
        return pixels

    def gaps_level0(self, kind: int) -> Floats:
        """Return the `ABSENT` or `UNREAD` tiles met so far, as xyxy boxes."""
        if self._finest:
            return self._finest.gaps_level0(kind)
        places = np.array(sorted(at for at, gap in self._gaps.items() if gap == kind), float)
        corners = places.reshape(-1, 2) * self._tiles.tile_size
        return np.hstack([corners, np.minimum(corners + self._tiles.tile_size, self._tiles.size)])

    def forget(self) -> None:
        """Free the decoded tiles."""
        self._tile.cache_clear()
        if self._finest:
            self._finest.forget()

    def _load(self, column: int, row: int) -> Pixels | None:
        left, top = column * self._tile_size[0], row * self._tile_size[1]
        width = min(self._tile_size[0], self.size[0] - left)
        height = min(self._tile_size[1], self.size[1] - top)
        try:
            tile, gap = self._tiles.decode(column, row, self._reduction), ABSENT
            if tile is not None and (len(tile) < height or tile.shape[1] < width):
                raise UnreadableTile
        except UnreadableTile:
            tile, gap = None, UNREAD
        if tile is not None:
            tile = tile[:height, :width]
            # Writers fill what they lack with one colour. In level 0 only black is surely such a
            # fill, as no lit specimen is black throughout.
            # An overview believes it too, as it would otherwise decode all the glass at full size.
            is_believed = self._finest is None or self._is_overview
            if (is_believed and any(tile[0, 0].tolist())) or not _is_one_colour(tile):
                return tile
        if self._finest:
            k = self.downsample // self._finest.downsample
            pixels = self._finest.read(left * k, top * k, width * k, height * k)
            return shrink(pixels, width, height)
        self._gaps[column, row] = gap
        return None


def _is_one_colour(tile: Pixels) -> bool:
    middle = tile[len(tile) // 2]
    return bool((middle == tile[0, 0]).all() and (tile == middle).all())


def open_levels(image: Image, downsample: float, is_scan: bool) -> list[Level]:
    """Return for each focal plane the cheapest level that is at least as fine as `downsample`.

    A scan keeps many decoded tiles, as each row of windows overlaps the last. Others keep few.
    """
    most, finest = downsample * (1 + SCALE_TOLERANCE), image.levels[0]
    chosen, factor = finest, 1
    for planes in reversed(image.levels[1:]):
        k = whole_downsample(planes[0], finest[0])
        middle = len(finest) // 2
        if (
            factor < k <= most
            and len(planes) == len(finest)
            and shows_the_same(planes[middle], finest[middle], k) is not False
        ):
            chosen, factor = planes, k
    budget = max(_CACHE_BYTES // len(finest), _FEWEST_CACHE_BYTES) * is_scan
    levels = []
    for tiles, full in zip(chosen, finest, strict=True):
        reduction = _reduction(tiles, [k for k in tiles.reductions if k * factor <= most])
        fallback = None
        if chosen is not finest:
            fitting = [k for k in full.reductions if reduction * factor % k == 0]
            fallback = Level(full, 1, _reduction(full, fitting), cache_bytes=0)
        levels.append(
            Level(tiles, factor, reduction, fallback, budget, not is_scan and factor >= _OVERVIEW)
        )
    return levels


def _reduction(tiles: Tiles, allowed: Sequence[int]) -> int:
    width, height = tiles.tile_size
    return max((k for k in allowed if width % k == height % k == 0), default=1)


def whole_downsample(reduced: Tiles, full: Tiles) -> int:
    """Return a level's downsample, or 0 if its size and stated spacing do not prove one.

    Sizes are rounded, so 4443 over 2221 means exactly 2. Some writers also pad a level to whole
    tiles, and then only the spacing that they state can tell.
    """
    stated = reduced.stated_downsample
    k = max(round(stated or full.size[0] / reduced.size[0]), 1)
    excess = np.subtract(reduced.size, np.divide(full.size, k))
    if (np.abs(excess) < 1).all():
        return k
    padded = ((excess > -1) & (excess <= reduced.tile_size)).all()
    return k if padded and stated and abs(stated / k - 1) < 0.002 else 0


def shows_the_same(reduced: Tiles, full: Tiles, downsample: float, blur: int = 2) -> bool | None:
    """Compare a few patches of two images. Returns None if the first shows too little to tell.

    `blur` is how many of its pixels are averaged along each side before comparing.
    """
    small, large = Level(reduced, cache_bytes=0), Level(full, cache_bytes=0)
    side = _COMPARED_PX * blur
    width, height = min(side, reduced.size[0]), min(side, reduced.size[1])
    verdicts = []
    for column, row in islice(reduced.busy_tiles(), 16):
        middle = (np.array([column, row]) + 0.5) * reduced.tile_size
        last = np.minimum(reduced.size, np.divide(full.size, downsample)) - (width, height)
        x, y = np.minimum(middle - side / 2, last).clip(0).astype(int).tolist()
        size = max(width // blur, 1), max(height // blur, 1)
        first = shrink(small.read(x, y, width, height), *size)
        if first[..., 1].std() < 4 or len(small.gaps_level0(UNREAD)):
            continue
        second = shrink(large.read(*(round(n * downsample) for n in (x, y, width, height))), *size)
        likeness = cv2.matchTemplate(first[..., 1], second[..., 1], cv2.TM_CCOEFF_NORMED)
        verdicts.append(likeness.item() > 0.8)
        if len(verdicts) == _COMPARED_PATCHES:
            break
    return all(verdicts) if verdicts else None
