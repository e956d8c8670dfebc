"""Sufficient statistics and the discriminants solved from them, against scikit-learn."""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from scenewise_trainer.fitting import inner_cross_validation
from scenewise_trainer.fitting.lda import fit_lda
from scenewise_trainer.fitting.sufficient_statistics import SufficientStatistics


def test_weighted_moments_match_numpy_and_an_absent_class_is_never_predicted():
    rng = np.random.default_rng(0)
    rows, labels, weights = rng.normal(3, 1, (40, 4)), np.arange(40) % 2, rng.uniform(0.5, 2, 40)
    statistics = SufficientStatistics.create((1, 3, 4), variances=True)
    for batch in np.array_split(np.arange(40), 3):
        statistics.add(0, rows[batch], labels[batch], weights[batch])
    moments = statistics.compute_moments()
    for label in (0, 1):
        class_rows, class_weights = rows[labels == label], weights[labels == label]
        variances = np.cov(class_rows.T, aweights=class_weights, bias=True).diagonal()
        np.testing.assert_allclose(moments.means[label], np.average(class_rows, 0, class_weights))
        np.testing.assert_allclose(moments.variances[label], variances)
    covariance = np.cov((rows - moments.means[labels]).T, aweights=weights, bias=True)
    np.testing.assert_allclose(np.tril(moments.covariance), np.tril(covariance))
    assert np.isfinite(fit_lda(moments, moments.weights, 0.1).intercepts).tolist() == [1, 1, 0]


def test_lda_of_selected_folds_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 3000, p=[0.7, 0.2, 0.1])
    rows = rng.normal(size=(3000, 5)) @ rng.normal(size=(5, 5)) + rng.normal(size=(3, 5))[labels]
    statistics = SufficientStatistics.create((5, 3, 5), variances=False)
    for fold in range(5):
        statistics.add(fold, rows[fold::5], labels[fold::5], np.ones(600))
    moments = statistics.compute_moments(np.arange(5) != 2)
    coefficients, intercepts = fit_lda(moments, moments.weights, shrinkage=1e-9)
    is_training = np.arange(3000) % 5 != 2
    reference = LinearDiscriminantAnalysis("lsqr").fit(rows[is_training], labels[is_training])
    actual, expected = rows @ coefficients.T + intercepts, reference.decision_function(rows)
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), atol=0.02, rtol=0.01)


def test_inner_cross_validation_matches_scikit_learn(monkeypatch):
    rng, labels, folds = np.random.default_rng(0), np.arange(60) % 3, np.arange(60) // 12
    rows = (rng.normal(size=(60, 3, 6)) + labels[:, None, None] + 50).astype(np.float32)
    monkeypatch.setattr(inner_cross_validation, "_compute_brier_losses", lambda logits, _: logits)
    kinds = [None, "blur", "haze"]
    validator = inner_cross_validation.InnerCrossValidator(rows, kinds, 1, labels, folds)
    logits = validator.compute_losses(0.3, np.ones(6), ["haze"])
    for is_held_out in (folds == fold for fold in range(5)):
        training_rows = rows[~is_held_out][:, [0, 2]].reshape(-1, 6)
        deviations = training_rows.std(axis=0)
        reference = LinearDiscriminantAnalysis("lsqr", 0.3)
        reference.fit(training_rows / deviations, labels[~is_held_out].repeat(2))
        expected = reference.decision_function(rows[is_held_out, 0] / deviations)
        actual = logits[is_held_out]
        np.testing.assert_allclose(actual - actual[:, :1], expected - expected[:, :1], atol=0.02)
