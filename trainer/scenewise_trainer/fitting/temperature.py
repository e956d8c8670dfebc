"""Temperature scaling (Guo and others, 2017): one divisor that turns logits into probabilities."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar


def fit_temperature(logits: NDArray, labels: NDArray) -> float:
    """Return the temperature that minimizes the log loss of `logits`, with shape (row, class).

    Labels are smoothed as in Platt scaling, which allows for one more error, so no score reaches 1.
    Each row's loss is bounded, since otherwise one wrong label could flatten every score.
    """
    margins = logits - logits[np.arange(len(labels)), labels, None]
    margins[np.arange(len(labels)), labels] = -np.inf
    has_other_class = np.isfinite(margins).any(axis=1)
    if not has_other_class.any():
        return 1.0
    margins, smoothing = margins[has_other_class], 1 / (has_other_class.sum() + 2)
    margin_scale = np.abs(margins[np.isfinite(margins)]).mean() + 1e-12
    # A log-sum-exp whose shift is computed once. SciPy's took a quarter of a small training run.
    max_margins = margins.max(axis=1)
    shifted_margins = margins - max_margins[:, None]

    def compute_loss(log_temperature: float) -> float:
        temperature = margin_scale * np.exp(log_temperature)
        log_sums = np.log(np.exp(shifted_margins / temperature).sum(axis=1))
        error_log_odds = max_margins / temperature + log_sums
        losses = -np.logaddexp(-np.logaddexp(0, error_log_odds), np.log(smoothing**2))
        return float((losses - smoothing * np.minimum(error_log_odds, 0)).mean())

    log_temperature = minimize_scalar(compute_loss, bounds=(-8, 6), options={"xatol": 1e-7}).x
    # Rounded, so that it does not depend on the number of ranks.
    return float(f"{margin_scale * np.exp(log_temperature):.4g}")
