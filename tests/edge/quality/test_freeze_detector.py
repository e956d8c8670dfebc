from itertools import compress

import cv2
import numpy as np
import pytest

from scenewise.imaging.frame import Frame
from scenewise_trainer.datasets.synthetic import draw_landscape
from tests.support import freezes
from tests.support.freezes import FPS, ONSET_S, detect_frozen_frames, find_freeze_start

RATES = [1 / 1.5, 1, 10, 30]


@pytest.fixture(scope="module")
def pan_frames():
    """A pan across synthetic landscapes."""
    strip = np.hstack(
        [cv2.resize(draw_landscape(name, 1), (240, 180)) for name in ("city", "forest")] * 2
    )
    return [strip[:, 3 * index : 3 * index + 320].copy() for index in range(200)]


def compute_timed_thumbnails(frames, rate):
    return [
        (index / rate, freezes.compute_thumbnail(Frame(frame)))
        for index, frame in enumerate(frames)
    ]


def add_noise(pixels, deviation, rng):
    noise = deviation * rng.standard_normal(pixels.shape, np.float32)
    return np.clip(pixels + noise, 0, 255).round().astype(np.uint8)


@pytest.mark.parametrize("rate", RATES)
def test_identical_frames_are_frozen_after_two_seconds_until_the_view_changes(pan_frames, rate):
    count = round(4.5 * rate)
    frames = compute_timed_thumbnails([pan_frames[0]] * count + [pan_frames[50]], rate)
    frozen = detect_frozen_frames(frames)
    assert list(frozen.values()) == [index / rate >= 2 for index in range(count)] + [False]
    assert not any(detect_frozen_frames(frames, frozen_after_s=0).values())
    assert not any(detect_frozen_frames(frames, frozen_after_s=5).values())


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("deviation", [0.5, 4])
@pytest.mark.slow
def test_static_scene_with_sensor_noise_is_not_frozen(pan_frames, rate, deviation):
    rng = np.random.default_rng(0)
    frames = [add_noise(pan_frames[0], deviation, rng) for _ in range(round(4.5 * rate))]
    assert not any(detect_frozen_frames(compute_timed_thumbnails(frames, rate)).values())


@pytest.mark.slow
def test_flickering_light_is_not_a_loop(pan_frames):
    rng = np.random.default_rng(0)
    frames = [add_noise(pan_frames[0] * (0.8 + 0.05 * (index % 3)), 2, rng) for index in range(100)]
    assert not any(detect_frozen_frames(compute_timed_thumbnails(frames, FPS)).values())


@pytest.mark.parametrize("repeat_count", [2, 6, 25])
def test_slow_camera_with_repeated_frames_is_not_frozen(pan_frames, repeat_count):
    frames = [pan_frames[index - index % repeat_count] for index in range(150)]
    assert not any(detect_frozen_frames(compute_timed_thumbnails(frames, FPS)).values())


@pytest.mark.parametrize("loop", [1, 2, 5, 8])
@pytest.mark.parametrize("stride", [1, 20])
def test_loop_is_frozen_despite_different_and_dropped_frames(pan_frames, loop, stride):
    frames = pan_frames[:50] + [pan_frames[50 + stride * (index % loop)] for index in range(150)]
    is_delivered = np.random.default_rng(loop).random(len(frames)) > 0.2
    thumbnails = list(compress(compute_timed_thumbnails(frames, FPS), is_delivered))
    assert ONSET_S + 1.9 <= find_freeze_start(thumbnails) <= ONSET_S + 3


def list_frozen_flags(frames, corrupted_indices=()):
    return [
        *detect_frozen_frames(compute_timed_thumbnails(frames, FPS), corrupted_indices).values()
    ]


@pytest.mark.parametrize("loop", [1, 5])
@pytest.mark.parametrize("glitch_indices", [[130], [130, 131, 132], range(70, 200, 30)], ids=str)
def test_frozen_view_is_frozen_again_right_after_a_glitch(pan_frames, loop, glitch_indices):
    frames = freezes.simulate_freeze(pan_frames, loop)
    for index in glitch_indices:
        frames[index] = np.roll(frames[index], index, axis=0)
    assert all(np.delete(list_frozen_flags(frames), [*range(126), *glitch_indices]))


