"""Partly covered and sideways cameras. They share no code with the trainer's synthetic negatives.

Each fault takes a (height, width, 3) BGR image and a random generator. It returns the altered
image, and a (height, width) boolean mask of the occluded pixels.
"""

import cv2
import numpy as np


def sample_color(rng):
    """Return black, white, a gray, a brown or any color, as BGR."""
    choices = [(0, 0, 0), (255, 255, 255), [rng.integers(30, 220)] * 3, rng.integers(0, 256, 3)]
    brown = np.array([45, 70, 100]) * rng.uniform(0.6, 1.5)
    return np.array([*choices, brown][rng.integers(5)], float)


def add_tape(pixels, rng):
    """Cover a third to a half of the frame, from any side, with a flat strip with a sharp edge."""
    occluded = np.zeros(pixels.shape[:2], bool)
    rotated_view = np.rot90(occluded, rng.integers(4))
    rotated_view[: round(len(rotated_view) * rng.uniform(1 / 3, 1 / 2))] = True
    strip = sample_color(rng) + rng.normal(0, rng.choice([0, 2, 5]), pixels.shape)
    return np.where(occluded[..., None], strip.clip(0, 255), pixels).astype(np.uint8), occluded


def add_mud(pixels, rng):
    """Cover the bottom or the top with overlapping, defocused blots in shades of one color."""
    height, width = pixels.shape[:2]
    layer, alpha = np.zeros((height, width, 3), np.float32), np.zeros((height, width), np.float32)
    color, covered_fraction = sample_color(rng), rng.uniform(1 / 3, 1 / 2)
    layer[:], alpha[round(height * (1.1 - covered_fraction)) :] = color, 1
    while alpha.mean() < covered_fraction:
        center = int(rng.integers(width)), int(height * rng.uniform(1.05 - covered_fraction, 1))
        axes = (rng.uniform(0.03, 0.14, 2) * (width, height)).astype(int).tolist()
        shade = (color * rng.uniform(0.8, 1.2)).tolist()
        for canvas, value in ((layer, shade), (alpha, 1)):
            cv2.ellipse(canvas, center, axes, rng.uniform(0, 180), 0, 360, value, -1)
    if rng.random() < 0.3:
        layer, alpha = layer[::-1], alpha[::-1]
    sigma = height * rng.uniform(0.004, 0.025)
    layer, alpha = (cv2.GaussianBlur(plane, (0, 0), sigma) for plane in (layer, alpha))
    layer += rng.normal(0, 3, layer.shape)
    blended = pixels + alpha[..., None] * (layer - pixels)
    return blended.clip(0, 255).astype(np.uint8), alpha > 0.9


def add_grit(pixels, rng):
    """Cover the bottom third to half of the frame with coarse, contrasting grains."""
    height, width = pixels.shape[:2]
    occluded = np.zeros((height, width), bool)
    occluded[round(height * rng.uniform(1 / 2, 2 / 3)) :] = True
    grains = cv2.GaussianBlur(
        rng.normal(size=occluded.shape), (0, 0), height * rng.uniform(0.004, 0.016)
    )
    crust = sample_color(rng) + 22 * (grains / grains.std())[..., None]
    return np.where(occluded[..., None], crust.clip(0, 255), pixels).astype(np.uint8), occluded


def add_splash(pixels, rng):
    """Cover about a tenth of the frame, low down, with one blot. The rest can be classified."""
    height, width = pixels.shape[:2]
    alpha = np.zeros((height, width), np.float32)
    center = int(width * rng.uniform(0.2, 0.8)), int(height * rng.uniform(0.6, 0.95))
    cv2.ellipse(alpha, center, (width // 5, height // 6), rng.uniform(-30, 30), 0, 360, 1, -1)
    alpha = cv2.GaussianBlur(alpha, (0, 0), height / 100)
    layer = sample_color(rng) + rng.normal(0, 3, pixels.shape)
    return (pixels + alpha[..., None] * (layer - pixels)).clip(0, 255).astype(np.uint8), alpha > 0.9


def find_hidden_cells(occluded, shape):
    """Return which cells of a grid with `shape` rows and columns are over 90% occluded."""
    return cv2.resize(np.float32(occluded), shape[::-1], interpolation=cv2.INTER_AREA) > 0.9


def roll_sideways(pixels, rng):
    """Roll the camera by 90°. The sensor keeps its shape, so it sees the middle of the scene."""
    height, width = pixels.shape[:2]
    rotated = np.rot90(pixels, rng.choice([1, 3]))
    if width > height:
        top = (width - height * height // width) // 2
        rotated = rotated[top : width - top]
    return cv2.resize(rotated, (width, height)), np.zeros((height, width), bool)


FAULTS = (add_tape, add_mud, add_grit, roll_sideways)
