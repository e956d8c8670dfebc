"""Procedurally generated landscapes, so that the demo and the tests need no photographs."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

CLASSES = ("city", "coast", "field", "forest")
# Indices 1 to 4 are the ground of each of CLASSES.
TERRAIN_CLASSES = ("sky", "road", "bay", "crops", "trees", "buildings")
_RENDER_SIZE = 256  # of the shorter side, in pixels
# The ground's BGR color, the horizon's fraction of the height, and the noise's (x, y) grain size.
_SCENE_PARAMETERS = {
    "city": ((95, 95, 100), 0.75, (6, 6)),
    "coast": ((170, 120, 50), 0.5, (40, 3)),
    "field": ((70, 165, 180), 0.45, (2, 7)),
    "forest": ((45, 95, 40), 0.15, (5, 5)),
}


def draw_landscape(name: str, seed: int, width: int = 256, height: int = 256) -> NDArray[np.uint8]:
    """Return a BGR image of the class `name`, shape (height, width, 3).

    A wider image shows more of the scene, and does not stretch it.
    """
    return draw_landscape_with_mask(name, seed, width, height)[0]


def draw_landscape_with_mask(
    name: str, seed: int, width: int, height: int
) -> tuple[NDArray, NDArray]:
    """Return the image of `draw_landscape`, and each pixel's index into TERRAIN_CLASSES."""
    rng = np.random.default_rng([CLASSES.index(name), seed])
    scale = _RENDER_SIZE / min(width, height)
    shape = (round(height * scale), round(width * scale))
    color, horizon, grain_size = _SCENE_PARAMETERS[name]
    y = np.linspace(0, 1, shape[0])[:, None, None]
    sky = (235, 185, 130) + y * 60 + 12 * _draw_noise(shape, (60, 25), rng)
    ground_color = np.multiply(color, rng.uniform(0.9, 1.1, 3))
    ground = ground_color * (1 + 0.2 * _draw_noise(shape, grain_size, rng))
    horizon += rng.uniform(-0.08, 0.08)
    # Only a forest has an uneven skyline.
    is_sky = y < horizon + 0.05 * (name == "forest") * _draw_noise((1, shape[1]), (12, 1), rng)
    image = np.where(is_sky, sky, ground)
    mask = ~is_sky[..., 0] * np.uint8(1 + CLASSES.index(name))
    if name == "city":
        _draw_buildings(image, mask, int(horizon * shape[0]), rng)
    pixels = np.clip(image * rng.uniform(0.85, 1.05), 0, 255).astype(np.uint8)
    mask = cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR), mask


def _draw_noise(shape: tuple[int, int], grain_size: tuple[int, int], rng: Generator) -> NDArray:
    """Return smooth Gaussian noise of shape (*shape, 1). `grain_size` is (x, y) in pixels."""
    coarse = rng.standard_normal((shape[0] // grain_size[1] + 1, shape[1] // grain_size[0] + 1))
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def _draw_buildings(image: NDArray, mask: NDArray, street_row: int, rng: Generator) -> None:
    """Draw a row of buildings above `street_row` into `image` and `mask`, in place."""
    left = 0
    while left < image.shape[1]:
        width, top = rng.integers(24, 44), int(street_row * rng.uniform(0.1, 0.6))
        wall = image[top:street_row, left : left + width]
        wall[:] = rng.uniform(90, 190) + rng.uniform(-12, 12, 3)
        mask[top:street_row, left : left + width] = TERRAIN_CLASSES.index("buildings")
        rows, columns = np.ogrid[: wall.shape[0], : wall.shape[1]]
        wall[(rows % 12 > 5) & (columns % 8 > 3)] *= 0.45  # windows
        left += int(width + rng.integers(6))
