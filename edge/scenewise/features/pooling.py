"""Spatial pooling of cell maps. Every statistic is invariant to a horizontal flip."""

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, input_array, kernel, output_array

LAYOUT_STATISTIC_COUNT = 6


def pool_cells(cells: NDArray, band_count: int, with_layout: bool) -> NDArray[np.float32]:
    """Pool float32 `cells` (channel, row, column), and return (statistic, channel), flattened.

    The first statistics are the means of `band_count` horizontal bands, from the top down.
    `with_layout` appends six more:

    - the mean of the central columns minus that of all columns, in the upper and the lower half;
    - the standard deviation of the row means, and of the column means;
    - the minimum and the maximum.
    """
    out = np.empty((band_count + LAYOUT_STATISTIC_COUNT * with_layout, len(cells)), np.float32)
    _pool_cells(cells, band_count, out)
    return out.ravel()


@kernel((input_array("float32", 2), INT, INT, output_array("float32", 1)))
def _compute_mean(values: NDArray, start: int, end: int, out: NDArray) -> None:
    """Set `out` to values[start:end].mean(axis=0)."""
    for channel in range(len(out)):
        out[channel] = 0
    for row in range(start, end):
        for channel in range(len(out)):
            out[channel] += values[row, channel] * np.float32(1 / (end - start))


@kernel((input_array("float32", 2), output_array("float32", 1)))
def _compute_std(values: NDArray, out: NDArray) -> None:
    """Set `out` to values.std(axis=0)."""
    mean = np.empty(len(out), np.float32)
    _compute_mean(values, 0, len(values), mean)
    for channel in range(len(out)):
        out[channel] = 0
    for row in range(len(values)):
        for channel in range(len(out)):
            difference = values[row, channel] - mean[channel]
            out[channel] += difference * difference
    for channel in range(len(out)):
        out[channel] = np.sqrt(out[channel] / np.float32(len(values)))


@kernel((input_array("float32", 3), INT, output_array("float32", 2)))
def _pool_cells(cells: NDArray, band_count: int, out: NDArray) -> None:
    """The kernel of `pool_cells`. It adds the layout statistics if `out` has rows for them."""
    channel_count, height, width = cells.shape
    margin = width // 4
    row_means = np.empty((height, channel_count), np.float32)
    center_excess = np.empty((height, channel_count), np.float32)
    column_means = np.empty((width, channel_count), np.float32)
    center_weights = np.empty(width, np.float32)  # give a row's central mean minus its whole mean
    for x in range(width):
        center_weights[x] = (margin <= x < width - margin) / (width - 2 * margin) - 1 / width
    column_sums = np.empty(width, np.float32)
    minima, maxima = np.empty_like(column_sums), np.empty_like(column_sums)
    for channel in range(channel_count):
        for x in range(width):
            column_sums[x], minima[x], maxima[x] = 0, np.inf, -np.inf
        for y in range(height):
            row_sum = weighted_sum = np.float32(0)
            for x in range(width):
                value = cells[channel, y, x]
                row_sum += value
                weighted_sum += value * center_weights[x]
                column_sums[x] += value
                minima[x] = value if value < minima[x] else minima[x]
                maxima[x] = value if value > maxima[x] else maxima[x]
            row_means[y, channel] = row_sum * np.float32(1 / width)
            center_excess[y, channel] = weighted_sum
        minimum, maximum = minima[0], maxima[0]
        for x in range(width):
            column_means[x, channel] = column_sums[x] * np.float32(1 / height)
            minimum, maximum = min(minimum, minima[x]), max(maximum, maxima[x])
        if len(out) > band_count:
            out[band_count + 4, channel], out[band_count + 5, channel] = minimum, maximum
    for band in range(band_count):
        top, bottom = band * height // band_count, (band + 1) * height // band_count
        _compute_mean(row_means, top, bottom, out[band])
    if len(out) > band_count:
        _compute_mean(center_excess, 0, height // 2, out[band_count])
        _compute_mean(center_excess, height // 2, height, out[band_count + 1])
        _compute_std(row_means, out[band_count + 2])
        _compute_std(column_means, out[band_count + 3])
