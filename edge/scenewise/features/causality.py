"""Conditional Granger causality between time series.

`series` has shape (texture, step). Let z stack the series at steps t, t − 1, ..., t − lag, so that
it has n = texture_count × (lag + 1) elements. The regressions need only the `moments` of z, an
array of shape (n + 2, n):

    moments[:n]     the mean of z zᵀ
    moments[n]      the mean of z
    moments[n + 1]  the mean of each whole series, repeated for each lag

Moments can be averaged over trials: the shifted copies of one frame, or the images of one class.
A link is the causality from one texture to another. `floor` is added to every variance.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import FLOAT, INT, U, inline_kernel, input_array, kernel, output_array

_RIDGE = 1e-12  # relative to each mean square: keeps constant and duplicated series finite
_EPSILON = 1e-10  # a causality below this is rounding error
_FEATURES = output_array("float32", 1)


@cache
def build_snake_orders(height: int, width: int, scans: tuple[str, ...]) -> NDArray[np.int64]:
    """Return the row-major cell indices in the order of each scan, as (scan, height × width).

    The scan "columns" goes down the first column, up the next, and so on. "rows" alternates in the
    same way along the rows.
    """
    orders = []
    for scan in scans:
        grid = np.arange(height * width).reshape(height, width)
        lines = grid.T if scan == "columns" else grid
        lines[1::2] = lines[1::2, ::-1]
        orders.append(lines.ravel())
    return np.array(orders)


def compute_lagged_moments(
    series: NDArray, lag: int, shift_count: int = 1, shift_step: int = 1
) -> NDArray:
    """Return the moments of `shift_count` trials, where trial i is rolled by i × `shift_step`.

    Lags never reach across the start of a trial.
    """
    size = len(series) * (lag + 1)
    moments = np.empty((size + 2, size))
    order = np.arange(series.shape[1])
    _fill_moments(np.ascontiguousarray(series), order, lag, shift_count, shift_step, moments)
    return moments


def compute_covariance(moments: NDArray, floor: float = 0) -> NDArray:
    """Return the (n, n) covariance of z about the mean of all trials."""
    covariance = np.empty((moments.shape[1],) * 2)
    _fill_covariance(moments, floor, covariance)
    return covariance


def compute_granger_matrix(moments: NDArray, texture_count: int, floor: float = 0) -> NDArray:
    """Return the links F[source, target], each conditional on all other textures.

    F = ln(the target's residual variance without the source's past / that with it). The regressions
    have no intercept. F is zero to and from a constant series.
    """
    links = np.empty((texture_count, texture_count))
    _fill_granger_matrix(compute_covariance(moments, floor), links)
    return links


def compute_tau_row(moments: NDArray, texture_count: int, floor: float = 0) -> NDArray[np.float32]:
    """Return the off-diagonal links in row-major order, scaled to sum to one.

    This is a row of the scenery paper's matrix τ (its Equation 12).
    """
    tau_row = np.empty(texture_count * (texture_count - 1), np.float32)
    _fill_tau_row(moments, texture_count, floor, tau_row)
    return tau_row


def compute_scan_features(
    series: NDArray[np.float32],
    orders: NDArray[np.int64],
    lag: int,
    shift_count: int,
    shift_step: int,
    floor: float,
    with_covariance: bool,
) -> NDArray[np.float32]:
    """Return a frame's row of τ for each scan in `orders`, then optionally its lagged covariance.

    The covariance consists of lower triangles in the format of `_fill_correlations`: one for the
    series, and one per scan for their first differences. That form is invariant to a horizontal
    flip, and trains better than the raw terms.
    """
    texture_count, scan_count = len(series), len(orders)
    triangle_count = scan_count + 1 if with_covariance else 0
    link_count = texture_count * (texture_count - 1)
    triangle_size = link_count // 2 + texture_count
    out = np.empty(scan_count * link_count + triangle_count * triangle_size, np.float32)
    _fill_scan_features(series, orders, lag, shift_count, shift_step, floor, out)
    return out


@inline_kernel
def _sum_lagged_products(series: NDArray, start: int, delay: int, out: NDArray) -> None:
    """Set out[i, j] to the sum over t ≥ `start` of series[i, t] × series[j, t − delay].

    It computes a 2 × 2 block of `out` at a time.
    """
    last = len(series) - 1
    for i in range(0, len(series), 2):
        for j in range(0, len(series), 2):
            next_i, next_j = min(i + 1, last), min(j + 1, last)
            a = b = c = d = series.dtype.type(0)
            for t in range(series.shape[1] - start):
                current, delayed = U(start + t), U(start + t - delay)
                a += series[i, current] * series[j, delayed]
                b += series[i, current] * series[next_j, delayed]
                c += series[next_i, current] * series[j, delayed]
                d += series[next_i, current] * series[next_j, delayed]
            out[i, j], out[i, next_j], out[next_i, j], out[next_i, next_j] = a, b, c, d


@kernel(
    *[
        (input_array(dtype, 2), input_array("int64", 1), INT, INT, INT, output_array("float64", 2))
        for dtype in ("float32", "float64")
    ]
)
def _fill_moments(
    series: NDArray, order: NDArray, lag: int, shift_count: int, shift_step: int, moments: NDArray
) -> None:
    """The kernel of `compute_lagged_moments`, for series[:, order].

    Each trial contains every step of the cyclic series, except the `lag` steps whose past would
    cross its start. So the cycle is summed once and those steps are subtracted, and the cost barely
    depends on `shift_count`.
    """
    texture_count, step_count = series.shape
    size = texture_count * (lag + 1)
    cycle = np.empty((texture_count, lag + step_count), series.dtype)  # starts with its last steps
    for t in range(lag + step_count):
        cell = U(order[t - lag])
        for i in range(texture_count):
            cycle[i, t] = series[i, cell]
    products = np.empty((lag + 1, texture_count, texture_count), series.dtype)
    for delay in range(lag + 1):
        _sum_lagged_products(cycle, lag, delay, products[delay])
    for i in range(texture_count):
        total = series.dtype.type(0)
        for t in range(step_count):
            total += series[i, t]
        for row_lag in range(lag + 1):
            row = row_lag * texture_count + i
            moments[size, row], moments[size + 1, row] = total, np.float64(total) / step_count
            for delay in range(lag + 1 - row_lag):
                for j in range(texture_count):
                    column = (row_lag + delay) * texture_count + j
                    moments[row, column] = moments[column, row] = products[delay, i, j]

    z = np.empty(size + 1)
    z[size] = 1  # so that the loop below also corrects the mean of z
    for shift in range(shift_count):
        for t in range(lag):
            excluded_step = lag + (t - shift * shift_step) % step_count
            for row_lag in range(lag + 1):
                for i in range(texture_count):
                    z[row_lag * texture_count + i] = cycle[i, excluded_step - row_lag]
            for row in range(size + 1):
                weight = z[row] / shift_count
                for column in range(size):
                    moments[row, column] -= weight * z[column]
    scale = 1 / (step_count - lag)
    for row in range(size + 1):
        for column in range(size):
            moments[row, column] *= scale


@kernel((input_array("float64", 2), FLOAT, output_array("float64", 2)))
def _fill_covariance(moments: NDArray, floor: float, out: NDArray) -> None:
    """The kernel of `compute_covariance`. It writes the (n, n) matrix to `out`."""
    size = len(out)
    for row in range(size):
        mean, offset = moments[size + 1, row], moments[size + 1, row] - moments[size, row]
        for column in range(size):
            out[row, column] = (
                moments[row, column]
                - mean * moments[size, column]
                + offset * moments[size + 1, column]
            )
        out[row, row] += floor + _RIDGE * moments[row, row] + 1e-100


@inline_kernel
def _sweep_pivot(matrix: NDArray, pivot: int, first_row: int, scaled_row: NDArray) -> None:
    """Regress every other variable on `pivot`, in place (Goodnight's sweep operator).

    In the rows before `first_row`, only the diagonal is updated. `scaled_row` is scratch space.
    """
    size = len(matrix)
    inverse = 1 / matrix[pivot, pivot]
    for column in range(size):
        scaled_row[column] = matrix[pivot, column] * inverse
    for i in range(first_row):
        matrix[i, i] -= matrix[pivot, i] * scaled_row[i]
    for offset in range(size - first_row):
        row = U(first_row + offset)
        factor = matrix[row, pivot]
        for column in range(size):
            matrix[row, column] -= factor * scaled_row[column]
        matrix[row, pivot] = -factor * inverse
    for column in range(size):
        matrix[pivot, column] = scaled_row[column]
    matrix[pivot, pivot] = inverse


@kernel((output_array("float64", 2), output_array("float64", 2)))
def _fill_granger_matrix(matrix: NDArray, links: NDArray) -> None:
    """The kernel of `compute_granger_matrix`. `matrix` is the covariance of z, and is overwritten.

    Sweeping out the past leaves the full model's residual variances, its coefficients, and the
    inverse of the past's covariance. Those give each restricted model with no further regression.
    """
    texture_count = len(links)
    lag = len(matrix) // texture_count - 1
    scratch = np.empty(len(matrix))
    for pivot in range(texture_count, len(matrix)):
        _sweep_pivot(matrix, pivot, texture_count, scratch)
    # For each lag of one source: its coefficients, then its block of the inverse covariance.
    block = np.empty((lag, texture_count + lag))
    for source in range(texture_count):
        for i in range(lag):
            row = (i + 1) * texture_count + source
            for target in range(texture_count):
                block[i, target] = matrix[row, target]
            for j in range(lag):
                block[i, texture_count + j] = matrix[row, (j + 1) * texture_count + source]
        for target in range(texture_count):
            links[source, target] = 0
        # Gaussian elimination gives the increase in residual variance without this source.
        for i in range(lag):
            inverse = 1 / block[i, texture_count + i]
            for target in range(texture_count):
                links[source, target] += block[i, target] ** 2 * inverse
            for j in range(i + 1, lag):
                factor = block[j, texture_count + i] * inverse
                for column in range(texture_count + lag):
                    block[j, column] -= factor * block[i, column]
        for target in range(texture_count):
            relative_increase = links[source, target] / matrix[target, target]
            is_link = target != source and _EPSILON < relative_increase < np.inf
            links[source, target] = np.log(1 + relative_increase) if is_link else 0


@kernel((input_array("float64", 2), INT, FLOAT, _FEATURES))
def _fill_tau_row(moments: NDArray, texture_count: int, floor: float, out: NDArray) -> None:
    """The kernel of `compute_tau_row`. It writes the normalized links to the start of `out`."""
    covariance = np.empty((moments.shape[1], moments.shape[1]))
    links = np.empty((texture_count, texture_count))
    _fill_covariance(moments, floor, covariance)
    _fill_granger_matrix(covariance, links)
    scale, index = 1 / max(links.sum(), _EPSILON), 0
    for source in range(texture_count):
        for target in range(texture_count):
            if target != source:
                out[index] = links[source, target] * scale
                index += 1


@inline_kernel
def _fill_correlations(products: NDArray, floor: float, inverse_std: NDArray, out: NDArray) -> None:
    """Pack the mean `products` of k series into the first k (k + 1) / 2 elements of `out`.

    Series i contributes the logarithm of its standard deviation, and then its correlation with each
    earlier series. `inverse_std` is scratch space of length k.
    """
    start = 0
    for i in range(len(inverse_std)):
        inverse_std[i] = 1 / np.sqrt(products[i, i] + max(floor, _EPSILON))
        out[start] = -np.log(inverse_std[i])
        for j in range(i):
            out[start + 1 + j] = products[i, j] * inverse_std[i] * inverse_std[j]
        start += i + 1


@kernel((input_array("float32", 2), input_array("int64", 2), INT, INT, INT, FLOAT, _FEATURES))
def _fill_scan_features(
    series: NDArray, orders: NDArray, lag: int, shifts: int, step: int, floor: float, out: NDArray
) -> None:
    """The kernel of `compute_scan_features`. It adds the covariance if `out` has room for it."""
    k, scan_count = len(series), len(orders)  # k textures
    link_count, triangle_size = k * (k - 1), k * (k + 1) // 2
    scratch = np.empty(k)
    moments, differences = np.empty((k * (lag + 1) + 2, k * (lag + 1))), np.empty((k, k))
    triangles = out[scan_count * link_count :]
    for scan in range(scan_count):
        _fill_moments(series, orders[scan], lag, shifts, step, moments)
        _fill_tau_row(moments, k, floor, out[scan * link_count :])
        if len(triangles):
            for i in range(k):  # half the mean products of the first differences
                for j in range(i + 1):
                    lagged = moments[i, k + j] + moments[k + i, j]
                    differences[i, j] = (moments[i, j] + moments[k + i, k + j] - lagged) / 2
            _fill_correlations(differences, floor, scratch, triangles[(scan + 1) * triangle_size :])
    if len(triangles):
        _fill_correlations(moments, floor, scratch, triangles)
