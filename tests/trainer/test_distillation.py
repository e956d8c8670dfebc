"""`train --unlabelled`. To save time, most tests replace the teacher with a `texture` model."""

import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import scenewise
from scenewise.features.plan import FeaturePlan
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise_trainer.datasets.suggestion_names import format_frame_name
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.distillation import pipeline, student, teacher
from scenewise_trainer.recipe import load_recipe
from scenewise_trainer.training.label_task import LabelTask
from tests.support.cli import run_cli
from tests.support.folds import cross_validate
from tests.support.patterns import generate_patterns
from tests.support.recipes import QUICK_RECIPE, TEXTURE_RECIPE
from tests.support.synthetic_data import write_dataset, write_flight_video

pytestmark = pytest.mark.slow

WEAK_RECIPE = """
side = 40
augment.copies = 0
blocks.mutual_information = { tile = 10, segment = false }
"""


@pytest.fixture(scope="module")
def data(build_shared):
    """A directory with labelled/, unlabelled/, and the recipes of a student and two teachers."""

    def write_files(directory):
        (directory / "student.toml").write_text(WEAK_RECIPE)
        (directory / "teacher.toml").write_text(TEXTURE_RECIPE)
        (directory / "quick-teacher.toml").write_text(QUICK_RECIPE)
        write_dataset(directory / "labelled", images_per_class=12)
        (directory / "unlabelled").mkdir()
        for name in CLASSES:
            for seed in range(100, 110):
                path = directory / f"unlabelled/{name}{seed}.png"
                cv2.imwrite(str(path), draw_landscape(name, seed))

    return build_shared("distillation", write_files)


@pytest.fixture
def train_student(run_training, data, monkeypatch):
    """A function that runs `scenewise train` on the labelled data with the weak recipe."""
    monkeypatch.setattr(teacher, "TEACHER_METHOD", str(data / "teacher.toml"))
    return lambda *flags: run_training(data / "labelled", *flags, recipe=WEAK_RECIPE)


@pytest.fixture
def distill(data, monkeypatch):
    """A function that distills, keeps the student even if it is worse, and returns the run.

    It also returns the arguments of `fit_student_splits`, with the descriptors of both datasets.
    """
    monkeypatch.setattr(teacher, "TEACHER_METHOD", str(data / "quick-teacher.toml"))
    inputs = SimpleNamespace()

    def record_inputs(baseline_splits, labelled, unlabelled, *arguments):
        inputs.baseline_splits, inputs.labelled = baseline_splits, labelled
        inputs.unlabelled = unlabelled
        inputs.descriptors = [  # read now, while the cache is open
            [descriptors for *_, descriptors in examples.dataset.iter_rows()]
            for examples in (labelled, unlabelled)
        ]
        return student.fit_student_splits(baseline_splits, labelled, unlabelled, *arguments)

    def distill(*unlabelled_paths, labelled_path=data / "labelled"):
        recipe = load_recipe(str(data / "student.toml"))
        return cross_validate(labelled_path, recipe, unlabelled=unlabelled_paths), inputs

    monkeypatch.setattr(pipeline, "fit_student_splits", record_inputs)
    monkeypatch.setattr(pipeline, "compute_accuracy", lambda _: 1.0)  # the student's
    return distill


def patch_teacher_outputs(monkeypatch, field, transform):
    """Apply `transform` to one field of every `TeacherOutputs`."""
    predict = teacher.Teacher.predict

    def predict_and_transform(*arguments):
        outputs = predict(*arguments)
        return outputs._replace(**{field: transform(getattr(outputs, field))})

    monkeypatch.setattr(teacher.Teacher, "predict", predict_and_transform)


def get_fold(run, path):
    return run.folds.sample_folds[run.samples.files.index(path)]


def test_student_is_ridge_regression_on_teacher_logits(data, distill):
    run, inputs = distill(data / "unlabelled")
    sources = inputs.labelled, inputs.unlabelled
    for index in (0, -1):
        head, baseline = run.splits[index].head, inputs.baseline_splits[index]
        plan = FeaturePlan(inputs.labelled.dataset.extractor, baseline.fitted_parameters)
        features = [plan.compute_features(row) for rows in inputs.descriptors for row in rows]
        is_used = np.concatenate([examples.is_used[index] for examples in sources])
        rows = head.transform_features(np.array(features))[is_used]
        targets = np.concatenate([examples.targets[index] for examples in sources])[is_used]
        weights = student.compute_sample_weights(*sources, index, baseline.classes)
        weights = np.concatenate(weights)[is_used]
        mean_variance = np.cov(rows.T, aweights=weights, bias=True).diagonal().mean()
        alpha = weights.sum() * mean_variance * student.SHRINKAGE / (1 - student.SHRINKAGE)
        expected = Ridge(alpha).fit(rows, targets, weights).predict(rows)
        np.testing.assert_allclose(head.estimator.decision_function(rows), expected, 1e-4, 1e-4)


