"""Files as scanners and converters write them give the pixels that they were made from."""

import shutil
import struct
import sys
import threading
import types

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import scanners
import tifffile
from helpers import assert_shows, read_all, run, summary, worklist, write_czi
from PIL import Image, ImageOps
from scanners import APERIO, SCALED, TILED, halved, jpeg, padded, write_dicom, ycbcr

import cervscan
from cervscan import SlideError
from cervscan.slides.slide import Slide


def test_an_mrxs_is_its_folder_and_never_its_preview(tmp_path, field, screener):
    path = scanners.write_mrxs(tmp_path / "a.mrxs", field)
    assert_shows(path, field)
    result = screener.detect(path)
    assert (result.status, result.origin) == ("screened", (256, 0))
    with (tmp_path / "a/Data0000.dat").open("ab") as data:
        data.write(b"more")
        data.flush()
        assert screener.detect(path).fingerprint != result.fingerprint
        with pytest.raises(SlideError, match="changed while being read"):
            screener.detect(path, progress=lambda *_: (data.write(b"more"), data.flush()))
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(SlideError, match=r"a\.mrxs.*only a preview.*Copy that folder"):
        screener.detect(path, mpp=0.5)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"overlap": 16},
        {"overlap": 21, "divisions": 2},
        {"overlap": 30, "layer": "VIMSLIDE_POSITION_BUFFER"},
        {"overlap": 30, "divisions": 2, "layer": "StitchingIntensityLayer"},
    ],
)
def test_an_mrxs_is_decoded_directly_and_shows_what_openslide_does(tmp_path, field, layout):
    path = scanners.write_mrxs(tmp_path / "a.mrxs", field, levels=2, **layout)
    with Slide(path) as slide, openslide.OpenSlide(path) as reference:
        assert slide.reader.name == "MRXS"
        region = reference.read_region(slide.image.origin, 0, field.shape[1::-1])
    theirs = np.asarray(region)[..., :3]
    whole, half = (read_all(path, k)[0][: len(field) // k, : field.shape[1] // k] for k in (1, 2))
    assert np.abs(whole - theirs.astype(int)).max() <= 1
    # An image at an odd place is moved by one pixel, so that it can be decoded at half size.
    shifts = (np.roll(theirs, step, (0, 1)) for step in np.ndindex(2, 2))
    errors = [np.abs(half - scanners.halved(each).astype(int)) for each in shifts]
    assert np.min(errors, 0).mean() < 1.5


def test_an_mrxs_whose_places_we_misread_is_left_to_openslide(tmp_path, field, monkeypatch):
    path = scanners.write_mrxs(
        tmp_path / "a.mrxs", field, overlap=30, layer="VIMSLIDE_POSITION_BUFFER"
    )
    monkeypatch.setattr("cervscan.slides.mrxs._POSITION_LAYERS", {})
    with Slide(path) as slide:
        assert slide.reader.name == "OpenSlide"


def test_a_damaged_tile_of_an_mrxs_is_unread(tmp_path, field, screener):
    path = scanners.write_mrxs(tmp_path / "a.mrxs", field)
    content = bytearray((tmp_path / "a/Data0000.dat").read_bytes())
    content[700:900] = b"\xff\xd9" * 100
    (tmp_path / "a/Data0000.dat").write_bytes(content)
    assert screener.detect(path).quality.unread_level0 == ((0, 0, 128, 128),)


def test_an_ndpis_intervals_are_joined_in_their_places(tmp_path, smear):
    path = scanners.write_ndpi(tmp_path / "a.ndpi", [smear[0][:1000]], across=4)
    with openslide.OpenSlide(path) as reference:
        theirs = np.asarray(reference.read_region((0, 0), 0, (1024, 1000)))[..., :3]
    assert np.abs(read_all(path)[0] - theirs.astype(int)).max() <= 2


@pytest.mark.parametrize("suffix", [".svs", ".ndpi", ".vms", ".vsi"])
def test_a_preview_under_a_slides_name_is_refused(tmp_path, field, suffix):
    kind = "TIFF" if suffix == ".vsi" else "JPEG"
    Image.fromarray(field).save(path := tmp_path / f"a{suffix}", kind)
    with pytest.raises(SlideError, match=path.name):
        Slide(path)


def jpeg2000(tile):
    return imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True)


@pytest.mark.parametrize("compression", [33003, 33004, 33005, 34712])
@pytest.mark.parametrize("stored", [np.asarray, ycbcr])
def test_jpeg_2000_has_the_colours_of_its_samples_whatever_its_tag(
    tmp_path, field, compression, stored
):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        scanners.write_encoded(
            tiff, field, lambda t: jpeg2000(stored(t)), compression=compression, photometric="rgb"
        )
    assert_shows(tmp_path / "a.tif", field, tolerance=1.5)


def test_a_jpeg_2000_tile_may_be_padded_but_not_half_written(tmp_path, field):
    faults = iter(
        [lambda whole: whole + bytes(20), lambda whole: whole[:300].ljust(len(whole), b"\0")]
    )
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        scanners.write_encoded(
            tiff,
            field,
            lambda tile: next(faults, bytes)(jpeg2000(tile)),
            compression=33005,
            photometric="rgb",
        )
    assert read_all(path)[1].unread_level0.tolist() == [[128, 0, 256, 128]]


@pytest.mark.parametrize("tag", [2, 6])
@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("coding", [{"keep_rgb": True}, {"subsampling": 0}, {"subsampling": 2}])
def test_jpeg_has_the_colours_of_its_samples_whatever_its_tags(
    tmp_path, field, tag, marked, coding
):
    def encode(tile):
        stream = jpeg(tile, **coding)
        return stream if marked else stream[:2] + stream[4 + stream[5] :]

    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        scanners.write_encoded(tiff, field, encode, compression="jpeg")
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(tag)
    assert_shows(path, field)


@pytest.mark.parametrize("light", [(0.53, 0.53, 0.53), (1, 0.53, 0.53)])
def test_dim_or_tinted_rgb_is_not_taken_for_ycbcr(tmp_path, field, light):
    dim = (field * light).astype(np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        scanners.write_encoded(tiff, dim, jpeg2000, compression=33003, photometric="rgb")
    assert_shows(tmp_path / "a.tif", dim, tolerance=0)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.tif", "P", {}),
        ("a.tif", "YCbCr", {}),
        ("a.tif", "YCbCr", {"compression": "tiff_lzw"}),
        ("a.webp", "RGB", {"lossless": True}),
        ("a.png", "P", {}),
        ("a.jpg", "CMYK", {"quality": 98}),
        ("a.jpg", "RGB", {"quality": 95, "progressive": True}),
    ],
)
def test_what_pillow_writes(tmp_path, field, name, mode, options):
    image = Image.fromarray(field).convert(mode)
    image.save(tmp_path / name, **options)
    assert_shows(tmp_path / name, np.asarray(image.convert("RGB")))


