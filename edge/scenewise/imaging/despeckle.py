"""Detects and removes salt-and-pepper noise, from hot pixels or an analog video link.

Area averaging does not remove this noise, even from a large frame. A median filter does, but it
costs time and fine texture, so it is applied only to frames in which the noise is detected.

An outlier is a sample that differs from all four neighbors by more than a threshold. A speckle is
an outlier that is black or white.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, U, inline_kernel, input_array, kernel
from scenewise.imaging.color_conversion import split_yuv_planes
from scenewise.imaging.frame import YUV_COLOR_SPACES, ColorSpace, Frame, Planes

_THRESHOLD, _MIN_FRACTION = 48, 0.01  # an intensity out of 255, and a fraction of the samples
# A speckle in only one of red, green and blue is not black or white in luma, where it resembles
# fine texture. Unlike texture, it is also an outlier in chroma, which subsampling may divide by 4.
_CHROMA_THRESHOLD, _MIN_CHROMA_FRACTION = _THRESHOLD // 4, 0.05
# Detection runs on every frame, so it reads only the middle of a few rows.
_SCANNED_ROWS, _SCANNED_BYTES = 8, 768
_ALL_BYTES, _EVEN_BYTES, _ODD_BYTES = -1, 0, 1  # which bytes of a row are samples

_SampleLayout = tuple[NDArray, int, int, int]  # the first four arguments of `_measure_fractions`


class _FilteredVideoFrame(Frame):
    """A video frame with replaced `planes`, for `resize_frame`. It has no `pixels`."""

    def __init__(self, frame: Frame, planes: Planes) -> None:
        self.width, self.height, self._planes = frame.width, frame.height, planes
        self.format, self.is_corrupted = frame.format, frame.is_corrupted

    @property
    def planes(self) -> Planes:
        return self._planes


def despeckle_frame(frame: Frame) -> Frame:
    """Return `frame` after a 3×3 median filter if it has speckles, or else with the same pixels.

    YUV is filtered plane by plane, since conversion would spread a chroma speckle over 4 pixels.
    """
    is_corrupted = frame.is_corrupted
    if not (frame.planes or frame.pixels.flags.c_contiguous):  # `resize_frame` reuses this copy
        frame = Frame(np.ascontiguousarray(frame.pixels), frame.format, is_corrupted=is_corrupted)
    if not _has_speckles(frame):
        return frame
    if (planes := frame.planes) and planes.color_space:
        pairs = zip(planes.arrays, planes.widths, strict=True)
        arrays: list[NDArray] = [cv2.medianBlur(array[:, :width], 3) for array, width in pairs]
        return _FilteredVideoFrame(frame, planes._replace(arrays=tuple(arrays)))
    if frame.format not in YUV_COLOR_SPACES:
        return Frame(cv2.medianBlur(frame.pixels, 3), frame.format, is_corrupted=is_corrupted)
    result = Frame(np.empty_like(frame.pixels), frame.format, is_corrupted=is_corrupted)
    for source, destination in zip(split_yuv_planes(frame), split_yuv_planes(result), strict=True):
        destination[:] = cv2.medianBlur(source, 3)
    return result


def measure_speckle_fraction(pixels: NDArray) -> float:
    """Return the fraction of speckles in a few rows of uint8 (height, width, channels) `pixels`."""
    height, width, channel_count = pixels.shape
    rows, row_bytes = pixels.reshape(height, -1), width * channel_count
    return _measure_fractions(rows, row_bytes, channel_count, _ALL_BYTES, 0, 255, _THRESHOLD)[0]


def _has_speckles(frame: Frame) -> bool:
    """Return whether the frame has enough salt-and-pepper noise to need a median filter."""
    if planes := frame.planes:
        color_space = planes.color_space or ColorSpace(is_full_range=True)
    elif frame.format in YUV_COLOR_SPACES:
        color_space = YUV_COLOR_SPACES[frame.format]
    else:
        return measure_speckle_fraction(frame.pixels) >= _MIN_FRACTION
    luma, *chroma = _get_sample_layouts(frame)
    black, white = color_space.luma_range
    threshold = _THRESHOLD * (white - black) // 255
    speckle_fraction, outlier_fraction = _measure_fractions(*luma, black, white, threshold)
    return speckle_fraction >= _MIN_FRACTION or (
        outlier_fraction >= _MIN_FRACTION
        and any(
            _measure_fractions(*layout, black, white, _CHROMA_THRESHOLD)[1] >= _MIN_CHROMA_FRACTION
            for layout in chroma
        )
    )


def _get_sample_layouts(frame: Frame) -> list[_SampleLayout]:
    """Return the luma, then any chroma, of a video frame or a YUV frame, without copying."""
    if planes := frame.planes:
        pairs = zip(planes.arrays, planes.widths, strict=True)
        return [(array, width, 1, _ALL_BYTES) for array, width in pairs]
    rows, width = frame.pixels.reshape(len(frame.pixels), -1), frame.width
    if frame.format.startswith("yuyv"):
        return [(rows, 2 * width, 2, _EVEN_BYTES), (rows, 2 * width, 4, _ODD_BYTES)]
    luma, chroma = (rows[: frame.height], width, 1, _ALL_BYTES), rows[frame.height :]
    if frame.format.startswith("nv12"):
        return [luma, (chroma, width, 2, _ALL_BYTES)]
    return [luma, (chroma.reshape(-1, width // 2), width // 2, 1, _ALL_BYTES)]


@inline_kernel
def _subtract_absolute(a: np.uint8, b: np.uint8) -> np.uint8:
    return np.uint8(max(a, b) - min(a, b))


@kernel((input_array("uint8", 2), INT, INT, INT, INT, INT, INT))
def _measure_fractions(
    rows: NDArray, row_bytes: int, stride: int, parity: int, black: int, white: int, threshold: int
) -> tuple[float, float]:
    """Return the fractions of the scanned samples that are speckles, and that are outliers.

    `row_bytes` excludes padding. `stride` is the distance in bytes between horizontal neighbors.
    `parity` is _ALL_BYTES, _EVEN_BYTES or _ODD_BYTES.
    """
    height = len(rows)
    speckle_count = outlier_count = sample_count = 0
    margin = max(stride, (row_bytes - _SCANNED_BYTES) // 2)
    low, high, max_difference = np.uint8(black), np.uint8(white), np.uint8(threshold)
    parity_mask, remainder = np.uint8(parity != _ALL_BYTES), np.uint8(parity == _ODD_BYTES)
    for y in range(1, height - 1, max(1, height // _SCANNED_ROWS)):
        speckles = outliers = samples = np.uint16(0)  # narrow counters fit more lanes in a vector
        for i in range(row_bytes - 2 * margin):
            x, step = U(margin + i), U(stride)
            value = rows[y, x]
            difference = min(
                _subtract_absolute(value, rows[y, x - step]),
                _subtract_absolute(value, rows[y, x + step]),
                _subtract_absolute(value, rows[y - 1, x]),
                _subtract_absolute(value, rows[y + 1, x]),
            )
            is_sample = np.uint8(np.uint8(x) & parity_mask) == remainder
            is_outlier = is_sample & (difference > max_difference)
            speckles = np.uint16(speckles + (is_outlier & ((value <= low) | (value >= high))))
            outliers = np.uint16(outliers + is_outlier)
            samples = np.uint16(samples + is_sample)
        speckle_count += int(speckles)
        outlier_count += int(outliers)
        sample_count += int(samples)
    return speckle_count / max(sample_count, 1), outlier_count / max(sample_count, 1)
