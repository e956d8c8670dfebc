"""Detects a frozen camera from its thumbnails, independently of any model's scores.

A frozen view is seldom identical from frame to frame: an encoder re-encodes it, a clock is drawn
over it, or a few frames repeat in a loop. So a view is frozen when it has shown neither kind of
activity for `frozen_after_s`:

- motion, across more rows of patches than a clock overlay covers;
- a run of fresh frames, in which many pixels change. Sensor noise changes them in nearly every
  frame, whereas an encoder changes them at a keyframe and then converges.

A frame with an image fault is not activity, and nor is a glitch after which the static view
returns. benchmarks/freezes.py measures the limits below.
"""

from math import inf
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from scenewise.quality.frame_difference import FrameDifference
    from scenewise.quality.occlusion import Thumbnail

FROZEN_AFTER_S = 2.0
MOTION_ROW_COUNT, SLIGHT_MOTION_ROW_COUNT = 5, 3  # of 16; the second is not activity by itself
MIN_RUN_S = 0.6
RUN_GAP_FRAME_COUNT, RUN_GAP_S = 2, 0.05  # a run ends after both of these without a fresh frame
SPARSE_INTERVAL_S = 0.11  # a longer time between frames counts as a low frame rate
MAX_PADDING_S = 0.15  # exact repeats for this long only pad a slow sensor to the stream's rate
# The fraction of pixels that must change in a fresh frame:
FRESH_FRACTION = 0.3
FRESH_FRACTION_IF_DRIFTING = 0.08  # an encoder delays a change that accumulates over frames
FRESH_FRACTION_IF_SPARSE = 0.55  # at a low frame rate, an encoder's own changes add up
FRESH_FRACTION_IF_LOOPING = 0.8  # flickering light or vibration resembles a loop
DRIFTING_PATCH_FRACTION = 0.2


class _StaticView(NamedTuple):
    thumbnail: "Thumbnail"
    last_activity_s: float


class FreezeDetector:
    """Sets `is_frozen` once one camera has shown no activity for `frozen_after_s`. 0 disables it.

    It has no clock, so recordings can replay it.
    """

    def __init__(self, frozen_after_s: float = FROZEN_AFTER_S) -> None:
        self._frozen_after_s = frozen_after_s
        self.reset()

    def reset(self) -> None:
        """Discard the history."""
        # Importing it compiles a kernel, which the runtime does on its loader thread.
        from scenewise.quality.frame_difference import ThumbnailHistory

        self._history = ThumbnailHistory()
        self._reference: Thumbnail | None = None  # the thumbnail at the last activity
        self._previous: Thumbnail  # the last thumbnail without an image fault
        self._view_before_jump: _StaticView | None = None  # restored if the jump was a glitch
        self._last_activity_s = self._last_frame_s = -inf
        self._run = _FreshFrameRun()
        self.is_frozen = self._has_image_fault = False

    def update(self, thumbnail: "Thumbnail", frame_s: float, has_image_fault: bool) -> None:
        """Track a classified frame. `has_image_fault` also applies to skipped frames after it."""
        self._has_image_fault = has_image_fault
        self.track_thumbnail(thumbnail, frame_s)

    def track_thumbnail(self, thumbnail: "Thumbnail", frame_s: float) -> None:
        """Update `is_frozen` with a frame, whether it was classified or skipped."""
        if not self._frozen_after_s:
            return
        if self._reference is None:
            self._reference, self._previous, self._last_activity_s = thumbnail, thumbnail, frame_s
        difference = self._history.add(thumbnail, self._reference)
        changed, old_view = difference.changed_fraction, self._view_before_jump
        has_moved_rows = difference.moved_row_count >= MOTION_ROW_COUNT
        has_moved = has_moved_rows and changed >= FRESH_FRACTION_IF_DRIFTING
        if self._has_image_fault:
            self._record_static_frame(frame_s)
        elif old_view and self._has_returned(old_view.thumbnail, thumbnail, difference):
            (self._reference, self._last_activity_s), self._view_before_jump = old_view, None
            self._record_static_frame(frame_s)
        elif has_moved or _is_fresh(difference, frame_s - self._last_frame_s):
            self._run.extend(frame_s, is_sensor_noise=changed >= FRESH_FRACTION_IF_SPARSE)
            self._record_fresh_frame(thumbnail, frame_s, has_moved)
        else:
            is_repeat = not changed and (thumbnail == self._previous).all()
            self._record_static_frame(frame_s, is_repeat)
        self._last_frame_s = frame_s
        if not self._has_image_fault:
            self._previous = thumbnail

    def _record_fresh_frame(self, thumbnail: "Thumbnail", frame_s: float, has_moved: bool) -> None:
        """A fresh frame counts as activity if it shows motion, or is part of a long run."""
        if self._run.duration_s >= MIN_RUN_S:
            self._view_before_jump = None
        elif not has_moved:
            return
        elif self._is_jump(thumbnail):
            self._view_before_jump = _StaticView(self._previous, self._last_activity_s)
        self._reference, self._last_activity_s, self.is_frozen = thumbnail, frame_s, False

    def _record_static_frame(self, frame_s: float, is_repeat: bool = False) -> None:
        """Record a frame without activity. `is_repeat` means that it equals the previous one."""
        self.is_frozen |= frame_s - self._last_activity_s >= self._frozen_after_s
        # Only an unbroken run ends a freeze.
        self._run.record_gap(frame_s, is_repeat, is_strict=self.is_frozen)

    def _is_jump(self, thumbnail: "Thumbnail") -> bool:
        """Return whether a static view changed within one frame, as it does in a glitch."""
        if self._last_frame_s - self._last_activity_s < MIN_RUN_S:
            return False
        return self._history.count_moved_rows(thumbnail, self._previous) >= MOTION_ROW_COUNT

    def _has_returned(
        self, old_view: "Thumbnail", thumbnail: "Thumbnail", difference: "FrameDifference"
    ) -> bool:
        """Return whether `thumbnail` shows `old_view` again, or another frame of its loop."""
        if difference.is_looping and difference.changed_fraction < FRESH_FRACTION_IF_DRIFTING:
            return True
        return self._history.count_moved_rows(thumbnail, old_view) < SLIGHT_MOTION_ROW_COUNT


