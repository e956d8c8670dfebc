"""Reads the frames of selected samples again from their files."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from scenewise.batch.prefetch import WORKER_COUNT
from scenewise.errors import BadFrame
from scenewise.imaging.frame import Frame
from scenewise.media.file_discovery import is_video
from scenewise.media.images.reader import read_image
from scenewise.media.recording import TIME_TOLERANCE_S, VideoReader

T = TypeVar("T")
_FrameRequests = list[tuple[float, int]]  # (timestamp_s, sample_index)

_MIN_SEEK_S = 2.0  # a seek decodes from an earlier keyframe, so a shorter one saves no time


class SampleLocation(Protocol):
    """A sample's file, its ROS topic if it has one, and its timestamp if it is a video frame."""

    @property
    def file(self) -> Path: ...
    @property
    def topic(self) -> str | None: ...
    @property
    def seconds(self) -> float | None: ...


def map_sample_frames(
    samples: Sequence[SampleLocation], function: Callable[[int, Frame], T]
) -> dict[int, T]:
    """Return `function(index, frame)` by the index of each sample whose frame is still readable.

    Files are read in parallel threads. Each video is read once, forwards.
    """
    requests_by_source: dict[tuple[Path, str | None], _FrameRequests] = defaultdict(list)
    for index, sample in enumerate(samples):
        requests_by_source[sample.file, sample.topic].append((sample.seconds or 0.0, index))
    results: dict[int, T] = {}

    def process_source(source: tuple[Path, str | None]) -> None:
        (path, topic), requests = source, requests_by_source[source]
        with suppress(BadFrame):  # a file that was since deleted must not affect the others
            if not is_video(path):
                results.update({index: function(index, read_image(path)) for _, index in requests})
                return
            with VideoReader(path, topic=topic) as video:
                for index, frame in _read_frames_at(video, requests):
                    results[index] = function(index, frame)

    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        list(pool.map(process_source, requests_by_source))
    return dict(sorted(results.items()))


def _read_frames_at(video: VideoReader, requests: _FrameRequests) -> Iterator[tuple[int, Frame]]:
    """Yield each request's sample index, and the first frame at or after its timestamp."""
    position_s, frames = -math.inf, video.read_frames()
    for target_s, sample_index in sorted(requests):
        if target_s - position_s > _MIN_SEEK_S:
            frames = video.read_frames(target_s)
        position_s = target_s
        for timestamp_s, frame in frames:
            if timestamp_s + TIME_TOLERANCE_S >= target_s:
                yield sample_index, frame
                break