def test_ycbcr_with_subsampled_chroma_and_no_jpeg(tmp_path, field):
    blocks = ycbcr(field).reshape(300, 2, 350, 2, 3).swapaxes(1, 2).reshape(300, 350, 4, 3)
    packed = np.dstack([blocks[..., 0], blocks[..., 1:].mean(2).round().astype(np.uint8)])
    tifffile.imwrite(
        path := tmp_path / "a.tif",
        iter([imagecodecs.zlib_encode(packed.tobytes())]),
        shape=field.shape,
        dtype=np.uint8,
        rowsperstrip=600,
        compression="zlib",
        photometric="ycbcr",
    )
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["YCbCrSubSampling"].overwrite((2, 2))
    assert_shows(path, field)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_deep_png_is_scaled_despite_a_hot_pixel(tmp_path, field, bits):
    deep = field.astype(np.uint16) << bits - 8
    deep[0, 0] = 65535
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    assert_shows(tmp_path / "a.png", field, tolerance=0.001)


@pytest.mark.parametrize("order", ["RGB", "BGR"])
@pytest.mark.parametrize("axes", ["CZYX", "ZCYX"])
def test_channels_as_separate_planes(tmp_path, field, order, axes):
    planes = np.stack([cv2.GaussianBlur(field, (0, 0), 3), field])[
        ..., list(map("RGB".index, order))
    ]
    metadata = {"axes": axes, "Channel": {"Name": list(order)}}
    stored = planes.transpose(list(map("ZYXC".index, axes)))
    tifffile.imwrite(
        tmp_path / "a.ome.tif", stored, photometric="minisblack", metadata=metadata, **TILED
    )
    assert_shows(tmp_path / "a.ome.tif", field, tolerance=0.5)


def zero_scan_parameters(stream):
    at = stream.index(b"\xff\xda") + 11
    return stream[:at] + bytes(3) + stream[at + 3 :]


