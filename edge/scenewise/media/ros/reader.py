"""Reads one camera of a ROS recording, which may be split over several files.

Times are those at which the recorder received each message, relative to its first on any topic.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML, YAMLError

from scenewise.errors import BadFrame
from scenewise.imaging.frame import Frame
from scenewise.media.file_discovery import BAG_METADATA_FILE, format_path, list_bag_files
from scenewise.media.ros import image_messages
from scenewise.media.ros.mcap import McapFile
from scenewise.media.ros.storage import BagFile, Ros1File, SqliteFile
from scenewise.media.ros.topics import select_topic

_FILE_CLASSES = {".bag": Ros1File, ".active": Ros1File, ".db3": SqliteFile, ".mcap": McapFile}
_MIN_INTERVAL_NS = 10_000  # separates two frames with the same timestamp
_MIN_GAP_S = 3.0  # an interval over this, and over 10 times the median, is excluded from `fps`
_MIN_CLOCK_RESET_NS = 10**9  # a smaller step backwards is reordering in the recorder's queue
_SINGLE_FRAME_FPS = 25.0
_MAX_LISTED_TYPES = 8


class BagReader(ExitStack):
    """The reader of a ROS recording, which `VideoReader` wraps. It skips unreadable files."""

    def __init__(self, path: Path, topic: str | None) -> None:
        super().__init__()
        self._files: list[BagFile] = []
        self._errors: list[str] = []  # for files that are missing, truncated or unreadable
        with ExitStack() as stack:
            start_ns = self._open_files(path, stack)
            self.topic = select_topic(self._count_frames(), topic, self._is_depth_topic)
            self.push(stack.pop_all())
        self._messages = self._list_messages(self.topic)
        times_ns = np.array([time_ns - start_ns for time_ns, *_ in self._messages])
        min_times_ns = _MIN_INTERVAL_NS * np.arange(len(times_ns))
        self._times_s = (np.maximum.accumulate(times_ns - min_times_ns) + min_times_ns) / 1e9
        self.fps = _SINGLE_FRAME_FPS
        if len(intervals_s := np.diff(self._times_s)):
            gap_s = max(_MIN_GAP_S, 10 * np.quantile(intervals_s, 0.5, method="lower"))
            # The mean, not the median, because frames arrive in bursts.
            self.fps = float(1 / intervals_s[intervals_s <= gap_s].mean())

    def get_times_s(self) -> np.ndarray:
        """Return the time of every frame, strictly increasing."""
        return self._times_s

    def get_duration_s(self) -> float:
        return float(self._times_s[-1]) + 1 / self.fps

    def is_truncated(self) -> bool:
        return bool(self._errors)

    def iterate_frames(self, start_s: float) -> Iterator[tuple[float, Callable[[], Frame]]]:
        """Yield the time of each frame from `start_s` on, and a function that reads the frame."""
        for index in range(self._times_s.searchsorted(start_s), len(self._times_s)):
            yield float(self._times_s[index]), partial(self._read_frame, index)

    def check_complete(self, start_s: float, end_s: float) -> None:
        """Raise BadFrame if any file is missing, truncated or unreadable, whatever the interval."""
        if self._errors:
            raise BadFrame(self._errors[0])

    def _open_files(self, path: Path, stack: ExitStack) -> int:
        """Open every readable file of the recording, and return its start time in nanoseconds."""
        file_paths = list_bag_files(path)
        for file_path in file_paths:
            prefix = "" if file_path == path else f"{format_path(file_path.name)}: "
            try:
                self._files.append(file := open_bag_file(file_path, stack))
                if file.is_truncated:
                    self._errors.append(f"{prefix}truncated. {file.REMEDY}")
            except BadFrame as error:
                self._errors.append(f"{prefix}{error}")
        start_times_ns = [file.start_ns for file in self._files]
        if path.is_dir():
            expected_names, start_ns = _read_metadata(path)
            # Files may have been renamed or decompressed, so only their count is compared.
            if len(file_paths) < len(expected_names):
                missing = next(name for name in expected_names if path / name not in file_paths)
                self._errors.append(f"{missing} is missing. Copy the whole directory again.")
            if self._errors and start_ns:  # the first file may be the unreadable one
                start_times_ns.append(start_ns)
        return min(start_times_ns, default=0)

    def _count_frames(self) -> Counter[str]:
        """Return the frame count of each image topic. Raise BadFrame if there are no frames."""
        counts: Counter[str] = Counter()
        for file in self._files:
            counts.update({name: len(index) for name, index in file.image_index.items() if index})
        if counts:
            return counts
        if self._errors:
            raise BadFrame(self._errors[0])
        topics = {topic for file in self._files for topic in file.topics.values()}
        types = {topic.message_type for topic in topics if not topic.has_images}
        listed = ", ".join(map(repr, sorted(types, key=_rank_message_type)[:_MAX_LISTED_TYPES]))
        others = f", only {listed}{' and more' * (len(types) > _MAX_LISTED_TYPES)}" if types else ""
        raise BadFrame(
            f"it contains no Image or CompressedImage messages{others}. "
            "Record a camera's topic of either type."
        )

    def _list_messages(self, topic: str) -> list[tuple[int, BagFile, Any]]:
        """Return (time_ns, file, location) of each image on `topic`, in chronological order."""
        images = [(file, *image) for file in self._files for image in file.image_index[topic]]
        times_ns = _remove_clock_resets(np.array([time_ns for _, time_ns, _ in images]))
        order = times_ns.argsort(kind="stable")
        return [(int(times_ns[index]), images[index][0], images[index][2]) for index in order]

    def _is_depth_topic(self, topic: str) -> bool:
        """Return whether the first readable message on `topic` is a depth image."""
        for _, file, location in self._list_messages(topic):
            try:
                return image_messages.is_depth_image(_load_message(file, location, topic), topic)
            except BadFrame:
                continue
        return False

    def _read_frame(self, index: int) -> Frame:
        _, file, location = self._messages[index]
        return image_messages.decode_message(_load_message(file, location, self.topic))


def open_bag_file(path: Path, stack: ExitStack) -> BagFile:
    """Return one indexed file of a recording, or raise BadFrame. `stack` will close it."""
    name = path.name.lower()
    is_compressed = name.endswith(".zstd")
    file = stack.enter_context(_FILE_CLASSES[Path(name.removesuffix(".zstd")).suffix]())
    if path.exists() and not path.is_file():
        raise BadFrame("not a regular file. Name the recording itself.")
    try:
        path.open("rb").close()  # raises an OSError that names the cause, unlike the libraries
        (file.load_compressed_index if is_compressed else file.load_index)(path)
    except BadFrame:
        raise
    except OSError as error:
        hint = ", and the free space in TMPDIR" if is_compressed else ""
        raise BadFrame(f"{error.strerror}. Check the path and its permissions{hint}.") from None
    except Exception:  # on invalid data, the libraries raise any type, even AssertionError
        raise BadFrame(f"not a ROS recording, or corrupted. {file.REMEDY}") from None
    return file


def _load_message(file: BagFile, location: Any, topic: str) -> Any:
    try:
        return image_messages.deserialize_message(file.read_message(location), file.topics[topic])
    except Exception:  # on invalid data, the libraries raise any type
        raise BadFrame("corrupted. Copy the recording again.") from None


def _remove_clock_resets(times_ns: np.ndarray) -> np.ndarray:
    """Return `times_ns`, given in file order, with each backward jump replaced by a normal step.

    The times are changed only if sorting them would interleave the segments between the jumps.
    """
    steps_ns = np.diff(times_ns, prepend=times_ns[:1])
    is_reset = steps_ns < -_MIN_CLOCK_RESET_NS
    segments_by_time = np.cumsum(is_reset)[np.argsort(times_ns, kind="stable")]
    if np.count_nonzero(np.diff(segments_by_time)) <= is_reset.sum():
        return times_ns
    steps_ns[is_reset] = max(np.median(steps_ns), _MIN_INTERVAL_NS)
    return times_ns[0] + np.cumsum(steps_ns)


def _read_metadata(directory: Path) -> tuple[list[str], int | None]:
    """Return a ROS 2 bag's file names and start_ns, or ([], None) if its metadata is unreadable."""
    try:
        metadata = YAML(typ="safe").load(directory / BAG_METADATA_FILE)
        bag_info = metadata["rosbag2_bagfile_information"]
        names = [Path(name).name for name in bag_info["relative_file_paths"]]
        return names, int(bag_info["starting_time"]["nanoseconds_since_epoch"])
    except (YAMLError, OSError, LookupError, TypeError, ValueError):
        return [], None


def _rank_message_type(name: str) -> tuple[bool, str]:
    """Return a sort key that puts first the types that could contain camera data."""
    return not any(word in name.lower() for word in ("image", "video", "packet")), name
