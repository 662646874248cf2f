"""Turning stored samples into 8-bit RGB, and shrinking it."""

from collections.abc import Sequence

import cv2
import numpy as np

from cervscan.common.arrays import Pixels

GLASS = 255  # what transparent and missing pixels read as


def shrink(pixels: Pixels, width: int, height: int) -> Pixels:
    """Reduce an image by averaging."""
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def white_level(tiles: Sequence[np.ndarray]) -> float:
    """Return the sample value that stands for 256.

    Cameras store 10 to 14 bits in 16. Bare glass is nearly white, so it shows how many are used.
    """
    colours = (tile[..., : 3 if tile.shape[2] > 2 else 1] for tile in tiles)
    # A quantile, so that a few hot pixels do not count.
    brightest = max((float(np.quantile(each[::4, ::4], 0.999)) for each in colours), default=255)
    if tiles and tiles[0].dtype.kind == "f" and brightest < 2:
        return 256 / 255
    return float(1 << max(-(-int(brightest).bit_length() // 2) * 2, 8))


def to_rgb(samples: np.ndarray, white: float = 256, has_alpha: bool = False) -> Pixels:
    """Return grey or RGB samples of any depth as RGB, laid over glass if the last is alpha."""
    count = 3 if samples.shape[2] > 2 else 1
    pixels = samples[..., :count]
    if samples.shape[2] == 4 and samples.dtype == np.uint8:
        pixels = cv2.cvtColor(samples, cv2.COLOR_RGBA2RGB)  # many times faster to copy from
    if samples.dtype != np.uint8:
        rounding = 0.5 if samples.dtype.kind == "f" else 0
        pixels = (pixels * np.float32(256 / white) + rounding).clip(0, 255).astype(np.uint8)
    if count == 1:
        pixels = pixels.repeat(3, 2)
    if has_alpha and samples.shape[2] > count:
        alpha = samples[..., count : count + 1]
        if alpha.dtype != np.uint8 or cv2.extractChannel(samples, count).min() < 255:
            pixels = GLASS - cv2.multiply(GLASS - pixels, to_rgb(alpha, white), scale=1 / 255)
    return np.asarray(pixels, np.uint8)


def from_ycbcr(samples: np.ndarray) -> Pixels:
    """Convert full-range YCbCr to RGB."""
    return np.asarray(cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB), np.uint8)


def looks_like_ycbcr(tiles: Sequence[np.ndarray]) -> bool:
    """Tell YCbCr from RGB by the samples themselves, as writers mislabel both.

    In YCbCr, the lightest pixels have neutral chroma. Dim RGB can have those values too, but its
    three channels rise and fall together.
    """
    if not tiles:
        return False
    samples = np.vstack([tile[::3, ::3, :3].reshape(-1, 3) for tile in tiles]).astype(float)
    lightest = samples[samples[:, 0] >= np.quantile(samples[:, 0], 0.8)]
    if np.quantile(np.abs(lightest[:, 1:] - 128), 0.75) > 40:
        return False
    return not (samples.std(0).min() > 1 and np.corrcoef(samples.T)[2, :2].min() > 0.5)
