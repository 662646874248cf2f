"""Latent replay: pasting patches of the replay memory into the activations of training crops.

A replayed cell then has the lab's own surroundings, so its context cannot identify it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cervscan.common.arrays import Integers, Mask
from cervscan.datasets.taxonomy import Taxonomy
from cervscan.model.anchors import anchor_grid
from cervscan.model.architecture import STRIDES
from cervscan.model.bethesda import class_key
from cervscan.model.info import ModelInfo
from cervscan.model.network.detector import LATENT_STRIDE
from cervscan.training.data.appearance import ColourStyle
from cervscan.training.data.pieces import Crop
from cervscan.training.objective import Targets, assign
from cervscan.training.replay_memory import NO_CELL, PATCH_PX, Chunk, Part

TRANSPARENT = 255  # the code of an overlay wherever it has no patch
_SLOT_PX = 128  # each such square of a crop may take one patch
_PASTE_PROBABILITY = 0.65


@dataclass(frozen=True)
class Patch:
    """One patch, with its labels in the classes of the model in training."""

    codes: np.ndarray
    crop: Crop  # its pixels are a placeholder
    center_label: int


class Replay:
    """A model's memory, less the patches that show a class which the new model lacks."""

    def __init__(self, chunks: Sequence[Chunk], info: ModelInfo) -> None:
        self.scales = chunks[0].scales
        self.styles = [ColourStyle(rows[0], rows[1:]) for rows in chunks[0].styles]
        self.patches: dict[Part, list[Patch]] = {part: [] for part in Part}
        for chunk in chunks:
            self._add_chunk(chunk, Taxonomy.of_model(info))

    def paste_patches(
        self, targets: Targets[Tensor], side_px: int, seeds: Sequence[Sequence[int]]
    ) -> tuple[Tensor, Targets[Tensor]]:
        """Return an overlay of codes for each crop of a batch, and the targets that result."""
        patches, side = self.patches[Part.REPLAY], side_px // LATENT_STRIDE
        overlay = np.full((len(seeds), len(self.scales), side, side), TRANSPARENT, np.uint8)
        columns = [column.cpu().numpy().copy() for column in targets]
        slots = list(product(range(0, side_px - _SLOT_PX + 1, _SLOT_PX), repeat=2))
        for index, seed in enumerate(seeds):
            rng = np.random.default_rng([*seed, 1])
            for slot in slots:
                if not patches or rng.random() >= _PASTE_PROBABILITY:
                    continue
                patch = patches[rng.integers(len(patches))]
                corner = slot + rng.integers(2, size=2) * (_SLOT_PX - PATCH_PX)
                paste_codes(overlay[index], patch.codes, corner)
                covered = _find_covered_anchors(side_px, corner)
                for column, values in zip(columns, assign(patch.crop), strict=True):
                    column[index, covered] = values
        overlay_tensor, *tensors = (
            torch.from_numpy(array).to(targets.cell.device) for array in (overlay, *columns)
        )
        return overlay_tensor, Targets(*tensors)

    def _add_chunk(self, chunk: Chunk, taxonomy: Taxonomy) -> None:
        keys = list(map(class_key, chunk.classes.tolist()))
        members = np.array([[k in taxonomy.members(c) for k in keys] for c in taxonomy.classes])
        is_kept, renumbered = members.any(0), members.argmax(0)
        known = (chunk.known[..., None, :] | ~members).all(-1) & members.any(1)
        starts = np.searchsorted(chunk.box_patches, np.arange(len(chunk.parts) + 1))
        placeholder = np.empty((PATCH_PX, PATCH_PX, 0), np.uint8)
        for index, (part, center) in enumerate(zip(chunk.parts, chunk.center_labels, strict=True)):
            cells = slice(starts[index], starts[index + 1])
            if is_kept[labels := chunk.labels[cells]].all():
                maps = known[index], chunk.ignored[index]
                crop = Crop(placeholder, chunk.boxes[cells], renumbered[labels], *maps)
                label = NO_CELL if center == NO_CELL else int(renumbered[center])
                self.patches[Part(part)].append(Patch(chunk.codes[index], crop, label))


def paste_codes(canvas: np.ndarray, codes: np.ndarray, corner_px: Integers) -> None:
    """Copy a patch's codes into (channels, rows, columns), at (x, y)."""
    (x, y), side = corner_px // LATENT_STRIDE, codes.shape[1]
    canvas[:, y : y + side, x : x + side] = codes


def flag_replayed_anchors(overlay: Tensor) -> Tensor:
    """Return for each anchor of a batch whether it lies in a pasted patch."""
    repeats = LATENT_STRIDE // STRIDES[0]
    finest = (
        (overlay[:, 0] != TRANSPARENT).repeat_interleave(repeats, 1).repeat_interleave(repeats, 2)
    )
    steps = (stride // STRIDES[0] for stride in STRIDES)
    return torch.cat([finest[:, ::step, ::step].flatten(1) for step in steps], 1)


def _find_covered_anchors(side_px: int, corner_px: Integers) -> Mask:
    """The anchors are in the order of the patch's own, as its corner is on the coarsest grid."""
    offsets = anchor_grid(side_px)[:, :2] - corner_px
    return np.asarray(((offsets > 0) & (offsets < PATCH_PX)).all(1))
