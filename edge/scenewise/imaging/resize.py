"""Resizes a frame of any size and pixel format to a small square RGB image, by area averaging.

Only the region of interest is read, once, in the camera's pixel format. Color conversion and
rotation are applied to the small result.
"""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.backends import simd
from scenewise.backends.jit import INT, U, inline_kernel, input_array, kernel, output_array
from scenewise.imaging.color_conversion import ROTATE_CODES, build_yuv_to_rgb_matrix
from scenewise.imaging.frame import CHANNEL_COUNTS, YUV_COLOR_SPACES, DisplayTransform, Frame
from scenewise.imaging.view import Region, View

WEIGHT_SUM = 256  # the integer filter weights along each axis sum to this
BLOCK_SIZE = 4  # output rows, and output columns, that the kernel computes together
# Input rows are skipped once both of these are reached, because more rows would only cost time.
_MIN_SAMPLES_PER_PIXEL = 40  # input pixels averaged into each output pixel, against noise
_MIN_INPUT_ROWS = 480  # in the whole region, against aliasing
_CACHE_LINE_BYTES = 64
_PIXEL_LANES = 4 * BLOCK_SIZE  # up to four samples of a pixel, from each row of a block
_Y, _U, _V, _GRAY = (0, -1, -1), (-1, 0, -1), (-1, -1, 0), (0, 0, 0)  # values of `channel_offsets`
_IDENTITY_TRANSFORM = DisplayTransform()

ResizedImage = NDArray[np.float32]  # (3, input_size, input_size): red, green and blue, 0 to 255


class _PlaneLayout(NamedTuple):
    """The position of one plane in a byte buffer, and the output channels that it provides."""

    offset: int
    width: int
    height: int
    row_stride: int  # in bytes
    pixel_stride: int  # in bytes
    channel_offsets: tuple[int, int, int]  # each channel's byte within a pixel, or -1 if absent


_Layouts = tuple[_PlaneLayout, ...]  # of all planes of a frame


class _ResamplePlan(NamedTuple):
    """The arguments of `_resample` for one plane. A tap is an input row or column of a filter."""

    row_offsets: NDArray  # (size, tap count): where each row's first used byte is in the buffer
    row_weights: NDArray
    column_offsets: NDArray  # (size, tap count): where each pixel is in the interleaved rows
    column_weights: NDArray
    row_bytes: int  # to read from each row; at least one cache line
    channel_offsets: NDArray


def resize_frame(frame: Frame, view: View, size: int, max_aspect: float = np.inf) -> ResizedImage:
    """Return the region of `frame` that `view` selects, upright, as RGB of shape (3, size, size).

    A region with an aspect ratio beyond `max_aspect` is center-cropped first. The remainder is
    stretched to a square. `size` must be a multiple of BLOCK_SIZE.
    """
    if planes := frame.planes:
        arrays, widths, color_space, transform = planes
        layouts = _build_video_layouts(tuple(array.shape for array in arrays), widths)
        buffers = [array.ravel() for array in arrays]
    else:
        color_space, transform = YUV_COLOR_SPACES.get(frame.format), _IDENTITY_TRANSFORM
        layouts = _build_buffer_layouts(frame.format, frame.width, frame.height)
        buffers = [frame.pixels.ravel()] * len(layouts)
    image = np.empty((3, size, size), np.float32)
    plans = _build_plans(layouts, transform, view, size, max_aspect)
    for buffer, (min_bytes, plan) in zip(buffers, plans, strict=True):
        padded = np.pad(buffer, (0, _CACHE_LINE_BYTES)) if min_bytes > len(buffer) else buffer
        _resample(padded, *plan, image)
    if color_space:
        matrix = build_yuv_to_rgb_matrix(color_space)
        _convert_yuv_to_rgb(image.reshape(3, -1), matrix, color_space.luma_range[0])
    if transform.mirror:
        image = np.ascontiguousarray(image[:, :, ::-1])
    if not (degrees := (transform.rotate + view.rotate) % 360):
        return image
    rotated = np.empty_like(image)
    for source, destination in zip(image, rotated, strict=True):
        cv2.rotate(source, ROTATE_CODES[degrees], destination)
    return rotated


def crop_to_aspect(region: Region, width: float, height: int, max_aspect: float) -> Region:
    """Return `region` of a `width` × `height` frame, center-cropped to `max_aspect` either way."""
    left, top, right, bottom = region
    aspect = (right - left) * width / ((bottom - top) * height)
    trim_x = (right - left) * max(0, 1 - max_aspect / aspect) / 2
    trim_y = (bottom - top) * max(0, 1 - max_aspect * aspect) / 2
    return left + trim_x, top + trim_y, right - trim_x, bottom - trim_y


