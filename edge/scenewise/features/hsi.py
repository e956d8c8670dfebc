"""The scenery paper's descriptor: mean hue, saturation and intensity (HSI) in a grid of windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, input_array, kernel, output_array
from scenewise.common.config_parser import check_range
from scenewise.errors import ScenewiseError
from scenewise.imaging.resize import ResizedImage

# Per texture: the lower and upper bounds of hue (0 to 180), saturation and intensity (0 to 255).
HsiRanges = dict[str, tuple[float, float, float, float, float, float]]

PAPER_HSI_RANGES: HsiRanges = {  # the paper's Table 1
    "cloud": (0, 180, 0, 25, 61, 255),
    "sky": (93, 113, 25, 255, 61, 255),  # the paper swaps this row's two intensities
    "rock": (6, 24, 20, 255, 30, 190),
    "forest": (28, 102, 10, 255, 3, 229),
}


@dataclass(frozen=True)
class HsiWindows:
    """Extracts the mean HSI of `window` × `window` pixels at the top left of each grid cell."""

    rows: int = 32
    columns: int = 16
    window: int = 5

    def __post_init__(self) -> None:
        for key in ("rows", "columns", "window"):
            check_range(key, getattr(self, key), 1, 128)

    def __call__(self, image: ResizedImage) -> NDArray[np.float32]:
        planes = [cv2.convertScaleAbs(plane) for plane in image]
        return compute_window_means(planes, self.rows, self.columns, self.window)


def compute_window_means(
    planes: Sequence[NDArray], row_count: int, column_count: int, window_size: int
) -> NDArray[np.float32]:
    """Return each window's mean hue, saturation and intensity, as (3, row_count, column_count).

    `planes` are the uint8 red, green and blue planes. They are first median-filtered.
    """
    cells = np.empty((3, row_count, column_count), np.float32)
    denoised = np.array([cv2.medianBlur(plane, 3) for plane in planes])
    _compute_window_means(denoised, window_size, cells)
    return cells


def validate_ranges(ranges: HsiRanges, max_count: int) -> None:
    """Raise ScenewiseError unless there are 2 to `max_count` textures, each with valid bounds."""
    if not 2 <= len(ranges) <= max_count:
        raise ScenewiseError(
            f"`ranges` needs from 2 to {max_count} textures, but has {len(ranges)}."
        )
    for name, bounds in ranges.items():
        is_in_scale = min(bounds) >= 0 and max(bounds[:2]) <= 180 and max(bounds[2:]) <= 255
        if not is_in_scale or bounds[2] > bounds[3] or bounds[4] > bounds[5]:  # hue may wrap
            raise ScenewiseError(
                f"`ranges.{name}` is {list(bounds)}. Give the lower and then the upper bound of "
                "hue (0 to 180), of saturation and of intensity (0 to 255)."
            )


def match_ranges(cells: NDArray[np.float32], ranges: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (texture, cell), with 1 where the cell lies within the texture's ranges, and else 0.

    `cells` has shape (3, row, column), and `ranges` has shape (texture, 6). A hue range whose lower
    bound exceeds its upper bound wraps around at 180.
    """
    values, low, high = cells.reshape(3, -1), ranges[:, ::2, None], ranges[:, 1::2, None]
    is_above, is_below = values >= low, values <= high
    is_inside = np.where(low <= high, is_above & is_below, is_above | is_below)
    return np.asarray(is_inside.all(axis=1), np.float32)


@kernel((input_array("uint8", 3), INT, output_array("float32", 3)))
def _compute_window_means(image: NDArray, window_size: int, cells: NDArray) -> None:
    """The kernel of `compute_window_means`. It fills `cells` (3, row, column)."""
    # The sums are float64, so rounding them to float32 hides the order of addition. A mean that
    # lies exactly on the bound of a range is then inside the range on every processor.
    (_, row_count, column_count), (_, height, width) = cells.shape, image.shape
    for row in range(row_count):
        for column in range(column_count):
            top, left = row * height // row_count, column * width // column_count
            hue_cos = hue_sin = saturation = intensity = pixel_count = 0.0
            for y in range(top, min(top + window_size, height)):
                for x in range(left, min(left + window_size, width)):
                    r, g = np.float64(image[0, y, x]), np.float64(image[1, y, x])
                    b = np.float64(image[2, y, x])
                    # Hue is the angle of this vector. Summing unit vectors gives a circular mean.
                    chroma_x, chroma_y = r - (g + b) / 2, (g - b) * 0.75**0.5
                    chroma = math.sqrt(chroma_x * chroma_x + chroma_y * chroma_y)
                    if chroma > 0:
                        hue_cos += chroma_x / chroma
                        hue_sin += chroma_y / chroma
                        saturation += 1 - 3 * min(r, g, b) / (r + g + b)
                    intensity += (r + g + b) / 3
                    pixel_count += 1
            cells[0, row, column] = math.degrees(math.atan2(hue_sin, hue_cos)) % 360 / 2
            cells[1, row, column] = 255 * saturation / pixel_count
            cells[2, row, column] = intensity / pixel_count
