"""Scoring a network on the replay memory's held-out patches, to set its threshold and test it."""

from collections.abc import Sequence
from itertools import compress, product

import numpy as np
import torch

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats, Mask
from cervscan.engines.torch_engine import fetch_active_anchors
from cervscan.model.architecture import WINDOW_PX
from cervscan.model.info import ModelInfo
from cervscan.model.network.detector import LATENT_STRIDE, Detector
from cervscan.model.network.fuse import fused
from cervscan.screening.candidates import FLOOR, FLOOR_LOGIT, window_candidates
from cervscan.screening.detections import Detections
from cervscan.training.replay import Patch, Replay, paste_codes
from cervscan.training.replay_memory import NO_CELL, PATCH_PX, Part, dequantize_latent

_MATCH_RADIUS_PX = 16
_CORNERS = np.array(list(product(range(32, WINDOW_PX - PATCH_PX + 1, PATCH_PX), repeat=2)))
_MIN_CALIBRATION_CELLS = 20
_QUANTILE_BAND = 0.15


def flag_abnormal_patches(patches: Sequence[Patch], info: ModelInfo) -> Mask:
    """Return for each patch whether it is centered on an abnormal cell."""
    labels = np.array([patch.center_label for patch in patches], int)
    return np.asarray((labels != NO_CELL) & ~info.is_normal[labels])


@torch.no_grad()
def score_patches(
    network: Detector, info: ModelInfo, patches: Sequence[Patch], scales: Floats
) -> Detections:
    """Return the most abnormal candidate at each patch's center, decoded as in screening."""
    network, side = fused(network).cpu(), WINDOW_PX // LATENT_STRIDE
    scores = np.zeros((len(patches), len(info.classes)))
    for start in range(0, len(patches), len(_CORNERS)):
        group = patches[start : start + len(_CORNERS)]
        codes = np.zeros((len(scales), side, side), np.uint8)
        for patch, corner in zip(group, _CORNERS, strict=False):
            paste_codes(codes, patch.codes, corner)
        latent = dequantize_latent(torch.from_numpy(codes[None]), torch.from_numpy(scales))
        (active,) = fetch_active_anchors(network.heads(network.decode(latent)), FLOOR_LOGIT)
        cells = window_candidates(active, np.zeros(2, int))
        offsets = _CORNERS[: len(group), None] + PATCH_PX / 2 - geometry.centres(cells.boxes)
        is_near = np.linalg.norm(offsets, axis=2) < _MATCH_RADIUS_PX
        if len(cells):
            best = (is_near * cells.scores[:, ~info.is_normal].sum(1)).argmax(1)
            scores[start : start + len(group)] = cells.scores[best] * is_near.any(1, keepdims=True)
    count = len(patches)
    return Detections.from_scores(np.zeros((count, 4)), scores, np.zeros(count, int), info)


def calibrate_threshold(
    replay: Replay, base: tuple[Detector, ModelInfo], network: Detector, info: ModelInfo
) -> float:
    """Return the threshold at which `network` has `base`'s recall of the calibration patches.

    Few cells score near a threshold. So it moves by the mean shift, in logits, of the score
    quantiles just above it.
    """
    patches, old_threshold = replay.patches[Part.CALIBRATION], base[1].threshold
    patches = list(compress(patches, flag_abnormal_patches(patches, info)))
    if len(patches) < _MIN_CALIBRATION_CELLS:
        return old_threshold
    old_scores, new_scores = (
        score_patches(*model, patches, replay.scales).abnormality
        for model in (base, (network, info))
    )
    quantiles = ((old_scores < old_threshold).mean() + np.linspace(0, _QUANTILE_BAND, 16)).clip(
        0, 1
    )
    old_logits, new_logits = (
        _compute_logits(np.quantile(s, quantiles)) for s in (old_scores, new_scores)
    )
    logit = _compute_logits(np.array(old_threshold)) + (new_logits - old_logits).mean()
    return max(round(float(1 / (1 + np.exp(-logit))), 3), FLOOR)


def _compute_logits(probabilities: Floats) -> Floats:
    clipped = probabilities.clip(1e-4, 1 - 1e-4)
    return np.asarray(np.log(clipped / (1 - clipped)))
