"""Synthetic negatives: a training image as a covered or a sideways camera would deliver it."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from scenewise_trainer.augmentation.corruptions import Pixels, add_gaussian_noise
from scenewise_trainer.augmentation.transforms import MaskedImage

COVERED_FRACTION_RANGE = (0.25, 0.65)  # of the image
_MIN_HIDING_OPACITY = 0.9
_TEXTURE_SIZE = 64  # covers are drawn at this size and enlarged: a lens cannot focus on them


def make_negatives(original: MaskedImage, rng: Generator) -> list[MaskedImage]:
    """Return a covered and a sideways version of `original`, in the order of `evidence.FAULTS`.

    If `original` has a mask, their masks are 1 where the cover hides the scene, and 0 elsewhere.
    """
    covered, opacity = add_cover(original.pixels, rng)
    sideways = np.ascontiguousarray(np.rot90(original.pixels, rng.choice([-1, 1])))
    if original.mask is None:
        return [MaskedImage(covered), MaskedImage(sideways)]
    cover_mask = (opacity > _MIN_HIDING_OPACITY).astype(np.uint8)
    return [MaskedImage(covered, cover_mask), MaskedImage(sideways, np.zeros_like(cover_mask))]


def add_cover(pixels: Pixels, rng: Generator) -> tuple[Pixels, NDArray[np.float32]]:
    """Return the image behind a random cover, and the cover's opacity from 0 to 1 at each pixel."""
    size = pixels.shape[1::-1]
    opacity = np.clip(cv2.resize(_draw_signed_distance(rng), size) + 0.5, 0, 1)
    cover = cv2.resize(np.clip(_draw_surface(rng), 0, 255).astype(np.uint8), size)
    if rng.random() < 0.6:
        cover = add_gaussian_noise(cover, 12 * rng.random() ** 2, rng)
    return cv2.blendLinear(cover, pixels, opacity, 1 - opacity), opacity


def _draw_signed_distance(rng: Generator) -> NDArray[np.float32]:
    """Return each pixel's signed distance into a random cover, in widths of its blurred edge."""
    y, x = np.indices((_TEXTURE_SIZE, _TEXTURE_SIZE)) / _TEXTURE_SIZE - 0.5
    # Noise bends a straight edge into a lobe, or breaks it into patches.
    amplitude = rng.choice([0, 0.03, 0.1, 0.4], p=[0.3, 0.3, 0.3, 0.1])
    displacement = amplitude * _draw_noise(rng, int(rng.integers(1, 4)))[..., 0]
    edge = rng.choice(4, p=[0.15, 0.45, 0.15, 0.25])  # right, bottom, left, top: mud is thrown up
    angle = np.pi / 2 * (edge + rng.choice([0, 0.3]) * rng.standard_normal())
    elevation = x * np.cos(angle) + y * np.sin(angle) + displacement
    threshold = np.quantile(elevation, 1 - rng.uniform(*COVERED_FRACTION_RANGE))
    edge_width = np.exp(rng.uniform(np.log(0.002), np.log(0.15)))
    return ((elevation - threshold) / edge_width).astype(np.float32)


def _draw_surface(rng: Generator) -> NDArray:
    """Return a BGR surface of any color: flat, shaded, mottled or gritty."""
    color = rng.uniform(0, 255, 3)
    color += (rng.uniform(0, 255) - color) * rng.choice([0, 0.7, 1])  # desaturate
    color *= rng.choice([1, rng.random()])
    contrast = rng.choice([0, 1, 1]) * rng.uniform(0, 0.2)
    noise = _draw_noise(rng, int(rng.integers(1, 6)))
    if rng.random() < 0.5:  # layers of uneven thickness
        noise = np.round(noise)
    surface = color * (1 + contrast * noise)
    if rng.random() < 0.25:
        surface += rng.uniform(8, 40) * _draw_octave(rng, int(rng.choice([8, 16, 32, 64])))
    return surface


def _draw_noise(rng: Generator, octave_count: int) -> NDArray[np.float32]:
    """Return smooth noise of shape (_TEXTURE_SIZE, _TEXTURE_SIZE, 1), with σ near 1."""
    resolutions = rng.integers(2, 5) * 2 ** np.arange(octave_count)
    return np.sum([_draw_octave(rng, size) for size in resolutions], axis=0) / np.sqrt(octave_count)


def _draw_octave(rng: Generator, size: int) -> NDArray:
    """Return `size` × `size` normal values, resized to (_TEXTURE_SIZE, _TEXTURE_SIZE, 1)."""
    values = rng.standard_normal((size, size), np.float32)
    return cv2.resize(values, (_TEXTURE_SIZE,) * 2, interpolation=cv2.INTER_CUBIC)[..., None]
