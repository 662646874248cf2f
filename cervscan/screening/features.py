"""A feature vector for each cell: what the network's heads see at its middle."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from cervscan.common import boxes as geometry
from cervscan.common.arrays import Floats
from cervscan.common.cores import usable_cores
from cervscan.model.architecture import WINDOW_PX
from cervscan.model.network.fuse import fused
from cervscan.model.weights import load_model
from cervscan.slides.scale import Scale
from cervscan.slides.slide import Slide


def cell_features(slide: Slide, scale: Scale, boxes_level0: Floats, model: Path) -> Floats:
    """Return N1 and N2 side by side, from the window that has each cell furthest inside."""
    network, info = load_model(model)
    network = fused(network).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    view, stride = slide.view(scale, info.mpp), WINDOW_PX - info.overlap_px
    middles = geometry.centres(view.from_level0(boxes_level0))
    places = ((middles - info.overlap_px / 2) // stride).clip(0).astype(int)
    windows, owners = np.unique(places[:, ::-1], axis=0, return_inverse=True)  # row by row
    vectors = np.empty((len(middles), sum(info.architecture.neck_widths[:2])), np.float32)

    @torch.inference_mode()
    def fill(index: int) -> None:
        (y, x), own = (windows[index] * stride).tolist(), owners == index
        levels = network.levels(torch.from_numpy(view.read(x, y, WINDOW_PX, WINDOW_PX)[None]))
        at = torch.from_numpy((middles[own] - (x, y)) * 2 / WINDOW_PX - 1).float()
        sampled = [
            functional.grid_sample(
                level, at[None, None], padding_mode="border", align_corners=False
            )
            for level in levels[:2]
        ]
        vectors[own] = torch.cat(sampled, 1)[0, :, 0].T.numpy()

    # A window on each core is faster than every core on one window.
    with ThreadPoolExecutor(
        usable_cores(), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        list(pool.map(fill, range(len(windows))))
    return vectors
