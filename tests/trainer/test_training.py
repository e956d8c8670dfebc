"""`scenewise train` and its Python function, in one process."""

import gc
import logging
import os
import shutil

import cv2
import numpy as np
import pytest

import scenewise
from scenewise.errors import ScenewiseError
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.datasets.work_items import WorkItem
from scenewise_trainer.fitting import textures
from scenewise_trainer.fitting.granger_statistics import select_lag_order
from scenewise_trainer.training import api
from scenewise_trainer.training.options import TrainingOptions
from tests.support.cli import run_cli
from tests.support.datasets import write_class_directories
from tests.support.recipes import QUICK_RECIPE
from tests.support.synthetic_data import write_flight_video

SMALL_FEATURE_SET = "blocks.energies.bands = 1\nblocks.energies.layout = false\n"


@pytest.fixture
def decoded_paths(monkeypatch, empty_cache):
    """A list that receives the path of each file that training decodes."""
    paths, read_frames = [], WorkItem.read_frames

    def record_path(item, *arguments):
        paths.append(item.entry.path)
        return read_frames(item, *arguments)

    monkeypatch.setattr(WorkItem, "read_frames", record_path)
    return paths


def write_images(directory, **image_counts):
    """Write `directory`/CLASS/SEED.jpg for each class in `image_counts`. Return `directory`."""
    for name, count in image_counts.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for seed in range(count):
            cv2.imwrite(str(directory / name / f"{seed}.jpg"), draw_landscape(name, seed, 128, 128))
    return directory


def get_metrics(result):
    return result.load_model().file.manifest.validation


def predict_new_images(model, size=128):
    """Return the best class for an unseen image of each of the model's classes."""
    return [model.classify(draw_landscape(name, 99, size, size)).best for name in model.classes]


@pytest.mark.slow
def test_api_writes_model_without_printing_or_changing_process(small_dataset, tmp_path, capsys):
    def read_process_state():
        return cv2.getNumThreads(), gc.get_threshold(), logging.root.manager.disable, {**os.environ}

    (recipe_path := tmp_path / "quick.toml").write_text(QUICK_RECIPE)
    options, initial_state = (
        TrainingOptions(method=str(recipe_path), copies=0),
        read_process_state(),
    )
    result = api.train_model([small_dataset], tmp_path / "out.model", options)
    assert scenewise.load(result.model_path).thresholds == result.manifest.thresholds
    assert len(result.predictions) == result.manifest.validation["images"] == 24
    assert read_process_state() == initial_state and not capsys.readouterr().out


def test_options_reject_invalid_values_on_construction():
    with pytest.raises(ScenewiseError, match="--precision"):
        TrainingOptions(precision=2)
    with pytest.raises(ScenewiseError, match="--legend"):
        TrainingOptions(grid_shape=(8, 12))


def test_small_class_is_not_dominated_and_two_classes_keep_their_order(run_training, tmp_path):
    result = run_training(write_images(tmp_path / "data", field=80, forest=5), "--copies=1")
    assert [metrics["recall"] for metrics in get_metrics(result)["classes"].values()] == [1, 1]
    assert predict_new_images(result.load_model()) == ["field", "forest"]


def test_random_labels_score_at_chance_despite_duplicates(run_training, tmp_path):
    data = write_images(tmp_path / "data", field=60)
    (data / "other").mkdir()
    for seed in range(30):
        (data / "field" / f"{seed}.jpg").rename(data / "other" / f"{seed}.jpg")
    for path in list(data.glob("*/*")):  # a duplicate in another fold would leak the label
        cv2.imwrite(str(path.with_suffix(".png")), cv2.imread(str(path)))
    metrics = get_metrics(run_training(data, "--copies=1"))
    assert metrics["accuracy"] < 0.7 and metrics["answered"] < 0.2


def test_warnings_name_black_images_and_duplicates_with_two_labels(run_training, tmp_path, caplog):
    data = write_images(tmp_path / "data", city=6, coast=6)
    shutil.copy(data / "city/0.jpg", data / "coast/duplicate.jpg")
    cv2.imwrite(str(data / "city/cap.png"), np.zeros((64, 64, 3), np.uint8))
    assert run_training(data, "--copies=0").exit_code == 0
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert any("city/0.jpg" in text and "coast/duplicate.jpg" in text for text in warnings)
    assert any("1 black" in text and "cap.png" in text for text in warnings)


