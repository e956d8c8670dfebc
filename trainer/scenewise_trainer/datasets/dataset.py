"""Reads labelled datasets. Each is a directory with one subdirectory per class, or a CSV."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os.path import realpath
from pathlib import Path

from scenewise.common.formatting import quote_names
from scenewise.errors import ScenewiseError
from scenewise.media.file_discovery import find_media, format_path, is_bag, is_system_file
from scenewise.media.recording import resolve_topic
from scenewise_trainer.datasets.entry import DatasetEntry, find_overlaps, is_media_file
from scenewise_trainer.datasets.label_csv import read_label_csv
from scenewise_trainer.datasets.split_recordings import link_split_recordings
from scenewise_trainer.datasets.suggestion_names import assign_recording_group, is_suggested

log = logging.getLogger(__name__)
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_datasets(paths: Sequence[Path], topic: str | None = None) -> list[DatasetEntry]:
    """Return the entries of all the datasets at `paths`. Classes and groups merge by name."""
    if len(paths) == 1:
        return read_dataset(paths[0], topic)
    # Both are keyed by the entry with its real path and without its group.
    duplicates: dict[DatasetEntry, list[DatasetEntry]] = defaultdict(list)
    dataset_paths: dict[DatasetEntry, Path] = {}
    for path in paths:
        for entry in _read_entries(path, topic):
            canonical_entry = replace(entry, path=Path(realpath(entry.path)), group=None)
            duplicates[canonical_entry].append(entry)
            dataset_paths.setdefault(canonical_entry, path)
    spellings: dict[str, str] = {}
    for entry in duplicates:
        register_spelling(spellings, entry.label, "The data")
    _check_no_overlap_between_datasets(dataset_paths)
    # An entry that several datasets share is kept once per named group, which links those groups.
    entries: list[DatasetEntry] = []
    for copies in duplicates.values():
        entries += {entry.group: entry for entry in copies if entry.group}.values() or copies[:1]
    return link_split_recordings(entries)


def read_dataset(path: Path, topic: str | None = None) -> list[DatasetEntry]:
    """Return the entries of one dataset. `topic` is the default for its ROS recordings."""
    return link_split_recordings(_read_entries(path, topic))


def get_class_names(entries: list[DatasetEntry]) -> tuple[str, ...]:
    """Return the distinct labels, sorted."""
    return tuple(sorted({entry.label for entry in entries}))


def register_spelling(spellings: dict[str, str], label: str, source: str) -> None:
    """Add `label` to `spellings` under its case-folded form. Raise if another spelling is there.

    `source` names the origin of the labels in the error message.
    """
    if (first_spelling := spellings.setdefault(label.casefold(), label)) != label:
        raise ScenewiseError(
            f"{source} has both {first_spelling!r} and {label!r}, which differ only in case. "
            "Use one spelling if they are one class, or rename one if they are two."
        )


def _read_entries(path: Path, topic: str | None) -> list[DatasetEntry]:
    if not path.exists():
        raise ScenewiseError(f"{path} does not exist. Give a dataset directory or a CSV.")
    if is_bag(path) or (path.is_file() and is_media_file(path)):
        raise ScenewiseError(
            f"{path} has no label. Move it into a class directory and give that directory's "
            "parent, or give a CSV with the columns file,label,start,end."
        )
    entries = _read_class_directories(path, topic) if path.is_dir() else read_label_csv(path, topic)
    spellings: dict[str, str] = {}
    for entry in entries:
        register_spelling(spellings, entry.label, str(path))
    if len(spellings) > 1 and spellings.keys() <= _SPLIT_NAMES and path.is_dir():
        raise ScenewiseError(
            f"The subdirectories of {path} are dataset splits ({', '.join(spellings.values())}), "
            "not classes. Give one of them instead."
        )
    return [assign_recording_group(entry) for entry in entries]


def _check_no_overlap_between_datasets(dataset_paths: dict[DatasetEntry, Path]) -> None:
    """Raise if entries of two datasets overlap, since a frame could get two labels or two folds."""
    for first, second in find_overlaps(dataset_paths):
        if dataset_paths[first] != dataset_paths[second]:
            raise ScenewiseError(
                f"{dataset_paths[first]} and {dataset_paths[second]} both label "
                f"{format_path(first.path.name)}, but differently. Keep it in one of them, or give "
                "it the same `label`, `start` and `end` in both."
            )


def _read_class_directories(root: Path, topic: str | None) -> list[DatasetEntry]:
    """Return an entry for each media file below a subdirectory of `root`, which names its class."""
    entries, empty_paths = [], []
    for path in sorted(root.iterdir(), key=lambda path: format_path(path.name)):
        if is_system_file(path):
            continue
        if path.is_dir():
            label, files = format_path(path.name), find_media(path)
            if not files:
                empty_paths.append(path)
            for file in files:
                file_topic = resolve_topic(file, topic)
                parent = None if file.parent == path else file.parent
                entries.append(DatasetEntry(file, label, topic=file_topic, subdirectory=parent))
        elif path.is_symlink() and not path.exists():
            raise ScenewiseError(f"{path} is a broken symbolic link. Repair or remove it.")
        elif is_media_file(path):
            log.warning("Ignoring %r: it is not in a class directory.", format_path(path))
    # Merging the directories that `suggest` wrote leaves empty ones behind.
    if empty_paths and not any(is_suggested(entry.path) for entry in entries):
        raise ScenewiseError(
            f"The class {format_path(empty_paths[0].name)!r} is empty: "
            f"{empty_paths[0]} has no images or videos. Add some, or remove the directory."
        )
    if empty_paths:
        log.info("Ignoring the empty classes %s.", quote_names(*map(format_path, empty_paths)))
    if not entries:
        raise ScenewiseError(f"{root} has no class directories. Create one for each class.")
    return entries
