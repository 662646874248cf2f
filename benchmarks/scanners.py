"""Writers of synthetic slide files, laid out as scanners and converters lay out theirs."""

import io
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pydicom
import tifffile
import zarr
from PIL import Image
from pydicom import encaps, uid

TILE, QUALITY = 128, 95
SCALED = {"resolution": (2e4, 2e4), "resolutionunit": "centimeter", "metadata": None}
TILED = {"tile": (TILE, TILE)}
APERIO = {"description": "Aperio Image Library\nsynthetic|MPP = 0.5", "metadata": None}


def halved(pixels, k=2):
    height, width = len(pixels) // k, pixels.shape[1] // k
    return cv2.resize(
        pixels[: k * height, : k * width], (width, height), None, 0, 0, cv2.INTER_AREA
    )


def padded(pixels, tile=None):
    (height, width), tile = pixels.shape[:2], tile or TILE
    return np.pad(pixels, ((0, -height % tile), (0, -width % tile), (0, 0)), constant_values=255)


def tiles_of(pixels):
    pixels = padded(pixels)
    corners = [(x, y) for y in range(0, len(pixels), TILE) for x in range(0, pixels.shape[1], TILE)]
    return {(x, y): pixels[y : y + TILE, x : x + TILE].copy() for x, y in corners}


def ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def jpeg(pixels, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=QUALITY, **options)
    return stream.getvalue()


def write_encoded(tiff, pixels, encode, **options):
    """Write tiles that `encode` makes, whatever the tags in `options` say of them."""
    streams = (encode(tile) for tile in tiles_of(pixels).values())
    tiff.write(streams, shape=pixels.shape, dtype=np.uint8, **TILED, **options)


