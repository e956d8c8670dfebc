"""The filter bank of our own methods: Laws energies and colors on a three-level image pyramid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, U, inline_kernel, input_array, kernel, output_array
from scenewise.imaging.resize import ResizedImage

CELL_SIZE = 8  # pixels; a cell is 8, 4 and 2 pixels wide on the three pyramid levels
MAX_INPUT_SIZE = 512
LEVEL_COUNT = 3
MASK_COUNT = 10  # the eight zero-sum 3×3 Laws masks and two diagonal edge masks
ENERGY_COUNT = LEVEL_COUNT * MASK_COUNT
# The index of the first channel of each group that follows the energies.
CONTRAST_CHANNEL = ENERGY_COUNT  # the mean of the log energies
COLOR_CHANNEL = ENERGY_COUNT + 1  # brightness, red − green, and yellow − blue
SLOPE_CHANNEL = ENERGY_COUNT + 4  # the normalized vertical gradient on each level
COLOR_ENERGY_CHANNEL = ENERGY_COUNT + 7  # the spot energy of each of the two opponent colors
CHANNEL_COUNT = ENERGY_COUNT + 9

_SPOT_X, _EDGE_Y, _SPOT_Y = 1, 2, 5  # mask indices, named by the direction in which the mask varies
_RESPONSE_COUNT = MASK_COUNT + 1  # the last is the signed response of _EDGE_Y
_PITCH = MAX_INPUT_SIZE + 16  # a constant, so the compiler can prove that the sums do not overlap
_ENERGY_FLOOR = np.float32(4)  # about the energy of sensor noise; stabilizes the logarithm in sky
_F = np.float32


@dataclass(frozen=True)
class FilterBankExtractor:
    """The descriptor extractor that applies `compute_cell_maps`, at full or half resolution."""

    half_size: bool = False

    def __call__(self, image: ResizedImage) -> NDArray[np.float32]:
        return compute_cell_maps(_halve_image(image) if self.half_size else image)


def _halve_image(image: ResizedImage) -> ResizedImage:
    """Return `image` downsampled to half its input size."""
    input_size = image.shape[1]
    halved = np.empty((3, input_size // 2, input_size // 2), np.float32)
    _halve_plane(image.ravel(), input_size, halved.ravel())
    return halved


def compute_cell_maps(image: ResizedImage) -> NDArray[np.float32]:
    """Return the descriptor of each CELL_SIZE × CELL_SIZE cell, as (CHANNEL_COUNT, row, column).

    Energies are logarithms minus their mean in the cell, and colors are ratios. So a change of
    exposure affects only the contrast and brightness channels.
    """
    grid_size = image.shape[1] // CELL_SIZE
    cells = np.empty((CHANNEL_COUNT, grid_size, grid_size), np.float32)
    _compute_cell_maps(image.reshape(3, -1), image.shape[1], cells.reshape(CHANNEL_COUNT, -1))
    return cells


@inline_kernel
def _apply_laws3(a: _F, b: _F, c: _F) -> tuple[_F, _F, _F]:
    """Return the level (1 2 1), edge (−1 0 1) and spot (−1 2 −1) responses of three neighbors."""
    return a + c + b + b, c - a, b + b - (a + c)


@inline_kernel
def _approximate_log(x: _F) -> _F:
    """Return ln(x) within 2e-4, for a positive x. Unlike `np.log`, it vectorizes."""
    bits = _F(x).view(np.int32)
    exponent = _F(np.int32(bits >> 23)) - _F(127)
    t = _F(np.int32(bits & 0x7FFFFF)) * _F(2**-23)  # the mantissa is 1 + t
    return exponent * _F(0.6931472) + t * (
        _F(0.9967964) + t * (_F(-0.4677126) + t * (_F(0.2197282) + t * _F(-0.0556648)))
    )


@kernel((input_array("float32", 1), INT, output_array("float32", 1)))
def _halve_plane(plane: NDArray, width: int, out: NDArray) -> None:
    """Average each 2×2 block of a flattened plane, or of several planes stacked vertically."""
    half_width = width // 2
    for y in range(len(plane) // (2 * width)):
        for x in range(half_width):
            upper, lower = U(2 * (y * width + x)), U(2 * (y * width + x) + width)
            total = plane[upper] + plane[upper + U(1)] + plane[lower] + plane[lower + U(1)]
            out[U(y * half_width + x)] = total * _F(0.25)


@inline_kernel
def _pad_plane(plane: NDArray, size: int) -> NDArray:
    """Return a flattened `size` × `size` plane with its border replicated by one pixel."""
    stride = size + 2
    padded = np.empty(stride * stride, np.float32)
    for y in range(stride):
        source, target = U(min(max(y - 1, 0), size - 1) * size), U(y * stride)
        for x in range(size):
            padded[target + U(x + 1)] = plane[source + U(x)]
        padded[target], padded[target + U(size + 1)] = plane[source], plane[source + U(size - 1)]
    return padded


@inline_kernel
def _filter_row(padded: NDArray, offset: U) -> tuple[_F, _F, _F]:
    """Return the horizontal level, edge and spot responses of the three pixels from `offset`."""
    return _apply_laws3(padded[offset], padded[offset + U(1)], padded[offset + U(2)])


@inline_kernel
def _combine_rows(upper: tuple, middle: tuple, lower: tuple) -> tuple:
    """Return one pixel's _RESPONSE_COUNT responses, from `_filter_row` on its three rows."""
    # Each name gives the vertical and then the horizontal vector: level, edge or spot.
    _, el, sl = _apply_laws3(upper[0], middle[0], lower[0])
    le, ee, se = _apply_laws3(upper[1], middle[1], lower[1])
    ls, es, ss = _apply_laws3(upper[2], middle[2], lower[2])
    laws = abs(le), abs(ls), abs(el), abs(ee), abs(es), abs(sl), abs(se), abs(ss)
    return laws + (abs(le + el), abs(le - el), el)  # noqa: RUF005 - Numba cannot unpack here


