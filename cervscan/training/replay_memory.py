"""Replay memory: activations of labelled cells, which a model carries against forgetting.

A patch is the output of the network's frozen first stages for a 96 px square, quantized to 4 bits.
The memory is a sequence of chunks, one for each run. docs/training.md gives the format.
"""

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cervscan.common.arrays import Floats, Integers, Mask
from cervscan.model.info import not_a_model
from cervscan.model.network.detector import LATENT_STRIDE, Detector
from cervscan.training.data.pieces import MAP_PX

PATCH_PX = 96
NO_CELL = -1  # the label of a patch that is centered on a false alarm
_MAX_CODE = 15
_MAX_CHUNK_BYTES = 1 << 27


class Part(IntEnum):
    """What a patch is used for. All patches of one image are in the same part."""

    REPLAY = 0
    CALIBRATION = 1  # sets the adapted model's threshold
    TEST = 2  # measures forgetting


@dataclass(frozen=True)
class Chunk:
    """The patches that one run stored, as columns. The field names are stored keys."""

    classes: np.ndarray  # names, which the labels index
    scales: Floats  # (channels,): the activation that the highest code stands for
    codes: np.ndarray  # (patches, channels, 6, 6), uint8
    parts: Integers  # (patches,)
    center_labels: Integers  # (patches,)
    known: Mask  # (patches, 12, 12, classes), as in `Crop`
    ignored: Mask  # (patches, 12, 12)
    box_patches: Integers  # (cells,): the index of each cell's patch, ascending
    boxes: Floats  # (cells, 4), xyxy in the patch
    labels: Integers  # (cells,)
    styles: Floats  # (styles, 4, 3): the glass and the palette of a `ColourStyle`

    def serialize(self) -> bytes:
        """Return the chunk as a compressed NumPy archive, with two codes in each byte."""
        packed = self.codes[..., ::2] << 4 | self.codes[..., 1::2]
        columns: dict[str, Any] = vars(self) | {"codes": packed}
        np.savez_compressed(content := io.BytesIO(), **columns)
        return content.getvalue()

    @classmethod
    def parse(cls, content: bytes, channel_count: int, path: Path) -> Chunk:
        """Read the output of `serialize`, which came from the model file at `path`."""
        try:
            with np.load(io.BytesIO(content)) as archive:
                if sum(member.file_size for member in archive.zip.infolist()) > _MAX_CHUNK_BYTES:
                    raise ValueError(f"it exceeds {_MAX_CHUNK_BYTES:,} bytes")
                columns = {field.name: archive[field.name] for field in fields(cls)}
            packed = columns["codes"]
            codes = np.stack([packed >> 4, packed & _MAX_CODE], -1).reshape(*packed.shape[:3], -1)
            chunk = cls(**columns | {"codes": codes})
            chunk._validate(channel_count)
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise not_a_model(path, f"its replay memory is damaged: {error}") from error
        return chunk

    def _validate(self, channel_count: int) -> None:
        count, side = len(self.parts), PATCH_PX // MAP_PX
        if (self.codes.shape, self.scales.shape, self.known.shape, self.styles.shape[1:]) != (
            (count, channel_count, *[PATCH_PX // LATENT_STRIDE] * 2),
            (channel_count,),
            (count, side, side, len(self.classes)),
            (4, 3),
        ):
            raise ValueError("its shapes do not match the network")


def quantize_latent(latent: Tensor, scales: Tensor) -> Tensor:
    """Return codes for (batch, channels, rows, columns). Small activations get finer steps."""
    fractions = (latent.float() / scales[:, None, None]).clamp(0, 1)
    return (fractions ** (2 / 3) * _MAX_CODE).round().to(torch.uint8)


def dequantize_latent(codes: Tensor, scales: Tensor) -> Tensor:
    """Invert `quantize_latent`."""
    return (codes / _MAX_CODE) ** 1.5 * scales[:, None, None]


def parse_chunks(contents: Sequence[bytes], network: Detector, path: Path) -> list[Chunk]:
    """Read the replay memory of the model file at `path`."""
    return [Chunk.parse(content, network.latent_width, path) for content in contents]
