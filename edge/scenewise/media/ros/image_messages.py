"""Converts ROS `Image` and `CompressedImage` messages to BGR frames."""

import re
import struct
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from rosbags.typesys import Stores, get_typestore

from scenewise.errors import BadFrame
from scenewise.imaging.bit_depth import convert_to_8_bits
from scenewise.imaging.frame import Frame, check_frame_size
from scenewise.media.images.jpeg import JPEG_SIGNATURE
from scenewise.media.images.opencv_decoder import build_unsupported_error, decode_image
from scenewise.media.images.reader import decode_jpeg
from scenewise.media.ros.storage import Topic

_CHANNEL_LAYOUTS = {  # channel count, and OpenCV's code for the conversion to BGR
    "mono": (1, cv2.COLOR_GRAY2BGR),
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "bayer_rggb": (1, cv2.COLOR_BayerRGGB2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerBGGR2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGBRG2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGRBG2BGR),
}
_ENCODINGS = {  # bytes per sample, channel count, conversion code
    **{f"{name}8": (1, *layout) for name, layout in _CHANNEL_LAYOUTS.items()},
    **{f"{name}16": (2, *layout) for name, layout in _CHANNEL_LAYOUTS.items()},
    **dict.fromkeys(("yuv422", "uyvy"), (1, 2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (1, 2, cv2.COLOR_YUV2BGR_YUY2)),
    "nv12": (1, 1, cv2.COLOR_YUV2BGR_NV12),
    "nv21": (1, 1, cv2.COLOR_YUV2BGR_NV21),
}
_ALIASES = {"8uc1": "mono8", "8uc3": "bgr8", "8uc4": "bgra8"}  # OpenCV's type names
_ALIASES |= {"16uc1": "mono16", "16uc3": "bgr16", "16uc4": "bgra16"}
_ENCODINGS |= {alias: _ENCODINGS[name] for alias, name in _ALIASES.items()}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_REMEDY = "Record the camera as rgb8, bgr8 or mono8, or as JPEG or PNG."
_get_typestore = cache(get_typestore)


def deserialize_message(data: bytes, topic: Topic) -> Any:
    """Return an `Image` or a `CompressedImage`. Both are the same in every ROS 2 release."""
    if topic.serialization == "ros1":
        return _get_typestore(Stores.ROS1_NOETIC).deserialize_ros1(data, topic.message_type)
    return _get_typestore(Stores.ROS2_HUMBLE).deserialize_cdr(data, topic.message_type)


def is_depth_image(message: Any, topic: str) -> bool:
    """Return whether `message` is a depth image.

    Thermal cameras also publish 16-bit grayscale, so for that encoding the name of `topic` decides.
    """
    encoding = (message.format if hasattr(message, "format") else message.encoding).lower()
    if encoding.startswith(("32fc1", "64fc1")) or "compresseddepth" in encoding:
        return True
    return encoding.startswith(("16uc1", "mono16")) and "depth" in topic.lower()


def decode_message(message: Any) -> Frame:
    """Return an `Image` or a `CompressedImage` as an 8-bit BGR frame, or raise BadFrame."""
    try:
        decode = _decode_compressed_image if hasattr(message, "format") else _decode_raw_image
        return Frame(decode(message))
    except cv2.error:  # for example, YUV with an odd width
        raise BadFrame("its size is invalid for its encoding. Check the camera's driver.") from None


def _decode_raw_image(image: Any) -> NDArray:
    encoding = image.encoding.lower()
    if encoding not in _ENCODINGS:
        raise build_unsupported_error(f"{image.encoding!r} pixels", _REMEDY)
    sample_bytes, channel_count, conversion_code = _ENCODINGS[encoding]
    check_frame_size(image.width, image.height)
    pixel_bytes = channel_count * sample_bytes
    row_count, stride, row_bytes = image.height, image.step, image.width * pixel_bytes
    if encoding.startswith("nv"):  # drivers count the chroma rows in `height`, `step` or neither
        if len(image.data) != row_count * stride:
            row_count = row_count * 3 // 2
        elif 2 * stride >= 3 * row_bytes:
            row_count, stride = row_count * 3 // 2, stride * 2 // 3
    if not (row_count and 0 < row_bytes <= stride and row_count * stride <= len(image.data)):
        raise BadFrame(
            f"{len(image.data)} bytes with step={image.step} do not match {image.width}×"
            f"{image.height} {image.encoding}. Check the camera's driver."
        )
    dtype = np.dtype(f"{'>' if image.is_bigendian else '<'}u{sample_bytes}")
    shape, strides = (row_count, image.width, channel_count), (stride, pixel_bytes, sample_bytes)
    pixels = np.ndarray(shape, dtype, image.data, 0, strides)
    return _convert_to_8_bit_bgr(np.ascontiguousarray(pixels, f"u{sample_bytes}"), conversion_code)


def _decode_compressed_image(image: Any) -> NDArray:
    """`image.format` is "jpeg", or "SOURCE; jpeg compressed STORED" with two pixel encodings."""
    data, (source, _, details) = image.data.tobytes(), image.format.lower().partition(";")
    if "compresseddepth" in source + details:
        raise build_unsupported_error("compressed depth", "Name a camera's topic instead.")
    pixels: NDArray | None = None
    if data.startswith(JPEG_SIGNATURE):
        pixels = decode_jpeg(data).pixels
    elif data.startswith(_PNG_SIGNATURE) and len(data) > 24:
        check_frame_size(*struct.unpack_from(">II", data, 16))
        pixels = decode_image(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    elif not re.search("jpe?g|png|^$", source + details):
        raise build_unsupported_error(f"{image.format!r} frames", _REMEDY)
    if pixels is None:
        raise BadFrame("not a complete JPEG or PNG. Check the camera's driver.")
    stored = details.partition("compressed")[2].strip()
    if details and source.startswith(("rgb", "bgr")) and not stored.startswith("bgr"):
        return _convert_to_8_bit_bgr(pixels, cv2.COLOR_RGB2BGR)  # as ROS's own subscriber does
    if source.startswith("bayer") and source in _ENCODINGS and stored in ("", source):
        return _convert_to_8_bit_bgr(np.ascontiguousarray(pixels[:, :, :1]), _ENCODINGS[source][2])
    return _convert_to_8_bit_bgr(pixels, None)


def _convert_to_8_bit_bgr(pixels: NDArray, conversion_code: int | None) -> NDArray:
    if conversion_code is not None:
        pixels = cv2.cvtColor(pixels, conversion_code)
    return convert_to_8_bits(pixels) if pixels.dtype == np.uint16 else pixels
