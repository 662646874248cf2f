"""The options for scripts and workflow managers."""

import json
import shutil
import subprocess

import pytest
from helpers import COMMAND, rows, run, summary

from cervscan.common.cores import THREADS_VARIABLE, usable_cores


@pytest.fixture
def scans(slide, tmp_path):
    (directory := tmp_path / "scans").mkdir()
    shutil.copy(slide, directory / "=a.tiff")
    return directory


def test_json_prints_only_the_worklist_rows(scans, tmp_path):
    (scans / "broken.svs").write_text("junk")
    (cases := tmp_path / "cases.csv").write_text("Slide,HPV\n=a,16")
    command = [*COMMAND, "detect", scans, "-o", tmp_path / "out", "--json", "--cases", cases]
    for _ in ("screened now", "already done"):
        lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        records = {record["slide"]: record for record in map(json.loads, lines.splitlines())}
        expected = rows(tmp_path / "out/worklist.csv")[0]
        assert (list(records["=a.tiff"]), records["=a.tiff"]["HPV"]) == (list(expected), "16")
        assert records["=a.tiff"]["priority"] == float(expected["priority"])
        assert (len(records), records["broken.svs"]["status"]) == (2, "failed")


def test_quiet_prints_only_failures_and_the_log_has_everything(scans, tmp_path):
    options = ["-o", tmp_path / "out", "--quiet", "--log-file", log := tmp_path / "run.log"]
    assert run("detect", scans, *options) == ""
    (scans / "broken.svs").write_text("junk")
    assert run("detect", scans, *options, expect=1).count("\n") == 1
    run("detect", tmp_path / "absent", *options, expect=1)
    for words in ("1 screened", "Failed: ", "Error: "):
        assert words in log.read_text()


def test_fail_on_unreliable_changes_the_exit_status(scans, tmp_path):
    options = [scans, "-o", tmp_path / "out", "--override-mpp=1"]
    assert "1 unreliable" in run("detect", *options)
    run("detect", *options, "--fail-on=unreliable", expect=1)


def test_threads_limit_the_usable_cores(monkeypatch):
    monkeypatch.setenv(THREADS_VARIABLE, "1")
    assert usable_cores() == 1


def test_config_gives_defaults_that_the_command_line_overrides(scans, tmp_path):
    (config := tmp_path / "lab.toml").write_text(
        f"[detect]\noutput = '{tmp_path / 'out'}'\nthreshold = 0.5\nall_cells = true\nthreads = 1"
    )
    run("--config", config, "detect", scans, "--threshold=0.25")
    settings = summary(tmp_path / "out/=a.tiff")["settings"]
    assert (settings["threshold"], settings["all_cells"]) == (0.25, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("[detect]\ntreshold = 1", "has no option --treshold"), ("threshold = 1", "is no command")],
)
def test_config_with_an_unknown_name_is_refused(scans, tmp_path, text, message):
    (config := tmp_path / "lab.toml").write_text(text)
    assert message in run("--config", config, "detect", scans, expect=2)
