"""Keyframe inference: fast features run on every frame, and decide when the backbone runs again.

This module has no thread and no clock. Its caller runs each `BackboneJob`: the runtime on a
background thread, and a replay after a simulated delay.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.decision.results import Prediction, Results
from scenewise.decision.thresholds import apply_thresholds
from scenewise.imaging.view import View
from scenewise.inference.context import FrameContext
from scenewise.pipeline.settings import NETWORK_RATE, PipelineSettings

if TYPE_CHECKING:
    from scenewise.features.plan import Tensors
    from scenewise.inference.model import Model

# In the units of `Model.measure_change`. Gradual drift reaches the first well before the second,
# so a new keyframe is ready before the label has to be withdrawn.
REFRESH_CHANGE, SCENE_CHANGE = 0.7, 1.0
MOVED_CELL_INTENSITY = 12.0  # a cell has moved if a channel's mean in a quadrant changes by this
REFRESH_CELL_FRACTION = 0.1  # the fraction of moved cells that requests a new keyframe
_DELAY_MARGIN = 1.5  # the next forward pass may take this multiple of the last one's duration
# A result with one of these reasons relies on the keyframe. An uncertain grid may label some cells.
_SCORED_REASONS = (None, "uncertain")


@dataclass(eq=False)
class BackboneJob:
    """One forward pass of the networks on a keyframe. Only `run` may use another thread."""

    models: "Mapping[str, Model]"
    contexts: Mapping[str, FrameContext]  # private copies, by model name
    frame_s: float
    started_s: float
    outputs: "dict[str, Tensors]" = field(default_factory=dict)  # by model; empty after a failure

    def run(self) -> None:
        """Run the networks, and store their tensors in `outputs`."""
        self.outputs = {
            name: model.plan.run_networks(self.contexts[name].tensors)
            for name, model in self.models.items()
        }


class KeyframeScheduler:
    """Schedules one camera's keyframes, for those of `models` that use them. They share each job.

    A frame is scored with its own fast features and the last keyframe's network features. It is
    pending if that keyframe shows another scene, or is older than `settings.timeout_s`. Times are
    in seconds on a monotonic clock.
    """

    def __init__(self, models: "Mapping[str, Model]", settings: PipelineSettings) -> None:
        self.models = {
            name: model for name, model in models.items() if settings.uses_keyframes(model)
        }
        self._period_s = 1 / (settings.network_rate or NETWORK_RATE)
        self._timeout_s = settings.timeout_s
        self.requested_since_s = inf  # finite while a job is needed and none runs
        self.label_expires_s = inf  # when the keyframe behind the published labels becomes stale
        # These three describe the newest frame.
        self.frame_s = -inf
        self.results: Results = {}
        self._contexts: Mapping[str, FrameContext] = {}
        self._frame_interval_s = 0.0  # between the last two frames
        self._job_duration_s = 0.0  # of the last successful job
        self._running_job: BackboneJob | None = None
        self._keyframe: BackboneJob | None = None  # the last successful job

    def predict(
        self, contexts: Mapping[str, FrameContext], frame_s: float, now_s: float
    ) -> dict[str, Prediction]:
        """Return each model's prediction for the newest frame, and request a job if one is due."""
        if frame_s > self.frame_s and self._contexts:
            self._frame_interval_s = min(frame_s - self.frame_s, self._timeout_s)
        self._contexts, self.frame_s = contexts, frame_s
        is_due, needs_job, predictions = self._is_keyframe_due(now_s), False, {}
        for name, model in self.models.items():
            predictions[name], has_moved = self._predict_model(name, now_s)
            needs_job |= (is_due or has_moved) and model.can_label(contexts[name])
        is_keyframe = self._keyframe and self._keyframe.frame_s == frame_s
        is_requested = needs_job and not self._running_job and not is_keyframe
        self.requested_since_s = min(self.requested_since_s, now_s) if is_requested else inf
        return predictions

    def record_results(self, results: Results) -> None:
        """Store the results that are published for the newest frame, and set their expiry."""
        self.results = results
        uses_keyframe = any(results[name].reason in _SCORED_REASONS for name in self.models)
        self.label_expires_s = self._keyframe_expires_s if uses_keyframe else inf

    def start_job(self, now_s: float) -> BackboneJob | None:
        """Return a job for the newest frame if one is requested, for the caller to run."""
        if self.requested_since_s == inf:
            return None
        # Models that share a context share its copy too, and so their forward pass.
        copies = {id(context): context.copy_with({}) for context in self._contexts.values()}
        contexts = {name: copies[id(self._contexts[name])] for name in self.models}
        self._running_job = BackboneJob(self.models, contexts, self.frame_s, now_s)
        self.requested_since_s = inf
        return self._running_job

    def finish_job(self, job: BackboneJob, now_s: float) -> dict[str, Prediction] | None:
        """Make a job that has run the keyframe, unless it failed or another scheduler started it.

        Return new predictions if the newest frame's results must be revised: they were waiting
        for the job, the job contradicts a label, or a label might expire before the next frame.
        """
        if job is not self._running_job:
            return None
        self._running_job = None
        if not job.outputs:
            return None
        self._keyframe, self._job_duration_s = job, now_s - job.started_s
        predictions = self.predict(self._contexts, self.frame_s, now_s)
        needs_revision = self.label_expires_s < self.frame_s + 2 * self._frame_interval_s
        for name, prediction in predictions.items():
            published = self.results[name]
            label = apply_thresholds(prediction, self.models[name].thresholds).label
            needs_revision |= published.reason == "pending" and not prediction.is_pending
            needs_revision |= published.label not in (None, label)
        return self._select_revisable(predictions) if needs_revision else None

    def predict_again(self, now_s: float) -> dict[str, Prediction] | None:
        """Return new predictions for the newest frame, or None if there has been no frame.

        Call it at `label_expires_s`. No job is requested, since the camera may have stopped.
        """
        if not self.results:
            return None
        predictions = {name: self._predict_model(name, now_s)[0] for name in self.models}
        return self._select_revisable(predictions)

    def inherit_keyframe(self, previous: "KeyframeScheduler", views: Mapping[str, View]) -> None:
        """After a model reload, reuse the keyframe of `previous` if it suits the new models."""
        keyframe = previous._keyframe
        if not keyframe or keyframe.models.keys() != self.models.keys():
            return
        for name, model in self.models.items():
            context, old_model = keyframe.contexts[name], keyframe.models[name]
            needed_keys = {step.output_key for step in model.plan.network_steps}
            if (
                context.view != views[name]
                or old_model.preprocessing_key != model.preprocessing_key
                or keyframe.outputs[name].keys() != needed_keys
            ):
                return
            model.plan.run_fast_steps(context.tensors)
        self._keyframe = replace(keyframe, models=self.models)
        self._job_duration_s = previous._job_duration_s

    @property
    def _keyframe_expires_s(self) -> float:
        return self._keyframe.frame_s + self._timeout_s if self._keyframe else -inf

    def _is_keyframe_due(self, now_s: float) -> bool:
        """Return whether the period has elapsed, or a job started later could finish too late."""
        if not self._keyframe or now_s - self._keyframe.frame_s >= self._period_s:
            return True
        next_finish_s = now_s + self._frame_interval_s + _DELAY_MARGIN * self._job_duration_s
        return next_finish_s >= self._keyframe_expires_s

    def _predict_model(self, name: str, now_s: float) -> tuple[Prediction, bool]:
        """Return one model's prediction, and whether the scene has moved since the keyframe."""
        model, context = self.models[name], self._contexts[name]
        if not self._keyframe:
            return replace(model.head.decode_without_scores(context), is_pending=True), True
        reference = self._keyframe.contexts[name]
        # Another model may have requested a keyframe that has a fault in this model's view.
        change = model.measure_change(reference, context) if model.can_label(reference) else inf
        prediction = model.predict_context(context.copy_with(self._keyframe.outputs[name]))
        prediction.is_pending = not (change < SCENE_CHANGE and now_s < self._keyframe_expires_s)
        if prediction.is_pending and context.image_fault:
            # Stale scores cannot show that the frame is of a featureless class.
            prediction.image_fault = context.image_fault
        has_moved = not change < REFRESH_CHANGE
        if cells := prediction.cells:
            is_moved = find_moved_cells(reference, context, cells.scores.shape[:2])
            cells.scores[is_moved] -= 2  # below any threshold, and each cell keeps its best class
            has_moved |= float(is_moved.mean()) >= REFRESH_CELL_FRACTION
        return prediction, has_moved

    def _select_revisable(self, predictions: Mapping[str, Prediction]) -> dict[str, Prediction]:
        """Return `predictions` without the models last published as `blind` or `unfamiliar`."""
        return {
            name: prediction
            for name, prediction in predictions.items()
            if self.results[name].reason in ("pending", *_SCORED_REASONS)
        }


def find_moved_cells(
    before: FrameContext, after: FrameContext, grid_shape: tuple[int, ...]
) -> NDArray[np.bool_]:
    """Return a (rows, columns) mask of the cells whose content differs between two frames."""
    rows, columns = grid_shape
    difference = cv2.merge(list(after.image - before.image))
    quadrants = cv2.resize(difference, (2 * columns, 2 * rows), interpolation=cv2.INTER_AREA)
    return np.abs(quadrants).reshape(rows, 2, columns, -1).max(axis=(1, 3)) > MOVED_CELL_INTENSITY
