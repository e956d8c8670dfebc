"""Confidence thresholds for a new location, from a Jeffreys interval on the held-out error rate.

The interval is that of Brown, Cai and DasGupta (2001): after e errors in n trials, the rate has
the distribution Beta(e + 1/2, n − e + 1/2). Predictions within a group are correlated, so n is
Kish's effective sample size (1965). docs/methods.md states the whole rule.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, expit, softmax

from scenewise_trainer.fitting.temperature import fit_temperature

DEFAULT_PRECISION = 0.98  # the fraction of `ok` labels that must be correct
INTRACLASS_CORRELATION = 0.5  # within a group, so no class in it counts as over two trials
CANDIDATE_THRESHOLDS = expit(np.arange(0.1, 9, 0.05)).round(5)  # from 0.525, denser towards 1


class Criterion(NamedTuple):
    """The `quantile` of the error rate must be at most `factor` × (1 − target precision).

    A small count of errors is mostly noise. The calibrated confidences predict that count with less
    variance, but may be biased. `count_weight` is the observed count's share in their mean.
    """

    quantile: float
    factor: float
    count_weight: float = 0.5

    def estimate_error_rate(self, counts: NDArray) -> NDArray:
        """Return the error rate's `quantile` for each entry of `counts`, or 1 with no trials.

        The first axis of `counts` is that of `_count_errors`.
        """
        trials, total_weight, observed, predicted = counts
        error_weight = self.count_weight * observed + (1 - self.count_weight) * predicted
        errors = trials * error_weight / np.maximum(total_weight, 1e-12)
        rates = betaincinv(errors + 0.5, trials - errors + 0.5, self.quantile)
        return np.where(trials > 0, rates, 1)

    def is_met(self, counts: NDArray, precision: float) -> NDArray[np.bool_]:
        """Return whether each entry of `counts` has trials and meets the target `precision`."""
        max_error_rate = self.factor * (1 - precision)
        return (self.estimate_error_rate(counts) <= max_error_rate) & (counts[0] > 0)


MEDIAN_CRITERION, BOUND_CRITERION = Criterion(0.5, 1), Criterion(0.9, 5)  # for all classes together
LABEL_CLASS_CRITERION = Criterion(0.5, 3.5)  # for each class alone
CELL_CLASS_CRITERION = Criterion(0.75, 5, count_weight=1)  # cells of a rare class are overconfident


class HeldOutLogits(NamedTuple):
    """One row for each sample or grid cell, from a model that was fitted without its group."""

    logits: NDArray  # (row, class), with −∞ for a class that the model lacks
    labels: NDArray[np.int64]
    sample_indices: NDArray[np.int64]


class HeldOutPredictions(NamedTuple):
    """One entry for each sample or grid cell, from a model that was fitted without its group."""

    predicted_classes: NDArray[np.int64]
    confidences: NDArray
    is_wrong: NDArray[np.bool_]
    groups: NDArray[np.int64]
    sample_indices: NDArray[np.int64]


@dataclass(frozen=True)
class Thresholds:
    by_class: list[float | None]  # None for a class that no threshold makes precise enough
    precision_bound: float | None = None  # the lower end of the interval
    group_count: int = 0  # with a prediction that reaches its threshold

    def fill_unsupported(self, value: float) -> list[float]:
        """Return each class's threshold, with `value` for the classes that have none."""
        return [value if threshold is None else threshold for threshold in self.by_class]


def fit_confidence(
    rows: HeldOutLogits, groups: NDArray, is_usable: NDArray, precision: float, criterion: Criterion
) -> tuple[float, Thresholds]:
    """Return the temperature for all `rows`, and the thresholds for those of the usable samples.

    `groups` and `is_usable` are indexed by sample. `precision` and `criterion` are as in
    `fit_thresholds`.
    """
    temperature = fit_temperature(rows.logits, rows.labels)
    logits, labels, samples = (column[is_usable[rows.sample_indices]] for column in rows)
    scores = softmax(logits / temperature, axis=1)
    classes, confidences = scores.argmax(axis=1), scores.max(axis=1)
    held_out = HeldOutPredictions(classes, confidences, classes != labels, groups[samples], samples)
    return temperature, fit_thresholds(held_out, logits.shape[1], precision, criterion)