@inline_kernel
def _accumulate_two_rows(padded: NDArray, start: int, width: int, sums: NDArray) -> None:
    """Add the responses of two image rows to sums[response × _PITCH + x].

    `start` is the offset in `padded` of the row above the first of them.
    """
    stride = U(width + 2)
    for x in range(width):
        i = U(start + x)
        second, third = _filter_row(padded, i + stride), _filter_row(padded, i + stride + stride)
        upper = _combine_rows(_filter_row(padded, i), second, third)
        lower = _combine_rows(second, third, _filter_row(padded, i + stride + stride + stride))
        # Unrolled, because a loop over a tuple does not vectorize.
        sums[x] += upper[0] + lower[0]
        sums[x + _PITCH] += upper[1] + lower[1]
        sums[x + 2 * _PITCH] += upper[2] + lower[2]
        sums[x + 3 * _PITCH] += upper[3] + lower[3]
        sums[x + 4 * _PITCH] += upper[4] + lower[4]
        sums[x + 5 * _PITCH] += upper[5] + lower[5]
        sums[x + 6 * _PITCH] += upper[6] + lower[6]
        sums[x + 7 * _PITCH] += upper[7] + lower[7]
        sums[x + 8 * _PITCH] += upper[8] + lower[8]
        sums[x + 9 * _PITCH] += upper[9] + lower[9]
        sums[x + 10 * _PITCH] += upper[10] + lower[10]


