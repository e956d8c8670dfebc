"""Packs an image into the input layout of our int8 network: uint8 patches, channels last."""

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import U, input_array, kernel, output_array
from scenewise.imaging.resize import ResizedImage

PATCH_SIZE = 4  # pixels, so one row of one channel of a patch is a 32-bit word
_WORDS_PER_PATCH = 3 * PATCH_SIZE


def pack_patches(image: ResizedImage) -> NDArray[np.uint8]:
    """Return the rounded pixels with shape (1, input_size / 4, input_size / 4, 48).

    The last axis runs over color, then row, then column within the patch.
    """
    grid_size = image.shape[1] // PATCH_SIZE
    patches = np.empty((1, grid_size, grid_size, 3 * PATCH_SIZE**2), np.uint8)
    _pack_patches(image, patches)
    return patches


@kernel((input_array("float32", 3), output_array("uint8", 4)))
def _pack_patches(image: NDArray, patches: NDArray) -> None:
    """The kernel of `pack_patches`. It fills `patches`."""
    input_size = image.shape[1]
    grid_size, strip_length = input_size // PATCH_SIZE, PATCH_SIZE * input_size
    pixels, output = image.reshape(3, -1), patches.reshape(-1).view(np.uint32)
    strips = np.empty(3 * strip_length, np.uint8)  # one row of patches, in the image's layout
    words = strips.view(np.uint32)
    for row in range(grid_size):
        for channel in range(3):
            source, target = U(row * strip_length), U(channel * strip_length)
            for index in range(strip_length):
                rounded = np.int32(pixels[channel, source + U(index)] + np.float32(0.5))
                strips[target + U(index)] = np.uint8(rounded)
        for column in range(grid_size):
            start = U((row * grid_size + column) * _WORDS_PER_PATCH)
            for word in range(_WORDS_PER_PATCH):
                output[start + U(word)] = words[U(word * grid_size + column)]
