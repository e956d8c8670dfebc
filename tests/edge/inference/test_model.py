import json
import os
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import scenewise
from scenewise.commands.main import main
from scenewise.errors import ScenewiseError
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.datasets.synthetic import draw_landscape


@pytest.fixture
def write_modified_model(model_path, tmp_path):
    def write_modified_model(modify):
        modify(file := ModelFile.read(model_path))
        (path := tmp_path / "altered.model").write_bytes(file.to_bytes())
        return path

    return write_modified_model


@pytest.mark.slow
def test_unseen_images_are_classified_at_any_size(model):
    for name in model.classes:
        for size in ((256, 256), (640, 480), (1279, 721)):
            result = model.classify(draw_landscape(name, 500, *size))
            assert result.best == name
            assert sum(result.scores.values()) == pytest.approx(1, abs=1e-5)


def test_blank_tiny_and_random_frames_are_never_ok(model):
    rng = np.random.default_rng(0)
    for shape in ((1, 1), (2, 3, 4), (1, 900, 3), (128, 128, 3), (480, 640, 3)):
        for pixels in (np.zeros(shape, np.uint8), rng.integers(0, 256, shape, np.uint8)):
            result = model.classify(pixels)
            assert result.status != "ok"
            assert np.isfinite([*result.scores.values(), result.novelty]).all()


def test_classify_is_thread_safe(model, scenes):
    frames = list(scenes.values()) * 25
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.classify, frames)) == list(map(model.classify, frames))


def test_threshold_overrides_are_validated_and_applied(model_path, scene):
    name, pixels = scene
    assert scenewise.load(model_path, thresholds={name: 1}).classify(pixels).reason == "uncertain"
    with pytest.raises(ScenewiseError, match=f"'{name.upper()}'.*'{name}'"):
        scenewise.load(model_path, thresholds={name.upper(): 0.9})
    for value in (90, -0.1, float("nan")):
        with pytest.raises(ScenewiseError, match=f"'{name}' is {value}"):
            scenewise.load(model_path, thresholds={name: value})


def test_file_has_only_json_npy_and_onnx_members_and_round_trips(model_path):
    with zipfile.ZipFile(model_path) as archive:
        assert {name.rpartition(".")[2] for name in archive.namelist()} == {"json", "npy", "onnx"}
    file = ModelFile.read(model_path)
    assert file.to_bytes() == model_path.read_bytes()
    columns = file.manifest.causality["columns"]
    assert file.arrays["tau"].shape == file.arrays["masks"].shape == (4, len(columns))


@pytest.mark.slow
def test_corruption_anywhere_is_rejected_or_harmless(model_path, model, scene, tmp_path):
    original, path = model_path.read_bytes(), tmp_path / "damaged.model"
    for length in (0, 3, len(original) // 2, len(original) - 1):
        path.write_bytes(original[:length])
        with pytest.raises(ScenewiseError, match=r"damaged.model is damaged"):
            scenewise.load(path)
    rng = np.random.default_rng(0)
    for offset in [*rng.integers(len(original), size=20), *rng.integers(-600, 0, 30)]:
        data = bytearray(original)
        data[offset] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        try:
            assert scenewise.load(path).classify(scene[1]) == model.classify(scene[1])
        except ScenewiseError as error:
            assert "damaged" in str(error)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda file: setattr(file.manifest, "format_version", 99), "format 99"),
        (lambda file: setattr(file.manifest, "format_version", "x"), "damaged"),
        (lambda file: file.graphs.pop("classifier"), "'classifier'"),
        (lambda file: file.graphs.update(classifier=b"junk"), "damaged"),
        (lambda file: file.arrays["dictionary"].__imul__(1.1), "self-test"),
        (lambda file: file.arrays["probe_outputs"].put(-1, np.nan), "self-test"),
    ],
)
def test_invalid_model_is_rejected_with_the_cause(write_modified_model, modify, message):
    with pytest.raises(ScenewiseError, match=message):
        scenewise.load(write_modified_model(modify))


def test_missing_recipe_key_takes_its_default(write_modified_model, model, scene):
    older = write_modified_model(lambda file: file.manifest.recipe.pop("despeckle"))
    assert scenewise.load(older).classify(scene[1]) == model.classify(scene[1])


def test_pickle_is_never_loaded(model_path, tmp_path):
    (path := tmp_path / "pickled.model").write_bytes(model_path.read_bytes())
    with zipfile.ZipFile(path, "a") as archive, archive.open("extra.npy", "w") as member:
        np.save(member, np.array([{}]))
    with pytest.raises(ScenewiseError, match="allow_pickle"):
        scenewise.load(path)


def test_path_that_is_not_a_regular_file_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", "missing", "."):
        with pytest.raises(ScenewiseError, match=re.escape(str(tmp_path / name))):
            scenewise.load(tmp_path / name)


def test_inspect_opens_a_model_that_fails_its_self_test(write_modified_model, model, capsys):
    path = str(write_modified_model(lambda file: file.arrays["probe_outputs"].fill(9)))
    assert main(["inspect", path]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in (*model.classes, "Cross-validated", "T1", "onnxruntime"))
    assert main(["inspect", path, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert printed["tau"] == model.file.arrays["tau"].tolist()


def test_inspect_lists_the_default_class_codes(model_path, capsys):
    assert main(["inspect", str(model_path)]) == 0
    assert "forest 588564" in capsys.readouterr().out


def test_inspect_reports_an_invalid_manifest(write_modified_model, capsys):
    path = write_modified_model(lambda file: setattr(file.manifest, "recipe", None))
    assert main(["inspect", str(path)]) == 1
    assert "damaged" in capsys.readouterr().err
