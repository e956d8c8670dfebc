"""Converts 10- to 16-bit pixels to 8 bits, identically in training and at run time.

A 16-bit buffer does not state how many bits the camera uses, so the black and white levels are
estimated from a fixed sample of its pixels. The estimate uses only fractions and quantiles, which a
few hot or dead pixels cannot change. Thresholds on intensity are linear ramps rather than steps, so
that a stream near a threshold does not flicker. docs/images.md describes the rules.
"""

from functools import lru_cache
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

_SAMPLE_COUNT = 8192
# Each ramp is a pair of values: where its weight is 0, and where it is 1. Intensities are in raw
# sensor counts.
# The fraction of pixels that exceed a bit depth. A smaller fraction is defective pixels.
_OUTLIER_FRACTION_RAMP = 0.004, 0.008
# Thermal images are far above zero. A dark visible image has a black level of up to 4096.
_THERMAL_OFFSET_RAMP = 5000, 6000
# Thermal images span a narrow band. Width / top is about 0.2 for a cold sky over warm ground.
_THERMAL_BAND_RAMP = 0.35, 0.25
# The intensity range over the mean difference between adjacent pixels is 4.1 for white noise.
_NOISE_RATIO_RAMP = 4.8, 4.4
_NOISE_RANGE_RAMP = 800, 600  # sensor noise has no wider intensity range
# 3 kelvin. A narrower band is stretched less, so the image of a lens cap stays almost uniform.
_MIN_FULL_BAND = 300


def convert_to_8_bits(pixels: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """Return grayscale or color `pixels` of 10 to 16 bits as uint8, with the same shape."""
    black, span = _estimate_input_range(pixels)
    rows = pixels.reshape(len(pixels), -1)
    if black:
        rows = np.maximum(rows, np.uint16(black))
    gain = 256 / span
    offset = -black * gain - 0.499  # rounds down, as a bit shift does
    converted = cv2.convertScaleAbs(rows, alpha=gain, beta=offset)
    return np.asarray(converted, np.uint8).reshape(pixels.shape)


def _estimate_input_range(pixels: NDArray[np.uint16]) -> tuple[int, float]:
    """Return the input value that maps to black, and the span from that value to white."""
    sample_indices, neighbor_indices = _build_sample_indices(*pixels.shape[:2])
    flat_pixels = pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)
    samples = flat_pixels.take(sample_indices, axis=0)[:, :3]
    values = np.sort(samples, axis=None)
    p1, p5, p95, p99 = (int(values[int(q * values.size)]) for q in (0.01, 0.05, 0.95, 0.99))
    black, span, value_range = 0, 2 ** _estimate_bit_depth(values), p99 - p1

    # A thermal image's narrow band is stretched to the full output range.
    thermal_weight = _evaluate_ramp(p5, *_THERMAL_OFFSET_RAMP)
    thermal_weight *= _evaluate_ramp((p95 - p5) / (p95 or 1), *_THERMAL_BAND_RAMP)
    if thermal_weight and (samples == samples[:, :1]).all():
        margin = (p95 - p5) // 4  # a small hot object must not reduce the contrast of the rest
        bottom, top = max(p1, p5 - margin), min(p99, p95 + margin)
        band = max(top - bottom, _MIN_FULL_BAND**2 / max(top - bottom, 1))
        black = round(thermal_weight * bottom)
        span = thermal_weight * band + (1 - thermal_weight) * span

    # An image of pure noise is not amplified, because it would then resemble a textured surface.
    if 0 < value_range < max(_NOISE_RANGE_RAMP):
        neighbors = flat_pixels.take(neighbor_indices, axis=0)[:, :3]
        differences = np.abs(samples.astype(np.int32) - neighbors)
        if mean_difference := float(np.minimum(differences, value_range).mean()):
            noise_weight = _evaluate_ramp(value_range / mean_difference, *_NOISE_RATIO_RAMP)
            noise_weight *= _evaluate_ramp(value_range, *_NOISE_RANGE_RAMP)
            span *= (2**16 / span) ** noise_weight
    return black, span


def _estimate_bit_depth(sorted_values: NDArray[np.uint16]) -> float:
    """Return the smallest bit depth that fits the values. It is fractional in a transition."""
    depths, max_outlier_count = [10, 12, 14, 16], max(_OUTLIER_FRACTION_RAMP) * sorted_values.size
    # If the low bits are zero, the data is left-aligned, or is 8-bit data that was shifted left.
    for zero_bit_count in (4, 6, 8):
        if np.count_nonzero(sorted_values & (2**zero_bit_count - 1)) > max_outlier_count:
            break
        depths = [8 + zero_bit_count, 16]
    bit_depth = float(depths[0])
    for depth, next_depth in pairwise(depths):
        inlier_count = int(sorted_values.searchsorted(np.uint16(2**depth - 1), "right"))
        weight = _evaluate_ramp(1 - inlier_count / sorted_values.size, *_OUTLIER_FRACTION_RAMP)
        bit_depth += (next_depth - depth) * weight
    return bit_depth


def _evaluate_ramp(value: float, zero_at: float, one_at: float) -> float:
    """Return a weight that goes linearly from 0 at `zero_at` to 1 at `one_at`, and is clipped."""
    return min(max((value - zero_at) / (one_at - zero_at), 0), 1)


@lru_cache(maxsize=16)
def _build_sample_indices(height: int, width: int) -> tuple[NDArray, NDArray]:
    """Return the flat indices of the sampled pixels, and of their right-hand neighbors.

    The pixels form a golden-ratio lattice, which covers rows and columns evenly.
    """
    steps = np.arange(_SAMPLE_COUNT)
    row_starts = steps * height // _SAMPLE_COUNT * width
    columns = (steps * (5**0.5 - 1) / 2 % 1 * width).astype(np.intp)
    return row_starts + columns, row_starts + np.minimum(columns + 1, width - 1)
