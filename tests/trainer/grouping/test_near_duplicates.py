"""Signatures, the nearest-neighbor search, and the grouping of near-duplicates."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.linalg import logm
from scipy.spatial.distance import cdist

from scenewise.features.filter_bank import compute_cell_maps
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.grouping import nearest_neighbors
from scenewise_trainer.grouping.covariance_descriptor import compute_signature
from scenewise_trainer.grouping.near_duplicates import GroupingInputs, merge_near_duplicate_groups
from scenewise_trainer.mpi.cluster import Cluster
from tests.support.datasets import simulate_burst


def compute_groups(signatures, **fields):
    """Return the group IDs of `signatures`. `fields` override the defaults of GroupingInputs."""
    count = len(signatures)
    all_false = np.zeros(count, bool)
    inputs = GroupingInputs(
        signatures=np.float16(signatures),
        labels=np.zeros(count, int),
        groups=np.arange(count),
        has_named_group=all_false,
        is_video_frame=all_false,
        has_image_fault=all_false,
        files=[Path("a.jpg")] * count,
        subdirectories=[None] * count,
    )
    return merge_near_duplicate_groups(inputs._replace(**fields), Cluster())


def count_unique(values):
    return len(set(values))


def draw_points(count, distance=1.0, seed=0):
    """Return independent random points, all about `distance` from each other."""
    return np.random.default_rng(seed).normal(0, distance / 20, (count, 200))


def draw_random_walk(count, step=0.3, seed=0):
    """Return a walk whose starting point depends on `seed`."""
    return draw_points(1, seed=seed + 1000) + draw_points(count, step, seed).cumsum(axis=0)


def compute_signatures(images):
    return np.float32([compute_signature(Frame(pixels), View()) for pixels in images])


def test_signature_distance_is_log_euclidean():
    def compute_log_correlation(pixels):
        cells = compute_cell_maps(resize_frame(Frame(pixels), View(), 128))
        cells = cells.reshape(39, -1).astype(float)
        damping = cells.std(axis=1) / (cells.std(axis=1) + 1e-3)
        return logm(np.corrcoef(cells) * np.outer(damping, damping) + 2e-3 * np.eye(39))

    images = [draw_landscape(name, 0) for name in ("city", "forest")]
    actual = np.linalg.norm(np.subtract(*compute_signatures(images)))
    expected = np.linalg.norm(np.subtract(*map(compute_log_correlation, images))) / 39**0.5
    assert actual == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_neighbors_match_a_brute_force_search(seed):
    points, counts = draw_points(300, seed=seed).astype(np.float32), np.arange(300) % 5 + 1
    actual = nearest_neighbors.find_neighbors(points, counts, 0.9, Cluster())
    distances = cdist(points, points)
    nearest = {(i, j) for i in range(300) for j in distances[i].argsort()[1 : counts[i] + 1]}
    expected_pairs = {tuple(sorted(pair)) for pair in nearest if distances[pair] < 0.9}
    assert set(zip(*actual.pairs, strict=True)) == expected_pairs
    np.testing.assert_allclose(actual.distances, np.sort(distances[tuple(actual.pairs)]), 1e-4)


def test_large_set_is_searched_in_leaves_without_splitting_sequences(monkeypatch):
    leaf_sizes, compute_distance_matrix = [], nearest_neighbors.compute_distance_matrix

    def record_leaf_size(points):
        leaf_sizes.append(len(points))
        return compute_distance_matrix(points)

    monkeypatch.setattr(nearest_neighbors, "MAX_LEAF_SIZE", 250)
    monkeypatch.setattr(nearest_neighbors, "compute_distance_matrix", record_leaf_size)
    walks = [draw_random_walk(10, 0.2, seed) for seed in range(50)]
    groups = compute_groups(np.vstack([*walks, draw_points(1500)]))
    assert max(leaf_sizes) <= 250
    assert all(count_unique(walk_groups) == 1 for walk_groups in groups[:500].reshape(50, 10))
    assert count_unique(groups) == 1550


def test_identical_images_form_one_group_from_few_pairs():
    points = np.ones((500, 8))
    neighbors = nearest_neighbors.find_neighbors(points, np.full(500, 4), 1, Cluster())
    assert len(neighbors.distances) <= 4 * 500
    assert count_unique(compute_groups(points)) == 1


def test_separate_images_of_a_uniform_class_stay_apart_although_all_are_near():
    assert count_unique(compute_groups(draw_points(200, distance=0.6))) == 200


def test_named_groups_stay_apart_and_stills_merge_into_them():
    groups = compute_groups(
        draw_random_walk(12, 0.2),
        groups=np.array([0, 0, 0, 0, 1, 2, 3, 4, 5, 5, 5, 5]),
        has_named_group=np.repeat([True, False, True], 4),
    )
    assert count_unique(groups) == 2 and groups[0] != groups[-1]


def test_adjacent_recordings_stay_apart_and_a_copy_merges():
    flight = draw_random_walk(40, 0.4)
    points = np.vstack([flight, flight[:20] + draw_points(20, 0.1)])
    recordings = np.repeat([0, 1, 2], 20)
    groups = compute_groups(points, groups=recordings, is_video_frame=np.ones(60, bool))
    first_group, second_group, copy_group = groups[::20]
    assert first_group == copy_group != second_group


def test_images_with_faults_are_never_merged():
    points = np.vstack([draw_points(20), np.zeros((2, 200))])
    assert count_unique(compute_groups(points, has_image_fault=np.arange(22) >= 20)) == 22


def test_subdirectory_is_one_group_only_if_it_holds_one_clip():
    clip = np.vstack([draw_points(8, 0.3) + 1, draw_points(3, 1.2, 5) + 1])  # with three outliers
    five_clips = np.vstack([draw_random_walk(6, 0.2, seed) for seed in range(5)])
    points = np.vstack([clip, five_clips, draw_points(100)])
    subdirectories = [Path("clip")] * 11 + [Path("monday")] * 30 + [Path("train")] * 100
    groups = compute_groups(points, subdirectories=subdirectories)
    assert list(map(count_unique, np.split(groups, [11, 41]))) == [1, 5, 100]
    assert count_unique(compute_groups(points)[:11]) > 1


def test_sparse_images_from_the_recorder_count_as_a_sequence():
    points = np.vstack([draw_points(9, 0.62), draw_points(9, 0.62, seed=1) + 1])
    labels, recorder_files = np.arange(18) // 9, [Path("scenewise-000000012-front-coast.jpg")] * 18
    assert count_unique(compute_groups(points, labels=labels)) > 12
    assert count_unique(compute_groups(points, labels=labels, files=recorder_files)) == 2


def test_bursts_are_grouped_among_real_photographs(real_data_directory):
    rng, paths = np.random.default_rng(0), sorted(real_data_directory.glob("roads/*/*"))[::6]
    images = [cv2.imread(str(path)) for path in paths]
    bursts = [shot for pixels in images[::6] for shot in simulate_burst(pixels, 5, rng)]
    single_shots = [pixels for index, pixels in enumerate(images) if index % 6]
    groups = compute_groups(compute_signatures(bursts + single_shots))
    assert all(count_unique(burst_groups) == 1 for burst_groups in groups[:100].reshape(20, 5))
    assert count_unique(groups) >= 118


def test_real_stills_form_about_one_group_per_location(real_data_directory):
    paths = sorted(real_data_directory.glob("surface/frames/*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    signatures = compute_signatures(cv2.imread(str(path)) for path in paths)
    groups = compute_groups(signatures, labels=labels)
    assert 12 <= count_unique(groups) <= 40
    assert all(count_unique(groups[labels == label]) >= 3 for label in range(3))
