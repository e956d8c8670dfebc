import re

import numpy as np
import pytest

from scenewise.errors import BadFrame, ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View


def build_black_pixels(*shape):
    return np.broadcast_to(np.uint8(0), shape)


@pytest.mark.parametrize(
    ("shape", "format", "expected"),
    [
        ((4, 6), None, "gray"),
        ((4, 6, 3), None, "bgr"),
        ((4, 6, 4), None, "bgra"),
        ((6, 6), "nv12", "nv12"),
        ((4, 6, 2), "yuyv", "yuyv"),
    ],
)
def test_size_and_format_follow_from_shape(shape, format, expected):
    frame = Frame(build_black_pixels(*shape), format)
    assert (frame.height, frame.width, frame.format) == (4, 6, expected)


@pytest.mark.parametrize(
    ("pixels", "format", "value"),
    [
        (None, None, "NoneType"),
        (np.zeros((4, 4, 3)), None, "float64"),
        (np.zeros((4, 4, 3), np.uint16), None, "is uint16"),
        (np.zeros((6, 4), np.uint16), "nv12", "is uint16"),
        (build_black_pixels(0, 4, 3), None, "(0, 4, 3)"),
        (build_black_pixels(1, 4, 4, 3), None, "(1, 4, 4, 3)"),
        (build_black_pixels(3, 48, 64), None, "(3, 48, 64)"),
        (build_black_pixels(4, 4, 3), "RGB", "'rgb'"),
        (build_black_pixels(4, 4), "i420", "(4, 4)"),
        (build_black_pixels(4, 5, 2), "yuyv", "(4, 5, 2)"),
        (build_black_pixels(9000, 9000), None, "9000×9000"),
    ],
)
def test_invalid_frame_error_names_value(pixels, format, value):
    with pytest.raises(BadFrame, match=re.escape(value)):
        Frame(pixels, format)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_16_bit_grayscale_is_converted_to_8_bits(dtype):
    frame = Frame(np.arange(4096).reshape(64, 64).astype(dtype))
    assert frame.format == "gray"
    np.testing.assert_array_equal(frame.pixels.ravel(), np.arange(4096) >> 4)


@pytest.mark.parametrize(
    "region", [(0, 0, 1), (0, 0, 640, 480), (0.5, 0, 0.5, 1), (0, 0, 1, np.nan), None, "abcd"]
)
def test_invalid_region_is_rejected(region):
    with pytest.raises(ScenewiseError, match=re.escape(repr(region))):
        View(0, region)


def test_with_overrides_preserves_other_fields():
    view = View(90, [0, 0, 1, 0.8])
    assert view.with_overrides(rotate=0) == View(0, (0, 0, 1, 0.8))
    assert view.with_overrides(region=(0, 0, 1, 1)) == View(90)
