"""The three papers' descriptors, against reference implementations."""

import numpy as np
import pytest

from scenewise.features.dictionary import TextureDictionary
from scenewise.features.hsi import PAPER_HSI_RANGES, HsiWindows, match_ranges
from scenewise.features.laws import compute_mask_statistics
from scenewise.features.mutual_information import compute_tile_information, remove_background
from scenewise.imaging.frame import Frame
from scenewise.imaging.grayscale import convert_to_grayscale
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.recipe import load_recipe
from tests.support import paper_references as reference

RANGES = np.array(list(PAPER_HSI_RANGES.values()), np.float32)


def generate_image(seed, size):
    pixels = np.random.default_rng(seed).integers(0, 256, (size // 3, size // 2, 3), np.uint8)
    return resize_frame(Frame(pixels), View(), size)


def test_grayscale_conversion_matches_reference():
    image = generate_image(0, 128)
    assert np.array_equal(convert_to_grayscale(image), reference.convert_to_grayscale(image))


@pytest.mark.parametrize("mask_size", [3, 5, 7])
@pytest.mark.parametrize(("size", "intensity_step"), [(32, 1), (100, 1), (36, 255)])
def test_laws_statistics_match_reference(mask_size, size, intensity_step):
    rng = np.random.default_rng(size)
    grayscale = rng.integers(0, 255 // intensity_step + 1, (size, size), np.uint8) * intensity_step
    expected = reference.compute_laws_statistics(grayscale, mask_size)
    assert compute_mask_statistics(grayscale, mask_size) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mask_size", [3, 5, 7])
@pytest.mark.parametrize("intensity", [0, 201, 255])
def test_flat_image_has_only_level_energy(mask_size, intensity):
    grayscale = np.full((256, 256), intensity, np.uint8)
    level_mean, *other_statistics = compute_mask_statistics(grayscale, mask_size).ravel()
    assert level_mean == intensity
    assert not any(other_statistics)


@pytest.mark.parametrize(
    ("size", "tile_size", "bin_count"),
    [(40, 5, 256), (40, 5, 8), (16, 2, 2), (40, 20, 256), (32, 4, 7)],
)
def test_tile_information_matches_scikit_learn(size, tile_size, bin_count):
    grayscale = convert_to_grayscale(generate_image(bin_count, 40))[:size, :size].copy()
    grayscale[: size // 2, : size // 2] = 7
    actual = compute_tile_information(grayscale, tile_size, bin_count)
    expected = reference.compute_tile_information(grayscale, tile_size, bin_count)
    assert actual == pytest.approx(expected, abs=1e-6)
    assert actual[0] == 0


@pytest.mark.parametrize(("background", "foreground"), [(230, 60), (20, 160)])
def test_light_or_dark_background_is_removed(background, foreground):
    is_foreground = np.hypot(*np.mgrid[-50:50, -50:50]) < 45
    noise = np.random.default_rng(0).integers(-15, 16, is_foreground.shape)
    grayscale = (np.where(is_foreground, foreground, background) + noise).astype(np.uint8)
    assert np.array_equal(remove_background(grayscale), grayscale * is_foreground)


@pytest.mark.slow
def test_mutual_information_recipe_gives_the_papers_400_values():
    recipe = load_recipe("mutual-information")
    block = recipe.blocks.mutual_information
    image = resize_frame(Frame(draw_landscape("field", 0)), View(), recipe.side)
    denoised = reference.apply_median_filter(reference.convert_to_grayscale(image))
    foreground = reference.remove_background(denoised)
    expected = reference.compute_tile_information(foreground, block.tile, block.bins)
    assert expected.shape == (400,)
    assert block.create_extractor({})(image) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("windows", [(8, 4, 3), (7, 9, 1), (16, 5, 10)])
def test_hsi_windows_match_textbook_conversion(windows):
    image = generate_image(1, 48)
    actual, expected = HsiWindows(*windows)(image), reference.compute_hsi_cells(image, *windows)
    assert actual[1:] == pytest.approx(expected[1:], abs=1e-3)
    assert (actual[0] - expected[0] + 90) % 180 == pytest.approx(90, abs=1e-3)  # hue is circular


@pytest.mark.parametrize(
    ("color", "texture"),
    [
        ((235, 235, 240), "cloud"),
        ((61, 61, 61), "cloud"),  # exactly on the bound of its range
        ((90, 150, 230), "sky"),
        ((140, 110, 80), "rock"),
        ((40, 100, 30), "forest"),
    ],
)
def test_paper_ranges_match_typical_colors(color, texture):
    image = np.tile(np.float32(color)[:, None, None], (1, 32, 32))
    series = match_ranges(HsiWindows(2, 2, 7)(image), RANGES)
    assert series.tolist() == [[name == texture] * 4 for name in PAPER_HSI_RANGES]


def test_hue_range_wraps_around():
    cells = np.float32([[[175, 5, 90]], [[100] * 3], [[100] * 3]])
    assert match_ranges(cells, np.float32([[170, 10, 0, 255, 0, 255]])).tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("has_blue", [True, False])
def test_granger_features_match_statsmodels_on_shifted_copies(has_blue):
    image = generate_image(2, 256)
    if not has_blue:
        image[2] = 0  # no cell is sky, so that series is constant
    block = load_recipe("granger").blocks.causality
    dictionary = TextureDictionary(tuple(PAPER_HSI_RANGES), RANGES, block.lag)
    actual = block.compute_features(block.create_extractor({})(image), dictionary)
    assert actual.sum() == pytest.approx(1)
    assert actual == pytest.approx(reference.compute_granger_query(image, block), abs=1e-5)
