"""Splitting videos into work items, and balancing them across ranks."""

from types import SimpleNamespace

import pytest

from scenewise.errors import ScenewiseError
from scenewise.media.video.seeking import FrameCursor
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.work_items import WorkItem, plan_work_items, select_rank_items
from scenewise_trainer.mpi.cluster import Cluster
from tests.support.videos import DURATION_S, FPS, decode_frame_number, write_numbered_video


@pytest.fixture(scope="module")
def video_directory(build_shared):
    def write_videos(directory):
        for name in ("a.mp4", "a.h264"):
            write_numbered_video(directory / name)

    return build_shared("work-item-videos", write_videos)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.h264"])
def test_segments_sample_each_frame_once_and_rarely_decode_twice(
    video_directory, name, monkeypatch
):
    items, _ = plan_work_items([DatasetEntry(video_directory / name, "a")], 5, Cluster())
    advance, decodes = FrameCursor.advance, []
    monkeypatch.setattr(FrameCursor, "advance", lambda cursor: decodes.append(advance(cursor)))
    numbers = [decode_frame_number(frame) for item in items for _, frame in item.read_frames()]
    assert len(items) > 5
    assert numbers == list(range(0, FPS * DURATION_S, 5))
    assert len(decodes) < 1.5 * FPS * DURATION_S


@pytest.mark.slow
def test_segment_that_starts_after_the_video_is_rejected(video_directory):
    entry = DatasetEntry(video_directory / "a.mp4", "a", start_s=5400)
    with pytest.raises(ScenewiseError, match=r"a\.mp4.* 30\.0 s.* 5400 s"):
        plan_work_items([entry], 2, Cluster())


@pytest.mark.parametrize("rank_count", [1, 2, 3, 19])
def test_items_of_unequal_cost_are_balanced_across_ranks(rank_count):
    items = [WorkItem(None, "", None, 1, cost) for cost in [1] * 2000 + [90] * 25]
    clusters = [SimpleNamespace(rank=rank, size=rank_count) for rank in range(rank_count)]
    assignments = [select_rank_items(items, cluster) for cluster in clusters]
    assert sorted(index for indices in assignments for index in indices) == list(range(len(items)))
    loads = [sum(items[index].cost for index in indices) for indices in assignments]
    assert max(loads) - min(loads) <= 1
