"""Find the unlabelled frames that would leak a held-out fold into the split that it scores."""

import numpy as np
from numpy.typing import NDArray

from scenewise_trainer.datasets.folds import FOLD_COUNT
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.suggestion_names import format_recording_group, parse_recording_id
from scenewise_trainer.grouping.near_duplicates import (
    SAME_LOCATION_DISTANCE,
    merge_near_duplicate_groups,
)
from scenewise_trainer.mpi.cluster import Cluster

_CHUNK_SIZE = 2048  # signatures from each table that are compared at once


def find_leaking_frames(
    unlabelled: SampleTable, labelled: SampleTable, sample_folds: NDArray, cluster: Cluster
) -> NDArray[np.bool_]:
    """Return whether each unlabelled frame is related to each labelled fold, as (fold, frame).

    A frame is related if it shows the same location as a sample of the fold, or comes from the same
    recording. So is the rest of its group. The labelled groups are never merged, so distillation
    does not change the folds.
    """

    def match_chunk(start: int) -> NDArray[np.bool_]:
        signatures = unlabelled.signatures[start : start + _CHUNK_SIZE]
        return _match_locations(signatures, labelled.signatures, sample_folds)

    groups = merge_near_duplicate_groups(unlabelled.build_grouping_inputs(), cluster)
    is_related = np.hstack(cluster.map(match_chunk, range(0, len(unlabelled), _CHUNK_SIZE)))
    is_related &= ~unlabelled.has_image_fault  # all covered lenses look alike
    frame_sources, labelled_sources = _get_source_names(unlabelled), _get_source_names(labelled)
    for fold in range(FOLD_COUNT):
        is_related[fold] |= np.isin(frame_sources, labelled_sources[sample_folds == fold])
    return np.array([np.isin(groups, groups[frame_mask]) for frame_mask in is_related])


def _get_source_names(samples: SampleTable) -> NDArray[np.str_]:
    """Return a name for each sample's file, or for the recording that `suggest` took it from."""
    files = zip(samples.files, samples.file_digests, strict=True)
    sources = (parse_recording_id(path) or digest for path, digest in files)
    return np.array([format_recording_group(source) for source in sources])


def _match_locations(
    signatures: NDArray, labelled_signatures: NDArray, sample_folds: NDArray
) -> NDArray[np.bool_]:
    """Return whether each of `signatures` is near any labelled one of each fold, as (fold, frame).

    All pairs are compared, since a frame's nearest neighbors would all be from its own recording.
    """
    center = signatures.mean(axis=0, dtype=np.float32)
    frames, is_near = signatures - center, np.zeros((FOLD_COUNT, len(signatures)), bool)
    for start in range(0, len(labelled_signatures), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        labelled = labelled_signatures[chunk] - center
        squared_norms = (labelled**2).sum(axis=1)[:, None] + (frames**2).sum(axis=1)
        is_pair_near = squared_norms - 2 * labelled @ frames.T < SAME_LOCATION_DISTANCE**2
        for fold in range(FOLD_COUNT):
            is_near[fold] |= is_pair_near[sample_folds[chunk] == fold].any(axis=0)
    return is_near