def test_student_split_is_independent_of_its_held_out_labels(data, distill, monkeypatch):
    def assign_folds_and_mislabel_fold_0(*arguments):
        samples, folds = assign_folds(*arguments)
        labels = samples.labels.copy()
        labels[folds.sample_folds == 0] = labels[folds.sample_folds == 0][::-1]
        return replace(samples, labels=labels), folds

    # Like the thresholds, the novelty limit depends on the other splits, which do see fold 0.
    patch_teacher_outputs(monkeypatch, "is_in_distribution", np.ones_like)
    (original_run, _), assign_folds = distill(data / "unlabelled"), LabelTask.assign_folds
    monkeypatch.setattr(LabelTask, "assign_folds", assign_folds_and_mislabel_fold_0)
    monkeypatch.setattr(teacher, "is_teacher_better", lambda *_: True)
    mislabelled_run, _ = distill(data / "unlabelled")
    is_equal = [
        np.allclose(original.head.estimator.coef_, mislabelled.head.estimator.coef_)
        for original, mislabelled in zip(original_run.splits, mislabelled_run.splits, strict=True)
    ]
    assert is_equal == [True] + [False] * 5


def test_near_duplicate_of_held_out_sample_is_excluded_from_its_split(data, distill, tmp_path):
    sample_path = data / "labelled/city/3.png"
    cv2.imwrite(str(tmp_path / "near.jpg"), np.roll(cv2.imread(str(sample_path)), 3, axis=1))
    run, inputs = distill(tmp_path / "near.jpg", data / "unlabelled")
    is_used = inputs.unlabelled.is_used
    assert not is_used[get_fold(run, sample_path), 0] and is_used[-1, 0]


def test_recording_is_excluded_from_split_that_scores_its_suggested_frame(data, distill, tmp_path):
    write_flight_video(video_path := tmp_path / "flight.avi", ("field",), 3)
    shutil.copytree(data / "labelled", labelled_path := tmp_path / "labelled")
    digest = hashlib.sha256(video_path.read_bytes()).hexdigest()
    frame_path = labelled_path / "city" / format_frame_name(video_path, 1, digest, View())
    cv2.imwrite(str(frame_path), draw_landscape("city", 77))
    run, inputs = distill(video_path, labelled_path=labelled_path)
    is_used = inputs.unlabelled.is_used
    assert is_used[-1].any() and not is_used[get_fold(run, frame_path)].any()


def test_black_and_out_of_distribution_frames_are_not_used(train_student, tmp_path):
    (directory := tmp_path / "unusable").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (3, 96, 96, 3), np.uint8)
    for index, pixels in enumerate([*noise, np.zeros_like(noise[0])]):
        cv2.imwrite(str(directory / f"{index}.png"), pixels)
    result = train_student("--unlabelled", directory)
    file = result.load_model().file
    counts = [file.manifest.teaching[key] for key in ("frames", "unfamiliar", "blind", "taught")]
    assert counts == [4, 3, 1, 0] and "none of the 4" in result.stdout
    assert file.graphs == train_student().load_model().file.graphs


def test_distilled_frames_become_in_distribution(distill, monkeypatch, tmp_path):
    patch_teacher_outputs(monkeypatch, "is_in_distribution", np.ones_like)
    pixels = generate_patterns(1)[0]
    for shift in range(30):
        cv2.imwrite(str(tmp_path / f"{shift}.png"), np.roll(pixels, shift, axis=0))
    run, inputs = distill(tmp_path)
    extractor = inputs.labelled.dataset.extractor
    plan = FeaturePlan(extractor, run.splits[-1].fitted_parameters)
    descriptors = plan.extract_descriptors(extractor.preprocess_frame(Frame(pixels), View()))
    features = plan.compute_features(descriptors)[None]
    student_distance = run.splits[-1].head.compute_distances(features)
    baseline_distance = inputs.baseline_splits[-1].head.compute_distances(features)
    assert student_distance < run.validation.calibrations[-1].novelty_limit < baseline_distance


