"""The entry point of evaluation: from a model file and a data set to an `EvaluationResult`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from scenewise.common.config_parser import check_range
from scenewise.errors import ScenewiseError
from scenewise.imaging.view import View
from scenewise.inference.model_set import load
from scenewise.media.file_discovery import format_path
from scenewise.model_format.manifest import JsonObject
from scenewise.pipeline.settings import PipelineSettings
from scenewise_trainer.datasets.validation import warn_about_read_errors
from scenewise_trainer.evaluation.comparison import compare_models
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.results import build_results
from scenewise_trainer.evaluation.scoring import ScoringResult, score_entries
from scenewise_trainer.evaluation.tasks import Baseline, EvaluationTask, create_task
from scenewise_trainer.evaluation.text_report import format_overlap_warnings


class EvaluationResult(NamedTuple):
    task: EvaluationTask  # holds the model
    view: View
    predictions: list[SamplePrediction]
    results: JsonObject  # the object that `--json` prints

    @property
    def has_regression(self) -> bool:
        """Whether a metric is significantly worse than the baseline's."""
        return bool(self.results["against"] and self.results["against"]["losses"])


def evaluate_model(
    model_path: Path,
    data_path: Path,
    *,
    baseline_path: Path | None = None,
    settings: PipelineSettings | None = None,
    thresholds: Mapping[str, float] | None = None,
    topic: str | None = None,
    provider: str | None = None,
    include_trained: bool = False,
    include_corruptions: bool = False,
    seed: int = 0,
) -> EvaluationResult:
    """Score a model on labelled data, and optionally compare it with an older baseline model.

    `settings` overrides the view of both models, and configures the replay of videos. `thresholds`
    overrides only the new model's. `seed` is that of the corruptions. Unreadable files are logged
    and skipped. Raise ScenewiseError for an invalid argument, or if nothing can be scored.
    """
    check_range("--seed", seed, 0, 2**63)
    settings = settings or PipelineSettings()
    model = load(model_path, thresholds=thresholds, provider=provider)
    task, view = create_task(model), model.view.with_overrides(settings.rotate, settings.region)
    baseline = _load_baseline(baseline_path, task, settings, provider) if baseline_path else None
    entries = task.read_dataset(data_path, topic, view, baseline)
    score = partial(score_entries, include_trained=include_trained, settings=settings)
    with threadpool_limits(1):  # the frames are already processed in parallel
        corruption_seed = seed if include_corruptions else None
        scores = score(model, entries, view, task=task, corruption_seed=corruption_seed)
    warn_about_read_errors(scores.corrupted_files)
    results = build_results(model, format_path(data_path), view, scores)
    if not results[f"{task.unit}s"]:
        raise _build_nothing_scored_error(data_path, scores)
    if results["replay"]:
        results["replay"]["network_delay_s"] = settings.log_replay_delay([model])
    if baseline:
        with threadpool_limits(1):
            baseline_scores = score(baseline.model, entries, baseline.view)
        if baseline_scores.decision_intervals and not settings.uses_keyframes(model):
            settings.log_replay_delay([baseline.model])  # only the baseline has a delay
        results["against"] = compare_models(task, scores, baseline.model, baseline_scores)
        if not results["against"]:
            raise ScenewiseError(
                f"Nothing in {data_path} remains to compare: every file is training data of "
                f"{model_path} or {baseline_path}. Give data from another flight or drive."
            )
    return EvaluationResult(task, view, scores.predictions, results)


def _load_baseline(
    path: Path, task: EvaluationTask, settings: PipelineSettings, provider: str | None
) -> Baseline:
    """Load the older model, and check that it has the same task. It keeps its own thresholds."""
    model = load(path, provider=provider)
    if (task_name := create_task(model).name) != task.name:
        raise ScenewiseError(
            f"--against {path} is a {task_name} model, and cannot be compared with a {task.name} "
            "model. Give an older model of the same task."
        )
    return Baseline(path, model, model.view.with_overrides(settings.rotate, settings.region))


def _build_nothing_scored_error(data_path: Path, scores: ScoringResult) -> ScenewiseError:
    if scores.overlap and scores.overlap.get_excluded_files():
        cause = " ".join(format_overlap_warnings(scores.overlap.summarize()))
        return ScenewiseError(
            f"Nothing in {data_path} remains to score. {cause} For an unbiased score, give data "
            "from another flight or drive, or see the cross-validation with `scenewise inspect`."
        )
    return ScenewiseError(
        f"No file of the model's classes in {data_path} could be read. Replace those listed above."
    )
