import cv2
import numpy as np
import pytest

from scenewise.imaging.bit_depth import convert_to_8_bits
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.media.file_discovery import find_media
from scenewise.quality.occlusion import detect_image_fault
from scenewise_trainer.datasets.synthetic import draw_landscape

COLOR = draw_landscape("field", 0, 320, 256)
GRAY = cv2.normalize(COLOR[..., 1].copy(), None, 0, 255, cv2.NORM_MINMAX)
NOISE = np.random.default_rng(0).normal(size=GRAY.shape)


def clip_to_uint16(values):
    return np.clip(values, 0, 65535).astype(np.uint16)


def simulate_sensor(image, bit_depth):
    """Return an 8-bit `image` at `bit_depth`, with random low bits."""
    low_bits = np.random.default_rng(0).random(image.shape)
    return clip_to_uint16((image + low_bits) * 2 ** (bit_depth - 8))


def simulate_thermal(image=GRAY, offset=28_800, band=1000):
    """Return an 8-bit `image` as noisy counts from `offset` to `offset + band`."""
    noise = NOISE[: image.shape[0], : image.shape[1]]
    return clip_to_uint16(offset + image / 255 * band + noise * band / 300)


def detect_fault(pixels):
    return detect_image_fault(resize_frame(Frame(convert_to_8_bits(pixels)), View(), 128))[0]


def measure_conversion_error(pixels, expected):
    return np.abs(convert_to_8_bits(pixels).astype(int) - expected).mean()


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize("image", [GRAY, GRAY[..., None], COLOR, COLOR[::-2, 5::3]])
def test_conversion_returns_top_8_bits(image, bit_depth):
    pixels = simulate_sensor(image, bit_depth)
    for aligned in (pixels, pixels << (16 - bit_depth), image.astype(np.uint16) << (bit_depth - 8)):
        np.testing.assert_array_equal(convert_to_8_bits(aligned), image, strict=True)


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (1, 4), (2, 2, 3), (1, 1, 4)])
def test_tiny_image_keeps_its_shape(shape):
    assert np.array_equal(convert_to_8_bits(np.full(shape, 1023, np.uint16)), np.full(shape, 255))


@pytest.mark.parametrize("value", [0, 1100, 4200, 20_000, 65_535])
@pytest.mark.parametrize(
    ("pixels", "tolerance"),
    [
        (simulate_sensor(GRAY, 10), 0),
        (simulate_sensor(GRAY // 8, 12) << 4, 0),
        (simulate_thermal(), 2),
    ],
)
def test_defective_pixels_do_not_change_other_pixels(pixels, tolerance, value):
    is_defective = np.zeros(GRAY.shape, bool)
    is_defective[100:108, 50:58] = is_defective[0, 0] = is_defective[7::41, 3::37] = True
    actual = convert_to_8_bits(np.where(is_defective, np.uint16(value), pixels))
    assert cv2.absdiff(actual, convert_to_8_bits(pixels))[~is_defective].max() <= tolerance


@pytest.mark.parametrize(
    "pixels",
    [
        simulate_sensor(GRAY / 10, 10),
        simulate_sensor(GRAY / 20, 12),
        simulate_sensor(GRAY / 10, 12) << 4,
        simulate_sensor(GRAY / 20, 10) + 64,
        (simulate_sensor(GRAY / 20, 12) + 256) << 4,
        simulate_sensor(GRAY / 50, 16) + 4096,
    ],
)
def test_dark_image_stays_dark(pixels):
    assert convert_to_8_bits(pixels).max() < 90


@pytest.mark.parametrize(("offset", "band"), [(28_800, 1000), (25_000, 6000), (7700, 800)])
def test_thermal_band_is_stretched_to_full_range(offset, band):
    pixels = simulate_thermal(GRAY, offset, band)
    stretched = np.interp(GRAY, np.quantile(GRAY, [0.01, 0.99]), [0, 255])
    assert measure_conversion_error(pixels, stretched) < 8
    assert detect_fault(pixels) is None
    single_channel = convert_to_8_bits(pixels)[..., None]
    assert measure_conversion_error(np.dstack([pixels] * 3), single_channel) < 0.1


def test_small_hot_object_preserves_contrast():
    pixels = simulate_thermal()
    original_contrast = convert_to_8_bits(pixels)[:100].std()
    pixels[100:150, 100:150] = 60_000
    assert convert_to_8_bits(pixels)[:100].std() > 0.75 * original_contrast


def test_thermal_image_with_cold_sky_is_stretched():
    pixels = simulate_thermal()
    pixels[:80] -= 5000
    assert convert_to_8_bits(pixels)[:80].mean() < 50 < 200 < convert_to_8_bits(pixels)[80:].mean()
    assert detect_fault(pixels) is None


def test_foggy_color_image_is_not_stretched():
    fog = 180 + COLOR // 8
    np.testing.assert_array_equal(convert_to_8_bits(simulate_sensor(fog, 16)), fog)


@pytest.mark.parametrize("crop", [np.s_[:60, :80], np.s_[:120, :160], np.s_[:]])
@pytest.mark.parametrize("noise_std", [0, 1, 5, 20, 50])
def test_lens_cap_is_detected_after_conversion(crop, noise_std):
    for offset in (0, 64, 256, 800, 1024, 4096, 5500, 8000, 29_500):
        assert detect_fault(clip_to_uint16(offset + noise_std * NOISE[crop])), offset
    assert detect_fault(clip_to_uint16(256 + noise_std * NOISE[crop]) << 4)


def test_thermal_shutter_with_shading_or_stripes_is_detected_after_conversion():
    y, x = np.indices(GRAY.shape) / 160 - 1
    for shading in (40 * (x * x + y * y), 20 * x, 3 * NOISE[0]):
        assert detect_fault(clip_to_uint16(29_500 + shading + 5 * NOISE))


SMALL_GRAY = GRAY[::2, ::2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate_frame", "values"),
    [
        (lambda gain: simulate_sensor(SMALL_GRAY * gain, 12), np.arange(0.2, 0.4, 0.0005)),
        (lambda offset: simulate_thermal(SMALL_GRAY, offset), range(4400, 6200, 4)),
        (lambda band: simulate_thermal(SMALL_GRAY, 20_000, band), range(6000, 20_000, 50)),
    ],
    ids=["gain", "thermal offset", "thermal band"],
)
def test_gradual_input_change_causes_no_brightness_jump(simulate_frame, values):
    brightness = [convert_to_8_bits(simulate_frame(value)).mean() for value in values]
    assert np.abs(np.diff(brightness)).max() < 0.3 * max(brightness)


def test_real_scenes_are_recovered_from_simulated_thermal_counts(real_data_directory):
    for path in find_media(real_data_directory / "scenes8")[::40]:
        expected = cv2.resize(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), GRAY.shape[::-1])
        actual = convert_to_8_bits(simulate_thermal(expected))
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.95, path
        assert actual.std() > 0.95 * expected.std(), path
