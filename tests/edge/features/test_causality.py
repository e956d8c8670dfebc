"""The Granger causality kernels, against statsmodels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.regression.linear_model import OLS
from statsmodels.tsa.vector_ar.var_model import VAR

from scenewise.features.causality import (
    build_snake_orders,
    compute_covariance,
    compute_granger_matrix,
    compute_lagged_moments,
    compute_scan_features,
    compute_tau_row,
)
from scenewise_trainer.fitting.granger_statistics import compute_p_values, select_lag_order


def generate_series(seed, texture_count=4, step_count=200, lag=1):
    """Return a stable autoregressive process with a nonzero mean, as (texture, step)."""
    rng = np.random.default_rng(seed)
    scale = 0.45 / np.sqrt(texture_count * lag)
    weights = rng.normal(0, scale, (lag, texture_count, texture_count))
    series = rng.standard_normal((texture_count, step_count))
    for t in range(lag, step_count):
        series[:, t] += sum(weights[delay] @ series[:, t - 1 - delay] for delay in range(lag))
    return series + rng.normal(0, 2, (texture_count, 1))


def fit_regressions(trials, lag):
    """Yield, for each link, the regressions with and without the past of its source."""
    trials = np.array(trials, np.float64)
    trials -= trials.mean(axis=(0, 2))[:, None]
    texture_count = trials.shape[1]
    present = np.hstack(trials[:, :, lag:]).T
    past = np.hstack([np.hstack(trials[:, :, lag - i : -i]).T for i in range(1, lag + 1)])
    for source, target in np.argwhere(~np.eye(texture_count, dtype=bool)):
        is_other = np.arange(texture_count * lag) % texture_count != source
        yield OLS(present[:, target], past).fit(), OLS(present[:, target], past[:, is_other]).fit()


def compute_reference_links(trials, lag):
    return np.log([restricted.ssr / full.ssr for full, restricted in fit_regressions(trials, lag)])


def compute_links(moments, texture_count):
    return compute_granger_matrix(moments, texture_count)[~np.eye(texture_count, dtype=bool)]


def roll_trials(series, shift_count, shift_step):
    return [np.roll(series, shift * shift_step, axis=1) for shift in range(shift_count)]


@pytest.mark.parametrize("lag", [1, 2, 3])
@pytest.mark.parametrize("trial_count", [1, 3])
@pytest.mark.parametrize("texture_count", [2, 5])
def test_links_match_ols(lag, trial_count, texture_count):
    trials = [generate_series(seed, texture_count, lag=lag) for seed in range(trial_count)]
    moments = np.mean([compute_lagged_moments(trial, lag) for trial in trials], axis=0)
    expected = compute_reference_links(trials, lag)
    assert_allclose(compute_links(moments, texture_count), expected, 0, 1e-8)


@pytest.mark.parametrize("lag", [1, 2, 3])
def test_links_match_var_residuals(lag):
    series = generate_series(7, 3, lag=lag)
    centered = (series - series.mean(axis=1, keepdims=True)).T
    full = np.diag(VAR(centered).fit(lag, trend="n").sigma_u_mle)
    restricted = np.diag(VAR(centered[:, 1:]).fit(lag, trend="n").sigma_u_mle)
    links = compute_granger_matrix(compute_lagged_moments(series, lag), 3)
    assert_allclose(links[0, 1:], np.log(restricted / full[1:]), 0, 1e-8)


@pytest.mark.parametrize("seed", range(12))
def test_shifted_moments_equal_rolled_trials(seed):
    sizes = np.random.default_rng(seed).integers([2, 1, 1, 1, 60], [6, 4, 9, 300, 99])
    texture_count, lag, shift_count, shift_step, step_count = sizes.tolist()
    series = generate_series(seed, texture_count, step_count)
    moments = compute_lagged_moments(series, lag, shift_count, shift_step)
    expected = compute_reference_links(roll_trials(series, shift_count, shift_step), lag)
    assert_allclose(compute_links(moments, texture_count), expected, 0, 1e-8)


def test_granger_matrix_is_indexed_by_source_then_target():
    series = np.random.default_rng(0).standard_normal((3, 500))
    series[2, 1:] += 2 * series[0, :-1]
    moments = compute_lagged_moments(series, 1)
    assert np.argwhere(compute_granger_matrix(moments, 3) > 0.1).tolist() == [[0, 2]]
    assert compute_tau_row(moments, 3)[1] > 0.95


@pytest.mark.parametrize("lag", [1, 2, 3])
@pytest.mark.parametrize("constant", [0, 1, 0.1, -37.3])
def test_constant_series_has_no_links_and_changes_no_others(lag, constant):
    series = generate_series(1)
    series[2] = constant
    links = compute_granger_matrix(compute_lagged_moments(series, lag, 4, 37), 4)
    assert not links[2].any() and not links[:, 2].any()
    other_links = np.delete(np.delete(links, 2, 0), 2, 1)[~np.eye(3, dtype=bool)]
    expected = compute_reference_links(roll_trials(series[[0, 1, 3]], 4, 37), lag)
    assert_allclose(other_links, expected, 0, 1e-8)


@pytest.mark.parametrize("lag", [1, 2, 3])
def test_duplicated_series_causes_nothing_and_changes_no_other_links(lag):
    series = generate_series(2)
    series[3] = series[0]
    links = compute_granger_matrix(compute_lagged_moments(series, lag), 4)
    assert np.isfinite(links).all() and links[[0, 3]].max() < 1e-6
    assert_allclose(links[1, [0, 2]], compute_reference_links([series[:3]], lag)[2:4], 0, 1e-6)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 4), (4, 1), (3, 4), (4, 3)])
def test_snake_orders_match_reference(height, width):
    by_column = [y * width + x for x in range(width) for y in range(height)[:: (-1) ** x]]
    by_row = [y * width + x for y in range(height) for x in range(width)[:: (-1) ** y]]
    assert build_snake_orders(height, width, ("columns", "rows")).tolist() == [by_column, by_row]


def pack_correlations(products):
    """Return each series' log standard deviation, followed by its earlier correlations."""
    std = np.sqrt(np.diag(products))
    correlations = products / std / std[:, None]
    return [value for i, row in enumerate(correlations) for value in (np.log(std[i]), *row[:i])]


