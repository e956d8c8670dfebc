"""Classification metrics. They hold no path or timestamp, so a model file can store them.

In the JSON keys, `answered` is the coverage (the fraction of samples with the status `ok`),
`answered_accuracy` is the precision of those labels, and `declined` counts the abstentions.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.predictions import SamplePrediction

BIN_COUNT = 15  # of confidences, for the calibration metrics
_Z_95 = 1.959963984540054
_MIN_SCORE = 1e-15  # keeps the log loss finite
_DECIMAL_COUNT = 6  # for metrics of the scores, whose last bits depend on the order of summation
_MAX_EXACT_COUNT = 16  # of nonzero differences; each one doubles the cost of the exact test


def summarize_label_predictions(
    predictions: Sequence[SamplePrediction], classes: Sequence[str]
) -> JsonObject:
    """Return the metrics of whole-image predictions. A metric with no samples is None.

    The `ground_truth` of every prediction must be in `classes`.
    """
    class_indices = {name: index for index, name in enumerate(classes)}
    results = [sample.result for sample in predictions]
    metrics = compute_metrics(
        np.array([class_indices[sample.ground_truth] for sample in predictions], int),
        np.array([class_indices[result.best] for result in results], int),
        np.array([result.status == "ok" for result in results], bool),
        np.array([result.scores[result.best] for result in results]),
        np.array([sample.result.scores[sample.ground_truth] for sample in predictions]),
        np.array([sample.group for sample in predictions], int),
        classes,
    )
    return {
        "images": len(predictions),
        "recordings": len({sample.group for sample in predictions if sample.seconds is not None}),
        "declined": count_abstentions(predictions),
        **metrics,
    }


def count_abstentions(predictions: Sequence[SamplePrediction]) -> dict[str, int]:
    """Return the number of predictions without a label, by reason, in alphabetical order."""
    counts = Counter(sample.result.reason for sample in predictions if sample.result.reason)
    return dict(sorted(counts.items()))


def compute_metrics(
    true_indices: NDArray,
    best_indices: NDArray,
    is_ok: NDArray,
    confidences: NDArray,
    true_scores: NDArray,
    groups: NDArray,
    classes: Sequence[str],
) -> JsonObject:
    """Return the accuracy, coverage, per-class, confusion and calibration metrics.

    Each array has one element per image or cell. The indices refer to `classes`. `confidences` has
    the highest score, and `true_scores` the score of the ground-truth class.
    """
    is_correct = true_indices == best_indices
    class_metrics = _compute_class_metrics(true_indices, best_indices, is_ok, classes)
    bins = _sum_by_confidence_bin(confidences, is_correct).T
    calibration_error = compute_calibration_error(confidences, is_correct) if bins.any() else None
    return {
        "accuracy": _compute_mean(is_correct),
        "accuracy_interval": compute_wilson_interval(is_correct, groups),
        "answered": _compute_mean(is_ok),
        "answered_accuracy": _compute_mean(is_correct[is_ok]),
        "answered_accuracy_interval": compute_wilson_interval(is_correct[is_ok], groups[is_ok]),
        "macro_f1": _compute_mean([row["f1"] for row in class_metrics.values() if row["images"]]),
        "calibration_error": _round_metric(calibration_error),
        "log_loss": _round_metric(_compute_mean(-np.log(np.maximum(true_scores, _MIN_SCORE)))),
        "classes": class_metrics,
        "confusion": _build_confusion_matrix(true_indices, best_indices, classes),
        "calibration": [
            {"bin": index, "images": int(count)}
            | {"confidence": _round_metric(score_sum / count), "accuracy": float(hits / count)}
            for index, (count, score_sum, hits) in enumerate(bins)
            if count
        ],
    }


def compute_wilson_interval(is_correct: ArrayLike, groups: ArrayLike) -> list[float] | None:
    """Return Wilson's 95% interval of the accuracy as [low, high], or None without samples.

    The errors within a group, such as one recording, are correlated, so each group counts as one
    trial. Groups of unequal sizes n count as Kish's effective number of trials, (Σn)² / Σn².
    A test compares the result with statsmodels, which takes a second to import.
    """
    if (accuracy := _compute_mean(is_correct)) is None:
        return None
    group_sizes = np.unique(groups, return_counts=True)[1].astype(float)
    z2_over_n = _Z_95**2 * (group_sizes**2).sum() / group_sizes.sum() ** 2
    margin = math.sqrt(z2_over_n * accuracy * (1 - accuracy) + z2_over_n**2 / 4)
    center = accuracy + z2_over_n / 2
    low, high = (float((center + offset) / (1 + z2_over_n)) for offset in (-margin, margin))
    return [min(max(low, 0.0), accuracy), max(min(high, 1.0), accuracy)]


def compute_permutation_p_value(group_differences: NDArray) -> float:
    """Return the one-sided p-value of the paired permutation test on `sum(group_differences)`.

    Under the null hypothesis, each difference is as likely to be negative as positive. Zeros carry
    no evidence. Above _MAX_EXACT_COUNT other differences, the normal approximation is used.
    """
    differences = group_differences[group_differences != 0]
    if len(differences) > _MAX_EXACT_COUNT:
        # Half the smallest step of the sum corrects for continuity, as in McNemar's test.
        corrected_sum = differences.sum() - np.abs(differences).min()
        z_score = corrected_sum / math.sqrt(differences @ differences)
        return math.erfc(z_score / math.sqrt(2)) / 2
    null_sums = np.zeros(1)
    for difference in differences:
        null_sums = np.concatenate([null_sums + difference, null_sums - difference])
    return float(np.mean(null_sums >= differences.sum() - 1e-9))


def compute_calibration_error(confidences: ArrayLike, is_correct: ArrayLike) -> float:
    """Return the expected calibration error, from 0 to 1.

    It is the mean of |confidence − accuracy| over bins of equal width, weighted by their counts.
    """
    counts, confidence_sums, hit_counts = _sum_by_confidence_bin(confidences, is_correct)
    return float(np.abs(confidence_sums - hit_counts).sum() / counts.sum())


def _sum_by_confidence_bin(confidences: ArrayLike, is_correct: ArrayLike) -> NDArray:
    """Return the sample counts, confidence sums and correct counts, with shape (3, BIN_COUNT).

    Bin i covers the confidences in (i / BIN_COUNT, (i + 1) / BIN_COUNT].
    """
    scores, hits = np.asarray(confidences, float), np.asarray(is_correct, float)
    bins = np.searchsorted(np.arange(1, BIN_COUNT) / BIN_COUNT, scores)
    return np.array([np.bincount(bins, weights, BIN_COUNT) for weights in (None, scores, hits)])


def _compute_class_metrics(
    true_indices: NDArray, best_indices: NDArray, is_ok: NDArray, classes: Sequence[str]
) -> dict[str, JsonObject]:
    """Return each class's precision, recall, F1 and coverage, and the precision of its labels.

    The first three equal scikit-learn's, which takes longer to import than 1,000 images to score.
    """

    def count_by_class(indices: NDArray) -> list[int]:
        return np.bincount(indices, minlength=len(classes)).tolist()

    is_correct = true_indices == best_indices
    support, predicted = count_by_class(true_indices), count_by_class(best_indices)
    correct, covered = count_by_class(true_indices[is_correct]), count_by_class(true_indices[is_ok])
    labelled = count_by_class(best_indices[is_ok])
    labelled_correct = count_by_class(best_indices[is_ok & is_correct])
    return {
        name: {
            "images": support[index],
            "precision": compute_ratio(correct[index], predicted[index]),
            "recall": compute_ratio(correct[index], support[index]),
            "f1": compute_ratio(2 * correct[index], support[index] + predicted[index]),
            "answered": compute_ratio(covered[index], support[index]),
            "ok_count": labelled[index],
            "ok_precision": compute_ratio(labelled_correct[index], labelled[index]),
        }
        for index, name in enumerate(classes)
    }


def _build_confusion_matrix(
    true_indices: NDArray, best_indices: NDArray, classes: Sequence[str]
) -> dict[str, dict[str, int]]:
    """Return counts as `matrix[ground_truth][best]`. Zeros are omitted, to avoid quadratic size."""
    matrix: dict[str, dict[str, int]] = {name: {} for name in classes}
    pair_counts = Counter(zip(true_indices.tolist(), best_indices.tolist(), strict=True))
    for (true_index, best_index), count in sorted(pair_counts.items()):
        matrix[classes[true_index]][classes[best_index]] = count
    return matrix


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return `numerator / denominator`, or None if the denominator is zero."""
    return numerator / denominator if denominator else None


def _compute_mean(values: ArrayLike) -> float | None:
    """Return the mean of `values`, or None if there are none."""
    array = np.asarray(values, float)
    return float(array.mean()) if array.size else None


def _round_metric(value: float | None) -> float | None:
    return None if value is None else round(float(value), _DECIMAL_COUNT)
