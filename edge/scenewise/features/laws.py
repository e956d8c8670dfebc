"""The butterfly paper's descriptor: statistics of a grayscale image's response to each Laws mask.

The responses are integers that float32 represents exactly, so every processor assigns them to the
same histogram bins.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, input_array, kernel, output_array
from scenewise.imaging.grayscale import convert_to_grayscale
from scenewise.imaging.resize import ResizedImage

# The paper's Table 1, by length: level, edge and spot, and for length 5 also wave and ripple.
# The paper misprints the 2 in E5 as 3.
LAWS_VECTORS = {
    3: ((1, 2, 1), (-1, 0, 1), (-1, 2, -1)),
    5: (
        (1, 4, 6, 4, 1),
        (-1, -2, 0, 2, 1),
        (-1, 0, 2, 0, -1),
        (-1, 2, 0, -2, 1),
        (1, -4, 6, -4, 1),
    ),
    7: ((1, 6, 15, 20, 15, 6, 1), (-1, -4, -5, 0, 5, 4, 1), (-1, -2, 1, 4, 1, -2, -1)),
}
_TAP_COUNT = 7  # shorter vectors are padded with zeros, so that one unrolled loop serves all sizes
_BIN_COUNT = 256
_LANE_COUNT = 16  # rows are padded to a whole number of SIMD registers
_MATRIX = input_array("float32", 2)


@dataclass(frozen=True)
class LawsExtractor:
    """The descriptor extractor of the Laws block."""

    mask_sizes: tuple[int, ...]

    def __call__(self, image: ResizedImage) -> NDArray[np.float32]:
        grayscale = convert_to_grayscale(image)
        statistics = [compute_mask_statistics(grayscale, size) for size in self.mask_sizes]
        return np.concatenate(statistics).ravel()


def compute_mask_statistics(grayscale: NDArray[np.uint8], mask_size: int) -> NDArray[np.float32]:
    """Return the mean, standard deviation and entropy (bits) of each mask's energy, as (mask, 3).

    The energy is the absolute response, divided by the smallest power of two that keeps it below
    256. It is measured only where the whole mask fits the image, and the entropy is that of its
    integer part. With n vectors, mask a × n + b has vector a vertically and b horizontally.
    """
    vectors, scales = _build_filters(mask_size)
    statistics = np.empty((len(scales), 3), np.float32)
    _compute_mask_statistics(grayscale, vectors, scales, mask_size, statistics)
    return statistics


@cache
def _build_filters(mask_size: int) -> tuple[NDArray, NDArray]:
    """Return the Laws vectors, padded to _TAP_COUNT, and the scale of each mask's energy."""
    vectors = np.array(LAWS_VECTORS[mask_size], np.float32)
    gains = np.array([np.outer(a, b).clip(0).sum() for a in vectors for b in vectors], int)
    scales = np.array([0.5 ** int(gain - 1).bit_length() for gain in gains], np.float32)
    return np.pad(vectors, ((0, 0), (0, _TAP_COUNT - mask_size))), scales


@kernel(
    (input_array("uint8", 2), _MATRIX, input_array("float32", 1), INT, output_array("float32", 2))
)
def _compute_mask_statistics(
    grayscale: NDArray, vectors: NDArray, scales: NDArray, mask_size: int, statistics: NDArray
) -> None:
    """The kernel of `compute_mask_statistics`. It fills `statistics` (mask, 3)."""
    # The masks are separable, so each row is filtered vertically and then horizontally.
    input_size, vector_count, mask_count = len(grayscale), len(vectors), len(scales)
    valid_size = input_size - mask_size + 1
    width = (input_size + _LANE_COUNT - 1) // _LANE_COUNT * _LANE_COUNT
    rows = np.zeros((_TAP_COUNT + 1, width), np.float32)  # a ring buffer of the latest 8 rows
    vertical = np.zeros((vector_count, width + _TAP_COUNT), np.float32)
    is_valid = (np.arange(width) < valid_size).astype(np.float32)
    sums, squared_sums = np.zeros(mask_count), np.zeros(mask_count)
    # Padded, because rows whose length is a power of two would compete for the same cache lines.
    bins = np.empty((mask_count, width + _LANE_COUNT), np.int32)
    histograms = np.zeros((mask_count, _BIN_COUNT + _LANE_COUNT), np.int32)
    for y in range(1 - mask_size, valid_size):
        newest_row = rows[(y + mask_size - 1) % len(rows)]
        for x in range(input_size):
            newest_row[x] = grayscale[y + mask_size - 1, x]
        if y < 0:
            continue
        for i in range(vector_count):
            w0, w1, w2, w3, w4, w5, w6 = vectors[i]
            for x in range(width):
                top = w0 * rows[y & 7, x] + w1 * rows[(y + 1) & 7, x] + w2 * rows[(y + 2) & 7, x]
                mid = w3 * rows[(y + 3) & 7, x] + w4 * rows[(y + 4) & 7, x]
                vertical[i, x] = top + mid + w5 * rows[(y + 5) & 7, x] + w6 * rows[(y + 6) & 7, x]
        for mask in range(mask_count):
            i, scale = mask // vector_count, scales[mask]
            w0, w1, w2, w3, w4, w5, w6 = vectors[mask % vector_count]
            row_sum = row_squared_sum = np.float32(0)
            for x in range(width):
                left = w0 * vertical[i, x] + w1 * vertical[i, x + 1] + w2 * vertical[i, x + 2]
                right = w4 * vertical[i, x + 4] + w5 * vertical[i, x + 5] + w6 * vertical[i, x + 6]
                energy = abs(left + w3 * vertical[i, x + 3] + right) * scale * is_valid[x]
                row_sum += energy
                row_squared_sum += energy * energy
                bins[mask, x] = np.int32(energy)
            sums[mask] += row_sum
            squared_sums[mask] += row_squared_sum
        # Adjacent pixels often share a bin, and consecutive increments of one bin would stall the
        # processor. So the inner loop runs over the masks.
        for x in range(valid_size):
            for mask in range(mask_count):
                histograms[mask, np.uint32(bins[mask, x])] += 1
    for mask in range(mask_count):
        mean, entropy = sums[mask] / valid_size**2, 0.0
        for count in histograms[mask]:
            if count:
                entropy -= count / valid_size**2 * np.log2(count / valid_size**2)
        statistics[mask, 0] = mean
        statistics[mask, 1] = np.sqrt(max(squared_sums[mask] / valid_size**2 - mean**2, 0))
        statistics[mask, 2] = entropy
