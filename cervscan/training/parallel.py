"""Data parallelism: splitting a batch over processes, or over threads of one process."""

import copy
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn

from cervscan.common.cores import usable_cores
from cervscan.engines.torch_engine import require_device

_TORCH_THREADS = torch.get_num_threads()  # before any scan has changed it

Scorer = Callable[..., Tensor]  # a network and a batch's columns to the terms of the loss

FEWEST_CROPS = 8  # for each replica, as batch norm needs several


@dataclass(frozen=True)
class Process:
    """One of `count` processes that share each batch."""

    rank: int
    count: int
    device: torch.device

    def wait_for_the_others(self) -> None:
        """Return once every process has called this."""
        if self.count > 1:
            distributed.barrier()

    def select_indices(self, batch_size: int) -> range:
        """Return the indices of this process's crops in a batch."""
        return range(self.rank, batch_size, self.count)

    @property
    def cores(self) -> int:
        """Its share of the cores. On a CPU, OMP_NUM_THREADS can lower it."""
        share = max(usable_cores() // self.count, 1)
        return share if self.device.type == "cuda" else min(share, _TORCH_THREADS)


def is_first_process() -> bool:
    """Whether this process is the one that reports and writes files."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def join_processes(device: str) -> Iterator[Process]:
    """Choose this process's device, and join the others."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    target = require_device(
        f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device
    )
    if target.type == "cuda":
        torch.cuda.set_device(target)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Process(0, 1, target)
        return
    # The others wait while the first process validates, which on whole slides takes long.
    distributed.init_process_group(
        "nccl" if target.type == "cuda" else "gloo", timeout=timedelta(hours=6)
    )
    try:
        yield Process(distributed.get_rank(), distributed.get_world_size(), target)
    finally:
        distributed.destroy_process_group()


def backward_whole(network: nn.Module, score: Scorer, *columns: Tensor) -> Tensor:
    """Set the gradients, and return the terms of the loss."""
    losses = score(network, *columns)
    losses.sum().backward()  # type: ignore[no-untyped-call]
    return losses


def _prepare_thread(cores: int) -> None:
    torch.set_num_threads(cores)
    torch.set_flush_denormal(True)


class ThreadedDataParallel:
    """Replicas of a network on threads. They share its weights, but not its batch statistics.

    Layers this small gain little from several cores, so each core takes part of the batch.
    """

    def __init__(self, network: nn.Module, score: Scorer, count: int, cores_each: int) -> None:
        self._score, self._weights = score, [p for p in network.parameters() if p.requires_grad]
        self._replicas = [network] + [
            copy.deepcopy(network, {id(p): p for p in network.parameters()})
            for _ in range(count - 1)
        ]
        self._threads = ThreadPoolExecutor(
            count, initializer=_prepare_thread, initargs=(cores_each,)
        )

    def __call__(self, *columns: Tensor) -> Tensor:
        """Set the gradients to the replicas' mean, and return the mean terms of the loss."""
        count = len(self._replicas)
        parts = (column.tensor_split(count) for column in columns)
        losses, *gradients = zip(*self._threads.map(self._run, self._replicas, *parts), strict=True)
        for weight, each in zip(self._weights, gradients, strict=True):
            # A fused optimizer needs a gradient laid out in memory as its weight is.
            weight.grad = torch.empty_like(weight).copy_(sum(each[1:], each[0]))
        return torch.stack(losses).sum(0)

    def _run(self, replica: nn.Module, *columns: Tensor) -> tuple[Tensor, ...]:
        losses = self._score(replica, *columns) / len(self._replicas)
        return losses.detach(), *torch.autograd.grad(losses.sum(), self._weights)