@pytest.mark.parametrize("lag", [1, 2])
@pytest.mark.parametrize("texture_count", [2, 5])
def test_scan_features_match_reference(lag, texture_count):
    series = generate_series(3, texture_count, 12 * 16).astype(np.float32)
    orders = build_snake_orders(12, 16, ("columns", "rows"))
    tau, difference_features = [], []
    for order in orders:
        trials = np.array(roll_trials(series[:, order], 4, 37), np.float64)
        tau += list((links := compute_reference_links(trials, lag)) / links.sum())
        differences = np.hstack(np.diff(trials)[:, :, lag - 1 :])
        products = differences @ differences.T / differences.shape[1]
        difference_features += pack_correlations(products / 2)
    values = np.hstack(trials[:, :, lag:])
    expected = [*tau, *pack_correlations(values @ values.T / values.shape[1]), *difference_features]
    actual = compute_scan_features(series, orders, lag, 4, 37, 0.0, with_covariance=True)
    assert_allclose(actual, expected, atol=5e-4)
    only_links = compute_scan_features(series, orders, lag, 4, 37, 0.0, with_covariance=False)
    np.testing.assert_array_equal(only_links, actual[: len(tau)])


@pytest.mark.parametrize("seed", range(30))
def test_scan_features_are_finite_for_degenerate_series(seed):
    rng = np.random.default_rng(seed)
    candidates = [
        np.zeros(64),
        np.full(64, rng.normal(0, 10)),
        np.arange(64) % 2,
        np.arange(64) == rng.integers(64),
        rng.normal(0, 3, 64),
    ]
    series = np.array([candidates[i] for i in rng.integers(5, size=5)], np.float32)
    orders = build_snake_orders(8, 8, ("columns", "rows"))
    features = compute_scan_features(series, orders, 1 + seed % 3, 4, 37, 0.01, True)
    assert np.isfinite(features).all() and features[:40].min() >= 0  # 20 links for each scan
    assert round(float(features[:20].sum()), 3) in (0, 1)


@pytest.mark.parametrize("lag", [1, 3])
def test_p_values_match_statsmodels_f_test(lag):
    trials = [generate_series(seed, 3, 80) for seed in (2, 3)]
    moments = np.mean([compute_lagged_moments(trial, lag) for trial in trials], axis=0)
    actual = compute_p_values(compute_links(moments, 3)[None], 3, lag, np.array([2 * (80 - lag)]))
    regressions = fit_regressions(trials, lag)
    expected = [full.compare_f_test(restricted)[1] for full, restricted in regressions]
    assert_allclose(actual.ravel(), expected, atol=1e-7)


@pytest.mark.slow
def test_lag_order_matches_statsmodels_bic():
    selected_orders = set()
    for lag in (1, 2, 3, 4):
        series = generate_series(lag, 3, 3000, lag)
        centered = (series - series.mean(axis=1, keepdims=True)).T
        expected = VAR(centered).select_order(5, trend="n").bic
        covariance = compute_covariance(compute_lagged_moments(series, 5))
        assert select_lag_order(covariance, 3, 3000 - 5) == expected
        selected_orders.add(expected)
    assert len(selected_orders) > 2
