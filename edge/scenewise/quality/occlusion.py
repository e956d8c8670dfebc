"""Detects black, white and covered images, and computes the thumbnail for freeze detection.

An image with any structure has no fault, however dark or pale, so dusk and fog pass. An image
without structure has a fault unless it resembles open sky. Intensities run from 0 to 255. The
limits were set on real images and on the simulated covers of tests/support/lenses.py.
"""

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import U, inline_kernel, input_array, kernel, output_array
from scenewise.decision.results import ImageFault
from scenewise.imaging.resize import ResizedImage

GRID_SIZE = 16  # patches along each side
PATCH_COUNT = GRID_SIZE * GRID_SIZE
THUMBNAIL_LENGTH = 3 * PATCH_COUNT

BLACK_INTENSITY, WHITE_INTENSITY = 6.0, 248.0  # if no patch is brighter, or darker, it is clipped
MIN_LIT_INTENSITY = 50.0  # open sky is brighter than this
# Three measures show structure. Each limit is a constant plus a fraction of the intensity range,
# since smooth shading such as a vignette raises all three.
MIN_CURVATURE, CURVATURE_PER_RANGE = 1.1, 0.012  # JPEG blocks on a plain surface give less
MIN_RESIDUAL, RESIDUAL_PER_RANGE = 0.55, 0.02  # what remains of a faint scene without its shading
MIN_OUTLIER, OUTLIER_PER_RANGE = 1.6, 0.012  # as from lamps and road lines in fog
OUTLIER_PATCH_COUNT = 3  # so that a hot pixel or a speck of dust is not structure
MIN_DETAIL = 10.0  # between adjacent pixels: a textured surface such as grass, in good light
MAX_DEFOCUS_RATIO = 0.55  # curvature over residual; only a lens far out of focus gives less
# Blue minus red, relative to the brightest patch:
FINGER_BLUENESS, PALE_SKY_BLUENESS, DEEP_SKY_BLUENESS = -1.0, 0.1, 0.3
MIN_SKY_GRADIENT = 0.5  # real sky is never as uniform as a decoder's blank frame

# (THUMBNAIL_LENGTH,) gray intensities: each patch's mean, then its corner pixel, then its center.
Thumbnail = NDArray[np.float32]


def detect_image_fault(image: ResizedImage) -> tuple[ImageFault | None, Thumbnail]:
    """Return the image's fault ("black", "white", "covered" or None) and its thumbnail."""
    patches, thumbnail = np.empty((GRID_SIZE, GRID_SIZE)), np.empty(THUMBNAIL_LENGTH, np.float32)
    darkest, brightest, curvature, blueness, detail = _measure_patches(image, patches, thumbnail)
    if brightest < BLACK_INTENSITY:
        return "black", thumbnail
    if darkest > WHITE_INTENSITY:
        return "white", thumbnail
    intensity_range, is_lit = brightest - darkest, brightest > MIN_LIT_INTENSITY
    noise = detail * GRID_SIZE / image.shape[1]  # an upper bound on sensor noise in a patch's mean
    if curvature > MIN_CURVATURE + CURVATURE_PER_RANGE * intensity_range + 2 * noise:
        return None, thumbnail

    linear, quadratic, residual = fit_shading(patches)
    blueness /= brightest
    if is_lit and blueness < FINGER_BLUENESS:
        return "covered", thumbnail
    is_defocused = residual > 2 * MIN_RESIDUAL and curvature - noise < MAX_DEFOCUS_RATIO * residual
    if not (is_lit and is_defocused and blueness < DEEP_SKY_BLUENESS):
        is_faint = residual > MIN_RESIDUAL + RESIDUAL_PER_RANGE * intensity_range + 0.6 * noise
        # Sky brightens towards one side, whereas light through a cover fades towards every side.
        is_sky = linear > MIN_SKY_GRADIENT and (
            blueness > PALE_SKY_BLUENESS or linear > 3 * quadratic
        )
        if is_faint or (is_lit and (is_sky or detail > MIN_DETAIL)):
            return None, thumbnail
    if brightest < MIN_LIT_INTENSITY / 2:
        return "black", thumbnail
    outlier_limit = MIN_OUTLIER + OUTLIER_PER_RANGE * intensity_range + noise
    return (None if _measure_outliers(patches) > outlier_limit else "covered"), thumbnail


