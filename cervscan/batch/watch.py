"""Screening slides as a scanner finishes writing them."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cervscan.batch.inputs import NO_SLIDES, Input, find_inputs
from cervscan.common.errors import LabelError, SlideError
from cervscan.results.cases import CaseTable
from cervscan.slides.files import FileStates, file_states, locate, slide_files

SETTLE_SECONDS = 10  # a slide is taken as whole once none of its files has changed for this long
_POLL_SECONDS = 1


def keep_screening(
    named: Sequence[Path],
    output: Path,
    cases: Path | None,
    screen: Callable[[list[Input], CaseTable | None], object],
    notify: Callable[[str], None],
) -> None:
    """Call `screen` with the slides that arrive, and whenever the table of cases is saved again."""
    screen([], table := CaseTable.read(cases) if cases else None)  # the station can now start
    notify("Watching for slides. Ctrl-C stops.")
    said = ""
    for slides in finished_slides(named, output):
        try:
            latest = CaseTable.read(cases) if cases else None
            if latest != table:
                screen([], latest)
                table = latest
        except LabelError as error:  # a table that is half saved must not stop the screening
            if said != str(error):
                notify(said := str(error))
        if slides:
            screen(slides, table)


def finished_slides(named: Sequence[Path], output: Path) -> Iterator[list[Input]]:
    """For ever yield the slides that have become whole since the last time, which may be none.

    It looks again and again, as a network share sends no notice of changes. A slide that changes
    after it was yielded, because the scanner had only paused, is yielded again.
    """
    seen: dict[Input, tuple[FileStates, float]] = {}
    taken: dict[Input, FileStates] = {}
    while True:
        started, before, seen = time.monotonic(), seen, {}
        for each in _present(named, output):
            states = _states(each)
            seen[each] = (
                before[each]
                if each in before and before[each][0] == states
                else (states, time.monotonic())
            )
        ready = [
            each
            for each, (states, since) in seen.items()
            if started - since >= SETTLE_SECONDS and taken.get(each) != states
        ]
        taken = {each: states for each, states in taken.items() if each in seen}
        taken |= {each: seen[each][0] for each in ready}
        seconds = time.monotonic() - started
        yield ready
        time.sleep(max(_POLL_SECONDS, 5 * seconds))


def _present(named: Sequence[Path], output: Path) -> list[Input]:
    """An empty folder is no failure here. One that has gone, with its drive, gets a failed row."""
    try:
        return [each for each in find_inputs(named, output).slides if each.problem != NO_SLIDES]
    except SlideError:
        gone = [path for path in named if not path.exists()]
        rest = [path for path in named if path not in gone]
        problem = "this path has gone. Check that its drive is mounted."
        failed = [Input(locate(path), path.name, problem) for path in gone]
        return failed + (_present(rest, output) if gone else [])


def _states(slide: Input) -> FileStates:
    try:
        return [] if slide.problem else file_states(slide_files(slide.path))
    except OSError:
        return []
