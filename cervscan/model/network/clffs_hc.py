"""The neck: Cross-level Feature Fusion Strategy with Hypergraph Computation (Fig. 2B)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cervscan.model.architecture import Architecture
from cervscan.model.network.blocks import C3K2, Conv
from cervscan.model.network.hypergraph import HyperConv


def _double(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0)


class HypergraphFusion(nn.Module):
    """B1-B5 to X_hyper, at stride 16 (Eq. 5)."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.vertex_width
        # With no learnt gain the vertices keep unit variance, so λ keeps its meaning in training.
        self.mix = nn.Sequential(
            nn.Conv2d(sum(architecture.backbone_widths), width, 1, bias=False),
            nn.BatchNorm2d(width, affine=False),
        )
        self.hyperconv = HyperConv(
            width, architecture.hyperedge_radius, architecture.vertex_stride // 16
        )
        self.norm = nn.BatchNorm2d(width)

    def forward(self, levels: list[Tensor]) -> Tensor:
        *finer, b4, b5 = levels
        pooled = [functional.max_pool2d(b, b.shape[3] // b4.shape[3]) for b in finer]
        x_m = self.mix(torch.cat([*pooled, b4, _double(b5)], 1))
        return torch.relu(self.norm(self.hyperconv(x_m)))


class AdjacentFusion(nn.Module):
    """The ablation's stand-in for X_hyper: an ordinary top-down step from B5 to B4."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.block = C3K2(sum(architecture.backbone_widths[3:]), architecture.vertex_width)

    def forward(self, levels: list[Tensor]) -> Tensor:
        fused: Tensor = self.block(torch.cat([levels[3], _double(levels[4])], 1))
        return fused


class Neck(nn.Module):
    """B1-B5 to N1-N3: X_hyper joins B3, B4 and B5 along the bottom-up pathway."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        b3, b4, b5 = architecture.backbone_widths[2:]
        n1, n2, n3 = architecture.neck_widths
        hyper = architecture.vertex_width
        self.fusion = (HypergraphFusion if architecture.clffs_hc else AdjacentFusion)(architecture)
        self.n1 = C3K2(hyper + b3, n1)
        self.n1_down = Conv(n1, n2 // 2, 3, 2)
        self.n2 = C3K2(hyper + b4 + n2 // 2, n2)
        self.n2_down = Conv(n2, n3 // 2, 3, 2)
        self.n3 = C3K2(hyper + b5 + n3 // 2, n3)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        b3, b4, b5 = levels[2:]
        x_hyper = self.fusion(levels)
        n1 = self.n1(torch.cat([_double(x_hyper), b3], 1))
        n2 = self.n2(torch.cat([x_hyper, b4, self.n1_down(n1)], 1))
        n3 = self.n3(torch.cat([functional.max_pool2d(x_hyper, 2), b5, self.n2_down(n2)], 1))
        return [n1, n2, n3]
