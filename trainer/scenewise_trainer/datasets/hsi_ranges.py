"""Fits HSI ranges to sample patches as the mean ± 2σ, like Table 1 of the scenery paper."""

import logging
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.errors import BadFrame, ScenewiseError
from scenewise.features.hsi import HsiRanges, compute_window_means
from scenewise.media.file_discovery import find_media, format_path, is_system_file, is_video
from scenewise.media.images.reader import read_image

log = logging.getLogger(__name__)
_HUE_PERIOD = 180
_MIN_HALF_WIDTH = 1.0  # in 8-bit levels, so that a uniform patch lies within its own range
_HsiRange = tuple[float, float, float, float, float, float]  # (low, high) of H, then S, then I


def fit_hsi_ranges(directory: Path, window_size: int) -> HsiRanges:
    """Return the HSI range of each texture, which is a subdirectory of patches in `directory`.

    Patches are averaged over windows of `window_size` × `window_size` pixels, as frames are.
    """
    if not directory.is_dir():
        raise ScenewiseError(
            f"{directory} is not a directory. Give the path, relative to the recipe file, of a "
            "directory that has one subdirectory of patches for each texture."
        )
    return {
        format_path(path.name): _fit_texture_range(path, window_size)
        for path in sorted(directory.iterdir(), key=lambda path: format_path(path.name))
        if path.is_dir() and not is_system_file(path)
    }


def _fit_texture_range(directory: Path, window_size: int) -> _HsiRange:
    """Return the range of the patches in `directory`. Unreadable ones are skipped."""
    patches = []
    for path in find_media(directory):
        try:
            patches += [] if is_video(path) else [_read_window_means(path, window_size)]
        except BadFrame as error:
            log.warning("Skipping %r: %s", format_path(path), error)
    if not patches:
        raise ScenewiseError(f"{directory} has no readable patch. Add some, or remove it.")
    # Each patch has the same total weight, whatever its size.
    weights = np.concatenate([np.full(patch.shape[1], 1 / patch.shape[1]) for patch in patches])
    hue, saturation, intensity = np.hstack(patches).astype(np.float64)
    linear_ranges = _fit_linear_range(saturation, weights) + _fit_linear_range(intensity, weights)
    return _fit_hue_range(hue, weights) + linear_ranges


def _read_window_means(path: Path, window_size: int) -> NDArray[np.float32]:
    """Return the mean HSI of each window of the image at `path`, shape (3, window_count)."""
    bgr = read_image(path).pixels
    rows, columns = (max(1, length // window_size) for length in bgr.shape[:2])
    return compute_window_means(cv2.split(bgr)[::-1], rows, columns, window_size).reshape(3, -1)


def _fit_hue_range(hue: NDArray, weights: NDArray) -> tuple[float, float]:
    """Return (low, high) around the circular mean. A range of reds wraps, so that low > high."""
    mean = np.angle(weights @ np.exp(2j * np.pi * hue / _HUE_PERIOD)) * _HUE_PERIOD / (2 * np.pi)
    deviations = (hue - mean + _HUE_PERIOD / 2) % _HUE_PERIOD - _HUE_PERIOD / 2
    half_width = _compute_half_width(deviations, weights)
    if half_width >= _HUE_PERIOD / 2 - 0.01:
        return 0.0, float(_HUE_PERIOD)
    return _round_range((mean - half_width) % _HUE_PERIOD, (mean + half_width) % _HUE_PERIOD)


def _fit_linear_range(values: NDArray, weights: NDArray) -> tuple[float, float]:
    """Return (low, high) around the weighted mean, clipped to [0, 255]."""
    mean = np.average(values, weights=weights)
    half_width = _compute_half_width(values - mean, weights)
    return _round_range(max(mean - half_width, 0), min(mean + half_width, 255))


def _compute_half_width(deviations: NDArray, weights: NDArray) -> float:
    """Return two weighted standard deviations, but at least _MIN_HALF_WIDTH."""
    return max(2 * np.sqrt(np.average(deviations**2, weights=weights)), _MIN_HALF_WIDTH)


def _round_range(low: float, high: float) -> tuple[float, float]:
    return round(float(low), 2), round(float(high), 2)
