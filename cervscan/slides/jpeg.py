"""Decoding JPEG and JPEG 2000 streams.

JPEG is decoded strictly, because a lenient decoder pads a damaged stream with grey and only warns.
The harmless departures from the standard that cameras make are mended first.
"""

from functools import lru_cache

import imagecodecs
import numpy as np
import simplejpeg

from cervscan.slides.pixels import shrink

JPEG_REDUCTIONS = (1, 2, 4, 8)
JPEG2000_REDUCTIONS = (1, 2)

_START, _END = b"\xff\xd8", b"\xff\xd9"
_ADOBE, _SCAN, _SEQUENTIAL_FRAMES = 0xEE, 0xDA, (0xC0, 0xC1)
_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # and 0 for RGB, or 1 for YCbCr


def decode_jpeg(
    stream: bytes,
    reduction: int = 1,
    ycbcr: bool | None = None,
    largest: tuple[int, int] | None = None,
) -> np.ndarray:
    """Return RGB, or one grey channel. Raises ValueError if any pixel is missing.

    `ycbcr` overrules what the stream says of its colour space, unless its chroma is subsampled.
    `largest` is the (width, height) that a tile of this slide can have.
    """
    header, start = _tile_header(stream, ycbcr) if largest else _header(stream, ycbcr)
    stream = header + memoryview(stream)[start:]
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(stream)
    except KeyError as error:
        raise ValueError("unknown chroma subsampling") from error
    if largest and (width > largest[0] + 16 or height > largest[1] + 16):
        raise ValueError("the stream is larger than its tile")
    options = {
        "colorspace": "GRAY" if colours == "Gray" else "RGB",
        "min_height": -(-height // reduction),
        "min_width": -(-width // reduction),
        "strict": True,
    }
    try:
        return np.asarray(simplejpeg.decode_jpeg(stream, **options))
    except ValueError:
        return np.asarray(
            simplejpeg.decode_jpeg(header + _without_padding(stream[len(header) :]), **options)
        )


def _tile_header(stream: bytes, ycbcr: bool | None) -> tuple[bytes, int]:
    """A slide's tiles share one header, so it is parsed once."""
    scan = stream.find(b"\xff\xda")
    try:
        return _shared_header(
            stream[: scan + 2 + int.from_bytes(stream[scan + 2 : scan + 4])], ycbcr
        )
    except ValueError:  # those two bytes were part of a table
        return _header(stream, ycbcr)


def _header(stream: bytes, ycbcr: bool | None) -> tuple[bytes, int]:
    """Return a header with only the segments that decoding needs, and where the data starts."""
    if not stream.startswith(_START):
        raise ValueError("not a JPEG stream")
    segments, at, sequential = [_START], 2, False
    while (at := stream.find(b"\xff", at)) >= 0 and at + 4 <= len(stream):
        marker = stream[at + 1]
        if marker in (0x00, 0xFF):  # filler between segments
            at += 1
            continue
        segment = stream[at : (at := at + 2 + int.from_bytes(stream[at + 2 : at + 4]))]
        if marker == _SCAN:
            # These three bytes mean nothing in a sequential stream, and some cameras zero them.
            segments.append(segment[:-3] + b"\x00\x3f\x00" if sequential else segment)
            return b"".join(segments), at
        if marker in _SEQUENTIAL_FRAMES:
            sequential = True
            if ycbcr is not None and segment[9:10] == b"\x03":
                subsampled = len(set(segment[11::3])) > 1
                segments.append(_ADOBE_SEGMENT + bytes([ycbcr or subsampled]))
        if marker < 0xE0 or (marker == _ADOBE and ycbcr is None):
            segments.append(segment)
    raise ValueError("the stream ends in its header")


_shared_header = lru_cache(16)(_header)


def _without_padding(scan: bytes) -> bytes:
    """Cut a run of one byte before the end marker, and add the marker if it is missing."""
    data = scan.partition(_END)[0]
    # The run may begin with real data. The decoder reads ahead, so two spare bytes do no harm.
    return data[: len(data.rstrip(data[-1:])) + 2] + _END


def decode_jpeg2000(stream: bytes, reduction: int = 1) -> np.ndarray:
    """Return a stream's components. At half size, the finest wavelets are left out."""
    # The decoder takes zeros for data, and shows a blur where a copy has not filled the stream.
    if stream.endswith(bytes(16)) and not stream.rstrip(b"\0").endswith(_END):
        raise ValueError("the stream ends in zeros")
    if reduction == 1:
        return np.asarray(imagecodecs.jpeg2k_decode(stream))
    if imagecodecs.jpeg2k_info(stream)["resolutions"] > 1:
        return np.asarray(imagecodecs.jpeg2k_decode(stream, skipres=1))
    pixels = imagecodecs.jpeg2k_decode(stream)
    return shrink(pixels, -(-pixels.shape[1] // 2), -(-len(pixels) // 2))
