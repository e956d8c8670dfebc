"""Detects from the pixels that a raw source's row stride differs from the declared stride.

A frame is treated as a segment of the byte stream that may begin anywhere, because under a wrong
stride frames drift relative to the stream. The autocorrelation of the stream's gradient peaks at
the true stride. A diagonal texture also produces a peak at a wrong lag, so the remaining checks
distinguish the two. benchmarks/stride.py measures the error rates.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.common.sanitization import redact_credentials
from scenewise.errors import ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.sources.command import parse_raw_source

Signal = NDArray[np.float32]  # one value per stream byte; NaN at the declared padding

# The central _MAX_BYTES of a frame are analyzed, or _MIN_ROW_COUNT rows if that is more.
_MAX_BYTES, _MIN_ROW_COUNT = 2**21, 64
_MAX_STRIDE_RATIO = 4  # between the true and the declared stride, in either direction
# The gain is the autocorrelation at the candidate stride minus that at the declared stride.
_MIN_GAIN, _STRONG_GAIN, _MIN_GAIN_STANDARD_ERRORS = 0.05, 0.4, 8
_WEAK_SEAM, _STRONG_SEAM = 1.5, 2.5  # see `_measure_seam`
# This many rows apart, a natural scene is nearly uncorrelated, and a periodic texture is not.
_MIN_DISTANT_ROWS, _MAX_DISTANT_ROWS = 12, 24
_MAX_DISTANT_CORRELATION = 0.6  # relative to the correlation of adjacent rows


def check_stride(camera: str, spec: str, frames: Sequence[Frame]) -> None:
    """Raise ScenewiseError, with a corrected `spec`, if any of `frames` has a stride mismatch.

    Only `raw:` sources are checked, because only their layout is declared by the user.
    """
    if not spec.startswith("raw:"):
        return
    layout, (program, *_) = parse_raw_source(spec)
    for frame in frames:
        if stride := detect_stride_mismatch(frame, layout.stride):
            command = f"{redact_credentials(program)} …"  # arguments may contain a password
            raise ScenewiseError(
                f"{camera} has a stride mismatch: its rows are {stride} bytes apart, "
                f"not {layout.stride}. {_format_remedy(frames[0], stride, command)}"
            )


def _format_remedy(frame: Frame, stride: int, command: str) -> str:
    """Suggest a source with the true `stride`: padded rows or another width, the likelier first."""
    width, remainder = divmod(stride, frame.pixels.shape[2])
    padded = f"raw:{frame.width}x{frame.height}:{frame.format}:{stride}:{command}"
    resized = f"raw:{width}xHEIGHT:{frame.format}:{f'{stride}:' if remainder else ''}{command}"
    if width < frame.width:
        return f"The image width is not {frame.width}. Write {resized}"
    if remainder or width == frame.width:
        return f"Write {padded}"
    if width > 1.25 * frame.width:
        return f"Write {resized} or, if the image width really is {frame.width}, {padded}"
    return f"Write {padded} or, if the image is wider than declared, {resized}"


def detect_stride_mismatch(frame: Frame, declared_stride: int) -> int | None:
    """Return the true stride in bytes if it clearly differs from `declared_stride`, else None."""
    rows = frame.pixels[: frame.height].reshape(frame.height, -1)
    margin = max(0, len(rows) - max(_MIN_ROW_COUNT, _MAX_BYTES // declared_stride)) // 2
    rows = rows[margin : len(rows) - margin]
    row_bytes = rows.shape[1]
    if min(len(rows), frame.width) < _MAX_DISTANT_ROWS:
        return None
    padding = ((0, 0), (0, declared_stride - row_bytes))
    stream = np.pad(rows.astype(np.float32), padding, constant_values=np.nan).ravel()

    # The distance to the next sample of the same color, even in YUYV, NV12 or a Bayer mosaic.
    color_step = 2 * frame.pixels.shape[2]
    gradient = np.nan_to_num(_compute_differences(stream, color_step))
    if not (nonzero_count := np.count_nonzero(gradient)):
        return None
    correlation = _compute_autocorrelation(gradient.clip(-2, 2))  # or noisy padding would dominate
    min_lag, max_lag = declared_stride // _MAX_STRIDE_RATIO, declared_stride * _MAX_STRIDE_RATIO
    candidate = min_lag + int(correlation[min_lag : max_lag + 1].argmax())
    gain = correlation[candidate] - _score_declared_stride(correlation, candidate, declared_stride)
    if gain < max(_MIN_GAIN, _MIN_GAIN_STANDARD_ERRORS / nonzero_count**0.5):
        return None

    # At true row boundaries, the image's right and left edges meet in a seam. Under a wrong
    # stride, the declared boundaries fall anywhere in the image and look like any other column.
    seam = _measure_seam(gradient, candidate)
    tolerance = np.clip(0.7 * seam, 1.15, 1.6)
    vertical_contrast, horizontal_contrast = _measure_boundary_contrast(
        stream, candidate, declared_stride, row_bytes, color_step
    )
    if not 1 / tolerance < vertical_contrast < tolerance:
        return None
    distant = correlation[_MIN_DISTANT_ROWS * candidate : _MAX_DISTANT_ROWS * candidate + 1]
    if distant.max(initial=0) > _MAX_DISTANT_CORRELATION * correlation[candidate]:
        is_mismatch = seam > _STRONG_SEAM and gain > _STRONG_GAIN
    elif 0.8 < horizontal_contrast < 1.15 * tolerance:
        is_mismatch = seam > _WEAK_SEAM or gain > _STRONG_GAIN
    else:
        is_mismatch = seam > _STRONG_SEAM
    return candidate if is_mismatch else None


def _compute_differences(stream: Signal, lag: int) -> Signal:
    """Return signed square roots of differences at `lag`, so that strong edges do not dominate."""
    differences = stream[lag:] - stream[:-lag]
    return np.copysign(np.sqrt(np.abs(differences)), differences)


def _compute_autocorrelation(signal: Signal) -> NDArray[np.float64]:
    """Return the normalized, unbiased autocorrelation for lags below half the signal's length."""
    lag_count = len(signal) // 2
    fft_size = cv2.getOptimalDFTSize(len(signal) + lag_count)
    sums = np.fft.irfft(np.abs(np.fft.rfft(signal, fft_size)) ** 2, fft_size)[:lag_count]
    return sums / sums[0] / (1 - np.arange(lag_count) / len(signal))


