"""The texture dictionary, which maps each cell's descriptor to one value per texture."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import U, input_array, kernel, output_array

_UNROLL = 13  # channels per pass: the compiler unrolls them, and keeps their weights in registers


@dataclass(frozen=True)
class TextureDictionary:
    """The fitted parameters of the causality block."""

    names: tuple[str, ...]
    textures: NDArray[np.float32]  # one row per texture: a learned component, or HSI ranges
    lag: int


def project_cells(cells: NDArray[np.float32], components: NDArray) -> NDArray[np.float32]:
    """Return each learned texture's response in each cell, with shape (texture, cell).

    `cells` has shape (channel, row, column). Each row of the float32 `components` has one weight
    per channel, followed by an offset.
    """
    series = np.empty((len(components), cells[0].size), np.float32)
    _project_cells(cells.reshape(len(cells), -1), components, series)
    return series


@kernel((input_array("float32", 2), input_array("float32", 2), output_array("float32", 2)))
def _project_cells(cells: NDArray, components: NDArray, series: NDArray) -> None:
    """The kernel of `project_cells`. It fills `series` (texture, cell)."""
    channel_count, cell_count = cells.shape
    # BLAS is slower at this size, and may start its own threads on the board.
    for texture in range(len(series)):
        for i in range(cell_count):
            series[texture, i] = components[texture, channel_count]
        for first in range(0, channel_count - _UNROLL + 1, _UNROLL):
            for i in range(cell_count):
                total = series[texture, i]
                for step in range(_UNROLL):
                    total += components[texture, U(first + step)] * cells[U(first + step), i]
                series[texture, i] = total
        for channel in range(channel_count - channel_count % _UNROLL, channel_count):
            for i in range(cell_count):
                series[texture, i] += components[texture, U(channel)] * cells[U(channel), i]
