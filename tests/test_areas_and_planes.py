"""A file of several scanned areas or focal planes loses none of them."""

import cv2
import numpy as np
import pytest
import scanners
import tifffile
from helpers import assert_shows, misses_px, rows, run, summary, worklist, write_czi
from pydicom import uid
from scanners import SCALED, TILED, halved, write_dicom

from cervscan import SlideError
from cervscan.slides.synthetic import draw_smear

OME_SCALE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def write_ome_areas(path, first, second):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(first, metadata=OME_SCALE, **TILED)
        tiff.write(halved(first), metadata=dict.fromkeys(OME_SCALE, 1), **TILED)
        tiff.write(second, metadata=OME_SCALE | {"Name": "relabelled"}, **TILED)
        tiff.write(255 - first, metadata={"Name": "label image"}, **TILED)
        label = np.full((300, 300, 3), 230, np.uint8)
        tiff.write(cv2.putText(label, "A. Patient", (9, 150), 0, 1.6, (20, 20, 20), 5), **TILED)


def write_pages(path, *pages):
    with tifffile.TiffWriter(path) as tiff:
        for page in pages:
            tiff.write(page, **SCALED, **TILED)


AREAS = {
    "a.ome.tif": write_ome_areas,
    "a.tif": lambda path, a, b: write_pages(path, a, halved(a, 4), b),
    "a.scn": lambda path, a, b: scanners.write_scn(path, {(100, 50): a, (1000, 350): b}),
    "a.czi": lambda path, a, b: write_czi(path, {(100, 50): [a], (1000, 350): [b]}),
    "a.zarr": lambda path, *areas: [
        scanners.write_zarr(path, [area], group=str(k)) for k, area in enumerate(areas)
    ],
    "a.dcm": lambda path, a, b: [
        write_dicom(path, [a]),
        write_dicom(path.with_name("b.dcm"), [b], corner=(5, 5, 0)),
    ],
}


@pytest.mark.parametrize("name", AREAS)
def test_every_scanned_area_gets_a_row(tmp_path, name):
    drawn = [draw_smear(768, 3, 1), draw_smear(384, 2, 2)]
    (tmp_path / "in").mkdir()
    AREAS[name](tmp_path / "in" / name, *(pixels for pixels, _, _ in drawn))
    run("detect", tmp_path / "in", "-o", tmp_path / "out")
    listed = sorted(worklist(tmp_path / "out").values(), key=lambda row: row["slide"])
    assert [row["slide"] for row in listed] == [f"{name} - area 1", f"{name} - area 2"]
    for row, (_, nuclei, abnormal) in zip(listed, drawn, strict=True):
        cells = rows(tmp_path / "out" / row["folder"] / "detections.csv")
        boxes = [[cell[key] for key in ("x_min", "y_min", "x_max", "y_max")] for cell in cells]
        assert misses_px(nuclei[abnormal], np.array(boxes, float)).max() < 5
    shift = np.array(summary(tmp_path / "out" / listed[1]["folder"])["source"]["to_qupath"])[:, 2]
    assert shift.tolist() == ([900, 300] if name[2:] in ("scn", "czi") else [0, 0])


def test_a_second_area_with_no_scale_of_its_own_is_not_dropped(tmp_path, field):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(field, metadata=OME_SCALE, **TILED)
        tiff.write(field[::-1][:300, :200], **TILED)
    run("detect", tmp_path / "a.ome.tif", "-o", tmp_path / "out", expect=1)
    assert "--mpp" in worklist(tmp_path / "out")["a.ome.tif - area 2"]["reason"]


def test_pages_of_one_size_are_planes_only_if_they_show_one_place(tmp_path, field, screener):
    write_pages(tmp_path / "stack.tif", cv2.GaussianBlur(field, (0, 0), 4), field)
    assert_shows(tmp_path / "stack.tif", field, tolerance=0.5)
    write_pages(tmp_path / "fields.tif", field, field[::-1])
    assert_shows(tmp_path / "fields.tif", field[::-1], tolerance=0, area=2)
    with pytest.raises(SlideError, match="2 scanned areas"):
        screener.detect(tmp_path / "fields.tif")


def write_dicom_files(path, planes):
    for z, plane in enumerate(planes):
        write_dicom(path.with_stem(f"{-z}") if z else path, [plane], corner=(0, 0, z))


STACKS = {
    "a.ome.tif": lambda path, z: tifffile.imwrite(path, np.stack(z), metadata={"axes": "ZYXS"}),
    "a.svs": lambda path, z: scanners.write_svs(path, z, compression=33003, photometric="rgb"),
    "a.ndpi": scanners.write_ndpi,
    "full.dcm": write_dicom,
    "sparse.dcm": lambda path, z: write_dicom(path, z, sparse=True),
    "files.dcm": write_dicom_files,
    "a.zarr": scanners.write_zarr,
    "a.czi": lambda path, z: write_czi(path, {(0, 0): z}),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_cell_is_judged_in_the_plane_where_it_is_sharp(tmp_path, screener, name):
    pixels, nuclei, abnormal = draw_smear(768, 6)
    near = np.zeros((768, 768, 1), np.uint8)
    for x, y in nuclei[abnormal].astype(int).tolist():
        cv2.circle(near, (x, y), 40, 1, -1)
    blurred = cv2.GaussianBlur(pixels, (0, 0), 5)
    STACKS[name](
        tmp_path / name, [blurred, np.where(near, blurred, pixels), np.where(near, pixels, blurred)]
    )
    write_pages(tmp_path / "sharp.tif", pixels)
    sharp, stack = (
        screener.detect(tmp_path / each, mpp=0.5, all_cells=True) for each in ("sharp.tif", name)
    )
    cells = stack.detections[stack.detections.scores.sum(1) > 0.5]
    assert stack.status == "screened" and stack.priority == pytest.approx(sharp.priority, abs=4)
    assert cells.planes.tolist() == [2] * 6 + [1] * (len(nuclei) - 6)


def test_a_plane_out_of_reach_makes_a_slide_unreliable(tmp_path, screener, field):
    mrxs = scanners.write_mrxs(tmp_path / "a.mrxs", field, planes=3)
    dicom = write_dicom(
        tmp_path / "a.dcm", [field], syntax=uid.JPEGLSLossless, TotalPixelMatrixFocalPlanes=3
    )
    for path in (mrxs, dicom):
        result = screener.detect(path)
        assert result.quality.codes == ("planes",) and "2 of its focal planes" in result.reason