class _FreshFrameRun:
    """Consecutive fresh frames, with at most brief gaps between them."""

    def __init__(self) -> None:
        self._first_s, self._last_s, self._gap_frame_count = inf, -inf, 0
        self._is_sensor_noise = False  # every frame changed more than re-encoding could explain

    @property
    def duration_s(self) -> float:
        """From the first fresh frame to the last. It is −inf if there is no run."""
        return self._last_s - self._first_s

    def extend(self, frame_s: float, is_sensor_noise: bool) -> None:
        """Add a fresh frame, starting a run if there is none."""
        self._is_sensor_noise = is_sensor_noise and (self._is_sensor_noise or self._first_s == inf)
        self._first_s, self._last_s = min(self._first_s, frame_s), frame_s
        self._gap_frame_count = 0

    def record_gap(self, frame_s: float, is_repeat: bool, is_strict: bool) -> None:
        """Count a frame that is not fresh. End the run if the gap is too long, or `is_strict`."""
        gap_s = frame_s - self._last_s
        if is_repeat and self._is_sensor_noise and gap_s <= MAX_PADDING_S:
            return
        self._gap_frame_count += 1
        is_long = self._gap_frame_count >= RUN_GAP_FRAME_COUNT and gap_s > RUN_GAP_S
        if is_strict or is_long or gap_s > SPARSE_INTERVAL_S:
            self._first_s = inf


def _is_fresh(difference: "FrameDifference", interval_s: float) -> bool:
    """Return whether enough pixels changed in a frame that came `interval_s` after the last."""
    if difference.is_looping:
        min_fraction = FRESH_FRACTION_IF_LOOPING
    elif interval_s > SPARSE_INTERVAL_S and difference.moved_row_count < SLIGHT_MOTION_ROW_COUNT:
        min_fraction = FRESH_FRACTION_IF_SPARSE
    elif difference.drifted_fraction >= DRIFTING_PATCH_FRACTION:
        min_fraction = FRESH_FRACTION_IF_DRIFTING
    else:
        min_fraction = FRESH_FRACTION
    return difference.changed_fraction >= min_fraction
