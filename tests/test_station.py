"""What the review station shows and keeps, seen through HTTP."""

import json
import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import simplejpeg
import tifffile
from helpers import feature, rows, run, wait_for
from stations import Reviewer, station

import cervscan
from cervscan.slides.synthetic import draw_smear, write_slide

URGENT, FEW = "<i>urgent #1.tiff", "C27-0103.tiff"
RELEASED = Path(__file__).parent / "released"


def logged(folder, table):
    with closing(sqlite3.connect(folder / "reviews.sqlite")) as database:
        database.row_factory = sqlite3.Row
        return list(map(dict, database.execute(f"SELECT * FROM {table}")))


@pytest.mark.parametrize("show", ["evidence", "class"])
def test_the_galleries_reach_every_listed_cell_once(results, show):
    with station(results) as (link, _):
        slide, start, shown = Reviewer(link).open(URGENT), 0, []
        while start is not None:
            page = slide.get("gallery", show=show, start=start).json()
            tiles = [tile for heading, tile in page["tiles"] if "Below" not in heading]
            shown += re.findall(r'id"?[=:] ?"([0-9a-f-]{36})"', "".join(tiles))
            start = page["next"]
    listed = [row["id"] for row in rows(results / URGENT / "detections.csv")]
    assert len(listed) > 60 and sorted(shown) == sorted(listed)


def test_tiles_show_the_scan_in_each_plane_and_never_its_label(tmp_path, smear):
    planes = np.stack([smear[0], smear[0][::-1]])
    with tifffile.TiffWriter(tmp_path / "z.ome.tif") as tiff:
        tiff.write(planes, tile=(256, 256), metadata={"axes": "ZYXS"})
        tiff.write(np.zeros((512, 512, 3), np.uint8), metadata={"Name": "label"})
    cervscan.detect(tmp_path / "z.ome.tif", mpp=0.5, output=tmp_path / "out")
    with station(tmp_path / "out") as (link, _):
        slide = Reviewer(link).open("z.ome.tif")

        def tile(place):
            return simplejpeg.decode_jpeg(slide.get(f"tile/{place}").content).astype(float)

        for plane, pixels in enumerate(planes):
            assert np.abs(tile(f"{plane}/0/2/1") - pixels[256:512, 512:768]).mean() < 3
            quarter = pixels.reshape(256, 4, 256, 4, 3).mean((1, 3))
            assert np.abs(tile(f"{plane}/2/0/0") - quarter).mean() < 4
        assert all(tile(f"{z}/{level}/0/0").mean() > 150 for z in (0, 9) for level in range(14))
        assert slide.get("tile/0/0/4/0").status_code == 204


def test_nothing_acknowledged_is_lost_when_the_station_is_killed(results):
    acknowledged = []

    def work(number):
        with suppress(httpx.TransportError):
            slide = Reviewer(link, f"R{number}").open(URGENT)
            for cell in slide.listed[number::3]:
                slide.decide([cell], "LSIL").raise_for_status()
                acknowledged.append(cell[0])

    with station(results) as (link, process), ThreadPoolExecutor(3) as pool:
        working = pool.map(work, range(3))
        wait_for(lambda: len(acknowledged) >= 12)
        process.kill()
        list(working)
    with station(results) as (link, _):
        assert set(acknowledged) <= Reviewer(link).open(URGENT).decisions().keys()


def test_the_log_only_grows_and_says_who_when_and_what_the_model_thought(results):
    with station(results) as (link, _):
        slide = Reviewer(link, "Åsa Öberg").open(FEW)
        for name in ("SCC", "NILM", None):
            slide.decide(slide.listed[:1], name)
        assert slide.decisions() == {}
    entries, cells = logged(results, "decisions"), rows(results / FEW / "detections.csv")
    cell = next(row for row in cells if row["id"] == slide.listed[0][0])
    assert [entry["name"] for entry in entries] == ["SCC", "NILM", None]
    assert {(e["reviewer"], e["model_class"], e["model_abnormality"]) for e in entries} == {
        ("Åsa Öberg", cell["class"], float(cell["abnormality"]))
    }
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}[+-][\d:]{5}", entries[0]["at"])
    with closing(sqlite3.connect(results / "reviews.sqlite")) as database:
        with pytest.raises(sqlite3.IntegrityError, match="only grows"):
            database.execute("DELETE FROM decisions")
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        database.executescript("PRAGMA user_version = 2")
    assert "Upgrade cervscan" in run("review", results, expect=1)


