"""Training and evaluating on ROS recordings."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scenewise
from scenewise.errors import ScenewiseError
from scenewise_trainer.datasets.dataset import read_dataset
from scenewise_trainer.datasets.sample_loader import map_sample_frames
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.datasets.work_items import plan_work_items
from scenewise_trainer.evaluation.scoring import score_entries
from scenewise_trainer.extraction.extractor import FRAME_METADATA_DTYPE
from scenewise_trainer.mpi.cluster import Cluster
from tests.support.bags import TEXT_MESSAGE, build_camera_rows, build_image_message, write_bag
from tests.support.cli import run_cli
from tests.support.recipes import QUICK_RECIPE

MPIRUN = Path(sys.executable).with_name("mpirun")
FRONT_CLASS, REAR_CLASS = CLASSES[:2]


def write_recordings(directory):
    """Write a ROS 1 and a ROS 2 recording with a different class on each of two cameras."""
    csv_lines = ["file,label,start,end,Topic"]
    for first_seed, name in ((100, "a.bag"), (200, "b")):
        rows = []
        for topic, label in (("/front", FRONT_CLASS), ("/rear", REAR_CLASS)):
            images = [draw_landscape(label, first_seed + offset) for offset in range(8)]
            rows += build_camera_rows([*map(build_image_message, images)], topic, fps=2)
            csv_lines.append(f"{name},{label},0.5,3.5,{topic}")
        write_bag(directory / name, rows, "MCAP")
    (directory / "labels.csv").write_text("\n".join(csv_lines))


@pytest.fixture(scope="module")
def csv_path(build_shared):
    return build_shared("two-camera-recordings", write_recordings) / "labels.csv"


@pytest.mark.slow
@pytest.mark.skipif(not MPIRUN.exists(), reason="needs the `mpich` extra")
def test_two_ranks_learn_the_class_of_each_camera(csv_path, tmp_path):
    recipe_path, model_path = tmp_path / "recipe.toml", tmp_path / "out.model"
    recipe_path.write_text(QUICK_RECIPE + "blocks.energies = { bands = 1, layout = false }")
    arguments = ["train", csv_path, "--method", recipe_path, "--copies=0", "--out", model_path]
    command = [MPIRUN, "-n", "2", sys.executable, "-m", "scenewise", *arguments]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=200)
    model = scenewise.load(model_path)
    for name in (FRONT_CLASS, REAR_CLASS):
        assert model.classify(draw_landscape(name, 5)).best == name


def test_cameras_of_one_recording_have_separate_digests_but_one_group(csv_path):
    items, read_errors = plan_work_items(read_dataset(csv_path), 2, Cluster())
    assert len({item.content_digest for item in items}) == 4 and not read_errors
    metadata = [np.zeros(1, FRAME_METADATA_DTYPE)] * 4
    samples = SampleTable.from_work_items((FRONT_CLASS, REAR_CLASS), items, metadata)
    assert samples.groups.tolist() == [0, 0, 1, 1]


@pytest.mark.slow
def test_evaluate_replays_each_camera(csv_path, model_path, tmp_path):
    report_path = tmp_path / "report.html"
    result = run_cli("evaluate", model_path, csv_path, "--json", "--report", report_path)
    assert result.exit_code == 0, result.output
    replay = json.loads(result.stdout)["replay"]
    assert (len(replay["videos"]), replay["seconds"], replay["wrong_s"]) == (4, 12, 0)
    assert "a.bag:/rear" in report_path.read_text()


@pytest.mark.slow
def test_samples_are_reloaded_from_their_own_camera(csv_path, model):
    predictions = score_entries(model, read_dataset(csv_path), model.view).predictions
    labels = map_sample_frames(predictions, lambda _, frame: model.classify(frame.pixels).best)
    assert list(labels.values()) == [prediction.ground_truth for prediction in predictions]


def test_class_directories_need_a_topic_for_recordings_with_two_cameras(csv_path, tmp_path):
    for label, name in ((FRONT_CLASS, "a.bag"), (REAR_CLASS, "b")):
        (tmp_path / label).mkdir()
        (tmp_path / label / name).symlink_to(csv_path.with_name(name))
    result = run_cli("train", tmp_path, "--out", tmp_path / "out.model")
    assert result.exit_code == 1
    assert all(value in result.stderr for value in ("a.bag", "/front", "/rear"))
    sources = [(entry.path.name, entry.topic) for entry in read_dataset(tmp_path, "rear")]
    assert sources == [("a.bag", "/rear"), ("b", "/rear")]


def test_bag_directory_is_not_mistaken_for_a_dataset(csv_path):
    with pytest.raises(ScenewiseError, match=r"/b .*file,label,start,end"):
        read_dataset(csv_path.with_name("b"))


def test_overlap_is_detected_between_two_spellings_of_a_topic(csv_path, tmp_path):
    (tmp_path / "b").symlink_to(csv_path.with_name("b"))
    (path := tmp_path / "labels.csv").write_text("file,label,topic\nb,x,FRONT\nb,y,")
    assert [entry.topic for entry in read_dataset(path, "/rear")] == ["/front", "/rear"]
    with pytest.raises(ScenewiseError, match="lines 2 and 3"):
        read_dataset(path, "/front")


def test_clock_jump_before_the_first_frame_creates_no_empty_work_items(tmp_path):
    (tmp_path / "a").mkdir()
    messages = [build_image_message(draw_landscape(FRONT_CLASS, 1))] * 4
    camera_rows = build_camera_rows(messages, fps=2, start_s=1e9)
    write_bag(tmp_path / "a/run", [(0, "/state", TEXT_MESSAGE), *camera_rows])
    items, _ = plan_work_items(read_dataset(tmp_path), 2, Cluster())
    assert len(items) <= 3
    assert sum(len(list(item.read_frames())) for item in items) == 4
