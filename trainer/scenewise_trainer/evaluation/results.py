"""Builds the object that `--json` prints. The reports read the same object, so they agree."""

import timeit
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

import cv2
import numpy as np

from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise.media.file_discovery import format_path
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.groups import summarize_groups
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.replay import summarize_replay
from scenewise_trainer.evaluation.scoring import ScoringResult
from scenewise_trainer.evaluation.tasks import EvaluationTask, create_task

MAX_ERROR_COUNT, MAX_ERRORS_PER_GROUP = 24, 2
_MIN_NAME_SIMILARITY = 0.65  # difflib's ratio; one typo in a three-letter name gives 0.67
_TIMING_FRAME_SIZE, _TIMING_RUN_COUNT = (640, 480), 31
_CORRUPTION_KEYS = ("images", "accuracy", "answered", "answered_accuracy")


def build_results(
    model: Model, data_name: str, view: View, scores: ScoringResult, cross_validated: bool = False
) -> JsonObject:
    """Return the object that `--json` prints, with `against` set to None.

    docs/evaluation.md describes its keys. `cross_validated` means that `scores` is from training.
    """
    task, predictions = create_task(model), scores.predictions
    known_samples = [sample for sample in predictions if sample.ground_truth in model.classes]
    metrics = task.summarize(known_samples)
    unknown_classes = _summarize_unknown_classes(task, predictions)
    _add_unknown_class_labels(metrics["classes"], unknown_classes)
    corruptions = {}
    for name, corrupted_predictions in scores.predictions_by_corruption.items():
        corrupted_metrics = task.summarize(corrupted_predictions)
        corruptions[name] = {key: corrupted_metrics[key] for key in _CORRUPTION_KEYS}
    read_errors = sorted(scores.corrupted_files.items())
    return {
        "model": model.id,
        "method": model.file.manifest.method,
        "data": data_name,
        "cross_validated": cross_validated,
        **(_get_training_details(model) if cross_validated else {}),
        "trained_on": scores.overlap and scores.overlap.summarize(),
        **metrics,
        "frame_ms": _measure_frame_time_ms(model),
        "view": {"rotate": view.rotate, "region": view.region},
        "thresholds": model.thresholds,
        "unscored": [name for name, row in metrics["classes"].items() if not row["images"]],
        "foreign": unknown_classes,
        "misspelt": _find_misspellings(unknown_classes, model.classes),
        "skipped": len(read_errors),
        "damaged": {format_path(path): message for path, message in read_errors},
        "replay": summarize_replay(scores.decision_intervals),
        "corruptions": corruptions,
        "groups": summarize_groups(task, predictions),
        "mistakes": [
            {"file": format_path(sample.file)} | task.describe_error(sample)
            for sample in select_top_errors(task, predictions)
        ],
        "causality": _get_causality_details(model),
        "against": None,
    }


def select_top_errors(
    task: EvaluationTask, predictions: Sequence[SamplePrediction], max_count: int = MAX_ERROR_COUNT
) -> list[SamplePrediction]:
    """Return at most `max_count` predictions with errors, in descending order of severity.

    So wrong labels precede errors on which the model abstained. To keep one location from filling
    the list, a group exceeds MAX_ERRORS_PER_GROUP only with wrong labels, and only if the other
    groups leave room. A video contributes one error per pair of true and predicted class.
    """
    errors = [(error, sample) for sample in predictions if (error := task.measure_error(sample))]
    errors.sort(key=lambda pair: pair[0], reverse=True)
    listed_keys: set[tuple[Path, str, str]] = set()
    group_counts: Counter[int] = Counter()
    priorities: dict[int, tuple[bool, bool]] = {}  # by index in `errors`; the lowest are selected
    for index, (error, sample) in enumerate(errors):
        key = sample.file, sample.ground_truth, sample.result.best
        is_group_full = group_counts[sample.group] >= MAX_ERRORS_PER_GROUP
        if key not in listed_keys and (error.wrong_label_count or not is_group_full):
            listed_keys.add(key)
            group_counts[sample.group] += 1
            priorities[index] = not error.wrong_label_count, is_group_full
    selected_indices = sorted(priorities, key=priorities.__getitem__)[:max_count]
    return [errors[index][1] for index in sorted(selected_indices)]


def _measure_frame_time_ms(model: Model) -> float:
    """Return the median time of `classify` on one thread, for a frame of _TIMING_FRAME_SIZE."""
    pixels = np.asarray(cv2.resize(model.file.arrays["probe"], _TIMING_FRAME_SIZE), np.uint8)
    durations_s = timeit.repeat(lambda: model.classify(pixels), number=1, repeat=_TIMING_RUN_COUNT)
    return round(1000 * float(np.median(durations_s)), 3)


def _get_training_details(model: Model) -> JsonObject:
    """Return the keys that only a cross-validation has."""
    manifest = model.file.manifest
    details = {key: manifest.validation[key] for key in ("precision", "class_groups")}
    return details | {"recipe": manifest.recipe}


def _summarize_unknown_classes(
    task: EvaluationTask, predictions: Sequence[SamplePrediction]
) -> JsonObject:
    """Return the count, abstention rate and given labels of each class that the model lacks."""
    label_counts: dict[str, Counter[str | None]] = defaultdict(Counter)
    for sample in predictions:
        for key, count in task.count_confusions(sample, sample.result).items():
            if key.ground_truth not in task.model.classes:
                label_counts[key.ground_truth][key.label] += count
    return {
        name: {
            "images": counts.total(),
            "declined": counts[None] / counts.total(),
            "taken_for": {label: count for label, count in counts.most_common() if label},
        }
        for name, counts in sorted(label_counts.items())
    }


def _add_unknown_class_labels(class_metrics: JsonObject, unknown_classes: JsonObject) -> None:
    """Count the labels given to `unknown_classes`, all wrong, in `ok_count` and `ok_precision`."""
    for unknown_class in unknown_classes.values():
        for label, count in unknown_class["taken_for"].items():
            row = class_metrics[label]
            correct_count = round(row["ok_count"] * (row["ok_precision"] or 0))
            row["ok_count"] += count
            row["ok_precision"] = correct_count / row["ok_count"]


def _find_misspellings(names: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Return the most similar of `classes` for each of `names` that nearly matches one."""
    spellings = {name.casefold(): name for name in classes}
    return {
        name: spellings[match]
        for name in names
        for match in get_close_matches(name.casefold(), spellings, 1, _MIN_NAME_SIMILARITY)
    }


def _get_causality_details(model: Model) -> JsonObject | None:
    """Return the manifest's `causality` with its arrays, each of which has one row per class."""
    if not (causality := model.file.manifest.causality):
        return None
    arrays, names = model.file.arrays, ("tau", "masks", "p_values", "fitness")
    values = {name: arrays[name].tolist() if name in arrays else None for name in names}
    return {**causality, **values}