def _score_declared_stride(correlation: NDArray[np.float64], candidate: int, stride: int) -> float:
    """Return the correlation that `candidate` must exceed to replace the declared `stride`.

    This allows for interlaced video, whose rows correlate two apart, or one apart with a shift.
    """
    if candidate % stride == 0:
        return 2.5 * correlation[stride * 3 // 4 : stride * 5 // 4].max()
    if 2 * stride % candidate == 0:
        return correlation[stride]
    return max(correlation[stride], correlation[2 * stride])


def _measure_seam(gradient: Signal, stride: int) -> float:
    """Return the strongest column's median gradient over the 90th percentile of all columns'.

    It is large where padding begins, or where the image's right and left edges meet.
    """
    column_medians = np.median(np.abs(_reshape_to_rows(gradient, stride)), axis=0)
    return float(column_medians.max() / max(np.quantile(column_medians, 0.9), 1))


def _measure_boundary_contrast(
    stream: Signal, candidate: int, stride: int, row_bytes: int, color_step: int
) -> tuple[float, float]:
    """Return the (vertical, horizontal) contrast across the row boundaries of `stride`.

    Vertical neighbors are `candidate` bytes apart, and horizontal ones `color_step` bytes. Each
    value is relative to the contrast elsewhere, so about 1 means that the boundaries are false.
    """
    if candidate % stride == 0:  # every true boundary is also a declared boundary
        return 1, 1
    columns = np.arange(stride)
    shifted = columns + (candidate + stride // 2) % stride - stride // 2
    vertical = _measure_contrast(stream, candidate, stride, (shifted < 0) | (shifted >= stride))
    is_row_end = columns >= row_bytes - color_step
    horizontal = _measure_contrast(stream, stride - row_bytes + color_step, stride, is_row_end)
    # True and declared boundaries may coincide every few rows, as they do for 640 and 480.
    often_coincide = candidate // math.gcd(candidate, stride) <= 16
    return vertical, min(horizontal, 1) if often_coincide else horizontal


def _measure_contrast(stream: Signal, lag: int, stride: int, mask: NDArray[np.bool_]) -> float:
    """Return the mean difference at `lag` in the columns of `mask`, relative to the others."""
    differences = np.abs(_reshape_to_rows(_compute_differences(stream, lag), stride))
    column_means = differences.mean(axis=0) + 0.2  # a floor above quantization noise
    is_valid = ~np.isnan(column_means)
    inside, outside = column_means[is_valid & mask], column_means[is_valid & ~mask]
    return float(inside.mean() / outside.mean()) if inside.size and outside.size else 1


def _reshape_to_rows(signal: Signal, stride: int) -> Signal:
    """Return the complete rows of `signal`, with shape (row_count, stride)."""
    return signal[: len(signal) // stride * stride].reshape(-1, stride)
