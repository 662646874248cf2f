"""Calibration: the range of values that enter and leave each convolution."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from cervscan.model.network.detector import Detector
from cervscan.model.network.fuse import fused


@torch.no_grad()
def activation_ranges(network: Detector, batches: Iterable[Tensor]) -> dict[str, tuple[float, ...]]:
    """Return (input low, input high, output low, output high) by convolution.

    Each is a batch's extreme, averaged over batches, so that one outlier costs no precision. A
    model carries these numbers, and can then be quantised without any of its training images.
    """
    seen = defaultdict(list)

    def record(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen[name].append(torch.stack([*inputs[0].aminmax(), *output.aminmax()]))

    network = fused(network)
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(partial(record, name))
    for windows in batches:
        network(windows)
    return {
        name: tuple(round(x, 4) for x in torch.stack(rows).mean(0).tolist())
        for name, rows in seen.items()
    }


def unite_ranges(
    first: Mapping[str, tuple[float, ...]], second: Mapping[str, tuple[float, ...]]
) -> dict[str, tuple[float, ...]]:
    """Return the ranges of `first`, widened to include those of `second`."""
    return {
        name: tuple(
            choose(pair)
            for choose, *pair in zip((min, max) * 2, ends, second.get(name, ends), strict=True)
        )
        for name, ends in first.items()
    }