def test_stray_and_corrupted_files_do_not_change_model(run_training, tmp_path):
    data = write_images(tmp_path / "data", city=6, coast=6)
    expected = run_training(data, "--copies=2").load_model().file
    (data / "city/0.jpg").rename(data / "city" / os.fsdecode(b"0 caf\xe9.JPEG"))
    (data / "city/1.jpg").rename(tmp_path / "elsewhere")
    (data / "city/1.jpg").symlink_to(tmp_path / "elsewhere")
    for name in (".DS_Store", "._2.jpg", "Thumbs.db", "notes.txt", "empty.png", "clip.mp4"):
        (data / "coast" / name).touch()
    (data / "coast/cut.jpg").write_bytes((data / "coast/0.jpg").read_bytes()[:1000])
    (data / "coast/link.jpg").symlink_to("nowhere")
    result = run_training(data, "--copies=2")
    actual = result.load_model().file
    assert actual.graphs == expected.graphs
    assert actual.manifest.validation == expected.manifest.validation | {"skipped": 4}
    assert all(name in result.stderr for name in ("empty.png", "clip.mp4", "cut.jpg", "link.jpg"))
    assert "4 file(s)" in result.stdout


def test_every_real_image_format_trains(run_training, tmp_path, real_data_directory):
    data = write_images(tmp_path / "data", city=6)
    (data / "formats").symlink_to(real_data_directory / "formats")
    metrics = get_metrics(run_training(data, "--copies=1"))
    assert (metrics["skipped"], metrics["images"]) == (0, 6 + len(list(data.glob("formats/*"))))


