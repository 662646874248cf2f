"""Decoding a TIFF page's stored tiles or strips directly."""

import struct
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from cervscan.common.errors import SlideError
from cervscan.slides import jpeg
from cervscan.slides.image import AS_RGB, SharedFile, Tiles, check_tiles
from cervscan.slides.pixels import from_ycbcr

Page = tifffile.TiffPage | tifffile.TiffFrame

_JPEG2000 = (
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
)
_PHOTOMETRICS = (
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.YCBCR,
)
_JOINED_INTERVALS = 16


class TiffTiles(Tiles):
    """One page of a TIFF. Raises ValueError if its header is damaged."""

    def __init__(self, path: Path, page: Page, file: SharedFile) -> None:
        layout = page.keyframe
        assert layout is not None
        self.page, self._layout, self._file = page, layout, file
        self.size = (layout.imagewidth, layout.imagelength)
        self.tile_size = (
            (layout.tilewidth, layout.tilelength)
            if layout.is_tiled
            else (layout.imagewidth, min(layout.rowsperstrip, layout.imagelength))
        )
        self._path = path
        is_plain = layout.bitspersample == 8 and layout.shaped[0] == 1
        self._is_jpeg = is_plain and layout.shaped[4] in (1, 3)
        self._is_jpeg &= layout.compression == COMPRESSION.JPEG
        self._is_jpeg2000 = is_plain and layout.compression in _JPEG2000
        if self._is_jpeg or self._is_jpeg2000:
            self.reductions = jpeg.JPEG_REDUCTIONS if self._is_jpeg else jpeg.JPEG2000_REDUCTIONS
        self.has_alpha = any(kind != EXTRASAMPLE.UNSPECIFIED for kind in layout.extrasamples)
        self.may_be_ycbcr = (layout.samplesperpixel, layout.bitspersample) == (3, 8) and (
            self._is_jpeg or self._is_jpeg2000 or layout.photometric == PHOTOMETRIC.YCBCR
        )

    def check(self) -> None:
        """Refuse a page that cannot be read, or whose tiles are not all in the file."""
        layout, page = self._layout, self.page
        check_tiles(self._path, self)
        if layout.photometric not in _PHOTOMETRICS or layout.imagedepth > 1:
            raise SlideError(f"{self._path}: its pixels are not RGB. {AS_RGB}")
        if layout.dtype is None or layout.dtype.kind not in "uif":
            raise SlideError(f"{self._path}: its pixels are black and white only. {AS_RGB}")
        if layout.photometric == PHOTOMETRIC.MINISBLACK and layout.samplesperpixel > 4:
            raise SlideError(f"{self._path}: it holds several channels that are not RGB. {AS_RGB}")
        if layout.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise SlideError(
                f"{self._path}: unknown compression {layout.compression}. Export it as JPEG."
            )
        ends = np.add(page.dataoffsets, page.databytecounts)
        if len(ends) < self.grid[0] * self.grid[1] * layout.shaped[0]:
            raise ValueError("it lists too few tiles for its size")
        if min(page.databytecounts) < 0:
            raise ValueError("its tiles are out of order")
        if ends.max() > self._file.path.stat().st_size:
            raise ValueError("its tiles run past the end of the file")

    def byte_counts(self) -> np.ndarray:
        return np.array(self.page.databytecounts[: self.grid[0] * self.grid[1]])

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray | None:
        (columns, rows), page = self.grid, self.page
        indices = [(k * rows + row) * columns + column for k in range(self._layout.shaped[0])]
        # A tile with a place in the file but no bytes was scanned and then lost.
        if not any(page.databytecounts[k] or page.dataoffsets[k] for k in indices):
            return None
        streams = [self._file.read(page.dataoffsets[k], page.databytecounts[k]) for k in indices]
        if self._is_jpeg:
            return jpeg.decode_jpeg(self._whole_jpeg(streams[0]), reduction, ycbcr, self.tile_size)
        if any(each.count(0) == len(each) for each in streams):
            raise ValueError("a copy has reserved this space and not yet filled it")
        if self._is_jpeg2000:
            samples = np.atleast_3d(jpeg.decode_jpeg2000(streams[0], reduction))
        else:
            samples = np.concatenate(list(map(self._decompress, streams, indices, strict=True)), 2)
        if (palette := self._layout.colormap) is not None and samples.shape[2] == 1:
            samples = np.asarray(palette >> 8 * (palette.max() > 255), np.uint8).T[samples[..., 0]]
        return from_ycbcr(samples) if ycbcr else samples

    def _whole_jpeg(self, stream: bytes) -> bytes:
        """Add what the page's tiles share."""
        tables = self.page.jpegtables
        return tables[:-2] + stream[2:] if tables else stream

    def _decompress(self, stream: bytes, index: int) -> np.ndarray:
        layout = self._layout
        is_ycbcr = layout.photometric == PHOTOMETRIC.YCBCR
        if is_ycbcr and layout.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS:
            across, down = layout.subsampling or (2, 2)  # the standard's default
            if across * down > 1:
                raw = tifffile.TIFF.DECOMPRESSORS[layout.compression](stream)
                return _upsample_chroma(raw, self.tile_size[0], across, down)
        samples, *_ = layout.decode(stream, index, jpegtables=self.page.jpegtables)
        if samples is None:
            raise ValueError("it has no samples")
        return np.asarray(samples[0])