@pytest.mark.parametrize(
    "quirk",
    [
        zero_scan_parameters,
        lambda stream: stream[:-2] + bytes(40) + stream[-2:],
        lambda stream: stream[:-2] + b"\x55" * 40 + stream[-2:],
        lambda stream: stream[:-2],
        lambda stream: stream + b"a film of the moment\xff\xd9",
        lambda stream: stream[:20] + b"junk" + stream[20:],
        lambda stream: stream[:11] + b"\x09" + stream[12:],  # an unknown version of JFIF
    ],
)
def test_a_cameras_quirk_changes_no_pixel(tmp_path, field, quirk):
    (tmp_path / "clean.jpg").write_bytes(stream := jpeg(field))
    (tmp_path / "a.jpg").write_bytes(quirk(stream))
    assert_shows(tmp_path / "a.jpg", np.asarray(Image.open(tmp_path / "clean.jpg")), tolerance=0)


def test_a_zeroed_end_is_not_taken_for_padding(tmp_path, screener, field):
    stream = jpeg(field)
    (tmp_path / "a.jpg").write_bytes(stream[:-30000] + bytes(29998) + stream[-2:])
    with pytest.raises(SlideError, match="damaged"):
        screener.detect(tmp_path / "a.jpg", mpp=0.5)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_and_undone_for_qupath(tmp_path, field, suffix, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(field).save(path := tmp_path / f"a{suffix}", exif=exif, quality=95)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert_shows(path, upright, tolerance=0.5)
    with Slide(path) as slide:
        x0, y0, x1, y1 = slide.image.frame.to_qupath(np.array([100, 200, 160, 290])).astype(int)
    assert field[y0:y1, x0:x1].mean() == pytest.approx(upright[200:290, 100:160].mean(), abs=0.7)


@pytest.mark.parametrize(
    "reduce", [lambda p: padded(halved(p)), lambda p: np.roll(halved(p), 20, 1), halved]
)
@pytest.mark.parametrize("layout", [APERIO, SCALED | {"subfiletype": 1}, SCALED])
def test_a_reduced_level_is_used_only_where_its_place_is_certain(tmp_path, field, reduce, layout):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(field, **TILED, **layout | {"subfiletype": 0})
        tiff.write(reduce(field) ^ 1, **TILED, **layout)
    expected = halved(field) ^ (reduce is halved)
    assert_shows(tmp_path / "a.tif", expected, 2, tolerance=0, area=1)


@pytest.mark.parametrize("loss", ["no bytes", "no place", "damaged", "black", "white"])
def test_a_tile_that_a_reduced_level_lacks_comes_from_level_0(tmp_path, field, loss):
    half = halved(field)
    if loss in ("black", "white"):
        half[128:256, 128:256] = 255 * (loss == "white")
    with tifffile.TiffWriter(path := tmp_path / "a.svs") as tiff:
        for pixels in (field, half):
            tiff.write(pixels, compression="zlib", **TILED, **APERIO)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        changes = {"no bytes": {325: 0}, "no place": {324: 0, 325: 0}, "damaged": {325: 30}}
        for code, value in changes.get(loss, {}).items():
            tag = tiff.pages[1].tags[code]
            tag.overwrite([*tag.value[:4], value, *tag.value[5:]])
    assert_shows(path, halved(field), 2, tolerance=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"PhotometricInterpretation": "YBR_FULL"},
        {"PhotometricInterpretation": "RGB"},
        {"sparse": True},
        {"fragments": 2},
        {"fragments": 3},
        *({"syntax": syntax} for syntax in scanners.DICOM_CODECS),
    ],
)
def test_dicom_layouts(tmp_path, field, options):
    assert_shows(write_dicom(tmp_path / "a.dcm", [field], **options), field)


@pytest.mark.parametrize("spacing", [1.0, 0.5 * 768 / 512])
def test_a_dicom_series_is_one_slide_and_padding_moves_nothing(tmp_path, field, spacing):
    write_dicom(tmp_path / "1", [field[:99, :99]], ImageType=["ORIGINAL", "PRIMARY", "LABEL"])
    write_dicom(tmp_path / "2", [padded(padded(halved(field)), 256)], spacing)
    write_dicom(tmp_path / "1.2.840.3", [padded(field)])
    assert_shows(tmp_path / "1", halved(field), 2)
    run("detect", *tmp_path.iterdir(), "-o", tmp_path / "out")
    assert len(worklist(tmp_path / "out")) == 1


