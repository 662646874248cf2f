"""The review station under load, on loopback. Run it idle.

    python reviewing.py SCRATCH [THRESHOLD]

The folder has a 5-gigapixel disc and 4,999 synthetic rows, half of them signed out. The reviewers
are simulated, and share the station's cores. The disc is crowded with abnormal cells, and a high
threshold brings its list down to the length of a usual one.
"""

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from speed import disc, peak_mb
from stations import Reviewer, station

import cervscan
from cervscan.results.review_log import ReviewedSlide, ReviewLog, SignOut
from cervscan.slides.synthetic import draw_smear, write_slide

ROWS, REVIEWERS, CELLS, CONNECTIONS = 5000, 10, 12, 6
SECONDS_PER_CELL = 2


def results_folder(scratch, threshold):
    folder, small = scratch / "reviewing", scratch / "small.tiff"
    is_new = not folder.exists()
    (large,) = cervscan.detect_many(disc(scratch, "20mm-40x"), folder, threshold=threshold)
    print(f"{large.summary.listed:,} cells are listed")
    if not is_new:
        return folder
    write_slide(small, draw_smear(512, 2)[0])
    (first,) = cervscan.detect_many(small, folder)
    (log := ReviewLog(folder)).create()
    for k in range(ROWS - 2):
        name, key = f"{k}.tiff", f"{k:064}"
        (folder / name).mkdir()
        for path in first.folder.iterdir():
            if path.name in ("summary.json", ".cervscan-slide"):
                text = path.read_text().replace(small.name, name).replace(first.fingerprint, key)
                (folder / name / path.name).write_text(text)
            else:
                (folder / name / path.name).hardlink_to(path)
        if k % 2:
            entry = SignOut(key, "Satisfactory", "NILM", "", 0, "A", "", "", None, "", None, "{}")
            log.add(ReviewedSlide(key, name, name, name), [entry])
    return folder


def timed(times, name, call, *arguments, **options):
    started, answer = time.perf_counter(), call(*arguments, **options)
    times.setdefault(name, []).append(1000 * (time.perf_counter() - started))
    return answer


def review(link, number, times):
    """Go from cell to cell. Load a screen of tiles for each, as a browser does, and decide it."""
    rng, reviewer = np.random.default_rng(number), Reviewer(link, f"Reviewer {number}")
    time.sleep(2 * number)
    slide = timed(times, "worklist and slide", reviewer.open, "20mm-40x.svs")
    timed(times, "gallery", slide.get, "gallery").raise_for_status()

    def tile(place):
        timed(times, "tile", slide.get, "tile/0/{}/{}/{}".format(*place)).raise_for_status()

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for k in rng.integers(len(slide.listed), size=CELLS):
            cell, level = slide.listed[k], rng.choice([0, 0, 0, 0, 1, 2, 3, 4, 5, 6])
            x, y = (max(int(at) >> level + 8, 1) for at in cell[2][:2])
            list(pool.map(tile, [(level, x + i, y + j) for i in (-1, 0, 1, 2) for j in (-1, 0, 1)]))
            timed(times, "decision", slide.decide, [cell], "LSIL").raise_for_status()
            time.sleep(rng.uniform(0.5, 1.5) * SECONDS_PER_CELL)
    timed(times, "sign-out", slide.sign, "LSIL").raise_for_status()


def main():
    folder = results_folder(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else None)
    started = time.perf_counter()
    with station(folder) as (link, process):
        print(f"The station starts in {time.perf_counter() - started:.1f} s")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            times = {}
            for _ in range(5):
                timed(times, "worklist", page.goto, link)
            print(f"{page.inner_text('h1')} in Chromium: {np.median(times['worklist']):.0f} ms")
        for count in (1, REVIEWERS):
            times = {}
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(review, [link] * count, range(count), [times] * count))
            print(f"{count} at once, {peak_mb(process.pid):.0f} MB. Median and 95th percentile:")
            for name, values in times.items():
                print("  {}: {:.0f} and {:.0f} ms".format(name, *np.quantile(values, [0.5, 0.95])))


if __name__ == "__main__":
    main()
