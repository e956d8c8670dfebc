import ctypes
import mmap
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.imaging.frame import CHANNEL_COUNTS, PLANAR_FORMATS, YUV_COLOR_SPACES, Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View


def build_area_weights(start, end, size, length):
    """Return the (size, length) matrix of an area average whose window is at least one pixel."""
    pitch = (end - start) * length / size
    window, weights = max(pitch, 1), np.zeros((size, length))
    for i in range(size):
        low = min(max(start * length + (i + 0.5) * pitch - window / 2, 0), length - window)
        for pixel in range(int(low), min(length, int(low + window) + 1)):
            weights[i, pixel] = max(0, min(pixel + 1, low + window) - max(pixel, low)) / window
    return weights


def resize_reference(bgr, view, size):
    upright = np.rot90(bgr[..., ::-1], -view.rotate // 90).transpose(2, 0, 1)
    left, top, right, bottom = view.region
    rows = build_area_weights(top, bottom, size, upright.shape[1])
    return rows @ upright @ build_area_weights(left, right, size, upright.shape[2]).T


def generate_noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def generate_smooth_image(height, width):
    coarse = generate_noise(9, 12) // 2 + 64
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def draw_random_view(rng):
    (left, right), (top, bottom) = np.sort(rng.choice([0, 1, *rng.random(3)], (2, 2), False))
    return View(int(rng.choice([0, 90, 180, 270])), (left, top, right, bottom))


def encode_pixels(bgr, format):
    """Return `bgr` as a buffer in `format`, and OpenCV's conversion of that buffer to BGR."""
    if format == "bgr":
        return bgr, bgr
    if format.endswith("_full"):  # the same colors, with each sample's range stretched
        pixels, decoded = encode_pixels(bgr, format.removesuffix("_full"))
        is_luma = np.zeros(pixels.shape, bool)
        is_luma[np.s_[..., 0] if format == "yuyv_full" else np.s_[: len(bgr)]] = True
        full = np.where(is_luma, (pixels - 16.0) * 255 / 219, (pixels - 128.0) * 255 / 224 + 128)
        return full.round().astype(np.uint8), decoded
    if format == "nv12":
        luma, chroma = np.split(encode_pixels(bgr, "i420")[0], [len(bgr)])
        pixels = np.vstack([luma, chroma.reshape(2, -1).T.reshape(chroma.shape)])
        return pixels, cv2.cvtColor(pixels, cv2.COLOR_YUV2BGR_NV12)
    encode_code, decode_code = {
        "rgb": (cv2.COLOR_BGR2RGB, cv2.COLOR_RGB2BGR),
        "bgra": (cv2.COLOR_BGR2BGRA, cv2.COLOR_BGRA2BGR),
        "gray": (cv2.COLOR_BGR2GRAY, cv2.COLOR_GRAY2BGR),
        "i420": (cv2.COLOR_BGR2YUV_I420, cv2.COLOR_YUV2BGR_I420),
        "yuyv": (cv2.COLOR_BGR2YUV_YUYV, cv2.COLOR_YUV2BGR_YUYV),
    }[format]
    return (pixels := cv2.cvtColor(bgr, encode_code)), cv2.cvtColor(pixels, decode_code)


@pytest.mark.parametrize("format", CHANNEL_COUNTS)
@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("region", [(0, 0, 1, 1), (0.1, 0.25, 0.73, 1)])
def test_every_format_matches_reference_on_opencv_conversion(format, rotate, region):
    pixels, bgr = encode_pixels(generate_smooth_image(150, 202), format)
    view = View(rotate, region)
    actual = resize_frame(Frame(pixels, format), view, 32)
    np.testing.assert_allclose(actual, resize_reference(bgr, view, 32), atol=2.5)
    assert cv2.absdiff(convert_to_bgr(Frame(pixels, format)), bgr).mean() < 1.5


@pytest.mark.parametrize("seed", range(40))
def test_random_size_and_view_match_reference(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.choice([1, 2, 3, 7, 31, 32, 33, 127, 201], 2)
    pixels = generate_noise(height, width, seed)
    view, size = draw_random_view(rng), 32 + 4 * (seed % 9)
    actual = resize_frame(Frame(pixels), view, size)
    np.testing.assert_allclose(actual, resize_reference(pixels, view, size), atol=2.5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1080, 1920), (2160, 3840)])
