"""A model's record of its training data, with which `evaluate` detects train-test leakage.

The record holds no name, path or image. It has 64-bit checksums of each file's bytes, of each
sample's pixels (which survive lossless conversion to another format), and of the CSV's group names.
`near_duplicates` detects lossy copies and neighboring frames.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scenewise.media.file_discovery import format_path, is_video
from scenewise.media.images.reader import MAX_FILE_BYTES
from scenewise.model_format.archive import ModelFile
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.suggestion_names import assign_recording_group, parse_recording_id
from scenewise_trainer.evaluation.near_duplicates import SignatureIndex, build_signature_arrays

CHECKSUMS_ARRAY, GROUPS_ARRAY = "trained_on", "trained_groups"
MAX_GROUP_COUNT = 16_384


def build_training_record(
    labelled: SampleTable, unlabelled: SampleTable | None
) -> dict[str, NDArray]:
    """Return the record's arrays for the model file. Of `unlabelled`, it has only checksums."""
    checksums = [_list_checksums(samples) for samples in (labelled, unlabelled) if samples]
    return {
        CHECKSUMS_ARRAY: np.unique(np.hstack(checksums)),
        GROUPS_ARRAY: _hash_group_names(labelled),
        **build_signature_arrays(labelled),
    }


def _list_checksums(samples: SampleTable) -> NDArray[np.uint64]:
    """Return the checksums of the files, the pixels, and the recordings that `suggest` sampled.

    Unrelated recordings can share a black frame, so pixels with an image fault are omitted.
    """
    pairs = zip(samples.fingerprints, samples.image_faults, strict=True)
    fingerprints = [fingerprint for fingerprint, image_fault in pairs if not image_fault]
    digests = [*samples.file_digests, *filter(None, map(parse_recording_id, samples.files))]
    return np.unique(np.array([*map(_truncate_digest, digests), *fingerprints], np.uint64))


def _hash_group_names(samples: SampleTable) -> NDArray[np.uint64]:
    """Return the sorted hashes of at most MAX_GROUP_COUNT group names.

    A suggested frame's default name is omitted: it is a video's stem, which identifies no location.
    """
    hashes = {
        _hash_group_name(name)
        for file, name in zip(samples.files, samples.group_names, strict=True)
        if name and name != assign_recording_group(DatasetEntry(file, "")).group_name
    }
    return np.array(sorted(hashes)[:MAX_GROUP_COUNT], np.uint64)


def _hash_group_name(name: str) -> int:
    return _truncate_digest(hashlib.sha256(name.casefold().encode()).hexdigest())


def _truncate_digest(hex_digest: str) -> int:
    """Return the first 64 bits of a hexadecimal digest as an integer."""
    return int(hex_digest[:16], 16)


class TrainingRecord:
    """Tests whether a file, an image or a group name was in a model's training data."""

    def __init__(self, model_file: ModelFile) -> None:
        arrays = model_file.arrays
        self.is_present = CHECKSUMS_ARRAY in arrays  # version 0.1.0 wrote no record
        self.is_complete = GROUPS_ARRAY in arrays  # older ones lack groups and stills' signatures
        self.signatures = SignatureIndex(model_file)
        self._checksums = set(arrays[CHECKSUMS_ARRAY].tolist() if self.is_present else ())
        self._group_hashes = set(arrays[GROUPS_ARRAY].tolist() if self.is_complete else ())

    def has_group(self, name: str) -> bool:
        """Return whether training had a CSV group called `name`, in any letter case."""
        return _hash_group_name(name) in self._group_hashes

    def has_file_digest(self, hex_digest: str) -> bool:
        """Return whether training had a file with this SHA-256 digest."""
        return _truncate_digest(hex_digest) in self._checksums

    def has_image_file(self, path: Path) -> bool:
        """Return whether training had this file, or the recording that `suggest` took it from."""
        if (recording_id := parse_recording_id(path)) and self.has_file_digest(recording_id):
            return True
        with suppress(OSError):  # reported when the image is decoded
            if self._checksums and path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
                return self.has_file_digest(hashlib.sha256(path.read_bytes()).hexdigest())
        return False

    def has_fingerprint(self, fingerprint: int) -> bool:
        """Return whether training had a resized image, in the model's view, with this checksum."""
        return fingerprint in self._checksums


@dataclass
class TrainingOverlap:
    """The files and groups that the test data shares with the model's training data.

    It covers whole files and groups, as the folds of training do, because the rest of a recording
    shows the same location in the same light as the segment that was trained on.
    """

    entries: Sequence[DatasetEntry]
    is_checked: bool  # whether the model has a record
    is_included: bool  # whether the overlap is scored too
    is_complete: bool = True  # see `TrainingRecord`
    files: set[Path] = field(default_factory=set)  # training files, and near-duplicates of them
    groups: set[str] = field(default_factory=set)  # each `DatasetEntry.group` that training had too
    neighbors: set[Path] = field(default_factory=set)  # grouped with `files` by their signatures

    def find_related_files(self) -> set[Path]:
        """Return the files of `groups`, and those in a group or split recording with `files`.

        The result does not include `files`.
        """
        matched = [entry for entry in self.entries if entry.path in self.files]
        groups = {entry.group for entry in matched if entry.group is not None} | self.groups
        first_parts = {entry.first_part for entry in matched if entry.first_part}
        related = {
            entry.path
            for entry in self.entries
            if entry.group in groups or (entry.first_part in first_parts and not entry.group)
        }
        return (related | self.neighbors) - self.files

    def get_excluded_files(self) -> set[Path]:
        """Return the files that must not be scored."""
        return set() if self.is_included else self.files | self.find_related_files()

    def summarize(self) -> JsonObject:
        """Return the `trained_on` object of `--json`."""
        video_count, related_files = sum(map(is_video, self.files)), self.find_related_files()
        examples = self.files or related_files
        group_names = {entry.group: entry.group_name for entry in self.entries}
        return {
            "checked": self.is_checked,
            "complete": self.is_complete,
            "included": self.is_included,
            "pictures": len(self.files) - video_count,
            "videos": video_count,
            "related": len(related_files),
            "groups": [group_names[group] for group in sorted(self.groups)],
            "example": format_path(min(examples)) if examples else None,
        }
