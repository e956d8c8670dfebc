"""What the trainer chooses for itself: groups, the view and hyperparameters; and its warnings."""

import json
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest

from scenewise.diagnostics.claims import list_validation_warnings
from scenewise.errors import ScenewiseError
from scenewise_trainer.augmentation import corruptions
from scenewise_trainer.datasets.dataset import read_datasets
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.fitting import tuning
from scenewise_trainer.fitting.inner_cross_validation import InnerCrossValidator
from scenewise_trainer.recipe import AUGMENTATION_KINDS, load_recipe
from tests.support.cli import run_cli
from tests.support.datasets import (
    add_side_panels,
    assign_arbitrary_labels,
    simulate_burst,
    write_class_directories,
)
from tests.support.folds import cross_validate
from tests.support.recipes import QUICK_RECIPE

# It pins no tunable key, and has few features, since tuning time grows with their square.
TUNED_RECIPE = """
extends = "texture"
side = 64
blocks.causality.textures = 4
blocks.energies.bands = 1
selector.generations = 3
"""


def draw_unique_scene(seed):
    """Return a collage of all the synthetic classes, which resembles no other seed's."""
    rng = np.random.default_rng(seed)
    pixels = draw_landscape(CLASSES[seed % 4], seed)
    for _ in range(8):
        x, y = rng.integers(170, size=2)
        patch = draw_landscape(rng.choice(CLASSES), rng.integers(999), 86, 86)
        pixels[y : y + 86, x : x + 86] = patch
    return cv2.transform(pixels, np.eye(3) + rng.normal(0, 0.2, (3, 3)))


def write_brightness_dataset(directory, images_per_class):
    """Write two classes that differ only in exposure, and return `directory`."""
    images = []
    for offset, (label, gain) in enumerate({"bright": 1, "dim": 0.8}.items()):
        for index in range(images_per_class):
            pixels = draw_landscape(CLASSES[index % 4], 2 * index + offset, 128, 128)
            images.append((label, corruptions.apply_gain(pixels, gain)))
    return write_class_directories(directory, images)


def test_bursts_with_arbitrary_labels_score_at_chance(run_training, tmp_path):
    rng = np.random.default_rng(0)
    bursts = (simulate_burst(draw_unique_scene(seed), 5, rng) for seed in range(21))
    data = write_class_directories(tmp_path / "data", assign_arbitrary_labels(bursts))
    result = run_training(data, "--copies=0")
    metrics = result.load_model().file.manifest.validation
    assert metrics["accuracy"] < 0.6 and metrics["answered"] < 0.3
    assert metrics["class_groups"] == {"class0": 7, "class1": 7, "class2": 7}
    assert "only near its" in result.stdout.splitlines()[0]
    assert "class0 7, class1 7" in result.stdout

    evaluation = run_cli("evaluate", result.model_path, data, "--include-trained", "--json")
    assert evaluation.exit_code == 0 and len(json.loads(evaluation.stdout)["groups"]) == 21


def test_two_recordings_per_class_suffice_to_label_similar_frames(run_training, tmp_path):
    rng = np.random.default_rng(0)
    bursts = [list(simulate_burst(draw_unique_scene(seed), 30, rng)) for seed in range(4)]
    training_images = assign_arbitrary_labels([burst[:20] for burst in bursts], 2)
    model = run_training(write_class_directories(tmp_path / "data", training_images)).load_model()
    test_images = list(assign_arbitrary_labels([burst[20:] for burst in bursts], 2))
    for label in ("class0", "class1"):
        results = [model.classify(pixels) for name, pixels in test_images if name == label]
        assert np.mean([result.label == label for result in results]) > 0.6


@pytest.mark.parametrize(
    ("size", "flags", "expected_max_aspect"),
    [
        ((128, 128), [], 1),
        ((144, 128), [], 1),
        ((176, 144), [], 100),
        ((128, 160), [], 100),
        ((128, 128), ["--region", "0,0.5,1,1"], 100),
        ((128, 256), ["--rotate", 90, "--region", "0,0,0.5,1"], 1),
    ],
)
def test_max_aspect_follows_training_frames(
    run_training, tmp_path, size, flags, expected_max_aspect
):
    images = [
        (name, draw_landscape(name, seed, *size)) for name in CLASSES[:2] for seed in range(5)
    ]
    data = write_class_directories(tmp_path / "data", images)
    model = run_training(data, "--copies=0", *flags).load_model()
    assert model.extractor.settings.max_aspect == expected_max_aspect


