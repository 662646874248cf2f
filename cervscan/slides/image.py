"""What every reader offers: images, each a pyramid of tiled levels in one or more focal planes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cervscan.common.arrays import Pixels
from cervscan.common.errors import SlideError
from cervscan.slides.frame import Frame
from cervscan.slides.pixels import looks_like_ycbcr, to_rgb, white_level

MAX_PIXELS = 170_000_000  # that are decoded at once
AS_RGB = "Export it as a brightfield RGB slide."
_SAMPLED_TILES = 8
_SPREAD = np.array([0.7548776662, 0.5698402910])  # its multiples cover a square evenly


class UnreadableTile(Exception):
    """A tile's data is damaged."""


class Tiles(ABC):
    """One focal plane of one level, as stored. Many threads may decode at once."""

    size: tuple[int, int]
    tile_size: tuple[int, int]
    reductions: Sequence[int] = (1,)  # the factors by which the decoder can shrink a tile
    stated_downsample: float | None = None
    has_alpha = False
    may_be_ycbcr = False
    damage: tuple[type[Exception], ...] = (IndexError, OSError, RuntimeError, ValueError)

    @abstractmethod
    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray | None:
        """Return (height, width, samples), converted from YCbCr if asked. None if not stored."""

    def byte_counts(self) -> np.ndarray | None:
        """Return each tile's stored size, row by row, if that is known."""
        return None

    @property
    def grid(self) -> tuple[int, int]:
        """The number of columns and rows."""
        return -(-self.size[0] // self.tile_size[0]), -(-self.size[1] // self.tile_size[1])

    def decode(self, column: int, row: int, reduction: int = 1) -> Pixels | None:
        """Return a tile as RGB, or None where nothing was scanned. Raises `UnreadableTile`."""
        try:
            samples = self.samples(column, row, reduction, self._is_ycbcr)
        except self.damage as error:
            raise UnreadableTile from error
        if samples is None:
            return None
        return to_rgb(samples, 256 if samples.dtype == np.uint8 else self._white, self.has_alpha)

    def busy_tiles(self) -> Iterator[tuple[int, int]]:
        """Yield the (column, row) of some tiles, those likeliest to show cells first."""
        columns, rows = self.grid
        counts = self.byte_counts()
        if counts is not None and counts.min() < counts.max():
            indices = np.argsort(-counts.astype(int), kind="stable")[:64]
        else:
            places = ((0.5 + np.arange(64)[:, None] * _SPREAD) % 1 * (columns, rows)).astype(int)
            indices = places @ (1, columns)
        for index in dict.fromkeys(indices.tolist()):
            yield index % columns, index // columns

    def _sample(self) -> list[np.ndarray]:
        def stored() -> Iterator[np.ndarray]:
            for column, row in self.busy_tiles():
                with suppress(*self.damage):
                    if (tile := self.samples(column, row, 1, False)) is not None and tile.any():
                        left, top = column * self.tile_size[0], row * self.tile_size[1]
                        yield tile[: self.size[1] - top, : self.size[0] - left]

        return list(islice(stored(), _SAMPLED_TILES))

    @cached_property
    def _is_ycbcr(self) -> bool:
        return self.may_be_ycbcr and looks_like_ycbcr(self._sample())

    @cached_property
    def _white(self) -> float:
        return white_level(self._sample())


class Channels(Tiles):
    """Red, green and blue, stored as three grey images."""

    def __init__(self, channels: Sequence[Tiles]) -> None:
        self.channels, first = channels, channels[0]
        self.size, self.tile_size, self.reductions = first.size, first.tile_size, first.reductions

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray | None:
        parts = [each.samples(column, row, reduction, False) for each in self.channels]
        stored = [part for part in parts if part is not None]
        if 0 < len(stored) < len(parts):
            raise ValueError("a channel is missing")
        return np.dstack(stored) if stored else None

    def byte_counts(self) -> np.ndarray | None:
        return self.channels[1].byte_counts()


@dataclass
class Image:
    """A picture in a slide's file: a scanned area, or else a preview or a label."""

    levels: list[list[Tiles]]  # finest first; each is a list of focal planes
    name: str = ""
    stated_mpp: tuple[float, float] | None = None
    origin: tuple[int, int] = (0, 0)  # where QuPath's (0, 0) lies in OpenSlide's frame
    frame: Frame = field(default_factory=Frame)
    conflicting_mpp: float | None = None  # another value that the file states or implies
    unreachable_planes: int = 0  # focal planes in the file that the reader cannot give

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in level-0 pixels."""
        return self.levels[0][0].size


class Reader(ABC):
    """An open slide file of one family."""

    name: str
    areas: list[Image]  # the scanned areas, and never a preview or a label
    canvas: Image | None = None  # several areas as one picture, where QuPath shows them so
    resident_bytes = 32 << 20  # roughly what it holds while open, apart from decoded tiles

    @abstractmethod
    def close(self) -> None:
        """Release the files."""


class SharedFile:
    """A file that many threads read, opened when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._file: BinaryIO | None = None

    def read(self, offset: int, count: int) -> bytes:
        """Return some bytes."""
        with self._lock:
            self._file = self._file or self.path.open("rb")
            self._file.seek(offset)
            return self._file.read(count)

    def close(self) -> None:
        """Release the file."""
        if self._file:
            self._file.close()


def check_tiles(path: Path, tiles: Tiles) -> None:
    """Refuse a header that claims no pixels, or more at once than memory can be asked for."""
    if min(*tiles.size, *tiles.tile_size) < 1:
        raise SlideError(f"{path}: damaged: it claims to have no pixels. Copy or export it again.")
    if tiles.tile_size[0] * tiles.tile_size[1] > MAX_PIXELS:
        raise SlideError(
            f"{path}: an untiled image, tile or strip is over the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Convert it with `vips tiffsave --tile`."
        )
