"""The leaf paper's descriptor: each tile's mutual information with the mean tile.

Pixels stay integers until they are binned, so every processor assigns them to the same bins.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, inline_kernel, input_array, kernel, output_array
from scenewise.imaging.grayscale import convert_to_grayscale
from scenewise.imaging.resize import ResizedImage


@dataclass(frozen=True)
class MutualInformationExtractor:
    """The descriptor extractor of the mutual information block."""

    tile_size: int
    bin_count: int
    removes_background: bool

    def __call__(self, image: ResizedImage) -> NDArray[np.float32]:
        grayscale = cv2.medianBlur(convert_to_grayscale(image), 3)
        foreground = remove_background(grayscale) if self.removes_background else grayscale
        return compute_tile_information(foreground, self.tile_size, self.bin_count)


def remove_background(grayscale: NDArray) -> NDArray:
    """Return the image with its background set to zero.

    The background is the side of Otsu's threshold on which most of the border's pixels lie.
    """
    is_light = cv2.threshold(grayscale, 0, 1, cv2.THRESH_OTSU)[1]
    border = np.concatenate([is_light[0], is_light[-1], is_light[:, 0], is_light[:, -1]])
    return grayscale * (is_light != (2 * np.count_nonzero(border) > len(border)))


def compute_tile_information(grayscale: NDArray, tile_size: int, bin_count: int) -> NDArray:
    """Return each tile's mutual information with the mean tile (the paper's Equation 4).

    The result is float32, in nats, with the tiles in row-major order. Each tile's histogram spans
    that tile's range of intensities.
    """
    grid_size = len(grayscale) // tile_size
    tiles = grayscale.reshape(grid_size, tile_size, grid_size, tile_size).swapaxes(1, 2)
    out = np.empty(grid_size**2, np.float32)
    _compute_tile_information(np.ascontiguousarray(tiles.reshape(len(out), -1)), bin_count, out)
    return out


@inline_kernel
def _assign_bins(values: NDArray, bin_count: int, out: NDArray) -> None:
    """Set `out` to each value's index among equal bins that span the range of `values`."""
    low = high = np.int64(values[0])
    for value in values:
        low, high = min(low, np.int64(value)), max(high, np.int64(value))
    for i in range(len(values)):
        out[i] = np.uint32((values[i] - low) * bin_count) // np.uint32(high - low + 1)


@kernel((input_array("uint8", 2), INT, output_array("float32", 1)))
def _compute_tile_information(tiles: NDArray, bin_count: int, out: NDArray) -> None:
    """The kernel of `compute_tile_information`. It writes one value per tile to `out`."""
    # With N pixels, and S(h) = Σ n ln n over the counts n of a histogram h,
    # N × information = N ln N − S(mean tile) − S(tile) + S(joint).
    pixel_count = tiles.shape[1]
    counts = np.arange(pixel_count + 1)
    n_log_n = counts * np.log(np.maximum(counts, 1))
    increments = n_log_n[1:] - n_log_n[:-1]  # the change in S when a count goes from n to n + 1
    tile_sum = np.zeros(pixel_count, np.int64)
    for tile in tiles:
        for i in range(pixel_count):
            tile_sum[i] += tile[i]
    mean_bins, tile_bins = np.empty(pixel_count, np.uint64), np.empty(pixel_count, np.uint64)
    _assign_bins(tile_sum, bin_count, mean_bins)
    marginal, joint = np.zeros(bin_count, np.uint16), np.empty((bin_count, bin_count), np.uint16)
    shared_terms = n_log_n[pixel_count]
    for mean_bin in mean_bins:
        shared_terms -= increments[marginal[mean_bin]]
        marginal[mean_bin] += 1
    for tile_index in range(len(tiles)):
        _assign_bins(tiles[tile_index], bin_count, tile_bins)
        for i in range(pixel_count):  # clear only the bins that this tile uses
            marginal[tile_bins[i]] = joint[tile_bins[i], mean_bins[i]] = 0
        total = shared_terms
        for i in range(pixel_count):
            tile_bin, mean_bin = tile_bins[i], mean_bins[i]
            total += increments[joint[tile_bin, mean_bin]] - increments[marginal[tile_bin]]
            joint[tile_bin, mean_bin] += 1
            marginal[tile_bin] += 1
        out[tile_index] = total / pixel_count if total > 1e-9 else 0  # exactly 0 for a flat tile
