import json
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from scenewise.errors import ScenewiseError
from scenewise.imaging.view import View
from scenewise.media.recording import VideoReader
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.active_learning import diversity_sampling, writer
from scenewise_trainer.active_learning.api import suggest_frames
from scenewise_trainer.active_learning.diversity_sampling import Candidate, select_candidates
from scenewise_trainer.datasets.dataset import read_dataset
from scenewise_trainer.datasets.suggestion_names import (
    format_frame_name,
    format_image_name,
    parse_recording_id,
    parse_view,
)
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.datasets.training_view import resolve_view
from tests.support.cli import run_cli
from tests.support.datasets import write_class_directories
from tests.support.evaluation import run_failing, run_json_lines
from tests.support.patterns import generate_patterns

SCENES_BY_DIRECTORY = {"one": ("city", "coast"), "two": ("coast", "city")}
DIGEST = "f" * 64


def write_recordings(directory):
    for name, scenes in SCENES_BY_DIRECTORY.items():
        (directory / name).mkdir()
        path, codec = str(directory / name / "flight.avi"), cv2.VideoWriter.fourcc(*"MJPG")
        video = cv2.VideoWriter(path, codec, 25, (256, 256))
        for scene in scenes:
            panorama = draw_landscape(scene, ord(name[0]), 356)
            for left in range(0, 100, 2):
                video.write(panorama[:, left : left + 256])
        video.release()


@pytest.fixture(scope="module")
def recordings_path(build_shared):
    """A directory with two videos of the same name, each with two seconds of both scenes."""
    return build_shared("unlabelled-recordings", write_recordings)


@pytest.fixture
def suggest(tmp_path):
    """A function that runs `suggest` into tmp_path/out, and returns its JSON objects."""

    def suggest(*arguments):
        flags = [] if "--model" in arguments else ["--method=texture"]
        return run_json_lines("suggest", *arguments, *flags, "--out", tmp_path / "out")

    return suggest


def test_suggested_video_frames_train_first_model(suggest, recordings_path, run_training, tmp_path):
    suggestions, output_directory = suggest(recordings_path, "--count", 24), tmp_path / "out"
    paths = [Path(row["saved"]) for row in suggestions]
    assert len(paths) == 24
    assert min(Counter(path.parent for path in paths).values()) >= 5
    scene_by_directory = {}
    for row, path in zip(suggestions, paths, strict=True):
        scene = SCENES_BY_DIRECTORY[Path(row["file"]).parent.name][row["seconds"] >= 2]
        with VideoReader(row["file"]) as video:
            _, frame = next(video.read_frames(row["seconds"]))
            assert cv2.PSNR(cv2.imread(str(path)), frame.pixels) > 35
        assert scene_by_directory.setdefault(path.parent, scene) == scene
        (output_directory / scene).mkdir(exist_ok=True)
        path.rename(output_directory / scene / f"{path.stem} (1).JPG")  # leaves empty directories

    groups = {f"recording-{parse_recording_id(path)}" for path in paths}
    expected = {(label, group) for label in ("city", "coast") for group in groups}
    assert {(entry.label, entry.group) for entry in read_dataset(output_directory)} == expected
    training = run_training(output_directory, "--copies=0", "--json")
    results = json.loads(training.stdout)
    assert results["class_groups"] == {"city": 2, "coast": 2}
    assert [group["name"] for group in results["groups"]] == ["flight", "flight"]

    (tmp_path / "source.csv").write_text(f"file,label\n{recordings_path}/one/flight.avi,city\n")
    assert "1 video " in run_failing("evaluate", training.model_path, tmp_path / "source.csv")

    (tmp_path / "later/city").mkdir(parents=True)  # with a name from the same recording
    cv2.imwrite(str(tmp_path / "later/city" / paths[-1].name), draw_landscape("city", 5))
    assert "1 image " in run_failing("evaluate", training.model_path, tmp_path / "later")


