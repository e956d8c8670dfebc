"""Simulated camera corruptions. Each takes and returns uint8 pixels of shape (height, width, 3)."""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Pixels = NDArray
Corruption = Callable[[Pixels, Generator], Pixels]


def warp_affine(
    pixels: Pixels,
    degrees: float,
    zoom: tuple[float, float] = (1, 1),
    shift: tuple[float, float] = (0, 0),
    border: int = cv2.BORDER_REFLECT,
    interpolation: int = cv2.INTER_LINEAR,
) -> Pixels:
    """Return `pixels` rotated counterclockwise about the center, then scaled and shifted.

    `zoom` is the (x, y) scale factor. `shift` is (x, y), as fractions of the width and height.
    """
    size = np.array(pixels.shape[1::-1])
    center = (size - 1) / 2
    linear = np.diag(zoom) @ cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]
    matrix = np.column_stack([linear, center + size * shift - linear @ center])
    return cv2.warpAffine(pixels, matrix, size.tolist(), flags=interpolation, borderMode=border)


def add_gaussian_noise(pixels: Pixels, sigma: float, rng: Generator) -> Pixels:
    """Return `pixels` plus noise with a standard deviation of `sigma` 8-bit levels."""
    # Drawing new samples would take longer than extracting the image's descriptors.
    table = _build_noise_table(pixels.size.bit_length() + 1)
    offset = rng.integers(len(table) - pixels.size)
    noise = table[offset : offset + pixels.size].reshape(pixels.shape)
    return cv2.addWeighted(pixels, 1, noise, sigma, 0, dtype=cv2.CV_8U)


@cache
def _build_noise_table(log2_length: int) -> NDArray[np.float32]:
    """Return 2**log2_length fixed standard normal samples, from which noise is sliced."""
    return np.random.default_rng(log2_length).standard_normal(2**log2_length, np.float32)


def add_salt_and_pepper(pixels: Pixels, fraction: float, rng: Generator) -> Pixels:
    """Return `pixels` with a random `fraction` of them set to black or white."""
    noisy = pixels.copy().reshape(-1, 3)
    indices = rng.choice(len(noisy), round(fraction * len(noisy)), replace=False)
    noisy[indices[::2]], noisy[indices[1::2]] = 0, 255
    return noisy.reshape(pixels.shape)


def apply_blur(pixels: Pixels, sigma: float) -> Pixels:
    """Return `pixels` after a Gaussian blur with a standard deviation of `sigma` pixels."""
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def apply_gain(pixels: Pixels, gain: float | NDArray, offset: float = 0) -> Pixels:
    """Return `pixels * gain + offset`, saturated. `gain` is a scalar, or one value per channel."""
    return cv2.transform(pixels, np.column_stack([np.eye(3) * gain, np.full(3, offset)]))


def add_haze(pixels: Pixels, density: float, airlight: float = 220) -> Pixels:
    """Return `pixels` blended with the gray level `airlight`, whose weight is `density`."""
    return apply_gain(pixels, 1 - density, density * airlight)


def compress_jpeg(pixels: Pixels, quality: int) -> Pixels:
    """Return `pixels` after JPEG encoding at `quality` (0 to 100) and decoding."""
    encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))


# The fixed corruptions of `evaluate --corruptions` and of the benchmarks.
EVALUATION_CORRUPTIONS: dict[str, Corruption] = {
    "noise, σ 25": lambda pixels, rng: add_gaussian_noise(pixels, 25, rng),
    "salt and pepper, 10%": lambda pixels, rng: add_salt_and_pepper(pixels, 0.1, rng),
    "roll, 15°": lambda pixels, rng: warp_affine(pixels, float(rng.choice([-15, 15]))),
    "blur, σ 2": lambda pixels, _: apply_blur(pixels, 2),
    "brightness × 0.35": lambda pixels, _: apply_gain(pixels, 0.35),
    "haze, 50%": lambda pixels, _: add_haze(pixels, 0.5),
    "JPEG, quality 20": lambda pixels, _: compress_jpeg(pixels, 20),
}
