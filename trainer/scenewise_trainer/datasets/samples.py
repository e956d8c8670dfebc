"""The table of all samples: images and sampled video frames. Every rank holds the whole table."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.decision.results import ImageFault
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.suggestion_names import format_recording_group
from scenewise_trainer.datasets.work_items import WorkItem
from scenewise_trainer.grouping.near_duplicates import GroupingInputs, label_components


class SampleOrigin(NamedTuple):
    entry: DatasetEntry
    content_id: int | str  # an image's fingerprint, or a recording's file digest
    timestamp_s: float | None  # None for an image


@dataclass(frozen=True)
class SampleTable:
    """Every field except `classes` has one element or row per sample."""

    classes: tuple[str, ...]
    labels: NDArray[np.int64]  # indices into `classes`
    files: list[Path]
    timestamps_s: NDArray[np.float64]  # NaN for an image
    image_faults: list[ImageFault | None]
    fingerprints: list[int]  # equal for identical pixels
    groups: NDArray[np.int64]  # equal for samples that must share a fold
    topics: list[str | None]  # of ROS recordings
    group_names: list[str | None]  # from a CSV's `group` column
    file_digests: list[str]
    appearance_vectors: NDArray[np.float32]  # see `scenewise.quality.low_texture`
    signatures: NDArray[np.float16]  # see `grouping.covariance_descriptor`
    subdirectories: list[Path | None]  # of images, below their class directory

    @classmethod
    def from_work_items(
        cls, classes: tuple[str, ...], work_items: list[WorkItem], item_metadata: list[NDArray]
    ) -> "SampleTable":
        """Build the table from one array of FRAME_METADATA_DTYPE for each of `work_items`."""
        items = [item for item, rows in zip(work_items, item_metadata, strict=True) for _ in rows]
        metadata = np.concatenate(item_metadata)
        fingerprints, times_s = metadata["fingerprint"].tolist(), metadata["time_s"].tolist()
        origins = [
            SampleOrigin(item.entry, item.file_digest, time_s)
            if item.is_video
            else SampleOrigin(item.entry, fingerprint, None)
            for item, fingerprint, time_s in zip(items, fingerprints, times_s, strict=True)
        ]
        return cls(
            classes=classes,
            labels=np.array([classes.index(item.entry.label) for item in items], np.int64),
            files=[item.entry.path for item in items],
            timestamps_s=np.array([origin.timestamp_s for origin in origins], np.float64),
            image_faults=[fault or None for fault in metadata["image_fault"].tolist()],
            fingerprints=fingerprints,
            groups=compute_group_ids(origins),
            topics=[item.entry.topic for item in items],
            group_names=[item.entry.group_name for item in items],
            file_digests=[item.file_digest for item in items],
            appearance_vectors=metadata["appearance_vector"],
            signatures=metadata["signature"],
            subdirectories=[None if item.is_video else item.entry.subdirectory for item in items],
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_image_fault(self) -> NDArray[np.bool_]:
        return np.array(self.image_faults, object).astype(bool)

    def build_grouping_inputs(self) -> GroupingInputs:
        """Return the columns that near-duplicate detection reads."""
        has_named_group = np.array(self.group_names, object).astype(bool)
        flags = has_named_group, ~np.isnan(self.timestamps_s), self.has_image_fault
        return GroupingInputs(
            self.signatures, self.labels, self.groups, *flags, self.files, self.subdirectories
        )

    def select_balanced_subset(self, total_count: int, min_class_count: int) -> NDArray[np.bool_]:
        """Return a boolean mask of about `total_count` samples, evenly spaced within each class.

        Every class has the same quota, which is at least `min_class_count`.
        """
        quota = max(total_count // len(self.classes), min_class_count)
        is_selected = np.zeros(len(self), bool)
        for class_index in range(len(self.classes)):
            is_selected[subsample_evenly(np.flatnonzero(self.labels == class_index), quota)] = True
        return is_selected


def subsample_evenly(values: NDArray, max_count: int) -> NDArray:
    """Return at most `max_count` evenly spaced elements of `values`, starting with the first."""
    count = min(len(values), max_count)
    return values[np.arange(count) * len(values) // max(count, 1)]


def compute_group_ids(origins: list[SampleOrigin]) -> NDArray[np.int64]:
    """Return the group ID of each sample, shape (sample_count,), for training and evaluation alike.

    Groups are the connected components of these links between samples:

    - They have the same `group`.
    - They have no `group` and come from one recording, even if it is split into several files.
    - They are the same image, or the same frame of a recording.
    """
    node_indices: dict[object, int] = {}
    nodes = np.empty((3, len(origins)), np.int64)  # each sample's group, frame and recording
    for sample_index, (entry, content_id, timestamp_s) in enumerate(origins):
        group = entry.group or (isinstance(content_id, str) and format_recording_group(content_id))
        group_key = ("group", group) if group else content_id
        recording_key = entry.first_part if entry.first_part and not entry.group else group_key
        keys = group_key, (content_id, entry.topic, timestamp_s), recording_key
        nodes[:, sample_index] = [node_indices.setdefault(key, len(node_indices)) for key in keys]
    edges = np.hstack([nodes[[0, 1]], nodes[[0, 2]]])
    return label_components(edges, len(node_indices) + 1)[nodes[0]].astype(np.int64)
