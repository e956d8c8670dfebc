"""Matrix scaling (Guo and others, 2017): multinomial logistic regression on a classifier's logits.

LDA assumes that all classes have one covariance, so it misplaces the boundary between a uniform
class such as sky and a varied one. This refits the boundaries, and the result is still linear.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from scenewise_trainer.fitting.lda import LinearClassifier
from scenewise_trainer.fitting.temperature import fit_temperature

# The weight of the prior that the logits need only a temperature, in cells. It decides for classes
# that are rare or that LDA already separates.
PRIOR_WEIGHT = 10.0
_MAX_ITERATIONS = 500


def apply_matrix_scaling(
    classifier: LinearClassifier, logits: NDArray, labels: NDArray
) -> LinearClassifier:
    """Return `classifier` composed with the matrix scaling that is fitted to its `logits`.

    `logits` has shape (cell, class). A class with an intercept of −∞ is left as it is.
    """
    classes = np.flatnonzero(np.isfinite(classifier.intercepts))
    if len(classes) < 2:
        return classifier
    is_used = np.isin(labels, classes)
    matrix, biases = fit_matrix_scaling(
        logits[is_used][:, classes].astype(float), np.searchsorted(classes, labels[is_used])
    )
    coefficients, intercepts = classifier.coefficients.copy(), classifier.intercepts.copy()
    coefficients[classes] = matrix @ coefficients[classes]
    intercepts[classes] = matrix @ intercepts[classes] + biases
    return LinearClassifier(coefficients, intercepts)


def fit_matrix_scaling(logits: NDArray, labels: NDArray) -> tuple[NDArray, NDArray]:
    """Return `matrix` and `biases` that minimize the log loss of logits @ matrix.T + biases.

    `logits` is finite, with shape (cell, class).
    """
    cell_count, class_count = logits.shape
    centering = (np.eye(class_count) - 1 / class_count) / fit_temperature(logits, labels)
    inputs = np.column_stack([logits @ centering, np.ones(cell_count)])
    # Whitened parameters make the problem well conditioned. The prior is on the original ones.
    moments = (inputs.T @ inputs + PRIOR_WEIGHT * np.eye(class_count + 1)) / cell_count
    whitening = np.linalg.inv(np.linalg.cholesky(moments))
    identity, true_entries = np.eye(class_count, class_count + 1), (np.arange(cell_count), labels)

    def compute_loss_and_gradient(parameters: NDArray) -> tuple[float, NDArray]:
        change = parameters.reshape(identity.shape) @ whitening
        log_scores = log_softmax(inputs @ (identity + change).T, axis=1)
        residuals = np.exp(log_scores)
        residuals[true_entries] -= 1
        loss = PRIOR_WEIGHT / 2 * (change**2).sum() - log_scores[true_entries].sum()
        gradient = (residuals.T @ inputs + PRIOR_WEIGHT * change) @ whitening.T
        return loss / cell_count, gradient.ravel() / cell_count

    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-12, "gtol": 1e-7}
    initial_parameters = np.zeros(identity.size)
    result = minimize(
        compute_loss_and_gradient, initial_parameters, method="L-BFGS-B", jac=True, options=options
    )
    weights = identity + result.x.reshape(identity.shape) @ whitening
    return weights[:, :-1] @ centering, weights[:, -1]
