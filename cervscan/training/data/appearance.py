"""Augmentation of stain, illumination and sharpness, so that none identifies a lab or a scanner."""

from typing import NamedTuple

import cv2
import numpy as np

from cervscan.common.arrays import Floats, Pixels

_GREY = np.full((3, 3), 1 / 3)
_ABOUT_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
_MOMENT_REGULARIZATION = 1e-3  # limits the gain along a colour axis that an image does not use


class ColourStyle(NamedTuple):
    """An image's illumination and stain palette, independent of how densely it is stained."""

    glass: Floats  # RGB
    palette: Floats  # (3, 3): the square root of the absorptions' second moment, with unit norm


def measure_glass_colour(pixels: Pixels) -> Floats:
    """Return the mean colour of the lightest tenth of `pixels`."""
    sample = pixels[::4, ::4].reshape(-1, 3).astype(np.float32)
    lightest = np.argpartition(sample.sum(1), 9 * len(sample) // 10)[9 * len(sample) // 10 :]
    return np.asarray(sample[lightest].mean(0).clip(1))


def measure_colour_style(pixels: Pixels) -> ColourStyle:
    """Return the style of `pixels`."""
    glass = measure_glass_colour(pixels)
    absorption = 1 - pixels[::4, ::4].reshape(-1, 3) / glass
    moment = absorption.T @ absorption
    values, axes = np.linalg.eigh(moment / max(np.trace(moment), 1e-6))
    return ColourStyle(glass, axes * np.sqrt(values.clip(0) + _MOMENT_REGULARIZATION) @ axes.T)


def apply_colour_style(pixels: Pixels, style: ColourStyle) -> Pixels:
    """Map the glass and the palette of `pixels` linearly to those of `style`."""
    source = measure_colour_style(pixels)
    mixing = style.palette @ np.linalg.inv(source.palette)
    glass = source.glass * _compute_gains(source.glass, style.glass)
    matrix = np.column_stack([glass[:, None] * mixing / source.glass, glass * (1 - mixing.sum(1))])
    return np.asarray(cv2.transform(pixels, matrix), np.uint8)


def apply_glass_colour(pixels: Pixels, colour: Floats) -> Pixels:
    """Scale each channel of `pixels` so that their glass has `colour`."""
    gains = _compute_gains(measure_glass_colour(pixels), colour)
    return np.asarray(cv2.transform(pixels, np.diag(gains)), np.uint8)


def _compute_gains(source_glass: Floats, target_glass: Floats) -> Floats:
    """The gains are clipped, because an image may contain no glass."""
    return np.asarray((target_glass / source_glass).clip(0.55, 1.6))


def jitter_colour(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Rotate the hue, scale the saturation, and vary each channel's density and illumination."""
    hue = rng.normal(0, np.radians(70 if rng.random() < 0.15 else 16))
    saturation = np.exp(rng.normal(-0.08, 0.33))
    colour = np.cos(hue) * (np.eye(3) - _GREY) + np.sin(hue) * _ABOUT_GREY
    mixed = cv2.transform(pixels, _GREY + saturation * colour)
    density = np.exp(rng.normal(0, 0.24) + rng.normal(0, 0.05, 3))
    light = np.exp(rng.normal(-0.02, 0.07) + rng.normal(0, 0.02, 3))
    flare = max(rng.normal(0, 0.05), 0)
    curves = light * (flare + (1 - flare) * np.linspace(0, 1, 256)[:, None] ** density)
    table = (255 * curves).round().clip(0, 255).astype(np.uint8)
    return np.asarray(cv2.LUT(mixed, table[None]), np.uint8)


def jitter_sharpness(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Blur a quarter of the images, and apply an unsharp mask to a third, as scanners do."""
    if (choice := rng.random()) < 0.25:
        return np.asarray(cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.3, 1.6)), np.uint8)
    if choice < 0.6:
        gain, blurred = (
            rng.uniform(0.2, 1.8),
            cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.6, 1.4)),
        )
        return np.asarray(cv2.addWeighted(pixels, 1 + gain, blurred, -gain, 0), np.uint8)
    return pixels


def add_noise_and_compress(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Add sensor noise and JPEG artefacts, each with some probability."""
    if rng.random() < 0.15:
        amplitude = int(rng.integers(2, 9))
        noise = rng.integers(-amplitude, amplitude + 1, pixels.shape, np.int16)
        pixels = (pixels + noise).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.6:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 96))]
        encoded = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), quality)[1]
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB), np.uint8)
    return pixels
