"""The whole network: backbone, neck and anchor-free head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from cervscan.model.anchors import CLASSES_START, OBJECTNESS
from cervscan.model.architecture import Architecture
from cervscan.model.network.blocks import Conv
from cervscan.model.network.clffs_hc import Neck
from cervscan.model.network.mlf_snet import Backbone

LATENT_STRIDE = 16
_ENCODER_STAGES = 3  # B1-B3
_OBJECTNESS_PRIOR_LOGIT = -4.5


class Head(nn.Module):
    """One level's features to a row per anchor, in the layout of `cervscan.model.anchors`."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.hidden = Conv(width, width)
        self.predict = nn.Conv2d(width, CLASSES_START + class_count, 1)
        assert self.predict.bias is not None
        nn.init.normal_(self.predict.weight, std=0.01)
        nn.init.zeros_(self.predict.bias)
        nn.init.constant_(self.predict.bias[OBJECTNESS], _OBJECTNESS_PRIOR_LOGIT)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.hidden(x).permute(0, 2, 3, 1).flatten(1, 2)
        # The same as the 1×1 convolution, which ONNX Runtime would run in another memory layout.
        return functional.linear(rows, self.predict.weight.flatten(1), self.predict.bias)


class Heads(nn.ModuleList):
    """Each level's features to outputs (batch, anchors, 5 + classes)."""

    def __init__(self, widths: Sequence[int], class_count: int) -> None:
        super().__init__(Head(width, class_count) for width in widths)

    def forward(self, levels: list[Tensor]) -> Tensor:
        return torch.cat([head(n) for head, n in zip(self, levels, strict=True)], 1).float()


class Detector(nn.Module):
    """uint8 RGB windows (batch, height, width, 3) to outputs (batch, anchors, 5 + classes)."""

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        self.backbone = Backbone(architecture)
        self.neck = Neck(architecture)
        self.heads = Heads(architecture.neck_widths, class_count)
        b1, b2, b3 = architecture.backbone_widths[:_ENCODER_STAGES]
        self._latent_widths = [b1, b2, 4 * b3]
        self.latent_width = sum(self._latent_widths)

    def levels(self, windows: Tensor) -> list[Tensor]:
        """Return N1-N3."""
        levels: list[Tensor] = self.neck(self.backbone(self._normalize_pixels(windows)))
        return levels

    def encode(self, windows: Tensor) -> Tensor:
        """Return the latent: all that the later layers use of B1-B3, as one map at stride 16."""
        *finer, b3 = self.backbone(self._normalize_pixels(windows), slice(_ENCODER_STAGES))
        folded = functional.pixel_unshuffle(b3, 2)
        pooled = [functional.max_pool2d(b, b.shape[3] // folded.shape[3]) for b in finer]
        return torch.cat([*pooled, folded], 1)

    def decode(self, latent: Tensor) -> list[Tensor]:
        """Return N1-N3 from the output of `encode`."""
        *pooled, folded = latent.split(self._latent_widths, 1)
        b3 = functional.pixel_shuffle(folded, 2).contiguous(memory_format=torch.channels_last)
        coarser = self.backbone(b3, slice(_ENCODER_STAGES, None))
        levels: list[Tensor] = self.neck([*pooled, b3, *coarser])
        return levels

    def freeze_encoder(self) -> None:
        """Exclude the layers of `encode` from training, so that stored latents stay valid."""
        self.backbone.stages[:_ENCODER_STAGES].requires_grad_(False)

    def _normalize_pixels(self, windows: Tensor) -> Tensor:
        """White becomes zero, so the convolutions' zero padding is bare glass."""
        return (windows.permute(0, 3, 1, 2).to(next(self.parameters()).dtype) - 255) / 255

    def forward(self, windows: Tensor) -> Tensor:
        outputs: Tensor = self.heads(self.levels(windows))
        return outputs
