"""Time `cervscan detect` beside the peers, as whole processes, on mosaic discs. Run it idle.

    python speed.py SCRATCH --peer-python PYTHON [--cases 8mm-20x ...] [--stock] [--device cuda]

SCRATCH keeps the mosaics between runs. Times are medians of runs taken in turn.
Memory is the sum of every process's peak, on Linux.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import lbc
import numpy as np
import psutil
from liquid_based import as_field, fields_of
from mosaic import cric, lay_out, read_fields, write_mosaic

CASES = {
    "8mm-20x": (8, {"mpp": 0.5}),
    "8mm-40x": (8, {"mpp": 0.25}),
    "20mm-20x": (20, {"mpp": 0.5}),
    "20mm-40x": (20, {"mpp": 0.25}),
    "8mm-20x-liquid": (8, {"mpp": 0.5}),
    "8mm-40x-liquid": (8, {"mpp": 0.25}),
    "8mm-0.23": (8, {"mpp": 0.23}),
    "8mm-0.34": (8, {"mpp": 0.34}),
    "8mm-20x-rgb": (8, {"mpp": 0.5, "aperio_rgb": True}),
}


def peak_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def measure(command):
    """Return a command's seconds, and its peak memory in MB."""
    started, peaks = time.perf_counter(), {}
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.Error, OSError, IndexError):
            for each in (process, *process.children()):
                peaks[each.pid] = peak_mb(each.pid)
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.1 if time.perf_counter() - started > 2 else 0.005):
                raise SystemExit(f"Failed: {' '.join(map(str, command))}")
            return time.perf_counter() - started, sum(peaks.values())


def disc(scratch, case):
    """Return a case's slide, which is written the first time."""
    (diameter, written), slide = CASES[case], scratch / f"{case}.svs"
    if not slide.with_suffix(".truth.csv").exists():
        scratch.mkdir(parents=True, exist_ok=True)
        fields = read_fields(cric("val"))
        if case.endswith("liquid"):
            folder = cric("val").parents[1] / "lbc/val"
            rows = lbc.read_rows(folder / "diagnoses.csv")
            fields = [as_field(each) for row in rows for each in fields_of(folder, row)]
        write_mosaic(slide, fields, lay_out(len(fields), diameter), **written)
    return slide


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--peer-python", help="the interpreter of the peers' environment")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--stock", action="store_true", help="run the slow peer too")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for case in args.cases:
        slide, written = disc(args.scratch, case), CASES[case][1]
        detect = [sys.executable, "-m", "cervscan", "detect", slide, f"--device={args.device}"]
        commands = {"cervscan": [*detect, "--force", "-o", args.scratch / "results"]}
        comparable = args.peer_python and written in ({"mpp": 0.25}, {"mpp": 0.5})
        for peer in ["tuned", "stock"][: 1 + args.stock] if comparable else []:
            script = Path(__file__).with_name("peers.py")
            commands[peer] = [args.peer_python, script, peer, slide, args.scratch / "peer.csv"]
        runs = [list(map(measure, commands.values())) for _ in range(args.repeats)]
        (seconds, memory), *peers = np.median(runs, 0)
        line = f"{case}: cervscan {seconds:.1f} s, {memory:.0f} MB"
        for peer, (theirs, _) in zip(list(commands)[1:], peers, strict=True):
            line += f"; {peer} {theirs:.1f} s ({theirs / seconds:.2f}×)"
        print(line, flush=True)


if __name__ == "__main__":
    main()
