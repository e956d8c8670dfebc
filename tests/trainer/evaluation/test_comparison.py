import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest, permutation_test

from scenewise.decision.results import Result
from scenewise_trainer.evaluation.api import evaluate_model
from scenewise_trainer.evaluation.cells import GridPrediction
from scenewise_trainer.evaluation.comparison import compare_models
from scenewise_trainer.evaluation.leakage import TrainingOverlap
from scenewise_trainer.evaluation.metrics import compute_permutation_p_value
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.replay import DecisionInterval
from scenewise_trainer.evaluation.scoring import ScoringResult
from scenewise_trainer.evaluation.tasks import create_task
from scenewise_trainer.evaluation.text_report import format_losses
from tests.support.cli import run_cli
from tests.support.evaluation import ReportPage, run_failing, run_json


def compare(old_scores, new_scores, grid_shape=None):
    """Return the comparison of two stub models that have the classes `a` and `b`."""
    file = SimpleNamespace(manifest=SimpleNamespace(method=""))
    model = SimpleNamespace(id="", grid_shape=grid_shape, classes=("a", "b"), file=file)
    return compare_models(create_task(model), new_scores, model, old_scores)


def find_overall_losses(old_scores, new_scores):
    losses = compare(old_scores, new_scores)["losses"]
    return {(loss["on"], loss["figure"]) for loss in losses if loss["class"] is None}


def build_scores(stills=(), videos=()):
    """Each group is a string with a letter per image: `a` is correct, `b` wrong, `?` abstained."""
    scores = ScoringResult(overlap=TrainingOverlap([], True, False))
    for group, letters in enumerate([*stills, *videos]):
        is_video = group >= len(stills)
        for index, letter in enumerate(letters):
            label = None if letter == "?" else letter
            result = Result("", None, label, None, label or "a", {}, 0)
            file = Path(f"{group}.mp4" if is_video else f"{group}-{index}.png")
            timestamp_s = index / 10 if is_video else None
            scores.predictions.append(SamplePrediction(file, timestamp_s, "a", group, result))
            if is_video:
                interval = DecisionInterval(timestamp_s, (index + 1) / 10, "a", label)
                scores.decision_intervals.setdefault((file, None), []).append(interval)
    return scores


def build_scores_with_errors(wrong_count, group_size):
    """Return the scores of 199 stills, of which the first `wrong_count` have a wrong label."""
    letters = ("b" * wrong_count).ljust(199, "a")
    return build_scores([letters[start:][:group_size] for start in range(0, 199, group_size)])


def build_grid_scores(wrong_count):
    """Return the scores of four 10×10 grids, with `wrong_count` wrong labels in the first."""
    scores = ScoringResult(overlap=TrainingOverlap([], True, False))
    for group in range(4):
        labels = np.where(np.arange(100).reshape(10, 10) < wrong_count * (group == 0), "b", "a")
        grid = {"rows": 10, "columns": 10, "region": (0, 0, 1, 1)}
        grid |= dict.fromkeys(("best", "label"), labels.tolist())
        result = SimpleNamespace(grid=grid, scores=dict.fromkeys("ab"))
        arrays = dict.fromkeys(("best_indices", "is_ok", "confidences", "true_scores"))
        arrays["true_indices"] = np.zeros((10, 10), int)
        sample = GridPrediction(Path(f"{group}.png"), None, "a", group, result, **arrays)
        scores.predictions.append(sample)
    return scores


@pytest.mark.parametrize("seed", range(5))
def test_p_value_matches_scipy(seed):
    gains = np.random.default_rng(seed).normal(0.3, 1, 9)
    expected = permutation_test([gains], np.sum, permutation_type="samples", alternative="greater")
    assert compute_permutation_p_value(np.append(gains, [0] * 20)) == pytest.approx(expected.pvalue)


def test_p_value_of_many_differences_approximates_sign_test():
    p_value = compute_permutation_p_value(np.repeat([1.0, -1.0], [32, 15]))
    assert p_value == pytest.approx(binomtest(32, 47, alternative="greater").pvalue, rel=0.1)


def test_burst_counts_as_one_trial_except_for_wrong_labels():
    others = ["a"] * 40
    old, new = build_scores([*"a" * 12, *others]), build_scores([*"b" * 12, *others])
    expected = {("stills", "accuracy"), ("stills", "right"), ("stills", "wrong")}
    assert find_overall_losses(old, new) == expected
    old, new = build_scores(["a" * 100, *others]), build_scores(["b" * 100, *others])
    assert find_overall_losses(old, new) == {("stills", "wrong")}


@pytest.mark.parametrize("group_size", [1, 20, 199])
@pytest.mark.parametrize(
    ("old_count", "new_count", "is_loss"),
    [(1, 7, True), (0, 5, True), (0, 4, False), (1, 5, False), (4, 9, False), (30, 36, False)],
)
def test_rise_in_wrong_labels_is_loss_for_any_group_size(old_count, new_count, is_loss, group_size):
    old, new = (build_scores_with_errors(count, group_size) for count in (old_count, new_count))
    assert find_overall_losses(old, new) == ({("stills", "wrong")} if is_loss else set())


@pytest.mark.parametrize(
    ("old_count", "new_count", "expected"), [(2, 14, "loss"), (14, 2, "gain"), (50, 80, None)]
)
def test_rise_in_wrong_cells_is_loss(old_count, new_count, expected):
    comparison = compare(build_grid_scores(old_count), build_grid_scores(new_count), (10, 10))
    assert comparison["stills"]["wrong"]["change"] == expected


