"""A lab's cut-off, and the marks that it gives in the worklist."""

from dataclasses import replace

import pytest
from helpers import run, worklist
from msgspec.structs import replace as updated
from stations import Reviewer, station

import cervscan
from cervscan.model.files import bundled_model
from cervscan.results.cut_offs import CutOff, CutOffs


@pytest.fixture(autouse=True)
def fresh_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))


def marks(folder):
    return {name: row.get("triage") for name, row in worklist(folder).items()}


def test_a_saved_cut_off_marks_its_models_worklists(results, slide, tmp_path, monkeypatch):
    run("cut-off", 100, "--qc=0", "--results", results)
    assert marks(results) == {
        "<i>urgent #1.tiff": "review first",  # it is unreliable
        "C27-0103.tiff": "",
        "calm.tiff": "",
        "broken.svs": "review first",
    }
    with station(results) as (link, _):
        reviewer = Reviewer(link)
        links = reviewer.links()
        following = reviewer.get(f"{links['<i>urgent #1.tiff']}/next").headers["location"]
        assert following == links["broken.svs"] and "Review first 2" in reviewer.get("/").text

    run("cut-off", worklist(results)["C27-0103.tiff"]["priority"], "--qc=100", "--results", results)
    assert list(marks(results).values())[1:3] == ["review first", "quality control"]
    cervscan.detect(slide, engine="torch", output=tmp_path / "new")
    assert marks(tmp_path / "new")["smear.tiff"]

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    cervscan.detect(slide, output=results)
    assert marks(results)["calm.tiff"] == "quality control"
    run("cut-off", "--remove", "--results", results)
    assert set(marks(results).values()) == {None}
    other = ["--model", bundled_model("half"), "--results", results]
    assert "another model" in run("cut-off", 5, *other, expect=2)


def test_the_draw_for_quality_control_is_fair_and_seeded(screened):
    (calm,) = (each.summary for each in cervscan.load(screened) if each.slide == "calm.tiff")
    slides = [updated(calm, source=replace(calm.source, fingerprint=str(k))) for k in range(5000)]

    def drawn(seed, some=slides):
        return CutOffs({calm.model.sha256: CutOff(50, 0.1, seed)}).marks(some)

    assert drawn(0).count("quality control") == pytest.approx(500, abs=3 * 21)
    assert drawn(0)[100:] == drawn(0, slides[100:]) != drawn(1)[100:]
