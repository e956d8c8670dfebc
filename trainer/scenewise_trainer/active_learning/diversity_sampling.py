"""Selects diverse and uncertain frames to label, in memory that does not grow with the data."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import cophenet, fcluster, linkage
from scipy.spatial.distance import squareform

from scenewise.decision.results import Result
from scenewise_trainer.datasets.folds import FOLD_COUNT

POOL_SIZE = 1000  # candidates that remain after each reduction of the pool
MAX_CLUSTER_COUNT = 16
MAX_MEAN_CLUSTER_SIZE = 10  # in selected frames; it sets the smallest number of clusters
_CONFIDENT_WEIGHT = 0.1  # of a frame that the model labels; one on which it abstains has 1
_ZERO_DISTANCE = 0.01  # a smaller distance is rounding error
# A frame at this distance from every selected one is a distinct view: half the distance of two
# typical frames. No cluster's quota displaces it with a near-duplicate, which is a frame with less
# than _MIN_PRIORITY_RATIO of its priority.
_DISTINCT_DISTANCE, _MIN_PRIORITY_RATIO = 0.7, 0.5


class Candidate(NamedTuple):
    file: Path
    topic: str | None
    seconds: float | None  # the timestamp of a video frame; None for an image file
    features: list[NDArray]  # one vector per block
    result: Result | None  # None without a model

    @property
    def weight(self) -> float:
        """The sampling weight: 1 without a label, and from 0.1 to 0.2 with one."""
        if self.result and self.result.confidence is not None:
            return _CONFIDENT_WEIGHT * (2 - self.result.confidence)
        return 1.0


def build_pool(candidates: Iterable[Candidate], count: int) -> list[Candidate]:
    """Return a bounded subset that covers `candidates`, from which `count` can be selected.

    Whenever the pool reaches twice its size, farthest-point sampling halves it.
    """
    size, pool = max(POOL_SIZE, count), []
    for candidate in candidates:
        pool.append(candidate)
        if len(pool) == 2 * size:
            clusters = np.zeros(len(pool), int)
            indices = _sample_farthest_points(
                _compute_distances(_standardize_features(pool)), pool, size, clusters
            )
            pool = [pool[index] for index in sorted(indices)]
    return pool


def select_candidates(pool: Sequence[Candidate], count: int) -> list[tuple[Candidate, int]]:
    """Return at most `count` diverse candidates, each with the index of its scene cluster.

    With a model, the index is always 0, because its predictions sort the frames instead.

    Each cluster gets FOLD_COUNT frames, which is what training needs per class. A cluster that
    could supply them only as near-duplicates is one repeated view and not a scene. Its unselected
    frames are then removed from the pool, and the selection is repeated.
    """
    if len(pool) == 1:
        return [(pool[0], 0)]
    points = _standardize_features(pool)
    distances = _compute_distances(points)
    condensed = squareform(distances, checks=False)
    clusters = np.zeros(len(pool), int)
    if not pool[0].result:
        clusters = _cluster_scenes(points, condensed, min(count, len(pool)))
    # The view also changes along one road, but in small steps. A new location is marked by the
    # minimax distance: the longest step on the best path to it, at which single linkage merges.
    minimax = squareform(cophenet(linkage(condensed, "single"))).astype(np.float32)
    selected = _sample_farthest_points(
        np.cbrt(minimax**2 * distances), pool, count, clusters, FOLD_COUNT
    )
    is_kept = np.bincount(clusters[selected], minlength=clusters.max() + 1)[clusters] >= FOLD_COUNT
    is_kept[selected] = True
    if clusters.any() and not is_kept.all():
        del points, distances, condensed, minimax  # or each level of recursion would hold its own
        return select_candidates([pool[index] for index in np.flatnonzero(is_kept).tolist()], count)
    return [(pool[index], int(clusters[index])) for index in sorted(selected)]


def _standardize_features(pool: Sequence[Candidate]) -> NDArray[np.float32]:
    """Return standardized features of shape (candidates, features), with equally weighted blocks.

    Norms are clipped to the typical norm of 1. Otherwise outliers, such as frames with glare, would
    be far from all other frames.
    """
    blocks = []
    for rows in zip(*(candidate.features for candidate in pool), strict=True):
        block = np.array(rows, np.float32)
        block -= block.mean(axis=0, dtype=float)
        deviations = block.std(axis=0)
        block /= (deviations + 0.01 * deviations.mean() + 1e-6) * np.sqrt(block.shape[1])
        blocks.append(block)
    points = np.hstack(blocks) / np.float32(np.sqrt(len(blocks)))
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1)


def _compute_distances(points: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the square matrix of Euclidean distances, with rounding error set to zero."""
    matrix = points @ points.T
    squared_norms = matrix.diagonal().copy()
    matrix *= -2
    matrix += squared_norms
    matrix += squared_norms[:, None]
    matrix[matrix < _ZERO_DISTANCE**2] = 0
    return np.sqrt(matrix, out=matrix)


