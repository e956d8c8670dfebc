"""Lists unlabelled images and videos."""

from collections.abc import Sequence
from os.path import realpath
from pathlib import Path

from scenewise.errors import ScenewiseError
from scenewise.media.file_discovery import find_media
from scenewise.media.recording import resolve_topic
from scenewise_trainer.datasets.entry import DatasetEntry, is_media_file


def read_unlabelled_entries(paths: Sequence[Path], topic: str | None = None) -> list[DatasetEntry]:
    """Return an entry with an empty label for each distinct media file at or below `paths`."""
    entries: dict[str, DatasetEntry] = {}
    for path in paths:
        for file in _list_media_files(path):
            parent = None if path in (file, file.parent) else file.parent
            entry = DatasetEntry(file, "", topic=resolve_topic(file, topic), subdirectory=parent)
            entries.setdefault(realpath(file), entry)
    return list(entries.values())


def _list_media_files(path: Path) -> list[Path]:
    """Return the media files at or below `path`. Raise if there are none."""
    if not path.exists():
        raise ScenewiseError(f"{path} does not exist. Give images, videos or a directory of them.")
    if not (path.is_dir() or is_media_file(path)):
        raise ScenewiseError(f"{path} is not an image or a video. Give one, or a directory.")
    if not (files := find_media(path) if path.is_dir() else [path]):
        raise ScenewiseError(f"{path} has no images or videos. Check the path.")
    return files
