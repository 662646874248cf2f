"""Cutting and augmenting training crops."""

import numpy as np
import pytest
from helpers import (
    crop_of,
    feature,
    write_features,
)

from cervscan.common.boxes import centres
from cervscan.datasets.load import load_dataset
from cervscan.slides.synthetic import write_slide
from cervscan.training.data.augmentation import copy_paste
from cervscan.training.data.pieces import PieceCutter


@pytest.mark.parametrize("seed", range(8))
def test_labels_follow_the_pixels_through_any_turn(tmp_path, screener, seed):
    pixels = np.full((900, 900, 3), 255, np.uint8)
    pixels[392:408, 492:508] = 0
    write_slide(tmp_path / "a.tiff", pixels, mpp=0.31)
    write_features(
        tmp_path / "a.geojson", [feature(n, (460, 360, 540, 440)) for n in ("HSIL", "Region*")]
    )
    images = load_dataset(tmp_path).images
    cutter = PieceCutter(images, screener.engine.info)
    crop = cutter.cut(
        images[0],
        np.array([500, 400]),
        np.array([160, 128]),
        0.2,
        np.random.default_rng(seed),
    )
    cutter.views.close()
    spot = np.argwhere(crop.pixels[..., 1] < 128).mean(0)[::-1] + 0.5
    np.testing.assert_allclose(centres(crop.boxes)[0], spot, atol=0.4)
    np.testing.assert_allclose(
        (np.argwhere(crop.known[..., 4]).mean(0)[::-1] + 0.5) * 8, spot, atol=3
    )


def test_copy_paste_carries_its_label_and_what_is_known():
    crop = copy_paste(
        crop_of([(23, 23, 73, 73)], 96, known=False, shade=255),
        crop_of([]),
        np.random.default_rng(1),
    )
    ((x, y),) = centres(crop.boxes)
    np.testing.assert_allclose(np.argwhere(crop.pixels[..., 0] > 127).mean(0) + 0.5, (y, x))
    np.testing.assert_allclose((np.argwhere(~crop.known[..., 0]).mean(0) + 0.5) * 8, (y, x), atol=1)
