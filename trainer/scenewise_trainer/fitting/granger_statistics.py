"""Lag order and link significance by statsmodels, from moments rather than from the series.

statsmodels is imported inside the functions: that takes a second, and most ranks never need it.
"""

import numpy as np
from numpy.typing import NDArray


def select_lag_order(covariance: NDArray, texture_count: int, step_count: int) -> int:
    """Return the lag with the lowest Bayesian information criterion for a series of `step_count`.

    `covariance` is that of the textures at lag 0, 1 and so on, stacked up to the maximum lag.
    """
    from statsmodels.tools.eval_measures import bic

    criteria = []
    for lag in range(1, len(covariance) // texture_count):
        joint = covariance[: texture_count * (lag + 1), : texture_count * (lag + 1)]
        past = joint[texture_count:, texture_count:]
        residual_logdet = np.linalg.slogdet(joint)[1] - np.linalg.slogdet(past)[1]
        criteria.append(bic(-step_count / 2 * residual_logdet, step_count, lag * texture_count**2))
    return 1 + int(np.argmin(criteria))


def compute_p_values(links: NDArray, texture_count: int, lag: int, step_counts: NDArray) -> NDArray:
    """Return the F-test p-value of each Granger causality in `links`, with shape (class, link).

    `step_counts` has the number of scan steps from which each class's links were estimated.
    """
    from statsmodels.stats.contrast import ContrastResults

    degrees_of_freedom = step_counts[:, None] - texture_count * lag
    statistic = np.expm1(links) * degrees_of_freedom / lag
    return ContrastResults(F=statistic, df_num=lag, df_denom=degrees_of_freedom).pvalue


def correct_p_values(p_values: NDArray) -> NDArray:
    """Return `p_values` with the Benjamini–Hochberg correction for testing all of them."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(p_values.ravel(), method="fdr_bh")[1].reshape(p_values.shape)
