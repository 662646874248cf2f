"""Takes the manual's pictures: the real pages, on synthetic slides.

PYTHONPATH=benchmarks python docs/pictures/make.py
"""

import shutil
import tempfile
from pathlib import Path

import cv2
from PIL import Image
from playwright.sync_api import sync_playwright
from stations import station

import cervscan
from cervscan.slides.synthetic import draw_smear, write_slide

CASES = {"S-0101": (34, "16", 30), "S-0102": (51, "negative", 0), "S-0103": (29, "other", 2)}
CASES |= {"S-0104": (45, "negative", 0), "S-0105": (38, "18", 0)}


def screen(folder):
    (scans := folder / "scans").mkdir()
    for seed, (name, (_, _, abnormal)) in enumerate(CASES.items()):
        pixels = draw_smear(8192, abnormal, seed)[0]
        if name == "S-0105":
            pixels[:3000] = cv2.GaussianBlur(pixels[:3000], (0, 0), 5)
        write_slide(scans / f"{name}.tiff", pixels)
    rows = (f"{name},{age},{hpv}" for name, (age, hpv, _) in CASES.items())
    (cases := folder / "cases.csv").write_text("\n".join(["Accession,Age,HPV", *rows]))
    cervscan.detect_many(scans, folder / "results", cases=cases)
    return folder / "results"


def save(page, name, **options):
    page.wait_for_timeout(1500)
    page.screenshot(path=(path := Path(__file__).with_name(f"{name}.png")), **options)
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(
        path, optimize=True
    )


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        station(screen(Path(folder))) as (link, _),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.goto(link)
        page.click("text=Reviewer:")
        page.fill("[name=name]", "Ada")
        page.click("text=Continue")
        save(page, "worklist", clip={"x": 0, "y": 0, "width": 1366, "height": 560})
        page.click("text=Start reviewing")
        for key in "aa":
            page.wait_for_timeout(1500)
            page.keyboard.press(key)
        save(page, "slide")
        page.keyboard.press("s")
        save(page, "sign-out", clip=page.locator("#sign-out").bounding_box())


if __name__ == "__main__":
    main()
