"""Finds the files that are parts of one ROS recording, as `rosbag record --split` writes them.

A bag stores no identifier of its recording, so parts are linked by their frames' timestamps.
File names only bridge missing parts, and rank the candidates where timestamps repeat.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scenewise.errors import BadFrame
from scenewise.media.file_discovery import is_bag
from scenewise_trainer.datasets.entry import DatasetEntry

_MAX_GAP_S = 3.0  # between consecutive parts; at least two frame intervals
_MAX_OVERLAP_S = 1.0  # a recorder's queue can reorder messages
_DURATION_FACTOR = 2.0  # by which a missing part's duration may differ, in a split by size
# rosbag writes PREFIX_INDEX.bag or [PREFIX_]DATE_INDEX.bag, with each part's own date.
_PART_NAME_PATTERN = re.compile(
    r"(?P<prefix>.*?)(?:\d{4}(?:-\d\d){5})?_(?P<index>\d+)(?:\.[a-z]\w*)+", re.I
)


class _Part(NamedTuple):
    path: Path
    start_s: float  # of the first frame, on the recorder's clock
    end_s: float  # of the last frame
    frame_interval_s: float
    topics: frozenset[str]  # of its cameras
    name_prefix: str | None  # None if the name has no split index
    split_index: int

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s + self.frame_interval_s


def link_split_recordings(entries: list[DatasetEntry]) -> list[DatasetEntry]:
    """Return `entries`, with `first_part` set on those in a part of a split recording."""
    paths = [path for path in {entry.path for entry in entries} if is_bag(path) and path.is_file()]
    if len(paths) < 2:
        return entries
    parts = sorted(filter(None, map(_read_part, paths)), key=attrgetter("start_s", "path"))
    predecessors = _match_predecessors(parts)
    first_parts: dict[Path, Path] = {}
    for part in parts:
        if previous := predecessors.get(part.path):
            first_parts[part.path] = first_parts.setdefault(previous, previous)
    return [replace(entry, first_part=first_parts.get(entry.path)) for entry in entries]


def _read_part(path: Path) -> _Part | None:
    """Return the part at `path`, or None if its index is unreadable, which planning reports."""
    # This import needs the `ros` extra. BagReader would give only relative timestamps.
    from scenewise.media.ros.reader import open_bag_file

    try:
        with ExitStack() as stack:
            image_index = open_bag_file(path, stack).image_index
    except BadFrame:
        return None
    times_s = {
        topic: np.sort([time_ns / 1e9 for time_ns, _ in messages])
        for topic, messages in image_index.items()
        if messages
    }
    if not times_s:
        return None
    intervals_s = [np.median(np.diff(times)) for times in times_s.values() if len(times) > 1]
    match = _PART_NAME_PATTERN.fullmatch(path.name)
    prefix, split_index = (match["prefix"], int(match["index"])) if match else (None, 0)
    start_s = min(times[0] for times in times_s.values())
    end_s = max(times[-1] for times in times_s.values())
    interval_s = float(min(intervals_s, default=0))
    return _Part(path, start_s, end_s, interval_s, frozenset(times_s), prefix, split_index)


def _match_predecessors(parts: list[_Part]) -> dict[Path, Path]:
    """Map each part to the one before it. `parts` is sorted by `start_s`.

    A part has at most one predecessor and one successor. So recordings with equal timestamps, as
    in simulated time, do not merge.
    """
    links = [(part, successor) for part in parts for successor in _find_successors(part, parts)]
    predecessors: dict[Path, Path] = {}
    linked_paths: set[Path] = set()
    for part, successor in sorted(links, key=lambda link: _rank_link(*link)):
        if part.path not in linked_paths and successor.path not in predecessors:
            predecessors[successor.path] = part.path
            linked_paths.add(part.path)
    return predecessors


def _find_successors(part: _Part, parts: list[_Part]) -> Iterator[_Part]:
    """Yield each of `parts` that could be the next in the recording of `part`."""
    max_gap_s = max(_MAX_GAP_S, 2 * part.frame_interval_s)
    earliest_s = max(part.start_s, part.end_s - _MAX_OVERLAP_S)
    for candidate in parts[bisect_right(parts, earliest_s, key=attrgetter("start_s")) :]:
        if not part.topics & candidate.topics:
            continue
        if candidate.start_s - part.end_s <= max_gap_s:
            yield candidate
        elif part.name_prefix is None:
            return
        elif candidate.name_prefix == part.name_prefix:
            if _is_gap_of_missing_parts(part, candidate):
                yield candidate
            return


def _is_gap_of_missing_parts(part: _Part, successor: _Part) -> bool:
    """Return whether the time between the parts fits the number of split indices between them."""
    missing_count = successor.split_index - part.split_index - 1
    # The last part of a recording is shorter than the others.
    duration_s = max(part.duration_s, successor.duration_s)
    expected_s, gap_s = missing_count * duration_s, successor.start_s - part.end_s
    return expected_s / _DURATION_FACTOR <= gap_s <= expected_s * _DURATION_FACTOR


def _rank_link(part: _Part, successor: _Part) -> tuple[bool, bool, float]:
    """Return a sort key that prefers equal name prefixes, then directories, then short gaps."""
    gap_s = abs(successor.start_s - part.end_s)
    is_other_directory = part.path.parent != successor.path.parent
    return part.name_prefix != successor.name_prefix, is_other_directory, gap_s
