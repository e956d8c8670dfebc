import shutil
import zipfile
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.evaluation import near_duplicates
from scenewise_trainer.evaluation.text_report import format_overlap_warnings
from scenewise_trainer.grouping.covariance_descriptor import compute_signature
from tests.support.cli import run_cli
from tests.support.evaluation import run_failing, run_json
from tests.support.synthetic_data import write_flight_video
from tests.support.videos import run_ffmpeg

FIRST_RELEASE_MODEL = Path(__file__).parents[2] / "models/format1-texture.model"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--region", "0,0,1,0.9", "--corruptions"]])
def test_copies_of_training_images_are_excluded(
    model_path, synthetic_dataset, write_test_data, flags, caplog
):
    data_path = write_test_data({"city": "city"}, 2)
    shutil.copy(synthetic_dataset / "city/0.png", data_path / "city/renamed.png")
    pixels = cv2.imread(str(synthetic_dataset / "coast/1.png"))
    cv2.imwrite(str(data_path / "city/saved.bmp"), pixels)
    results = run_json("evaluate", model_path, data_path, *flags)
    assert (results["images"], results["trained_on"]["pictures"], results["mistakes"]) == (2, 2, [])
    assert all(row["images"] == 2 for row in results["corruptions"].values())
    assert all(value in caplog.text for value in ("2 images", "renamed.png", "--include-trained"))

    caplog.clear()
    results = run_json("evaluate", model_path, data_path, "--include-trained")
    assert (results["images"], results["trained_on"]["pictures"]) == (4, 2)
    assert "renamed.png" in caplog.text and "--include-trained" not in caplog.text


def test_group_of_training_image_is_excluded(model_path, synthetic_dataset, write_test_data):
    csv_path = write_test_data({"city": "city"}, 3) / "labels.csv"
    rows = [f"{synthetic_dataset}/city/0.png,city,Bridge", "city/0.png,city,bridge"]
    rows += ["city/1.png,city,square", "city/2.png,city,"]
    csv_path.write_text("file,label,group\n" + "\n".join(rows))
    results = run_json("evaluate", model_path, csv_path)
    assert results["images"] == 2
    assert (results["trained_on"]["pictures"], results["trained_on"]["related"]) == (1, 1)


def test_lossy_copies_of_training_images_are_excluded(
    model_path, synthetic_dataset, write_test_data
):
    data_path, jpeg_options = write_test_data(image_count=2), [cv2.IMWRITE_JPEG_QUALITY, 70]
    for name in CLASSES:
        first, second = (cv2.imread(str(synthetic_dataset / name / f"{i}.png")) for i in (0, 1))
        cv2.imwrite(str(data_path / name / "recompressed.jpg"), first, jpeg_options)
        resized = cv2.resize(second, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(data_path / name / "resized.png"), resized)
    results = run_json("evaluate", model_path, data_path)
    assert (results["images"], results["trained_on"]["pictures"]) == (8, 8)


def write_pan(directory, class_name, seed, offsets):
    """Write a still of one panorama at each horizontal offset, and return the files."""
    panorama = draw_landscape(class_name, seed, 1024)
    directory.mkdir(parents=True, exist_ok=True)
    files = [directory / f"{class_name}-{seed}-{offset}.png" for offset in offsets]
    for file, offset in zip(files, offsets, strict=True):
        cv2.imwrite(str(file), panorama[:, offset : offset + 256])
    return files


def write_grouped_pans(directory):
    rows = [
        f"{file.name},{name},Harbour-{name}"
        for name in ("city", "coast")
        for file in write_pan(directory, name, 1, range(0, 50, 10))
    ]
    (directory / "labels.csv").write_text("file,label,group\n" + "\n".join(rows))


@pytest.fixture(scope="module")
def pans_csv_path(build_shared):
    """A label CSV of two pans, in the groups `Harbour-city` and `Harbour-coast`."""
    return build_shared("grouped-pans", write_grouped_pans) / "labels.csv"


@pytest.fixture(scope="module")
def pans_model_path(train_model, pans_csv_path):
    return train_model(pans_csv_path, "--copies=0").model_path


def test_neighboring_frames_are_excluded(pans_model_path, tmp_path):
    write_pan(tmp_path / "coast", "coast", 1, range(45, 768, 40))  # ends beyond the training pan
    write_pan(tmp_path / "city", "city", 2, [0, 10])
    results = run_json("evaluate", pans_model_path, tmp_path)
    assert results["images"] == 2
    assert results["trained_on"]["pictures"] and results["trained_on"]["related"]


def test_training_groups_are_excluded_by_name(pans_model_path, write_test_data, caplog):
    csv_path = write_test_data({"city": "city"}, 3) / "labels.csv"
    rows = ["city/0.png,city,HARBOUR-city", "city/1.png,city,harbour", "city/2.png,city,"]
    csv_path.write_text("file,label,group\n" + "\n".join(rows))
    results = run_json("evaluate", pans_model_path, csv_path)
    assert (results["images"], results["trained_on"]["groups"]) == (2, ["HARBOUR-city"])
    assert all(value in caplog.text for value in ("1 file", "0.png", "'HARBOUR-city'"))

    caplog.clear()
    assert run_json("evaluate", pans_model_path, csv_path, "--include-trained")["images"] == 3
    assert "0.png" in caplog.text and "--include-trained" not in caplog.text
    with zipfile.ZipFile(pans_model_path) as archive:
        assert not [name for name in archive.namelist() if b"arbour" in archive.read(name)]


