from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from helpers import feature, misses_px, write_features
from hypothesis import given
from hypothesis import strategies as st
from mosaic import read_fields, write_mosaic
from score import score
from trust import shifts

import cervscan
from cervscan.model.info import ModelInfo
from cervscan.screening.detections import Detections
from cervscan.screening.patches import is_bare_glass
from cervscan.screening.priority import grade_weights
from cervscan.screening.priority import priority as rank
from cervscan.slides.pixels import shrink
from cervscan.slides.synthetic import draw_smear, write_slide


@pytest.fixture
def detect(screener, tmp_path):
    def screen(pixels, **options):
        write_slide(tmp_path / "a.tiff", pixels)
        return screener.detect(tmp_path / "a.tiff", **options)

    return screen


def test_drawn_abnormal_cells_come_first(screener, slide, smear):
    _, nuclei, abnormal = smear
    cells = screener.detect(slide).detections
    assert misses_px(nuclei[abnormal], cells.boxes_level0[: abnormal.sum()]).max() < 5


def test_the_bundled_model_beats_yolo11n(data, screener, tmp_path):
    truth = write_mosaic(tmp_path / "val.svs", read_fields(data / "cric/val"))
    screener.detect(tmp_path / "val.svs", all_cells=True, output=tmp_path / "out")
    figures = score(truth, tmp_path / "out/val.svs/detections.csv", 0.5)
    assert figures["AP50"] > 35.3 + 5 and figures["abnormal_AP50"] > 59.9 + 2  # see the model card


def test_real_cells_are_found_once_wherever_the_seams_fall(data, screener, tmp_path):
    for total, again, twice in shifts(
        screener, read_fields(data / "cric/val"), tmp_path, [(291, 133)]
    ):
        assert total > 300 and again >= 0.99 * total and twice == 0


@given(st.integers(0, 639), st.integers(0, 639), st.integers(150, 245))
def test_one_pale_cell_keeps_a_window_of_poor_glass(x, y, light):
    rng = np.random.default_rng(light)
    glass = np.linspace(0.92, 1, 640)[:, None, None] * light + rng.integers(-4, 5, (640, 640, 3))
    cell = cv2.circle(np.ones((640, 640, 3)), (x, y), 20, (0.98, 0.97, 0.98), -1)
    cv2.circle(cell, (x, y), 7, (0.92, 0.9, 0.94), -1)
    assert is_bare_glass(shrink(glass.astype(np.uint8), 80, 80))
    assert not is_bare_glass(shrink((glass * cell).astype(np.uint8), 80, 80))


@pytest.mark.parametrize("at", [(2, 3), (1997, 1298), (608, 608)])
def test_glass_is_skipped_but_never_a_lone_cell(detect, at):
    pixels = cv2.circle(np.full((1301, 2000, 3), 235, np.uint8), at, 7, (205, 195, 215), -1)
    scan = detect(pixels).scan
    holds_it = ((scan.corners <= at) & (at < scan.corners + 640)).all(1)
    np.testing.assert_array_equal(scan.screened, holds_it)


def test_listing_options_change_no_verdict(screener, slide):
    results = [screener.detect(slide, **o) for o in ({}, {"all_cells": True}, {"threshold": 0.999})]
    assert len({(r.priority, r.quality, r.status) for r in results}) == 1
    assert len(results[1].detections) > len(results[0].detections) > len(results[2].detections)


def test_a_cell_that_is_abnormal_in_sum_is_listed_as_abnormal(screener):
    scores = np.array([[0.4, 0, 0, 0.29, 0.31, 0], [0.6, 0.05, 0, 0, 0, 0]])
    found = Detections.from_scores(
        np.zeros((2, 4)), scores, np.zeros(2), replace(screener.engine.info, threshold=0.1)
    )
    assert list(found.classes) == ["HSIL", "NILM"] and list(found.abnormality) == [0.6, 0.05]


def test_cellularity_is_judged_by_preparation(detect):
    pixels, nuclei, _ = draw_smear(7424, 3)
    result = detect(pixels, preparation="conventional")
    assert result.quality.cell_count == pytest.approx(len(nuclei), rel=0.03)
    assert 5000 < len(nuclei) < 8000 and "needs 8,000" in result.reason
    assert result.status == "unreliable" and len(result.detections) >= 3
    assert detect(pixels).status == "screened"


