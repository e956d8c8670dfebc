import numpy as np
import pytest

from scenewise.quality.frame_difference import (
    DRIFT_INTENSITY,
    DUPLICATE_FRACTION,
    LOOP_DIP_RATIO,
    MAX_PEAK_RATIO,
    MOTION_INTENSITY,
    PROFILE_WEIGHT,
    ThumbnailHistory,
)


def count_moved_rows(difference):
    return (difference[:256] > MOTION_INTENSITY).reshape(16, 16).any(axis=1).sum()


class ReferenceHistory:
    def __init__(self):
        self.thumbnails, self.profile = [], np.ones(16)

    def add(self, thumbnail, reference):
        differences = [abs(thumbnail - stored) for stored in self.thumbnails]
        changed = [np.mean(difference[256:] > 0) for difference in differences]
        older = differences[8:] or differences[-1:]
        if len(differences) == 16 and max(changed) > 0:
            distances = np.array([np.linalg.norm(difference[256:]) for difference in differences])
            self.profile += PROFILE_WEIGHT * (distances / distances.max() - self.profile)
        peaks = np.minimum(np.maximum.accumulate(self.profile), MAX_PEAK_RATIO * self.profile[0])
        is_looping = any(self.profile < LOOP_DIP_RATIO * peaks)
        if min(changed, default=1) < DUPLICATE_FRACTION:
            del self.thumbnails[np.argmin(changed)]
        self.thumbnails = [thumbnail, *self.thumbnails][:16]
        drifted = [np.mean(difference[:256] > DRIFT_INTENSITY) for difference in older]
        compared = [abs(thumbnail - reference), *(differences if is_looping else older)]
        moved_row_count = min(map(count_moved_rows, compared))
        return min(changed, default=1), min(drifted, default=1), moved_row_count, is_looping


@pytest.mark.parametrize("seed", range(5))
def test_differences_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    history, reference_history = ThumbnailHistory(), ReferenceHistory()
    past = [rng.uniform(0, 255, 768).astype(np.float32)]
    for _ in range(200):
        is_changed = rng.random(768) < rng.choice([0, 0.02, 0.3, 1])
        noise = rng.normal(0, rng.choice([0.5, 6]), 768) * is_changed
        thumbnail = (past[-min(rng.integers(1, 6), len(past))] + noise).astype(np.float32)
        reference = past[rng.integers(len(past))]
        expected = reference_history.add(thumbnail, reference)
        assert tuple(history.add(thumbnail, reference)) == pytest.approx(expected, abs=1e-4)
        past.append(thumbnail)
