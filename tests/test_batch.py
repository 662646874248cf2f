import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from helpers import COMMAND, run, summary, wait_for, worklist
from scanners import write_dicom

from cervscan.batch import pool
from cervscan.batch.inputs import find_inputs
from cervscan.batch.job import Job, Task
from cervscan.screening.settings import Settings
from cervscan.slides.synthetic import draw_smear, write_slide


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """Four slides that each take long enough to be interrupted."""
    folder, pixels = tmp_path_factory.mktemp("night"), draw_smear(2560, 5)[0]
    for name in "abcd":
        write_slide(folder / f"{name}.tiff", pixels)
    return folder


def start(night, out, *options, **popen):
    """Start a run, and return once its first slide is done."""
    process = psutil.Popen(
        [*COMMAND, "detect", night, "-o", out, *options], stderr=subprocess.PIPE, text=True, **popen
    )
    wait_for(lambda: list(out.glob("*/summary.json")))
    return process


def statuses(out):
    return [row["status"] for _, row in sorted(worklist(out).items())]


def stamps(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in out.glob("*/summary.json")}


def test_what_counts_as_a_slide_and_what_is_named_as_passed_over(tmp_path):
    slides = [
        "A.SVS",
        "deep/er/b.Tif",
        "m.mrxs",
        "x.isyntax",
        "run/kept.svs",
        "space.svs ",
        "v.vms",
    ]
    slides += ["v2.jpg", "z.zarr/.zgroup", "labelled.png", "orphan/Slidedat.ini"]
    strays = ["Thumbs.db", "._A.SVS", "notes.txt", ".trash/c.svs", "A_label.jpg", "A.SVS.macro.png"]
    unseen = ["m/Data0000.jpg", "run/.cervscan", "run/labels.jpg", "v(1,0).jpg", "z.zarr/0/0"]
    for name in slides + strays + unseen:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "v.vms").write_text("[Virtual Microscope Specimen]\nImageFile(1,0)=v(1,0).jpg\n")
    (tmp_path / "big.xyz").write_bytes(bytes(9 << 20))
    (tmp_path / "tiff.1").write_bytes(b"II*\0")
    for name, series in {"1.dcm": "1.2.3", "2": "1.2.3", "3": "1.2.4", "4": "1.2.4"}.items():
        write_dicom(tmp_path / name, [np.ones((9, 9, 3), np.uint8)], SeriesInstanceUID=series)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    found = find_inputs([tmp_path])
    folders = {"z.zarr/.zgroup": "z.zarr", "orphan/Slidedat.ini": "orphan.mrxs"}
    expected = [*(folders.get(name, name) for name in slides), "1.dcm", "3", "big.xyz", "tiff.1"]
    assert sorted(each.name for each in found.slides) == sorted(expected)
    assert sorted(path.name for path in found.passed_over) == sorted(
        n.split("/")[0] for n in strays
    )


