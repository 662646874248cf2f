"""Working days at the review station, in real browsers."""

import json
import sqlite3
from contextlib import closing

import pytest
from helpers import rows
from stations import Reviewer, station

PICTURE_IS_THERE = "document.querySelector('.cell.current img')?.naturalWidth > 0"


def decide(page, action):
    """Do something to the selected cell, and wait until the page shows that it is saved."""
    page.wait_for_selector(".cell.current")
    page.wait_for_function(f"() => {PICTURE_IS_THERE}")
    before = page.inner_text("#tally")
    action()
    page.wait_for_function("before => one('#tally').textContent !== before", arg=before)


@pytest.fixture
def link(results, page):
    with station(results) as (link, _):
        page.goto(link)
        yield link


def test_a_day_by_keyboard(page, link, results):
    page.click("text=Start reviewing")
    for category in ("HSIL", "LSIL", "NILM", ""):
        name = page.wait_for_selector("h1:has(.status)").inner_text()
        for key in {"HSIL": "a5xnu", "LSIL": "3"}.get(category, ""):
            decide(page, lambda key=key: page.keyboard.press(key))
        page.wait_for_load_state()
        page.keyboard.press("s")
        page.press(f"[value={'Satisfactory' if category else 'Unsatisfactory'}]", "Space")
        if category:
            page.press(f"[value={category}]", "Space")
        page.focus("textarea")
        page.keyboard.type("x and a")  # these letters decide nothing here
        page.press("#sign-out .primary", "Enter")
        page.locator("h1").filter(has_not_text=name).wait_for()
    page.wait_for_selector("text=Signed 4")
    signed = [(r["slide"], r["category"], r["comment"]) for r in rows(results / "conclusions.csv")]
    assert signed == [
        ("<i>urgent #1.tiff", "HSIL", "x and a"),
        ("C27-0103.tiff", "LSIL", "x and a"),
        ("calm.tiff", "NILM", "x and a"),
        ("broken.svs", "", "x and a"),
    ]
    names = list(dict.fromkeys(Reviewer(link).open("<i>urgent #1.tiff").decisions().values()))
    assert names[-2:] == ["HSIL", "Not a cell"]


def test_a_day_by_mouse(page, link, results, tmp_path):
    page.set_viewport_size({"width": 1920, "height": 1080})
    page.click("a:has-text('urgent')")
    page.select_option("#show", "evidence")
    page.uncheck("#together")
    page.wait_for_function("() => !gallery.loading")
    box = page.locator("[data-key=a]").bounding_box()
    for _ in range(25):  # the gallery scrolls, and the pointer stays where it is
        decide(page, lambda: page.mouse.click(box["x"] + 20, box["y"] + 10))
    assert page.locator(".decided .decision").all_inner_texts() == ["✓"] * 25

    # The viewer is centred on the chosen cell.
    cell = page.locator(".suspects .cell").nth(40)
    cell.click()
    x0, y0, x1, y1 = json.loads(cell.get_attribute("data-box"))
    middle = page.evaluate("[map.getCenter().lng, -map.getCenter().lat]")
    assert middle == pytest.approx([(x0 + x1) / 2, (y0 + y1) / 2], abs=1)
    page.wait_for_selector(".leaflet-tile-loaded")
    amount, unit = page.inner_text("#scale-bar").split()
    bar_px = page.locator("#scale-bar").bounding_box()["width"]
    assert (float(amount), unit) == (pytest.approx(bar_px / 2 * 0.5, abs=0.5), "µm")

    # A cell that the model missed, 60 px of the slide to the right.
    page.click("[data-key=m]")
    view = page.locator("#viewer").bounding_box()
    page.mouse.click(view["x"] + view["width"] / 2 + 120, view["y"] + view["height"] / 2)
    page.wait_for_selector("#marked .current")
    decide(page, lambda: page.select_option("#other", "Trichomonas"))
    page.reload()
    page.wait_for_selector("#marked :text('Trichomonas')")
    (marked,) = [
        each["box"]
        for each in page.evaluate("Object.values(store.decisions)")
        if each["name"] == "Trichomonas"
    ]
    assert marked == pytest.approx(
        [middle[0] + 35, middle[1] - 25, middle[0] + 85, middle[1] + 25], abs=2
    )

    page.click("[data-key=s]")
    page.check("[value=Satisfactory]")
    page.check("[value=NILM]")
    assert "Trichomonas" in page.inner_text("#conflict")
    page.check("[value=LSIL]")
    page.click("#sign-out .primary")
    page.wait_for_selector("h1:has-text('C27-0103')")
    assert "<b>16</b>" in page.inner_text("#case")
    assert rows(results / "conclusions.csv")[0]["category"] == "LSIL"


def test_a_decision_that_was_not_saved_covers_the_page(page, results):
    with station(results) as (link, process):
        page.goto(link)
        page.click("a:text('C27-0103')")
        decide(page, lambda: page.keyboard.press("a"))
        page.wait_for_function(f"() => {PICTURE_IS_THERE}")
        with closing(sqlite3.connect(results / "reviews.sqlite")) as database:
            database.execute(
                "CREATE TRIGGER full BEFORE INSERT ON decisions "
                "BEGIN SELECT RAISE(ABORT, 'disk is full'); END"
            )
        for cause in ("disk is full", "does not answer"):
            page.keyboard.press("a")
            page.wait_for_selector(f"#failure[open]:has-text('NOT saved'):has-text('{cause}')")
            page.click("text=I understand")
            process.kill()
        assert page.locator(".decided").count() == 1
