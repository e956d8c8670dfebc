"""Wraps FFmpeg's output as a `Frame`, and defers every conversion until its result is needed."""

import math
import re
import threading
from functools import cached_property
from typing import Any

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from scenewise.imaging.bit_depth import convert_to_8_bits
from scenewise.imaging.color_conversion import ROTATE_CODES
from scenewise.imaging.frame import ColorSpace, DisplayTransform, Frame, Planes, check_frame_size

_PLANAR_FORMAT_PATTERN = re.compile(r"(?:gray|yuv[aj]?4\d\dp)(?:(\d+)([lb])e)?")  # bits, byte order
_LIMITED_RANGE, _FULL_RANGE, _BT601 = 1, 2, 5  # FFmpeg's enum values
# The weights of red and blue in luma, by ITU-T H.273 matrix code. FFmpeg treats others as BT.601.
_LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),  # BT.709
    4: (0.30, 0.11),  # FCC
    7: (0.212, 0.087),  # SMPTE 240M
    9: (0.2627, 0.0593),  # BT.2020
}
_MIN_RAW_SENSOR_BITS = 14  # grayscale of this depth is raw counts, which seldom fill their range


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.reformatter = VideoReformatter()  # creating one takes as long as converting a frame


_thread_state = _ThreadState()


class DecodedFrame(Frame):
    """An upright BGR frame with square pixels. Resizing reads `planes`, and needs no conversion."""

    def __init__(
        self, av_frame: av.VideoFrame, transform: DisplayTransform, is_corrupted: bool
    ) -> None:
        self._av_frame, self._transform = av_frame, transform
        scaled_width = max(1, round(av_frame.width * transform.pixel_aspect))
        self._unrotated_size = scaled_width, av_frame.height
        self.width, self.height = self._unrotated_size[:: -1 if transform.rotate % 180 else 1]
        self.format, self.is_corrupted = "bgr", is_corrupted
        check_frame_size(self.width, self.height)

    @cached_property
    def planes(self) -> Planes | None:
        """The decoder's planes at 8 bits, or None unless they are planar YUV or grayscale."""
        av_frame, av_planes = self._av_frame, self._av_frame.planes[:3]
        match = _PLANAR_FORMAT_PATTERN.fullmatch(av_frame.format.name)
        if not match or av_planes[0].line_size < 0:
            return None
        weights, is_gray = _LUMA_WEIGHTS.get(av_frame.colorspace, ()), len(av_planes) != 3
        color_space = None if is_gray else ColorSpace(_is_full_range(av_frame), *weights)
        bit_depth = int(match[1] or 8)
        dtype = "u1" if bit_depth == 8 else "<u2" if match[2] == "l" else ">u2"
        arrays = []
        for plane in av_planes:
            array = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
            if bit_depth != 8:
                array = _reduce_to_8_bits(array[:, : plane.width], bit_depth, is_gray)
            arrays.append(array)
        widths = tuple(plane.width for plane in av_planes)
        return Planes(tuple(arrays), widths, color_space, self._transform)

    @cached_property
    def pixels(self) -> NDArray:  # type: ignore[override]
        """The image as displayed: uint8 BGR of shape (height, width, 3)."""
        pixels = self._convert_stored_pixels()
        if self._transform.pixel_aspect != 1:
            pixels = cv2.resize(pixels, self._unrotated_size)
        if self._transform.mirror:
            pixels = cv2.flip(pixels, 1)
        if self._transform.rotate:
            pixels = cv2.rotate(pixels, ROTATE_CODES[self._transform.rotate])
        return np.ascontiguousarray(pixels)

    def _convert_stored_pixels(self) -> NDArray:
        """Return uint8 BGR in the stored size and orientation."""
        av_frame = self._av_frame
        if av_frame.format.name.startswith("gray") and (planes := self.planes):
            return cv2.cvtColor(planes.arrays[0][:, : av_frame.width], cv2.COLOR_GRAY2BGR)
        matrix = av_frame.colorspace if av_frame.colorspace in _LUMA_WEIGHTS else _BT601
        color_range = _FULL_RANGE if _is_full_range(av_frame) else _LIMITED_RANGE
        return _thread_state.reformatter.reformat(
            av_frame, format="bgr24", src_colorspace=matrix, src_color_range=color_range, threads=1
        ).to_ndarray()


def read_display_transform(av_frame: av.VideoFrame, pixel_aspect: float) -> DisplayTransform:
    """Return the mirroring and the rotation, rounded to 90°, in the frame's display matrix."""
    # `av_frame.side_data` would create a reference cycle, which only the garbage collector frees.
    matrix: Any = SideDataContainer(av_frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return DisplayTransform(pixel_aspect)
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    is_mirrored = a * d < b * c
    angle = math.atan2(-b, -a) if is_mirrored else math.atan2(b, a)
    return DisplayTransform(pixel_aspect, is_mirrored, round(angle / (math.pi / 2)) % 4 * 90)


def _is_full_range(av_frame: av.VideoFrame) -> bool:
    return av_frame.color_range == _FULL_RANGE or av_frame.format.name.startswith("yuvj")


def _reduce_to_8_bits(samples: NDArray, bit_depth: int, is_gray: bool) -> NDArray:
    """Return `samples` as uint8. For raw gray sensor data, the range is detected first."""
    samples = samples.astype(np.uint16, copy=False)
    if is_gray and bit_depth >= _MIN_RAW_SENSOR_BITS:
        return np.ascontiguousarray(convert_to_8_bits(samples))
    return cv2.convertScaleAbs(samples, alpha=2.0 ** (8 - bit_depth))
