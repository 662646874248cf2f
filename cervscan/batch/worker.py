"""Supervising a worker process, so that a crash or a hang costs one slide."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from cervscan.batch.job import Job, Task
from cervscan.common.errors import CervscanError

_LOAD_SECONDS = 600

Replies = queue.SimpleQueue[tuple[str, Any]]


class TaskFailed(CervscanError):
    """One request failed. The worker can take the next."""


class Worker:
    """A process that loads the model once, and is replaced if it dies."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._description = ""

    def start(self) -> str:
        """Make sure that the model is loaded, and say what runs it. Raises if it cannot be."""
        if self._closed:
            raise CervscanError("The run was stopped.")
        if self._process is None or self._process.poll() is not None:
            environment = {"OPENBLAS_NUM_THREADS": "1"} | os.environ
            # Dask sets this, which makes malloc return and fetch memory again for every window.
            environment.pop("MALLOC_TRIM_THRESHOLD_", None)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cervscan.batch.serve"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the parent
            )
            self._replies = Replies()
            threading.Thread(
                target=_relay, args=[self._process.stdout, self._replies], daemon=True
            ).start()
            try:
                self._description = self._exchange("load", (self._job,), _LOAD_SECONDS)
            except TaskFailed as error:
                self._kill()
                raise CervscanError(str(error)) from error
        return self._description

    def ask(self, verb: str, task: Task, progress: Callable[[float], None], cores: int) -> Any:
        """Return the worker's answer, or the `TaskFailed` that says why there is none."""
        self.start()
        try:
            return self._exchange(verb, (task, cores), self._job.stall_seconds, progress)
        except TaskFailed as error:
            return error

    def close(self) -> None:
        """End the process, at once and for good."""
        self._closed = True
        self._kill()

    def _exchange(
        self,
        verb: str,
        arguments: tuple[object, ...],
        timeout_seconds: float,
        progress: Callable[[float], None] | None = None,
    ) -> Any:
        process = self._process
        assert process and process.stdin
        with suppress(OSError, ValueError):  # if it has died, the reply says so
            pickle.dump((verb, arguments), process.stdin)
            process.stdin.flush()
        while True:
            try:
                kind, value = self._replies.get(timeout=timeout_seconds)
            except queue.Empty:
                self._kill()
                raise TaskFailed(
                    f"no progress for {timeout_seconds:g} s, so it was stopped. Check the file and "
                    "its drive, or raise --timeout."
                ) from None
            if kind == "done":
                return value
            if kind == "error":
                raise TaskFailed(value)
            if kind == "gone":
                self._kill()
                raise TaskFailed(
                    f"its worker crashed (exit status {process.returncode}). The file may be "
                    "damaged, or memory short. Copy it again, and run again."
                )
            if progress:
                progress(value)

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            # A process stuck on a dead network drive cannot be killed, and must not hold us up.
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()


def _relay(pipe: IO[bytes], replies: Replies) -> None:
    with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(pipe))
    replies.put(("gone", None))
