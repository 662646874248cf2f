"""Muon (Jordan et al., 2024) for the convolution kernels, and AdamW for the rest."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.1


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1, keeping its singular vectors."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised and scaled to the size of an AdamW step.

    PyTorch's own takes only matrices and works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, kernels: Iterable[Tensor], rate: float) -> None:
        super().__init__(kernels, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kept = 1 - group["lr"] * _WEIGHT_DECAY
            for kernel in group["params"]:
                momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
                momentum.lerp_(kernel.grad, 1 - _MOMENTUM)
                update = orthogonalise(kernel.grad.lerp(momentum, _MOMENTUM).flatten(1))
                size = 0.2 * max(update.shape) ** 0.5
                kernel.mul_(kept).addcmul_(update.reshape(kernel.shape), group["lr"], value=-size)


def make_optimizers(network: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Return optimizers that between them hold every trainable parameter."""
    kernels: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad:
            continue
        is_output = ".predict." in name or ".offsets." in name
        (kernels if parameter.ndim > 1 and not is_output else others).append(parameter)
    return [Muon(kernels, rate), torch.optim.AdamW(others, rate, weight_decay=0, fused=True)]
