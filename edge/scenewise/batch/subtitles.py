"""Parses GPS positions from the SRT subtitle file that a DJI drone writes beside each video."""

import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scenewise.errors import ScenewiseError

_MAX_FILE_BYTES = 2**28  # seven hours at one cue per frame
_MAX_CUE_LENGTH = 2000  # characters; a drone writes less than half of this
_ROUNDING_S = 0.0005  # cue times are rounded to milliseconds
_MAX_GAP_S = 0.05  # a cue lasts until the next one if the gap between them is this short
_TIME = r"(\d{1,4}):(\d\d):(\d\d[,.]\d+)"
_TIME_RANGE = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
_LATITUDE, _LONGITUDE = (
    rf"\s*(?P<{name}>[-+]?\d{{1,3}}\.\d+)\s*" for name in ("latitude", "longitude")
)
# The order of the coordinates in GPS(…) varies, so the surrounding text identifies each layout.
_LAYOUTS = [
    re.compile(pattern, re.DOTALL | re.IGNORECASE)
    for pattern in (
        rf"^(?=.*\[latitude\s*:{_LATITUDE}\])(?=.*\[longt?itude\s*:{_LONGITUDE}\])",
        rf"^\s*HOME\(.*\bGPS\({_LONGITUDE},{_LATITUDE},\s*\d+\)\s*BAROMETER:",
        rf"^\s*F/[\d.]+,\s*SS\s.*\b(?:GPS|RTK)\s+\({_LONGITUDE},{_LATITUDE},\s*\d+\),",
        rf"\bGPS\({_LATITUDE},{_LONGITUDE},\s*-?[\d.]+M\)\s*BAROMETER:\s*-?[\d.]+M",
    )
]


class Position(NamedTuple):
    """A GPS position in degrees north and east."""

    latitude: float
    longitude: float

    @property
    def is_fix(self) -> bool:
        """Whether it is in range and not (0, 0), which a receiver without a fix writes."""
        return abs(self.latitude) <= 90 and abs(self.longitude) <= 180 and any(self)


class SubtitleTrack:
    """The positions in one subtitle file, by time."""

    def __init__(self, path: Path) -> None:
        """Parse `path`. Raise ScenewiseError with the cause if it has no valid position."""
        if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
            raise ScenewiseError("it is not a regular file under 256 MiB")
        values, cause = array("d"), "it has no subtitles in UTF-8"
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            for start_s, end_s, text in _parse_cues(lines):
                position = _parse_position(text)
                if position and position.is_fix:
                    values.extend((start_s, end_s, *position))
                elif position:
                    cause = "the drone had no fix"
                elif re.search(r"GPS|RTK|\blat", text, re.IGNORECASE):
                    cause = "its layout is unknown, so the order of the coordinates is ambiguous"
                else:
                    cause = "it has no coordinates"
        if not values:
            raise ScenewiseError(cause)
        cues = np.reshape(values, (-1, 4))  # columns: start_s, end_s, latitude, longitude
        self._cues = cues[np.argsort(cues[:, 0], kind="stable")]
        self._starts_s = self._cues[:, 0].copy()

    def get_position(self, timestamp_s: float) -> Position | None:
        """Return the position of the cue that is active at `timestamp_s`, or None."""
        time_s, starts_s = timestamp_s + _ROUNDING_S, self._starts_s
        index = int(np.searchsorted(starts_s, time_s, "right")) - 1
        _, end_s, *position = self._cues[index].tolist()
        adjoins_next = index + 1 < len(starts_s) and starts_s[index + 1] - end_s <= _MAX_GAP_S
        return Position(*position) if index >= 0 and (adjoins_next or time_s < end_s) else None


def _parse_cues(lines: Iterable[str]) -> Iterator[tuple[float, float, str]]:
    """Yield each cue's (start_s, end_s, text). The text ends with the next cue's number."""
    span_s, text = None, ""
    for line in lines:
        if "-->" not in line:
            text += line[: _MAX_CUE_LENGTH - len(text)]
            continue
        if span_s:
            yield *span_s, text
        match, text = _TIME_RANGE.match(line), ""
        span_s = match and (_parse_time(*match.group(1, 2, 3)), _parse_time(*match.group(4, 5, 6)))
    if span_s:
        yield *span_s, text


def _parse_time(hours: str, minutes: str, seconds: str) -> float:
    """Return the time in seconds."""
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))


def _parse_position(text: str) -> Position | None:
    """Return the position in a cue's text, or None if no known layout matches."""
    match = next(filter(None, (layout.search(text) for layout in _LAYOUTS)), None)
    return Position(float(match["latitude"]), float(match["longitude"])) if match else None
