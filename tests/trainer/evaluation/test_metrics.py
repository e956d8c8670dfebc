import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import metrics as reference
from statsmodels.stats.proportion import proportion_confint

from scenewise.common.formatting import format_scores
from scenewise.decision.results import Prediction
from scenewise.decision.thresholds import apply_thresholds
from scenewise_trainer.evaluation.metrics import (
    compute_calibration_error,
    compute_wilson_interval,
    summarize_label_predictions,
)
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.results import MAX_ERROR_COUNT, select_top_errors
from scenewise_trainer.evaluation.tasks import LabelTask

CLASSES = ["b", "a", "d", "c"]  # not sorted, so that index order and name order differ
CONFIDENT_B, UNCERTAIN_B = [0.9, 0.1, 0, 0], [0.6, 0.4, 0, 0]  # scores; the threshold is 0.7
TASK = LabelTask(SimpleNamespace(classes=CLASSES))


def build_sample(ground_truth, scores, group=0, novelty=0.5, image_fault=None):
    prediction = Prediction(dict(zip(CLASSES, scores, strict=True)), novelty, image_fault)
    result = apply_thresholds(prediction, dict.fromkeys(CLASSES, 0.7))
    return SamplePrediction(Path("x.png"), None, ground_truth, group, result)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet([0.4] * 4, 300)
    ground_truth = [str(rng.choice(CLASSES, p=row)) for row in scores]
    best = [CLASSES[index] for index in scores.argmax(axis=1)]
    samples = list(map(build_sample, ground_truth, scores.tolist(), range(300)))
    metrics = summarize_label_predictions(samples, CLASSES)

    expected = reference.classification_report(ground_truth, best, output_dict=True)
    assert metrics["accuracy"] == pytest.approx(expected["accuracy"])
    assert metrics["macro_f1"] == pytest.approx(expected["macro avg"]["f1-score"])
    for name, row in metrics["classes"].items():
        values = [row[key] for key in ("precision", "recall", "f1", "images")]
        assert values == pytest.approx(list(expected[name].values()))
    matrix = [[metrics["confusion"][row].get(column, 0) for column in CLASSES] for row in CLASSES]
    assert matrix == reference.confusion_matrix(ground_truth, best, labels=CLASSES).tolist()
    log_loss = reference.log_loss(ground_truth, scores[:, np.argsort(CLASSES)])
    assert metrics["log_loss"] == pytest.approx(log_loss, abs=1e-6)
    bins = metrics["calibration"]
    gap_sum = sum(row["images"] * abs(row["accuracy"] - row["confidence"]) for row in bins)
    assert metrics["calibration_error"] == pytest.approx(gap_sum / 300, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_calibration_error_matches_reference(seed):
    rng, bin_count = np.random.default_rng(seed), 15
    confidences = np.r_[rng.random(500), np.arange(1, bin_count + 1) / bin_count]
    is_correct = rng.random(len(confidences)) < confidences**2 + 0.2
    expected = 0
    for index in range(bin_count):
        in_bin = (index / bin_count < confidences) & (confidences <= (index + 1) / bin_count)
        expected += in_bin.mean() * abs(confidences[in_bin].mean() - is_correct[in_bin].mean())
    error = compute_calibration_error(confidences.tolist(), is_correct)
    assert error == pytest.approx(expected)


@pytest.mark.parametrize("correct_count", [0, 1, 37, 50])
def test_interval_of_independent_images_matches_statsmodels(correct_count):
    interval = compute_wilson_interval(np.arange(50) < correct_count, np.arange(50))
    assert interval == pytest.approx(proportion_confint(correct_count, 50, method="wilson"))


def test_more_frames_of_same_recordings_do_not_narrow_interval():
    is_correct, groups = np.arange(10) < 8, np.arange(10)
    interval = compute_wilson_interval(is_correct.repeat(500), groups.repeat(500))
    assert interval == pytest.approx(compute_wilson_interval(is_correct, groups))


def test_interval_contains_true_accuracy_for_correlated_groups_of_unequal_size():
    rng, hit_count = np.random.default_rng(0), 0
    for _ in range(300):
        sizes, is_correct = rng.integers(5, 300, 12), rng.random(12) < 0.85
        low, high = compute_wilson_interval(is_correct.repeat(sizes), np.arange(12).repeat(sizes))
        hit_count += low <= 0.85 <= high
    assert hit_count / 300 >= 0.93


def test_abstentions_count_for_accuracy_but_not_for_coverage():
    samples = [
        build_sample("b", CONFIDENT_B),
        build_sample("d", CONFIDENT_B),
        build_sample("b", UNCERTAIN_B),
        build_sample("b", CONFIDENT_B, novelty=2),
        build_sample("b", CONFIDENT_B, image_fault="black"),
    ]
    metrics = summarize_label_predictions(samples, CLASSES)
    assert (metrics["accuracy"], metrics["answered"]) == (0.8, 0.4)
    assert metrics["answered_accuracy"] == 0.5
    assert metrics["declined"] == {"black": 1, "uncertain": 1, "unfamiliar": 1}
    assert metrics["classes"]["d"]["precision"] is None
    assert np.isfinite(metrics["log_loss"])  # although one true class scored zero


def test_class_table_has_precision_of_ok_labels():
    samples = [build_sample(ground_truth, CONFIDENT_B) for ground_truth in "bbba"]
    samples += [build_sample("a", UNCERTAIN_B), build_sample("b", [0, 0, 1, 0])]
    metrics = summarize_label_predictions(samples, CLASSES)
    values = [(row["ok_count"], row["ok_precision"]) for row in metrics["classes"].values()]
    assert values == [(4, 0.75), (0, None), (1, 0), (0, None)]
    *_, header, row_b, row_a, row_d = format_scores(metrics, "Accuracy")
    assert header.endswith("coverage  ok labels  ok precision")
    assert [row.split()[-3:] for row in (row_b, row_a, row_d)] == [
        ["100.0%", "4", "75.0%"],
        ["50.0%", "0", "-"],
        ["-", "1", "0.0%"],  # no image is of class d, but one has that label
    ]

    for row in metrics["classes"].values():  # as in the manifest of an older model
        del row["ok_count"], row["ok_precision"]
    assert list(format_scores(metrics, "Accuracy"))[-3].endswith("F1  coverage")


def build_errors(stem, score, groups, novelty=0.5):
    """Return a sample of class `a`, predicted as `b`, for each element of `groups`."""
    samples = [build_sample("a", [score, 1 - score, 0, 0], group, novelty) for group in groups]
    return [replace(sample, file=Path(f"{stem}{index}")) for index, sample in enumerate(samples)]


def test_wrong_labels_precede_abstained_errors_of_any_score():
    abstained = build_errors("abstained", 0.99, range(30), novelty=2)
    wrong = build_errors("wrong", 0.8, [0] * 5)
    assert select_top_errors(TASK, abstained + wrong) == wrong + abstained[1 : MAX_ERROR_COUNT - 4]


def test_wrong_labels_of_one_group_do_not_displace_other_groups():
    burst, other = build_errors("burst", 0.99, [0] * 30), build_errors("other", 0.8, [1])
    assert select_top_errors(TASK, other + burst) == burst[: MAX_ERROR_COUNT - 1] + other


def test_metrics_without_samples_are_null():
    metrics = json.loads(json.dumps(summarize_label_predictions([], CLASSES), allow_nan=False))
    assert metrics["images"] == 0
    assert metrics["accuracy"] is metrics["accuracy_interval"] is None
    assert metrics["calibration_error"] is None
