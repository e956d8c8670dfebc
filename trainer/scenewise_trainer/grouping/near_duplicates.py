"""Groups images that must share a fold: bursts, stills from one video, and overlapping shots.

A *sequence* is a run of stills from one moving camera. The thresholds are distances between
signatures, which benchmarks/grouping.py measures. Pairs are arrays of shape (2, pair_count).
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from scenewise.media.recorder_names import RECORDER_FILE
from scenewise_trainer.grouping.nearest_neighbors import compute_distance_matrix, find_neighbors
from scenewise_trainer.mpi.cluster import Cluster

SAME_VIEW_DISTANCE = 0.48  # separate images are further apart, even those of one plain texture
# Some separate images are this near. So such a pair is linked only within a sequence, or if its
# distance is under _MAX_DISTANCE_RATIO of the distance to its other neighbors.
NEAR_DISTANCE, _MAX_DISTANCE_RATIO = 0.63, 0.82
SAME_LOCATION_DISTANCE = 0.72  # limits a clip's spread, and how far a fragment looks for a group
MIN_SEQUENCE_LENGTH = 5  # images in a chain of same-view pairs
_FRAGMENT_FRACTION = 0.1  # of a class that is mostly sequences; a smaller group is a fragment
_MAX_NEIGHBOR_COUNT = 32
_MAX_CLIP_SAMPLES = 64  # compared to measure a subdirectory's spread


class GroupingInputs(NamedTuple):
    """Every field has one element or row per sample."""

    signatures: NDArray
    labels: NDArray
    groups: NDArray  # as the dataset defines them, numbered from 0
    has_named_group: NDArray  # from a CSV's `group` column
    is_video_frame: NDArray
    has_image_fault: NDArray
    files: Sequence[Path]
    subdirectories: Sequence[Path | None]


def merge_near_duplicate_groups(inputs: GroupingInputs, cluster: Cluster) -> NDArray[np.int64]:
    """Return each sample's group ID after merging groups that contain near-duplicates.

    Named groups never merge with each other, and two recordings merge only if one is a copy of the
    other. Still images may merge into either. This is a collective operation.
    """
    usable = np.flatnonzero(~inputs.has_image_fault)  # all covered lenses look alike
    if inputs.has_named_group.all() or len(usable) < 2:
        return inputs.groups
    class_sizes = np.bincount(inputs.labels)[inputs.labels]
    neighbor_counts = np.clip(class_sizes[usable] // 2, 1, _MAX_NEIGHBOR_COUNT)
    pairs, distances, radii = find_neighbors(
        inputs.signatures[usable], neighbor_counts, SAME_LOCATION_DISTANCE, cluster
    )
    pairs = usable[pairs]
    is_same_view, is_near = distances < SAME_VIEW_DISTANCE, distances < NEAR_DISTANCE

    in_sequence = _detect_sequences(inputs.files, pairs[:, is_same_view], pairs[:, is_near])
    in_sequence_class = 2 * np.bincount(inputs.labels, in_sequence)[inputs.labels] > class_sizes
    is_sequence_pair = (in_sequence | in_sequence_class)[pairs].all(axis=0)
    is_distinctive = distances < _MAX_DISTANCE_RATIO * radii
    is_linked = is_same_view | (is_near & (is_sequence_pair | is_distinctive))
    links = np.hstack([_link_clip_directories(inputs, pairs[:, is_near]), pairs[:, is_linked]])

    is_fixed = inputs.has_named_group | inputs.is_video_frame
    groups = _merge_copied_recordings(inputs, pairs[:, is_same_view])
    groups = _merge_groups(groups, links, is_fixed)
    min_group_sizes = np.maximum(_FRAGMENT_FRACTION * class_sizes, MIN_SEQUENCE_LENGTH)
    in_fragment = in_sequence_class & (np.bincount(groups)[groups] < min_group_sizes)
    return _merge_groups(groups, _link_fragments(groups, pairs, in_fragment), is_fixed)


def _detect_sequences(files: Sequence[Path], view_pairs: NDArray, near_pairs: NDArray) -> NDArray:
    """Return a boolean mask of the samples that belong to a sequence.

    These are the samples that `near_pairs` connect to a long chain of same-view pairs. The images
    that the runtime's recorder saved also count, since they may be too sparse to form a chain.
    """
    chains = label_components(view_pairs, len(files))
    components = label_components(near_pairs, len(files))
    in_long_chain = np.bincount(chains)[chains] >= MIN_SEQUENCE_LENGTH
    is_from_recorder = [bool(RECORDER_FILE.fullmatch(file.name)) for file in files]
    return np.isin(components, components[in_long_chain]) | is_from_recorder


def _link_fragments(groups: NDArray, pairs: NDArray, in_fragment: NDArray) -> NDArray:
    """Return, for each group whose samples are `in_fragment`, its first pair with another group.

    With only one link per fragment, no long chain of groups can form.
    """
    edges = np.stack([pairs, pairs[::-1]], axis=2).reshape(2, -1)  # in both directions
    edges = edges[:, in_fragment[edges[0]] & (groups[edges[0]] != groups[edges[1]])]
    return edges[:, np.sort(np.unique(groups[edges[0]], return_index=True)[1])]


def _merge_copied_recordings(inputs: GroupingInputs, same_view_pairs: NDArray) -> NDArray:
    """Return group IDs that merge a recording with any other that matches most of its frames."""
    groups, is_eligible = inputs.groups, inputs.is_video_frame & ~inputs.has_named_group
    pairs = same_view_pairs[:, is_eligible[same_view_pairs].all(axis=0)]
    frames, matching_frames = np.hstack([pairs, pairs[::-1]])
    frames, matching_groups = np.unique([frames, groups[matching_frames]], axis=1)
    group_pairs, counts = np.unique([groups[frames], matching_groups], axis=1, return_counts=True)
    is_copy = 2 * counts > np.bincount(groups)[group_pairs[0]]
    return label_components(group_pairs[:, is_copy], groups.max() + 1)[groups]


def _link_clip_directories(inputs: GroupingInputs, near_pairs: NDArray) -> NDArray:
    """Return pairs that chain together the samples of each subdirectory that holds one clip.

    A subdirectory is a clip if most of its images occur in `near_pairs`, and the median distance
    between them is under SAME_LOCATION_DISTANCE.
    """
    members_by_directory = defaultdict(list)
    for sample_index, directory in enumerate(inputs.subdirectories):
        if directory:
            members_by_directory[directory].append(sample_index)
    has_near_neighbor = np.isin(np.arange(len(inputs.labels)), near_pairs)
    links = [np.empty((2, 0), np.int64)]
    for members in members_by_directory.values():
        if len(members) > 1 and has_near_neighbor[members].mean() > 0.5:
            subset = members[:: len(members) // _MAX_CLIP_SAMPLES + 1]
            distances = compute_distance_matrix(inputs.signatures[subset])
            if np.median(distances[np.triu_indices_from(distances, 1)]) < SAME_LOCATION_DISTANCE:
                links.append(np.array([members[:-1], members[1:]]))
    return np.hstack(links)


def _merge_groups(groups: NDArray, pairs: NDArray, is_fixed: NDArray) -> NDArray[np.int64]:
    """Merge `groups` along the sample `pairs` in order, but never two that have `is_fixed` samples.

    The fixed groups are first linked to an extra root node, and edges are weighted by their order.
    In the minimum spanning tree, every path between two fixed groups then passes through the root.
    Removing the root separates them.
    """
    fixed_groups, root = np.unique(groups[is_fixed]), groups.max() + 1
    edges = np.hstack([[fixed_groups, np.full_like(fixed_groups, root)], groups[pairs]])
    edges, first_indices = np.unique(np.sort(edges, axis=0), axis=1, return_index=True)
    graph = coo_array((first_indices + 1.0, tuple(edges.astype(np.int32))), (root + 1, root + 1))
    forest = minimum_spanning_tree(graph)[:root, :root]
    return connected_components(forest, directed=False)[1][groups].astype(np.int64)


def label_components(edges: NDArray, node_count: int) -> NDArray:
    """Return the connected component of each node. `edges` has shape (2, edge_count)."""
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]
