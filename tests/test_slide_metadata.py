"""What a slide file states about itself is checked against the rest of the file."""

import json
import shutil

import numpy as np
import pydicom
import pytest
import tifffile
from helpers import assert_shows
from pydicom import uid
from scanners import dataset, write_dicom, write_zarr

from cervscan import SlideError
from cervscan.slides.discovery import sort_files
from cervscan.slides.slide import Slide


def read_mpp(path, **options):
    with Slide(path) as slide:
        scale = slide.scale(**options)
    return pytest.approx((scale.x, scale.y), rel=1e-3)


def write_parts(directory, field, numbers, **header):
    for number in numbers:
        part = {"ConcatenationUID": "1.2.9", "InConcatenationNumber": number} | header
        frames = slice(10 * number - 10, 10 * number)
        write_dicom(directory / f"{number}.dcm", [field], sparse=True, frames=frames, **part)
    return directory / f"{numbers[0]}.dcm"


@pytest.mark.parametrize(
    ("numbers", "header", "missing"),
    [((1, 3), {}, 2), ((2, 3), {}, 1), ((1, 2), {"InConcatenationTotalNumber": 3}, 3)],
)
def test_sparse_concatenation_with_a_missing_part_is_refused(
    tmp_path, field, numbers, header, missing
):
    with pytest.raises(SlideError, match=f"part {missing} of its 3 concatenated DICOM parts"):
        Slide(write_parts(tmp_path, field, numbers, **header))


def test_sparse_concatenation_with_every_part_is_joined(tmp_path, field):
    assert_shows(write_parts(tmp_path, field, (1, 2, 3)), field)


@pytest.mark.parametrize("plane_count", [1, 3])
def test_depth_of_each_frame_does_not_multiply_the_planes(tmp_path, field, plane_count):
    planes = [field // (1 + z) for z in range(plane_count)]
    path = write_dicom(tmp_path / "a.dcm", planes, syntax=uid.ExplicitVRLittleEndian, sparse=True)
    instance = pydicom.dcmread(path)
    del instance.TotalPixelMatrixFocalPlanes
    for group in instance.PerFrameFunctionalGroupsSequence:
        position = group.PlanePositionSlideSequence[0]
        tilt = position.ColumnPositionInTotalImagePixelMatrix / 256
        position.ZOffsetInSlideCoordinateSystem = round(
            position.ZOffsetInSlideCoordinateSystem + tilt, 3
        )
    instance.save_as(path)
    with Slide(path) as slide:
        view = slide.view(slide.scale(), 0.5)
        stack = [view.read(0, 0, *view.size, z) for z in range(view.plane_count)]
    np.testing.assert_array_equal(stack, planes)


@pytest.mark.parametrize("volume_mm", [(0.35, 0.3), (0.3, 0.35)])
def test_imaged_volume_corrects_a_stretched_spacing(tmp_path, field, volume_mm):
    measures = dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[0.00058, 0.00043])])
    header = dict(zip(("ImagedVolumeWidth", "ImagedVolumeHeight"), volume_mm, strict=True))
    path = write_dicom(
        tmp_path / "a.dcm", [field], SharedFunctionalGroupsSequence=[measures], **header
    )
    assert read_mpp(path) == (0.5, 0.5)


def write_aperio(path, field, size, tagged_mpp):
    description = f"Aperio Image Library v12\n{size} (256x256) JPEG/RGB Q=85|MPP = 0.25"
    resolution = (
        {"resolution": (1e4 / tagged_mpp,) * 2, "resolutionunit": "centimeter"}
        if tagged_mpp
        else {}
    )
    tifffile.imwrite(
        path, field, tile=(256, 256), description=description, metadata=None, **resolution
    )
    return path


@pytest.mark.parametrize(
    ("size", "tagged_mpp", "expected"),
    [("1400x1200", 0.5, 0.5), ("9000x1200", 0.25, 0.25), ("700x600", None, 0.25)],
    ids=["resized", "cropped", "original"],
)
def test_aperio_description_counts_unless_it_is_stale(tmp_path, field, size, tagged_mpp, expected):
    assert read_mpp(write_aperio(tmp_path / "a.tif", field, size, tagged_mpp)) == (expected,) * 2


@pytest.mark.parametrize(
    "write",
    [
        lambda path, field: write_aperio(path / "a.svs", field, "700x600", 0.5),
        lambda path, field: write_aperio(path / "a.tif", field, "1400x1200", 0.25),
        lambda path, field: write_dicom(
            path / "a.dcm", [field], 0.25, ImagedVolumeWidth=0.35, ImagedVolumeHeight=0.3
        ),
    ],
)
def test_two_stated_scales_need_one_of_them_from_the_user(tmp_path, field, write):
    path = write(tmp_path, field)
    for mpp in (None, 1):
        with pytest.raises(
            SlideError, match=r"two scales, 0\.25 and 0\.5 µm/px\. Give the right one"
        ):
            read_mpp(path, mpp=mpp)
    assert read_mpp(path, mpp=0.5) == (0.5, 0.5)


def test_ome_channels_without_tiff_data_are_colours(tmp_path, field):
    description = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" SizeC="3" SizeT="1" SizeX="700" '
        'SizeY="600" SizeZ="1" Type="uint8"></Pixels></Image></OME>'
    )
    options = {"photometric": "minisblack", "description": description, "metadata": None}
    tifffile.imwrite(tmp_path / "a.ome.tif", np.moveaxis(field, 2, 0), **options)
    assert_shows(tmp_path / "a.ome.tif", field)


def test_zipped_zarr_is_read(tmp_path, field):
    archive = shutil.make_archive(
        tmp_path / "a", "zip", write_zarr(tmp_path / "a.zarr", [field], 3)
    )
    assert_shows(shutil.move(archive, tmp_path / "a.ozx"), field)


def test_zarr_0_6_states_its_axes_and_scale(tmp_path, field):
    metadata = write_zarr(tmp_path / "a.zarr", [field], 3) / "zarr.json"
    content = json.loads(metadata.read_text())
    (pyramid,) = content["attributes"]["ome"]["multiscales"]
    pyramid["coordinateSystems"] = [{"name": "intrinsic", "axes": pyramid.pop("axes")}]
    for level in pyramid["datasets"]:
        sequence = {"type": "sequence", "transformations": level["coordinateTransformations"]}
        level["coordinateTransformations"] = [sequence]
    metadata.write_text(json.dumps(content))
    assert_shows(metadata.parent, field)
    assert read_mpp(metadata.parent) == (0.5, 0.5)


def test_label_image_is_no_slide_even_before_its_scan_arrives(tmp_path):
    labels = ["C2_label.jpg", "C2-Macro.png", "c_Label.ome.zarr", "c_Thumbnail.ome.tif"]
    scans = ["labelled cells.jpg", "c_Baseline.ome.zarr", "label 12.tiff"]
    for name in labels + scans:
        (tmp_path / name).mkdir() if name.endswith(".zarr") else (tmp_path / name).touch()
    slides, others = sort_files(tmp_path / name for name in labels + scans)
    assert ([path.name for path in slides], [path.name for path in others]) == (scans, labels)
