import av
import cv2
import numpy as np
import pytest
from scipy.ndimage import median_filter

from scenewise.imaging.despeckle import despeckle_frame, measure_speckle_fraction
from scenewise.imaging.frame import YUV_COLOR_SPACES, DisplayTransform, Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.media.video.decoded_frame import DecodedFrame


def generate_speckled_pixels(shape, fraction):
    rng = np.random.default_rng(0)
    pixels = rng.integers(20, 236, shape, np.uint8)
    return np.where(rng.random(shape) < fraction, rng.choice(np.uint8([0, 255]), shape), pixels)


def compute_reference_fraction(pixels):
    values = pixels.astype(int)
    inner = values[1:-1, 1:-1]
    neighbors = values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]
    is_speckle = np.isin(inner, (0, 255)) & np.all(abs(np.array(neighbors) - inner) > 48, axis=0)
    return is_speckle[:: max(1, len(pixels) // 8)].mean()


@pytest.mark.parametrize("shape", [(3, 3, 1), (15, 40, 3), (64, 33, 4), (121, 160, 3)])
@pytest.mark.parametrize("fraction", [0, 0.05, 0.5, 1])
def test_speckle_fraction_matches_reference(shape, fraction):
    pixels = generate_speckled_pixels(shape, fraction)
    assert measure_speckle_fraction(pixels) == pytest.approx(compute_reference_fraction(pixels))


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 50, 3), (50, 2, 1)])
def test_frame_without_interior_pixels_has_no_speckles(shape):
    assert measure_speckle_fraction(generate_speckled_pixels(shape, 1)) == 0


def test_only_center_of_wide_frame_is_scanned():
    pixels = generate_speckled_pixels((40, 1000, 3), 0.2)
    expected = compute_reference_fraction(pixels[:, 371:629])
    assert measure_speckle_fraction(pixels) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(60, 80, 3), (480, 640, 3)])
def test_speckled_frame_is_median_filtered(shape):
    pixels = generate_speckled_pixels(shape, 0.1)
    filtered = despeckle_frame(Frame(pixels, "rgb"))
    np.testing.assert_array_equal(filtered.pixels, median_filter(pixels, (3, 3, 1), mode="nearest"))
    assert filtered.format == "rgb"


def test_clean_frame_is_returned_unchanged():
    frame = Frame(generate_speckled_pixels((60, 80, 3), 0))
    assert despeckle_frame(frame) is frame


YUV_FORMATS = [*YUV_COLOR_SPACES, "decoded"]
GRADIENT = cv2.resize(np.uint8([[(200, 90, 40), (60, 150, 90)], [(30, 60, 170)] * 2]), (160, 120))


def encode_yuv(bgr, format):
    height, width, _ = bgr.shape
    yuv = np.float32(cv2.cvtColor(bgr, cv2.COLOR_BGR2YCrCb)[..., [0, 2, 1]])
    if not format.endswith("_full"):
        yuv = (yuv - (0, 128, 128)) * (219, 224, 224) / 255 + (16, 128, 128)
    chroma_size = width // 2, height if format.startswith("yuyv") else height // 2
    chroma = cv2.resize(yuv[..., 1:], chroma_size, interpolation=cv2.INTER_AREA)
    if format.startswith("yuyv"):
        return np.uint8(np.dstack([yuv[..., 0], chroma.reshape(height, width)]).round())
    chroma = chroma if format.startswith("nv12") else chroma.transpose(2, 0, 1)
    return np.uint8(np.vstack([yuv[..., 0], chroma.reshape(-1, width)]).round())


def build_frame(pixels, format):
    if format == "decoded":
        av_frame = av.VideoFrame.from_ndarray(pixels, "yuv420p")
        return DecodedFrame(av_frame, DisplayTransform(), is_corrupted=False)
    return Frame(np.ascontiguousarray(pixels), format)


def add_speckles(pixels, mask_shape):
    rng = np.random.default_rng(0)
    values = rng.choice(np.uint8([0, 255]), mask_shape)
    return np.where(rng.random(mask_shape) < 0.1, values, pixels)


@pytest.mark.parametrize("format", YUV_FORMATS)
@pytest.mark.parametrize("noise_domain", ["rgb_pixels", "rgb_channels", "yuv_bytes"])
def test_speckles_are_removed_from_every_yuv_format(format, noise_domain):
    clean = encode_yuv(GRADIENT, format)
    if noise_domain == "yuv_bytes":
        noisy = add_speckles(clean, clean.shape)
    else:
        mask_shape = 120, 160, 1 if noise_domain == "rgb_pixels" else 3
        noisy = encode_yuv(add_speckles(GRADIENT, mask_shape), format)
    expected = resize_frame(build_frame(clean, format), View(), 128)
    frame = build_frame(noisy, format)
    unfiltered_error = abs(resize_frame(frame, View(), 128) - expected).mean()
    error = abs(resize_frame(despeckle_frame(frame), View(), 128) - expected).mean()
    assert error < unfiltered_error * (0.1 if noise_domain == "yuv_bytes" else 0.5)


@pytest.mark.parametrize("format", YUV_FORMATS)
def test_fine_texture_in_yuv_is_not_filtered(format):
    texture = np.random.default_rng(0).integers(0, 80, (120, 160, 1), np.uint8) * 2
    frame = build_frame(encode_yuv(GRADIENT // 3 + texture, format), format)
    assert despeckle_frame(frame) is frame


@pytest.mark.parametrize("format", YUV_COLOR_SPACES)
def test_smallest_yuv_frame_is_not_filtered(format):
    frame = build_frame(encode_yuv(GRADIENT[:2, :2], format), format)
    assert despeckle_frame(frame) is frame
