import json
import shutil
import subprocess
import sys
import uuid

import numpy as np
import pytest
import shapely
from helpers import rows, run, summary, worklist
from hypothesis import given
from hypothesis import strategies as st

from cervscan.model.files import bundled_model
from cervscan.screening.detections import cell_id


def test_every_output_tells_the_same_story(slide, screener, tmp_path):
    printed = run("detect", slide, "-o", tmp_path, "--device", "cpu", "--all-cells")
    result, folder = screener.detect(slide, all_cells=True), tmp_path / slide.name
    table, features = (
        rows(folder / "detections.csv"),
        json.loads((folder / "detections.geojson").read_text())["features"],
    )
    assert "ONNX Runtime on cpu" in printed and len(table) > 50
    assert [row["id"] for row in table] == [f["id"] for f in features] == result.ids()
    assert len({uuid.UUID(row["id"]) for row in table}) == len(table)
    abnormality = [float(row["abnormality"]) for row in table]
    assert (
        abnormality == sorted(abnormality, reverse=True) == result.detections.abnormality.tolist()
    )
    for row, each, box in zip(table, features, result.detections.boxes_level0, strict=True):
        shape, properties = shapely.geometry.shape(each["geometry"]), each["properties"]
        assert shape.is_valid and shape.bounds == tuple(box)
        assert shape.bounds == tuple(float(row[k]) for k in ("x_min", "y_min", "x_max", "y_max"))
        assert (
            properties["objectType"] == "detection"
            and len(properties["classification"]["color"]) == 3
        )
        assert properties["classification"]["name"] == row["class"]
        assert properties["measurements"] == {
            k: float(v) for k, v in row.items() if k.startswith(("abn", "score"))
        }
    assert summary(folder)["counts"] == result.counts
    assert float(worklist(tmp_path)[slide.name]["priority"]) == result.priority


def test_boxes_are_in_qupaths_frame(data, screener, tmp_path):
    import openslide

    path = data / "slides/made/offset.scn"
    openslide.OpenSlide(path).read_region((1000, 600), 0, (1024, 768)).save(tmp_path / "crop.png")
    whole, crop = (
        screener.detect(p, mpp=0.5, all_cells=True) for p in (path, tmp_path / "crop.png")
    )
    assert whole.origin == (1000, 600) and len(whole.detections) > 10
    np.testing.assert_array_equal(whole.detections.boxes_level0, crop.detections.boxes_level0)


def test_names_stay_text(slide, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("=1+1.tiff", "<b>宫颈 #1.tiff"):
        shutil.copy(slide, tmp_path / "in" / name)
    run("detect", tmp_path / "in", "-o", tmp_path / "out")
    assert {row["slide"] for row in worklist(tmp_path / "out").values()} == {
        "'=1+1.tiff",
        "<b>宫颈 #1.tiff",
    }
    assert (tmp_path / "out/worklist.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert not any("<b>宫" in page.read_text() for page in (tmp_path / "out").rglob("*.html"))


def test_info(slide):
    assert "Will use" in run("info")
    assert "1024 × 1024 px" in run("info", slide)
    assert "NILM (normal), ASC-US, LSIL, ASC-H, HSIL, SCC" in run("info", bundled_model("int8"))


@pytest.mark.parametrize(
    "option", ["--mpp=nan", "--mpp=0", "--threshold=2", "--device=gpu", "--engine=x"]
)
def test_usage_errors(slide, option):
    assert option.split("=")[0] in run("detect", slide, option, expect=2)


def test_a_bad_model_fails_before_anything_is_written(slide, tmp_path):
    assert "not a whole cervscan model" in run(
        "detect", slide, "--model", slide, "-o", tmp_path / "out", expect=1
    )
    assert not (tmp_path / "out").exists()


def test_help_loads_no_heavy_library():
    script = "import sys, cervscan.cli.main; print({'numpy', 'rich', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"set()"


@given(st.text(), st.lists(st.floats(0, 1e6), min_size=4, max_size=4))
def test_a_cells_id_is_the_uuid_that_earlier_releases_gave(fingerprint, box):
    namespace = uuid.UUID("7d1f4b0e-52c3-4a8e-9b57-0c6a3e91d2f4")
    assert cell_id(fingerprint, box) == str(uuid.uuid5(namespace, f"{fingerprint}{box}"))


def test_the_demo_finds_what_it_drew(tmp_path):
    assert "synthetic" in run("demo", "-o", tmp_path)
    row = worklist(tmp_path)["synthetic.tiff"]
    assert row["status"] == "screened" and int(row["abnormal_cells"]) >= 24
