"""Linear discriminant analysis (LDA) with a shrunk covariance, solved from class moments."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from scenewise_trainer.fitting.sufficient_statistics import ClassMoments


class LinearClassifier(NamedTuple):
    """Its logits are `features @ coefficients.T + intercepts`."""

    coefficients: NDArray  # (class, feature)
    intercepts: NDArray  # (class,)

    def to_estimator(self) -> LinearDiscriminantAnalysis:
        """Return the equivalent scikit-learn estimator, which is the form that is exported."""
        coefficients, intercepts = self
        estimator = LinearDiscriminantAnalysis(solver="lsqr")
        class_count, estimator.n_features_in_ = coefficients.shape
        estimator.classes_ = np.arange(class_count)
        if class_count == 2:  # scikit-learn stores only the difference of two logits
            coefficients, intercepts = np.diff(coefficients, axis=0), np.diff(intercepts)
        estimator.coef_, estimator.intercept_ = coefficients, intercepts
        return estimator


def fit_lda(
    moments: ClassMoments, priors: NDArray, shrinkage: float, feature_weights: NDArray | float = 1
) -> LinearClassifier:
    """Return the discriminant for unstandardized features. This overwrites `moments.covariance`.

    `priors` need not sum to 1. A class with a prior of 0 gets an intercept of −∞. A feature with a
    greater weight is affected less by the shrinkage.
    """
    means, covariance = moments.means, moments.covariance
    offset, scale = compute_standardization(means, covariance.diagonal(), feature_weights, priors)
    coefficients, intercepts = solve_lda(means, covariance, offset, scale, shrinkage)
    coefficients = coefficients * scale
    log_priors = np.log(priors, out=np.full_like(priors, -np.inf), where=priors > 0)
    return LinearClassifier(coefficients, intercepts + log_priors - coefficients @ offset)


def compute_standardization(
    means: NDArray, within_variances: NDArray, weights: NDArray | float, priors: NDArray | None
) -> tuple[NDArray, NDArray]:
    """Return each feature's `offset` and `scale`. Without `priors`, the classes count equally.

    `means` is (class, feature). Over all classes, (feature − offset) × scale has mean 0, and the
    feature's entry in `weights` as its standard deviation.
    """
    offset = np.average(means, axis=0, weights=priors)
    variances = within_variances + np.average((means - offset) ** 2, axis=0, weights=priors)
    deviations = np.sqrt(np.maximum(variances, 0) + compute_variance_floor(variances))
    return offset, (weights / deviations).astype(means.dtype)


def compute_variance_floor(variances: NDArray, fraction: float = 1e-4) -> float:
    """Return a `fraction` of the median variance of the features that are not constant.

    Added to each variance, it keeps a constant feature from dominating after standardization, even
    where most of the features are constant.
    """
    return fraction * np.median(variances[variances >= 1e-9 * variances.max()]) + 1e-10


def solve_lda(
    class_means: NDArray, covariance: NDArray, offset: NDArray, scale: NDArray, shrinkage: float
) -> LinearClassifier:
    """Return the discriminant for (features − offset) × scale. This overwrites `covariance`.

    It equals scikit-learn's `lsqr` solver with equal priors, apart from a common intercept.
    """
    covariance *= scale
    covariance *= scale[:, None]
    means = (class_means - offset) * scale
    coefficients = solve_shrunk_covariance(covariance, means, shrinkage)
    return LinearClassifier(coefficients, -0.5 * (coefficients * means).sum(axis=1))


def solve_shrunk_covariance(covariance: NDArray, rows: NDArray, shrinkage: float) -> NDArray:
    """Return `rows @ inv(C)`, where C is `covariance` shrunk towards its mean variance × identity.

    This reads only the lower triangle of `covariance`, and overwrites it.
    """
    mean_variance = max(covariance.diagonal().mean(), 1e-6)
    covariance *= 1 - shrinkage
    covariance[np.diag_indices_from(covariance)] += shrinkage * mean_variance
    try:
        return cho_solve(cho_factor(covariance.T, overwrite_a=True), rows.T).T
    except np.linalg.LinAlgError:  # the classes are so uniform that C is only rounding error
        return rows  # C = identity, with which LDA picks the nearest class mean
