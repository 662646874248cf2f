"""The worker process, in which all native code runs: `python -m cervscan.batch.serve`.

It exchanges pickles with the parent that started it, over their private pipes. A request is
(verb, arguments), and is answered by any number of ("progress", ...) and then ("done", value) or
("error", message).
"""

import logging
import os
import pickle
import queue
import threading
import time
import warnings
from collections.abc import Callable
from typing import IO, Any

from cervscan.batch.job import Job, Task
from cervscan.common.errors import CervscanError, SlideError, missing_extra
from cervscan.results.summary import Report

_PROGRESS_SECONDS = 0.2


class _Service:
    """The verbs."""

    def __init__(self, send: Callable[[str, Any], None]) -> None:
        self._send, self._reported_at = send, 0.0

    def load(self, job: Job) -> str:
        """Load the model, and say what will run it."""
        import cv2
        import shapely

        from cervscan.engines.select import load_engine

        cv2.setNumThreads(1)  # the scan already has a thread on every core
        self._job = job
        self._engine = load_engine(self._job.model, self._job.engine, self._job.device)
        self._region = shapely.from_wkb(job.region)
        passed_over = [line for line in self._engine.passed_over if not line.startswith("No CUDA")]
        return " ".join([f"{self._engine}.", *passed_over])

    def probe(self, task: Task, cores: int) -> list[float]:
        """Read a slide's header, and return the mm² of each of its scanned areas."""
        from cervscan.slides.slide import Slide

        settings, sizes = self._job.settings, []
        with Slide(task.path) as slide:
            for image in slide.reader.areas:
                try:
                    scale = slide.scale(settings.mpp, settings.override_mpp, image)
                    sizes.append(image.size[0] * scale.x * image.size[1] * scale.y / 1e6)
                except SlideError:
                    if len(slide.reader.areas) == 1:
                        raise
                    sizes.append(0)  # it fails alone, when its turn comes
        return sizes

    def screen(self, task: Task, cores: int) -> Report:
        """Screen a slide."""
        from cervscan.results.report import report
        from cervscan.screening.pipeline import screen_slide
        from cervscan.slides.slide import Slide

        with Slide(*task) as slide:
            screening = screen_slide(
                slide,
                self._engine,
                self._job.settings,
                self._region,
                self._progress,
                cores,
                pictures=True,
            )
            return report(screening, slide)

    def _progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            self._send("progress", done / total)


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[tuple[str, Any]]) -> None:
    """The pipe closes when the parent ends, however it ends. Then so do we, even mid-slide."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


def main() -> None:
    """Serve requests until the parent goes."""
    # On Windows, loading NumPy or another native library hangs while a thread waits on standard
    # input. So the requests move to a descriptor of their own, and standard input is left empty.
    incoming, pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    import numpy  # noqa: F401

    os.dup2(2, 1)  # whatever a library prints must stay out of the pipe
    # The slide's row says what is wrong, and a library's message may quote a name unescaped.
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")

    def send(kind: str, value: Any) -> None:
        pickle.dump((kind, value), pipe)
        pipe.flush()

    service, requests = _Service(send), queue.SimpleQueue[tuple[str, Any]]()
    threading.Thread(target=_listen, args=[incoming, requests], daemon=True).start()
    while True:
        verb, arguments = requests.get()
        try:
            send("done", getattr(service, verb)(*arguments))
        except CervscanError as error:
            send("error", str(error))
        except ModuleNotFoundError as error:
            send("error", str(missing_extra(error)))
        except BrokenPipeError:
            return
        except Exception as error:  # one slide's surprise must not end the night
            send(
                "error",
                f"unexpected {type(error).__name__} ({error}). "
                "Check the file, and report this if it is sound.",
            )


if __name__ == "__main__":
    main()
