"""Groups near-duplicate stills for `evaluate` and `suggest`, in the same way as training does."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.evaluation.leakage import TrainingOverlap
from scenewise_trainer.evaluation.near_duplicates import Match, is_mostly_matched
from scenewise_trainer.grouping.near_duplicates import GroupingInputs, merge_near_duplicate_groups
from scenewise_trainer.mpi.cluster import Cluster


class StillSample(NamedTuple):
    sample_index: int  # among all samples, including video frames
    entry: DatasetEntry
    signature: NDArray
    has_image_fault: bool = False
    match: Match | None = None  # with the training data; None if it has an image fault


def merge_still_groups(groups: NDArray, stills: Sequence[StillSample]) -> NDArray:
    """Return the group ID of each sample, after merging the groups of near-duplicate stills.

    `groups` has the initial ID of every sample, including video frames. A merged group takes the ID
    of its first still.
    """
    if not stills:
        return groups
    sample_indices, entries, signatures, has_image_fault, _ = zip(*stills, strict=True)
    still_groups = groups[list(sample_indices)]
    inputs = GroupingInputs(
        signatures=np.array(signatures),
        labels=np.unique([entry.label for entry in entries], return_inverse=True)[1],
        groups=still_groups,
        has_named_group=np.array([bool(entry.group) for entry in entries]),
        is_video_frame=np.zeros(len(stills), bool),
        has_image_fault=np.array(has_image_fault),
        files=[entry.path for entry in entries],
        subdirectories=[entry.subdirectory for entry in entries],
    )
    merged_groups = merge_near_duplicate_groups(inputs, Cluster())
    _, first_indices, inverse = np.unique(merged_groups, return_index=True, return_inverse=True)
    new_ids = np.arange(groups.max() + 1)
    new_ids[still_groups] = still_groups[first_indices][inverse]
    return new_ids[groups]


def add_near_duplicates(
    overlap: TrainingOverlap, stills: Sequence[StillSample], groups: Sequence[int]
) -> None:
    """Add to `overlap` each group of stills that has a duplicate, or mostly similar images."""
    stills_by_group = defaultdict(list)
    for still in stills:
        stills_by_group[groups[still.sample_index]].append(still)
    for members in stills_by_group.values():
        matches = [still.match for still in members if still.match is not None]
        if Match.DUPLICATE in matches or is_mostly_matched(matches):
            for still in members:
                (overlap.files if still.match else overlap.neighbors).add(still.entry.path)
