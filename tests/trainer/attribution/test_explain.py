import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import scenewise
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise_trainer.attribution.contributions import MAP_SIZE, Explainer
from scenewise_trainer.datasets.synthetic import draw_landscape
from tests.support.evaluation import run_failing, run_json
from tests.support.networks import build_tiny_network
from tests.support.recipes import HYBRID_RECIPE
from tests.support.synthetic_data import write_flight_video

RELEASED_MODELS = Path(__file__).parents[2] / "models"
# Adds a class token before a map's tokens, the network's own pooling, and a flattened map.
EXTRA_LAYERS = """
    flat = Constant <value = int64[3] {1, 6, -1}> ()
    patches = Reshape(stage3, flat)
    first = ReduceMax <axes = [2]> (patches)
    sequence = Concat <axis = 2> (first, patches)
    tokens = Transpose <perm = [0, 2, 1]> (sequence)
    pooled = GlobalAveragePool(stage3)
    coarse = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (stage3)
    vector = Flatten(coarse)
"""
SMALL_CAUSALITY = "blocks.causality.textures = 4\nselector.generations = 3\n"


def compute_checked_contributions(model, pixels, view):
    """Return the contributions to all classes, after asserting that they sum to the logits."""
    contributions = Explainer(model).compute_contributions(Frame(pixels), view, model.classes)
    inputs = model.compute_head_inputs(model.create_context(Frame(pixels), view))
    scores = model.head.run(inputs)[:-1].astype(float)
    logits = contributions.maps.sum(axis=(1, 2)) + contributions.non_spatial
    assert logits.sum() == pytest.approx(0, abs=1e-6)
    is_representable = scores > 1e-30  # as a float32
    assert is_representable.sum() > 1
    assert np.ptp(logits[is_representable] - np.log(scores[is_representable])) < 1e-4
    return contributions


def draw_city_beside_forest():
    return np.hstack([draw_landscape(name, 99)[:, :128] for name in ("city", "forest")])


def assert_city_is_attributed_to_left_half(model):
    maps = compute_checked_contributions(model, draw_city_beside_forest(), View()).maps
    city_margin = maps[0] - maps[model.classes.index("forest")]
    assert city_margin[:, : MAP_SIZE // 2].sum() > city_margin[:, MAP_SIZE // 2 :].sum()


def copy_two_classes(source_directory, directory):
    for name in ("city", "forest"):
        shutil.copytree(source_directory / name, directory / name)


@pytest.fixture
def train_binary_model(small_dataset, build_shared, train_model):
    """A function that trains on two classes, which is a special case in scikit-learn."""
    data_path = build_shared("city-and-forest", partial(copy_two_classes, small_dataset))
    return lambda recipe: train_model(data_path, "--copies=0", recipe=recipe).load_model()


@pytest.mark.parametrize("name", ["texture", "half-size", "network", "mutual-information"])
def test_contributions_of_released_model_sum_to_logits(name):
    model = scenewise.load(RELEASED_MODELS / f"format1-{name}.model")
    contributions = compute_checked_contributions(model, draw_landscape("coast", 99), model.view)
    assert contributions.maps.any() == (name != "mutual-information")


def test_texture_model_locates_class(model):
    assert_city_is_attributed_to_left_half(model)


@pytest.mark.parametrize("settings", ["", "blocks.network.resize = 96"])
def test_int8_network_locates_class(train_binary_model, settings):
    model = train_binary_model(HYBRID_RECIPE + SMALL_CAUSALITY + settings)
    assert_city_is_attributed_to_left_half(model)


def test_both_pretrained_networks_locate_class(train_binary_model, large_weights):
    recipe = HYBRID_RECIPE.replace('"hybrid"', '"accurate"')
    recipe += f"""
        side = 128
        blocks.network.weight = 1
        blocks.large_network.resize = 56
        blocks.large_network.layers = ["0.class", "0.patches"]
        {SMALL_CAUSALITY}"""
    assert_city_is_attributed_to_left_half(train_binary_model(recipe))


@pytest.mark.parametrize("layers", [["stage2", "vector"], ["tokens"], ["pooled"]])
def test_custom_network_locates_class(train_binary_model, tmp_path, layers):
    onnx.save(build_tiny_network(after=EXTRA_LAYERS, opset=17), tmp_path / "custom.onnx")
    recipe = f"""
        side = 64
        [blocks.network]
        file = "{tmp_path}/custom.onnx"
        layers = {layers}
        mean = [0.5, 0.5, 0.5]
        std = [0.25, 0.25, 0.25]
    """
    assert_city_is_attributed_to_left_half(train_binary_model(recipe))


@pytest.mark.slow
def test_video_frame_is_drawn_with_region_of_interest(model_path, tmp_path):
    write_flight_video(tmp_path / "flight.avi", ("city", "forest"), 1)
    command = "explain", model_path, tmp_path / "flight.avi", "--out", tmp_path / "why.png"
    top_brightnesses = []
    for region in ("0,0,1,1", "0,0.5,1,1"):  # the second run replaces the first one's image
        results = run_json(*command, "--at", "1.5", "--region", region)
        top_brightnesses.append(cv2.imread(str(tmp_path / "why.png"))[60:150, 150:300].mean())
        logits = [row["regions"] + row["placeless"] for row in results["classes"]]
        best_score, second_score = (row["score"] for row in results["classes"])
        assert logits[0] - logits[1] == pytest.approx(np.log(best_score / second_score), abs=1e-3)
        assert results["seconds"] == pytest.approx(1.52)
    assert top_brightnesses[1] < top_brightnesses[0] / 2
    error = run_failing(*command, "--at", "60")
    assert "60 s" in error and "2.00 s" in error


@pytest.mark.parametrize(
    ("arguments", "expected_values"),
    [
        ("{model} view.png --out view.png", ["view.png", "`scenewise explain`"]),
        ("{model} view.png --out why.jpg", ["why.jpg", ".png"]),
        ("{model} view.png --out why.png --at 3", ["view.png", "--at"]),
        ("{model} . --out why.png", [".: ", "directory"]),
        ("{model} missing.png --out why.png", ["missing.png", "No such file"]),
        ("{released}/format1-laws.model view.png --out why.png", ["format1-laws.model", '"elm"']),
    ],
)
def test_invalid_arguments_are_rejected(
    model_path, tmp_path, monkeypatch, arguments, expected_values
):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("view.png", np.zeros((64, 64, 3), np.uint8))
    arguments = arguments.format(model=model_path, released=RELEASED_MODELS).split()
    error = run_failing("explain", *arguments)
    assert all(value in error for value in expected_values)
    assert [file.name for file in tmp_path.iterdir()] == ["view.png"]
