"""The backbone, built from the paper's Multi-level Fusion Sub-network (Fig. 2A)."""

import torch
from torch import Tensor, nn

from cervscan.model.architecture import Architecture
from cervscan.model.network.blocks import C3K2, SPPF, C3K2Path, Conv
from cervscan.model.network.deformable import DeformableConv


class MLFSNet(nn.Module):
    """Three parallel paths (1×1, deformable, C3K2), compressed by a final 1×1.

    Without `deformable` the second path's taps stay on the grid, which is an ordinary 3×3.
    """

    def __init__(self, width: int, depth: int, deformable: bool) -> None:
        super().__init__()
        half, narrow = width // 2, max(width // 64, 1) * 16
        self.recalibration = Conv(width, half)
        self.spatial = nn.Sequential(
            Conv(width, narrow), DeformableConv(narrow) if deformable else Conv(narrow, narrow, 3)
        )
        self.c3k2 = C3K2Path(width, half, depth)
        self.compress = Conv(half + narrow + half * (depth + 1), width)

    def forward(self, x: Tensor) -> Tensor:
        paths = [self.recalibration(x), self.spatial(x), *self.c3k2(x)]
        fused: Tensor = self.compress(torch.cat(paths, 1))
        return fused


class Backbone(nn.Module):
    """An image to B1-B5. B1 is at the stride of the stem, and the others at 4 to 32."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        widths, stem = architecture.backbone_widths, architecture.stem_px
        self.stages = nn.ModuleList([Conv(3, widths[0], stem, stem)])
        for level, depth in enumerate(architecture.backbone_depths, 2):
            finer, width = widths[level - 2 : level]
            stage = nn.Sequential(
                Conv(finer, width, 3, 2) if 2**level > stem else Conv(finer, width),
                MLFSNet(width, depth, deformable=level >= architecture.first_deformable)
                if architecture.mlf_snet and level >= 3
                else C3K2(width, width, depth)
                if depth
                else nn.Identity(),
            )
            self.stages.append(stage.append(SPPF(width)) if level == 5 else stage)

    def forward(self, x: Tensor, selection: slice = slice(None)) -> list[Tensor]:
        levels = []
        for stage in list(self.stages)[selection]:
            x = stage(x)
            levels.append(x)
        return levels
