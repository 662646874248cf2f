"""A results folder, used as a lab uses it: nothing that a run or a person made is lost."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import feature, rows, run, summary, worklist, write_features
from PIL import Image

import cervscan
from cervscan.batch.pool import LocalPool
from cervscan.model.files import bundled_model
from cervscan.slides.synthetic import draw_smear, write_slide


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def scan(tmp_path):
    def write(name="in/1.tiff", abnormal=4):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        write_slide(path, draw_smear(512, abnormal)[0])
        return path

    return write


def listed(out, *columns):
    return [tuple(row[name] for name in columns) for row in rows(out / "worklist.csv")]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_two_patients_with_one_path_are_both_kept(scan, out, screener):
    first = screener.detect(scan(), output=out)
    second = screener.detect(scan(abnormal=0), output=out)
    old, new = cervscan.load(out)
    assert (old.priority, new.priority) == (first.priority, second.priority)
    assert "since held another slide" in old.reason and "since" not in new.reason
    assert all(date.startswith("20") for (date,) in listed(out, "screened_at"))
    screener.detect(scan(), output=out)
    assert ["since" in each.reason for each in cervscan.load(out)] == [False, True]


@pytest.mark.filterwarnings("ignore:These slides")
def test_a_region_or_another_model_replaces_nothing(scan, out, screener, tmp_path):
    whole = screener.detect(path := scan(), output=out)
    write_features(tmp_path / "r.geojson", [feature("", (0, 0, 60, 60))])
    run("detect", path, "-o", out, "--region", tmp_path / "r.geojson")
    assert [each.priority for each in cervscan.load(out)] == [whole.priority, 0]
    for threshold in (0.2, 0.3):
        cervscan.detect(path, model=bundled_model(), threshold=threshold, output=out)
    history = cervscan.load(out)[0].history()
    assert [each.threshold for each in history] == [0.2, whole.threshold]
    assert history[1].ids() == whole.ids()


def test_moved_and_renamed_scans_keep_their_rows(scan, out, tmp_path):
    paths = [scan("in/a.tiff"), scan("in/b.tiff", 0)]
    before = cervscan.detect_many(paths, out)
    (tmp_path / "in").rename(archive := tmp_path / "archive")
    (archive / "a.tiff").rename(archive / "c.tiff")
    (archive / "b.tiff").rename(archive / "a.tiff")
    assert "Already done: 2" in run("detect", archive, "-o", out)
    assert listed(out, "slide", "path", "priority") == [
        (name, str(archive / name), str(each.priority))
        for name, each in zip(["c.tiff", "a.tiff"], before, strict=True)
    ]
    page = (before[0].folder / "review.html").read_text()
    assert "<h1>c.tiff" in page and '"stem": "c"' in page and "a.tiff" not in page


def test_a_replaced_slide_stays_unfinished_after_its_rerun_is_stopped(
    scan, out, screener, monkeypatch
):
    first = screener.detect(scan(), output=out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalPool, "map", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        cervscan.detect_many(path := scan(abnormal=0), out)
    screener.detect(scan("other.tiff", 1), output=out)
    row = worklist(out)["1.tiff"]
    assert row["status"] == "failed" and f"priority {first.priority}, is kept" in row["reason"]
    cervscan.detect_many(path, out)
    assert listed(out, "status") == [("screened",)] * 3


def test_python_records_a_failure_as_the_command_does(scan, out, screener):
    first = screener.detect(path := scan(), output=out)
    for size in (3000, 2000):
        os.truncate(path, size)
        with pytest.raises(cervscan.SlideError):
            screener.detect(path, output=out)
        assert (
            listed(out, "status") == [("failed",)] and summary(out / "1.tiff")["priority"] is None
        )
        assert summary(out / "1.tiff/superseded")["priority"] == first.priority
    screener.detect(scan(abnormal=0), output=out)  # it was another patient's, badly copied
    old, new = cervscan.load(out)
    assert old.ids() == first.ids() and new.status == "screened"


@pytest.mark.parametrize("name", ["1.tiff backup", "0", "old/1.tiff"])
def test_a_backup_inside_the_folder_is_left_alone(scan, out, screener, name):
    screener.detect(path := scan(), output=out)
    before = snapshot(shutil.copytree(out / "1.tiff", out / name))
    screener.detect(path, threshold=0.5, output=out)
    assert snapshot(out / name) == before and listed(out, "folder", "threshold") == [
        ("1.tiff", "0.5")
    ]
    shutil.rmtree(out / "1.tiff")
    assert [each.folder for each in cervscan.load(out)] == [out / name]


@pytest.mark.parametrize("edit", [lambda text: text + " ", str.lower])
def test_edited_files_are_kept(scan, out, screener, edit):
    screener.detect(path := scan(), output=out)
    edited = {}
    for each in (out / "1.tiff/detections.geojson", out / "worklist.csv"):
        each.write_text(edited.setdefault(each, edit(each.read_text())))
    printed = run("detect", path, "-o", out)
    for each, text in edited.items():
        (kept,) = each.parent.glob(f"{each.stem} (edited *){each.suffix}")
        assert kept.read_text() == text != each.read_text() and kept.name in printed


def test_files_that_are_open_in_a_spreadsheet_stop_nothing(scan, out, screener, monkeypatch):
    screener.detect(first := scan(), output=out)
    replace = Path.replace

    def as_on_windows(source, target):
        if {source, target} & {out / "worklist.csv", out / "1.tiff/detections.csv"}:
            raise PermissionError(13, "Permission denied", str(source))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        printed = run("detect", first, scan("in/2.tiff", 0), "-o", out, expect=1)
    assert "open in a spreadsheet" in printed and "Close it" in printed
    assert [row["status"] for row in rows(out / "worklist (latest).csv")] == ["screened", "failed"]
    run("detect", first, "-o", out)
    assert [path.name for path in out.glob("*.csv")] == ["worklist.csv"]
    assert listed(out, "status") == [("screened",)] * 2
    assert len(cervscan.load(out)[0].history()[0].detections) >= 4


def test_a_mistyped_path_leaves_no_row(scan, out, screener, tmp_path):
    assert "no such file" in run("detect", scan(), tmp_path / "typo.svs", "-o", out, expect=1)
    with pytest.raises(cervscan.SlideError, match="typo"):
        screener.detect(tmp_path / "typo.svs", output=out)
    assert not out.exists()


def test_mpp_redoes_only_the_slides_that_use_it(scan, out, tmp_path):
    folder = scan().parent
    Image.fromarray(draw_smear(512, 1)[0]).save(folder / "field.png")
    run("detect", folder, "-o", out, "--mpp=0.5")
    assert "Already done: 1 of 2" in run("detect", folder, "-o", out, "--mpp=0.45")
    assert [len(each.history()) for each in cervscan.load(out)] == [0, 1]


def test_different_thresholds_are_pointed_out(scan, out, screener):
    screener.detect(scan(), output=out)
    assert "different thresholds" in run("detect", scan("2.tiff", 0), "-o", out, "--threshold=0.7")
    assert "different thresholds" in (out / "index.html").read_text()


def test_python_makes_and_loads_what_the_command_does(scan, out, screener, tmp_path):
    (scan().parent / "bad.svs").write_text("junk")
    made = cervscan.detect_many([tmp_path / "in"], output=out, all_cells=True)
    assert "Already done: 1" in run("detect", tmp_path / "in", "-o", out, "--all-cells", expect=1)
    direct = screener.detect(tmp_path / "in/1.tiff", all_cells=True)
    for result, failed in (made, cervscan.load(out)):
        assert failed.status == "failed" and not len(failed.detections)
        for name in ("priority", "counts", "quality", "threshold", "size", "scale", "reason"):
            assert getattr(result, name) == getattr(direct, name)
        for name, column in vars(direct.detections).items():
            np.testing.assert_array_equal(getattr(result.detections, name), column)
    table = out / "1.tiff/detections.csv"
    table.write_text("".join(table.read_text().splitlines(True)[:3]))
    with pytest.raises(cervscan.CervscanError, match="has 2 cells"):
        _ = cervscan.load(out)[0].detections
