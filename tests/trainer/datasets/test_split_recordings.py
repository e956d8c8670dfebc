"""The parts of a split ROS recording are one group."""

import numpy as np
import pytest

from scenewise_trainer.datasets.dataset import get_class_names, read_dataset, read_datasets
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.datasets.work_items import plan_work_items
from scenewise_trainer.evaluation.leakage import TrainingOverlap
from scenewise_trainer.evaluation.scoring import score_entries
from scenewise_trainer.extraction.extractor import FRAME_METADATA_DTYPE
from scenewise_trainer.mpi.cluster import Cluster
from tests.support.bags import build_camera_rows, build_image_message, write_bag_file


def write_parts(directory, start_times, topic="/camera", fps=1, frame_count=10):
    """Write a file with unique pixels for each relative path, from its start time in seconds."""
    for name, start_s in start_times.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (8, 8, 3), np.uint8)
        messages = [build_image_message(pixels)] * frame_count
        write_bag_file(path, build_camera_rows(messages, topic, fps, start_s))


def compute_groups(entries):
    """Return the group ID that training gives each entry."""
    items, _ = plan_work_items(entries, 0.01, Cluster())
    metadata = [np.zeros(1, FRAME_METADATA_DTYPE)] * len(items)
    return SampleTable.from_work_items(get_class_names(entries), items, metadata).groups.tolist()


@pytest.mark.parametrize(
    ("start_times", "expected"),
    [
        ({"a/run_0.bag": 0, "a/run_1.bag": 10, "b/run_2.bag": 20}, [0, 0, 0]),
        ({"a/2026-05-01-10-00-00_0.bag": 0, "a/2026-05-01-10-00-10_1.bag": 10}, [0, 0]),
        ({"a/renamed.bag": 10, "b/other.bag": 0}, [0, 0]),
        ({"a/run_0.mcap": 0, "a/run_1.mcap": 10}, [0, 0]),
        # Parts are missing.
        ({"a/run_0.bag": 0, "a/run_4.bag": 45}, [0, 0]),
        ({"a/x_2026-05-01-10-00-00_0.bag": 0, "b/x_2026-05-01-10-00-20_2.bag": 20}, [0, 0]),
        # Separate recordings.
        ({"a/run_0.bag": 0, "a/run_4.bag": 3600}, [0, 1]),
        ({"a/run_0.bag": 0, "a/other_2.bag": 20}, [0, 1]),
        ({"a/run_0.bag": 0, "a/run_1.bag": 14, "a/run_2.bag": 28}, [0, 1, 2]),
        # Simulated time starts at zero in each recording.
        ({"a/run_0.bag": 0, "a/run_1.bag": 0}, [0, 1]),
        ({"a/x_0.bag": 0, "a/x_1.bag": 10, "a/y_0.bag": 0, "a/y_1.bag": 9.5}, [0, 0, 1, 1]),
        ({"a/1/x_0.bag": 0, "a/1/x_1.bag": 10, "a/2/x_0.bag": 0, "a/2/x_1.bag": 9.5}, [0, 0, 1, 1]),
    ],
)
def test_parts_are_grouped_by_their_timestamps(tmp_path, start_times, expected):
    write_parts(tmp_path, start_times)
    assert compute_groups(read_dataset(tmp_path)) == expected


def test_file_with_another_camera_topic_is_another_recording(tmp_path):
    write_parts(tmp_path, {"a/run_0.bag": 0})
    write_parts(tmp_path, {"a/run_1.bag": 10}, "/other")
    assert compute_groups(read_dataset(tmp_path)) == [0, 1]


def test_gap_limit_grows_with_the_frame_interval(tmp_path):
    write_parts(tmp_path, {"a/run_0.bag": 0, "a/run_1.bag": 15}, fps=0.2, frame_count=3)
    assert compute_groups(read_dataset(tmp_path)) == [0, 0]


def test_unreadable_part_counts_as_missing(tmp_path):
    write_parts(tmp_path, {"a/run_0.bag": 0, "a/run_2.bag": 20})
    (tmp_path / "a/run_1.bag").write_bytes(b"corrupted")
    assert compute_groups(read_dataset(tmp_path)) == [0, 0]


def test_parts_are_grouped_across_datasets(tmp_path):
    write_parts(tmp_path, {"one/a/run_0.bag": 0, "two/a/run_1.bag": 10})
    assert compute_groups(read_datasets([tmp_path / "one", tmp_path / "two"])) == [0, 0]


def test_csv_group_overrides_the_recording(tmp_path):
    write_parts(tmp_path, {f"run_{index}.bag": 10 * index for index in range(4)})
    rows = [f"run_{index}.bag,a,{group}" for index, group in enumerate(["", "x", "y", ""])]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,group", *rows]))
    entries = read_dataset(tmp_path / "labels.csv")
    assert compute_groups(entries) == [0, 1, 2, 0]
    overlap = TrainingOverlap(entries, is_checked=True, is_included=False, files={entries[0].path})
    assert overlap.get_excluded_files() == {entries[0].path, entries[3].path}


def test_evaluate_counts_the_parts_as_one_group(tmp_path, model):
    (directory := tmp_path / CLASSES[0]).mkdir()
    for index, start_s in enumerate([0, 1, 3600]):
        images = [draw_landscape(CLASSES[0], 900 + 2 * index + offset) for offset in range(2)]
        rows = build_camera_rows([*map(build_image_message, images)], fps=2, start_s=start_s)
        write_bag_file(directory / f"run_{index}.bag", rows)
    result = score_entries(model, read_dataset(tmp_path), model.view, include_trained=True)
    assert [prediction.group for prediction in result.predictions] == [0, 0, 0, 0, 1, 1]