def test_names_neither_steer_the_terminal_nor_stop_a_batch(slide, tmp_path):
    names = ["\x1b[2Ja.tiff", f"mon/{'x' * 249}.tiff", f"tue/{'x' * 249}.tiff"]
    for name in (*names, "\x1b]0;b\x07.txt"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(slide, tmp_path / "in" / name)
    (tmp_path / "in/\x1b[31m.svs").touch()
    folders = [tmp_path / "in" / name for name in ("mon", "tue", "")]
    done = subprocess.run(
        [*COMMAND, "detect", *folders, "-o", tmp_path / "out"], capture_output=True
    )
    assert b"\x1b" not in done.stdout + done.stderr and b"Passed over 1 " in done.stderr
    assert sorted(statuses(tmp_path / "out")) == ["failed"] + ["screened"] * 3


def test_a_mixed_folder_gives_a_row_each_and_fails_early(slide, tmp_path):
    shutil.copy(slide, tmp_path / "a.tiff")
    (tmp_path / "z.svs").write_bytes(b"junk" * 99)
    (tmp_path / "y.sdpc").write_bytes(b"junk" * 99)
    for _ in range(2):  # the second run must not take our results for slides
        printed = run("detect", tmp_path, "-o", tmp_path / "out", expect=1)
        assert statuses(tmp_path / "out") == ["screened", "failed", "failed"]
    assert (
        "Sqray SDPC" in worklist(tmp_path / "out")["y.sdpc"]["reason"]
        and "Already done: 1" in printed
    )
    printed = run("detect", tmp_path, "-o", tmp_path / "out", "--force", expect=1)
    assert printed.index("z.svs") < printed.index("a.tiff")


def test_only_unchanged_work_is_skipped(slide, tmp_path):
    path, out = Path(shutil.copy(slide, tmp_path)), tmp_path / "out"

    def redone(*options):
        before = stamps(out)
        run("detect", path, "-o", out, *options)
        return stamps(out) != before

    assert redone() and not redone()
    os.truncate(out / path.name / "detections.csv", 10)
    assert redone()
    write_slide(path, draw_smear(512, 1)[0])
    assert redone()
    assert redone("--threshold=0.9")


def test_results_are_never_lost_to_a_namesake_a_failure_or_a_stranger(slide, tmp_path):
    out = tmp_path / "out"
    (out / "1.tiff").mkdir(parents=True)
    (out / "1.tiff/summary.json").write_text("mine")
    for day in ("mon", "tue"):
        (tmp_path / day).mkdir()
        shutil.copy(slide, tmp_path / day / "1.tiff")
        run("detect", tmp_path / day, "-o", out)
    assert [Path(row["path"]).parent.name for row in worklist(out).values()] == ["mon", "tue"]
    os.truncate(tmp_path / "mon/1.tiff", 5000)
    run("detect", tmp_path / "mon/1.tiff", "-o", out, expect=1)
    assert statuses(out) == ["failed", "screened"] and not (out / "1.tiff (2)/review.html").exists()
    assert summary(out / "1.tiff (2)/superseded")["status"] == "screened"
    assert (out / "1.tiff/summary.json").read_text() == "mine"


def test_an_empty_folder_fails_until_it_has_slides(slide, tmp_path):
    (tmp_path / "in").mkdir()
    assert "no slides" in run("detect", tmp_path / "in", "-o", tmp_path / "out", expect=1)
    shutil.copy(slide, tmp_path / "in")
    run("detect", tmp_path / "in", "-o", tmp_path / "out")
    assert statuses(tmp_path / "out") == ["screened"]


def test_a_strangers_index_is_not_replaced(slide, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert "did not write it" in run("detect", slide, "-o", tmp_path, expect=1)
    assert (tmp_path / "index.html").read_text() == "mine"


def test_results_of_a_newer_release_are_left_alone(slide, screener, tmp_path):
    screener.detect(slide, output=tmp_path)
    (tmp_path / slide.name / "summary.json").write_text(json.dumps({"format_version": 2}))
    assert "newer release" in run("detect", slide, "-o", tmp_path, expect=1)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_carries_on(night, tmp_path, ending):
    process = start(
        night, tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    (worker,) = process.children()
    process.send_signal(ending)
    assert "Traceback" not in process.communicate()[1]
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 5)
    done = stamps(tmp_path)
    assert len(done) < 4 and len(statuses(tmp_path)) == 4 and "failed" in statuses(tmp_path)
    run("detect", night, "-o", tmp_path)
    assert "failed" not in statuses(tmp_path) and done.items() <= stamps(tmp_path).items()


@pytest.mark.parametrize(
    ("fault", "reason"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "no progress")]
)
def test_a_crash_or_hang_costs_one_slide(night, tmp_path, fault, reason):
    process = start(night, tmp_path, "--timeout=4")
    process.children()[0].send_signal(fault)
    process.communicate()
    failed = [row for row in worklist(tmp_path).values() if row["status"] == "failed"]
    assert process.returncode == 1 and len(failed) == 1 and reason in failed[0]["reason"]


def test_a_full_disk_stops_cleanly_and_the_run_carries_on(slide, tmp_path):
    command = [*COMMAND, "detect", slide, "-o", tmp_path]
    full = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert full.returncode == 1 and "free space" in full.stderr and "Traceback" not in full.stderr
    assert statuses(tmp_path) == ["failed"] and not list(tmp_path.rglob("*partial"))
    run("detect", slide, "-o", tmp_path)
    assert statuses(tmp_path) == ["screened"]


def test_a_second_run_waits_for_the_first(night, slide, tmp_path):
    process = start(night, tmp_path)
    process.suspend()
    with subprocess.Popen(
        [*COMMAND, "detect", slide, "-o", tmp_path], stderr=subprocess.PIPE, text=True
    ) as second:
        assert any("Waiting for another run" in line for line in second.stderr)
        process.resume()
        process.communicate()
        second.communicate()
    assert len(statuses(tmp_path)) == 5 and "failed" not in statuses(tmp_path)


def test_each_gpu_gets_a_worker(monkeypatch, night):
    """With no real GPUs the two workers fall back to the CPU, and still share the slides."""
    monkeypatch.setattr(pool, "cuda_memories", lambda: [8 << 30] * 2)
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    slides = sorted(night.iterdir())
    tasks = list(map(Task, slides))
    workers = pool.LocalPool(Job(Settings()), slides)
    try:
        assert len(workers.start()) == 2
        assert dict(workers.map("probe", tasks, print)) == dict.fromkeys(
            tasks, pytest.approx([1.28**2])
        )
    finally:
        workers.close()


@pytest.mark.parametrize(
    ("device", "gpus", "cores", "names", "expected"),
    [
        ("auto", [], 64, ["a.svs"], ["auto"]),
        ("auto", [], 2, ["a.svs"] * 99, ["auto"]),
        ("cpu", [80, 80], 16, ["a.svs"] * 99, ["cpu"] * 4),
        ("auto", [], 2, ["a.png"] * 99, ["auto"] * 2),
        ("auto", [], 2, ["a.mrxs"] * 99, ["auto"]),
        ("cuda", [80, 80], 16, ["a.svs"] * 3, ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda:1", [80, 80], 128, ["a.svs"] * 99, ["cuda:1"] * 16),
        ("auto", [80], 16, ["a.svs"] * 99, ["auto"] * 8),
        ("auto", [12], 16, ["a.svs"] * 99, ["auto"] * 3),
        ("auto", [2], 16, ["a.svs"] * 99, ["auto"]),
    ],
)
def test_how_many_workers_there_are(monkeypatch, tmp_path, device, gpus, cores, names, expected):
    monkeypatch.setattr(pool, "cuda_memories", lambda: [gigabytes << 30 for gigabytes in gpus])
    (tmp_path / names[0]).touch()
    assert pool._devices(device, [tmp_path / name for name in names], cores) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, 6),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "900000 100000"}, 6),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_cores_are_counted_within_affinity_and_quota(monkeypatch, tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("cervscan.common.cores._CGROUP", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 6)
    assert pool.usable_cores() == expected


@mock.patch.dict(os.environ)  # Dask leaves its workers' settings there
def test_a_cluster_survives_losing_a_worker(night, screener, tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        process = start(night, tmp_path, "--cluster", cluster.scheduler_address)
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        assert "Traceback" not in process.communicate()[1] and process.returncode == 0
    counts = screener.detect(night / "a.tiff").counts
    assert [summary(tmp_path / f"{name}.tiff")["counts"] for name in "abcd"] == [counts] * 4