def test_a_dicom_label_alone_or_a_cut_file_is_refused(tmp_path, field):
    label = write_dicom(tmp_path / "a.dcm", [field], ImageType=["ORIGINAL", "PRIMARY", "LABEL"])
    with pytest.raises(SlideError, match="only a label"):
        Slide(label)
    scan = write_dicom(tmp_path / "b.dcm", [field])
    scan.write_bytes(scan.read_bytes()[:-200])
    with pytest.raises(SlideError, match=r"b\.dcm ends early"):
        Slide(label)


def test_a_dicom_concatenation_is_joined_and_a_lost_part_is_unread(tmp_path, field, screener):
    for name, start in (("a.dcm", 0), ("b.dcm", 15)):
        part = {"ConcatenationUID": "1.2.4", "ConcatenationFrameOffsetNumber": start}
        write_dicom(tmp_path / name, [field], frames=slice(start, start + 15), **part)
    assert_shows(tmp_path / "a.dcm", field)
    (tmp_path / "b.dcm").unlink()
    assert "unread" in screener.detect(tmp_path / "a.dcm").quality.codes


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("group", ["", "0"])
def test_ome_zarr(tmp_path, field, version, group):
    path = scanners.write_zarr(tmp_path / "in/a.ome.zarr", [field], version, group)
    assert_shows(path, field, tolerance=0)
    assert_shows(path, halved(field), 2, tolerance=0)
    run("detect", tmp_path / "in", "-o", tmp_path / "out")
    assert summary(tmp_path / "out/a.ome.zarr")["source"]["mpp"] == [0.5, 0.5]


def test_a_damaged_or_pickled_zarr(tmp_path, field, screener):
    path = scanners.write_zarr(tmp_path / "a.zarr", [field])
    (path / "0/0.1.0.1.1").write_bytes(b"junk")
    (path / "0/0.2.0.0.0").unlink()
    assert screener.detect(path).quality.unread_mm2 == pytest.approx(2 * 0.128**2)
    described = path / "0/.zarray"
    described.write_text(described.read_text().replace("null", '[{"id": "pickle"}]'))
    with pytest.raises(SlideError, match="pickle"):
        Slide(path)


def test_czi_in_jpeg_xr(tmp_path, field):
    content = bytearray(write_czi(tmp_path / "a.czi", {(70, 30): [field]}).read_bytes())
    # Zeiss marks its streams as BGR, which changes only the order in which they are decoded.
    stream = imagecodecs.jpegxr_encode(field).replace(b"\x8d\xc9\x0d", b"\x8d\xc9\x0c", 1)
    data = content.index(field[..., ::-1].tobytes())
    content[data : data + len(stream)] = stream
    block = content.index(b"ZISRAWSUBBLOCK") + 32
    struct.pack_into("<q", content, block + 8, len(stream))
    for entry in (block + 16, content.index(b"ZISRAWDIRECTORY") + 160):
        struct.pack_into("<i", content, entry + 18, 4)
    (tmp_path / "a.czi").write_bytes(content)
    assert_shows(tmp_path / "a.czi", field)


def test_isyntax_through_a_stand_in_for_its_library(tmp_path, field, monkeypatch):
    """No library writes iSyntax, so this shows our use of the reader and no more."""
    isyntax = pytest.importorskip("isyntax")
    rgba = cv2.cvtColor(padded(field), cv2.COLOR_RGB2RGBA)
    file = types.SimpleNamespace(dimensions=(700, 600), tile_width=128, tile_height=128)
    file.mpp_x, file.mpp_y, file.close = 0.5, 0.5, lambda: None
    threads = set()

    def read_region(x, y, width, height):
        threads.add(threading.current_thread())
        return rgba[y : y + height, x : x + width]

    file.read_region = read_region
    (path := tmp_path / "a.isyntax").write_bytes(b"<DataObject>")
    assert "Copy it again" in run("detect", path, "-o", tmp_path / "out", expect=1)
    monkeypatch.setattr(isyntax.ISyntax, "open", lambda path: (read_region(0, 0, 1, 1), file)[1])
    assert_shows(path, field, tolerance=0)
    cervscan.detect(path)
    assert len(threads) == 1
    file.mpp_x = file.mpp_y = 1.0
    with pytest.raises(SlideError, match="does not state its µm/px"):
        cervscan.detect(path)
    monkeypatch.delitem(sys.modules, "cervscan.slides.isyntax")
    monkeypatch.setitem(sys.modules, "isyntax", None)
    with pytest.raises(SlideError, match="`isyntax` extra"):
        Slide(path)
