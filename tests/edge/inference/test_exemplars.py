import numpy as np
import pytest
from scipy.spatial.distance import cdist

from scenewise.inference.exemplars import Exemplars


@pytest.mark.parametrize("seed", range(20))
def test_novelty_matches_the_scipy_reference(seed):
    rng = np.random.default_rng(seed)
    count, stride, width = rng.integers(2, 60), int(rng.integers(1, 8)), rng.integers(1, 300)
    features = rng.normal(0, 3, width).astype(np.float32)
    offsets, scales = rng.uniform(0, [[1], [30]], (2, len(features[::stride]))).astype(np.float32)
    points = rng.integers(-127, 128, (count, len(offsets)), np.int8)
    labels, radius = np.arange(count, dtype=np.int16) % 3, rng.uniform(1, 1000)
    exemplars = Exemplars(offsets, scales, points, labels, stride, radius, 0.7)
    point = ((features[::stride] - offsets) * scales).clip(-127, 127)
    distances = np.hypot(cdist([point], points)[0], 1)
    same, other = distances[labels == 1].min(), distances[labels != 1].min()
    expected = max(same / radius, same / (0.7 * other))
    assert exemplars.compute_novelty(features, 1) == pytest.approx(expected, rel=1e-4)


def test_novelty_exceeds_one_without_exemplars_or_with_contradicting_ones():
    ones = np.ones(4, np.float32)
    exemplars = Exemplars(ones, ones, np.zeros((2, 4), np.int8), np.int16([0, 1]), 1, 10.0, 0.7)
    assert all(exemplars.compute_novelty(ones, label) > 1 for label in range(3))
