"""`VideoReader`, which reads timestamped frames from a video file or a ROS recording."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scenewise.errors import BadFrame, build_missing_dependency_error
from scenewise.imaging.frame import Frame
from scenewise.media.file_discovery import format_path, is_bag
from scenewise.media.ros.topics import TopicSelectionError

if TYPE_CHECKING:
    from scenewise.media.ros.reader import BagReader

TIME_TOLERANCE_S = 1e-6  # for rounding errors: a frame this much before a time is at that time
_REMEDY = "Copy it again, or repair it with ffmpeg."


class VideoReader(ExitStack):
    """A context manager for a video file or a ROS recording. Times start at 0, as in a player.

    `threads` is the number of video decoder threads; 0 means one for each core. `topic` selects
    the camera of a ROS recording. Raises BadFrame if the file cannot be opened.
    """

    def __init__(self, path: str | Path, threads: int = 0, topic: str | None = None) -> None:
        super().__init__()
        path = Path(path)
        self._reader = _open_bag(path, topic) if is_bag(path) else _VideoFileReader(path, threads)
        self.callback(self._reader.close)
        self.fps = self._reader.fps

    @property
    def duration_s(self) -> float:
        """The duration by the actual frames, not by the header. The first use scans the file."""
        return self._reader.get_duration_s()

    @property
    def is_truncated(self) -> bool:
        return self._reader.is_truncated()

    def find_gaps(self, longer_than_s: float) -> list[tuple[float, float]]:
        """Return (start_s, end_s) of each long interval without frames, including one from 0."""
        times_s = np.append(0, self._reader.get_times_s())
        indices = np.flatnonzero(np.diff(times_s) > longer_than_s)
        return list(zip(times_s[indices].tolist(), times_s[indices + 1].tolist(), strict=True))

    def read_frames(
        self, start_s: float = 0, end_s: float = math.inf, rate: float | None = None
    ) -> Iterator[tuple[float, Frame]]:
        """Yield (time_s, frame) for `start_s <= time_s < end_s`.

        With `rate`, only the first frame of each 1 / `rate` seconds is yielded. If any frames are
        missing or unreadable, BadFrame is raised after all the others have been yielded.
        """
        next_sample_s, failed_times_s, first_error = start_s, [], ""
        for time_s, load_frame in self._reader.iterate_frames(start_s - TIME_TOLERANCE_S):
            if time_s + TIME_TOLERANCE_S >= end_s:
                break
            if time_s + TIME_TOLERANCE_S < next_sample_s:
                continue
            try:
                frame = load_frame()
            except BadFrame as error:
                failed_times_s.append(time_s)
                first_error = first_error or str(error)
                continue
            if rate:
                next_interval = math.floor((time_s + TIME_TOLERANCE_S - start_s) * rate) + 1
                next_sample_s = start_s + next_interval / rate
            yield time_s, frame
        self._reader.check_complete(start_s, end_s)
        if failed_times_s:
            raise BadFrame(f"{format_frame_times(failed_times_s)} cannot be read: {first_error}")


class _VideoFileReader:
    """The reader of a video file. It has the same interface as `BagReader`."""

    def __init__(self, path: Path, threads: int) -> None:
        from scenewise.media.video.seeking import FrameCursor  # FFmpeg is loaded only for a video

        self._cursor = FrameCursor(path, threads)
        self._timeline = self._cursor.timeline
        self.fps, self.close = self._timeline.fps, self._cursor.close

    def get_times_s(self) -> np.ndarray:
        self._timeline.scan_to_end()
        return np.sort(self._timeline.times_s)

    def get_duration_s(self) -> float:
        self._timeline.scan_to_end()
        return self._timeline.end_s

    def is_truncated(self) -> bool:
        return bool(self._timeline.describe_truncation())

    def iterate_frames(self, start_s: float) -> Iterator[tuple[float, Callable[[], Frame]]]:
        """Yield the time of each frame from `start_s` on, and a function that returns the frame."""
        self._cursor.seek(start_s)
        while self._cursor.current:
            time_s, frame = self._cursor.current
            yield time_s, lambda: frame  # noqa: B023 - called before the next iteration
            self._cursor.advance()

    def check_complete(self, start_s: float, end_s: float) -> None:
        """Raise BadFrame if frames were missing from the interval that was just read."""
        if not self._cursor.current and (position := self._timeline.describe_truncation()):
            raise BadFrame(f"truncated {position}. {_REMEDY}")
        failed_times_s = self._cursor.failed_times_s
        if times_s := [s for s in failed_times_s if start_s <= s + TIME_TOLERANCE_S < end_s]:
            raise BadFrame(f"corrupted: {format_frame_times(times_s)} cannot be decoded. {_REMEDY}")
        for time_s in map(self._timeline.get_time_s, self._timeline.resync_indices):
            if start_s <= time_s + TIME_TOLERANCE_S < end_s:
                raise BadFrame(f"corrupted: the frames before {time_s:.2f} s are lost. {_REMEDY}")


def _open_bag(path: Path, topic: str | None) -> "BagReader":
    try:
        from scenewise.media.ros.reader import BagReader
    except ModuleNotFoundError as error:
        error.name = "rosbags"  # the missing module may be one of its dependencies
        feature = f"The ROS recording {format_path(path)}"
        raise build_missing_dependency_error(feature, error, "ros") from None
    return BagReader(path, topic)


def resolve_topic(path: Path, topic: str | None) -> str | None:
    """Return the topic that `VideoReader` would read, or None if `path` is not a ROS recording.

    Call it to get a TopicSelectionError before any long computation starts.
    """
    if not is_bag(path):
        return None
    try:
        with _open_bag(path, topic) as bag:
            return bag.topic
    except TopicSelectionError as error:
        raise TopicSelectionError(f"{format_path(path)}: {error}") from None
    except BadFrame:  # raised again, and reported, when the frames are read
        return topic


def format_frame_times(times_s: list[float]) -> str:
    """Return "the frame at 1.00 s", or a summary such as "3 frames from 1.00 s to 2.00 s"."""
    if len(times_s) == 1:
        return f"the frame at {times_s[0]:.2f} s"
    return f"{len(times_s)} frames from {min(times_s):.2f} s to {max(times_s):.2f} s"
