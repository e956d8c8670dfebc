"""Converts a resized image to 8-bit grayscale, with identical results on every processor."""

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import input_array, kernel, output_array
from scenewise.imaging.resize import ResizedImage


def convert_to_grayscale(image: ResizedImage) -> NDArray[np.uint8]:
    """Return the rounded BT.601 luma of `image`, with shape (input_size, input_size)."""
    grayscale = np.empty(image.shape[1:], np.uint8)
    _compute_luma(image.reshape(3, -1), grayscale.reshape(-1))
    return grayscale


@kernel((input_array("float32", 2), output_array("uint8", 1)))
def _compute_luma(rgb: NDArray, output: NDArray) -> None:
    """Write the rounded BT.601 luma of `rgb` (3, pixel) to `output` (pixel,)."""
    # A resized sample has 16 significant bits and a weight has 8, so the sums are exact in float32.
    for i in range(len(output)):
        red, green, blue = rgb[0, i], rgb[1, i], rgb[2, i]
        luma = np.float32(77) * red + np.float32(150) * green + np.float32(29) * blue
        output[i] = (np.int32(luma) + 128) >> 8
