"""Tables and progress, on a terminal or in a log."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

FAILURE_STYLE = "red"  # printed even with --quiet
_LOG_SECONDS = 30
# All but the line break, with those that reverse text and the bytes of a name that is not UTF-8.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the control characters in a name, which a terminal would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class _Console(Console):
    log_console: Console | None = None
    is_silent = False

    def print(self, *objects: Any, **options: Any) -> None:
        if self.log_console:
            self.log_console.print(*objects, **options)
        if not self.is_silent or options.get("style") == FAILURE_STYLE:
            super().print(*objects, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def make_console(stderr: bool = False) -> Console:
    """Return a console that shows users' text as it is, and does not wrap lines in a log.

    It follows the running command's --quiet and --log-file.
    """
    meta = context.meta if (context := click.get_current_context(silent=True)) else {}
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
    is_silent = bool(meta.get("cervscan.quiet"))
    console = _Console(stderr=stderr, force_terminal=False if is_silent else None, **plain)
    console.is_silent = is_silent
    if log_file := meta.get("cervscan.log_file"):
        console.log_console = _Console(file=log_file, width=200, **plain)
    if not console.is_terminal:
        console.width = 200
    return console


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> Table:
    """Return a plain table whose first columns are text and the rest numbers."""
    columns = (
        Column(name, justify="left" if index < text_columns else "right", overflow="fold")
        for index, name in enumerate(header)
    )
    result = Table(*columns, box=box.SIMPLE_HEAD, show_header=any(header))
    for row in rows:
        result.add_row(*map(str, row))
    return result


class Bars:
    """Named progress bars with the time left. With no terminal, a log line now and then."""

    def __init__(self) -> None:
        self.console = make_console(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=300,
            disable=not self.console.is_terminal,
        )
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.console.is_terminal:
            self._progress.stop()

    def update(self, key: str, text: str, done: float, total: float) -> None:
        """Move a bar, adding it if it is new."""
        text = printable(text)
        tasks = {task.fields["key"]: task.id for task in self._progress.tasks}
        if key not in tasks:
            tasks[key] = self._progress.add_task(text, completed=int(done), key=key)
        self._progress.update(tasks[key], description=text, completed=done, total=total)
        if not self.console.is_terminal and time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            for task in self._progress.tasks:
                left = f", {task.time_remaining / 60:.1f} min left" if task.time_remaining else ""
                self.console.print(f"{task.description}: {task.percentage:.0f}%{left}")

    def remove(self, key: str) -> None:
        """Take a bar away, if it is there."""
        for task in self._progress.tasks:
            if task.fields["key"] == key:
                self._progress.remove_task(task.id)