@pytest.mark.parametrize(
    ("image_counts", "flags", "expected_values"),
    [
        ({"city": 6}, [], ["one class", "'city'"]),
        ({"city": 6, "coast": 0}, [], ["'coast'", "empty"]),
        ({"city": 6, "coast": 4}, [], ["'coast' has 4"]),
        ({"city": 5, "coast": 5}, ["--threshold", "cost=0.9"], ["'cost'", "'coast'"]),
        ({"city": 5, "coast": 5}, ["--method", "textures"], ["'textures'", "'texture'"]),
        ({"city": 5, "coast": 5}, ["--out", "missing/a.model"], ["missing"]),
        ({"city": 5, "coast": 5}, ["--out", "notes.txt"], ["notes.txt", "scenewise model"]),
        ({"city": 5, "coast": 5}, ["--report", "notes.txt"], ["notes.txt", "scenewise report"]),
        ({"city": 5, "coast": 5}, ["--video-rate", "nan"], ["--video-rate", "nan"]),
        ({"city": 5, "coast": 5}, ["--region", "0,0,640,480"], ["region", "640"]),
    ],
)
def test_invalid_input_is_reported_before_any_decoding(
    tmp_path, monkeypatch, decoded_paths, image_counts, flags, expected_values
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a model")
    data = write_images(tmp_path / "data", **image_counts)
    result = run_cli("train", data, "--out=out.model", "--method=texture", *flags)
    assert result.exit_code and not (tmp_path / "out.model").exists()
    assert all(value in result.stderr for value in expected_values), result.stderr
    assert not decoded_paths


def test_too_many_classes_are_rejected(run_training, tmp_path):
    for index in range(1001):
        (tmp_path / "data" / str(index)).mkdir(parents=True)
        (tmp_path / "data" / str(index) / "0.jpg").touch()
    result = run_training(tmp_path / "data")
    assert result.exit_code == 1 and not result.model_path.exists()
    assert "1001 classes" in result.stderr and "1000" in result.stderr


def test_model_never_overwrites_its_label_csv(run_training, tmp_path):
    (csv_path := tmp_path / "labels.txt").write_text("file,label\n")
    result = run_training(csv_path, output_path=tmp_path / ".." / tmp_path.name / "labels.txt")
    assert result.exit_code == 1 and "scenewise model" in result.stderr
    assert csv_path.read_text() == "file,label\n"


def test_single_recording_trains_but_is_not_scored(run_training, tmp_path):
    write_flight_video(tmp_path / "flight.avi", ("coast", "forest"))
    rows = "file,label,start,end\nflight.avi,coast,,2\nflight.avi,forest,0:00:02,\n"
    (tmp_path / "labels.csv").write_text(rows)
    result = run_training(tmp_path / "labels.csv", "--video-rate=5", "--copies=2")
    metrics = get_metrics(result)
    assert (metrics["images"], metrics["accuracy"]) == (0, None)
    assert metrics["unscored"] == ["coast", "forest"] and "'coast', 'forest'" in result.stdout
    assert predict_new_images(result.load_model(), 256) == ["coast", "forest"]


def test_segment_between_two_frames_does_not_change_model(run_training, tmp_path):
    write_flight_video(tmp_path / "flight.avi", ("coast", "forest"))
    rows = "file,label,start,end\nflight.avi,coast,,2\nflight.avi,forest,2.04,\n"
    model_ids = []
    for extra_row in ("", "flight.avi,coast,2.01,2.02\n"):
        (tmp_path / "labels.csv").write_text(rows + extra_row)
        result = run_training(tmp_path / "labels.csv", "--video-rate=5", "--copies=1")
        model_ids.append(result.load_model().id)
    assert model_ids[0] == model_ids[1]


def test_class_in_one_recording_is_learned_but_not_scored(run_training, tmp_path):
    data = write_images(tmp_path / "data", city=6, coast=6, forest=0)
    write_flight_video(data / "forest/flight.avi", ("forest",), 3)
    result = run_training(data, "--copies=2")
    metrics = get_metrics(result)
    assert (metrics["images"], metrics["unscored"]) == (12, ["forest"])
    assert result.load_model().classify(draw_landscape("forest", 0)).best == "forest"


def test_class_of_identical_images_trains(run_training, tmp_path):
    images = [(name, draw_landscape(name, 0)) for name in ("city", "coast")]
    data = write_class_directories(tmp_path / "data", images * 6)
    # With tuning, whose covariance is then singular too.
    recipe = 'extends = "texture"\nblocks.causality.textures = 4\nblocks.energies.bands = 1\n'
    model = run_training(data, "--copies=2", recipe=recipe).load_model()
    assert all(model.classify(pixels).best == name for name, pixels in images)


def test_automatic_lag_is_saved_in_model(run_training, tmp_path, monkeypatch):
    def select_lag_two(*arguments):
        assert select_lag_order(*arguments) >= 1
        return 2

    monkeypatch.setattr(textures, "select_lag_order", select_lag_two)
    data = write_images(tmp_path / "data", city=6, coast=6)
    recipe = QUICK_RECIPE + 'blocks.causality.lag = "auto"'
    model = run_training(data, "--copies=0", recipe=recipe).load_model()
    assert model.fitted_parameters["causality"].lag == 2
    assert predict_new_images(model) == ["city", "coast"]


def test_several_datasets_are_joined_by_class_name(run_training, tmp_path):
    def write_dataset(directory, names, seeds):
        images = [(name, draw_landscape(name, seed, 128, 128)) for name in names for seed in seeds]
        return write_class_directories(directory, images)

    first = write_dataset(tmp_path / "first", ["city", "coast"], range(3))
    second = write_dataset(tmp_path / "second", ["coast", "city", "field"], range(3, 8))
    rows = [f"{path},{path.parent.name}" for path in second.glob("*/*")]
    (csv_path := tmp_path / "second.csv").write_text("\n".join(["file,label", *rows]))
    by_class = get_metrics(run_training(first, csv_path, second, "--copies=0"))["classes"]
    image_counts = {name: metrics["images"] for name, metrics in by_class.items()}
    assert image_counts == {"city": 8, "coast": 8, "field": 5}

    (first / "city").rename(first / "City")
    result = run_training(first, second)
    assert result.exit_code == 1 and "'City' and 'city'" in result.stderr


def test_cache_extracts_only_what_changed(run_training, tmp_path, decoded_paths, monkeypatch):
    def train(*flags, recipe=QUICK_RECIPE):
        """Return the names of the files that a training run decodes, and its model."""
        decoded_paths.clear()
        result = run_training(data, "--copies=1", *flags, recipe=recipe + SMALL_FEATURE_SET)
        assert result.exit_code == 0, result.output
        return [path.name for path in set(decoded_paths)], result.model_path.read_bytes()

    data = write_images(tmp_path / "data", city=5, coast=5)
    _, model_bytes = train()
    assert train() == ([], model_bytes)
    assert not train(recipe=QUICK_RECIPE.replace("shrinkage = 0.15", "shrinkage = 0.5"))[0]
    data = shutil.move(data, tmp_path / "moved")
    write_images(data, city=6)
    assert train()[0] == ["5.jpg"]
    edited_path = data / "coast/2.jpg"
    status = edited_path.stat()
    cv2.imwrite(str(edited_path), draw_landscape("coast", 77))
    os.utime(edited_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert train()[0] == ["2.jpg"]
    for flag in ("--rotate=180", "--seed=1", "--any-heading"):
        assert len(train(flag)[0]) == 11
    assert len(train(recipe=QUICK_RECIPE + "despeckle = false\n")[0]) == 11
    monkeypatch.setattr(
        "scenewise_trainer.extraction.cache_key.compute_code_version", lambda: b"another release"
    )
    assert len(train()[0]) == 11