def test_nonempty_output_directory_is_rejected(recordings_path, tmp_path):
    (tmp_path / "lake").mkdir()
    with pytest.raises(ScenewiseError) as error:
        suggest_frames([recordings_path], tmp_path)
    assert str(tmp_path) in str(error.value)
    assert list(tmp_path.rglob("*")) == [tmp_path / "lake"]


@pytest.mark.slow
def test_frames_on_which_model_abstains_are_selected(
    suggest, model_path, model, synthetic_dataset, tmp_path
):
    images = [("easy", draw_landscape(name, seed)) for name in CLASSES for seed in range(200, 203)]
    images += [("odd", pattern) for pattern in generate_patterns(8)]
    data_path = write_class_directories(tmp_path / "new", images)
    results = {str(file): model.classify(cv2.imread(str(file))) for file in data_path.rglob("*.*")}
    abstained_files = {file for file, result in results.items() if result.status == "unknown"}
    assert 4 <= len(abstained_files) <= 12
    flags = "--model", model_path, "--count", len(abstained_files)
    suggestions = suggest(data_path, synthetic_dataset, *flags)
    assert {row["file"] for row in suggestions} == abstained_files
    for row in suggestions:
        path = Path(row["saved"])
        assert path.parent.name == row["best"] == results[row["file"]].best
        assert path.read_bytes() == Path(row["file"]).read_bytes()


def test_printed_train_command_has_model_view(model_path, recordings_path, tmp_path):
    model_file = ModelFile.read(model_path)
    model_file.manifest.view = {"rotate": 180, "region": [0, 0.25, 1, 1]}
    (rotated_path := tmp_path / "rotated.model").write_bytes(model_file.to_bytes())
    flags = "--model", rotated_path, "--count", 2, "--out", tmp_path / "out"
    result = run_cli("suggest", recordings_path, *flags)
    assert result.exit_code == 0
    assert "/out --rotate 180 --region 0,0.25,1,1 --out" in result.stdout


def test_train_reads_view_from_suggested_names(suggest, recordings_path, run_training, tmp_path):
    data_path = write_class_directories(tmp_path / "data", [("city", draw_landscape("city", 0))])
    (data_path / "coast").mkdir()
    suggestions = suggest(recordings_path, "--count", 14, "--rotate", 90, "--region", "0,0.25,1,1")
    for index, row in enumerate(suggestions):
        path = Path(row["saved"])
        path.rename(data_path / ("city", "coast")[index % 2] / f"a {path.stem}-2.jpg")
    training = run_training(data_path, "--copies=0")
    assert training.load_model().view == View(90, (0, 0.25, 1, 1))
    warnings = [line for line in training.stderr.splitlines() if "--rotate 90" in line]
    assert any("1 file" in line for line in warnings)  # the image that was not suggested


def write_empty_suggestions(directory, *views):
    (directory / "a").mkdir(parents=True)
    for index, view in enumerate(views):
        (directory / "a" / format_image_name(Path(f"{index}.png"), DIGEST, None, view)).touch()
    return directory


def test_flags_override_view_of_suggestions(tmp_path):
    region = (0, 0, 1, 0.8)
    data_paths = [write_empty_suggestions(tmp_path, View(90, region), View(180, region))]
    assert resolve_view(data_paths, 0, None) == View(0, region)
    assert resolve_view(data_paths, 270, (0, 0, 1, 1)) == View(270)


@pytest.mark.parametrize(
    ("other_view", "flag"), [(View(), "--rotate"), (View(90, (0, 0, 1, 0.8)), "--region")]
)
def test_suggestions_with_different_views_are_rejected(tmp_path, other_view, flag):
    first = write_empty_suggestions(tmp_path / "one", View(90))
    second = write_empty_suggestions(tmp_path / "two", other_view)
    with pytest.raises(ScenewiseError, match=f"(?<!and) {flag},"):  # only the flag that differs
        resolve_view([first, second], None, None)


@pytest.mark.parametrize("column", ["label", "mask"])
def test_suggestions_keep_view_in_csv(tmp_path, column):
    name = format_frame_name(Path("drive.mp4"), 1, DIGEST, View(180))
    (csv_path := tmp_path / "data.csv").write_text(f"file,{column}\nframes/{name},a\n")
    assert resolve_view([csv_path], None, None) == View(180)


