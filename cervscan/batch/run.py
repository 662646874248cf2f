"""Screening many slides into a results folder, for the command and for Python alike."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from cervscan.batch.inputs import Input
from cervscan.batch.job import Job, Task
from cervscan.batch.pool import LocalPool, Pool
from cervscan.batch.worker import TaskFailed
from cervscan.results.cases import CaseTable
from cervscan.results.entries import Entry
from cervscan.results.store import Store, Subject
from cervscan.results.summary import Report, Summary

_NAMED = 20  # the worklist names them all


class Observer:
    """Is told how a run goes. `advanced` may be called from any thread."""

    def notice(self, text: str) -> None:
        """There is something that a person should know."""

    def started(self, input_count: int) -> None:
        """The run has so many inputs."""

    def planned(self, areas_mm2: dict[Task, float], already_done: int) -> None:
        """Every input's header has been read, and these are to be screened."""

    def advanced(self, task: Task, share: float) -> None:
        """So much of a slide is done."""

    def finished(self, task: Task, summary: Summary) -> None:
        """A slide's results, or its failure, are on disk."""

    def recorded(self, build_record: Callable[[], dict[str, object]]) -> None:
        """A row of the worklist is final, whether this run or an earlier one screened it."""


def run_batch(
    inputs: Sequence[Input],
    job: Job,
    output: Path,
    observer: Observer,
    force: bool = False,
    cluster: str | None = None,
    cases: CaseTable | None = None,
) -> dict[Input, list[Entry]]:
    """Screen whatever is not yet done. Returns each input's rows: one for each scanned area."""
    observer.started(len(inputs))
    pool: Pool
    if cluster:
        from cervscan.batch.cluster import ClusterPool

        pool = ClusterPool(job, cluster)
        observer.notice(f"Waiting for a worker of {cluster}.")
    else:
        pool = LocalPool(job, [each.path for each in inputs])
    with closing(pool):
        for description in pool.start():
            observer.notice(f"Using {description}")
        with Store(output, observer.notice) as store:
            subjects = {i.path: Subject.at(i.path, i.name, job.region_digest) for i in inputs}
            store.admit(list(subjects.values()))
            if cases:
                for words, names in store.add_cases(cases, subjects.values()).items():
                    more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
                    observer.notice(f"{words}: {', '.join(names[:_NAMED])}{more}")
            _Run(subjects, job, store, observer).screen(inputs, pool, force)
            return {each: store.entries(subjects[each.path]) for each in inputs}


class _Run:
    def __init__(
        self, subjects: dict[Path, Subject], job: Job, store: Store, observer: Observer
    ) -> None:
        self._subjects, self._job, self._store, self._observer = subjects, job, store, observer
        self._area_counts: dict[Path, int] = {}

    def screen(self, inputs: Sequence[Input], pool: Pool, force: bool) -> None:
        done, waiting = dict[Task, Entry](), []
        for each in inputs:
            done_entries, is_waiting = self._begin(self._subjects[each.path], force)
            done |= {Task(each.path, entry.claim.area): entry for entry in done_entries}
            waiting += [each] * is_waiting
        self._store.write_worklist()
        for entry in done.values():
            self._observer.recorded(partial(self._store.build_record, entry))
        for each in waiting:
            if each.problem:
                self._finish(Task(each.path), TaskFailed(each.problem))
        files, sizes = [Task(each.path) for each in waiting if not each.problem], {}
        for file, areas_mm2 in pool.map("probe", files, self._observer.advanced):
            if isinstance(areas_mm2, TaskFailed):
                self._finish(file, areas_mm2)
                continue
            self._area_counts[file.path] = len(areas_mm2)
            for number, mm2 in enumerate(areas_mm2, 1):
                sizes[Task(file.path, number if len(areas_mm2) > 1 else None)] = mm2
        places = {file.path: place for place, file in enumerate(files)}
        tasks = sorted(sizes.keys() - done, key=lambda task: (places[task.path], task.area))
        self._observer.planned({task: sizes[task] for task in tasks}, len(done))
        for task, outcome in pool.map("screen", tasks, self._observer.advanced):
            self._finish(task, outcome)

    def _begin(self, subject: Subject, force: bool) -> tuple[list[Entry], bool]:
        """Return the rows of a file that are done, and whether anything is left to do."""
        store, fits = self._store, partial(self._job.made, subject.identity)
        entries = store.entries(subject)
        done = [each for each in entries if not force and store.is_done(each, subject, fits)]
        for entry in done:
            store.keep(entry, subject)
        if is_waiting := not done or len(done) < len(entries):
            store.begin(subject, [each for each in entries if each not in done])
        return done, is_waiting

    def _finish(self, task: Task, outcome: Report | TaskFailed) -> None:
        subject = self._subjects[task.path]
        if isinstance(outcome, TaskFailed):
            reason = str(outcome).removeprefix(f"{task.path}: ")
            area_count = self._area_counts.get(task.path, 1)
            entry = self._store.fail(subject, reason, task.area, area_count)[0]
        else:
            entry = self._store.finish(subject, outcome, self._job.key(subject.identity))
        self._observer.finished(task, entry.summary)
        self._observer.recorded(partial(self._store.build_record, entry))
