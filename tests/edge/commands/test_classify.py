import json
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

from scenewise.media.recording import VideoReader
from scenewise.transport.label_message import LabelMessage
from tests.support.cli import run_cli
from tests.support.videos import X264_OPTIONS, probe_frame_times, write_test_pattern


@pytest.fixture
def classify(model_path):
    """A function that runs `classify --json`, and returns the exit code and the messages."""

    def classify(*arguments):
        result = run_cli("classify", model_path, "--json", *arguments)
        return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()]

    return classify


@pytest.fixture(scope="module")
def clip_path(scenes, tmp_path_factory):
    """A read-only video: 20 frames of the first scene, except that frame 12 is of the second."""
    background, outlier, *_ = scenes.values()
    path = tmp_path_factory.mktemp("clip") / "clip.avi"
    size = background.shape[1::-1]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 10, size)
    for index in range(20):
        writer.write(outlier if index == 12 else np.roll(background, index, axis=1))
    writer.release()
    return path


@pytest.fixture
def image_path(scene, tmp_path):
    return write_png(tmp_path / "image.png", scene[1])


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.mp4"


def write_png(path, pixels):
    path.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
    return path


def read_single_frame(path):
    with VideoReader(path) as video:
        ((_, frame),) = video.read_frames()
    return frame.pixels


def test_images_are_classified_independently_in_order(classify, model, scenes, tmp_path):
    images = [*scenes.values()] * 5
    paths = [write_png(tmp_path / f"{index:02} é.PNG", image) for index, image in enumerate(images)]
    (tmp_path / "notes.txt").write_text("not an image")
    exit_code, messages = classify(tmp_path)
    assert exit_code == 0
    assert [message["file"] for message in messages] == [str(path) for path in paths]
    assert [message["label"] for message in messages] == [*scenes] * 5
    assert messages[0]["scores"] == model.classify(images[0]).scores
    extra_keys = "file", "seconds", "latitude", "longitude"
    assert list(messages[0]) == [*json.loads(LabelMessage().to_json()), *extra_keys]


def test_outlier_video_frame_gets_no_label(classify, clip_path, scenes):
    background, outlier, *_ = scenes
    exit_code, messages = classify(clip_path)
    assert (exit_code, [message["frame"] for message in messages]) == (0, list(range(20)))
    assert messages[12]["best"] == outlier
    assert [message["label"] for message in messages[11:14]] == [background, None, background]


def test_unreadable_inputs_are_logged_and_skipped(classify, scene, tmp_path, caplog):
    for name in ("bad.jpg", "bad.mp4"):
        (tmp_path / name).write_bytes(b"corrupted")
    (tmp_path / "empty").mkdir()
    unreadable_names = ["bad.jpg", "bad.mp4", "missing.jpg", "empty"]
    valid_path = write_png(tmp_path / os.fsdecode(b"caf\xe9.png"), scene[1])
    exit_code, messages = classify(*(tmp_path / name for name in unreadable_names), valid_path)
    assert (exit_code, [message["label"] for message in messages]) == (1, [scene[0]])
    assert all(name in caplog.text for name in unreadable_names)


