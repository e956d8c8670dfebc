"""Dataset validation: errors that stop training, and warnings about doubtful samples."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from scenewise.media.file_discovery import format_path, is_video
from scenewise_trainer.datasets.featureless import warn_about_image_faults
from scenewise_trainer.datasets.folds import FOLD_COUNT
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.mpi.cluster import CollectiveError

log = logging.getLogger(__name__)
MAX_CLASSES = 1000


def check_class_count(classes: tuple[str, ...], dataset_name: str) -> None:
    """Raise CollectiveError unless there are from 2 to MAX_CLASSES `classes`."""
    if len(classes) < 2:
        raise CollectiveError(f"{dataset_name} has only one class, {classes[0]!r}. Add another.")
    if len(classes) > MAX_CLASSES:
        raise CollectiveError(
            f"{dataset_name} has {len(classes)} classes; the limit is {MAX_CLASSES}. Merge some."
        )


def check_class_sizes(classes: tuple[str, ...], sizes: Counter[str]) -> None:
    """Raise CollectiveError if a class has fewer samples than there are folds."""
    if too_small := [f"{name!r} has {sizes[name]}" for name in classes if sizes[name] < FOLD_COUNT]:
        raise CollectiveError(
            f"Cross-validation needs at least {FOLD_COUNT} readable images or video samples per "
            f"class, but {', '.join(too_small)}. Add more, raise --video-rate, or remove the class."
        )


def warn_about_read_errors(read_errors: dict[Path, str]) -> None:
    """Log each file that is skipped wholly or in part, with its error message."""
    for path, message in sorted(read_errors.items()):
        scope = "the unreadable part of " if is_video(path) else ""
        log.warning("Skipping %s%r: %s", scope, format_path(path), message)


def warn_about_suspect_samples(samples: SampleTable, featureless_classes: Sequence[str]) -> None:
    """Warn about image faults, and identical images with different labels. Training keeps both."""
    warn_about_image_faults(samples, featureless_classes)
    duplicates: dict[int, dict[int, Path]] = defaultdict(dict)  # by fingerprint, then by label
    for index, file in enumerate(samples.files):
        if not is_video(file):
            duplicates[samples.fingerprints[index]].setdefault(samples.labels[index], file)
    for file_by_label in duplicates.values():
        if len(file_by_label) > 1:
            names = " and ".join(repr(format_path(file)) for file in file_by_label.values())
            log.warning("%s are the same image under different labels. Keep one.", names)
