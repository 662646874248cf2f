"""Preparing a trained network for inference."""

import copy

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def fused[Network: nn.Module](network: Network) -> Network:
    """Return a copy with each batch norm folded into the convolution before it."""
    network = copy.deepcopy(network).eval()
    for block in list(network.modules()):
        if isinstance(block, nn.Sequential):
            convolution, norm = block[0], block[1]
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                block[0], block[1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()
    return network
