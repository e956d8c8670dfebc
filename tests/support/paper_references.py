"""Naive implementations of each paper's features, for the tests and as the benchmarks' baseline.

An `image` is RGB from 0 to 255, with shape (3, height, width).
"""

import numpy as np
from scipy import ndimage, signal, stats
from sklearn.metrics import mutual_info_score
from statsmodels.regression.linear_model import OLS

LAWS_VECTORS = {
    3: [[1, 2, 1], [-1, 0, 1], [-1, 2, -1]],
    5: [
        [1, 4, 6, 4, 1],
        [-1, -2, 0, 2, 1],
        [-1, 0, 2, 0, -1],
        [-1, 2, 0, -2, 1],
        [1, -4, 6, -4, 1],
    ],
    7: [[1, 6, 15, 20, 15, 6, 1], [-1, -4, -5, 0, 5, 4, 1], [-1, -2, 1, 4, 1, -2, -1]],
}


def convert_to_grayscale(image):
    return (np.tensordot([77, 150, 29], image.astype(float), 1) / 256 + 0.5).astype(np.uint8)


def apply_median_filter(plane):
    return ndimage.median_filter(plane, 3, mode="nearest")


def compute_laws_statistics(grayscale, mask_size):
    """Return the mean, standard deviation and entropy of each mask's energy, as (mask, 3)."""
    statistics = []
    for vertical in LAWS_VECTORS[mask_size]:
        for horizontal in LAWS_VECTORS[mask_size]:
            mask = np.outer(vertical, horizontal)
            energy = np.abs(signal.convolve2d(grayscale.astype(int), mask, "valid"))
            energy = energy / 2 ** np.ceil(np.log2(mask[mask > 0].sum()))
            counts = np.bincount(energy.astype(int).ravel())
            statistics.append([energy.mean(), energy.std(), stats.entropy(counts, base=2)])
    return np.array(statistics)


def remove_background(grayscale):
    """Zero the side of Otsu's threshold that holds most of the border, by exhaustive search."""

    def compute_within_class_scatter(threshold):
        groups = grayscale[grayscale <= threshold], grayscale[grayscale > threshold]
        return sum(group.size * group.var() for group in groups if group.size)

    is_light = grayscale > min(np.unique(grayscale), key=compute_within_class_scatter)
    is_border_light = np.mean([is_light[0], is_light[-1], is_light[:, 0], is_light[:, -1]]) > 0.5
    return np.where(is_light == is_border_light, 0, grayscale)


def compute_tile_information(grayscale, tile_size, bin_count):
    """Return each tile's mutual information with the mean tile, in nats."""

    def assign_bins(values):
        return (values - values.min()) * bin_count // (np.ptp(values) + 1)

    spans = [slice(start, start + tile_size) for start in range(0, len(grayscale), tile_size)]
    tiles = [grayscale[rows, columns].ravel() for rows in spans for columns in spans]
    mean_bins = assign_bins(np.sum(tiles, axis=0, dtype=int))
    return np.array([mutual_info_score(assign_bins(tile.astype(int)), mean_bins) for tile in tiles])


def compute_hsi_cells(image, row_count, column_count, window_size):
    """Convert each pixel to HSI with the textbook formulas, and return each window's means."""
    r, g, b = (apply_median_filter(np.rint(plane).astype(float)) for plane in image)
    with np.errstate(invalid="ignore"):
        cosine = (r - g + r - b) / 2 / np.sqrt((r - g) ** 2 + (r - b) * (g - b))
        saturation = np.nan_to_num(255 * (1 - 3 * np.minimum(np.minimum(r, g), b) / (r + g + b)))
    hue = np.nan_to_num(np.exp(1j * np.arccos(cosine.clip(-1, 1)) * np.where(b > g, -1, 1)))
    intensity, cells = (r + g + b) / 3, np.empty((3, row_count, column_count))
    for row, column in np.ndindex(row_count, column_count):
        top, left = row * r.shape[0] // row_count, column * r.shape[1] // column_count
        window = np.s_[top : top + window_size, left : left + window_size]
        mean_hue = np.angle(hue[window].sum(), deg=True) % 360 / 2
        cells[:, row, column] = mean_hue, saturation[window].mean(), intensity[window].mean()
    return cells.astype(np.float32)


def compute_granger_query(image, block):
    """Return an image's normalized links, from M shifted copies (the paper's Section 4.2.1)."""
    windows, lag = block.windows, block.lag
    cells = compute_hsi_cells(image, windows.rows, windows.columns, windows.window)
    snake = np.hstack([cells[:, :: -1 if c % 2 else 1, c] for c in range(windows.columns)])
    bounds = np.array(list(block.ranges.values()))[..., None]
    series = ((bounds[:, ::2] <= snake) & (snake <= bounds[:, 1::2])).all(axis=1).astype(float)
    series -= series.mean(axis=1, keepdims=True)
    trials = [np.roll(series, shift * block.step, axis=1) for shift in range(block.shifts)]
    steps = np.hstack([np.lib.stride_tricks.sliding_window_view(t, lag + 1, 1) for t in trials])

    def compute_residual(target, sources):
        return OLS(steps[target, :, -1], np.hstack(steps[sources, :, :-1])).fit().ssr

    varying = [texture for texture, values in enumerate(series) if values.any()]
    links = np.zeros((len(series),) * 2)
    for target in varying:
        full_residual = compute_residual(target, varying)
        for source in set(varying) - {target}:
            restricted_residual = compute_residual(target, [*{*varying} - {source}])
            links[source, target] = np.log(restricted_residual / full_residual)
    return links[~np.eye(len(series), dtype=bool)] / (links.sum() or 1)
