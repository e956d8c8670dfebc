"""Training a grid model, and its predictions."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import scenewise
from scenewise.decision.grid import CellScores
from scenewise.decision.results import Prediction
from scenewise.decision.temporal_filter import TemporalFilter
from scenewise.decision.thresholds import apply_thresholds
from scenewise.imaging.frame import Frame
from scenewise.inference.heads import GridSession
from scenewise.runtime.operating_conditions import is_allowed
from scenewise.transport.label_message import LabelMessage
from scenewise_export.heads.grid import (
    CellFeatureLayout,
    FeatureMap,
    FittedGridHead,
    export_grid_head,
)
from tests.support import networks
from tests.support.cli import run_cli
from tests.support.grids import compute_cell_labels, generate_scene, write_mask_dataset


@pytest.fixture
def train_grid(run_training, tmp_path):
    """A function that trains on the mask dataset in `tmp_path`, and returns the result."""

    def train_grid(*flags):
        defaults = f"--legend={tmp_path}/legend.csv", "--method=texture", "--copies=0"
        return run_training(tmp_path / "pairs.csv", *defaults, *flags)

    return train_grid


def measure_cell_accuracy(model):
    is_correct = []
    for pixels, mask in map(generate_scene, range(100, 105)):
        expected = compute_cell_labels(mask)
        is_correct.extend((model.classify(pixels).grid.best == expected)[expected.astype(bool)])
    return np.mean(is_correct)


def decide_land_and_water(cell_scores):
    """Return the result for an 8×12 grid of (land, water) scores, under thresholds of 0.9."""
    cells = CellScores(("land", "water"), cell_scores.reshape(8, 12, 2), (0, 0, 1, 1))
    prediction = Prediction(cells.compute_cover(), 0, None, cells)
    return apply_thresholds(prediction, {"land": 0.9, "water": 0.9})


def test_model_labels_cells_of_new_images(grid_model_path):
    model = scenewise.load(grid_model_path)
    assert measure_cell_accuracy(model) > 0.95
    result = model.classify(generate_scene(100)[0])
    grid, best_classes = result.grid, np.array(result.grid["best"])
    assert (grid.columns, grid.rows, grid.region) == (12, 8, [0, 0, 1, 1])
    assert grid.cover == {name: (best_classes == name).mean() for name in model.classes}
    assert result.label == max(grid.cover, key=grid.cover.get)
    assert result.confidence >= model.thresholds[result.label]
    assert model.file.manifest.grid["legend"] == {"0": "sky", "1": "ground", "2": "water"}
    assert len(model.file.arrays["tau"]) == 3


def test_uncertain_cells_and_rejected_frames_have_no_label(grid_model_path):
    pixels, model = generate_scene(100)[0], scenewise.load(grid_model_path)
    strict_model = scenewise.load(grid_model_path, thresholds={"water": 1.0, "ground": 1.0})
    blend = pixels // 2 + generate_scene(101)[0] // 2
    assert None in np.ravel(strict_model.classify(blend).grid.label)
    noise = np.random.default_rng(0).integers(0, 256, pixels.shape, np.uint8)
    for frame, expected_reason in ((noise, "unfamiliar"), (0 * pixels, "black")):
        result = model.classify(frame)
        assert (result.reason, result.label) == (expected_reason, None)
        assert set(np.ravel(result.grid.label)) == {None}


def test_cells_are_not_smoothed_over_time(grid_model_path):
    model = scenewise.load(grid_model_path)
    temporal_filter = TemporalFilter(model.thresholds)
    first_scene, second_scene = generate_scene(100)[0], generate_scene(101)[0]
    for index, pixels in enumerate([first_scene] * 5 + [second_scene]):
        result = temporal_filter.update(model.predict(Frame(pixels)), index / 30)
    assert result.grid == model.classify(second_scene).grid
    frozen_result = temporal_filter.update(model.predict(Frame(second_scene)), 1, is_frozen=True)
    assert set(np.ravel(frozen_result.grid.label)) == {None}


@pytest.mark.parametrize("seed", range(20))
def test_cell_labels_match_reference(seed):
    rng, classes = np.random.default_rng(seed), ("a", "b", "c")
    scores = rng.dirichlet([0.5] * 3, rng.integers(1, 6, 2)).astype(np.float32)
    thresholds = dict(zip(classes, rng.uniform(0.4, 1, 3), strict=True))
    cells = CellScores(classes, scores, (0, 0, 1, 1))
    grid, confidence = cells.apply_thresholds(thresholds, True)
    best_classes, best_scores = np.array(classes)[scores.argmax(axis=2)], scores.max(axis=2)
    is_confident = best_scores >= np.vectorize(thresholds.get)(best_classes)
    assert (grid.best, grid.cover) == (best_classes.tolist(), cells.compute_cover())
    is_dominant = is_confident & (best_classes == max(grid.cover, key=grid.cover.get))
    assert grid.label == np.where(is_confident & is_dominant.any(), best_classes, None).tolist()
    if is_dominant.any():
        assert confidence == pytest.approx(best_scores[is_dominant].mean())
    else:
        assert confidence is None


@pytest.mark.parametrize(
    ("land_count", "uncertain_land_count", "uncertain_water_count", "expected"),
    [
        (0, 96, 0, False),
        (1, 95, 0, False),
        (30, 25, 41, False),
        (48, 0, 48, False),
        (40, 30, 26, False),
        (48, 48, 0, False),
        (49, 43, 4, True),
    ],
)
def test_few_confident_cells_do_not_allow_an_uncertain_frame(
    land_count, uncertain_land_count, uncertain_water_count, expected
):
    counts = [land_count, uncertain_land_count, uncertain_water_count]
    result = decide_land_and_water(np.repeat([(1, 0), (0.6, 0.4), (0.4, 0.6)], counts, 0))
    assert result.label == ("land" if land_count else None)
    assert np.ravel(result.grid.label).tolist().count("land") == land_count
    assert is_allowed({"": ("land",)}, LabelMessage.from_result(result, "id")) == expected


@pytest.mark.parametrize(
    ("water_count", "water_score", "required_classes", "expected"),
    [
        (4, 0.6, ("land",), True),
        (5, 0.6, ("land",), False),
        (1, 1.0, ("land",), False),
        (48, 1.0, ("land", "water"), True),
    ],
)
def test_require_allows_a_grid_only_if_listed_classes_cover_it(
    water_count, water_score, required_classes, expected
):
    scores = [(1.0, 0.0), (1 - water_score, water_score)]
    result = decide_land_and_water(np.repeat(scores, [96 - water_count, water_count], 0))
    assert is_allowed({"": required_classes}, LabelMessage.from_result(result, "id")) == expected


def test_classify_and_inspect_show_the_grid(grid_model_path, tmp_path):
    cv2.imwrite(str(image_path := tmp_path / "scene.png"), generate_scene(0)[0])
    result = run_cli("classify", grid_model_path, image_path, "--json")
    assert result.exit_code == 0 and np.shape(json.loads(result.stdout)["grid"]["label"]) == (8, 12)
    result = run_cli("inspect", grid_model_path)
    assert result.exit_code == 0 and "12 columns by 8 rows" in result.stdout


def test_cell_features_read_the_map_at_the_cell_and_its_neighbors():
    layout = CellFeatureLayout((2, 4), (FeatureMap(0, 0, 2, (8, 8), 5),))
    coordinates = (np.indices((8, 8), np.float32) + 0.5) / 8
    features = layout.compute_cell_features([coordinates.ravel()]).reshape(2, 4, -1)[1, 1]
    # The cell itself, then above, below (clipped to the edge), left and right.
    expected = [(0.75, 0.375), (0.25, 0.375), (0.75, 0.375), (0.75, 0.125), (0.75, 0.625)]
    np.testing.assert_allclose(features[:10].reshape(5, 2), expected, atol=0.01)
    assert features[10:].tolist() == [0, 1, 0, 1, 0, 0]


def test_export_handles_low_temperature_and_absent_class():
    layout = CellFeatureLayout((1, 2), (FeatureMap(0, 0, 1, (1, 2), 1),))
    linear = np.zeros((3, layout.feature_count)), np.array([-200, -100, -np.inf])
    head = FittedGridHead(layout, *linear, np.zeros((3, 1)), np.ones((3, 1)), temperature=0.001)
    inputs = [np.zeros(1, np.float32), np.zeros(2, np.float32)]
    assert GridSession(export_grid_head(head, [inputs]), 1)(inputs)[:3].tolist() == [0, 1, 0]


def test_random_masks_score_at_chance(train_grid, tmp_path):
    write_mask_dataset(tmp_path)
    rng = np.random.default_rng(0)
    for seed in range(20):
        mask = rng.integers(0, 2, (8, 12), np.uint8).repeat(16, 0).repeat(16, 1)
        cv2.imwrite(str(tmp_path / f"mask{seed}.png"), mask)
    metrics = train_grid().load_model().file.manifest.validation
    assert metrics["accuracy"] < 0.55 and metrics["answered"] < 0.05


def test_grid_network_also_gives_pooled_features_of_label_model(
    train_grid, tmp_path, large_model_path
):
    write_mask_dataset(tmp_path)
    onnx.save(networks.build_tiny_network(), tmp_path / "tiny.onnx")
    (tmp_path / "tiny.toml").write_text(networks.LARGE_NETWORK_RECIPE)
    grid_model = train_grid("--method", tmp_path / "tiny.toml", "--copies=2").load_model()
    assert measure_cell_accuracy(grid_model) > 0.9
    label_network = scenewise.load(large_model_path).extractor.extractor_by_block["large_network"]
    assert grid_model.extractor.blocks["large_network"].maps.pooled_sha256 == label_network.sha256


@pytest.mark.parametrize("method", ["hybrid", "accurate"])
def test_methods_with_networks_train_accurate_grids(train_grid, tmp_path, large_weights, method):
    write_mask_dataset(tmp_path, range(0, 10, 2))  # five images, in five groups
    assert measure_cell_accuracy(train_grid(f"--method={method}", "--copies=1").load_model()) > 0.9


def test_single_group_is_not_scored_and_rare_class_is_kept(train_grid, tmp_path):
    csv_path = write_mask_dataset(tmp_path, range(6))
    csv_path.write_text(
        csv_path.read_text().replace("drive1", "drive0").replace("drive2", "drive0")
    )
    for seed in range(1, 6):
        cv2.imwrite(str(tmp_path / f"mask{seed}.png"), np.ones((128, 192), np.uint8))
    (tmp_path / "legend.csv").write_text("value,label\n1,ground\n2,water\n9,snow\n")
    result = train_grid("--grid", "6X4")
    model = result.load_model()
    assert model.file.manifest.validation["unscored"] == ["ground", "water"]
    assert "'ground', 'water'" in result.stdout and "'snow'" in result.stderr
    assert model.grid_shape == (4, 6)


@pytest.mark.parametrize(
    ("modify_dataset", "flags", "expected_values"),
    [
        (
            lambda path: cv2.imwrite(str(path / "mask4.png"), np.zeros((99, 99), np.uint8)),
            [],
            ["mask4.png", "99×99"],
        ),
        (lambda path: (path / "legend.csv").write_text("value,label\n7,a\n8,b"), [], ["1, 0, 2"]),
        (lambda path: (path / "legend.csv").write_text("value,label\n1,a\n8,b"), [], ["'a'"]),
        (lambda path: (path / "mask2.png").unlink(), [], ["line 4", "mask2.png"]),
        (lambda path: write_mask_dataset(path, range(3)), [], ["at least 5", "are 3"]),
        (None, ["--grid=12"], ["--grid", "'12'"]),
        (None, ["--grid=0x8"], ["--grid", "48"]),
        (None, ["--method=laws"], ["--method", "linear"]),
        (None, ["--unlabelled=."], ["--unlabelled"]),
        (None, ["--threshold=sea=0.9"], ["'sea'"]),
    ],
)
def test_invalid_input_is_reported_before_extraction(
    train_grid, tmp_path, modify_dataset, flags, expected_values
):
    write_mask_dataset(tmp_path, range(6))
    if modify_dataset:
        modify_dataset(tmp_path)
    result = train_grid(*flags)
    assert result.exit_code == 1 and "Extracting descriptors" not in result.stderr
    error_message = result.stderr.splitlines()[-1]
    assert all(value in error_message for value in expected_values), error_message


def test_mask_csv_without_legend_names_the_flag(run_training, mask_dataset):
    result = run_training(mask_dataset)
    assert result.exit_code == 1 and "--legend" in result.stderr


def test_edited_mask_invalidates_cache(train_grid, tmp_path):
    write_mask_dataset(tmp_path, range(6))
    assert train_grid().exit_code == 0
    for seed in range(6):
        cv2.imwrite(str(tmp_path / f"mask{seed}.png"), 2 - generate_scene(seed)[1])
    assert train_grid().load_model().classify(generate_scene(0)[0]).grid.best[0][0] == "water"


def test_two_ranks_train_same_model_as_one(grid_model_path, mask_dataset, tmp_path):
    if not (mpirun := Path(sys.executable).with_name("mpirun")).exists():
        pytest.skip("needs the `mpich` extra")
    flags = ["--legend", mask_dataset.with_name("legend.csv"), "--method=texture"]
    command = [sys.executable, "-m", "scenewise", "train", mask_dataset, *flags]
    output_path = tmp_path / "two-ranks.model"
    subprocess.run([mpirun, "-n", "2", *command, "--out", output_path], check=True, timeout=120)
    expected, actual = scenewise.load(grid_model_path), scenewise.load(output_path)
    assert actual.thresholds == expected.thresholds
    outputs = [model.file.arrays["probe_outputs"] for model in (actual, expected)]
    np.testing.assert_allclose(*outputs, atol=1e-4)
