"""Finds images, videos and ROS recordings in directories that also contain other files."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from scenewise.common.sanitization import redact_url_path

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pgm .png .pnm .ppm .tif .tiff .webp".split()
)
# Video without a container, and therefore without timestamps.
RAW_STREAM_SUFFIXES = frozenset(".264 .265 .h264 .h265 .hevc .mjpeg .mjpg".split())
VIDEO_SUFFIXES = RAW_STREAM_SUFFIXES.union(
    ".3gp .asf .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ts .webm .wmv".split()
)
BAG_METADATA_FILE = "metadata.yaml"
_BAG_SUFFIXES = (".bag", ".bag.active", ".db3", ".db3.zstd", ".mcap", ".mcap.zstd")
_SYSTEM_FILE_NAMES = frozenset(
    "__macosx,__pycache__,@eadir,$recycle.bin,lost+found,system volume information".split(",")
)


def is_video(path: str | Path) -> bool:
    """Return whether `path` has the suffix of a video file, or is a ROS recording."""
    return Path(path).suffix.lower() in VIDEO_SUFFIXES or is_bag(Path(path))


def is_bag(path: Path) -> bool:
    """Return whether `path` is a ROS recording: a single file, or the directory of a ROS 2 bag."""
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises PermissionError
        return _has_bag_suffix(path)
    metadata = path / BAG_METADATA_FILE  # a data set may have an unrelated file of this name
    try:
        return metadata.is_file() and b"rosbag2_bagfile_information" in metadata.read_bytes()
    except OSError:
        return False


def list_bag_files(path: Path) -> list[Path]:
    """Return the message files in a ROS 2 bag directory, in order. Any other path gives [path]."""
    if not (path.is_dir() and is_bag(path)):
        return [path]
    files = {file for file in path.iterdir() if _has_bag_suffix(file) and not is_system_file(file)}
    # `ros2 bag play` leaves a decompressed copy next to a compressed file.
    decompressed_copies = {file.with_suffix("") for file in files if file.suffix == ".zstd"}
    return sorted(files - decompressed_copies, key=_get_natural_sort_key)


def _has_bag_suffix(path: Path) -> bool:
    return path.name.lower().endswith(_BAG_SUFFIXES, 1)


def is_system_file(path: Path) -> bool:
    """Return whether `path` is hidden or system-generated, such as `.DS_Store` or `__MACOSX`."""
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_FILE_NAMES


def format_path(path: str | Path) -> str:
    """Return `path` as valid Unicode for display, with any URL reduced to its scheme.

    Accents are normalized, so the result is the same for files from macOS and from Linux.
    """
    text = unicodedata.normalize("NFC", os.fsencode(path).decode(errors="backslashreplace"))
    return redact_url_path(text) if ":/" in text and not os.path.lexists(path) else text


def find_media(directory: Path) -> list[Path]:
    """Return the images, videos and ROS recordings under `directory`, following symbolic links.

    The order is natural: frame2 precedes frame10.
    """
    # A link to an ancestor would add the directory's siblings, which hold other classes.
    ancestors = {*directory.resolve().parents, directory.absolute().parent.resolve()}
    return list(_walk_directory(directory, visited=ancestors))


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(directory.resolve())
    if is_bag(directory):
        yield directory
        return
    for path in sorted(directory.iterdir(), key=_get_natural_sort_key):
        if is_system_file(path):
            continue
        if path.is_dir():
            if path.resolve() not in visited:
                yield from _walk_directory(path, visited)
        elif path.suffix.lower() in IMAGE_SUFFIXES or is_video(path):
            yield path


def _get_natural_sort_key(path: Path) -> tuple[str, str]:
    name = format_path(path.name)
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name.casefold()), name