def write_mrxs(path, pixels, planes=1, mpp=0.5, overlap=0, levels=1, divisions=1, layer=None):
    """A JPEG preview, and a folder whose pictures begin at the third column.

    Each picture of the camera is a square of `divisions`² tiles, and shares `overlap` pixels with
    the next. With a `layer` to record their places, the pictures stray from the grid, and each is
    lit a little differently.
    """
    (folder := path.with_suffix("")).mkdir()
    path.write_bytes(jpeg(halved(pixels, 8)))
    side, rng = TILE * divisions, np.random.default_rng(0)
    down, across = (-(-n // (side - overlap)) for n in pixels.shape[:2])
    whole = np.pad(pixels, ((0, 2 * side), (0, 2 * side), (0, 0)), constant_values=255)
    places = np.dstack(np.meshgrid(range(across), range(down))) * (side - overlap)
    if layer:
        places += rng.integers(overlap // 2, size=places.shape) * (places > 0)
    stored = np.empty((down * side, across * side, 3), np.uint8)
    for row, column in np.ndindex(down, across):
        (x, y), dimmed = places[row, column], int(rng.integers(4 if layer else 1))
        picture = stored[row * side :, column * side :][:side, :side]
        picture[:] = cv2.subtract(whole[y : y + side, x : x + side], (dimmed,) * 3)
    recorded = np.zeros((down + 2, across + 2), [("flag", "u1"), ("place", "<i4", 2)])
    recorded["place"][:down, 2:] = np.add(places, (2 * (side - overlap), 0))
    across, down = (across + 2) * divisions, (down + 2) * divisions

    # The index has a head, a pointer to the first page of each level and layer, and the pages.
    data, pages, pointers, sections = bytearray(), bytearray(), [], ""

    def add_pages(streams):
        """Store streams, each with the numbers that name it."""
        pointers.append(45 + 4 * (levels + 3) + len(pages))
        pages.extend(struct.pack("<4i", 0, pointers[-1] + 8, len(streams), 0))
        for names, stream in streams.items():
            pages.extend(struct.pack(f"<{len(names) + 3}i", *names, len(data), len(stream), 0))
            data.extend(stream)

    for level in range(levels):
        tiles = tiles_of(halved(stored, 2**level) if level else stored).items()
        add_pages(
            {
                ((y // TILE * across + x // TILE) * 2**level + 2 * divisions,): jpeg(tile)
                for (x, y), tile in tiles
            }
        )
        sections += (
            f"[L{level}]\nIMAGE_CONCAT_FACTOR={min(level, 1)}\nIMAGE_FORMAT=JPEG\n"
            f"OVERLAP_X={overlap / 2**level}\nOVERLAP_Y={overlap / 2**level}\n"
            f"MICROMETER_PER_PIXEL_X={mpp * 2**level}\nMICROMETER_PER_PIXEL_Y={mpp * 2**level}\n"
            f"IMAGE_FILL_COLOR_BGR=16777215\nDIGITIZER_WIDTH={TILE}\nDIGITIZER_HEIGHT={TILE}\n"
        )
    pack = zlib.compress if layer == "StitchingIntensityLayer" else bytes
    for content in (b"other", b"data", pack(recorded.tobytes())):
        add_pages({(0, 0): content})
    head = b"01.02" + b"a" * 32 + struct.pack(f"<{5 + levels}i", 45, 45 + 4 * levels, *pointers)
    (folder / "Index.dat").write_bytes(head + pages)
    (folder / "Data0000.dat").write_bytes(data)
    (folder / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_ID={'a' * 32}\nIMAGENUMBER_X={across}\nIMAGENUMBER_Y={down}\n"
        f"CameraImageDivisionsPerSide={divisions}\n"
        "[HIERARCHICAL]\nHIER_COUNT=2\nNONHIER_COUNT=2\nINDEXFILE=Index.dat\n"
        "NONHIER_0_NAME=Other\nNONHIER_0_COUNT=2\n"
        f"NONHIER_1_NAME={layer or 'Unused'}\nNONHIER_1_COUNT=1\n"
        f"HIER_0_NAME=Slide zoom level\nHIER_0_COUNT={levels}\n"
        + "".join(f"HIER_0_VAL_{level}_SECTION=L{level}\n" for level in range(levels))
        + f"HIER_1_NAME=Microscope focus level\nHIER_1_COUNT={planes}\n"
        f"[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n{sections}"
    )
    return path


def dataset(**values):
    result = pydicom.Dataset()
    result.update(values)
    return result


DICOM_CODECS = {
    uid.JPEGBaseline8Bit: jpeg,
    uid.JPEG2000Lossless: lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k"),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.ExplicitVRLittleEndian: np.ndarray.tobytes,
}


def write_dicom(
    path,
    planes,
    mpp=0.5,
    syntax=uid.JPEGBaseline8Bit,
    sparse=False,
    fragments=1,
    frames=slice(None),
    corner=(0, 0, 0),
    **header,
):
    """One instance of series 1.2.3. `frames` chooses the part that a concatenation's file holds."""
    tiles = [(z, *at, t) for z, plane in enumerate(planes) for at, t in tiles_of(plane).items()]
    tiles = tiles[frames][:: -1 if sparse else 1]
    streams = [DICOM_CODECS[syntax](tile) for *_, tile in tiles]
    offsets = [f"{axis}OffsetInSlideCoordinateSystem" for axis in "XYZ"]
    spacing = dataset(PixelSpacing=[mpp / 1000] * 2)
    instance = dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="1.2.3",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_SPARSE" if sparse else "TILED_FULL",
        PhotometricInterpretation="YBR_FULL_422" if syntax == uid.JPEGBaseline8Bit else "RGB",
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        BitsAllocated=8,
        Rows=TILE,
        Columns=TILE,
        NumberOfFrames=len(tiles),
        TotalPixelMatrixRows=len(planes[0]),
        TotalPixelMatrixColumns=planes[0].shape[1],
        TotalPixelMatrixFocalPlanes=len(planes),
        TotalPixelMatrixOriginSequence=[dataset(**dict(zip(offsets, corner, strict=True)))],
        SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[spacing])],
    )
    if sparse:
        places = (
            dataset(
                ColumnPositionInTotalImagePixelMatrix=x + 1,
                RowPositionInTotalImagePixelMatrix=y + 1,
                ZOffsetInSlideCoordinateSystem=z,
            )
            for z, x, y, _ in tiles
        )
        instance.PerFrameFunctionalGroupsSequence = [
            dataset(PlanePositionSlideSequence=[place]) for place in places
        ]
    instance.update(header)
    instance.file_meta = pydicom.dataset.FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = syntax
    instance.PixelData = (
        encaps.encapsulate(streams, fragments, fragments != 2)
        if syntax.is_compressed
        else b"".join(streams)
    )
    instance.save_as(path, enforce_file_format=True)
    return path


def write_zarr(path, planes, version=2, group=""):
    """Two levels in the order t, c, z, y, x."""
    root = zarr.open_group(path, path=group, mode="a", zarr_format=version)
    levels = [np.stack(planes), np.stack([halved(plane) for plane in planes])]
    datasets = []
    for number, level in enumerate(levels):
        values = np.moveaxis(level, 3, 0)[None]
        chunks = (1, 1, 1, 256, 256)
        root.create_array(str(number), shape=values.shape, dtype="u1", chunks=chunks)[:] = values
        scale = {"type": "scale", "scale": [1, 1, 1, *[0.5 * 2**number] * 2]}
        datasets.append({"path": str(number), "coordinateTransformations": [scale]})
    axes = [{"name": "t"}, {"name": "c"}, *({"name": a, "unit": "micrometer"} for a in "zyx")]
    described = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    root.attrs.update(described if version == 2 else {"ome": described})
    return path


def write_ndpi(path, planes, across=1, mpp=0.5):
    """Each plane is one JPEG, with `across` restart markers in every 8 rows.

    Offsets of pages have 64 bits.
    """
    content, link = bytearray(b"II*\0" + bytes(8)), 4

    def stored(data):
        content.extend(data)
        return len(content) - len(data)

    for z, plane in enumerate(planes):
        height, width = plane.shape[:2]
        stream = jpeg(plane, subsampling=0, restart_marker_blocks=-(-width // 8) // across)
        starts = [stream.index(b"\xff\xda") + 14]
        for row in range(-(-height // 8) * across - 1):
            starts.append(stream.index(bytes([0xFF, 0xD0 + row % 8]), starts[-1]) + 2)
        per_cm = stored(struct.pack("<2I", round(1e4 / mpp), 1))
        tags = [
            (256, 4, 1, width),
            (257, 4, 1, height),
            (258, 3, 3, stored(struct.pack("<3H", 8, 8, 8))),
            (259, 3, 1, 7),
            (262, 3, 1, 6),
            (271, 2, 10, stored(b"Hamamatsu\0")),
            (273, 4, 1, stored(stream)),
            (277, 3, 1, 3),
            (278, 4, 1, height),
            (279, 4, 1, len(stream)),
            (282, 5, 1, per_cm),
            (283, 5, 1, per_cm),
            (296, 3, 1, 3),
            (65420, 4, 1, 1),
            (65421, 11, 1, int.from_bytes(struct.pack("<f", 20), "little")),
            (65424, 9, 1, 1000 * (z - len(planes) // 2)),
            (65426, 4, len(starts), stored(struct.pack(f"<{len(starts)}I", *starts))),
        ]
        content[link : link + 8] = struct.pack("<Q", len(content))
        stored(struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHIi", *t) for t in tags))
        link = stored(bytes(8 + 4 * len(tags)))
    path.write_bytes(content)
    return path


def write_svs(path, planes, **options):
    """A thumbnail follows the first plane, and a label comes last."""
    with tifffile.TiffWriter(path) as tiff:
        for z, plane in enumerate(planes):
            tiff.write(plane, **TILED, **APERIO, **options)
            if not z:
                tiff.write(halved(plane, 4), **APERIO)
        tiff.write(
            planes[0][:99, :99], description="Aperio\nlabel 99x99", subfiletype=1, metadata=None
        )
    return path


def write_scn(path, areas):
    """Leica's file: a photograph of the glass, and `areas` by their (x, y) in pixels."""
    photograph = np.full((TILE, TILE, 3), 99, np.uint8)
    views = [((0, 0), (4096, 4096)), *((at, a.shape[1::-1]) for at, a in areas.items())]
    pages = [photograph, *areas.values()]
    images = "".join(
        f'<image name="i{k}"><creationDate>1</creationDate><device model="m" version="1"/>'
        f'<pixels sizeX="{p.shape[1]}" sizeY="{len(p)}">'
        f'<dimension sizeX="{p.shape[1]}" sizeY="{len(p)}" r="0" ifd="{k}"/></pixels>'
        f'<view sizeX="{w * 500}" sizeY="{h * 500}" offsetX="{x * 500}" offsetY="{y * 500}"/>'
        "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>"
        "<illuminationSettings><numericalAperture>1</numericalAperture><illuminationSource>"
        "brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        for k, (p, ((x, y), (w, h))) in enumerate(zip(pages, views, strict=True))
    )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection name="c" sizeX="2048000" sizeY="2048000">{images}</collection></scn>'
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for page in pages:
            tiff.write(page, description=xml, metadata=None, compression="zlib", **TILED)
    return path