@lru_cache(maxsize=256)
def _build_plans(
    layouts: _Layouts, transform: DisplayTransform, view: View, size: int, max_aspect: float
) -> list[tuple[int, _ResamplePlan]]:
    """Return, for each plane, the buffer length that its cache-line reads need, and its plan."""
    degrees = (transform.rotate + view.rotate) % 360
    region = view.with_overrides(rotate=degrees).get_unrotated_region()
    display_width = layouts[0].width * transform.pixel_aspect
    left, top, right, bottom = crop_to_aspect(region, display_width, layouts[0].height, max_aspect)
    if transform.mirror:
        left, right = 1 - right, 1 - left
    plans = []
    for offset, width, height, row_stride, pixel_stride, channel_offsets in layouts:
        first_columns, column_weights = _build_box_filter(left * width, right * width, size, width)
        first_rows, row_weights = _build_box_filter(top * height, bottom * height, size, height)
        rows = first_rows[:, None] + np.arange(row_weights.shape[1])
        columns_per_pixel = (right - left) * width / size
        tap_count = ceil(max(2, _MIN_INPUT_ROWS / size, _MIN_SAMPLES_PER_PIXEL / columns_per_pixel))
        if rows.shape[1] > 1.5 * tap_count:
            rows, row_weights = _subsample_rows(rows, row_weights, tap_count)
        columns = (first_columns - first_columns[0])[:, None] + np.arange(column_weights.shape[1])
        plan = _ResamplePlan(
            row_offsets=offset + rows * row_stride + first_columns[0] * pixel_stride,
            row_weights=row_weights.astype(np.uint16),
            column_offsets=columns * pixel_stride * BLOCK_SIZE,
            column_weights=column_weights.astype(np.uint16),
            row_bytes=max((int(columns.max()) + 1) * pixel_stride, _CACHE_LINE_BYTES),
            channel_offsets=np.array(channel_offsets),
        )
        plans.append((int(plan.row_offsets.max()) + _CACHE_LINE_BYTES, plan))
    return plans