def test_signature_count_is_bounded(run_training, pans_csv_path, monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_SAMPLE_COUNT", 4)
    model_path = run_training(pans_csv_path, "--copies=0").model_path
    assert len(ModelFile.read(model_path).arrays["trained_samples"]) == 4


def test_legacy_record_is_used_with_warning(pans_model_path, tmp_path, caplog):
    model_file = ModelFile.read(pans_model_path)
    for name in ("trained_groups", "trained_samples", "trained_mean"):
        del model_file.arrays[name]
    first_path, _ = write_pan(tmp_path / "data/coast", "coast", 3, [0, 5])
    signature = compute_signature(Frame(cv2.imread(str(first_path))), View())
    model_file.arrays["trained_views"] = np.array([signature])
    write_pan(tmp_path / "data/city", "city", 2, [0])
    (tmp_path / "old.model").write_bytes(model_file.to_bytes())
    results = run_json("evaluate", tmp_path / "old.model", tmp_path / "data")
    assert (results["images"], results["trained_on"]["complete"]) == (1, False)
    assert "`group`" in caplog.messages[0]


def test_training_data_alone_is_rejected(model_path, synthetic_dataset):
    error = run_failing("evaluate", model_path, synthetic_dataset, "--json")
    assert "80 images" in error and "--include-trained" in error


def remux_video(source_path, target_path):
    with av.open(source_path) as source, av.open(target_path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)


def test_whole_training_video_is_excluded(train_model, write_segments, flight_path, tmp_path):
    csv_path = write_segments(("city", 0, 2.5), ("coast", 3, 5.5))
    model_path = train_model(csv_path, "--copies=0").model_path
    shutil.copy(flight_path, tmp_path / "copy.avi")
    remux_video(flight_path, tmp_path / "remuxed.mkv")
    write_flight_video(new_path := tmp_path / "new.avi", ("coast",), 1)
    rows = ["copy.avi,coast,5.6,6", "remuxed.mkv,city,1.1,2.1", "new.avi,coast,0.2,0.6"]
    csv_path.write_text("file,label,start,end\n" + "\n".join(rows))
    results = run_json("evaluate", model_path, csv_path)
    assert (results["images"], results["trained_on"]["videos"]) == (10, 2)
    assert [video["file"] for video in results["replay"]["videos"]] == [str(new_path)]
    exclusion, explanation = format_overlap_warnings(results["trained_on"])
    assert "2 videos" in exclusion
    lines = run_cli("evaluate", model_path, csv_path).stdout.splitlines()
    assert lines[:2] == [exclusion, explanation]


def copy_real_videos(real_data_directory, directory):
    for name, label in ("car_highway", "road"), ("drone_coast", "coast"):
        (directory / label).mkdir()
        shutil.copy(real_data_directory / f"video/{name}.mp4", directory / label)


def test_trimmed_and_reencoded_videos_are_excluded(
    real_data_directory, build_shared, train_model, tmp_path
):
    training_path = build_shared("real-videos", partial(copy_real_videos, real_data_directory))
    model_path = train_model(training_path, "--copies=0").model_path
    encoding = "-t 3 -vf scale=640:-2 -preset veryfast -crf 28".split()
    for start_s in ("0", "2.2"):
        source = "-ss", start_s, "-i", training_path / "road/car_highway.mp4"
        run_ffmpeg(*source, *encoding, tmp_path / f"from-{start_s}.mp4")
    unrelated_path = real_data_directory / "video/car_standing.mp4"
    rows = [f"{file},road\n" for file in ("from-0.mp4", "from-2.2.mp4", unrelated_path)]
    (tmp_path / "a.csv").write_text("file,label\n" + "".join(rows))
    results = run_json("evaluate", model_path, tmp_path / "a.csv")
    assert results["trained_on"]["videos"] == 2
    assert [video["file"] for video in results["replay"]["videos"]] == [str(unrelated_path)]


def test_black_frame_does_not_match_by_pixels(train_model, write_test_data):
    data_path = write_test_data({"city": "city", "coast": "coast"})
    cv2.imwrite(str(data_path / "city/black.png"), black := np.zeros((256, 256, 3), np.uint8))
    model_path = train_model(data_path, "--copies=0").model_path
    cv2.imwrite(str(data_path / "city/black.bmp"), black)
    results = run_json("evaluate", model_path, data_path)
    assert (results["images"], results["trained_on"]["pictures"]) == (1, 11)


@pytest.mark.slow
def test_model_without_record_scores_everything_with_warning(small_dataset, caplog):
    results = run_json("evaluate", FIRST_RELEASE_MODEL, small_dataset)
    assert (results["images"], results["trained_on"]["checked"]) == (24, False)
    (warning,) = format_overlap_warnings(results["trained_on"])
    assert warning in caplog.messages
