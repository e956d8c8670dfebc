"""The starter model. It is a real `hybrid` model, so this also tests that method on real data."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

import scenewise
from scenewise.batch.classification import classify_files
from scenewise.inference.model_set import ModelSet
from scenewise.media.file_discovery import find_media
from scenewise.pipeline.settings import PipelineSettings
from scenewise_export.backbones.registry import NETWORKS
from scenewise_export.backbones.weights import HubWeights
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.recipe import load_recipe
from scenewise_trainer.training.starter import STARTER_PARTS_PATH
from tests.support import covers
from tests.support.cli import run_cli
from tests.support.patterns import generate_patterns

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def starter(build_shared):
    def write_starter(directory):
        assert run_cli("starter", "--out", directory / "outdoor.model").exit_code == 0

    return scenewise.load(build_shared("outdoor-starter", write_starter) / "outdoor.model")


def classify_to_messages(model, paths):
    frames = classify_files(ModelSet({"": model}), paths, PipelineSettings())
    return [frame.message for frame in frames]


def test_parts_are_small_exclude_the_network_and_match_the_default_recipe(starter):
    assert STARTER_PARTS_PATH.stat().st_size < 1_000_000
    assert b"network.onnx" not in STARTER_PARTS_PATH.read_bytes()
    recipe = load_recipe("hybrid").replace_value("blocks.network.grid_layers", ())
    assert starter.extractor.settings.blocks == recipe.blocks, "run make starter"
    assert len(starter.classes) == 8


def test_command_overwrites_a_starter_but_never_a_trained_model(starter, model_path, tmp_path):
    path = tmp_path / "outdoor.model"
    stale_starter = replace(starter.file, graphs=starter.file.graphs | {"network": b""})
    path.write_bytes(stale_starter.to_bytes())
    assert run_cli("starter", "--out", path).exit_code == 0
    assert scenewise.load(path).id == starter.id

    shutil.copyfile(model_path, path)
    result = run_cli("starter", "--out", path)
    assert result.exit_code == 1 and str(path) in result.stderr and "starter model" in result.stderr
    assert path.read_bytes() == model_path.read_bytes()


def test_default_model_names_the_source_of_its_weights(starter, hybrid_model_path):
    model = scenewise.load(hybrid_model_path)
    assert model.file.manifest.pretrained == starter.file.manifest.pretrained
    assert model.classify(draw_landscape("coast", 99)).label == "coast"


def test_fetch_prints_the_path_of_each_network(monkeypatch):
    monkeypatch.setattr(HubWeights, "fetch_file", lambda weights: f"cache/{weights.repository}")
    result = run_cli("fetch")
    paths = dict(line.split(": ") for line in result.stdout.splitlines())
    assert result.exit_code == 0 and paths.keys() == NETWORKS.keys()
    assert paths["dinov2-small"] == "cache/facebook/dinov2-small"


@pytest.mark.parametrize(
    ("video_name", "expected_labels"),
    [("car_highway.mp4", {"highway"}), ("drone_coast.mp4", {"coast", "opencountry"})],
)
def test_starter_labels_real_videos(starter, real_data_directory, video_name, expected_labels):
    messages = classify_to_messages(starter, [real_data_directory / "video" / video_name])
    labels = [message.label for message in messages]
    assert set(labels) <= expected_labels | {None}
    assert labels.count(None) <= 0.1 * len(labels)


@pytest.mark.parametrize("dataset_name", ["leaves", "butterflies"])
def test_starter_abstains_on_close_up_objects(starter, real_data_directory, dataset_name):
    messages = classify_to_messages(starter, find_media(real_data_directory / dataset_name))
    assert np.mean([message.status != "ok" for message in messages]) >= 0.95


def test_starter_abstains_on_patterns_and_noise(starter):
    results = [starter.classify(pixels) for pixels in generate_patterns(80)]
    assert np.mean([result.status != "ok" for result in results]) >= 0.95


def test_starter_reports_half_covered_photographs_as_covered(starter, real_data_directory):
    paths, rng = sorted((real_data_directory / "intel").glob("*/*.jpg")), np.random.default_rng(0)
    frames = [cv2.imread(str(path)) for path in paths[::20]]
    results = [starter.classify(covers.add_tape(frame, rng)[0]) for frame in frames]
    outcomes = [(result.status, result.reason) for result in results]
    assert outcomes.count(("blind", "covered")) > 0.8 * len(outcomes)
    assert np.mean([starter.classify(frame).status == "blind" for frame in frames]) < 0.05
