import re
from threading import Event

import cv2
import numpy as np
import pytest

from scenewise.errors import ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.sources.stride_estimation import check_stride, detect_stride_mismatch
from scenewise.sources.stride_monitor import StrideMonitor
from tests.support.patterns import generate_patterns
from tests.support.stride_patterns import (
    BYTES_PER_PIXEL,
    PADDING_FILLS,
    draw_diagonal_texture,
    encode_raw_frame,
    simulate_raw_read,
)


@pytest.fixture(scope="module")
def image():
    """A 320×180 image like an outdoor scene: noise at three scales, on a brightness gradient."""
    rng, size = np.random.default_rng(0), (320, 180)
    noise = sum(cv2.resize(rng.normal(0, 12, (rows, 2 * rows, 3)), size) for rows in (5, 20, 60))
    return (noise + np.linspace(70, 180, size[0])[:, None]).clip(0, 255).astype(np.uint8)


def detect_mismatch(*arguments, **options):
    return detect_stride_mismatch(*simulate_raw_read(*arguments, **options))


@pytest.mark.parametrize("format", BYTES_PER_PIXEL)
def test_undeclared_padding_is_detected_at_any_stream_offset(image, format):
    row_bytes = 320 * BYTES_PER_PIXEL[format]
    for index, padding in enumerate((2, 4, 32, 64)):
        fill, true_stride = PADDING_FILLS[index - 1], row_bytes + padding
        assert detect_mismatch(image, format, padding, fill, frame_index=9 * index) == true_stride
        assert detect_mismatch(image, format, padding, fill, stride=true_stride) is None
    assert detect_mismatch(image, format, 32, stride=row_bytes + 64) == row_bytes + 32


@pytest.mark.parametrize("format", BYTES_PER_PIXEL)
@pytest.mark.parametrize("width", [160, 240, 318, 640])
def test_wrong_width_is_detected(image, format, width):
    assert detect_mismatch(image, format, width=width) == 320 * BYTES_PER_PIXEL[format]


@pytest.mark.parametrize(
    ("padding", "width", "expected_layouts"),
    [
        (4, 320, ["320x180:bgr:964"]),
        (12, 320, ["320x180:bgr:972", "324xHEIGHT:bgr"]),
        (0, 160, ["320xHEIGHT:bgr", "160x180:bgr:960"]),
        (0, 400, ["320xHEIGHT:bgr"]),
        (4, 400, ["321xHEIGHT:bgr:964"]),
    ],
)
def test_error_suggests_sources_without_command_arguments(image, padding, width, expected_layouts):
    frame, _ = simulate_raw_read(image, "bgr", padding, width=width)
    with pytest.raises(ScenewiseError) as error:
        check_stride("front", f"raw:{width}x180:BGR:camera user-pw=hunter2", [frame])
    assert re.findall(r"raw:(\S+):camera …", str(error.value)) == expected_layouts
    assert "hunter2" not in str(error.value)


@pytest.mark.slow
def test_synthetic_textures_are_not_mismatches():
    rng = np.random.default_rng(0)
    for bgr in [*generate_patterns(24), *(draw_diagonal_texture(rng, 256, 192) for _ in range(40))]:
        assert detect_mismatch(bgr, rng.choice(list(BYTES_PER_PIXEL))) is None


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 2), (24, 24), (120, 160)])
def test_tiny_blank_and_noisy_frames_are_not_mismatches(shape):
    black = np.zeros(shape, np.uint8)
    hot_pixels = black.copy()
    hot_pixels.flat[[black.size // 3, (black.size // 3 + shape[1] + 7) % black.size]] = 255
    for pixels in (black, hot_pixels, np.random.default_rng(0).integers(0, 9, shape, np.uint8)):
        assert detect_stride_mismatch(Frame(pixels), shape[1]) is None


def test_real_video_is_mismatch_only_with_wrong_stride(real_data_directory):
    for path in sorted((real_data_directory / "video").glob("*.mp4")):
        bgr = cv2.resize(cv2.VideoCapture(str(path)).read()[1], (960, 540))
        assert detect_mismatch(bgr, "i420") is None
        assert detect_mismatch(bgr, "i420", 4, frame_index=25) == 964


@pytest.mark.slow
@pytest.mark.parametrize(("stride_field", "is_mismatch"), [("", True), ("324:", False)])
def test_monitor_drops_frames_during_mismatch(
    image, tmp_path, caplog, monkeypatch, stride_field, is_mismatch
):
    monkeypatch.setattr("scenewise.sources.stride_monitor._FIRST_CHECK_TIMEOUT_S", 30)
    (tmp_path / "raw").write_bytes(encode_raw_frame(image, "gray", 4) * 5)
    monitor, frames = StrideMonitor(f"raw:320x180:gray:{stride_field}cat {tmp_path}/raw"), []
    with pytest.raises(ScenewiseError, match="cat ended"):
        frames.extend(monitor.read_frames(Event()))
    assert len(frames) == (0 if is_mismatch else 5)
    assert ("raw:320x180:gray:324:cat" in caplog.text) == is_mismatch
