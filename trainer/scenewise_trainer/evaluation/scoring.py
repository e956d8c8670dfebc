"""Runs a model over labelled files, through the same inference code as `classify`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from scenewise.batch.prefetch import WORKER_COUNT, map_with_prefetch
from scenewise.decision.results import Prediction
from scenewise.decision.thresholds import apply_thresholds
from scenewise.errors import BadFrame
from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise.media.file_discovery import is_video
from scenewise.media.recording import VideoReader
from scenewise.pipeline.camera_pipeline import CameraPipeline, PreprocessedFrame
from scenewise.pipeline.replay import replay_frames
from scenewise.pipeline.settings import PipelineSettings
from scenewise_trainer.datasets import work_items
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.samples import SampleOrigin, compute_group_ids
from scenewise_trainer.evaluation import replay
from scenewise_trainer.evaluation.frame_scoring import FrameScorer, FrameScores
from scenewise_trainer.evaluation.leakage import TrainingOverlap, TrainingRecord
from scenewise_trainer.evaluation.near_duplicates import is_mostly_matched
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.stills import StillSample, add_near_duplicates, merge_still_groups
from scenewise_trainer.evaluation.tasks import EvaluationTask, create_task
from scenewise_trainer.mpi.cluster import Cluster

_MODEL_NAME = ""  # of the only model in a replay's pipeline


@dataclass
class ScoringResult:
    """The predictions of one model on a data set, from which all metrics are computed."""

    predictions: list[SamplePrediction] = field(default_factory=list)
    predictions_by_corruption: dict[str, list[SamplePrediction]] = field(default_factory=dict)
    decision_intervals: dict[replay.VideoKey, replay.Timeline] = field(default_factory=dict)
    corrupted_files: dict[Path, str] = field(default_factory=dict)  # the error message of each
    overlap: TrainingOverlap | None = None  # None for a cross-validation


def score_entries(
    model: Model,
    entries: Sequence[DatasetEntry],
    view: View,
    *,
    task: EvaluationTask | None = None,
    corruption_seed: int | None = None,
    include_trained: bool = False,
    settings: PipelineSettings | None = None,
) -> ScoringResult:
    """Return the predictions for every still and labelled video frame, and each video's replay.

    Each prediction is of one frame alone; `settings` affects only the replays. `task` is the
    one that read `entries`, which a grid needs for its masks. With a `corruption_seed`, samples are
    also scored under corruptions. Training data is excluded, unless `include_trained` is set.
    """
    task = task or create_task(model)
    settings = replace(settings or PipelineSettings(), rotate=view.rotate, region=view.region)
    entries = task.match_class_names(entries)
    stills: list[DatasetEntry] = []
    videos: dict[replay.VideoKey, list[DatasetEntry]] = defaultdict(list)  # the segments of each
    for entry in entries:
        (videos[entry.path, entry.topic] if is_video(entry.path) else stills).append(entry)
    for segments in videos.values():
        segments.sort(key=lambda segment: segment.start_s)
    # Planning also checks the start of each video's last segment. Read errors are reported later.
    last_segments = [segments[-1] for segments in videos.values()]
    items, _ = work_items.plan_work_items(last_segments, work_items.DEFAULT_VIDEO_RATE, Cluster())
    digests = {item.entry.path: item.file_digest for item in items}

    record = TrainingRecord(model.file)
    overlap = TrainingOverlap(entries, record.is_present, include_trained, record.is_complete)
    groups = {entry.group for entry in entries}
    overlap.groups = {group for group in groups if group and record.has_group(group)}
    overlap.files = {path for path, digest in digests.items() if record.has_file_digest(digest)}

    total = None if videos else len(stills)
    with tqdm(desc="Scoring", total=total, unit=" images", leave=False, disable=None) as progress:
        scorer = _DatasetScorer(FrameScorer(task, view, corruption_seed, record), overlap, progress)
        scorer.add_stills(stills)
        excluded_files = overlap.get_excluded_files()
        for (path, _), segments in videos.items():
            if path not in excluded_files:
                scorer.add_video(segments, digests.get(path, str(path)), settings)
    return scorer.build_result()


class _DatasetScorer:
    """Accumulates predictions, and adds to `overlap` the files that match the training data."""

    def __init__(self, frame_scorer: FrameScorer, overlap: TrainingOverlap, progress: tqdm) -> None:
        self._frame_scorer, self._overlap, self._progress = frame_scorer, overlap, progress
        self._task, self._training_record = frame_scorer.task, frame_scorer.training_record
        self._result = ScoringResult(overlap=overlap)
        # Until `build_result`, a prediction's `group` is its index in this list.
        self._origins: list[SampleOrigin] = []
        self._stills: list[StillSample] = []

    def add_stills(self, entries: list[DatasetEntry]) -> None:
        """Score image files in parallel, and record them in the order of `entries`."""
        all_scores = map_with_prefetch(self._score_still, entries, WORKER_COUNT)
        for entry, scores in zip(entries, all_scores, strict=True):
            self._progress.update()
            if isinstance(scores, str):
                self._result.corrupted_files[entry.path] = scores
            elif scores:
                assert scores.signature is not None
                index, has_fault = len(self._origins), bool(scores.prediction.image_fault)
                still = StillSample(index, entry, scores.signature, has_fault, scores.match)
                self._stills.append(still)
                self._add_sample(entry, None, scores, scores.fingerprint)

    def add_video(
        self, segments: list[DatasetEntry], digest: str, settings: PipelineSettings
    ) -> None:
        """Replay one video. One pass gives each frame's prediction and the filtered decisions."""
        path, topic, model = segments[0].path, segments[0].topic, self._task.model
        pipeline = CameraPipeline({_MODEL_NAME: model}, settings)
        score = partial(self._score_frame, pipeline)
        # Without corruptions, the decoder is the bottleneck and needs the other cores.
        worker_count = 1 if self._frame_scorer.corruption_seed is None else WORKER_COUNT
        decisions, corrupted_times_s, matches = [], [], []
        try:
            with VideoReader(path, topic=topic) as video:
                frames = replay.read_segment_frames(video, segments)
                inputs = map_with_prefetch(score, frames, worker_count)
                for (item, scores), outputs in replay_frames(pipeline, inputs):
                    frame_s, frame, segment, _ = item
                    self._progress.update()
                    for time_s, results in outputs:
                        # A later output is a revision by the backbone, between two frames.
                        if time_s == frame_s or (segment and time_s < segment.end_s):
                            label = results[_MODEL_NAME].label
                            decisions.append(replay.Decision(time_s, segment, label))
                    if segment and frame.is_corrupted:
                        corrupted_times_s.append(frame_s)
                    elif segment:
                        self._add_sample(segment, frame_s, scores, digest)
                        if scores.match is not None:
                            matches.append(scores.match)
            work_items.check_no_corrupted_frames(corrupted_times_s)
            if not any(decision.segment for decision in decisions):
                raise BadFrame("it has no frame in its segments. Correct `start` and `end`.")
        except BadFrame as error:
            self._result.corrupted_files[path] = str(error)
        if is_mostly_matched(matches):
            self._overlap.files.add(path)
        if decisions:
            intervals = replay.build_decision_intervals(decisions, 1 / video.fps, model.classes)
            self._result.decision_intervals[path, topic] = list(intervals)

    def build_result(self) -> ScoringResult:
        """Assign the final groups, complete the overlap, and remove the excluded files."""
        groups = merge_still_groups(compute_group_ids(self._origins), self._stills).tolist()
        add_near_duplicates(self._overlap, self._stills, groups)
        result, excluded_files = self._result, self._overlap.get_excluded_files()
        for predictions in (result.predictions, *result.predictions_by_corruption.values()):
            predictions[:] = [
                replace(sample, group=groups[sample.group])
                for sample in predictions
                if sample.file not in excluded_files
            ]
        for video in [video for video in result.decision_intervals if video[0] in excluded_files]:
            del result.decision_intervals[video]
        for path in excluded_files:
            result.corrupted_files.pop(path, None)
        return result

    def _score_still(self, entry: DatasetEntry) -> FrameScores | str | None:
        """Return the scores, the message of a read error, or None for an excluded training file."""
        if self._training_record.has_image_file(entry.path):
            self._overlap.files.add(entry.path)
            if not self._overlap.is_included:
                return None
        try:
            return self._frame_scorer.score_image_file(entry)
        except BadFrame as error:
            return str(error)

    def _score_frame(
        self, pipeline: CameraPipeline, item: replay.SegmentFrame
    ) -> tuple[float, PreprocessedFrame, tuple[replay.SegmentFrame, FrameScores]]:
        """Return the input of `replay_frames` for one video frame."""
        timestamp_s, frame, segment, is_sampled = item
        preprocessed = pipeline.preprocess_frame(frame)
        context = preprocessed.contexts[_MODEL_NAME]
        # With keyframe inference, the pipeline makes no prediction from this frame alone.
        prediction = preprocessed.predictions.get(_MODEL_NAME)
        prediction = prediction or self._task.model.predict_context(context)
        entry = segment if is_sampled else None
        scores = self._frame_scorer.score_frame(frame, context.image, prediction, entry)
        return timestamp_s, preprocessed, (item, scores)

    def _add_sample(
        self, entry: DatasetEntry, seconds: float | None, scores: FrameScores, content_id: int | str
    ) -> None:
        """Record the predictions of one sample. Samples with equal `content_id` share a group."""
        index = len(self._origins)
        self._origins.append(SampleOrigin(entry, content_id, seconds))
        if self._training_record.has_fingerprint(scores.fingerprint):
            self._overlap.files.add(entry.path)

        def build_sample(prediction: Prediction) -> SamplePrediction:
            result = apply_thresholds(prediction, self._task.model.thresholds)
            sample = SamplePrediction(
                entry.path, seconds, entry.label, index, result, entry.topic, entry.group_name
            )
            return self._task.build_prediction(sample, prediction, scores.true_indices)

        self._result.predictions.append(build_sample(scores.prediction))
        by_corruption = self._result.predictions_by_corruption
        for name, prediction in scores.predictions_by_corruption.items():
            by_corruption.setdefault(name, []).append(build_sample(prediction))
