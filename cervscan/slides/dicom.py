"""DICOM whole-slide images: the files of one series, read through pydicom."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import pydicom
from pydicom import encaps, uid
from pydicom.errors import BytesLengthException, InvalidDicomError

from cervscan.common.errors import SlideError
from cervscan.slides import jpeg
from cervscan.slides.image import AS_RGB, Image, Reader, SharedFile, Tiles, check_tiles
from cervscan.slides.pixels import GLASS, from_ycbcr
from cervscan.slides.scale import COARSEST_MPP, is_plausible, is_same_scale

_DAMAGE = (
    ArithmeticError,
    AttributeError,
    BytesLengthException,
    EOFError,
    InvalidDicomError,
    LookupError,
    NotImplementedError,
    OSError,
    TypeError,
    ValueError,
    struct.error,
)
_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_JPEG2000 = uid.JPEG2000TransferSyntaxes
_NATIVE = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
_OTHER_DECODERS: dict[str, Callable[[bytes], np.ndarray]] = {
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), imagecodecs.jpeg8_decode),
    **{f"1.2.840.10008.1.2.4.{n}": imagecodecs.jpegxl_decode for n in (110, 111, 112)},
}
_ITEM_HEADER_BYTES = 8
_COARSEST_USEFUL = 16  # a level any coarser is never read, so its frames need not be listed


class _Instance:
    """One file: a level, or some of its frames or focal planes."""

    def __init__(self, path: Path) -> None:
        self.file = SharedFile(path)
        with path.open("rb") as file:
            self.header = header = pydicom.dcmread(file, stop_before_pixels=True)
            self.syntax = header.file_meta.TransferSyntaxUID
            self._pixels_at = file.tell() + (8 if self.syntax == uid.ImplicitVRLittleEndian else 12)
        self.frame_count = int(header.get("NumberOfFrames") or 1)

    @property
    def is_specimen(self) -> bool:
        """Whether it is the scan, and not its label, overview or thumbnail."""
        kinds = self.header.get("ImageType", ())
        return "TotalPixelMatrixColumns" in self.header and list(kinds[2:3]) in (["VOLUME"], [])

    @property
    def size(self) -> tuple[int, int]:
        return self.header.TotalPixelMatrixColumns, self.header.TotalPixelMatrixRows

    @cached_property
    def frame_size(self) -> tuple[int, int]:
        return self.header.Columns, self.header.Rows

    @cached_property
    def mpp(self) -> tuple[float, float] | None:
        """Some converters stretch the spacing of square pixels, which the imaged volume shows."""
        spacing, implied = self._spacing_um, self.implied_mpp
        is_stretched = spacing and not math.isclose(*spacing, rel_tol=0.02)
        return (implied, implied) if implied and is_stretched else spacing

    @cached_property
    def implied_mpp(self) -> float | None:
        """The imaged volume over the size, if that gives square pixels at a microscope's scale."""
        volume_um = [
            1000 * float(self.header.get(f"ImagedVolume{k}") or 0) for k in ("Width", "Height")
        ]
        for width_um, height_um in (volume_um, volume_um[::-1]):  # writers disagree on the axes
            x, y = width_um / self.size[0], height_um / self.size[1]
            if is_plausible(x, y) and math.isclose(x, y, rel_tol=0.02):
                return float(x)
        return None

    @cached_property
    def _spacing_um(self) -> tuple[float, float] | None:
        try:
            measures = self.header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
            y_mm, x_mm = map(float, measures.PixelSpacing)
        except AttributeError, IndexError, TypeError:
            return None
        return (1000 * x_mm, 1000 * y_mm) if x_mm > 0 < y_mm else None

    @property
    def corner(self) -> Any:
        """Its place on the glass."""
        return (self.header.get("TotalPixelMatrixOriginSequence") or [pydicom.Dataset()])[0]

    @property
    def is_tiled_full(self) -> bool:
        header = self.header
        stated = header.get("DimensionOrganizationType") == "TILED_FULL"
        return stated or "PerFrameFunctionalGroupsSequence" not in header

    def places(self) -> Iterator[tuple[Any, int, int]]:
        """Yield each frame's focal plane, as a key that sorts by depth, and its x and y."""
        header = self.header
        if self.is_tiled_full:
            depth = float(self.corner.get("ZOffsetInSlideCoordinateSystem") or 0)
            width, height = self.frame_size
            columns, rows = -(-self.size[0] // width), -(-self.size[1] // height)
            first = int(header.get("ConcatenationFrameOffsetNumber") or 0)
            for number in range(first, first + self.frame_count):
                (plane, row), column = divmod(number // columns, rows), number % columns
                yield (depth, plane), column * width, row * height
            return
        for group in header.PerFrameFunctionalGroupsSequence:
            at = group.PlanePositionSlideSequence[0]
            yield (
                (float(at.get("ZOffsetInSlideCoordinateSystem") or 0), 0),
                at.ColumnPositionInTotalImagePixelMatrix - 1,
                at.RowPositionInTotalImagePixelMatrix - 1,
            )

    @cached_property
    def extents(self) -> list[list[tuple[int, int]]]:
        """The (offset, length) of each frame's fragments."""
        header, path = self.header, self.file.path
        if self.syntax in _NATIVE:
            samples = 2 if header.PhotometricInterpretation == "YBR_FULL_422" else None
            length = header.Rows * header.Columns * (samples or header.SamplesPerPixel)
            length *= header.BitsAllocated // 8
            if self._pixels_at + self.frame_count * length > path.stat().st_size:
                raise ValueError(f"{path.name} ends early")
            return [[(self._pixels_at + k * length, length)] for k in range(self.frame_count)]
        with path.open("rb") as file:
            file.seek(self._pixels_at)
            offsets = encaps.parse_basic_offsets(file)
            starts = encaps.parse_fragments(file)[1]
            file.seek(starts[-1] + 4)
            end = starts[-1] + _ITEM_HEADER_BYTES + int.from_bytes(file.read(4), "little")
        if end > path.stat().st_size or len(starts) < self.frame_count:
            raise ValueError(f"{path.name} ends early")
        fragments = [
            (start + _ITEM_HEADER_BYTES, stop - start - _ITEM_HEADER_BYTES)
            for start, stop in pairwise([*starts, end])
        ]
        if len(starts) == self.frame_count:
            return [[each] for each in fragments]
        if offsets:
            firsts = np.searchsorted(starts, np.add(offsets, starts[0])).tolist()
        else:  # a frame begins with its codec's start marker
            openings = [self.file.read(offset, 2) for offset, _ in fragments]
            firsts = [k for k, opening in enumerate(openings) if opening == openings[0]]
        if len(firsts) != self.frame_count:
            raise ValueError(f"the frames of {path.name} cannot be told apart")
        return [fragments[start:stop] for start, stop in pairwise([*firsts, None])]

    def decode(self, number: int, reduction: int, ycbcr: bool) -> np.ndarray:
        """Return one frame's samples."""
        stream = b"".join(self.file.read(*extent) for extent in self.extents[number])
        if self.syntax in _JPEG:
            return jpeg.decode_jpeg(stream, reduction, ycbcr, self.frame_size)
        if self.syntax in _JPEG2000:
            samples = jpeg.decode_jpeg2000(stream, reduction)
        elif self.syntax in _OTHER_DECODERS:
            samples = _OTHER_DECODERS[self.syntax](stream)
        else:
            samples = self._unpack(stream)
        return from_ycbcr(samples) if ycbcr else np.atleast_3d(samples)

    def _unpack(self, stream: bytes) -> np.ndarray:
        header = self.header
        dtype, is_rle = f"<u{header.BitsAllocated // 8}", self.syntax == uid.RLELossless
        if stream.count(0) == len(stream):
            raise ValueError("a copy has reserved this space and not yet filled it")
        values = np.frombuffer(
            imagecodecs.dicomrle_decode(stream, dtype) if is_rle else stream, dtype
        )
        if is_rle or header.get("PlanarConfiguration"):
            return np.moveaxis(values.reshape(-1, header.Rows, header.Columns), 0, 2)
        if header.PhotometricInterpretation == "YBR_FULL_422":  # Y, Y, Cb, Cr
            values = values.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]]
        return values.reshape(header.Rows, header.Columns, -1)


