"""Every built-in method, selector and classifier trains, exports, and leaks no labels."""

import cv2
import numpy as np
import onnx
import pytest

import scenewise
from scenewise_export.model_writer import write_model
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.recipe import BUILT_IN_RECIPES, load_recipe
from scenewise_trainer.training.packaging import build_model_file
from tests.support import networks
from tests.support.folds import cross_validate

pytestmark = pytest.mark.slow

SHUFFLED_IMAGE_COUNT = 56
SELECTORS = ("none", "threshold", "ga", "information-gain")
CLASSIFIERS = ("linear", "nearest-tau", "nearest-neighbour", "svm", "mlp", "elm")


def write_images(directory, scene_names, labels):
    for seed, (scene_name, label) in enumerate(zip(scene_names, labels, strict=True)):
        (directory / label).mkdir(exist_ok=True)
        cv2.imwrite(str(directory / label / f"{seed}.jpg"), draw_landscape(scene_name, seed))


@pytest.fixture(scope="module")
def shuffled_dataset(build_shared):
    """Images of four classes, with randomly permuted labels."""
    scene_names = np.repeat(CLASSES, SHUFFLED_IMAGE_COUNT // 4)
    labels = np.random.default_rng(0).permutation(scene_names)
    return build_shared("shuffled", lambda directory: write_images(directory, scene_names, labels))


@pytest.fixture(scope="module")
def two_class_dataset(build_shared):
    names = ["city", "forest"] * 10
    return build_shared("city-and-forest", lambda directory: write_images(directory, names, names))


def compute_accuracy(run):
    predictions = run.validation.predictions
    return np.mean([sample.result.best == sample.ground_truth for sample in predictions])


def export_and_load(run, directory):
    write_model(build_model_file(run, "test"), directory / "test.model")
    return scenewise.load(directory / "test.model")


def assert_accuracy_at_chance(shuffled_dataset, method, overrides):
    overrides = overrides | {"augment": {"copies": 1}, "selector": {"generations": 10}}
    run = cross_validate(shuffled_dataset, load_recipe(method, overrides))
    assert compute_accuracy(run) < 0.25 + 3 * np.sqrt(0.25 * 0.75 / SHUFFLED_IMAGE_COUNT)


@pytest.mark.parametrize(
    ("method", "overrides"),
    [
        (method, {"classifier": {"epochs": 50}})
        for method in BUILT_IN_RECIPES
        if method not in ("hybrid-large", "accurate")  # `hybrid` and the next test run their code
    ]
    + [("laws", {"classifier": {"kind": kind}}) for kind in ("nearest-neighbour", "svm")],
    ids=str,
)
def test_shuffled_labels_cross_validate_at_chance(shuffled_dataset, method, overrides):
    assert_accuracy_at_chance(shuffled_dataset, method, overrides)


def test_shuffled_labels_cross_validate_at_chance_with_a_large_network(shuffled_dataset, tmp_path):
    """An image's augmented samples share its large network's features, and so its fold."""
    onnx.save(networks.build_tiny_network(), tmp_path / "tiny.onnx")
    (recipe_path := tmp_path / "tiny.toml").write_text(networks.LARGE_NETWORK_RECIPE)
    assert_accuracy_at_chance(shuffled_dataset, str(recipe_path), {})


@pytest.mark.parametrize(
    ("method", "min_accuracy"), [("granger", 0.35), ("mutual-information", 0.6), ("laws", 0.9)]
)
def test_paper_methods_classify_landscapes(synthetic_dataset, tmp_path, method, min_accuracy):
    run = cross_validate(synthetic_dataset, load_recipe(method))
    assert compute_accuracy(run) > min_accuracy
    model = export_and_load(run, tmp_path)
    is_correct = [
        model.classify(draw_landscape(name, seed)).best == name
        for name in CLASSES
        for seed in range(500, 505)
    ]
    assert np.mean(is_correct) > min_accuracy
    for intensity in (0, 255):
        result = model.classify(np.full((48, 64, 3), intensity, np.uint8))
        assert result.status == "blind"
        assert sum(result.scores.values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("selector", SELECTORS)
def test_every_selector_and_classifier_combine(two_class_dataset, tmp_path, selector, classifier):
    blocks = {"energies": False, "causality": {"textures": 4, "lag": 1}}
    if classifier != "nearest-tau":
        blocks |= {"laws": {"sizes": [3, 7]}, "mutual_information": {"tile": 16}}
    overrides = {
        "side": 64,
        "blocks": blocks,
        "selector": {"kind": selector, "keep": 8, "generations": 10},
        "classifier": {"kind": classifier, "epochs": 30},
        "augment": {"copies": 0},
    }
    run = cross_validate(two_class_dataset, load_recipe("texture", overrides))
    assert export_and_load(run, tmp_path).classes == ("city", "forest")
    assert compute_accuracy(run) > (0.5 if classifier == "nearest-tau" else 0.8)
    if selector == "information-gain":
        assert len(run.splits[-1].head.columns) == 8