@pytest.mark.parametrize("view", [View(), View(270), View(0, (0.00001, 0.123456, 0.5, 1))])
def test_every_name_format_stores_view(view):
    file = Path("street_view-90.png")
    names = [format_image_name(file, DIGEST, burst_id, view) for burst_id in (None, DIGEST)]
    names.append(format_frame_name(file, 1, DIGEST, view))
    assert [parse_view(Path(name)) for name in names] == [view] * 3
    assert [parse_recording_id(Path(name)) for name in names] == [None, DIGEST[:16], DIGEST[:16]]
    assert parse_view(file) is None


@pytest.mark.parametrize(("count", "expected_distinct_count"), [(20, 17), (40, 30)])
def test_near_duplicates_do_not_displace_distinct_views(count, expected_distinct_count):
    rng = np.random.default_rng(0)
    views = rng.normal(size=(33, 64))
    pool = [  # `seconds` holds the index of the view
        Candidate(Path(), None, index, [views[index] + rng.normal(0, 0.1, 64)], None)
        for index in [*range(33), *[30, 31, 32] * 60]
    ]
    selection = select_candidates(pool, count)
    assert len(selection) == count
    assert sum(candidate.seconds < 30 for candidate, _ in selection) >= expected_distinct_count
    assert min(Counter(cluster for _, cluster in selection).values()) >= 5


def test_black_corrupted_and_duplicate_files_are_not_selected(suggest, tmp_path, caplog):
    city = draw_landscape("city", 1)
    burst = [np.uint8(city * gain) for gain in np.linspace(0.8, 1, 6)]
    images = [("all", image) for image in (*burst, *generate_patterns(1), city * 0)]
    directory = write_class_directories(tmp_path / "new", images) / "all"
    shutil.copytree(directory, directory / "copies")
    (directory / "broken.mp4").write_text("not a video")
    burst_sizes = Counter(parse_recording_id(Path(row["saved"])) for row in suggest(directory))
    assert sorted(burst_sizes.values()) == [1, 6]
    assert "broken.mp4" in caplog.text


def generate_candidates(count):
    """Yield frames of five locations, of which the first has three frames and the last two."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(5, 64))
    for index in range(count):
        location = 0 if index < 3 else 4 if index >= count - 2 else 1 + 3 * index // count
        features = centers[location] + rng.normal(0, 0.1, 64)
        yield Candidate(Path(str(location)), None, index, [features], None)


@pytest.mark.slow
def test_pool_has_bounded_memory_and_keeps_brief_scenes(monkeypatch):
    monkeypatch.setattr(diversity_sampling, "POOL_SIZE", 50)
    peak_bytes = []
    for count in (300, 3000):
        tracemalloc.start()
        pool = diversity_sampling.build_pool(generate_candidates(count), 5)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        locations = [candidate.file.name for candidate, _ in select_candidates(pool, 5)]
        assert sorted(locations) == list("01234")
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


@pytest.mark.parametrize("stem", [".hidden", "a:b\\c?", "森" * 80, "x_recording-0123456789abcdef"])
def test_frame_name_identifies_recording_for_any_stem(stem, tmp_path):
    (file := tmp_path / format_frame_name(Path(f"{stem}.mp4"), 3599.9996, DIGEST, View())).touch()
    assert parse_recording_id(file) == DIGEST[:16]
    assert file.name.endswith(f"_1h00m00.000s_recording-{DIGEST[:16]}.jpg")
    assert not file.name.startswith(".")


def test_class_directory_names_stay_inside_output_directory(tmp_path):
    labels = ["..", ".", "../up", "/etc", "wet/icy", "wet-icy", "é" * 200]
    names = writer._build_directory_names(labels)
    assert names["wet-icy"] == "wet-icy"
    for name in names.values():
        (tmp_path / name).mkdir()
    assert len(list(tmp_path.iterdir())) == len(labels)
