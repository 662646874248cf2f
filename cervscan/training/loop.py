"""One step of training: gradient, learning-rate schedule and the EMA of the weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cervscan.common.errors import TrainingError
from cervscan.engines.cuda_graph import CudaGraphed
from cervscan.training.objective import Losses, Targets
from cervscan.training.parallel import FEWEST_CROPS, Process, ThreadedDataParallel, backward_whole

# Takes the network's outputs, its inputs and the targets.
LossFunction = Callable[[Any, tuple[Tensor, ...], Targets[Tensor]], Losses]

WARMUP_STEPS = 100
_DECAY_SHARE = 0.7  # of the run, over which the rate falls to zero
_EMA_SHARE = 0.03  # of the steps so far: the span of the EMA of the weights


def mixed_precision(device: torch.device) -> torch.autocast:
    """Use bfloat16 where the hardware has it, since only there is it faster than float32."""
    if device.type == "cuda":
        enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        enabled = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


class Trainer:
    """A network being trained, and its exponential moving average (EMA), which becomes the model.

    The optimizers come with their highest rates, and the trainer schedules them.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizers: list[torch.optim.Optimizer],
        loss_function: LossFunction,
        process: Process,
        total_steps: int,
        batch_size: int = 1,
    ) -> None:
        self.network, self.optimizers = network, optimizers
        self.ema = copy.deepcopy(network).eval()
        self._weights = [
            [tensor for tensor in each.state_dict().values() if tensor.is_floating_point()]
            for each in (self.ema, network)
        ]
        self._backward: Callable[..., Tensor] = partial(
            backward_whole,
            DistributedDataParallel(network) if process.count > 1 else network,
            self._score,
        )
        if process.device.type == "cpu":
            shares = min(process.cores, batch_size // FEWEST_CROPS) if process.count == 1 else 1
            torch.set_num_threads(cores := process.cores // max(shares, 1))
            if shares > 1:
                self._backward = ThreadedDataParallel(network, self._score, shares, cores)
        self._loss_function, self._total_steps, self._device = (
            loss_function,
            total_steps,
            process.device,
        )
        graphed = process.device.type == "cuda" and process.count == 1
        self._learn = CudaGraphed(self._descend, process.device) if graphed else self._descend
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["highest"], group["capturable"] = group["lr"], graphed
                group["lr"] = torch.zeros((), device=process.device)  # a CUDA graph needs a tensor

    def step(self, step: int, inputs: tuple[Tensor, ...], targets: Targets[Tensor]) -> list[float]:
        """Learn from one batch of the network's `inputs`, and return the terms of its loss."""
        warmup = min(WARMUP_STEPS, self._total_steps / 10)
        rate = min((step + 1) / warmup, (1 - step / self._total_steps) / _DECAY_SHARE, 1)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(rate * group["highest"])
        torch.set_flush_denormal(True)  # vanishing gradients are otherwise slow on a CPU
        try:
            figures = self._learn(*inputs, *targets)
        finally:
            torch.set_flush_denormal(False)  # it changes all of this thread's arithmetic
        get_ema_multi_avg_fn(max(1 - 1 / (_EMA_SHARE * (step + 1)), 0))(*self._weights, None)
        figures = figures.cpu()
        # The gradient is the same in every process, so all of them stop together.
        if not figures.isfinite().all():
            raise TrainingError(
                f"The loss is no longer a number at step {step + 1}, so training has stopped. "
                "Start again with a lower --learning-rate."
            )
        return figures[1:].tolist()

    def _score(self, network: nn.Module, *columns: Tensor) -> Tensor:
        inputs = columns[: -len(Targets._fields)]
        with mixed_precision(self._device):
            outputs = network(*inputs)
        return torch.stack(self._loss_function(outputs, inputs, Targets(*columns[len(inputs) :])))

    def _descend(self, *columns: Tensor) -> Tensor:
        """Return the gradient's norm, and then the terms of the loss."""
        losses = self._backward(*columns)
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), 10)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack([norm, *losses]).detach()
