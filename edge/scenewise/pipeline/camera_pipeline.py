"""One camera's path from frames to results, for live streams and recordings alike.

preprocess_frame   stateless: resize → image faults → features → head → evidence
process_frame      stateful: keyframe predictions → freeze detection → temporal filter
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scenewise.decision.results import Prediction, Results
from scenewise.decision.temporal_filter import TemporalFilter
from scenewise.imaging.frame import Frame
from scenewise.inference.context import FrameContext, create_contexts, sort_for_execution
from scenewise.pipeline.keyframe_scheduler import BackboneJob, KeyframeScheduler
from scenewise.pipeline.settings import PipelineSettings
from scenewise.quality.freeze_detector import FreezeDetector

if TYPE_CHECKING:  # importing it compiles kernels, which the runtime does on its loader thread
    from scenewise.inference.model import Model


@dataclass(slots=True)
class PreprocessedFrame:
    """The output of the stateless stages, by model name."""

    contexts: dict[str, FrameContext]
    predictions: dict[str, Prediction]  # only of the models that do not use keyframes


class CameraPipeline:
    """Runs `models` on one camera's frames, and holds the state that spans frames.

    It has no socket, thread or clock. Times are in seconds on any monotonic clock.
    """

    def __init__(self, models: "Mapping[str, Model]", settings: PipelineSettings) -> None:
        self.settings = settings
        self.freeze_detector = FreezeDetector(settings.frozen_after_s)
        self.scheduler = KeyframeScheduler({}, settings)
        self._filters: dict[str, TemporalFilter] = {}
        self.set_models(models)

    def set_models(self, models: "Mapping[str, Model]") -> None:
        """Switch to `models`. A model keeps its temporal filter if its classes are unchanged."""
        settings, self._models = self.settings, sort_for_execution(models)
        self.model_ids = {name: model.id for name, model in models.items()}
        self._first_name = next(iter(models))  # its view is the one that is checked for freezes
        self._views = {
            name: model.view.with_overrides(settings.rotate, settings.region)
            for name, model in models.items()
        }
        for name, model in models.items():
            if name in self._filters and self._filters[name].thresholds.keys() == {*model.classes}:
                self._filters[name].thresholds = model.thresholds
            else:
                self._filters[name] = TemporalFilter(model.thresholds)
        previous, self.scheduler = self.scheduler, KeyframeScheduler(self._models, settings)
        self.scheduler.inherit_keyframe(previous, self._views)

    def reset(self) -> None:
        """Discard the history after a gap in the signal. A frozen view stays frozen."""
        for temporal_filter in self._filters.values():
            temporal_filter.reset()
        self.scheduler = KeyframeScheduler(self._models, self.settings)

    def preprocess_frame(self, frame: Frame) -> PreprocessedFrame:
        """Run the stateless stages. Threads may call this ahead of `process_frame`."""
        contexts, predictions = create_contexts(frame, self._models, self._views), {}
        for name, model in self._models.items():
            if name in self.scheduler.models:
                model.plan.run_fast_steps(contexts[name].tensors)
            else:
                predictions[name] = model.predict_context(contexts[name])
        return PreprocessedFrame(contexts, predictions)

    def process_frame(
        self, frame: PreprocessedFrame, frame_s: float, now_s: float, is_new_view: bool = False
    ) -> Results:
        """Return each model's result for the frame that arrived at `frame_s`.

        `is_new_view` resets the temporal filters first, as when another sender takes over.
        """
        scheduler, predictions = self.scheduler, frame.predictions
        if scheduler.models:
            predictions = predictions | scheduler.predict(frame.contexts, frame_s, now_s)
        # The camera counts as faulty only if the frame has a fault in the view of every model.
        has_fault = all(prediction.image_fault for prediction in predictions.values())
        self.freeze_detector.update(frame.contexts[self._first_name].thumbnail, frame_s, has_fault)
        is_frozen, results = self.freeze_detector.is_frozen, {}
        for name, temporal_filter in self._filters.items():
            if is_new_view:
                temporal_filter.reset()
            results[name] = temporal_filter.update(predictions[name], frame_s, is_frozen)
        if scheduler.models:
            scheduler.record_results(results)
        return results

    def track_skipped_frame(self, frame: Frame, frame_s: float) -> None:
        """Pass a frame that is not classified to the freeze detector.

        Behind a video encoder, a freeze is visible only between consecutive frames.
        """
        name = self._first_name
        context = self._models[name].create_context(frame, self._views[name])
        self.freeze_detector.track_thumbnail(context.thumbnail, frame_s)

    def finish_job(self, job: BackboneJob, now_s: float) -> Results | None:
        """Accept a job that has run. Return the newest frame's results if they were revised."""
        return self._revise_results(self.scheduler.finish_job(job, now_s))

    def refresh_results(self, now_s: float) -> Results | None:
        """Return revised results for the newest frame. Call it at `scheduler.label_expires_s`.

        Each label then relies on a later keyframe, or becomes pending.
        """
        return self._revise_results(self.scheduler.predict_again(now_s))

    def _revise_results(self, predictions: dict[str, Prediction] | None) -> Results | None:
        """Return the newest frame's results, updated with new `predictions` for that frame."""
        if predictions is None:
            return None
        results = self.scheduler.results | {
            name: self._filters[name].update(prediction, self.scheduler.frame_s)
            for name, prediction in predictions.items()
        }
        self.scheduler.record_results(results)
        return results