def test_truncated_video_yields_its_frames_then_fails(classify, clip_path, tmp_path):
    data = clip_path.read_bytes()
    (truncated_path := tmp_path / "truncated.avi").write_bytes(data[: len(data) // 3])
    exit_code, messages = classify(truncated_path)
    assert exit_code == 1
    assert 5 <= len(messages) <= 8


def test_rotate_and_region_select_the_input_pixels(classify, scenes, tmp_path):
    (top_class, top), (_, bottom), *_ = scenes.items()
    path = write_png(tmp_path / "sideways.png", np.rot90(np.vstack([top, bottom])))
    _, (message,) = classify(path, "--rotate", 90, "--region", "0,0,1,0.5")
    assert message["label"] == top_class


def test_text_output_has_one_line_per_image(model_path, scene, tmp_path):
    result = run_cli("classify", model_path, write_png(tmp_path / "a\nb.png", scene[1]))
    (line,) = result.stdout.splitlines()
    assert f"b.png  {scene[0]} " in line


def test_annotate_writes_every_frame(classify, clip_path, scene, tmp_path, output_path):
    portrait_path = write_png(tmp_path / "portrait.png", scene[1][:, :100])
    assert classify(clip_path, portrait_path, "--annotate", output_path)[0] == 0
    with VideoReader(output_path) as video:
        frames = [frame.pixels for _, frame in video.read_frames()]
        assert (len(frames), video.fps) == (21, 10)
    blue, green, _ = frames[0][:30].astype(int).transpose(2, 0, 1)
    assert (green - blue > 60).sum() > 100  # the green caption of an `ok` label


@pytest.mark.slow
def test_annotate_preserves_frame_timestamps(classify, image_path, tmp_path, output_path):
    options = f"-vf select='lt(n,5)+not(mod(n,7))' -vsync vfr {X264_OPTIONS}"
    video_path = write_test_pattern(tmp_path / "variable_rate.mkv", options, 1)
    assert classify(video_path, image_path, video_path, "--annotate", output_path)[0] == 0
    times_s = probe_frame_times(video_path)
    expected = [*times_s, times_s[-1] + 0.04, *(times_s + times_s[-1] + 0.54)]
    np.testing.assert_allclose(probe_frame_times(output_path), expected, atol=1e-3)


@pytest.mark.slow
def test_annotate_reports_write_failure_and_leaves_no_file(model_path, clip_path, output_path):
    arguments = ["-m", "scenewise", "classify", model_path, clip_path, "--annotate", output_path]
    command = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", sys.executable, "-B", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (process.returncode, list(output_path.parent.iterdir())) == (1, [])
    (error_line,) = process.stderr.splitlines()
    assert str(output_path) in error_line


def test_annotate_does_not_overwrite_a_recording(classify, clip_path, image_path, output_path):
    output_path.write_bytes(original := clip_path.read_bytes())
    assert classify("--annotate", output_path, image_path) == (1, [])
    assert output_path.read_bytes() == original


def test_annotate_accepts_only_an_identical_existing_output(classify, image_path, output_path):
    arguments = [image_path, image_path, "--annotate", output_path]
    assert classify(*arguments)[0] == 0
    original = output_path.read_bytes()
    assert classify(*arguments)[0] == 0
    assert classify(*arguments, "--rotate", 90)[0] == 1
    assert output_path.read_bytes() == original


def test_annotate_rotates_the_frame_and_outlines_the_region(classify, tmp_path, output_path):
    path = write_png(tmp_path / "wide.png", np.zeros((100, 200, 3), np.uint8))
    assert classify(path, "--rotate=90", "--region=0,0,1,0.5", "--annotate", output_path)[0] == 0
    pixels = read_single_frame(output_path)
    assert pixels.shape == (640, 320, 3)
    assert pixels[100:, 160, 2].argmax() + 100 == pytest.approx(320, abs=2)


def test_annotate_outlines_the_square_crop_of_the_model(classify, tmp_path, output_path):
    path = write_png(tmp_path / "wide.png", np.zeros((320, 640, 3), np.uint8))
    assert classify(path, "--region", "0.25,0,1,1", "--annotate", output_path)[0] == 0
    red_columns = np.flatnonzero(read_single_frame(output_path)[160, :, 2] > 128)
    assert (red_columns[0], red_columns[-1]) == pytest.approx((240, 560), abs=3)


@pytest.mark.parametrize("name", ["out.gif", "missing/out.mp4", "directory.mp4"])
def test_annotate_rejects_an_unwritable_path(model_path, image_path, tmp_path, name):
    (tmp_path / "directory.mp4").mkdir()
    result = run_cli("classify", model_path, image_path, "--annotate", tmp_path / name)
    assert result.exit_code == 1 and name in result.stderr


def test_two_outputs_cannot_share_a_path(model_path, image_path, output_path):
    flags = ["--csv", output_path, "--annotate", output_path]
    result = run_cli("classify", model_path, image_path, *flags)
    assert result.exit_code == 1 and "--csv" in result.stderr and not output_path.exists()


@pytest.mark.parametrize("url", ["rtsp://me:hunter2@127.0.0.1/x", "http://127.0.0.1/a.mp4?hunter2"])
def test_url_credentials_are_redacted(model_path, url):
    result = run_cli("classify", model_path, url)
    assert result.exit_code == 1
    assert "://…" in result.output and "hunter2" not in result.output
