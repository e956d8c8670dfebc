from itertools import product

import numpy as np
import pytest

from scenewise.features.patches import pack_patches


@pytest.mark.parametrize("size", [32, 36, 128, 132])
def test_patches_match_reference(size):
    image = np.random.default_rng(size).integers(0, 255 * 256 + 1, (3, size, size)) / 256
    image[:, 0, :4] = 0, 0.5, 254.5, 255
    expected = np.empty((1, size // 4, size // 4, 48), np.uint8)
    for row, column in product(range(size // 4), repeat=2):
        patch = image[:, 4 * row : 4 * row + 4, 4 * column : 4 * column + 4]
        expected[0, row, column] = np.floor(patch + 0.5).ravel()
    np.testing.assert_array_equal(pack_patches(image.astype(np.float32)), expected, strict=True)
