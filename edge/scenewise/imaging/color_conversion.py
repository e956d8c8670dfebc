"""The YUV to RGB matrix, and conversion of full-resolution frames to BGR."""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.imaging.frame import YUV_COLOR_SPACES, ColorSpace, Frame

ROTATE_CODES = {  # for `cv2.rotate`, by clockwise degrees
    90: cv2.ROTATE_90_CLOCKWISE,
    180: cv2.ROTATE_180,
    270: cv2.ROTATE_90_COUNTERCLOCKWISE,
}
_CONVERSION_CODES = {
    "rgb": cv2.COLOR_RGB2BGR,
    "bgra": cv2.COLOR_BGRA2BGR,
    "gray": cv2.COLOR_GRAY2BGR,
    "i420": cv2.COLOR_YUV2BGR_I420,
    "nv12": cv2.COLOR_YUV2BGR_NV12,
    "yuyv": cv2.COLOR_YUV2BGR_YUY2,
}


@cache
def build_yuv_to_rgb_matrix(color_space: ColorSpace) -> NDArray[np.float32]:
    """Return the (3, 4) matrix that maps 8-bit (Y, U, V, 1) to (R, G, B) from 0 to 255."""
    is_full_range, red, blue = color_space
    u_gain, v_gain, green = 2 * (1 - blue), 2 * (1 - red), 1 - red - blue
    matrix = [[1, 0, v_gain], [1, -u_gain * blue / green, -v_gain * red / green], [1, u_gain, 0]]
    gains = np.multiply(matrix, 1 if is_full_range else 255 / np.array([219, 224, 224]))
    black_yuv = (color_space.luma_range[0], 128, 128)
    return np.column_stack([gains, -gains @ black_yuv]).astype(np.float32)


def convert_to_bgr(frame: Frame) -> NDArray:
    """Return `frame` as uint8 BGR of shape (height, width, 3). A BGR frame is not copied.

    A video frame is returned as a player displays it: upright, and with square pixels.
    """
    if frame.format == "bgr":
        return frame.pixels
    if frame.format in _CONVERSION_CODES:
        return cv2.cvtColor(frame.pixels, _CONVERSION_CODES[frame.format])
    # OpenCV has no conversion code for the full-range YUV formats.
    size, planes = (frame.width, frame.height), split_yuv_planes(frame)
    yuv = cv2.merge([cv2.resize(plane, size, interpolation=cv2.INTER_NEAREST) for plane in planes])
    return cv2.transform(yuv, build_yuv_to_rgb_matrix(YUV_COLOR_SPACES[frame.format])[::-1])


def split_yuv_planes(frame: Frame) -> tuple[NDArray, ...]:
    """Return the 2-D Y, U and V planes of a YUV frame, as views if its buffer is contiguous."""
    pixels = frame.pixels
    if frame.format.startswith("yuyv"):
        return pixels[:, :, 0], pixels[:, ::2, 1], pixels[:, 1::2, 1]
    luma, chroma = pixels[: frame.height, :, 0], pixels[frame.height :, :, 0]
    if frame.format.startswith("nv12"):
        return luma, chroma[:, ::2], chroma[:, 1::2]
    return luma, *chroma.reshape(2, -1, frame.width // 2)