def test_confidently_labelled_frames_become_exemplars(data, distill):
    run, inputs = distill(data / "unlabelled")
    student_counts = np.bincount(run.splits[-1].evidence.exemplars.labels)
    added_counts = student_counts - np.bincount(
        inputs.baseline_splits[-1].evidence.exemplars.labels
    )
    assert added_counts.sum() >= 20 and added_counts.max() <= 10


def test_student_that_scores_below_baseline_is_discarded(data, train_student, monkeypatch):
    patch_teacher_outputs(monkeypatch, "logits", lambda by_split: [-x for x in by_split])
    result = train_student("--unlabelled", data / "unlabelled")
    file = result.load_model().file
    summary = file.manifest.teaching
    assert summary["taught"] == 0 and summary["taught_accuracy"] < summary["untaught_accuracy"]
    assert "Not distilled" in result.stdout
    assert file.graphs == train_student().load_model().file.graphs


def test_teacher_that_is_no_better_is_not_used(data, train_student):
    flags = "--method", data / "teacher.toml", "--copies=0", "--unlabelled", data / "unlabelled"
    result = train_student(*flags)
    summary = result.load_model().file.manifest.teaching
    assert (summary["teacher_is_better"], summary["taught"]) == (False, 0)
    assert "Not distilled" in result.stdout


def test_evaluate_treats_unlabelled_data_as_training_data(data, train_student, tmp_path):
    training = train_student("--unlabelled", data / "unlabelled")
    assert "Distilled on" in training.stdout
    (class_directory := tmp_path / "test/city").mkdir(parents=True)
    shutil.copy(data / "unlabelled/city100.png", class_directory)
    cv2.imwrite(str(class_directory / "new.png"), draw_landscape("city", 500))
    result = run_cli("evaluate", training.model_path, tmp_path / "test", "--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["images"] == 1


def test_suggest_offers_unlabelled_frames_that_student_is_unsure_of(data, train_student, tmp_path):
    (directory := tmp_path / "patterns").mkdir()
    cv2.imwrite(str(directory / "pattern.png"), generate_patterns(1)[0])
    training = train_student("--unlabelled", data / "unlabelled", "--unlabelled", directory)
    assert training.load_model().file.manifest.teaching["taught"]
    result = run_cli("suggest", directory, "--model", training.model_path, f"--out={tmp_path}/more")
    assert result.exit_code == 0 and len(list(tmp_path.glob("more/*/pattern_*.png"))) == 1


@pytest.mark.parametrize(
    ("unlabelled_name", "flags", "expected_value"),
    [
        ("nowhere", [], "nowhere"),
        ("student.toml", [], "student.toml"),
        ("unlabelled", ["--method=accurate"], "`large_network`"),
        ("unlabelled", ["--method=laws"], "'elm'"),
    ],
)
def test_invalid_input_is_reported_before_extraction(
    data, train_student, unlabelled_name, flags, expected_value
):
    result = train_student("--unlabelled", data / unlabelled_name, *flags)
    assert result.exit_code == 1 and expected_value in result.stderr
    assert "Extracting descriptors" not in result.stderr


def test_real_teacher_is_distilled_into_student(data, small_dataset, run_training, large_weights):
    flags = [f"--unlabelled={data}/unlabelled/{name}100.png" for name in CLASSES]
    file = run_training(small_dataset, *flags, recipe=WEAK_RECIPE).load_model().file
    assert file.manifest.teaching["taught"] and file.manifest.teaching["taught_accuracy"] > 0.6
    assert list(file.graphs) == ["classifier"]  # so inference costs no more than before


def test_two_ranks_distill_as_one_does(data, train_student, tmp_path):
    if not (mpirun := Path(sys.executable).with_name("mpirun")).exists():
        pytest.skip("needs the `mpich` extra")
    script = (
        "import runpy; from scenewise_trainer.distillation import teacher; "
        f"teacher.TEACHER_METHOD = {teacher.TEACHER_METHOD!r}; "
        "runpy.run_module('scenewise', run_name='__main__')"
    )
    flags = "--method", data / "student.toml", "--unlabelled", data / "unlabelled"
    command = [sys.executable, "-c", script, "train", data / "labelled", *flags]
    output_path = tmp_path / "two-ranks.model"
    subprocess.run([mpirun, "-n", "2", *command, "--out", output_path], check=True, timeout=200)
    expected, actual = train_student(*flags).load_model().file, scenewise.load(output_path).file
    assert actual.manifest.teaching == expected.manifest.teaching
    assert expected.manifest.teaching["taught"]
    outputs = [file.arrays["probe_outputs"] for file in (actual, expected)]
    np.testing.assert_allclose(*outputs, atol=1e-4)
