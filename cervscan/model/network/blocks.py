"""Convolutional building blocks."""

import torch
from torch import Tensor, nn


class Conv(nn.Sequential):
    """Convolution, batch norm and ReLU, which fuse into one INT8 operator."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        )


class Bottleneck(nn.Module):
    """Two 3×3 convolutions around a shortcut."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(Conv(width, width, 3), Conv(width, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.body(x)
        return x + residual


class C3K2Path(nn.Module):
    """A chain of bottlenecks that keeps every stage's output: `depth + 1` maps of `width`."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.enter = Conv(inputs, width)
        self.bottlenecks = nn.ModuleList(Bottleneck(width) for _ in range(depth))

    def forward(self, x: Tensor) -> list[Tensor]:
        stages = [self.enter(x)]
        for bottleneck in self.bottlenecks:
            stages.append(bottleneck(stages[-1]))
        return stages


class C3K2(nn.Module):
    """A cross-stage block: a 1×1 bypass beside the bottleneck chain, compressed by a 1×1."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.bypass = Conv(inputs, half)
        self.chain = C3K2Path(inputs, half, depth)
        self.compress = Conv(half * (depth + 2), outputs)

    def forward(self, x: Tensor) -> Tensor:
        compressed: Tensor = self.compress(torch.cat([self.bypass(x), *self.chain(x)], 1))
        return compressed


class SPPF(nn.Module):
    """Spatial pyramid pooling, as three 5×5 max pools in a row."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = Conv(width, width // 4)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.compress = Conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.enter(x)]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        pooled: Tensor = self.compress(torch.cat(pyramid, 1))
        return x + pooled
