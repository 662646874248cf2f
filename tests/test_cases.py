"""A lab's own columns, and slides that arrive while a run is going."""

import shutil
import signal
import subprocess
import time

import pytest
from helpers import COMMAND, rows, run, wait_for, worklist

from cervscan.batch import watch
from cervscan.common.errors import LabelError
from cervscan.results.cases import Cases, CaseTable

SLIDES = ["C27-0103_2027-01-04.svs", "monday/c27-0104.ndpi", "C27-01030.svs"]


@pytest.mark.parametrize(
    "text",
    [
        "Accession,Age,HPV\nC27-0103,034,16\nC27-0104,51,\nC27-0200,40,neg\n",
        "\ufeffMonday;;\r\n\r\nAge;Accession;HPV\r\n034;C27-0103;16\r\n;;\r\n51;C27-0104\r\n40;C27-0200;neg",
        "Accession\tAge\tHPV\n C27-0103 \t034\t16\nC27-0104\t51\t\nC27-0200\t40\tneg\n",
    ],
)
def test_a_table_is_matched_to_slides_as_the_lab_saved_it(tmp_path, text):
    (tmp_path / "cases.csv").write_text(text, "utf-8")
    Cases().add(CaseTable.read(tmp_path / "cases.csv"), SLIDES, tmp_path)
    cases = Cases.load(tmp_path)
    shown = [cases.cells(slide, ["Age", "HPV"]) for slide in SLIDES]
    assert shown == [["034", "16"], ["51", ""], ["", ""]]
    assert list(cases.unmatched(SLIDES).values()) == [["C27-0200"], ["C27-01030.svs"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("Name,Age\na,1\n", "no header row"), ("Slide,Age\na,1\nA,2\n", "line 3.*differs")],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, cause):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(LabelError, match=cause):
        Cases().add(CaseTable.read(tmp_path / "cases.csv"), [], tmp_path)


def test_cases_stay_in_the_worklist_of_later_runs(tmp_path, slide):
    (tmp_path / "cases.csv").write_text("Slide,Status\nsmear,=urgent\nlost,routine\n")
    said = run("detect", slide, "-o", tmp_path / "out", "--cases", tmp_path / "cases.csv")
    assert "Cases with no slide: lost" in said
    run("detect", slide, "-o", tmp_path / "out")
    (row,) = rows(tmp_path / "out/worklist.csv")
    assert (row["case Status"], row["status"]) == ("'=urgent", "screened")


def test_a_slide_is_taken_only_once_it_has_stopped_growing(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    looks, taken = watch.finished_slides([tmp_path], tmp_path / "out"), []
    for second in range(60):
        if second in (2, 8, 14, 40):  # the scanner pauses for longer before its last write
            with (tmp_path / "a.svs").open("ab") as file:
                file.write(b"tiles")
        taken += [second for _ in next(looks)]
    assert taken == [14 + watch.SETTLE_SECONDS, 40 + watch.SETTLE_SECONDS]


def test_watching_screens_what_arrives(tmp_path, slide):
    (scans := tmp_path / "scans").mkdir()
    with subprocess.Popen(
        [*COMMAND, "detect", scans, "-o", tmp_path / "out", "--watch"]
    ) as process:
        try:
            wait_for((tmp_path / "out/worklist.csv").exists)
            shutil.copy(slide, scans)
            wait_for(
                lambda: [row for row in worklist(tmp_path / "out").values() if row["priority"]]
            )
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    assert list(worklist(tmp_path / "out")) == ["smear.tiff"]