def _build_polynomial_basis(degree: int) -> NDArray:
    """Return orthonormal 2-D polynomials up to `degree` as (term, patch), lowest degree first."""
    y, x = np.indices((GRID_SIZE, GRID_SIZE), float).reshape(2, -1) / (GRID_SIZE - 1) - 0.5
    terms = [x ** (total - j) * y**j for total in range(degree + 1) for j in range(total + 1)]
    return np.ascontiguousarray(np.linalg.qr(np.column_stack(terms))[0].T)


_QUADRATIC_BASIS = _build_polynomial_basis(2)
_SMOOTH_BASIS = _build_polynomial_basis(6)  # fits any vignette, or a scene far out of focus


def fit_shading(patches: NDArray) -> tuple[float, float, float]:
    """Fit a quadratic surface to the PATCH_COUNT patch means.

    Return the standard deviations of its linear part, its quadratic part and the residual.
    """
    means = patches.ravel()
    powers = ((_QUADRATIC_BASIS @ means) ** 2 / means.size).tolist()
    residual_power = max(float(means @ means) / means.size - sum(powers), 0)
    return sum(powers[1:3]) ** 0.5, sum(powers[3:]) ** 0.5, residual_power**0.5


def _measure_outliers(patches: NDArray) -> float:
    """Return the OUTLIER_PATCH_COUNT-th largest deviation of a patch from a smooth surface."""
    means = patches.ravel()
    deviations = np.abs(means - (_SMOOTH_BASIS @ means) @ _SMOOTH_BASIS)
    deviations.partition(-OUTLIER_PATCH_COUNT)
    return float(deviations[-OUTLIER_PATCH_COUNT])


@inline_kernel
def _read_gray(image: NDArray, row: int, column: int) -> float:
    y, x = U(row), U(column)
    return (image[0, y, x] + image[1, y, x] + image[2, y, x]) * np.float32(1 / 3)


@kernel((input_array("float32", 3), output_array("float64", 2), output_array("float32", 1)))
def _measure_patches(
    image: NDArray, patches: NDArray, thumbnail: NDArray
) -> tuple[float, float, float, float, float]:
    """Fill `patches` (GRID_SIZE, GRID_SIZE) with mean gray intensities, and fill `thumbnail`.

    Return the darkest and brightest patch, the RMS second difference between patches, the mean of
    blue minus red, and the mean absolute difference between adjacent pixels.
    """
    size = image.shape[1]
    column_sums = np.empty(size, np.float32)
    blueness = detail = np.float32(0)
    for row in range(GRID_SIZE):
        top, bottom = row * size // GRID_SIZE, (row + 1) * size // GRID_SIZE
        for x in range(size):
            column_sums[x] = 0
        for y in range(top, bottom):
            for x in range(size):
                column_sums[x] += image[0, y, x] + image[1, y, x] + image[2, y, x]
        for x in range(size - 1):  # one pixel row for each row of patches is enough for these
            blueness += image[2, top, x] - image[0, top, x]
            detail += abs(image[1, top, x + 1] - image[1, top, x])
        for column in range(GRID_SIZE):
            left, right = column * size // GRID_SIZE, (column + 1) * size // GRID_SIZE
            total = np.float32(0)
            for x in range(left, right):
                total += column_sums[U(x)]
            patches[row, column] = total / (3 * (bottom - top) * (right - left))
            patch = U(row * GRID_SIZE + column)
            thumbnail[patch] = patches[row, column]
            thumbnail[U(PATCH_COUNT) + patch] = _read_gray(image, top, left)
            center = _read_gray(image, (top + bottom) >> 1, (left + right) >> 1)
            thumbnail[U(2 * PATCH_COUNT) + patch] = center
    squares = 0.0
    darkest = brightest = patches[0, 0]
    for i in range(GRID_SIZE):
        for j in range(GRID_SIZE - 2):
            squares += (patches[i, j] - 2 * patches[i, j + 1] + patches[i, j + 2]) ** 2
            squares += (patches[j, i] - 2 * patches[j + 1, i] + patches[j + 2, i]) ** 2
        for j in range(GRID_SIZE):
            darkest, brightest = min(darkest, patches[i, j]), max(brightest, patches[i, j])
    curvature = np.sqrt(squares / (2 * GRID_SIZE * (GRID_SIZE - 2)))
    sample_count = GRID_SIZE * (size - 1)
    return darkest, brightest, curvature, blueness / sample_count, detail / sample_count