@kernel((input_array("float32", 1), INT, INT, output_array("float32", 2)))
def _compute_energies(plane: NDArray, size: int, cell_size: int, out: NDArray) -> None:
    """Set out[response, cell] to each cell's mean response, in a flattened square plane.

    `cell_size` is 2, 4 or 8.
    """
    padded, grid_size = _pad_plane(plane, size), size // cell_size
    sums, pairs = np.empty(_RESPONSE_COUNT * _PITCH, np.float32), np.empty(_PITCH, np.float32)
    batch_size = MAX_INPUT_SIZE // size  # rows of cells, concatenated to make the loops long
    for first_row in range(0, grid_size, batch_size):
        row_count = min(batch_size, grid_size - first_row)
        sums[:] = 0
        for row in range(row_count):
            for y in range((first_row + row) * cell_size, (first_row + row + 1) * cell_size, 2):
                _accumulate_two_rows(padded, y * (size + 2), size, sums[row * size :])
        # Only constant strides vectorize, so each cell size has its own loop.
        cell_count, start = row_count * grid_size, U(first_row * grid_size)
        scale = _F(1 / (cell_size * cell_size))
        for mask in range(_RESPONSE_COUNT):
            for i in range(cell_count * cell_size // 2):
                pairs[i] = (sums[mask * _PITCH + 2 * i] + sums[mask * _PITCH + 2 * i + 1]) * scale
            if cell_size == 2:
                for i in range(cell_count):
                    out[mask, start + U(i)] = pairs[i]
            elif cell_size == 4:
                for i in range(cell_count):
                    out[mask, start + U(i)] = pairs[2 * i] + pairs[2 * i + 1]
            else:
                for i in range(cell_count):
                    left = pairs[4 * i] + pairs[4 * i + 1]
                    out[mask, start + U(i)] = left + pairs[4 * i + 2] + pairs[4 * i + 3]


@kernel((input_array("float32", 2), INT, output_array("float32", 2)))
def _compute_cell_maps(image: NDArray, size: int, cells: NDArray) -> None:
    """Fill `cells` (channel, cell) from `image` (color, pixel), which is `size` pixels square."""
    cell_count = cells.shape[1]
    red, green, blue = image[0], image[1], image[2]
    luma = np.empty(size * size, np.float32)
    for i in range(size * size):
        luma[i] = (red[i] + blue[i]) * _F(0.25) + green[i] * _F(0.5)

    responses = np.empty((_RESPONSE_COUNT, cell_count), np.float32)
    contrast = cells[CONTRAST_CHANNEL]
    contrast[:] = 0
    for level in range(LEVEL_COUNT):
        _compute_energies(luma, size >> level, CELL_SIZE >> level, responses)
        for mask in range(MASK_COUNT):
            energy, out = responses[mask], cells[level * MASK_COUNT + mask]
            for i in range(cell_count):
                out[i] = _approximate_log(energy[i] + _ENERGY_FLOOR)
                contrast[i] += out[i] * _F(1 / ENERGY_COUNT)
        for i in range(cell_count):
            magnitude = responses[_EDGE_Y, i] + _F(2) * _ENERGY_FLOOR
            cells[SLOPE_CHANNEL + level, i] = responses[MASK_COUNT, i] / magnitude
        next_level = np.empty(len(luma) // 4, np.float32)
        _halve_plane(luma, size >> level, next_level)
        luma = next_level  # after the last level, it has one value per cell
    for channel in range(ENERGY_COUNT):
        out = cells[channel]
        for i in range(cell_count):
            out[i] -= contrast[i]

    # Colors are measured at a quarter of the resolution, where a cell has 2 × 2 pixels.
    half, quarter = np.empty(16 * cell_count, np.float32), np.empty((3, 4 * cell_count), np.float32)
    for channel in range(3):
        _halve_plane(image[channel], size, half)
        _halve_plane(half, size // 2, quarter[channel])
    opponents = np.empty((2, 4 * cell_count), np.float32)
    for i in range(4 * cell_count):
        opponents[0, i] = quarter[0, i] - quarter[1, i]
        opponents[1, i] = (quarter[0, i] + quarter[1, i]) * _F(0.5) - quarter[2, i]
    for axis in range(2):
        _compute_energies(opponents[axis], size // 4, CELL_SIZE // 4, responses)
        color, energy = cells[COLOR_CHANNEL + 1 + axis], cells[COLOR_ENERGY_CHANNEL + axis]
        _halve_plane(opponents[axis], size // 4, color)
        for i in range(cell_count):
            spots = responses[_SPOT_X, i] + responses[_SPOT_Y, i]
            energy[i] = _approximate_log(spots + _F(2) * _ENERGY_FLOOR) - _F(0.5) * contrast[i]
            color[i] *= _F(3) / (luma[i] + _F(20))
    # These scales balance the channels' contributions to the principal components.
    for i in range(cell_count):
        cells[COLOR_CHANNEL, i] = luma[i] * _F(0.01)
        contrast[i] *= _F(0.7)