def test_a_slide_goes_from_pending_to_a_settled_conclusion(results):
    def conclusion():
        (row,) = rows(results / "conclusions.csv")
        return row["category"], row["state"], row["sign_outs"]

    with station(results) as (link, _):
        ada, ben = Reviewer(link, "Ada"), Reviewer(link, "Ben")
        assert set(ada.states().values()) == {"pending"}
        hers = ada.open(FEW)
        assert ben.states()[FEW] == "in-review"
        assert hers.sign("HSIL", adequacy="Unsatisfactory").status_code == 400
        hers.sign("HSIL", comment="=1+1")
        (row,) = rows(results / "conclusions.csv")
        assert (row["slide"], row["comment"], row["HPV"]) == (FEW, "'=1+1", "<b>16</b>")
        assert ben.states()[FEW] == "signed"
        his = ben.open(FEW)
        his.sign("NILM")
        assert ben.states()[FEW] == "disagreement"
        assert conclusion() == ("HSIL", "disagreement", "2")
        assert his.sign("LSIL", settles=1).status_code == 400  # it has not seen the second
        his.sign("LSIL", settles=2)
        assert conclusion() == ("LSIL", "signed", "3")
        ada.open("broken.svs").sign("")
        assert rows(results / "conclusions.csv")[1]["adequacy"] == "Unsatisfactory"


def test_two_reviewers_are_never_led_to_one_slide(results):
    with station(results) as (link, _):
        reviewers = [Reviewer(link, name) for name in "ABCDE"]
        links = list(reviewers[0].links().values())
        assert [each.get("/next").headers["location"] for each in reviewers] == [*links, "/#back"]


def test_decisions_stay_on_their_cells_through_another_engine_and_a_move(tmp_path):
    write_slide(path := tmp_path / "a.tiff", draw_smear(1024, 20)[0])
    cervscan.detect(path, output=(out := tmp_path / "out"))
    with station(out) as (link, _):
        reviewer = Reviewer(link, "Ada")
        before = reviewer.open("a.tiff")
        before.decide(before.listed[:12], "LSIL")
        before.sign("LSIL")
        path = path.rename(tmp_path / "b.tiff")
        moved = reviewer.open("a.tiff")
        identity, _, box = moved.listed[0]
        picture = moved.get("picture", id=identity, box=",".join(map(str, box)))
        assert "has moved" in moved.text and simplejpeg.is_jpeg(picture.content)

        cervscan.detect(path, engine="torch", output=out)
        assert before.decide(before.listed[:1], "SCC").status_code == 409
        after = reviewer.open(wait_for(lambda: [n for n in reviewer.links() if "b" in n])[0])
        boxes = {identity: box for identity, _, box in after.listed}
        decided = np.array([boxes[identity] for identity in after.decisions()])
        assert after.decisions().keys() != {cell[0] for cell in before.listed[:12]}
        for _, _, box in before.listed[:12]:
            assert np.abs(decided - box).max(1).min() < 4
        after.decide([(k, "", boxes[k]) for k in after.decisions()], "HSIL")
        assert list(after.decisions().values()) == ["HSIL"] * 12
        assert list(reviewer.states().values()) == ["signed"]


def test_a_released_folder_is_reviewed_and_its_exported_decisions_are_imported(tmp_path):
    shutil.copytree(RELEASED / "0.2.0/results", out := tmp_path / "out")
    cells = json.loads((out / "a.tiff/detections.geojson").read_text())["features"]
    box = np.array(cells[0]["geometry"]["coordinates"][0])[[0, 2]].ravel()
    repeat = feature("HSIL", box + 1) | {"id": "0" * 32}  # decided again after another run
    exported = {"features": [feature("NILM", box) | {"id": cells[0]["id"]}, repeat]}
    with station(out) as (link, _):
        reviewer = Reviewer(link)
        assert "1 decisions added" in reviewer.post("/import", json=exported).text
        assert "already decided" in reviewer.post("/import", json=exported).text
        assert reviewer.open("a.tiff").decisions() == {cells[0]["id"]: "HSIL"}
        for bad in ("junk", "[]", '{"features": []}', json.dumps({"features": [repeat]})):
            answer = reviewer.post("/import?name=x.geojson", content=bad)
            assert answer.status_code == 400 and answer.text.startswith("x.geojson")


def test_a_stored_log_of_format_1_opens(tmp_path):
    shutil.copytree(RELEASED / "0.2.0/results", out := tmp_path / "out")
    with closing(sqlite3.connect(out / "reviews.sqlite")) as database:
        database.executescript((RELEASED / "reviews-1.sql").read_text())
    with station(out) as (link, _):
        assert list(Reviewer(link).open("a.tiff").decisions().values()) == ["LSIL"]
    assert [row["category"] for row in rows(out / "conclusions.csv")] == ["LSIL"]
