"""Inference with PyTorch."""

import itertools
import threading
from collections.abc import Sequence

import numpy as np
import torch

from cervscan.common.arrays import Floats, Pixels
from cervscan.common.errors import ModelError
from cervscan.engines.cuda_graph import WARMUP_CALLS, CudaGraphed
from cervscan.engines.engine import ActiveAnchors, Engine
from cervscan.model.anchors import OBJECTNESS
from cervscan.model.architecture import WINDOW_PX
from cervscan.model.info import ModelInfo
from cervscan.model.network.fuse import fused

_STREAMS = 3


def require_device(device: str) -> torch.device:
    """Return `cpu` or `cuda:N` as a device, if PyTorch can use it."""
    target = torch.device(device)
    if target.type == "cuda" and target.index >= torch.cuda.device_count():
        raise ModelError(
            f"PyTorch cannot use {device}: it sees {torch.cuda.device_count()} CUDA devices. "
            "Install the NVIDIA driver and a CUDA build of PyTorch, or use --device cpu."
        )
    return target


def torch_engine(network: torch.nn.Module, info: ModelInfo, device: str) -> Engine:
    """Return an engine that runs a copy of a network."""
    target = require_device(device)
    try:
        network = fused(network).to(target, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return _CpuEngine(network, info) if device == "cpu" else _CudaEngine(network, info, target)
    except RuntimeError as error:
        raise ModelError(
            f"PyTorch cannot use {device} ({str(error)[:160]}). Free it, or use --device cpu."
        ) from error


class _CpuEngine(Engine):
    """Each calling thread runs the network on its own core."""

    library, device, precision = "PyTorch", "cpu", "float"

    def __init__(self, network: torch.nn.Module, info: ModelInfo) -> None:
        self._network, self.info = network, info

    @torch.inference_mode()
    def predict(self, windows: Pixels) -> Floats:
        if threading.current_thread() is not threading.main_thread():
            torch.set_num_threads(1)  # the scan already has a thread on every core
        outputs: Floats = self._network(torch.from_numpy(windows)).numpy()
        return outputs


class _CudaEngine(Engine):
    """Threads take turns at one CUDA graph, and upload and download beside it."""

    library, precision = "PyTorch", "half"

    @torch.no_grad()
    def __init__(self, network: torch.nn.Module, info: ModelInfo, device: torch.device) -> None:
        self.device, self.info = str(device), info
        self._shape = (self.batch_size, WINDOW_PX, WINDOW_PX, 3)
        self._streams = itertools.cycle([torch.cuda.Stream(device) for _ in range(_STREAMS)])
        self._turn, self._vacated = threading.Lock(), torch.cuda.Event()
        with torch.cuda.device(device):
            self._network = CudaGraphed(network.half(), device)
            for _ in range(WARMUP_CALLS + 1):
                self._network(torch.zeros(self._shape, dtype=torch.uint8, device=device))
            self._vacated.record()

    @torch.no_grad()
    def predict(self, windows: Pixels) -> Floats:
        with torch.cuda.stream(next(self._streams)):
            starts = range(0, len(windows), self.batch_size)
            parts = [self._run(list(windows[k : k + self.batch_size])) for k in starts]
            return torch.cat(parts).cpu().numpy()

    @torch.no_grad()
    def active_anchors(self, windows: Sequence[Pixels], lowest_logit: float) -> list[ActiveAnchors]:
        with torch.cuda.stream(next(self._streams)):
            outputs = self._run(windows)
            done = torch.cuda.Event(blocking=True)  # sleeps, where fetching would spin
            done.record()
            done.synchronize()
            return fetch_active_anchors(outputs, lowest_logit)

    def _run(self, windows: Sequence[Pixels]) -> torch.Tensor:
        # A window's output does not depend on what the rest of the batch holds.
        pinned = torch.empty(self._shape, dtype=torch.uint8, pin_memory=True)
        np.stack(windows, out=pinned.numpy()[: len(windows)])
        uploaded = pinned.to(self.device, non_blocking=True)
        with self._turn:
            self._vacated.wait()
            outputs = self._network(uploaded)[: len(windows)].clone()
            self._vacated.record()
        return outputs


def fetch_active_anchors(outputs: torch.Tensor, lowest_logit: float) -> list[ActiveAnchors]:
    """Do what `Engine.active` does on the outputs' device, so that few rows have to leave it."""
    places = ((outputs[..., OBJECTNESS] >= lowest_logit) | ~outputs.isfinite().all(2)).nonzero().T
    rows = outputs[places[0], places[1]].cpu().numpy()
    windows, anchors = places.cpu().numpy()
    ends = np.searchsorted(windows, np.arange(1, len(outputs)))
    return list(map(ActiveAnchors, np.split(anchors, ends), np.split(rows, ends), strict=True))
