"""When a trained model abstains: near its training data, at a new location, and behind a cover."""

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import scenewise
from scenewise.decision.thresholds import apply_thresholds
from scenewise.diagnostics.claims import format_claim, list_limitations
from scenewise.imaging.frame import Frame
from scenewise.inference.model import Model
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.fitting import evidence
from tests.support import covers, grids
from tests.support.cli import run_cli

CLASSES = ("city", "coast", "field")  # not forest, which looks the same when rolled sideways


def draw_panned_frame(name, seed, offset):
    """Return a frame of one location, `offset` pixels along a pan."""
    return draw_landscape(name, seed, 320)[:, offset : offset + 256]


@pytest.fixture(scope="module")
def single_location_path(build_shared, train_model):
    """The path of a model that saw only one location of each class."""

    def write_dataset(directory):
        rows = ["file,label,group"]
        for name in CLASSES:
            for offset in range(0, 64, 8):
                file_name = f"{name}{offset}.png"
                cv2.imwrite(str(directory / file_name), draw_panned_frame(name, 0, offset))
                rows.append(f"{file_name},{name},{name}")
        (directory / "labels.csv").write_text("\n".join(rows))

    return train_model(build_shared("single-location", write_dataset) / "labels.csv").model_path


@pytest.fixture(scope="module")
def unseen_frames():
    return [draw_landscape(name, 500 + index) for index, name in enumerate(CLASSES * 10)]


def test_single_location_model_labels_only_its_own_locations(single_location_path):
    model = scenewise.load(single_location_path)
    for name in CLASSES:
        results = [model.classify(draw_panned_frame(name, 0, offset)) for offset in (4, 20, 44)]
        assert [result.label for result in results] == [name] * 3
        assert all(result.confidence >= model.thresholds[name] for result in results)
        assert all(sum(result.scores.values()) == pytest.approx(1) for result in results)
    results = [model.classify(draw_panned_frame("forest", seed, 0)) for seed in range(10)]
    assert {(result.status, result.reason) for result in results} == {("unknown", "unfamiliar")}


def test_neighbors_raise_a_score_only_to_the_fitted_threshold(single_location_path):
    file, frame = ModelFile.read(single_location_path), draw_panned_frame("city", 0, 4)
    file.manifest.evidence["thresholds"] = [0] * 3
    classifier_score = Model(file).classify(frame).scores["city"]
    fitted_threshold = (1 + classifier_score) / 2
    file.manifest.evidence["thresholds"] = [fitted_threshold] * 3
    model = Model(file)
    assert classifier_score < model.classify(frame).scores["city"] == fitted_threshold
    model.thresholds["city"] = (1 + fitted_threshold) / 2  # as --threshold would
    assert model.classify(frame).reason == "uncertain"


def test_model_without_augmentation_reports_that_it_detects_no_cover(hybrid_model_path):
    (limitation,) = list_limitations({"": scenewise.load(hybrid_model_path)})
    assert "cannot detect a partly covered" in limitation


def test_inspect_and_doctor_print_the_same_claim(single_location_path, model_path):
    for path, expected in ((single_location_path, "only near its"), (model_path, "At a new place")):
        claim = format_claim(ModelFile.read(path).manifest)
        assert expected in claim
        for command in ("inspect", "doctor"):
            assert claim in " ".join(run_cli(command, path).stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize("apply_fault", covers.FAULTS)
def test_covered_or_sideways_camera_gets_no_label(model, unseen_frames, apply_fault):
    rng = np.random.default_rng(0)
    assert np.mean([model.classify(frame).status == "ok" for frame in unseen_frames]) > 0.8
    results = [model.classify(apply_fault(frame.copy(), rng)[0]) for frame in unseen_frames]
    assert np.mean([result.status == "ok" for result in results]) < 0.1


def test_covered_cells_have_no_label_while_visible_cells_keep_theirs(grid_model_path):
    file, rng = ModelFile.read(grid_model_path), np.random.default_rng(0)
    file.arrays["fault_weights"][:] = file.arrays["fault_biases"][:] = 0  # no whole-frame detector
    model = Model(file)
    is_hidden_labelled, is_visible_labelled = [], []
    for seed in range(100, 130):
        pixels, cover_mask = covers.add_splash(grids.generate_scene(seed)[0], rng)
        prediction = model.predict(Frame(pixels))
        prediction.novelty = 0
        labels = apply_thresholds(prediction, model.thresholds).grid.label
        has_label = np.array(labels, object).astype(bool)
        is_hidden = covers.find_hidden_cells(cover_mask, has_label.shape)
        is_hidden_labelled.extend(has_label[is_hidden])
        is_visible_labelled.extend(has_label[~is_hidden])
    assert np.mean(is_hidden_labelled) < 0.1 and np.mean(is_visible_labelled) > 0.5


def test_grid_of_one_recording_labels_only_frames_near_it(run_training, tmp_path):
    csv_path = grids.write_mask_dataset(tmp_path, range(10))
    header, *rows = csv_path.read_text().splitlines()
    csv_path.write_text("\n".join([header, *(row.rpartition(",")[0] + ",drive" for row in rows)]))
    recipe = 'extends = "texture"\nblocks.causality.textures = 4\nselector.generations = 3'
    model = run_training(csv_path, f"--legend={tmp_path}/legend.csv", recipe=recipe).load_model()
    pixels, mask = grids.generate_scene(3)
    labels = np.array(model.classify(np.roll(pixels, 2, axis=1)).grid.label, object)
    is_labelled = labels.astype(bool)
    assert is_labelled.mean() > 0.5
    assert np.mean(labels[is_labelled] == grids.compute_cell_labels(mask)[is_labelled]) > 0.95
    assert model.classify(draw_landscape("city", 0)).reason == "unfamiliar"


def test_detector_without_penalty_matches_scikit_learn_lda(monkeypatch):
    monkeypatch.setattr(evidence, "RIDGE_PENALTY", 1e-9)
    rng = np.random.default_rng(0)
    rows, is_negative = rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6)), np.arange(300) < 90
    rows[is_negative] += 2
    *coefficients, bias = evidence.fit_detector(rows[~is_negative], rows[is_negative])
    priors = [1 - evidence.NEGATIVE_WEIGHT, evidence.NEGATIVE_WEIGHT]
    reference = LinearDiscriminantAnalysis("lsqr", priors=priors).fit(rows, is_negative)
    expected = reference.coef_[0] / (reference.coef_[0] @ np.diff(reference.means_, axis=0)[0])
    np.testing.assert_allclose(coefficients, expected, rtol=1e-4)
    assert np.mean(rows[~is_negative] @ coefficients + bias) == pytest.approx(0, abs=1e-9)


def test_farthest_points_are_bounded_and_cover_every_class_and_rare_cluster():
    rng = np.random.default_rng(0)
    centers = rng.integers(-100, 100, (20, 16))
    points = centers[np.r_[np.zeros(2000, int), np.arange(20)]] + rng.integers(-3, 4, (2020, 16))
    labels = (np.arange(2020) == 7).astype(int)
    selected = evidence.select_farthest_points(points.astype(np.int8), labels, 25)
    assert len(selected) == 25 and 7 in selected
    assert cdist(points, points[selected]).min(axis=1).max() < 25
