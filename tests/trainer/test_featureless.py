"""`--featureless`: a class without visible structure must not be reported as a covered lens."""

import json
import shutil

import cv2
import numpy as np
import pytest

import scenewise
from scenewise.imaging.frame import Frame
from scenewise.pipeline.camera_pipeline import CameraPipeline
from scenewise.pipeline.settings import PipelineSettings
from tests.support import lenses
from tests.support.cli import run_cli
from tests.support.loopback import build_raw_message

WATER = "calm water"


def capture_frames(render, count, seed):
    """Return `count` camera frames of a scene that `render` draws, as those in `lenses` do."""
    rng = np.random.default_rng(seed)
    return [
        lenses.simulate_camera(render(None, rng), (320, 240), rng, (1, 3)) for _ in range(count)
    ]


def find_labelled_water_frame(model):
    frames = capture_frames(lenses.render_calm_water, 5, seed=1)
    return next(pixels for pixels in frames if model.classify(pixels).label)


def write_images(images, directory):
    directory.mkdir(parents=True)
    for index, pixels in enumerate(images):
        cv2.imwrite(str(directory / f"{index}.png"), pixels)


@pytest.fixture(scope="module")
def water_dataset(build_shared, synthetic_dataset):
    def write_dataset(directory):
        for name in ("city", "forest"):
            shutil.copytree(synthetic_dataset / name, directory / name)
        write_images(capture_frames(lenses.render_calm_water, 40, seed=0), directory / WATER)

    return build_shared("water", write_dataset)


@pytest.fixture(scope="module")
def featureless_model_path(train_model, water_dataset):
    return train_model(water_dataset, "--copies=0", "--featureless", WATER).model_path


@pytest.fixture(scope="module")
def featureless_model(featureless_model_path):
    return scenewise.load(featureless_model_path)


def test_undeclared_class_is_blind_and_training_suggests_the_flag(train_model, water_dataset):
    result = train_model(water_dataset, "--copies=0")
    assert "--featureless 'calm water'" in result.stderr
    model = result.load_model()
    assert model.file.manifest.validation["classes"][WATER]["answered"] <= 0.1
    frames = capture_frames(lenses.render_calm_water, 5, seed=1)
    assert {model.classify(pixels).reason for pixels in frames} == {"covered"}


def test_declared_class_is_labelled_in_validation_inference_and_evaluation(
    featureless_model, featureless_model_path, tmp_path
):
    assert featureless_model.file.manifest.validation["classes"][WATER]["answered"] >= 0.85
    frames = capture_frames(lenses.render_calm_water, 20, seed=1)
    coverage = np.mean([featureless_model.classify(pixels).label == WATER for pixels in frames])
    assert coverage >= 0.85
    write_images(frames, tmp_path / WATER)
    result = run_cli("evaluate", featureless_model_path, tmp_path, "--json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["answered"] == coverage


def test_runtime_publishes_the_declared_class(featureless_model, featureless_model_path, rig):
    rig.start_service(featureless_model_path)
    publisher, reader = rig.connect_peers()
    publisher.send(build_raw_message(find_labelled_water_frame(featureless_model)))
    assert reader.receive_matching(frame=0)["label"] == WATER


@pytest.mark.parametrize("render_cover", lenses.COVERS[:-1])
def test_other_lens_covers_stay_blind(featureless_model, model, render_cover):
    for pixels in capture_frames(render_cover, 15, seed=2):
        expected = model.classify(pixels).status == "blind"
        assert (featureless_model.classify(pixels).status == "blind") == expected


def test_uniform_corrupted_and_frozen_water_is_blind(featureless_model):
    model, water = featureless_model, find_labelled_water_frame(featureless_model)
    assert model.classify(np.full_like(water, water.mean(axis=(0, 1)))).reason == "covered"
    assert model.predict(Frame(water, is_corrupted=True)).image_fault == "damaged"

    pipeline = CameraPipeline({"": model}, PipelineSettings())
    frame = pipeline.preprocess_frame(Frame(water))
    results = [pipeline.process_frame(frame, index / 10, index / 10)[""] for index in range(25)]
    assert (results[5].label, results[-1].reason) == (WATER, "frozen")


def test_validation_ignores_the_appearance_of_held_out_samples(
    run_training, water_dataset, tmp_path
):
    def render_red_water(scene, rng):
        return lenses.render_calm_water(scene, rng) * (1, 1, 1.35)

    dataset = shutil.copytree(water_dataset, tmp_path / "data")
    (outlier,) = capture_frames(render_red_water, 1, seed=0)
    cv2.imwrite(str(dataset / WATER / "outlier.png"), outlier)
    result = run_training(dataset, "--copies=0", "--featureless", WATER)
    model = result.load_model()
    assert "--featureless" not in result.stderr
    assert model.file.manifest.validation["declined"]["covered"] >= 1
    assert model.classify(outlier).label == WATER


def test_misspelled_class_is_rejected_with_a_suggestion(run_training, water_dataset):
    result = run_training(water_dataset, "--featureless", "calm watr")
    assert result.exit_code == 1
    assert "'calm watr'" in result.stderr and "'calm water'" in result.stderr
