"""The unit that every dataset reader returns: one labelled image or video segment."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from scenewise.media.file_discovery import IMAGE_SUFFIXES, is_video


@dataclass(frozen=True)
class DatasetEntry:
    """An image, or the video segment [`start_s`, `end_s`). A group stays within one fold."""

    path: Path
    label: str
    start_s: float = 0.0
    end_s: float = math.inf
    group: str | None = None  # case-folded
    topic: str | None = None  # of a ROS recording
    group_name: str | None = field(default=None, compare=False)  # `group` in its original case
    subdirectory: Path | None = field(default=None, compare=False)  # below the class directory
    mask: Path | None = None  # replaces the label for a grid model
    first_part: Path | None = field(default=None, compare=False)  # of a split ROS recording


def is_media_file(path: Path) -> bool:
    """Return whether `path` is named like an image, a video or a ROS recording."""
    return path.suffix.lower() in IMAGE_SUFFIXES or is_video(path)


def find_overlaps(entries: Iterable[DatasetEntry]) -> Iterator[tuple[DatasetEntry, DatasetEntry]]:
    """Yield each pair of consecutive entries of one file and topic whose time ranges overlap."""
    ordered = sorted(entries, key=lambda entry: (entry.path, entry.topic or "", entry.start_s))
    for first, second in pairwise(ordered):
        is_same_source = (first.path, first.topic) == (second.path, second.topic)
        if is_same_source and second.start_s < first.end_s:
            yield first, second