def fit_thresholds(
    predictions: HeldOutPredictions, class_count: int, precision: float, criterion: Criterion
) -> Thresholds:
    """Return the lowest thresholds at which `predictions` reach the target `precision` in total.

    Each class must also meet `criterion` on its own.
    """
    if not len(predictions.confidences):
        return Thresholds([None] * class_count)
    # A confidence that hardly any prediction had is untested, unless it reaches the target itself.
    lowest = min(np.quantile(predictions.confidences, 1 - precision), precision)
    first_index = max(np.searchsorted(CANDIDATE_THRESHOLDS, lowest, "right") - 1, 0)
    candidates = CANDIDATE_THRESHOLDS[first_index:]
    counts = _count_errors(predictions, class_count, candidates)

    is_class_precise = criterion.is_met(counts, precision)  # (class, candidate)
    # Under each common threshold, a class takes the next candidate at which it is precise.
    indices = np.where(is_class_precise, np.arange(len(candidates)), len(candidates))
    indices = np.minimum.accumulate(indices[:, ::-1], axis=1)[:, ::-1]
    padded_counts = np.pad(counts, [(0, 0), (0, 0), (0, 1)])  # for a class that always abstains
    pooled_counts = np.take_along_axis(padded_counts, indices[None], axis=2).sum(axis=1)
    is_precise = MEDIAN_CRITERION.is_met(pooled_counts, precision)
    is_precise &= BOUND_CRITERION.is_met(pooled_counts, precision)
    if not is_precise.any():
        return Thresholds([None] * class_count)
    common_index = is_precise.argmax()
    thresholds = np.append(candidates, np.inf)[indices[:, common_index]]
    is_accepted = predictions.confidences >= thresholds[predictions.predicted_classes]
    return Thresholds(
        [value if np.isfinite(value) else None for value in thresholds.tolist()],
        round(1 - float(BOUND_CRITERION.estimate_error_rate(pooled_counts[:, common_index])), 4),
        len(np.unique(predictions.groups[is_accepted])),
    )


def _count_errors(held_out: HeldOutPredictions, class_count: int, thresholds: NDArray) -> NDArray:
    """Return sums over the predictions that reach each threshold, as (4, class, threshold).

    The four sums are the effective number of trials, the total weight, the weight of the observed
    errors, and the weight of the errors that the confidences predict.
    """
    classes, confidences, is_wrong, groups, sample_indices = held_out
    _, first_rows = np.unique(sample_indices, return_index=True)
    weights = 1 / _compute_design_effect(np.bincount(groups[first_rows])[groups])
    terms = weights, weights * is_wrong, weights * (1 - confidences)
    # A cluster is the predictions of one class within one group.
    cluster_keys, clusters = np.unique(groups * class_count + classes, return_inverse=True)
    # Thresholds that reject equally many predictions have the same sums, so compute those once.
    rejected_counts = np.searchsorted(np.sort(confidences), thresholds)
    _, distinct, inverse = np.unique(rejected_counts, return_index=True, return_inverse=True)
    counts = np.zeros((4, class_count, len(distinct)))
    for index, threshold in enumerate(thresholds[distinct]):
        is_accepted = confidences >= threshold
        cluster_sizes = np.bincount(clusters[is_accepted], minlength=len(cluster_keys))
        trials = cluster_sizes / _compute_design_effect(cluster_sizes)
        counts[0, :, index] = np.bincount(cluster_keys % class_count, trials, class_count)
        for row, term in enumerate(terms, 1):
            counts[row, :, index] = np.bincount(classes, term * is_accepted, class_count)
    return counts.take(inverse, axis=2)


def _compute_design_effect(sizes: NDArray) -> NDArray:
    """Return how many predictions from a group of each size are worth one independent trial."""
    return 1 + (sizes - 1) * INTRACLASS_CORRELATION
