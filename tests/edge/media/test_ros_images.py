import numpy as np
import pytest

from scenewise.errors import BadFrame
from scenewise.media.ros.image_messages import decode_message, deserialize_message
from scenewise.media.ros.storage import Topic
from tests.support.bags import (
    COMPRESSED_IMAGE_TYPE,
    build_compressed_message,
    build_image_message,
    serialize_message,
)

ROWS, COLUMNS = np.mgrid[:24, :32]
BGR = np.dstack([30 + ROWS, 100 + COLUMNS, 220 - ROWS - COLUMNS]).astype(np.uint8)
RGB, GRAY = BGR[..., ::-1], (8 * COLUMNS).astype(np.uint8)
B, G, R = BGR.transpose(2, 0, 1) / 255
Y = 16 + 65.481 * R + 128.553 * G + 24.966 * B  # BT.601
U = 128 - 37.797 * R - 74.203 * G + 112 * B
V = 128 + 112 * R - 93.786 * G - 18.214 * B


def convert_to_16_bits(pixels, order="<"):
    return (pixels.astype(np.uint16) * 256 + 77).astype(f"{order}u2")


def interleave_planes(*planes, shape):
    return np.dstack(planes).round().astype(np.uint8).reshape(shape)


def build_bayer_mosaic(order):
    channels = np.reshape(["bgr".index(letter) for letter in order], (2, 2))
    return BGR[ROWS, COLUMNS, channels[ROWS % 2, COLUMNS % 2]]


def build_semi_planar(first, second):
    chroma = interleave_planes(first[::2, ::2], second[::2, ::2], shape=(12, 32))
    return np.vstack([interleave_planes(Y, shape=(24, 32)), chroma])


YUYV = interleave_planes(Y[:, ::2], U[:, ::2], Y[:, 1::2], V[:, ::2], shape=(24, 32, 2))
PIXELS_BY_ENCODING = {
    **dict.fromkeys(("bgr8", "8UC3"), BGR),
    "rgb8": RGB,
    "rgba8": np.dstack([RGB, GRAY]),
    "bgra8": np.dstack([BGR, GRAY]),
    "rgb16": convert_to_16_bits(RGB, ">"),
    "bgra16": convert_to_16_bits(np.dstack([BGR, GRAY])),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), YUYV),
    **dict.fromkeys(("yuv422", "uyvy"), YUYV[..., ::-1]),
    **{f"bayer_{order}8": build_bayer_mosaic(order) for order in ("rggb", "bggr", "gbrg", "grbg")},
    "bayer_grbg16": convert_to_16_bits(build_bayer_mosaic("grbg"), ">"),
    "nv12": build_semi_planar(U, V),
    "nv21": build_semi_planar(V, U),
}


def round_trip_message(message, is_ros1=False):
    topic = Topic(message[0], "ros1" if is_ros1 else "cdr")
    return decode_message(deserialize_message(serialize_message(message, is_ros1), topic)).pixels


@pytest.mark.parametrize("encoding", PIXELS_BY_ENCODING)
@pytest.mark.parametrize(("padding", "is_ros1"), [(0, False), (5, True)])
def test_raw_encoding_is_converted_to_bgr(encoding, padding, is_ros1):
    message = build_image_message(PIXELS_BY_ENCODING[encoding], encoding, padding, height=24)
    np.testing.assert_allclose(round_trip_message(message, is_ros1).astype(int), BGR, atol=3)


@pytest.mark.parametrize("fields", [{"height": 36}, {"height": 24, "step": 48}])
def test_nv12_height_or_step_may_include_chroma(fields):
    actual = round_trip_message(build_image_message(PIXELS_BY_ENCODING["nv12"], "nv12", **fields))
    np.testing.assert_allclose(actual.astype(int), BGR, atol=3)


@pytest.mark.parametrize(
    "message",
    [
        build_image_message(GRAY, "mono8", 3),
        build_image_message(GRAY, "8UC1"),
        build_image_message(convert_to_16_bits(GRAY, ">"), "mono16", 2),
        build_image_message(convert_to_16_bits(GRAY) >> 4, "16UC1"),
        build_compressed_message(convert_to_16_bits(GRAY) >> 4, "mono16; png compressed "),
    ],
)
def test_grayscale_encoding_is_converted_to_bgr(message):
    np.testing.assert_array_equal(round_trip_message(message), np.dstack([GRAY] * 3))


@pytest.mark.parametrize(
    "message",
    [
        build_compressed_message(BGR, "jpeg", ".jpg"),
        build_compressed_message(BGR, "", ".jpg"),
        build_compressed_message(BGR, "rgb8; jpeg compressed bgr8", ".jpg"),
        build_compressed_message(RGB, "rgb8; jpeg compressed rgb8", ".jpg"),
        build_compressed_message(BGR, "yuv422; jpeg compressed bgr8", ".jpg"),
        build_compressed_message(convert_to_16_bits(BGR), "rgb16; png compressed bgr16"),
        build_compressed_message(build_bayer_mosaic("rggb"), "bayer_rggb8; png compressed "),
    ],
)
def test_compressed_image_is_converted_to_bgr(message):
    np.testing.assert_allclose(round_trip_message(message).astype(int), BGR, atol=6)


@pytest.mark.parametrize(
    ("message", "pattern"),
    [
        (build_image_message(GRAY.astype(np.float32), "32FC1"), "'32FC1'"),
        (build_compressed_message(GRAY, "16UC1; compressedDepth png"), "depth"),
        ((COMPRESSED_IMAGE_TYPE, {"format": "h264", "data": GRAY.ravel()}), "'h264'"),
        ((COMPRESSED_IMAGE_TYPE, {"format": "jpeg", "data": GRAY.ravel()[:0]}), "complete JPEG"),
        (build_image_message(BGR, step=32), "step=32 .* 32×24 bgr8"),
        (build_image_message(BGR, width=2**20, height=2**20), "1048576×1048576"),
        (build_image_message(YUYV[:, :31], "yuyv"), "size .* encoding"),
    ],
)
def test_invalid_message_error_names_value(message, pattern):
    with pytest.raises(BadFrame, match=pattern):
        round_trip_message(message)