@lru_cache(maxsize=256)
def _build_buffer_layouts(format: str, width: int, height: int) -> _Layouts:
    """Return the planes of a contiguous buffer in the pixel format `format`."""
    format, area, chroma_width = format.removesuffix("_full"), width * height, width // 2
    pixel_stride = CHANNEL_COUNTS[format]
    luma = _PlaneLayout(0, width, height, width * pixel_stride, pixel_stride, _Y)
    if format == "i420":
        u_plane = _PlaneLayout(area, chroma_width, height // 2, chroma_width, 1, _U)
        return luma, u_plane, u_plane._replace(offset=area + area // 4, channel_offsets=_V)
    if format == "nv12":
        return luma, _PlaneLayout(area, chroma_width, height // 2, width, 2, (-1, 0, 1))
    if format == "yuyv":
        return luma, _PlaneLayout(0, chroma_width, height, 2 * width, 4, (-1, 1, 3))
    channel_offsets = {"rgb": (0, 1, 2), "gray": _GRAY}.get(format, (2, 1, 0))
    return (luma._replace(channel_offsets=channel_offsets),)


@lru_cache(maxsize=256)
def _build_video_layouts(shapes: tuple[tuple[int, int], ...], widths: tuple[int, ...]) -> _Layouts:
    """Return the layouts of a video decoder's planes. Each has a buffer of (height, stride)."""
    channels = (_Y, _U, _V) if len(shapes) == 3 else (_GRAY,)
    return tuple(
        _PlaneLayout(0, width, height, stride, 1, channel_offsets)
        for (height, stride), width, channel_offsets in zip(shapes, widths, channels, strict=True)
    )


def _build_box_filter(start: float, end: float, size: int, length: int) -> tuple[NDArray, NDArray]:
    """Return a filter that averages pixels `start` to `end` of an axis of `length` into `size`.

    The result is each output pixel's first input index, with shape (size,), and the weights from
    that index on, with shape (size, tap count). The window is at least one input pixel wide, which
    makes upscaling bilinear.
    """
    pitch = (end - start) / size
    window = min(max(pitch, 1.0), length)
    starts = np.clip(start + (np.arange(size) + 0.5) * pitch - window / 2, 0, length - window)
    first_indices = np.floor(starts + 1e-9).astype(np.int64)
    tap_count = min(length, int(np.ceil(starts + window - 1e-9 - first_indices).max()))
    first_indices = np.minimum(first_indices, length - tap_count)
    pixel_edges = first_indices[:, None] + np.arange(tap_count + 1)
    cumulative_weights = np.clip((pixel_edges - starts[:, None]) / window, 0, 1)
    return first_indices, np.diff(np.rint(cumulative_weights * WEIGHT_SUM))


def _subsample_rows(rows: NDArray, weights: NDArray, tap_count: int) -> tuple[NDArray, NDArray]:
    """Return `tap_count` evenly spaced rows of each filter window, and equal weights for them."""
    quantiles = (np.arange(tap_count) + 0.5) / tap_count * WEIGHT_SUM
    indices = (weights.cumsum(axis=1)[:, None, :] < quantiles[:, None]).sum(axis=2)
    equal_weights = np.diff(np.rint(np.linspace(0, WEIGHT_SUM, tap_count + 1)))
    return np.take_along_axis(rows, indices, axis=1), np.tile(equal_weights, (len(rows), 1))


@inline_kernel
def _filter_block(
    array: NDArray, offsets: NDArray, weights: NDArray, first: int, shift: int, initial: NDArray
) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return the SIMD vectors of outputs `first` to `first + 3`.

    Each is `initial`, plus each tap's weight times the vector at the tap's offset plus `shift`.
    """
    i0, i1, i2, i3 = U(first), U(first + 1), U(first + 2), U(first + 3)
    sum0 = sum1 = sum2 = sum3 = initial
    for tap in range(offsets.shape[1]):
        sum0 = simd.add_scaled(sum0, weights[i0, tap], array, offsets[i0, tap] + shift)
        sum1 = simd.add_scaled(sum1, weights[i1, tap], array, offsets[i1, tap] + shift)
        sum2 = simd.add_scaled(sum2, weights[i2, tap], array, offsets[i2, tap] + shift)
        sum3 = simd.add_scaled(sum3, weights[i3, tap], array, offsets[i3, tap] + shift)
    return sum0, sum1, sum2, sum3


_FILTER_TYPES = input_array("int64", 2), input_array("uint16", 2)  # offsets and weights
_PLAN_TYPES = *_FILTER_TYPES, *_FILTER_TYPES, INT, input_array("int64", 1)  # `_ResamplePlan`


@kernel((input_array("uint8", 1), *_PLAN_TYPES, output_array("float32", 3)))
def _resample(
    buffer: NDArray,
    row_offsets: NDArray,
    row_weights: NDArray,
    column_offsets: NDArray,
    column_weights: NDArray,
    row_bytes: int,
    channel_offsets: NDArray,
    image: NDArray,
) -> None:
    """Filter one plane of `buffer` into its channels of `image`. See `_ResamplePlan`."""
    # 8-bit samples times weights that sum to 256 fit in 16 bits. Four filtered rows are
    # interleaved, so one vector holds a pixel of each row and one multiplication weights them all.
    size = len(row_offsets)
    rounding = simd.broadcast_scalar(np.uint16(WEIGHT_SUM // 2), _CACHE_LINE_BYTES)
    zero = simd.broadcast_scalar(np.uint16(0), _PIXEL_LANES)
    interleaved = np.empty(BLOCK_SIZE * row_bytes + _PIXEL_LANES, np.uint8)
    sums, planes = np.empty(size * _PIXEL_LANES, np.uint16), np.empty((4, size), np.uint64)
    words = sums.view(np.uint64)  # a word holds one sample from each of the four rows
    for top in range(0, size, BLOCK_SIZE):
        # The vertical pass, one cache line at a time.
        next_top = U(min(top + BLOCK_SIZE, size - BLOCK_SIZE))
        for start in range(0, row_bytes, _CACHE_LINE_BYTES):
            offset = min(start, row_bytes - _CACHE_LINE_BYTES)
            for tap in range(row_offsets.shape[1]):  # a new frame is not in the CPU cache
                for row in range(BLOCK_SIZE):
                    simd.prefetch(buffer, row_offsets[next_top + U(row), tap] + offset)
            filtered_rows = _filter_block(buffer, row_offsets, row_weights, top, offset, rounding)
            simd.store_interleaved(filtered_rows, interleaved, BLOCK_SIZE * offset)
        # The horizontal pass.
        for left in range(0, size, BLOCK_SIZE):
            pixels = _filter_block(interleaved, column_offsets, column_weights, left, 0, zero)
            for x in range(BLOCK_SIZE):
                simd.store_vector(pixels[x], sums, (left + x) * _PIXEL_LANES)
        # De-interleave the samples and the rows, and convert from fixed point.
        for x in range(size):
            for sample in range(4):
                planes[sample, x] = words[4 * x + sample]
        for channel in range(3):
            if channel_offsets[channel] < 0:
                continue
            for row in range(BLOCK_SIZE):
                plane, y, shift = U(channel_offsets[channel]), U(top + row), U(16 * row)
                for x in range(size):
                    value = np.float32(np.uint16(planes[plane, x] >> shift))
                    image[channel, y, x] = value * np.float32(1 / WEIGHT_SUM)


@inline_kernel
def _clip_intensity(value: float) -> float:
    return min(max(value, np.float32(0)), np.float32(255))  # type: ignore[return-value]


@kernel((output_array("float32", 2), input_array("float32", 2), INT))
def _convert_yuv_to_rgb(channels: NDArray, matrix: NDArray, black: int) -> None:
    """Convert (3, pixel count) `channels` in place. Luma is clipped at `black`, as in OpenCV."""
    first, second, third = channels[0], channels[1], channels[2]
    luma_gain, red_v, red_offset = matrix[0, 0], matrix[0, 2], matrix[0, 3]
    green_u, green_v, green_offset = matrix[1, 1], matrix[1, 2], matrix[1, 3]
    blue_u, blue_offset = matrix[2, 1], matrix[2, 3]
    for i in range(len(first)):
        y, u, v = luma_gain * max(first[i], np.float32(black)), second[i], third[i]
        first[i] = _clip_intensity(y + red_v * v + red_offset)
        second[i] = _clip_intensity(y + green_u * u + green_v * v + green_offset)
        third[i] = _clip_intensity(y + blue_u * u + blue_offset)
