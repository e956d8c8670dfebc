import cv2
import numpy as np
import pytest

from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.media.recording import VideoReader
from scenewise.quality import occlusion
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from tests.support import lenses


def detect_fault(pixels, input_size=128, max_aspect=1):
    image = resize_frame(Frame(pixels), View(), input_size, max_aspect)
    return occlusion.detect_image_fault(image)[0]


def measure_fault_rate(effect, scenes):
    rng = np.random.default_rng(1)
    frames = (
        lenses.simulate_camera(effect(scene, rng), lenses.SIZES[index % 10 // 3], rng)
        for index, scene in enumerate(scenes)
    )
    return np.mean([detect_fault(frame) is not None for frame in frames])


def sample_images(directories, count):
    paths = sorted(path for directory in directories for path in directory.glob("*.jpg"))
    return [cv2.imread(str(path)) for path in paths[:: len(paths) // count]]


@pytest.mark.parametrize("input_size", [32, 100, 128, 176, 224])
@pytest.mark.parametrize(
    ("color", "reason"),
    [
        ((0, 0, 0), "black"),
        ((16, 16, 16), "black"),
        ((255, 255, 255), "white"),
        ((128, 128, 128), "covered"),
        ((0, 135, 0), "covered"),  # zeroed YUV
        ((255, 0, 0), "covered"),  # a capture card with no input
    ],
)
def test_uniform_frame_has_a_fault(color, reason, input_size):
    assert detect_fault(np.full((48, 64, 3), color, np.uint8), input_size) == reason


@pytest.mark.parametrize("cover", lenses.COVERS[:-1])
@pytest.mark.slow
def test_covered_lens_has_a_fault(cover):
    assert measure_fault_rate(cover, [None] * 30) >= 0.9


def test_high_gain_noise_in_the_dark_has_a_fault():
    rng = np.random.default_rng(0)
    for size in lenses.SIZES:
        assert detect_fault(lenses.simulate_camera(np.full((2, 2, 3), 15), size, rng, (12, 20)))


@pytest.mark.parametrize("weather", [lenses.apply_fog, lenses.apply_dusk])
@pytest.mark.slow
def test_synthetic_scenes_in_poor_light_have_no_fault(weather):
    assert measure_fault_rate(weather, [draw_landscape(name, 0) for name in CLASSES] * 3) == 0


def test_lamps_in_fog_count_as_structure_but_a_hot_pixel_does_not():
    rng = np.random.default_rng(0)
    fog = lenses.simulate_camera(np.full((2, 2, 3), 150), (160, 160), rng, (1, 1.1))
    fog[33, 44] = 255
    assert detect_fault(fog, 160) == "covered"
    for x in (55, 75, 105):
        cv2.circle(fog, (x, 95), 1, (230, 230, 230), -1)
    assert detect_fault(fog, 160) is None


def test_real_dense_fog_has_no_fault_in_any_view(real_data_directory):
    for path in sorted(real_data_directory.glob("weather/fog/*")):
        pixels = cv2.imread(str(path))
        for input_size, max_aspect in ((128, 1), (160, 1), (160, 9)):
            assert not detect_fault(pixels, input_size, max_aspect), path.name


def test_no_real_image_has_a_fault(real_data_directory):
    paths = [
        path
        for name in ("scenes8", "overhead", "intel", "aerial")
        for path in real_data_directory.glob(f"{name}/*/*")
    ]
    assert len(paths) > 1000
    assert [path.name for path in paths if detect_fault(cv2.imread(str(path)))] == []


@pytest.mark.parametrize("weather", [lenses.apply_fog, lenses.apply_dusk])
def test_real_scenes_in_poor_light_have_no_fault(real_data_directory, weather):
    scenes = sample_images((real_data_directory / "scenes8").iterdir(), 60)
    assert measure_fault_rate(weather, scenes) <= 0.02


def test_real_open_sky_has_no_fault(real_data_directory):
    scenes = sample_images(
        [real_data_directory / "scenes8" / name for name in ("coast", "opencountry")], 60
    )
    assert measure_fault_rate(lenses.crop_open_sky, scenes) <= 0.05
    with VideoReader(real_data_directory / "video" / "car_highway.mp4") as video:
        for _, frame in video.read_frames(rate=1):
            assert detect_fault(lenses.crop_open_sky(frame.pixels, None)) is None


def test_most_defocused_real_scenes_have_a_fault(real_data_directory):
    scenes = sample_images((real_data_directory / "scenes8").iterdir(), 60)
    assert measure_fault_rate(lenses.apply_defocus, scenes) >= 0.65


@pytest.mark.parametrize("input_size", [32, 128, 176, 224])
def test_patch_measurements_match_numpy(input_size):
    rng = np.random.default_rng(input_size)
    image = rng.uniform(0, 255, (3, input_size, input_size)).astype(np.float32)
    patch_size, patches = input_size // 16, np.empty((16, 16))
    expected = image.reshape(3, 16, patch_size, 16, patch_size).mean(
        axis=(0, 2, 4), dtype=np.float64
    )
    curvature = np.sqrt(np.mean([np.diff(expected, 2) ** 2, np.diff(expected.T, 2) ** 2]))
    red, green, blue = image[:, ::patch_size]
    blueness, detail = (blue - red)[:, :-1].mean(), np.abs(np.diff(green)).mean()
    actual = occlusion._measure_patches(image, patches, thumbnail := np.empty(768, np.float32))
    assert actual == pytest.approx(
        (expected.min(), expected.max(), curvature, blueness, detail), abs=1e-3
    )
    np.testing.assert_allclose(patches, expected, atol=1e-3)
    gray, half = image.mean(axis=0), patch_size // 2
    pixels = np.stack([gray[::patch_size, ::patch_size], gray[half::patch_size, half::patch_size]])
    np.testing.assert_allclose(thumbnail, [*expected.ravel(), *pixels.ravel()], atol=1e-3)
