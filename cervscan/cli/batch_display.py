"""What `cervscan detect` shows while it runs, and when it ends."""

import json
import shlex
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from pathlib import Path

import click

from cervscan.batch.job import Task
from cervscan.batch.run import Observer
from cervscan.cli.display import FAILURE_STYLE, Bars, make_console, table
from cervscan.results.entries import Entry
from cervscan.results.model_fit import format_misfit_warning
from cervscan.results.summary import Summary
from cervscan.results.worklist import INDEX, ranked

_TABLE_ROWS = 15


class BatchDisplay(Bars, Observer):
    """A bar for each slide in hand, one for the whole run, and a line for each that is done."""

    def __init__(self, prints_json: bool = False) -> None:
        super().__init__()
        self._prints_json = prints_json
        self._input_count, self._lock = 0, threading.Lock()
        self._areas: dict[Task, float] = {}  # of the slides not yet finished
        self._shares: dict[Task, float] = {}
        self._finished, self._finished_mm2, self._total_mm2, self._started = 0, 0.0, 0.0, 0.0

    def notice(self, text: str) -> None:
        """Print it."""
        self.console.print(text)

    def started(self, input_count: int) -> None:
        """Note how many slides there are, for the lines of those that fail at once."""
        self._input_count = input_count

    def planned(self, areas_mm2: dict[Task, float], already_done: int) -> None:
        """Start the clock."""
        self._areas, self._total_mm2 = dict(areas_mm2), sum(areas_mm2.values())
        self._started = time.monotonic()
        self._finished += already_done
        self._input_count = self._finished + len(areas_mm2)  # a file may have several areas
        if already_done:
            self.console.print(
                f"Already done: {already_done} of {self._input_count}. --force redoes them."
            )

    def advanced(self, task: Task, share: float) -> None:
        """Move the bars."""
        with self._lock:
            if task not in self._areas:  # a cluster's news can come late
                return
            self._shares[task] = share
            if self._input_count > 1:
                done = self._finished_mm2 + sum(
                    self._areas[path] * s for path, s in self._shares.items()
                )
                left = timedelta(
                    seconds=(time.monotonic() - self._started)
                    * (self._total_mm2 / (done or 1e-9) - 1)
                )
                end = datetime.now() + left
                text = f"{self._finished} of {self._input_count} slides, ending {end:%a %H:%M}"
                self.update("", text, done, self._total_mm2)
            self.update(str(task), task.path.name, share, 1)

    def recorded(self, build_record: Callable[[], dict[str, object]]) -> None:
        """Print the row, with --json."""
        if self._prints_json:
            click.echo(json.dumps(build_record()))

    def finished(self, task: Task, summary: Summary) -> None:
        """Say how a slide went."""
        with self._lock:
            self._finished += 1
            self._finished_mm2 += self._areas.pop(task, 0)
            self._shares.pop(task, None)
            self.remove(str(task))
        count = f"[{self._finished}/{self._input_count}] " if self._input_count > 1 else ""
        if summary.status == "failed":
            self.console.print(f"{count}Failed: {task.path}: {summary.reason}", style=FAILURE_STYLE)
        elif count:
            self.console.print(
                f"{count}{summary.slide}: {summary.status}, priority {summary.priority}"
            )


def print_passed_over(paths: list[Path]) -> None:
    """Name what a folder search did not take for slides."""
    if paths:
        console = make_console(stderr=True)
        console.print(f"Passed over {len(paths):,} hidden files or files that are not slides:")
        for path in paths:
            console.print(f"  {path}")


def print_outcome(entries: Sequence[Entry], output: Path, stderr: bool = False) -> None:
    """Print the most urgent slides, and where the rest is."""
    console = make_console(stderr)
    rows = [
        [folder, s.status, s.reason, s.priority, f"{sum((s.counts or {}).values()):,}", cells]
        for folder, s in ranked(entries)[:_TABLE_ROWS]
        if s.quality
        for cells in ["" if s.quality.cell_count is None else f"{s.quality.cell_count:,}"]
    ]
    if rows:
        console.print(
            table(["Slide", "status", "reason", "priority", "abnormal", "cells"], rows, 3)
        )
    statuses = Counter(entry.summary.status for entry in entries)
    tally = ", ".join(
        f"{statuses[status]} {status}" for status in ("screened", "unreliable", "failed")
    )
    console.print(f"{tally}. Open {output / INDEX}")
    console.print(f"To review and sign out: cervscan review {(quoted := shlex.quote(str(output)))}")
    if warning := format_misfit_warning((entry.summary for entry in entries), quoted):
        console.print(warning, style="yellow")
