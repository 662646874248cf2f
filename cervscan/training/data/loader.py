"""Batches of crops and targets, made in the background where there are cores to spare."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cervscan.common.errors import CervscanError
from cervscan.training.data.sampling import CropSampler
from cervscan.training.objective import Targets, assign
from cervscan.training.parallel import Process

Batch = tuple[Tensor, Targets[Tensor]]

_MOST_WORKERS = 15
_CROPS_PER_WORKER = 500  # fewer crops take less time to draw than a worker takes to start


class _Steps(Dataset[Batch | CervscanError]):
    """A crop depends only on the seed, the step and its place in the batch."""

    def __init__(self, sampler: CropSampler, seed: int, places: range) -> None:
        self._sampler, self._seed, self._places = sampler, seed, places

    def __getitem__(self, step: int) -> Batch | CervscanError:
        try:
            crops = [
                self._sampler.draw(np.random.default_rng([self._seed, step, p]))
                for p in self._places
            ]
        except CervscanError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback
        columns = (torch.from_numpy(np.stack(c)) for c in zip(*map(assign, crops), strict=True))
        return torch.from_numpy(np.stack([crop.pixels for crop in crops])), Targets(*columns)


def _prepare_worker(worker: int) -> None:
    cv2.setNumThreads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """PyTorch watches a worker's direct parent, which is the fork server and outlives a kill."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


@contextmanager
def _hidden_script() -> Iterator[None]:
    """A new worker would run the user's script again, unless that guards its call of `train`."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _starter() -> str:
    """Prefer a fork server, which imports PyTorch once, where each spawned worker would."""
    if sys.platform != "linux":
        return "spawn"
    multiprocessing.set_forkserver_preload([__name__])
    return "forkserver"


def batches(
    sampler: CropSampler, steps: range, size: int, seed: int, process: Process
) -> Iterator[Batch]:
    """Yield this process's share of each step's batch, on its device."""
    cores, on_gpu = process.cores, process.device.type == "cuda"
    workers = min(cores - 1, _MOST_WORKERS if on_gpu else 1 + cores // 8)
    workers = min(workers, len(steps) * size // _CROPS_PER_WORKER)
    loader = DataLoader(
        _Steps(sampler, seed, process.select_indices(size)),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        multiprocessing_context=_starter() if workers else None,
        worker_init_fn=_prepare_worker,
        pin_memory=on_gpu,
    )
    with _hidden_script():
        started = iter(loader)
    for batch in started:
        if isinstance(batch, CervscanError):
            raise batch
        windows, *columns = (t.to(process.device, non_blocking=True) for t in (batch[0], *batch[1]))
        yield windows, Targets(*columns)
