"""Splits a dataset into small work items, and balances them across the MPI ranks."""

import hashlib
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from scenewise.errors import BadFrame
from scenewise.imaging.frame import Frame
from scenewise.media.file_discovery import is_video, list_bag_files
from scenewise.media.images.reader import read_image
from scenewise.media.recording import TIME_TOLERANCE_S, VideoReader, format_frame_times
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.mpi.cluster import Cluster, CollectiveError

DEFAULT_VIDEO_RATE = 2.0  # frames sampled per second
_SAMPLES_PER_ITEM = 24
_BYTES_PER_COST_UNIT = 500_000  # decoding these takes about as long as extracting one sample
_MAX_GAP_S = 10.0  # a longer interval without frames gets no work items

# Readers by content digest, for the topics of one file at a time. A video stays open between work
# items, or each item would read its timeline from the start again.
_readers: dict[str, VideoReader] = {}


@dataclass(frozen=True)
class WorkItem:
    """One image, or a short video segment that is sampled at `sample_rate`."""

    entry: DatasetEntry
    content_digest: str  # the file's SHA-256 in hex, followed by the topic's if it has one
    sample_rate: float | None  # frames per second; None for an image
    sample_count: int  # an estimate for a video
    cost: float  # estimated processing time, in units of one sample's extraction

    @property
    def is_video(self) -> bool:
        return self.sample_rate is not None

    @property
    def file_digest(self) -> str:
        """The digest of the file alone, which all topics of a ROS recording share."""
        return self.content_digest[:64]

    def read_frames(self) -> Iterator[tuple[float, Frame]]:
        """Yield the timestamp in seconds and the frame of each uncorrupted sample.

        If corrupted frames were skipped, raise BadFrame after the last sample.
        """
        entry = self.entry
        if not self.is_video:
            yield 0.0, read_image(entry.path)
            return
        if self.content_digest not in _readers:
            if not any(digest.startswith(self.file_digest) for digest in _readers):
                close_videos()
            _readers[self.content_digest] = VideoReader(entry.path, threads=1, topic=entry.topic)
        video, corrupted_times_s = _readers[self.content_digest], []
        for timestamp_s, frame in video.read_frames(entry.start_s, entry.end_s, self.sample_rate):
            if frame.is_corrupted:
                corrupted_times_s.append(timestamp_s)
            else:
                yield timestamp_s, frame
        check_no_corrupted_frames(corrupted_times_s)


class _FileInfo(NamedTuple):
    content_digest: str
    byte_count: int
    duration_s: float = 0.0
    is_truncated: bool = False
    gaps: Sequence[tuple[float, float]] = ()  # the (start_s, end_s) of intervals without frames


def close_videos() -> None:
    """Close the videos that `WorkItem.read_frames` has left open."""
    while _readers:
        _readers.popitem()[1].close()


def check_no_corrupted_frames(corrupted_times_s: list[float]) -> None:
    """Raise BadFrame, which names the timestamps, unless `corrupted_times_s` is empty."""
    if corrupted_times_s:
        raise BadFrame(
            f"damaged: data loss has corrupted {format_frame_times(corrupted_times_s)}. "
            "Use the camera's own recording, if there is one."
        )


def plan_work_items(
    entries: list[DatasetEntry], sample_rate: float, cluster: Cluster
) -> tuple[list[WorkItem], dict[Path, str]]:
    """Return the work items of `entries`, and an error message for each file that cannot be opened.

    Videos are sampled at `sample_rate` frames per second. This is a collective operation.
    """
    sources = list(dict.fromkeys((entry.path, entry.topic) for entry in entries))
    results = cluster.map(lambda source: _inspect_file(*source), sources)
    info_by_source = dict(zip(sources, results, strict=True))
    items: list[WorkItem] = []
    read_errors: dict[Path, str] = {}
    for entry in entries:
        if isinstance(info := info_by_source[entry.path, entry.topic], str):
            read_errors[entry.path] = info
        elif is_video(entry.path):
            items += _split_video_entry(entry, info, sample_rate)
        else:
            cost = 1 + info.byte_count / _BYTES_PER_COST_UNIT
            items.append(WorkItem(entry, info.content_digest, None, 1, cost))
    return items, read_errors


def select_rank_items(items: list[WorkItem], cluster: Cluster) -> list[int]:
    """Return the sorted indices of the `items` that this rank processes.

    Items are assigned in order of decreasing cost, each to the rank with the lowest load so far.
    """
    loads, local_indices = [(0.0, rank) for rank in range(cluster.size)], []
    for index in sorted(range(len(items)), key=lambda index: -items[index].cost):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + items[index].cost, rank))
        if rank == cluster.rank:
            local_indices.append(index)
    return sorted(local_indices)


def _inspect_file(path: Path, topic: str | None) -> _FileInfo | str:
    """Return the file's digest, size and timing, or an error message if it cannot be opened."""
    try:
        parts = list_bag_files(path)
        if not all(part.is_file() for part in parts):
            return "not a regular file. Check for a broken symbolic link."
        hasher = hashlib.sha256()
        for part in parts:
            with part.open("rb") as stream:
                while chunk := stream.read(2**16):
                    hasher.update(chunk)
        digest, byte_count = hasher.hexdigest(), sum(part.stat().st_size for part in parts)
        if topic:
            digest += hashlib.sha256(topic.encode(errors="replace")).hexdigest()
        if not is_video(path):
            return _FileInfo(digest, byte_count)
        with VideoReader(path, threads=1, topic=topic) as video:
            timing = video.duration_s, video.is_truncated, video.find_gaps(_MAX_GAP_S)
            return _FileInfo(digest, byte_count, *timing)
    except OSError as error:
        return f"{error.strerror}. Check its permissions."
    except BadFrame as error:
        return str(error)


def _split_video_entry(entry: DatasetEntry, info: _FileInfo, rate: float) -> Iterator[WorkItem]:
    """Yield consecutive segments of `entry` at `rate` samples per second, except within gaps."""
    if entry.start_s >= info.duration_s and not info.is_truncated:
        raise CollectiveError(
            f"{entry.path} is {info.duration_s:.1f} s long, but its {entry.label!r} segment starts "
            f"at {entry.start_s:g} s. Correct `start`; a spreadsheet may have read m:ss as h:mm."
        )
    origin_s, limit_s = entry.start_s, min(entry.end_s, info.duration_s)
    step_s = _SAMPLES_PER_ITEM / rate
    last_index = max(math.ceil((limit_s - origin_s) / step_s), 1) - 1
    indices = {last_index}  # even without frames, since it reports a truncated file
    # Intervals with frames alternate with gaps between these times.
    bounds_s = [0.0, *(time_s for gap in info.gaps for time_s in gap), info.duration_s]
    bounds = [math.floor((time_s + TIME_TOLERANCE_S - origin_s) / step_s) for time_s in bounds_s]
    for first, last in zip(bounds[::2], bounds[1::2], strict=True):
        indices.update(range(max(first, 0), min(last, last_index) + 1))
    for index in sorted(indices):
        start_s = origin_s + index * step_s
        end_s = entry.end_s if index == last_index else origin_s + (index + 1) * step_s
        length_s = max(min(end_s, limit_s) - start_s, 0)
        sample_count = math.ceil(length_s * rate)
        byte_count = info.byte_count * length_s / info.duration_s
        # Decoding a second of video costs about five units, in addition to the cost of its bytes.
        cost = sample_count + (byte_count / _BYTES_PER_COST_UNIT + 5 * length_s)
        segment = replace(entry, start_s=start_s, end_s=end_s)
        yield WorkItem(segment, info.content_digest, rate, sample_count, cost)