def test_errors_that_move_to_other_images_are_noise():
    old, new = build_scores("b" * 20 + "a" * 80), build_scores("a" * 76 + "b" * 24)
    assert not find_overall_losses(old, new)


def test_gross_change_is_loss_in_few_groups_but_not_in_one_image():
    old, new = build_scores(["aaaa"] * 3), build_scores(["bbbb"] * 3)
    assert ("stills", "accuracy") in find_overall_losses(old, new)
    assert not find_overall_losses(build_scores(["a", "a"]), build_scores(["b", "a"]))


def test_gains_on_stills_do_not_hide_wrong_time_on_one_video():
    old = build_scores([*"?" * 38, "a", "a"], ["a" * 196 + "b" * 4])
    comparison = compare(old, build_scores("a" * 40, ["a" * 180 + "b" * 20]))
    assert comparison["stills"]["right"] == {"old": 0.05, "new": 1, "change": "gain"}
    expected = {"old": 0.02, "new": 0.1, "change": "loss"}
    assert comparison["video"]["wrong"] == pytest.approx(expected)
    assert comparison["groups"][0]["file"] == "40.mp4"
    assert not find_overall_losses(old, build_scores("a" * 40, ["a" * 194 + "b" * 6]))


def test_label_that_starts_between_frames_is_counted():
    new = build_scores(videos=["a?"])
    (intervals,) = new.decision_intervals.values()
    intervals[1:] = DecisionInterval(0.1, 0.15, "a", None), DecisionInterval(0.15, 0.2, "a", "b")
    assert compare(build_scores(videos=["aa"]), new)["video"]["wrong"]["new"] == pytest.approx(0.25)


def copy_with_other_classes(source_directory, directory):
    for name, source in {"City": "city", "coast": "coast", "forest": "field"}.items():
        shutil.copytree(source_directory / source, directory / name)


@pytest.fixture(scope="module")
def other_model_path(synthetic_dataset, build_shared, train_model):
    """A model with another view, which calls fields `forest` and spells `City` with a capital."""
    data_path = build_shared("other-classes", partial(copy_with_other_classes, synthetic_dataset))
    return train_model(data_path, "--copies=0", "--region=0,0.2,1,1").model_path


@pytest.mark.slow
def test_model_has_no_loss_against_itself(model_path, write_test_data):
    evaluation = evaluate_model(model_path, write_test_data(), baseline_path=model_path)
    accuracy, comparison = evaluation.results["accuracy"], evaluation.results["against"]
    assert comparison["stills"]["accuracy"] == {"old": accuracy, "new": accuracy, "change": None}
    assert comparison["video"] is None
    assert not evaluation.has_regression


@pytest.mark.usefixtures("no_causality_plots")
def test_loss_sets_exit_code_and_appears_in_every_output(
    model_path, model, other_model_path, write_segments, tmp_path
):
    csv_path, report_path = write_segments(("city", 0, 0.4), ("field", 6, 7)), tmp_path / "a.html"
    command = ["evaluate", other_model_path, csv_path, "--against", model_path]
    json_run, text_run = run_cli(*command, "--json", "--report", report_path), run_cli(*command)
    assert json_run.exit_code == text_run.exit_code == 3
    results = json.loads(json_run.stdout)
    comparison = results["against"]
    assert (comparison["added"], comparison["dropped"]) == ([], ["field"])
    assert {loss["class"] for loss in comparison["losses"]} >= {None, "field"}
    assert list(comparison["classes"]) == ["City", "field"]
    loss = {"class": None, "on": "video", "figure": "wrong"} | comparison["video"]["wrong"]
    (line,) = format_losses(create_task(model), {"losses": [loss]})
    assert f"{loss['new']:.1%}" in line
    report_text = " ".join(ReportPage(report_path).texts["against"])
    assert line in text_run.stdout and line in json_run.stderr and line in report_text

    reverse_results = run_json("evaluate", model_path, csv_path, "--against", other_model_path)
    assert not reverse_results["against"]["losses"]
    for key, replay in ("old", reverse_results["replay"]), ("new", results["replay"]):
        assert loss[key] == pytest.approx(replay["wrong_s"] / replay["seconds"])


def test_training_data_of_either_model_is_excluded(
    model_path, other_model_path, small_dataset, write_test_data
):
    data_path = write_test_data({"coast": "coast"})
    shutil.copytree(small_dataset / "forest", data_path / "forest")  # in `model_path`'s data only
    for new_path, old_path in (other_model_path, model_path), (model_path, other_model_path):
        comparison = evaluate_model(new_path, data_path, baseline_path=old_path).results["against"]
        assert (comparison["stills"]["images"], list(comparison["classes"])) == (5, ["coast"])
    shutil.rmtree(data_path / "coast")
    error = run_failing("evaluate", other_model_path, data_path, "--against", model_path)
    assert all(str(path) in error for path in (data_path, model_path, other_model_path))


def test_baseline_without_common_class_is_rejected(model_path, other_model_path, write_test_data):
    data_path = write_test_data({"field": "field"})
    error = run_failing("evaluate", model_path, data_path, "--against", other_model_path)
    assert str(other_model_path) in error and "'City', 'coast', 'forest'" in error
