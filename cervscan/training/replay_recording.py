"""Recording a run's training cells as a new chunk of replay memory."""

import numpy as np
import torch

from cervscan.model.network.detector import Detector
from cervscan.training.data.sampling import CropSampler
from cervscan.training.plan import Plan
from cervscan.training.replay_memory import NO_CELL, PATCH_PX, Chunk, Part, quantize_latent

_FIRST_CHUNK_PATCHES = 3600
_LATER_CHUNK_PATCHES = 300
_MAX_CHUNKS = 9
_PATCHES_PER_SITE = 3  # differently augmented, on average and at most
_PART_CYCLE = (*[Part.REPLAY] * 3, Part.TEST, Part.REPLAY, Part.REPLAY, Part.CALIBRATION)
_BATCH_SIZE = 256


def extend_memory(plan: Plan, network: Detector, sampler: CropSampler) -> list[bytes]:
    """Return the new model's serialized chunks: the first, the latest ones, and this run's."""
    chunks = plan.replay_chunks[:1] + plan.replay_chunks[1:][2 - _MAX_CHUNKS :]
    limit = _LATER_CHUNK_PATCHES if chunks else _FIRST_CHUNK_PATCHES
    if count := min(limit, _PATCHES_PER_SITE * sampler.site_count):
        chunks.append(_record_chunk(plan, network, sampler, count).serialize())
    return chunks


@torch.no_grad()
def _record_chunk(plan: Plan, network: Detector, sampler: CropSampler, count: int) -> Chunk:
    info, images = plan.info, plan.train
    rng, device = np.random.default_rng(0), next(network.parameters()).device
    sources, center_classes, crops = zip(
        *(sampler.draw_patch(PATCH_PX, rng) for _ in range(count)), strict=True
    )
    pixels = torch.from_numpy(np.stack([crop.pixels for crop in crops]))
    latent = torch.cat(
        [network.encode(batch.to(device)).cpu() for batch in pixels.split(_BATCH_SIZE)]
    )
    if plan.replay:
        scales = plan.replay.scales
    else:
        scales = np.quantile(latent.amax((2, 3)).numpy(), 0.99, 0).clip(1e-3).astype(np.float32)
    ranks = {key: k for k, key in enumerate(sorted({image.fingerprint for image in images}))}
    return Chunk(
        classes=np.array(info.classes),
        scales=scales,
        codes=quantize_latent(latent, torch.from_numpy(scales)).numpy(),
        parts=np.array([_PART_CYCLE[ranks[i.fingerprint] % len(_PART_CYCLE)] for i in sources]),
        center_labels=np.array([info.classes.index(c) if c else NO_CELL for c in center_classes]),
        known=np.stack([crop.known for crop in crops]),
        ignored=np.stack([crop.ignored for crop in crops]),
        box_patches=np.repeat(np.arange(count), [len(crop.boxes) for crop in crops]),
        boxes=np.vstack([crop.boxes for crop in crops]),
        labels=np.concatenate([crop.labels for crop in crops]),
        styles=np.array([np.vstack(style) for style in sampler.own_styles], np.float32),
    )
