"""Synthetic patterns and noise, which are out of distribution for every scene model."""

import cv2
import numpy as np

SIZE = 256


def generate_patterns(count):
    """Return `count` uint8 images of shape (SIZE, SIZE, 3), cycling through the generators."""
    rng = np.random.default_rng(0)
    return [_GENERATORS[i % len(_GENERATORS)](rng).astype(np.uint8) for i in range(count)]


def _create_two_color_generator(compute_band_index):
    """The two colors alternate with the parity of `compute_band_index(x, y, period, angle)`."""

    def generate(rng):
        y, x = np.mgrid[:SIZE, :SIZE]
        mask = compute_band_index(x, y, rng.integers(4, 64), rng.uniform(0, np.pi)) % 2 > 0
        return np.where(mask[..., None], *rng.integers(0, 256, (2, 3)))

    return generate


def _generate_blobs(rng):
    coarse = rng.integers(0, 256, (*[rng.integers(4, 64)] * 2, 3), np.uint8)
    return cv2.resize(coarse, (SIZE, SIZE), interpolation=int(rng.integers(3)))


def _generate_shapes(rng):
    pixels = np.full((SIZE, SIZE, 3), rng.integers(0, 256, 3), np.uint8)
    for _ in range(10):
        corner, opposite_corner, center = rng.integers(0, SIZE, (3, 2)).tolist()
        cv2.rectangle(pixels, corner, opposite_corner, rng.integers(0, 256, 3).tolist(), -1)
        cv2.circle(pixels, center, int(rng.integers(5, 60)), rng.integers(0, 256, 3).tolist(), -1)
    return pixels


# Color noise, gray noise, a gradient, a checkerboard, stripes, rings, blobs and shapes.
_GENERATORS = (
    lambda rng: rng.integers(0, 256, (SIZE, SIZE, 3)),
    lambda rng: rng.normal(128, rng.uniform(10, 60), (SIZE, SIZE, 1)).repeat(3, 2).clip(0, 255),
    lambda rng: np.linspace(*rng.integers(0, 256, (2, 1, 3)), SIZE).repeat(SIZE, 1),
    _create_two_color_generator(lambda x, y, period, _: x // period + y // period),
    _create_two_color_generator(lambda x, y, period, a: (x * np.cos(a) + y * np.sin(a)) // period),
    _create_two_color_generator(lambda x, y, step, _: np.hypot(x - SIZE / 2, y - SIZE / 2) // step),
    _generate_blobs,
    _generate_shapes,
)
