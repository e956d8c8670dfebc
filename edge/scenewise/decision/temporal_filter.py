"""Debounces a model's label over consecutive frames of one camera."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from scenewise.decision.results import Prediction, Result
from scenewise.decision.thresholds import apply_thresholds

DEBOUNCE_S = 0.09  # just under one frame period at 10 fps, so that jitter adds no frame of delay
RESET_AFTER_S = 3.0  # a longer gap between frames discards the history


class TemporalFilter:
    """Returns the thresholded result of the current frame, or withholds that result's label.

    So earlier frames can delay a label, but cannot supply one or raise its confidence.

    The best class is debounced: a label is withheld until its class has been the best for
    `DEBOUNCE_S`. After a shorter interruption, such as one outlier frame, it returns at once.
    """

    def __init__(self, thresholds: Mapping[str, float]) -> None:
        self.thresholds = thresholds
        # Both classes are None for frames that have a fault or are out-of-distribution.
        self._stable_class: str | None = None
        self._latest_class: str | None = None
        self._latest_class_since_s = self._last_frame_s = -inf

    def update(self, prediction: Prediction, frame_s: float, is_frozen: bool = False) -> Result:
        """Return the result for the frame taken at `frame_s`, in seconds on a monotonic clock."""
        result = apply_thresholds(prediction, self.thresholds, is_frozen)
        if result.grid:  # debouncing would withhold the label of every cell
            return result
        if result.reason == "pending":
            self.reset()
            return result
        is_usable = result.reason in (None, "uncertain")
        self._update_stable_class(result.best if is_usable else None, frame_s)
        if result.label in (None, self._stable_class):
            return result
        return replace(result, status="unknown", reason="uncertain", label=None, confidence=None)

    def reset(self) -> None:
        """Discard the history, so that the next frame is not debounced."""
        self._last_frame_s = -inf

    def _update_stable_class(self, frame_class: str | None, frame_s: float) -> None:
        """Make `frame_class` the stable class once it has lasted for `DEBOUNCE_S`."""
        if frame_s - self._last_frame_s > RESET_AFTER_S:
            self._latest_class, self._latest_class_since_s = frame_class, -inf
        elif frame_class != self._latest_class:
            self._latest_class, self._latest_class_since_s = frame_class, frame_s
        if frame_s - self._latest_class_since_s >= DEBOUNCE_S:
            self._stable_class = frame_class
        self._last_frame_s = frame_s