class _Frame(NamedTuple):
    instance: _Instance
    number: int
    x: int
    y: int


class _DicomTiles(Tiles):
    """One focal plane of a level. Its frames may lie anywhere, and in several files."""

    def __init__(self, frames: Sequence[_Frame], downsample: float | None) -> None:
        first = frames[0].instance
        header, self.size, self.stated_downsample = first.header, first.size, downsample
        self.tile_size = width, height = first.frame_size
        self._must_be_whole = first.is_tiled_full
        self._frames: dict[tuple[int, int], list[_Frame]] = defaultdict(list)
        for frame in frames:
            columns = {frame.x // width, -(-frame.x // width)}
            for place in product(columns, {frame.y // height, -(-frame.y // height)}):
                self._frames[place].append(frame)
        self._on_grid = not any(frame.x % width or frame.y % height for frame in frames)
        if self._on_grid and header.BitsAllocated == 8 and first.syntax in (*_JPEG, *_JPEG2000):
            is_jpeg = first.syntax in _JPEG
            self.reductions = jpeg.JPEG_REDUCTIONS if is_jpeg else jpeg.JPEG2000_REDUCTIONS
        self.may_be_ycbcr = (header.SamplesPerPixel, header.BitsAllocated) == (3, 8) and (
            first.syntax in (*_JPEG, *_JPEG2000) or header.PhotometricInterpretation != "RGB"
        )

    def samples(self, column: int, row: int, reduction: int, ycbcr: bool) -> np.ndarray | None:
        frames = self._frames.get((column, row))
        if not frames:
            if self._must_be_whole:
                raise ValueError("the file with this frame is missing")
            return None
        if self._on_grid:
            return frames[0].instance.decode(frames[0].number, reduction, ycbcr)
        width, height = self.tile_size
        parts = [each.instance.decode(each.number, 1, ycbcr) for each in frames]
        around = np.full((3 * height, 3 * width, parts[0].shape[2]), GLASS, parts[0].dtype)
        for frame, part in zip(frames, parts, strict=True):
            x, y = frame.x - (column - 1) * width, frame.y - (row - 1) * height
            around[y : y + height, x : x + width] = part
        return around[height : 2 * height, width : 2 * width].copy()


class DicomReader(Reader):
    """A series. Files that begin at different places on the glass are different areas."""

    name = "pydicom"

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self._path, self._instances = path, list[_Instance]()
        try:
            unique = {each.header.SOPInstanceUID: each for each in map(_Instance, files)}
            self._instances = [each for each in unique.values() if each.is_specimen]
            self.areas = [self._area(group) for group in _by_area(self._instances)]
        except _DAMAGE as error:
            self.close()
            raise SlideError(
                f"{path}: damaged or incomplete DICOM series ({error}). Copy all its files again."
            ) from error
        if not self.areas:
            raise SlideError(
                f"{path}: its DICOM series holds no whole-slide scan, only a label, a preview or "
                "another kind of image. Copy all the files of the slide's series."
            )

    def close(self) -> None:
        for instance in self._instances:
            instance.file.close()

    def _area(self, instances: Sequence[_Instance]) -> Image:
        """`instances` come finest first."""
        finest, by_level = instances[0], defaultdict(list)
        for instance in instances:
            by_level[instance.size, instance.mpp and round(instance.mpp[0], 3)].append(instance)
        levels: list[list[Tiles]] = []
        for members in by_level.values():
            mpp = members[0].mpp
            downsample = mpp[0] / finest.mpp[0] if mpp and finest.mpp else None
            if not levels or (downsample or 1) < 1.02 * _COARSEST_USEFUL:
                try:
                    levels.append(self._planes(members, downsample))
                except (SlideError, *_DAMAGE):
                    if not levels:  # a reduced level that cannot be read costs only time
                        raise
        stated = int(finest.header.get("TotalPixelMatrixFocalPlanes") or 1)
        missing = max(stated - len(levels[0]), 0)
        image, implied = (
            Image(levels, stated_mpp=finest.mpp, unreachable_planes=missing),
            finest.implied_mpp,
        )
        if (
            finest.mpp
            and implied
            and implied <= COARSEST_MPP
            and not is_same_scale(finest.mpp[0], implied)
        ):
            image.conflicting_mpp = implied
        return image

    def _planes(self, members: Sequence[_Instance], downsample: float | None) -> list[Tiles]:
        self._require_every_part([each for each in members if not each.is_tiled_full])
        by_part = defaultdict(list)
        for instance in members:
            header, syntax = instance.header, instance.syntax
            if syntax not in (*_JPEG, *_JPEG2000, *_NATIVE, *_OTHER_DECODERS, uid.RLELossless):
                raise SlideError(f"{self._path}: {syntax.name} cannot be read. Export it as JPEG.")
            if int(header.get("NumberOfOpticalPaths") or 1) > 1 and header.SamplesPerPixel == 1:
                raise SlideError(f"{self._path}: it holds several channels. {AS_RGB}")
            # Files that are not parts of one whole may give the same depth to different planes.
            part = str(
                header.get("ConcatenationUID") or (instance.is_tiled_full and header.SOPInstanceUID)
            )
            places = zip(instance.extents, instance.places(), strict=True)
            for number, (_, (depth, x, y)) in enumerate(places):
                by_part[part].append((depth, _Frame(instance, number, x, y)))
        by_plane = {
            (depth, part): plane
            for part, frames in by_part.items()
            for depth, plane in _group_into_planes(frames).items()
        }
        planes: list[Tiles] = [_DicomTiles(by_plane[key], downsample) for key in sorted(by_plane)]
        check_tiles(self._path, planes[0])
        return planes

    def _require_every_part(self, sparse: Sequence[_Instance]) -> None:
        """A missing part of a sparse concatenation would read as glass that was never scanned."""
        by_uid = defaultdict(list)
        for instance in sparse:
            by_uid[instance.header.get("ConcatenationUID")].append(instance.header)
        for headers in (headers for key, headers in by_uid.items() if key):
            numbers = {int(header.get("InConcatenationNumber") or 1) for header in headers}
            total = max(*numbers, *(int(h.get("InConcatenationTotalNumber") or 0) for h in headers))
            if missing := next((k for k in range(1, total + 1) if k not in numbers), None):
                raise SlideError(
                    f"{self._path}: the file with part {missing} of its {total} concatenated DICOM "
                    "parts is missing. Copy all the files of the series again."
                )


def _group_into_planes(frames: Sequence[tuple[Any, _Frame]]) -> dict[Any, list[_Frame]]:
    """Return frames by depth. In a plane that follows the specimen, each has its own depth.

    There are then more depths than frames at any one position, and the k-th frame from the bottom
    at each position is in plane k.
    """
    by_depth, by_position = defaultdict(list), defaultdict(list)
    for depth, frame in sorted(frames, key=lambda pair: pair[0]):
        by_depth[depth].append(frame)
        by_position[frame.x, frame.y].append(frame)
    plane_count = max(map(len, by_position.values()))
    if len(by_depth) <= plane_count:
        return by_depth
    return {
        (min(by_depth)[0], k): [stack[min(k, len(stack) - 1)] for stack in by_position.values()]
        for k in range(plane_count)
    }


def _by_area(instances: Sequence[_Instance]) -> list[list[_Instance]]:
    """Group a series into pyramids, each finest first."""
    areas: list[list[_Instance]] = []
    for instance in sorted(instances, key=lambda each: (each.mpp or (0, 0), -each.size[0])):
        area = next((each for each in areas if _same_area(each[0], instance)), None)
        if area is None:
            areas.append([instance])
        else:
            area.append(instance)
    return areas


def _same_area(finest: _Instance, other: _Instance) -> bool:
    pyramids = {each.header.get("PyramidUID") for each in (finest, other)} - {None}
    is_as_fine = finest.mpp is not None and other.mpp is not None
    is_as_fine = is_as_fine and np.allclose(finest.mpp, other.mpp, rtol=0.02)  # type: ignore[arg-type]
    if is_as_fine and finest.size != other.size:
        return False
    if not is_as_fine and len(pyramids) == 1:
        return True
    first_um, second_um = [
        [
            1000 * float(each.corner.get(f"{axis}OffsetInSlideCoordinateSystem") or 0)
            for axis in "XY"
        ]
        for each in (finest, other)
    ]
    # The corner is the middle of the first pixel, so it moves a little from level to level.
    return bool(np.allclose(first_um, second_um, atol=10 + 2 * max(other.mpp or (0,))))