def _sample_farthest_points(
    distances: NDArray, pool: Sequence[Candidate], count: int, clusters: NDArray, quota: int = 0
) -> list[int]:
    """Return indices into `pool`, by farthest-point sampling with the candidates' weights.

    Each cluster gets `quota` of them, unless those would be near-duplicates. An exact copy of a
    selected candidate is never selected, so there may be fewer than `count`.
    """
    weights = np.array([candidate.weight for candidate in pool])
    deficits = np.full(clusters.max() + 1, quota)
    selected = [int(np.argmax(weights / (distances.mean(axis=1) + _ZERO_DISTANCE)))]  # most central
    nearest_distances = distances[selected[0]]
    while len(selected) < count and nearest_distances.any():
        deficits[clusters[selected[-1]]] -= 1
        priorities, fills_quota = nearest_distances * weights, (deficits > 0)[clusters]
        if priorities.max() >= _DISTINCT_DISTANCE:
            fills_quota &= priorities >= _MIN_PRIORITY_RATIO * priorities.max()
        if deficits.clip(0).sum() >= count - len(selected) and priorities[fills_quota].any():
            priorities *= fills_quota
        selected.append(int(priorities.argmax()))
        nearest_distances = np.minimum(nearest_distances, distances[selected[-1]])
    return selected


def _cluster_scenes(points: NDArray, condensed_distances: NDArray, selection_count: int) -> NDArray:
    """Return each point's cluster index, by Ward's method. Similar clusters have adjacent indices.

    The tree is cut where the ratio of successive merge heights is largest. Many clusters are
    preferred to few, because directories are easier to merge than to split. The points of a cluster
    that is too small for training join the nearest larger one.
    """
    tree = linkage(condensed_distances, "ward")
    max_count = min(selection_count // FOLD_COUNT, MAX_CLUSTER_COUNT)
    if max_count < 2:
        return np.zeros(len(points), int)
    heights = tree[::-1, 2] + _ZERO_DISTANCE  # element i is the merge that leaves i + 1 clusters
    counts = range(np.clip(selection_count // MAX_MEAN_CLUSTER_SIZE, 2, max_count), max_count + 1)
    best_count = max(counts, key=lambda count: heights[count - 2] / heights[count - 1])
    clusters = fcluster(tree, best_count, "maxclust")
    cluster_ids, sizes = np.unique(clusters, return_counts=True)
    large_ids = cluster_ids[sizes >= min(FOLD_COUNT, int(sizes.max()))]
    centroids = np.array([points[clusters == cluster].mean(axis=0) for cluster in large_ids])
    for index in np.flatnonzero(~np.isin(clusters, large_ids)):
        clusters[index] = large_ids[np.linalg.norm(centroids - points[index], axis=1).argmin()]
    return np.unique(clusters, return_inverse=True)[1]