def test_classes_that_differ_only_at_the_sides_need_the_full_frame(run_training, tmp_path):
    def measure_accuracy(recipe):
        model = run_training(data, "--copies=0", recipe=recipe).load_model()
        return model.file.manifest.validation["accuracy"]

    images = [
        (name, add_side_panels(draw_unique_scene(4 * index), draw_landscape(name, 4 * index)))
        for index, name in enumerate(CLASSES[:2] * 20)
    ]
    data = write_class_directories(tmp_path / "data", images)
    assert measure_accuracy(QUICK_RECIPE + "side = 64") >= 0.9
    assert measure_accuracy(QUICK_RECIPE + "side = 64\nmax_aspect = 1") < 0.75


def test_augmentation_that_changes_the_class_is_dropped_unless_pinned(run_training, tmp_path):
    data = write_brightness_dataset(tmp_path / "data", 100)
    result = run_training(data, recipe=TUNED_RECIPE)
    kinds = result.load_model().file.manifest.recipe["augment"]["kinds"]
    assert "exposure" not in kinds and {"roll", "mirror"} <= set(kinds)
    assert "exposure" in result.stdout
    pins = 'augment.kinds = ["exposure"]\nclassifier.shrinkage = 0.9\nblocks.causality.weight = 3'
    recipe = run_training(data, recipe=TUNED_RECIPE + pins).load_model().file.manifest.recipe
    assert (recipe["augment"]["kinds"], recipe["augment"]["copies"]) == (["exposure"], 1)
    assert (recipe["classifier"]["shrinkage"], recipe["blocks"]["causality"]["weight"]) == (0.9, 3)


def test_harmless_augmentations_are_all_kept(train_model, synthetic_dataset):
    recipe = train_model(synthetic_dataset, recipe=TUNED_RECIPE).load_model().file.manifest.recipe
    assert "augment.kinds" in recipe["tuned"]
    assert recipe["augment"]["kinds"] == list(AUGMENTATION_KINDS)


@pytest.mark.slow
def test_tuning_never_sees_the_held_out_fold(tmp_path, monkeypatch):
    def record_folds(rows, kinds, stride, labels, sample_folds):
        folds_by_split.append(set(sample_folds))
        return InnerCrossValidator(rows, kinds, stride, labels, sample_folds)

    folds_by_split = []
    monkeypatch.setattr(tuning, "InnerCrossValidator", record_folds)
    (tmp_path / "tuned.toml").write_text(TUNED_RECIPE)
    recipe = load_recipe(str(tmp_path / "tuned.toml"), {"augment": {"copies": 1}})
    cross_validate(write_brightness_dataset(tmp_path / "data", 5), recipe)
    assert folds_by_split == [set(range(5)) - {split_index} for split_index in range(6)]


def test_datasets_that_share_a_file_keep_its_groups_and_must_agree_on_its_label(tmp_path):
    def write_csv(name, row):
        (tmp_path / name).mkdir()
        (tmp_path / name / "labels.csv").write_text(f"file,label,start,end,group\n../{row}")
        return tmp_path / name / "labels.csv"

    (tmp_path / "a.mp4").touch()
    first_csv = write_csv("first", "a.mp4,coast,0,4,May")
    for name, row, expected_groups in [
        ("same", "a.mp4,coast,0,4,MAY", ["may"]),
        ("ungrouped", "a.mp4,coast,0,4,", ["may"]),
        ("regrouped", "a.mp4,coast,0,4,June", ["may", "june"]),
        ("later", "a.mp4,city,4,,", ["may", None]),
    ]:
        entries = read_datasets([first_csv, write_csv(name, row)])
        assert [entry.group for entry in entries] == expected_groups
    for name, row in [("relabelled", "a.mp4,city,0,4,"), ("shifted", "a.mp4,coast,2.2,6,")]:
        with pytest.raises(ScenewiseError, match=rf"first.*{name}.*a\.mp4"):
            read_datasets([first_csv, write_csv(name, row)])


@pytest.mark.parametrize(
    ("precision", "upper_bound", "coverage", "expected_patterns"),
    [
        (0.975, 0.99, 0.9, []),
        (0.965, 0.975, 0.9, [r"Do not count .*96\.5%.*90\.0%"]),
        (0.95, 1, 0.2, ["Do not count"]),
        (1, 1, 0.2, ["To keep"]),
    ],
)
def test_warnings_report_missed_precision_or_low_coverage(
    model, precision, upper_bound, coverage, expected_patterns
):
    validation = {
        "unscored": [],
        "images": 100,
        "answered": coverage,
        "answered_accuracy": precision,
        "answered_accuracy_interval": [0.5, upper_bound],
        "confusion": {"a": {"a": 9, "b": 1}},
        "precision": {"wanted": 0.98},
    }
    warnings = list_validation_warnings(replace(model.file.manifest, validation=validation))
    assert all(re.match(*pair) for pair in zip(expected_patterns, warnings, strict=True))