def test_large_frames_match_opencv(shape):
    pixels = generate_smooth_image(*shape)
    expected = cv2.resize(pixels, (128, 128), interpolation=cv2.INTER_AREA)
    actual = resize_frame(Frame(pixels), View(), 128)
    np.testing.assert_allclose(actual, expected.transpose(2, 0, 1)[::-1], atol=2)
    # The input's standard deviation is 74. Averaging reduces it; subsampling would not.
    assert resize_frame(Frame(generate_noise(*shape)), View(), 128).std() < 74 / 6


@pytest.mark.parametrize("intensity", [0, 1, 254, 255])
def test_uniform_frame_keeps_its_intensity(intensity):
    frame = Frame(np.full((333, 777, 4), intensity, np.uint8))
    assert np.all(resize_frame(frame, View(), 64) == intensity)


@pytest.mark.parametrize(
    "restride",
    [
        lambda pixels: pixels[::-1, ::-1],
        lambda pixels: pixels[5:90:2, 7:-3],
        lambda pixels: pixels[..., ::-1],
        lambda pixels: pixels[..., 1],
        np.asfortranarray,
        lambda pixels: np.broadcast_to(pixels[:1], pixels.shape),
    ],
)
def test_result_is_independent_of_strides(restride):
    pixels = restride(generate_noise(100, 120))
    expected = resize_frame(Frame(pixels.copy("C")), View(), 32)
    np.testing.assert_array_equal(resize_frame(Frame(pixels), View(), 32), expected)


@pytest.mark.parametrize("rotate", [0, 90])
def test_wide_frame_is_center_cropped(rotate):
    pixels = generate_noise(64, 256)
    expected = resize_frame(Frame(pixels[:, 64:192]), View(rotate), 32)
    np.testing.assert_array_equal(resize_frame(Frame(pixels), View(rotate), 32, 2), expected)


@pytest.mark.slow
def test_kernels_access_nothing_out_of_bounds(cache):
    # Numba's cache key omits the bounds checks, so these kernels need their own cache directory.
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(cache.mkdir("checked-kernels"))}
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True, timeout=200)


def resize_frames_between_guard_pages():
    """Numba does not check vector loads, so each frame also borders on an unreadable page."""
    usable_bytes, page_bytes, libc = 2**23, mmap.PAGESIZE, ctypes.CDLL(None)
    memory = np.frombuffer(mmap.mmap(-1, usable_bytes + 2 * page_bytes), np.uint8)
    for offset in (0, page_bytes + usable_bytes):
        assert not libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page_bytes, 0)
    rng = np.random.default_rng(0)
    for format, channel_count in list(CHANNEL_COUNTS.items()) * 60:
        height, width = rng.choice([1, 2, 3, 5, 16, 33, 127, 360, 700], 2)
        if format in YUV_COLOR_SPACES:
            height, width = height * (3 if format in PLANAR_FORMATS else 1), width * 2
        view = draw_random_view(rng) if rng.random() < 0.5 else View()
        length = height * width * channel_count
        for offset in (page_bytes, page_bytes + usable_bytes - length):
            pixels = memory[offset : offset + length].reshape(height, width, channel_count)
            size, max_aspect = int(rng.choice([32, 36, 128])), rng.choice([1, 100])
            assert np.isfinite(resize_frame(Frame(pixels, format), view, size, max_aspect)).all()


if __name__ == "__main__":
    resize_frames_between_guard_pages()
