"""ROS recordings as the input of `classify`, `run`, `camera` and `doctor`."""

import json

import numpy as np
import pytest

from scenewise_trainer.datasets.synthetic import CLASSES
from tests.support import bags
from tests.support.cli import run_cli
from tests.support.loopback import STARTUP_TIMEOUT_S
from tests.support.synthetic_data import write_flight_video
from tests.support.videos import H264_ARGUMENTS, read_all_frames, run_ffmpeg

FRONT_CLASS, REAR_CLASS = CLASSES[:2]


@pytest.fixture
def bag_path(tmp_path, scenes):
    """A bag with ten frames on each of /front and /rear, from 60 s after its first message."""
    rows = [(0, "/state", bags.TEXT_MESSAGE)]
    for topic, class_name in (("/front", FRONT_CLASS), ("/rear", REAR_CLASS)):
        images = [np.roll(scenes[class_name], shift, axis=1) for shift in range(10)]
        messages = [bags.build_image_message(image, padding=4) for image in images]
        rows += bags.build_camera_rows(messages, topic, start_s=60)
    return bags.write_bag(tmp_path / "run", rows)


@pytest.mark.slow
def test_video_and_bags_of_the_same_frames_give_the_same_labels(tmp_path, model_path):
    write_flight_video(tmp_path / "flight.avi", CLASSES[:3], 0.8)
    run_ffmpeg("-i", tmp_path / "flight.avi", *H264_ARGUMENTS, tmp_path / "a.mp4")
    images = [frame.pixels for _, frame in read_all_frames(tmp_path / "a.mp4")[0]]
    raw_messages = [bags.build_image_message(image[..., ::-1], "rgb8") for image in images]
    png_messages = map(bags.build_compressed_message, images)
    for name, messages in (("a.bag", raw_messages), ("a.mcap", png_messages)):
        bags.write_bag_file(tmp_path / name, bags.build_camera_rows(messages, fps=25))
    labels = []
    for name in ("a.mp4", "a.bag", "a.mcap"):
        result = run_cli("classify", model_path, tmp_path / name, "--json")
        assert result.exit_code == 0
        labels.append([json.loads(line)["label"] for line in result.stdout.splitlines()])
    assert labels[0] == labels[1] == labels[2]
    assert len(labels[0]) == 60 and set(labels[0]) >= set(CLASSES[:3])


@pytest.mark.slow
def test_classify_requires_topic_and_annotates_it(bag_path, model_path, tmp_path):
    result = run_cli("classify", model_path, bag_path)
    assert result.exit_code == 1
    assert "'/front' (10 frames)" in result.stderr and "'/rear' (10 frames)" in result.stderr
    output_path = tmp_path / "out.mp4"
    result = run_cli("classify", model_path, bag_path, "--topic=/rear", "--annotate", output_path)
    assert result.exit_code == 0 and f"60.90 s  {REAR_CLASS}" in result.stdout
    assert len(read_all_frames(output_path)[0]) == 10


def test_annotate_removes_a_clock_jump_of_years(tmp_path, model_path, scene):
    message = bags.build_image_message(scene[1])
    rows = [(timestamp_s, "/camera", message) for timestamp_s in (0, 0.1, 1e9, 1e9 + 0.1)]
    input_path, output_path = bags.write_bag_file(tmp_path / "a.mcap", rows), tmp_path / "out.mp4"
    assert run_cli("classify", model_path, input_path, "--annotate", output_path).exit_code == 0
    timestamps_s = [timestamp_s for timestamp_s, _ in read_all_frames(output_path)[0]]
    assert timestamps_s == pytest.approx([0, 0.1, 0.2, 0.3], abs=1e-3)


def test_camera_topic_overrides_common_topic(rig, bag_path, model_path, tmp_path):
    (config_path := tmp_path / "run.toml").write_text(
        'loop = true\ntopic = "/front"\n'
        '[cameras.a]\nsource = "run"\n[cameras.b]\nsource = "run"\ntopic = "/rear"\n'
    )
    rig.start_service(model_path, path=config_path)
    reader = rig.connect_reader()
    assert reader.receive_matching(camera="a", label=FRONT_CLASS)
    assert reader.receive_matching(camera="b", label=REAR_CLASS)


def test_camera_sends_the_selected_topic(rig, bag_path, model_path):
    rig.start_service(model_path)
    rig.start_cli("camera", bag_path, "--topic=/rear", "--loop", "--frames", rig.frames_endpoint)
    assert rig.connect_reader().receive_matching(STARTUP_TIMEOUT_S, label=REAR_CLASS)


def test_run_requires_topic(rig, bag_path, model_path):
    runtime = rig.start_runtime(model_path, "--source", bag_path)
    assert runtime.wait() == 1 and "--topic" in runtime.stderr


@pytest.mark.slow
def test_doctor_classifies_a_frame_of_the_selected_topic(bag_path, model_path, run_doctor):
    _, lines = run_doctor(model_path, "--source", bag_path, "--topic", "/rear")
    assert f"bgr: {REAR_CLASS}" in lines["camera"]
