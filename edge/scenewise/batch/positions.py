"""Reads a frame's GPS position from an image's EXIF tags, or from a video's subtitle file."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from PIL.ExifTags import GPS, IFD

from scenewise.batch.subtitles import Position, SubtitleTrack
from scenewise.common.sanitization import escape_unprintable
from scenewise.errors import ScenewiseError
from scenewise.media.file_discovery import format_path

log = logging.getLogger(__name__)


class PositionReader:
    """Looks up frame positions. It caches one video's track, so pass frames file by file."""

    def __init__(self) -> None:
        self._video_path: Path | None = None
        self._track: SubtitleTrack | None = None
        self._subtitle_paths: dict[Path, dict[str, Path]] = {}  # by directory, then by stem

    def read_position(self, path: Path, timestamp_s: float | None) -> Position | None:
        """Return the position at `timestamp_s` in a video, or an image's if that is None."""
        if timestamp_s is None:
            return read_exif_position(path)
        if path != self._video_path:
            self._video_path, self._track = path, self._read_track(path)
        return self._track.get_position(timestamp_s) if self._track else None

    def _read_track(self, video_path: Path) -> SubtitleTrack | None:
        """Return the video's track. Log a warning if its subtitle file gives no position."""
        if not (path := self._find_subtitle_file(video_path)):
            return None
        try:
            return SubtitleTrack(path)
        except (ScenewiseError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            log.warning("%s gives no position: %s.", escape_unprintable(format_path(path)), cause)
            return None

    def _find_subtitle_file(self, video_path: Path) -> Path | None:
        """Return DJI_0001.SRT for DJI_0001.MP4, or None.

        Copying may change the case of either name, so case is ignored. An exact stem is preferred.
        """
        directory = video_path.parent
        if directory not in self._subtitle_paths:
            paths = sorted(directory.glob("*.[sS][rR][tT]"))
            self._subtitle_paths[directory] = {_casefold_stem(path): path for path in paths}
        if not (match := self._subtitle_paths[directory].get(_casefold_stem(video_path))):
            return None
        exact_paths = (directory / f"{video_path.stem}{suffix}" for suffix in (".SRT", ".srt"))
        return next(filter(Path.exists, exact_paths), match)


def read_exif_position(path: Path) -> Position | None:
    """Return an image's GPS position, or None if its tags are missing, invalid or marked void."""
    # Only headers are read, and phone images exceed Pillow's pixel limit.
    pixel_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns about unrelated tags
            with Image.open(path) as image:
                # PNG's override would decode every pixel, in case the tags follow them.
                tags = Image.Image.getexif(image).get_ifd(IFD.GPSInfo)
        position = Position(
            _parse_coordinate(tags[GPS.GPSLatitude], tags[GPS.GPSLatitudeRef], "NS"),
            _parse_coordinate(tags[GPS.GPSLongitude], tags[GPS.GPSLongitudeRef], "EW"),
        )
    except Exception:  # most images have no GPS tags, and corrupted tags raise many error types
        return None
    finally:
        Image.MAX_IMAGE_PIXELS = pixel_limit
    return position if position.is_fix and tags.get(GPS.GPSStatus) != "V" else None


def _parse_coordinate(parts: Iterable[float], hemisphere: str, hemispheres: str) -> float:
    """Return signed degrees from EXIF's (degrees, minutes, seconds) and hemisphere letter.

    `hemispheres` is the positive letter, then the negative one. Any other letter raises KeyError,
    because the sign would be a guess.
    """
    degrees, minutes, seconds = map(float, parts)
    sign = dict(zip(hemispheres, (1, -1), strict=True))[hemisphere.strip("\0 ").upper()]
    if min(degrees, minutes, seconds) < 0:
        raise ValueError(f"The coordinate {parts} has both a sign and a hemisphere.")
    return round(sign * (degrees + minutes / 60 + seconds / 3600), 8)


def _casefold_stem(path: Path) -> str:
    return format_path(path.stem).casefold()
