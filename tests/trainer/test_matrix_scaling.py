"""Matrix scaling of a classifier's logits."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from scenewise_trainer.grid.matrix_scaling import fit_matrix_scaling


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [2, 5])
def test_matrix_scaling_matches_logistic_regression_with_many_cells(class_count):
    rng = np.random.default_rng(class_count)
    labels = rng.integers(0, class_count, 20_000)
    noise = rng.normal(0, 1 + labels[:, None] / 2, (len(labels), class_count))
    logits = 9 * (3 * np.eye(class_count)[labels] + noise) + 5 * np.arange(class_count)
    logits -= logits.mean(axis=1, keepdims=True)
    matrix, biases = fit_matrix_scaling(logits, labels)
    expected = LogisticRegression(tol=1e-8, max_iter=500).fit(logits, labels).predict_proba(logits)
    np.testing.assert_allclose(softmax(logits @ matrix.T + biases, axis=1), expected, atol=0.02)


def test_class_absent_from_the_labels_is_still_predicted():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 3
    logits = 20 * np.eye(3)[labels] + rng.normal(0, 4, (len(labels), 3))
    matrix, biases = fit_matrix_scaling(logits[labels < 2], labels[labels < 2])
    assert np.mean((logits @ matrix.T + biases).argmax(axis=1)[labels == 2] == 2) > 0.95
