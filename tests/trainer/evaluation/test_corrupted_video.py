"""Training and evaluation use the same frames of a corrupted video."""

import os

import pytest

from scenewise.errors import BadFrame
from scenewise.imaging.view import View
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.work_items import plan_work_items
from scenewise_trainer.evaluation.scoring import score_entries
from scenewise_trainer.mpi.cluster import Cluster
from tests.support.videos import FPS, X264_OPTIONS, rewrite_packets, write_test_pattern

pytestmark = pytest.mark.slow
NO_B_FRAMES = f"{X264_OPTIONS} -bf 0"


def write_with_invalid_frame(directory):
    source = write_test_pattern(directory / "a.avi", "-c:v mjpeg")
    return rewrite_packets(
        source, directory / "b.avi", lambda index, data: bytes(len(data)) if index == 20 else data
    )


def write_with_lost_packet(directory):
    source = write_test_pattern(directory / "a.ts", NO_B_FRAMES)
    return rewrite_packets(
        source, directory / "b.ts", lambda index, data: None if index == 30 else data
    )


def write_truncated(directory):
    path = write_test_pattern(directory / "a.avi", "-c:v rawvideo -pix_fmt yuv420p")
    os.truncate(path, path.stat().st_size * 405 // 1000)
    return path


def write_with_timestamp_reset(directory):
    path = write_test_pattern(directory / "a.ts", NO_B_FRAMES, 2)
    path.write_bytes(2 * path.read_bytes())
    return path


def write_with_day_long_gap(directory):
    options = f"-vf setpts='PTS+gte(N,50)*86400/TB' -vsync vfr {NO_B_FRAMES}"
    return write_test_pattern(directory / "a.mkv", options)


@pytest.mark.parametrize(
    ("write_video", "frame_count", "duration_s", "error_value"),
    [
        (write_with_invalid_frame, 99, 4, "0.80 s"),
        (write_with_lost_packet, 80, 4, "1.24 s"),
        (write_truncated, 40, 1.6, "at 1.6 s"),
        (write_with_timestamp_reset, 100, 4, None),
        (write_with_day_long_gap, 100, 4, None),
    ],
)
def test_intact_frames_are_used(model, tmp_path, write_video, frame_count, duration_s, error_value):
    path = write_video(tmp_path)
    entries = [DatasetEntry(path, "city", 0, 3), DatasetEntry(path, "coast", 3)]
    scores = score_entries(model, entries, View())
    assert len(scores.predictions) == frame_count
    intervals = scores.decision_intervals[path, None]
    assert sum(interval.duration_s for interval in intervals) == pytest.approx(duration_s)

    work_items, _ = plan_work_items(entries, FPS, Cluster())
    training_times_s, training_errors = [], []
    for item in work_items:
        try:
            training_times_s.extend(timestamp_s for timestamp_s, _ in item.read_frames())
        except BadFrame as error:
            training_errors.append(str(error))
    assert len(work_items) < 10
    assert training_times_s == [sample.seconds for sample in scores.predictions]
    if error_value:
        assert error_value in scores.corrupted_files[path] and error_value in training_errors[0]
    else:
        assert not scores.corrupted_files and not training_errors
