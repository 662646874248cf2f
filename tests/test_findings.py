"""The first gallery: clusters, crowded groups, grades, and the warning of a model that misfits."""

import json

import cv2
import numpy as np
import pytest
import shapely
import simplejpeg
from helpers import feature, rows, run, summary, write_features
from hypothesis import given
from hypothesis import strategies as st
from stations import station

import cervscan
from cervscan.common.boxes import around, centres
from cervscan.results.stored_gallery import StoredGallery
from cervscan.screening.crowded_groups import CrowdedGroups
from cervscan.screening.detections import BOX_COLUMNS, Detections
from cervscan.screening.findings import select_findings
from cervscan.screening.grades import assign_grades
from cervscan.slides.slide import Slide
from cervscan.slides.synthetic import draw_smear, write_slide

NO_GROUPS = CrowdedGroups(np.empty((0, 4)), np.empty(0), np.empty(0, object))
LSIL, HSIL = 2, 4
GROUP_CENTER, GROUP_RADIUS_PX = (600, 590), 90  # across the seams of four windows


@pytest.fixture(scope="module")
def info(screener):
    return screener.engine.info


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    """Random colours, in which no two positions look alike, but for the uniform bottom rows."""
    colours = np.random.default_rng(0).integers(40, 255, (64, 64, 3), np.uint8)
    colours[-8:] = 200
    write_slide(
        path := tmp_path_factory.mktemp("view") / "a.tiff", colours.repeat(32, 0).repeat(32, 1)
    )
    with Slide(path) as slide:
        yield slide.view(slide.scale(), 0.5)


def make_cells(points, labels, scores, info):
    boxes = around(np.reshape(points, (-1, 2)).astype(float), 50)
    class_scores = np.eye(6)[labels] * np.reshape(scores, (-1, 1))
    return Detections.from_scores(boxes, class_scores, np.zeros(len(boxes), int), info)


def read_boxes(directory, category):
    table = (row for row in rows(directory / "findings.csv") if row["category"] == category)
    return np.array([[row[name] for name in BOX_COLUMNS] for row in table], float).reshape(-1, 4)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """The results of a synthetic smear with one dark group, in which no cell can be graded."""
    directory, pixels = tmp_path_factory.mktemp("crowded"), draw_smear(1280, 0)[0]
    cv2.circle(pixels, GROUP_CENTER, GROUP_RADIUS_PX, (45, 25, 80), -1)
    write_slide(directory / "a.tiff", pixels)
    cervscan.detect(directory / "a.tiff", output=directory / "out", threshold=0.99)
    return directory / "out/a.tiff"


def test_cluster_is_one_finding_in_the_row_of_its_worst_cell(view, info):
    points = [(500, 500), (530, 500), (560, 510), (1200, 300)]
    cells = make_cells(points, [LSIL, HSIL, LSIL, LSIL], [0.9, 0.5, 0.4, 0.3], info)
    cluster, single = select_findings(cells, NO_GROUPS, view, info).findings
    assert (cluster.category, cluster.cell_count, cluster.lead_index) == ("high_grade", 3, 1)
    assert cluster.box_level0.tolist() == [475, 475, 585, 535]
    assert (single.category, single.cell_count, single.score) == ("low_grade", 1, 0.3)


def test_group_with_listed_cells_is_shown_once_and_whole(view, info):
    box = np.array([[300.0, 300, 700, 600]])
    groups = CrowdedGroups(box, np.array([0.5]), shapely.box(*box.T))
    cells = make_cells([(350, 350), (650, 550)], [HSIL, HSIL], [0.9, 0.8], info)
    (finding,) = select_findings(cells, groups, view, info).findings
    assert (finding.category, finding.box_level0.tolist()) == ("high_grade", box[0].tolist())


@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 60))
def test_gallery_fills_30_slots_and_keeps_each_rows_quota(view, info, high, low, crowded):
    points, count = np.argwhere(np.ones((15, 12))) * 130 + 70, high + low
    cells = make_cells(
        points[:count], [HSIL] * high + [LSIL] * low, np.linspace(1, 0.2, count), info
    )
    boxes = around(points[count : count + crowded].astype(float), 80)
    groups = CrowdedGroups(boxes, np.linspace(0.1, 0.9, crowded), shapely.box(*boxes.T))
    gallery = select_findings(cells, groups, view, info)
    assert len(gallery.findings) == min(count + crowded, 30)
    assert list(gallery.totals.values()) == [high, low, crowded]
    for (category, total), quota in zip(gallery.totals.items(), (12, 6, 12), strict=True):
        scores = [finding.score for finding in gallery.findings if finding.category == category]
        assert len(scores) >= min(total, quota) and scores == sorted(scores, reverse=True)


