"""Simulated frames from a covered camera, and from a clear one in poor conditions.

Each effect maps (scene, rng) to float BGR radiance. The covers ignore the scene.
"""

import cv2
import numpy as np

SIZES = ((160, 120), (320, 240), (640, 480), (1280, 720))


def simulate_camera(radiance, size, rng, noise=(0.5, 8)):
    """Return float BGR `radiance` resized to `size`, with sensor noise and usually JPEG loss."""
    radiance = cv2.resize(np.float32(radiance), size, interpolation=cv2.INTER_LINEAR)
    sensor_noise = rng.standard_normal(radiance.shape, np.float32) * np.float32(rng.uniform(*noise))
    pixels = cv2.add(radiance, sensor_noise, dtype=cv2.CV_8U)
    if rng.random() < 0.3:
        return pixels
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 96))]
    return cv2.imdecode(cv2.imencode(".jpg", pixels, quality)[1], cv2.IMREAD_COLOR)


def _render_vignette(rng, max_falloff, max_offset):
    """Return a gain that drops by up to `max_falloff` away from a point near the center."""
    y, x = np.mgrid[-1:1:48j, -1:1:64j] - rng.uniform(-max_offset, max_offset, (2, 1, 1))
    squares = ((x**2 + y**2) / (x**2 + y**2).max())[..., None]
    return 1 / (1 + squares * ((1 - rng.uniform(0, max_falloff)) ** -0.5 - 1)) ** 2  # the cos⁴ law


def render_black(_scene, rng):
    return np.full((2, 2, 3), rng.uniform(0, 16))


def render_white(_scene, rng):
    return np.full((2, 2, 3), rng.uniform(248, 300))


def render_dark_cover(_scene, rng):
    return rng.uniform(5, 40) * rng.uniform(0.9, 1.1, 3) * _render_vignette(rng, 0.6, 1)


def render_finger(_scene, rng):
    color = rng.uniform(60, 240) * np.array([rng.uniform(0.03, 0.3), rng.uniform(0.05, 0.35), 1])
    return color * _render_vignette(rng, 0.7, 0.6)


def render_tape(_scene, rng):
    return rng.uniform(60, 200) * rng.uniform(0.98, 1.02, 3) * _render_vignette(rng, 0.3, 0.15)


def apply_defocus(scene, rng):
    """Return `scene` blurred with a σ of a fifth to a third of the image's side."""
    small = cv2.resize(np.float32(scene), (64, 64), interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(small, (0, 0), 64 * rng.uniform(1 / 5, 1 / 3))


def apply_fog(scene, rng):
    density = rng.uniform(0.5, 0.85)
    return scene * (1 - density) + density * rng.uniform(150, 235)


def apply_dusk(scene, rng):
    return scene * rng.uniform(0.1, 0.35)


def crop_open_sky(scene, _rng):
    """Return the top center of `scene`, which is sky in most images of coast and open country."""
    height, width = scene.shape[:2]
    return scene[: height // 5, width * 2 // 5 : width * 2 // 3]


def render_calm_water(_scene, rng):
    """Return a surface as uniform as tape, but green."""
    return (
        rng.uniform(0.8, 1.2)
        * rng.uniform(0.95, 1.05, 3)
        * (85, 110, 70)
        * _render_vignette(rng, 0.1, 0.1)
    )


COVERS = (render_black, render_white, render_dark_cover, render_finger, render_tape, apply_defocus)