@pytest.mark.slow
def test_encoded_glitch_does_not_end_a_freeze(pan_frames, tmp_path):
    frames = freezes.simulate_freeze(pan_frames, clock=True)
    frames[140] = frames[140][::-1]
    path = freezes.encode_video(frames, tmp_path / "clip.mkv", "x264", 0.15)
    assert find_freeze_start(freezes.read_thumbnails(path)) == pytest.approx(141 / FPS)


def test_corrupted_frames_do_not_count_as_activity(pan_frames):
    frames = pan_frames[:1] * 60 + pan_frames[100:140] + pan_frames[:1] * 10
    assert all(list_frozen_flags(frames, corrupted_indices=range(60, 100))[100:])


def test_recovered_camera_may_pass_the_view_on_which_it_froze(pan_frames):
    frames = pan_frames[100:101] * 60 + pan_frames[60:140]
    assert not any(list_frozen_flags(frames)[60:])


@pytest.mark.parametrize(("sensor_rate", "stream_rate"), [(8, 25), (25, 30), (15, 30)])
@pytest.mark.slow
def test_repeats_that_pad_the_frame_rate_are_not_a_freeze(pan_frames, sensor_rate, stream_rate):
    rng = np.random.default_rng(0)
    captured = [add_noise(pan_frames[0], 2, rng) for _ in range(6 * sensor_rate)]
    frames = [captured[index * sensor_rate // stream_rate] for index in range(6 * stream_rate)]
    onset = 4 * stream_rate  # of a real freeze, from 4 s to 7 s
    frames[onset:onset] = [frames[onset]] * 3 * stream_rate
    flags = detect_frozen_frames(compute_timed_thumbnails(frames, stream_rate))
    frozen_s = [seconds for seconds, is_frozen in flags.items() if is_frozen]
    assert 5.9 < min(frozen_s) < 6.2 and max(frozen_s) < 8


ENCODINGS = [("x264", 0.05, 25), ("x264", 0.15, 12, "camera"), ("x265", 0.1, 50), ("mjpeg", 0.5)]


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
@pytest.mark.parametrize("fault", [{}, {"clock": True}, {"loop": 4}], ids=str)
@pytest.mark.slow
def test_encoded_freeze_is_detected_within_three_seconds(pan_frames, tmp_path, encoding, fault):
    path = freezes.encode_video(
        freezes.simulate_freeze(pan_frames, **fault), tmp_path / "clip.mkv", *encoding
    )
    assert ONSET_S + 1.5 <= find_freeze_start(freezes.read_thumbnails(path)) <= ONSET_S + 3


@pytest.mark.parametrize("name", ["h264.ts", "h265.mp4", "clock.mp4", "ring.avi"])
def test_real_freezes_are_detected(real_data_directory, name):
    assert (
        3.5
        <= find_freeze_start(freezes.read_thumbnails(real_data_directory / f"cases/frozen-{name}"))
        <= 5
    )


def test_real_videos_are_never_frozen(real_data_directory, tmp_path):
    parked_frames = freezes.read_bgr_frames(real_data_directory / "video/car_standing.mp4")
    reencoded_paths = [
        freezes.encode_video(parked_frames, tmp_path / f"{codec}.mkv", codec, 0.15, 25, "camera")
        for codec in ("x264", "x265", "mjpeg")
    ]
    for path in [*real_data_directory.glob("video/*.mp4"), *reencoded_paths]:
        assert not any(detect_frozen_frames(freezes.read_thumbnails(path)).values()), path.name


@pytest.mark.parametrize("rate", [1, 5, 10])
def test_real_image_sequences_are_never_frozen(real_data_directory, rate):
    clips = list(real_data_directory.glob("daylight/*/*"))
    assert clips
    for clip in clips:  # most are of a stationary car
        frames = [cv2.imread(str(path)) for path in sorted(clip.iterdir())]
        assert not any(detect_frozen_frames(compute_timed_thumbnails(frames, rate)).values()), (
            clip.name
        )
