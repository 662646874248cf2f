import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import rows, run

import cervscan
from cervscan.datasets.load import load_dataset
from cervscan.slides.synthetic import draw_smear, write_slide

URGENT = "<i>urgent #1.tiff"


@pytest.fixture
def worklist(page, results):
    page.goto((results / "index.html").as_uri())
    return page


@pytest.fixture
def first_gallery(worklist):
    worklist.click("a:has-text('urgent')")
    worklist.wait_for_selector("#tally:has-text('reviewed')")
    return worklist


@pytest.fixture
def review(first_gallery):
    first_gallery.click("[data-view=cells]")
    return first_gallery


def names(page):
    return page.locator("tbody tr:visible td:first-child").all_inner_texts()


def decisions(page):
    return page.locator("#cells .decision").all_inner_texts()


def test_the_worklist_sorts_searches_and_shows_trouble(worklist):
    page, ranked = worklist, [URGENT, "C27-0103.tiff", "calm.tiff", "broken.svs"]
    assert names(page) == ranked
    assert "1 failed" in page.inner_text(".alert.failed")
    assert "1 unreliable" in page.inner_text(".alert.unreliable")
    assert "validated on" in page.inner_text("header")
    assert "Cases with no slide: 1" in page.inner_text("main")
    page.click("th >> text=Priority")
    assert names(page) == ranked[::-1]
    page.click("[data-show=problem]")
    assert names(page) == ["broken.svs", URGENT]
    page.click("nav [data-show='']")
    page.fill("#search", page.inner_text("tbody tr:last-child .priority"))
    assert names(page) == []  # numbers that the model gave are not searched
    page.fill("#search", "<B>16")
    assert names(page) == ["C27-0103.tiff"]
    page.click("a:text('C27-0103')")
    page.click("text=← Worklist")
    page.wait_for_selector("#end:has-text('1 of 4')")
    assert (page.input_value("#search"), names(page)) == ("<B>16", ["C27-0103.tiff"])


def test_page_opens_on_the_rows_of_findings_csv(first_gallery, results):
    tiles = first_gallery.locator("main .cell:visible").all()
    expected = [row["cell_id"] for row in rows(results / URGENT / "findings.csv")]
    assert [tile.get_attribute("data-id") for tile in tiles] == expected and len(expected) > 20


def test_decision_on_a_finding_shows_in_the_list_of_cells(first_gallery):
    cell_id = first_gallery.get_attribute(".current", "data-id")
    first_gallery.keyboard.press("x")
    first_gallery.click("[data-view=cells]")
    assert first_gallery.get_attribute("#cells .rejected", "data-id") == cell_id


def test_a_page_leads_on_and_keeps_its_name_and_buttons_in_view(review):
    review.locator("#cells .cell").last.click()
    assert review.locator("#enlarged").is_hidden()
    for each in review.locator("header > *, #actions > *").all():
        box = each.bounding_box()
        assert 0 <= box["y"] < 120 and box["x"] + box["width"] <= 1366
    review.click("#next")
    review.wait_for_selector("h1:has-text('C27-0103')")


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # Firefox's driver cannot do it
def test_a_double_click_enlarges_a_cell_and_gives_its_place(review, results):
    assert [review.locator(f"{k} .cell").count() for k in ("#cells", "#normals")] == [60, 8]
    assert review.evaluate("[...document.images].every(image => image.naturalWidth >= 200)")
    cell = review.locator("#cells .cell").nth(3)
    table = {row["id"]: row for row in rows(results / URGENT / "detections.csv")}
    row = table[cell.get_attribute("data-id")]
    cell.dblclick()
    middle = int((float(row["x_min"]) + float(row["x_max"])) / 2 + 0.5)
    assert f"x {middle}," in review.inner_text("#details")
    review.dblclick("[data-key=x]")
    assert list(filter(None, decisions(review))) == ["→ Not a cell"] == decisions(review)[3:4]


def test_a_pointer_that_stays_on_accept_accepts_every_cell(review):
    review.set_viewport_size({"width": 1920, "height": 1080})
    box = review.locator("[data-key=a]").bounding_box()
    for _ in range(60):
        review.mouse.click(box["x"] + 20, box["y"] + 10)
    assert decisions(review) == ["✓"] * 60


def test_no_cell_is_changed_out_of_view_or_after_a_reload(review):
    review.keyboard.type("66", delay=20)
    review.reload()
    review.keyboard.type("ux", delay=20)
    assert decisions(review)[:4] == ["→ SCC", "→ SCC", "→ Not a cell", ""]
    review.evaluate("document.querySelector('main').scrollTop = 9999")
    review.keyboard.press("n")
    assert decisions(review)[3] == "" and "out of view" in review.inner_text("#hint")


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_decisions_survive_a_reload_and_train_the_next_model(review, screened, tmp_path):
    page, cells = review, review.locator("#cells .cell")
    (tmp_path := tmp_path / "data").mkdir()
    for key in ["a", "6", "n", "x", "x", "u"]:
        page.keyboard.press(key)
    page.reload()
    assert decisions(page)[:5] == [
        "✓",
        "→ SCC",
        "→ NILM",
        "→ Not a cell",
        "",
    ]
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(tmp_path / "a.geojson")
    shutil.copy(screened.parent / URGENT, tmp_path / "a.tiff")
    (image,) = load_dataset(tmp_path).images
    assert Counter(image.classes) == Counter(
        [cells.first.get_attribute("data-name"), "SCC", "NILM"]
    )
    assert str(np.round(image.boxes[0], 1).tolist()) == cells.first.get_attribute("data-box")
    assert image.exhaustive_um2 == pytest.approx(25 * 25, rel=0.2)
    assert "Wrote" in run("train", tmp_path, "-o", tmp_path / "run", "--epochs=1", "--crop=128")


def test_decisions_follow_their_cells_to_another_engines_results(page, tmp_path):
    def rejected(engine, keys=""):
        cervscan.detect(tmp_path / "a.tiff", engine=engine, output=tmp_path / "out")
        page.goto((tmp_path / "out/a.tiff/review.html").as_uri())
        page.keyboard.type(keys, delay=20)
        cells = page.locator("#cells .rejected").all()
        return {c.get_attribute("data-id"): json.loads(c.get_attribute("data-box")) for c in cells}

    write_slide(tmp_path / "a.tiff", draw_smear(640, 5)[0])
    before, after = rejected("onnx", "xxx"), rejected("torch")
    assert len(before) == 3 and before.keys() != after.keys()
    np.testing.assert_allclose(sorted(before.values()), sorted(after.values()), atol=3)
    assert "more" not in page.inner_text("#tally")


def test_decisions_made_on_a_released_page_are_still_there(page, tmp_path):
    released = Path(__file__).parent / "released"
    shutil.copytree(released / "0.2.0/results", tmp_path / "out")
    page.goto((tmp_path / "out/a.tiff/review.html").as_uri())
    page.keyboard.type("x")
    run(
        "detect",
        shutil.copy(released / "slides/0.tiff", tmp_path / "a.tiff"),
        "-o",
        tmp_path / "out",
    )
    page.reload()
    assert (
        "Not judged" in page.inner_text("aside") and page.locator("#cells .rejected").count() == 1
    )
