"""Knowledge distillation: teachers whose outputs the detector learns, besides the labels.

A teacher is a fine-tuned DINOv2, which is too slow to screen with, or an ensemble of detectors.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor, nn
from torch.nn import functional

from cervscan.common.errors import ModelError
from cervscan.model.anchors import CLASSES_START, OBJECTNESS
from cervscan.model.architecture import STRIDES, WINDOW_PX
from cervscan.model.info import ModelInfo
from cervscan.model.network.detector import Heads
from cervscan.training.loop import Trainer
from cervscan.training.objective import detection_loss
from cervscan.training.parallel import Process

WEIGHTS_FILE = "model.safetensors"
EPOCHS = 18  # with many more, it overfits
BATCH_SIZE = 16

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))  # means and deviations
_HEAD_RATE = 1e-3
_ENCODER_RATE = 1e-4
_RATE_PER_LAYER = 0.85  # each layer learns at this share of the next one's rate
_BACKGROUND_WEIGHT = 0.03
_TILE_PX, _TILE_STRIDE_PX = 256, 192  # 3 × 3 tiles cover a window


def check_teacher(path: Path, info: ModelInfo, student: ModelInfo) -> None:
    """Refuse a teacher whose outputs do not mean what the student's will."""
    if (info.classes, info.mpp) != (student.classes, student.mpp):
        raise ModelError(
            f"{path}: it has {', '.join(info.classes)} at {info.mpp:g} µm/px, and cannot teach "
            f"{', '.join(student.classes)} at {student.mpp:g}. Fine-tune it on this data first."
        )


def ensemble_mean(outputs: Sequence[Tensor]) -> Tensor:
    """Average several networks' outputs: the classes as probabilities, and the rest as it is."""
    rows = torch.stack(list(outputs))
    classes = rows[..., CLASSES_START:].softmax(-1).mean(0).clamp(min=1e-9).log()
    return torch.cat([rows[..., :CLASSES_START].mean(0), classes], -1)


class TeacherOutputs(NamedTuple):
    """A teacher's predictions and features for a batch."""

    outputs: Tensor  # as the detector's
    features: Tensor  # (batch, channels, rows, columns) at the middle stride, standardised
    weights: Tensor  # (batch, 1, rows, columns), mostly on cells; they sum to 1


class Teacher(nn.Module):
    """DINOv2 under the detector's heads, so that the two give the same rows."""

    imagenet: Tensor

    def __init__(self, folder: Path, class_count: int) -> None:
        from transformers import Dinov2Model
        from transformers.utils import logging

        super().__init__()
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        try:
            loaded: Any = Dinov2Model.from_pretrained(
                folder,
                local_files_only=True,
                use_safetensors=True,
                dtype=torch.float32,
                drop_path_rate=0.1,
                output_loading_info=True,
            )
            self.encoder: Any = loaded[0]
            if loaded[1]["missing_keys"]:
                raise ValueError("it holds another network")
        except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
            raise not_a_teacher(folder, str(error)[:160]) from error
        self.encoder.embeddings.requires_grad_(False)
        self.width: int = self.encoder.config.hidden_size
        self.heads = Heads([self.width] * len(STRIDES), class_count)
        self.register_buffer("imagenet", 255 * torch.tensor(_IMAGENET)[..., None, None])

    def forward(self, windows: Tensor) -> Tensor:
        outputs: Tensor = self.heads(self._levels(windows))
        return outputs

    @torch.no_grad()
    def teach(self, windows: Tensor) -> TeacherOutputs:
        """Return its outputs, and the features behind them."""
        levels = self._levels(windows)
        outputs, features = self.heads(levels), levels[1].float()
        finest, middle = (level[0, 0].numel() for level in levels[:2])
        cells = outputs[:, finest : finest + middle, OBJECTNESS].sigmoid()
        weights = cells.reshape(features[:, :1].shape) + _BACKGROUND_WEIGHT
        weights = weights / weights.sum()
        features = features - (features * weights).sum((0, 2, 3), keepdim=True)
        spread = (features.square().mean(1, keepdim=True) * weights).sum().sqrt()
        return TeacherOutputs(outputs, features / spread, weights)

    def _levels(self, windows: Tensor) -> list[Tensor]:
        is_window = windows.shape[1] == WINDOW_PX
        finest = self._encode_in_tiles(windows) if is_window else self._encode(windows)
        return [functional.avg_pool2d(finest, stride // STRIDES[0]) for stride in STRIDES]

    def _encode(self, crops: Tensor) -> Tensor:
        side = crops.shape[1] // STRIDES[0]  # a token for each of the finest anchors
        pixels = (crops.permute(0, 3, 1, 2) - self.imagenet[0]) / self.imagenet[1]
        pixels = functional.interpolate(
            pixels, side * self.encoder.config.patch_size, mode="bilinear"
        )
        tokens: Tensor = self.encoder(pixels).last_hidden_state[:, -side * side :]
        return tokens.mT.reshape(len(crops), -1, side, side)

    def _encode_in_tiles(self, windows: Tensor) -> Tensor:
        """Average overlapping tiles, as attention over a whole window is slow and untrained."""
        tiles = windows.unfold(1, _TILE_PX, _TILE_STRIDE_PX).unfold(2, _TILE_PX, _TILE_STRIDE_PX)
        features = self._encode(tiles.flatten(0, 2).permute(0, 2, 3, 1))
        columns = features.reshape(len(windows), -1, features[0].numel()).mT
        size, kernel, stride = (px // STRIDES[0] for px in (WINDOW_PX, _TILE_PX, _TILE_STRIDE_PX))
        sums, counts = (
            functional.fold(values, size, kernel, stride=stride)
            for values in (columns, torch.ones_like(columns[:1, : kernel**2]))
        )
        return sums / counts


def not_a_teacher(folder: Path, cause: str) -> ModelError:
    """Return the error for a folder that holds no DINOv2."""
    return ModelError(
        f"{folder}: not a DINOv2 model ({cause}). "
        f"Give a folder with its config.json and {WEIGHTS_FILE}."
    )


def teacher_trainer(
    teacher: Teacher, is_normal: Tensor, process: Process, total_steps: int
) -> Trainer:
    """Return a trainer that fine-tunes a teacher on the labels."""
    teacher.to(process.device).train()
    layers = [teacher.encoder.layernorm, *reversed(teacher.encoder.encoder.layer)]
    groups = [{"params": teacher.heads.parameters(), "lr": _HEAD_RATE}] + [
        {"params": layer.parameters(), "lr": _ENCODER_RATE * _RATE_PER_LAYER**depth}
        for depth, layer in enumerate(layers)
    ]
    return Trainer(
        teacher,
        [torch.optim.AdamW(groups, fused=True)],
        lambda outputs, inputs, targets: detection_loss(outputs, targets, is_normal),
        process,
        total_steps,
    )