def test_lookalikes_do_not_displace_a_distinct_finding(view, info):
    points = [*(np.argwhere(np.ones((20, 2))) * (90, 90) + (60, 1880)), (500, 500)]
    cells = make_cells(points, [HSIL] * 41, np.linspace(1, 0.2, 41), info)
    assert select_findings(cells, NO_GROUPS, view, info).findings[-1].lead_index == 40


def test_dark_group_across_window_seams_is_one_finding(crowded):
    (box,) = read_boxes(crowded, "crowded_group")
    np.testing.assert_allclose(box, around(np.array(GROUP_CENTER), 2 * GROUP_RADIUS_PX), atol=24)
    assert summary(crowded)["findings"] == {"high_grade": 0, "low_grade": 0, "crowded_group": 1}


def test_dark_group_is_pictured_whole_and_brightened(crowded):
    (finding,) = StoredGallery(crowded / "review.html").findings
    pixels = simplejpeg.decode_jpeg(finding.jpeg)
    assert finding.is_brightened and len(pixels) > 2 * GROUP_RADIUS_PX
    assert pixels[len(pixels) // 2, len(pixels) // 2].mean() > 100


def test_group_outside_the_region_is_no_finding(crowded, tmp_path):
    write_features(region := tmp_path / "r.geojson", [feature("Region*", (0, 0, 400, 400))])
    (result,) = cervscan.detect_many(crowded.parents[1] / "a.tiff", tmp_path / "out", region=region)
    assert not len(read_boxes(result.folder, "crowded_group"))


def test_station_opens_on_a_group_and_does_not_grade_it(crowded, page):
    with station(crowded.parent) as (link, _):
        page.goto(link)
        page.click("text=Start reviewing")
        page.wait_for_selector(".crowded.current:has-text('brightened')")
        page.keyboard.press("5")
        page.wait_for_selector("#hint:has-text('not graded as one cell')")
        assert page.evaluate("store.decisions") == {}
        box = json.loads(page.get_attribute(".crowded", "data-box"))
        assert page.evaluate("box => map.getBounds().contains(span(box))", box)


def test_real_crowded_groups_reach_the_gallery(data, tmp_path):
    cervscan.detect(data / "lbc/val/HSIL_6.tiff", output=tmp_path)
    table = rows(tmp_path / "HSIL_6.tiff/findings.csv")
    boxes = np.array([[row[name] for name in BOX_COLUMNS] for row in table], float)
    for point in ((1195, 915), (1452, 1601)):
        assert (np.abs(centres(boxes) - point) <= (boxes[:, 2:] - boxes[:, :2]) / 2).all(1).any()


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.1, 0, 0, 0.05, 0.8, 0.05], "HSIL"),
        ([0.1, 0, 0.1, 0.3, 0.4, 0.1], "High grade"),
        ([0.1, 0, 0, 0, 0.2, 0], "High grade"),
        ([0.5, 0.2, 0.25, 0, 0.05, 0], "Low grade"),
        ([0.1, 0.2, 0.25, 0.1, 0.3, 0.05], "Abnormal"),
        ([0.99, 0.002, 0.002, 0.002, 0.002, 0.002], "NILM"),
    ],
)
def test_assign_grades_is_as_narrow_as_the_scores_allow(info, scores, expected):
    cells = Detections.from_scores(np.zeros((1, 4)), np.array([scores]), np.zeros(1, int), info)
    assert assign_grades(cells, info) == [expected]


@pytest.mark.parametrize(("abnormal_counts", "warns"), [((40, 40, 0), True), ((40, 0, 0), False)])
def test_detect_warns_when_most_slides_exceed_the_validated_rate(tmp_path, abnormal_counts, warns):
    for seed, count in enumerate(abnormal_counts):
        write_slide(tmp_path / f"{seed}.tiff", draw_smear(2560, count, seed)[0])
    printed = " ".join(run("detect", tmp_path, "-o", tmp_path / "out").split())
    assert (f"adapt it: cervscan train {tmp_path / 'out'} -o adapted" in printed) == warns
    assert ("does not fit this lab" in (tmp_path / "out/index.html").read_text()) == warns
