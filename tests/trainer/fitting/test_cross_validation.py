"""The splits of a whole-image model: what each one fits, and on which samples."""

import shutil

import cv2
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from scenewise.features.extractor import FeatureExtractor
from scenewise.features.plan import FeaturePlan
from scenewise.imaging.view import View
from scenewise.media.images.reader import read_image
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.fitting import calibration, causality, cross_validation, feature_loader
from scenewise_trainer.fitting.heads import fit_head
from scenewise_trainer.fitting.thresholds import fit_confidence
from scenewise_trainer.recipe import AUGMENTATION_KINDS, load_recipe
from tests.support.folds import cross_validate, load_fold_models, load_untuned_recipe

pytestmark = pytest.mark.slow

SMALL_MODEL = {
    "blocks": {"causality": {"textures": 3}, "energies": {"bands": 1}},
    "selector": {"generations": 3},
}
TWO_COPIES = {"augment": {"copies": 2}}


@pytest.fixture
def copy_images(synthetic_dataset, tmp_path):
    """A function that copies the given numbers of images by class, and returns the directory."""

    def copy_images(**image_counts):
        for name, count in image_counts.items():
            (tmp_path / name).mkdir()
            for seed in range(count):
                shutil.copy(synthetic_dataset / name / f"{seed}.png", tmp_path / name)
        return tmp_path

    return copy_images


@pytest.mark.parametrize("class_count", [2, 3])
def test_lda_from_statistics_matches_scikit_learn(copy_images, monkeypatch, class_count):
    image_counts = dict([("city", 14), ("coast", 6), ("field", 9)][:class_count])
    fits = []

    def record_fit(recipe, data, *arguments):
        fits.append((data, fit_head(recipe, data, *arguments)))
        return fits[-1][1]

    def drop_different_kinds_in_each_split(*_):
        augments = (recipe.augment.drop_kinds(AUGMENTATION_KINDS[i:6]) for i in range(6))
        return [recipe.replace_value("augment", augment) for augment in augments]

    monkeypatch.setattr(feature_loader, "_BATCH_ROW_COUNT", 20)  # several batches in each fold
    monkeypatch.setattr(cross_validation, "needs_rows", lambda _: True)
    monkeypatch.setattr(cross_validation, "fit_head", record_fit)
    monkeypatch.setattr(cross_validation, "tune_recipes", drop_different_kinds_in_each_split)
    recipe = load_recipe("texture", SMALL_MODEL)
    cross_validate(copy_images(**image_counts), recipe)
    assert len(fits) == 6 and len(fits[-1][0].features) == 8 * sum(image_counts.values())
    for data, head in fits:
        # The statistics weight a class by its size in the whole dataset, not in the split.
        priors = data.sample_counts / list(image_counts.values())
        shrinkage = recipe.classifier.shrinkage
        reference = LinearDiscriminantAnalysis("lsqr", shrinkage, priors / priors.sum())
        reference.fit((data.features[:, head.columns] - head.offset) * head.scale, data.labels)
        np.testing.assert_allclose(head.estimator.coef_, reference.coef_, 1e-4, 1e-3)
    log_prior = np.log(class_count) if class_count > 2 else 0  # the same for every class
    np.testing.assert_allclose(head.estimator.intercept_ - log_prior, reference.intercept_, 0, 1e-2)


def test_split_is_independent_of_its_held_out_fold(copy_images, monkeypatch):
    def list_fitted_arrays(split):
        return [
            split.fitted_parameters["causality"].textures,
            split.head.estimator.coef_,
            split.head.class_means,
            split.evidence.exemplars.points,
            split.evidence.detectors.weights,
        ]

    def record_sample_count(held_out, *arguments):
        calibration_sample_counts.append(len(held_out.logits))
        return fit_confidence(held_out, *arguments)

    calibration_sample_counts = []
    monkeypatch.setattr(calibration, "fit_confidence", record_sample_count)
    data, recipe = copy_images(city=10, coast=10), load_recipe("texture", SMALL_MODEL | TWO_COPIES)
    original_run = cross_validate(data, recipe)
    fold_sizes = np.bincount(original_run.folds.sample_folds)
    assert fold_sizes.all() and calibration_sample_counts == [*(20 - fold_sizes), 20]
    for index in np.flatnonzero(original_run.folds.sample_folds == 0):
        cv2.imwrite(str(original_run.samples.files[index]), draw_landscape("forest", int(index)))
    split_pairs = zip(original_run.splits, cross_validate(data, recipe).splits, strict=True)
    for split_index, split_pair in enumerate(split_pairs):
        array_pairs = zip(*map(list_fitted_arrays, split_pair), strict=True)
        is_equal = [old.shape == new.shape and np.allclose(old, new) for old, new in array_pairs]
        assert is_equal == [split_index == 0] * 5


def test_held_out_predictions_match_exported_split_with_threshold_override(copy_images):
    data = copy_images(city=10, field=20)
    (data / "other").mkdir()
    for seed in range(10):  # arbitrary labels, so that the scores are far from 0 and 1
        (data / "field" / f"{seed}.png").rename(data / "other" / f"{seed}.png")
    recipe = load_untuned_recipe("texture", SMALL_MODEL | TWO_COPIES)
    run = cross_validate(data, recipe, precision=0.9, thresholds={"field": 0})
    models, predictions = load_fold_models(run), run.validation.predictions
    for prediction in predictions:
        model = models[run.folds.sample_folds[run.samples.files.index(prediction.file)]]
        actual, expected = prediction.result, model.classify(read_image(prediction.file).pixels)
        assert (actual.label, actual.reason) == (expected.label, expected.reason)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-3)
        assert actual.novelty == pytest.approx(expected.novelty, rel=1e-3)
    assert {prediction.result.status for prediction in predictions} == {"ok", "unknown"}
    assert all(model.thresholds["field"] == 0 for model in models)


def test_genetic_algorithm_queries_evenly_spaced_images_of_each_class(copy_images, monkeypatch):
    monkeypatch.setattr(causality, "MAX_QUERY_COUNT", 6)
    recipe = load_untuned_recipe("texture", SMALL_MODEL | {"augment": {"copies": 0}})
    run = cross_validate(copy_images(city=12, coast=5), recipe)
    extractor = FeatureExtractor(recipe, {})
    plan = FeaturePlan(extractor, run.splits[-1].fitted_parameters)
    images = [extractor.preprocess_frame(read_image(path), View()) for path in run.samples.files]
    features = np.array([plan.compute_features(plan.extract_descriptors(x)) for x in images])
    city_links, coast_links = run.splits[-1].blocks["causality"].query_links
    np.testing.assert_allclose(city_links, features[:12:2, :12], atol=1e-5)
    np.testing.assert_allclose(coast_links, features[12:, :12], atol=1e-5)
