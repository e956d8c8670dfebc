"""Formats and parses the names of the files that `suggest` writes.

Users move these files between directories, so the name itself records which recording a frame came
from, and in which view it was selected.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import cast

from scenewise.errors import ScenewiseError
from scenewise.imaging.view import FULL_REGION, Region, View
from scenewise.media.file_discovery import format_path
from scenewise_trainer.datasets.entry import DatasetEntry

_MAX_STEM_BYTES = 120
# The end is not anchored, since a file manager may append text such as " (copy)".
_NAME_PATTERN = re.compile(
    r"(?:(?P<video>.*)_\d+h\d\dm\d\d\.\d{3}s|.*?)"
    r"(?:_picked-view-(?P<rotate>\d{1,3})(?P<region>(?:-[01](?:\.\d+)?){4})?)?"
    r"_(?P<kind>recording|picture)-(?P<id>[0-9a-f]{16})"
    r"(?!.*_(?:recording|picture)-[0-9a-f]{16})",  # use the last of several IDs
    re.IGNORECASE,
)


def format_frame_name(video_path: Path, timestamp_s: float, digest: str, view: View) -> str:
    """Return the file name for a frame of the video with `digest`. Such names sort by time."""
    minutes, milliseconds = divmod(round(1000 * timestamp_s), 60_000)
    timestamp = f"{minutes // 60}h{minutes % 60:02}m{milliseconds / 1000:06.3f}s"
    stem = f"{_sanitize_stem(video_path)}_{timestamp}"
    return f"{stem}{_format_view(view)}_{format_recording_group(digest)}.jpg"


def format_image_name(path: Path, digest: str, group_digest: str | None, view: View) -> str:
    """Return the file name for a copy of the image at `path`, which has `digest`.

    Near-duplicates share a `group_digest`, which names them as frames of one recording.
    """
    stem = f"{_sanitize_stem(path)}_{digest[:8]}" if group_digest else _sanitize_stem(path)
    source_id = format_recording_group(group_digest) if group_digest else f"picture-{digest[:16]}"
    return f"{stem}{_format_view(view)}_{source_id}{path.suffix}"


def format_recording_group(digest: str) -> str:
    """Return the `group` of the frames that come from the recording with `digest`."""
    return f"recording-{digest[:16].lower()}"


def is_suggested(path: Path) -> bool:
    """Return whether `path` is named like a file that `suggest` wrote."""
    return bool(_NAME_PATTERN.match(path.name))


def parse_view(path: Path) -> View | None:
    """Return the view in which `suggest` selected `path`, or None if it is not a suggested file."""
    if not (match := _NAME_PATTERN.match(path.name)):
        return None
    edges = tuple(map(float, (match["region"] or "").split("-")[1:]))
    try:
        return View(int(match["rotate"] or 0), cast(Region, edges) or FULL_REGION)
    except ScenewiseError as error:
        raise ScenewiseError(
            f"{format_path(path)} has an invalid view in its name. Restore the name. {error}"
        ) from None


def parse_recording_id(path: Path) -> str | None:
    """Return the first 16 digits of a suggested frame's recording digest. Otherwise return None."""
    match = _NAME_PATTERN.match(path.name)
    return match["id"] if match and match["kind"].lower() == "recording" else None


def assign_recording_group(entry: DatasetEntry) -> DatasetEntry:
    """Return `entry`, grouped by its recording if it is a suggested frame without a group."""
    if entry.group or not (recording_id := parse_recording_id(entry.path)):
        return entry
    group = format_recording_group(recording_id)
    match = _NAME_PATTERN.match(format_path(entry.path.name))
    return replace(entry, group=group, group_name=(match and match["video"]) or group)


def _format_view(view: View) -> str:
    """Return `_picked-view-ROTATE-LEFT-TOP-RIGHT-BOTTOM`, omitting a default view or region."""
    if view == View():
        return ""
    edges = () if view.region == FULL_REGION else view.region
    numbers = (f"{abs(edge):.6f}".rstrip("0").rstrip(".") for edge in edges)
    return "-".join([f"_picked-view-{view.rotate}", *numbers])


def _sanitize_stem(path: Path) -> str:
    """Return a stem that is valid on any file system, not hidden, and short enough to extend."""
    stem = re.sub(r"[^\w.-]+", "-", format_path(path.stem)).lstrip(".-")
    return stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
