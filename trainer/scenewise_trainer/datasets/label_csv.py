"""Reads a CSV that labels images and video segments."""

import math
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from scenewise.errors import ScenewiseError
from scenewise.media.file_discovery import RAW_STREAM_SUFFIXES, is_bag, is_video
from scenewise.media.recording import resolve_topic
from scenewise_trainer.datasets import csv_reader
from scenewise_trainer.datasets.entry import DatasetEntry, find_overlaps

_REQUIRED_COLUMNS, _OPTIONAL_COLUMNS = ("file", "label"), ("start", "end", "group")
_TIME_PATTERN = re.compile(r"(?:(\d+):([0-5]?\d):(?=[0-5]?\d(?!\d)))?(\d+(?:[.,]\d+)?|\.\d+)")


def read_label_csv(csv_path: Path, topic: str | None = None) -> list[DatasetEntry]:
    """Return one entry for each distinct row. `topic` is the default for rows that name none."""
    line_numbers: dict[DatasetEntry, int] = {}
    resolve_topic_cached = cache(resolve_topic)
    for line_number, row in csv_reader.read_rows(csv_path, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS):
        with csv_reader.prefix_errors_with_line(csv_path, line_number):
            entry = _parse_row(row, csv_path)
            row_topic = resolve_topic_cached(entry.path, row.get("topic") or topic)
        line_numbers.setdefault(replace(entry, topic=row_topic), line_number)
    if not line_numbers:
        raise ScenewiseError(f"{csv_path} has no rows. Add a line for each image or video.")
    for first, second in find_overlaps(line_numbers):
        raise ScenewiseError(
            f"{csv_path}: lines {line_numbers[first]} and {line_numbers[second]} label the same "
            f"part of {first.path.name}. Remove one, or correct `start` and `end`."
        )
    return list(line_numbers)


def _parse_row(row: dict[str, str], csv_path: Path) -> DatasetEntry:
    csv_reader.check_cells(row, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS)
    path = csv_reader.resolve_path(csv_path, row["file"])
    if path.is_dir() and not is_video(path) and any(map(is_bag, path.iterdir())):
        raise ScenewiseError(
            f"{path.name} is a directory without a ROS 2 bag's metadata.yaml. Name a recording in "
            "it, or restore that file with `ros2 bag reindex`."
        )
    start_s, end_s = _parse_seconds(row.get("start"), 0.0), _parse_seconds(row.get("end"), math.inf)
    if end_s <= start_s:
        raise ScenewiseError(f"`end` ({end_s:g} s) must be after `start` ({start_s:g} s).")
    has_time_range = start_s > 0 or end_s < math.inf
    if has_time_range and not is_video(path):
        raise ScenewiseError(f"{path.name} is not a video. Leave `start` and `end` empty.")
    if has_time_range and path.suffix.lower() in RAW_STREAM_SUFFIXES:
        raise ScenewiseError(
            f"{path.name} is a raw stream, so it has no timestamps for `start` and `end`. "
            "Add timestamps at its true frame rate: ffmpeg -r 30 -i RAW -c copy NEW.mp4"
        )
    group_name = row.get("group") or None
    group = group_name and group_name.casefold()
    return DatasetEntry(path, row["label"], start_s, end_s, group, group_name=group_name)


def _parse_seconds(text: str | None, default_s: float) -> float:
    """Return `text`, which is seconds or h:mm:ss, in seconds. Return `default_s` if it is empty.

    Ambiguous forms are rejected: a spreadsheet reads 1:30 as hours and minutes, and the comma in
    1,200 may be a decimal or a thousands separator.
    """
    if not text:
        return default_s
    if not (match := _TIME_PATTERN.fullmatch(text)) or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ScenewiseError(f"{text!r} is invalid or ambiguous. Write seconds (90.5) or h:mm:ss.")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return hours * 3600 + minutes * 60 + seconds