def test_a_single_field_is_not_judged_for_cellularity(screener, slide):
    result = screener.detect(slide)
    assert (result.status, result.reason) == ("screened", "a single field: cellularity not judged")


def test_a_model_with_no_normal_class_does_not_count(slide):
    screener = cervscan.Screener(device="cpu")
    screener.engine.info = replace(screener.engine.info, normal_classes=())
    result = screener.detect(slide)
    assert result.quality.cell_count is None and "cannot be estimated" in result.reason


def test_several_channels_are_refused(screener, tmp_path):
    tifffile.imwrite(
        tmp_path / "a.ome.tif",
        np.ones((5, 64, 64), np.uint8),
        metadata={"axes": "CYX"},
        photometric="minisblack",
    )
    with pytest.raises(cervscan.SlideError, match="several channels"):
        screener.detect(tmp_path / "a.ome.tif", mpp=0.5)


def test_only_the_region_is_screened(screener, slide, smear, tmp_path):
    write_features(
        tmp_path / "r.geojson",
        [feature("", (0, 0, 500, 500)), feature("Ignore*", (0, 0, 500, 250))],
    )
    result = screener.detect(slide, region=tmp_path / "r.geojson", all_cells=True)
    boxes = result.detections.boxes_level0
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    inside = smear[1][((smear[1] > (0, 255)) & (smear[1] < 495)).all(1)]
    assert len(result.scan.corners) == 1 and "region" in result.reason
    assert x.max() <= 500 and 250 <= y.min() < y.max() <= 500 and misses_px(inside, boxes).max() < 5


def cells(count, **scores):
    return np.tile(
        [scores.get(k, 0.0) for k in ("nilm", "ascus", "lsil", "asch", "hsil", "scc")], (count, 1)
    )


def test_three_high_grade_cells_outrank_many_lesser_ones(screener):
    def priority(scores, info):
        count = len(scores)
        return rank(
            Detections.from_scores(np.zeros((count, 4)), scores, np.zeros(count), info), info
        )

    info, normal = screener.engine.info, cells(50_000, nilm=0.9, ascus=0.05)
    urgent = priority(np.vstack([normal, cells(3, hsil=0.6, asch=0.2)]), info)
    for lesser in (cells(100, ascus=0.6), cells(5000, ascus=0.95), cells(1, hsil=0.85)):
        assert urgent > priority(np.vstack([normal, lesser]), info)
    assert urgent == priority(np.vstack([normal[:500], cells(3, hsil=0.6, asch=0.2)]), info)


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("Adenocarcinoma", 1),
        ("Endometrial adenocarcinoma", 1),
        ("AIS", 1),
        ("Endocervical adenocarcinoma in situ", 1),
        ("Other malignant neoplasm", 1),
        ("HSIL with features suspicious for invasion", 1),
        ("AGC, favor neoplastic", 0.9),
        ("Atypical endocervical cells", 0.8),
        ("Koilocyte (LSIL)", 0.5),
        ("Candida", 0.3),
        ("Reactive, with no evidence of malignancy", 0.3),
        ("Endometrial cells", 0.3),
    ],
)
def test_every_bethesda_category_has_its_weight(screener, name, weight):
    info = ModelInfo(
        ("NILM", name, "ASC-US"), ("NILM",), 0.5, 30, 0.5, screener.engine.info.architecture
    )
    assert grade_weights(info).tolist() == [0, weight, 0.3]


def test_a_cell_is_recognised_by_where_it_is(screener, slide):
    first = screener.detect(slide, all_cells=True).detections
    first = first[first.objectness > 0.5]
    second = cervscan.detect(slide, engine="torch", all_cells=True).detections
    found = second.locate(
        np.vstack([first.boxes_level0, [(0, 0, 9, 9)], first.boxes_level0[:1] + 1])
    )
    assert found[-2] == -1 and found[0] != found[-1]  # no cell is matched twice
    assert np.abs(second.boxes_level0[found[1:-2]] - first.boxes_level0[1:]).max() < 3
