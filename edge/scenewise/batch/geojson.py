"""`classify --geojson`: one feature per image, and one per video segment with a constant label."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from scenewise.batch.classification import LabelledFrame
from scenewise.batch.subtitles import Position
from scenewise.common.atomic_write import ChecksumTrailer, FileType, check_writable, open_atomic
from scenewise.common.formatting import format_count
from scenewise.media.file_discovery import format_path
from scenewise.transport.label_message import LabelMessage

log = logging.getLogger(__name__)
_HEADER = b'{"type": "FeatureCollection", "generator": "scenewise", "features": ['
_TRAILER = ChecksumTrailer(b'\n], "checksum": "crc32:%08x"}\n')
GEOJSON_FILE_TYPE = FileType("an unedited GeoJSON file from `scenewise classify`", _TRAILER.verify)


@contextmanager
def open_geojson_writer(path: Path) -> Iterator[Callable[[LabelledFrame], None]]:
    """Yield a function that appends a frame. The file appears at `path` only on success."""
    check_writable(path, GEOJSON_FILE_TYPE)
    with open_atomic(path, GEOJSON_FILE_TYPE) as file:
        file.write(_HEADER)
        writer = _FeatureWriter(file)
        yield writer.write_frame
        writer.flush_segment()
        _TRAILER.append(file)
    if writer.missing_position_count:
        log.warning(
            "%s lacks the position of %s. Positions come from an image's EXIF tags, or from the "
            "DJI .SRT file beside a video.",
            format_path(path),
            format_count(writer.missing_position_count, "frame"),
        )


def _get_decision(message: LabelMessage) -> dict[str, str | None]:
    """Return each model's status and label by property name. They are constant in a segment."""
    results = message.get_results_by_prefix().items()
    keys = ("status", "label")
    return {prefix + key: getattr(result, key) for prefix, result in results for key in keys}


def _get_averaged_values(message: LabelMessage) -> dict[str, float | None]:
    """Return each model's confidence and class cover by property name. A segment averages them."""
    values = {}
    for prefix, result in message.get_results_by_prefix().items():
        cover = result.grid["cover"] if result.grid else {}
        values[f"{prefix}confidence"] = result.confidence
        values |= {f"{prefix}cover_{name}": fraction for name, fraction in cover.items()}
    return values


class _Segment:
    """Accumulates consecutive frames of one file that have the same decision."""

    def __init__(self, first: LabelledFrame) -> None:
        self.decision, self._file_name = _get_decision(first.message), format_path(first.path)
        self._start_s = self._end_s = first.rounded_timestamp_s
        self._frame_count = 0
        self._sums: dict[str, float] = defaultdict(float)
        self._averaged_keys = list(_get_averaged_values(first.message))
        self._polylines: list[list[Position]] = []
        self._last_position: Position | None = None

    def add_frame(self, labelled: LabelledFrame) -> None:
        self._frame_count += 1
        for key, value in _get_averaged_values(labelled.message).items():
            if value is not None:
                self._sums[key] += value
        if labelled.timestamp_s is not None:
            self._end_s = labelled.timestamp_s + 1 / labelled.fps
        self._extend_path(labelled.position)

    def end_at(self, following: LabelledFrame) -> None:
        """Extend the segment to the next segment's first frame, so that their lines meet."""
        self._end_s = following.timestamp_s
        if self._last_position:
            self._extend_path(following.position)

    def _extend_path(self, position: Position | None) -> None:
        """Append `position`. A new polyline starts after a lost fix, and at the antimeridian."""
        previous, self._last_position = self._last_position, position
        if position and position != previous:
            if not previous or abs(position.longitude - previous.longitude) > 180:
                self._polylines.append([])
            self._polylines[-1].append(position)

    def build_feature(self) -> dict[str, object] | None:
        """Return the GeoJSON feature, or None if no frame had a position."""
        lines = [[[point.longitude, point.latitude] for point in line] for line in self._polylines]
        if not lines:
            return None
        geometry: dict[str, object]
        if len(lines) > 1:  # each line needs two positions, so a single position is repeated
            padded_lines = [line if len(line) > 1 else line * 2 for line in lines]
            geometry = {"type": "MultiLineString", "coordinates": padded_lines}
        elif len(lines[0]) > 1:
            geometry = {"type": "LineString", "coordinates": lines[0]}
        else:
            geometry = {"type": "Point", "coordinates": lines[0][0]}
        means = {key: round(total / self._frame_count, 6) for key, total in self._sums.items()}
        properties = {
            "file": self._file_name,
            "start_s": self._start_s,
            "end_s": self._end_s and round(self._end_s, 6),
            "frames": self._frame_count,
            **self.decision,
            **{key: means.get(key) for key in self._averaged_keys},
        }
        return {"type": "Feature", "geometry": geometry, "properties": properties}


class _FeatureWriter:
    """Groups frames into segments, and writes each segment as an element of a JSON array."""

    def __init__(self, file: BinaryIO) -> None:
        self.missing_position_count = 0
        self._file, self._separator = file, "\n"
        self._segment: _Segment | None = None

    def write_frame(self, labelled: LabelledFrame) -> None:
        """Add a frame to the current segment. A new file or a new decision starts another."""
        self.missing_position_count += labelled.position is None
        if labelled.is_first_in_file:
            self.flush_segment()
        elif self._segment and self._segment.decision != _get_decision(labelled.message):
            self._segment.end_at(labelled)
            self.flush_segment()
        self._segment = self._segment or _Segment(labelled)
        self._segment.add_frame(labelled)

    def flush_segment(self) -> None:
        """End the current segment, and write it if it has a position."""
        if self._segment and (feature := self._segment.build_feature()):
            self._file.write((self._separator + json.dumps(feature)).encode())
            self._separator = ",\n"
        self._segment = None
