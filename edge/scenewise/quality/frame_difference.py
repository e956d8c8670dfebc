"""Measures how a thumbnail differs from the recent ones. Intensities run from 0 to 255."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, U, inline_kernel, input_array, kernel, output_array
from scenewise.quality.occlusion import GRID_SIZE, PATCH_COUNT, THUMBNAIL_LENGTH, Thumbnail

HISTORY_LENGTH = 16  # thumbnails: twice the longest detected loop, since frames get dropped
DUPLICATE_FRACTION = 0.05  # with fewer pixels changed, a thumbnail replaces its match in history
DRIFT_INTENSITY = 0.75  # the change in a patch that a static scene's own flicker causes
MOTION_INTENSITY = 10.0  # a change in a patch that is larger than any encoder's error
# The profile is a running mean of the distance to the stored thumbnails, by their age.
PROFILE_WEIGHT = 0.12  # of each new thumbnail
LOOP_DIP_RATIO = 0.85  # a loop makes the profile fall to this fraction of its earlier peak
MAX_PEAK_RATIO = 1.6  # periodic motion dips too, so the peak is capped at this multiple of age 0


class FrameDifference(NamedTuple):
    """Each of the first three is the minimum over the thumbnails that were compared."""

    changed_fraction: float  # of the sampled pixels that differ at all
    drifted_fraction: float  # of the patches that drifted from the older half of the history
    moved_row_count: int  # rows with a patch that moved from that half, and from the reference
    is_looping: bool  # older thumbnails are consistently nearer than newer ones


class ThumbnailHistory:
    """One camera's last HISTORY_LENGTH distinct thumbnails."""

    def __init__(self) -> None:
        self._thumbnails = np.zeros((HISTORY_LENGTH, THUMBNAIL_LENGTH), np.float32)
        self._rows_by_age = np.arange(HISTORY_LENGTH)  # indices into `_thumbnails`, newest first
        self._profile = np.ones(HISTORY_LENGTH)
        self._count = 0

    def add(self, thumbnail: Thumbnail, reference: Thumbnail) -> FrameDifference:
        """Store `thumbnail`, and return how it differs from the history and from `reference`."""
        state = self._thumbnails, self._rows_by_age, self._count, self._profile
        self._count, *difference = _compare_and_store(thumbnail, reference, *state)
        return FrameDifference(*difference)

    @staticmethod
    def count_moved_rows(first: Thumbnail, second: Thumbnail) -> int:
        """Return the number of rows in which a patch differs by more than MOTION_INTENSITY."""
        is_moved = abs(first - second)[:PATCH_COUNT] > MOTION_INTENSITY
        return int(is_moved.reshape(GRID_SIZE, GRID_SIZE).any(axis=1).sum())


@inline_kernel
def _compare_pixels(first: NDArray, second: NDArray) -> tuple[float, float]:
    """Return the fraction of two thumbnails' sampled pixels that differ, and their L2 distance."""
    changed_count = squares = np.float32(0)
    for i in range(PATCH_COUNT, THUMBNAIL_LENGTH):
        difference = first[U(i)] - second[U(i)]
        changed_count += np.float32(difference != 0)
        squares += difference * difference
    return float(changed_count) / (THUMBNAIL_LENGTH - PATCH_COUNT), np.sqrt(squares)


@inline_kernel
def _compare_patches(first: NDArray, second: NDArray) -> tuple[float, int]:
    """Return the fraction of patches that drifted, and the number of rows in which any moved."""
    drifted_count = moved_row_count = 0
    for row in range(GRID_SIZE):
        is_moved = False
        for i in range(row * GRID_SIZE, (row + 1) * GRID_SIZE):
            difference = abs(first[U(i)] - second[U(i)])
            drifted_count += difference > np.float32(DRIFT_INTENSITY)
            is_moved |= difference > np.float32(MOTION_INTENSITY)
        moved_row_count += is_moved
    return drifted_count / PATCH_COUNT, moved_row_count


@inline_kernel
def _has_loop_dip(profile: NDArray) -> bool:
    """Return whether the distance falls again with age, which means that old frames recur."""
    peak = 0.0
    for distance in profile:
        peak = min(max(peak, distance), MAX_PEAK_RATIO * profile[0])
        if distance < LOOP_DIP_RATIO * peak:
            return True
    return False


_THUMBNAIL = input_array("float32", 1)
_STATE = output_array("float32", 2), output_array("int64", 1), INT, output_array("float64", 1)


@kernel((_THUMBNAIL, _THUMBNAIL, *_STATE))
def _compare_and_store(
    thumbnail: NDArray,
    reference: NDArray,
    history: NDArray,
    rows_by_age: NDArray,
    count: int,
    profile: NDArray,
) -> tuple[int, float, float, int, bool]:
    """Update a `ThumbnailHistory`'s arrays. Return its new count, then a `FrameDifference`."""
    min_changed, min_drifted, replaced_age = 1.0, 1.0, 0
    _, min_moved = _compare_patches(thumbnail, reference)
    distances, max_distance = np.empty(HISTORY_LENGTH), 0.0
    for age in range(count):
        stored = history[U(rows_by_age[age])]
        changed, distance = _compare_pixels(thumbnail, stored)
        distances[age], max_distance = distance, max(max_distance, distance)
        if changed < min_changed:
            min_changed, replaced_age = changed, age
        if age >= min(count - 1, HISTORY_LENGTH // 2):
            drifted, moved = _compare_patches(thumbnail, stored)
            min_drifted, min_moved = min(min_drifted, drifted), min(min_moved, moved)
    if count == HISTORY_LENGTH and max_distance > 0:
        for age in range(HISTORY_LENGTH):
            profile[age] += PROFILE_WEIGHT * (distances[age] / max_distance - profile[age])
    is_looping = _has_loop_dip(profile)
    if is_looping:  # a short loop's thumbnails are all in the newer half
        for age in range(HISTORY_LENGTH // 2):
            _, moved = _compare_patches(thumbnail, history[U(rows_by_age[age])])
            min_moved = min(min_moved, moved)
    if min_changed >= DUPLICATE_FRACTION:
        count = min(count + 1, HISTORY_LENGTH)
        replaced_age = count - 1  # an unused row, or else the oldest thumbnail's
    row = rows_by_age[replaced_age]
    for age in range(replaced_age, 0, -1):
        rows_by_age[age] = rows_by_age[age - 1]
    rows_by_age[0] = row
    for i in range(THUMBNAIL_LENGTH):
        history[U(row), i] = thumbnail[i]
    return count, min_changed, min_drifted, min_moved, is_looping
