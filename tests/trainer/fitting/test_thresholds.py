"""Calibration: the temperature, the confidence thresholds and the other limits."""

import numpy as np
import pytest
from scipy.special import softmax
from statsmodels.stats.proportion import proportion_confint

from scenewise_trainer.fitting.calibration import fit_fault_limits, fit_near_limit
from scenewise_trainer.fitting.temperature import fit_temperature
from scenewise_trainer.fitting.thresholds import (
    CELL_CLASS_CRITERION,
    LABEL_CLASS_CRITERION,
    HeldOutLogits,
    HeldOutPredictions,
    fit_confidence,
    fit_thresholds,
)


def generate_logits(count, separation, seed=0, group_size=1):
    """Return logits that are the true log odds of three classes, the labels and the groups."""
    rng = np.random.default_rng(seed)
    groups = np.arange(count) // group_size
    logits = separation * (separation * np.eye(3)[groups % 3] + rng.normal(size=(count, 3)))
    return logits, groups % 3, groups


def calibrate(logits, labels, groups, precision=0.98):
    held_out = HeldOutLogits(logits, labels, np.arange(len(labels)))
    return fit_confidence(
        held_out, groups, np.ones(len(labels), bool), precision, LABEL_CLASS_CRITERION
    )


def measure_coverage_and_precision(calibration, logits, labels, _groups):
    temperature, thresholds = calibration
    scores = softmax(logits / temperature, axis=1)
    best_classes = scores.argmax(axis=1)
    is_ok = scores.max(axis=1) >= np.array(thresholds.fill_unsupported(np.inf))[best_classes]
    return is_ok.mean(), (best_classes == labels)[is_ok].sum() / max(is_ok.sum(), 1)


def build_predictions(group_count, group_size=1, error_count=0, confidence=1.0):
    """Return predictions of class 0, of which the first `error_count` are wrong."""
    sample_indices = np.arange(group_count * group_size)
    confidences = np.full(len(sample_indices), confidence)
    return HeldOutPredictions(
        0 * sample_indices,
        confidences,
        sample_indices < error_count,
        sample_indices // group_size,
        sample_indices,
    )


@pytest.mark.parametrize("separation", [1.8, 2.6])
@pytest.mark.parametrize("precision", [0.9, 0.98, 0.995])
def test_precision_holds_on_new_samples_without_needless_abstention(separation, precision):
    calibration = calibrate(*generate_logits(6000, separation), precision)
    coverage, measured_precision = measure_coverage_and_precision(
        calibration, *generate_logits(50_000, separation, seed=1)
    )
    assert 1 - measured_precision < 1.5 * (1 - precision)
    assert 1 - measured_precision > 0.5 * (1 - precision) or coverage > 0.85


@pytest.mark.parametrize(("count", "error_count"), [(100, 1), (200, 2), (1000, 10)])
def test_bound_for_independent_predictions_matches_statsmodels(count, error_count):
    predictions = build_predictions(count, 1, error_count, confidence=1 - error_count / count)
    expected, _ = proportion_confint(count - error_count, count, alpha=0.2, method="jeffreys")
    thresholds = fit_thresholds(predictions, 1, 0.98, LABEL_CLASS_CRITERION)
    assert thresholds.precision_bound == pytest.approx(expected, abs=1e-4)
    assert thresholds.group_count == count


@pytest.mark.parametrize(("group_size", "min_group_count"), [(1, 13), (1000, 7)])
def test_too_few_groups_give_no_threshold_regardless_of_their_size(group_size, min_group_count):
    has_threshold = [
        fit_thresholds(
            build_predictions(count, group_size), 1, 0.98, LABEL_CLASS_CRITERION
        ).by_class
        != [None]
        for count in range(20)
    ]
    assert has_threshold == [count >= min_group_count for count in range(20)]


@pytest.mark.parametrize("seed", range(10))
def test_three_groups_per_class_give_no_threshold_if_one_group_fails(seed):
    logits, labels, groups = generate_logits(450, 4, seed, group_size=50)
    logits[:50] = np.roll(logits[:50], 1, axis=1)
    assert calibrate(logits, labels, groups)[1].by_class == [None] * 3


def test_long_recording_does_not_mask_the_errors_of_other_groups():
    long_recording = (
        np.tile([[9.0, 0, 0]], (20_000, 1)),
        np.zeros(20_000, int),
        np.full(20_000, 600),
    )
    combined = map(np.concatenate, zip(generate_logits(600, 2), long_recording, strict=True))
    assert (
        measure_coverage_and_precision(calibrate(*combined), *generate_logits(20_000, 2, seed=1))[1]
        > 0.96
    )


@pytest.mark.parametrize("criterion", [LABEL_CLASS_CRITERION, CELL_CLASS_CRITERION])
def test_rare_imprecise_class_is_not_masked_by_a_common_precise_one(criterion):
    predictions = build_predictions(5000, error_count=20, confidence=0.999)
    predictions.predicted_classes[:50] = 1
    common_threshold, rare_threshold = fit_thresholds(predictions, 2, 0.98, criterion).by_class
    assert common_threshold < 0.999 and rare_threshold is None
    predictions.confidences[:20] = 0.99  # now a threshold of its own excludes the errors
    common_threshold, rare_threshold = fit_thresholds(predictions, 2, 0.98, criterion).by_class
    assert common_threshold < 0.99 < rare_threshold < 0.999


def test_threshold_excludes_confidences_that_were_hardly_observed():
    predictions = build_predictions(300, confidence=0.999)
    predictions.confidences[0] = 0.55
    assert fit_thresholds(predictions, 1, 0.98, LABEL_CLASS_CRITERION).by_class[0] > 0.97


def test_near_limit_tightens_until_held_out_predictions_are_precise():
    novelties = np.linspace(0.5, 1.5, 101)
    assert fit_near_limit(novelties, novelties > 1.01, 0.98) == 1
    assert fit_near_limit(novelties, novelties > 0.825, 0.98) == 0.82
    assert fit_near_limit(novelties, novelties > 0, 0.98) == 0.6


def test_temperature_recovers_the_scale_of_the_logits():
    logits, labels, _ = generate_logits(5000, 2)
    assert fit_temperature(7 * logits, labels) == pytest.approx(7, 0.1)


def test_small_class_that_resembles_a_fault_gets_its_own_limit():
    labels = (np.arange(5000) < 20).astype(int)
    scores = np.random.default_rng(0).normal(0, 0.15, (5000, 2)) + labels[:, None] * [1, 0]
    limits = np.array(fit_fault_limits(scores, labels, 2))
    is_flagged = (scores > limits[labels]).any(axis=1)
    assert limits[0].max() < 0.6 and is_flagged.mean() < 0.015 and is_flagged[:20].sum() <= 2
