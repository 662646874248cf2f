"""Hypergraph construction and convolution: the paper's Eq. 1-4."""

import torch
from torch import Tensor, nn


def incidence(vertices: Tensor, radius: float) -> Tensor:
    """Return H (Eq. 1-2): whether each two of (batch, n, channels) vertices lie within `radius`.

    |u - v|² < λ² is u·v + (λ²/2 - |u|²/2) > |v|²/2, which takes one product and one comparison.
    It is done in float32, since half precision can drop a vertex from its own hyperedge.
    """
    with torch.autocast("cuda" if vertices.is_cuda else "cpu", enabled=False):
        x = vertices.detach().float()
        half_norms = (x * x).sum(2, keepdim=True) / 2
        left = torch.cat([x, radius**2 / 2 - half_norms], 2)
        right = torch.cat([x, torch.ones_like(half_norms)], 2)
        return left @ right.mT > half_norms.mT


class Propagation(nn.Module):
    """Dv⁻¹ H De⁻¹ Hᵀ X: average vertices into hyperedges, then hyperedges into vertices.

    H is symmetric, so it is its own transpose and the two degree vectors are one.
    """

    def forward(self, members: Tensor, x: Tensor) -> Tensor:
        h = members.to(x.dtype)
        degrees = h.sum(2, keepdim=True)
        return h @ (h @ x / degrees) / degrees


class HyperConv(nn.Module):
    """X + Dv⁻¹ H De⁻¹ Hᵀ X Θ (Eq. 4), with each square of `span`² positions as a vertex.

    The positions of a square share its message, and each keeps its own X.
    """

    def __init__(self, width: int, radius: float, span: int = 1) -> None:
        super().__init__()
        self.radius, self._span = radius, span
        self.theta = nn.Linear(width, width, bias=False)
        self.propagation: nn.Module = Propagation()

    def forward(self, x: Tensor) -> Tensor:
        span = self._span
        # (batch, row, place down, column, place across, channels)
        places = x.permute(0, 2, 3, 1).unflatten(2, (-1, span)).unflatten(1, (-1, span))
        # Average by sums, as older ONNX Runtime releases cannot run average pooling on CUDA.
        squares = places.sum(2, keepdim=True).sum(4, keepdim=True) / span**2
        vertices = squares.flatten(1, 4)
        messages: Tensor = self.propagation(incidence(vertices, self.radius), self.theta(vertices))
        mixed: Tensor = places + messages.reshape(squares.shape)
        return mixed.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
