"""The filter bank, and the pooling and projection of its cell maps, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import correlate

from scenewise.features.dictionary import project_cells
from scenewise.features.filter_bank import MAX_INPUT_SIZE, FilterBankExtractor, compute_cell_maps
from scenewise.features.pooling import pool_cells

LEVEL_EDGE_SPOT = np.array([[1, 2, 1], [-1, 0, 1], [-1, 2, -1]])
LAWS = [np.outer(column, row) for column in LEVEL_EDGE_SPOT for row in LEVEL_EDGE_SPOT]
MASKS = [*LAWS[1:], LAWS[1] + LAWS[3], LAWS[1] - LAWS[3]]


def average_blocks(plane, size):
    return plane.reshape(len(plane) // size, size, -1, size).mean(axis=(1, 3))


def apply_mask(plane, mask):
    return correlate(plane, mask, mode="nearest")


def compute_reference_maps(image):
    red, green, blue = image.astype(np.float64)
    luma = (red + 2 * green + blue) / 4
    energies, slopes = [], []
    for scale in (1, 2, 4):
        plane, cell_size = average_blocks(luma, scale), 8 // scale
        for mask in MASKS:
            energies.append(np.log(average_blocks(abs(apply_mask(plane, mask)), cell_size) + 4))
        edge = apply_mask(plane, LAWS[3])
        slopes.append(average_blocks(edge, cell_size) / (average_blocks(abs(edge), cell_size) + 8))
    contrast, brightness = np.mean(energies, axis=0), average_blocks(luma, 8)
    colors, color_energies = [], []
    for opponent in (average_blocks(red - green, 4), average_blocks((red + green) / 2 - blue, 4)):
        colors.append(3 * average_blocks(opponent, 2) / (brightness + 20))
        spots = abs(apply_mask(opponent, LAWS[2])) + abs(apply_mask(opponent, LAWS[6]))
        color_energies.append(np.log(average_blocks(spots, 2) + 8) - contrast / 2)
    other_channels = [0.7 * contrast, brightness / 100, *colors, *slopes, *color_energies]
    return np.array([*(energies - contrast), *other_channels])


def generate_image(size):
    rng = np.random.default_rng(0)
    return (rng.uniform(0, 255, (3, size, size)) * rng.random((size, 1))).astype(np.float32)


@pytest.mark.parametrize("size", [32, 40, 80, 128, MAX_INPUT_SIZE])
def test_cell_maps_match_reference(size):
    image = generate_image(size)
    assert_allclose(compute_cell_maps(image), compute_reference_maps(image), atol=1e-3)


@pytest.mark.parametrize("size", [64, 144, 160])
def test_half_size_extractor_averages_2x2_blocks_first(size):
    image = generate_image(size)
    expected = compute_reference_maps(np.array([average_blocks(plane, 2) for plane in image]))
    assert_allclose(FilterBankExtractor(half_size=True)(image), expected, atol=1e-3)


@pytest.mark.parametrize("intensity", [0, 255])
def test_cell_maps_of_uniform_image_match_reference(intensity):
    image = np.full((3, 32, 32), intensity, np.float32)
    assert_allclose(compute_cell_maps(image), compute_reference_maps(image), atol=1e-3)


@pytest.mark.parametrize("band_edges", [(0, 10), (0, 3, 6, 10), (0, 2, 5, 7, 10), range(11)])
def test_band_means_match_reference(band_edges):
    cells = np.random.default_rng(0).standard_normal((5, 10, 7), np.float32)
    expected = [band.mean(axis=(1, 2)) for band in np.split(cells, band_edges[1:-1], axis=1)]
    assert_allclose(pool_cells(cells, len(band_edges) - 1, False), np.ravel(expected), atol=1e-6)


@pytest.mark.parametrize("grid_shape", [(4, 4), (5, 7), (10, 10), (16, 16)])
def test_layout_statistics_match_reference(grid_shape):
    cells = np.random.default_rng(0).standard_normal((5, *grid_shape), np.float32)
    margin, axes = grid_shape[1] // 4, (1, 2)
    halves = np.split(cells, [grid_shape[0] // 2], axis=1)
    expected = [
        cells.mean(axes),
        *(half[..., margin:-margin].mean(axes) - half.mean(axes) for half in halves),
        *(cells.mean(axis).std(1) for axis in (2, 1)),
        cells.min(axes),
        cells.max(axes),
    ]
    assert_allclose(pool_cells(cells, 1, True), np.ravel(expected), atol=1e-6)


@pytest.mark.parametrize("channel_count", [1, 3, 4, 6, 39])
@pytest.mark.parametrize("texture_count", [1, 2, 7, 16])
def test_projection_matches_matrix_product(channel_count, texture_count):
    rng = np.random.default_rng(channel_count)
    cells = rng.standard_normal((channel_count, 5, 7), np.float32)
    components = rng.standard_normal((texture_count, channel_count + 1), np.float32)
    expected = components[:, :-1] @ cells.reshape(channel_count, -1) + components[:, -1:]
    assert_allclose(project_cells(cells, components), expected, atol=1e-4)
