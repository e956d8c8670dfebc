"""Approximate nearest neighbors by random projection trees: O(n log n), divided among the ranks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from scenewise_trainer.mpi.cluster import Cluster

MAX_LEAF_SIZE = 2048  # the points of a leaf are compared exhaustively
TREE_COUNT = 4  # a near pair that one tree separates is likely to share a leaf in another


class NeighborPairs(NamedTuple):
    """Distinct pairs of neighbors, in order of increasing distance."""

    pairs: NDArray[np.int64]  # point indices, shape (2, pair_count)
    distances: NDArray[np.float32]
    radii: NDArray[np.float32]  # the smaller of the two points' distances to their kth neighbor


def find_neighbors(
    points: NDArray, neighbor_counts: NDArray, max_distance: float, cluster: Cluster
) -> NeighborPairs:
    """Pair each point with those of its k nearest neighbors that are closer than `max_distance`.

    `points` has shape (point_count, dimension), and `neighbor_counts` holds each point's k. The
    search is exact for up to MAX_LEAF_SIZE points. This is a collective operation.
    """

    def build_tree(seed: int) -> list[NDArray]:
        return list(_split_into_leaves(points, np.arange(len(points)), np.random.default_rng(seed)))

    def search_leaf(leaf: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Return the leaf's pairs, their distances, and each point's kth-neighbor distance."""
        matrix = compute_distance_matrix(points[leaf])
        np.fill_diagonal(matrix, np.inf)
        kth_indices = np.minimum(neighbor_counts[leaf], len(leaf) - 1) - 1
        radii = np.sort(matrix, axis=1)[np.arange(len(leaf)), kth_indices]
        is_neighbor = (matrix <= radii[:, None]) & (matrix < max_distance)
        # Break ties, or each of many identical points would be paired with all the others.
        is_neighbor &= is_neighbor.cumsum(axis=1, dtype=np.int16) <= neighbor_counts[leaf, None]
        return np.sort(leaf[np.array(np.nonzero(is_neighbor))], axis=0), matrix[is_neighbor], radii

    trees = cluster.map(build_tree, range(1 if len(points) <= MAX_LEAF_SIZE else TREE_COUNT))
    leaves = [leaf for tree in trees for leaf in tree]
    leaf_pairs, leaf_distances, leaf_radii = zip(*cluster.map(search_leaf, leaves), strict=True)
    radii = np.full(len(points), np.inf, np.float32)
    np.minimum.at(radii, np.concatenate(leaves), np.concatenate(leaf_radii))
    pairs, distances = np.hstack(leaf_pairs), np.concatenate(leaf_distances)
    _, unique_indices = np.unique(pairs[0] * len(points) + pairs[1], return_index=True)
    order = unique_indices[np.argsort(distances[unique_indices], kind="stable")]
    return NeighborPairs(pairs[:, order], distances[order], radii[pairs[:, order]].min(axis=0))


def compute_distance_matrix(points: NDArray) -> NDArray[np.float32]:
    """Return the Euclidean distances between `points`, shape (point_count, point_count)."""
    centered = points - points.mean(axis=0, dtype=np.float32)  # limits rounding for near pairs
    gram_matrix = centered @ centered.T
    squared_norms = gram_matrix.diagonal().copy()
    return np.sqrt(np.maximum(squared_norms[:, None] + squared_norms - 2 * gram_matrix, 0))


def _split_into_leaves(points: NDArray, indices: NDArray, rng: Generator) -> Iterator[NDArray]:
    """Yield the leaves of a random projection tree over `points[indices]`, as arrays of indices.

    Each node projects its points onto the line through two of them, and splits at the median.
    """
    if len(indices) <= MAX_LEAF_SIZE:
        yield indices
        return
    first, second = points[rng.choice(indices, 2, replace=False)].astype(np.float32)
    chunks = np.array_split(indices, len(indices) // MAX_LEAF_SIZE)  # limits the float32 copy
    projections = np.concatenate([points[chunk] @ (first - second) for chunk in chunks])
    for half in np.array_split(indices[np.argsort(projections, kind="stable")], 2):
        yield from _split_into_leaves(points, half, rng)