class NdpiTiles(TiffTiles):
    """A page that is one JPEG stream, of which tifffile lists each restart interval as a tile.

    An interval is only 8 rows high. So several below each other are decoded as one stream.
    """

    def __init__(self, path: Path, page: Page, file: SharedFile) -> None:
        super().__init__(path, page, file)
        (self._columns, self._rows), (width, self._interval_rows) = self.grid, self.tile_size
        self.tile_size = (width, self._interval_rows * _JOINED_INTERVALS)
        header = self._layout.jpegheader or b""
        self._head, size, self._tail = header.partition(
            struct.pack(">HH", self._interval_rows, width)
        )
        if not size:
            raise ValueError("its JPEG header is damaged")

    def check(self) -> None:
        TiffTiles(self._path, self.page, self._file).check()

    def byte_counts(self) -> np.ndarray:
        counts = np.reshape(
            self.page.databytecounts[: self._rows * self._columns], (self._rows, -1)
        )
        return np.add.reduceat(counts, range(0, self._rows, _JOINED_INTERVALS)).ravel()

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray:
        rows, page = range(self._rows)[row * _JOINED_INTERVALS :][:_JOINED_INTERVALS], self.page
        parts = [
            self._head,
            struct.pack(">HH", len(rows) * self._interval_rows, self.tile_size[0]),
            self._tail,
        ]
        for number, k in enumerate(each * self._columns + column for each in rows):
            marker = 0xD9 if number == len(rows) - 1 else 0xD0 + number % 8  # the end, or a restart
            parts += [
                self._file.read(page.dataoffsets[k], page.databytecounts[k])[:-2],
                bytes([0xFF, marker]),
            ]
        return jpeg.decode_jpeg(b"".join(parts), reduction, ycbcr, self.tile_size)


def _upsample_chroma(raw: bytes, width: int, across: int, down: int) -> np.ndarray:
    """Unpack blocks that each hold `across` × `down` samples of luma, then one Cb and one Cr."""
    blocks = np.frombuffer(raw, np.uint8).reshape(-1, -(-width // across), across * down + 2)
    rows, columns = blocks.shape[:2]
    luma = blocks[..., :-2].reshape(rows, columns, down, across).swapaxes(1, 2)
    chroma = blocks[..., -2:].repeat(down, 0).repeat(across, 1)
    return np.dstack([luma.reshape(rows * down, columns * across), chroma])
