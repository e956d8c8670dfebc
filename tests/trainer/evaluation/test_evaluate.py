import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import cv2
import pytest

from scenewise.inference.model import Model
from scenewise_trainer.augmentation.corruptions import EVALUATION_CORRUPTIONS
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from tests.support.evaluation import run_failing, run_json, run_json_lines
from tests.support.synthetic_data import write_flight_video

FLIGHT_SEGMENTS = [("city", 0, 3), ("coast", 3, 6), ("field", 6, 9), ("forest", 9, "")]


def write_large_image(directory):
    cv2.imwrite(str(directory / "large.jpg"), draw_landscape("coast", 99, 1600, 1200))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [[], ["--rotate", "90"], ["--region", "0,0,1,0.4"], ["--threshold", "coast=1"]]
)
def test_scores_match_classify(model_path, write_test_data, build_shared, flags):
    data_path = write_test_data(image_count=2)
    shutil.copy(build_shared("large-image", write_large_image) / "large.jpg", data_path / "city")
    results = run_json("evaluate", model_path, data_path, *flags)
    rows = run_json_lines("classify", model_path, data_path, *flags)
    messages = {row["file"]: row for row in rows}
    counts = Counter((Path(file).parent.name, row["best"]) for file, row in messages.items())
    assert counts == {
        (ground_truth, best): count
        for ground_truth, row in results["confusion"].items()
        for best, count in row.items()
    }
    assert results["images"] == 9
    assert results["accuracy"] == pytest.approx(sum(counts[name, name] for name in CLASSES) / 9)
    ok_count = sum(row["status"] == "ok" for row in messages.values())
    assert results["answered"] == pytest.approx(ok_count / 9)
    assert results["mistakes"]
    for error in results["mistakes"]:
        expected_score = messages[error["file"]]["scores"][error["best"]]
        assert error["score"] == pytest.approx(expected_score, abs=1e-4)


def test_classes_are_matched_by_name(model_path, write_test_data, caplog):
    data_path = write_test_data({"Field": "field", "forest": "forest", "coasts": "coast"})
    cv2.imwrite(str(data_path / "coasts/black.png"), draw_landscape("coast", 0) * 0)
    results = run_json("evaluate", model_path, data_path)
    assert (results["images"], results["accuracy"]) == (10, 1)
    assert results["unscored"] == ["city", "coast"]
    expected = {"images": 6, "declined": 1 / 6, "taken_for": {"coast": 5}}
    assert results["foreign"] == {"coasts": expected}
    assert results["misspelt"] == {"coasts": "coast"}
    unscored_warning, unknown_class_warning = caplog.messages
    assert "'city', 'coast'" in unscored_warning
    assert "'coasts'" in unknown_class_warning and "'coast'" in unknown_class_warning


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
@pytest.mark.parametrize(
    ("extra_row", "is_passed"),
    [
        ("", True),
        ("black.png,lens cap", True),
        ("{flight},sea,4,4.2", False),
        ("coast.png,sea", False),
        ("black.png,ctiy", False),  # the model abstains, so only the name shows the error
        ("text.png,city", False),
    ],
)
def test_documented_release_gate(
    model_path, write_segments, flight_path, tmp_path, extra_row, is_passed
):
    manual = (Path(__file__).parents[3] / "docs/evaluation.md").read_text("utf-8")
    (gate,) = re.findall(r"jq -e '([^']+)' scores.json", manual)
    cv2.imwrite(str(tmp_path / "coast.png"), coast := draw_landscape("coast", 99))
    cv2.imwrite(str(tmp_path / "black.png"), coast * 0)
    (tmp_path / "text.png").write_text("not an image")
    csv_path = write_segments(("city", 0, 0.4))
    csv_path.write_text(csv_path.read_text() + extra_row.format(flight=flight_path))
    results = run_json("evaluate", model_path, csv_path)
    process = subprocess.run(["jq", "-e", gate], input=json.dumps(results), text=True, timeout=60)
    assert process.returncode == (0 if is_passed else 1)
    assert results["replay"]["wrong_s"] == pytest.approx(0.2 if "flight" in extra_row else 0)


def test_data_without_common_class_is_rejected(model_path, write_test_data):
    error = run_failing("evaluate", model_path, write_test_data({"sea": "coast"}), "--json")
    assert "'sea'" in error and "city, coast, field, forest" in error


@pytest.mark.slow
def test_corrupted_files_are_reported_and_skipped(model_path, write_test_data, flight_path, caplog):
    directory = write_test_data(image_count=1) / "city"
    (directory / "text.jpg").write_text("not an image")
    (directory / "link.png").symlink_to("missing")
    (directory / "empty.mp4").touch()
    video = flight_path.read_bytes()
    (directory / "truncated.avi").write_bytes(video[: len(video) // 6])
    results = run_json("evaluate", model_path, directory.parent)
    assert results["skipped"] == 4
    assert results["images"] - 4 == pytest.approx(25 * results["replay"]["seconds"], abs=1)
    assert results["replay"]["seconds"] > 1  # the start of the truncated video is still scored
    for name in ("text.jpg", "link.png", "empty.mp4", "truncated.avi"):
        assert name in caplog.text
        assert str(directory / name) in results["damaged"]


def test_video_without_frame_in_its_segments_is_skipped(
    model_path, flight_path, write_segments, write_test_data
):
    csv_path = write_segments(("city", 0.01, 0.02))
    image_path = write_test_data({"city": "city"}) / "city/0.png"
    csv_path.write_text(f"{csv_path.read_text()}{image_path},city\n")
    results = run_json("evaluate", model_path, csv_path)
    assert (results["images"], results["replay"]) == (1, None)
    assert "`start` and `end`" in results["damaged"][str(flight_path)]


def test_data_without_readable_file_of_known_class_is_rejected(model_path, write_test_data):
    data_path = write_test_data({"sea": "coast"})
    (data_path / "city").mkdir()
    (data_path / "city/0.png").touch()
    error = run_failing("evaluate", model_path, data_path, "--json").splitlines()[-1]
    assert f"{data_path} " in error and "--include-trained" not in error


@pytest.mark.slow
def test_duplicate_images_do_not_narrow_interval(model_path, write_test_data):
    data_path = write_test_data(image_count=2)
    original = run_json("evaluate", model_path, data_path)
    for path in list(data_path.glob("*/*")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    duplicated = run_json("evaluate", model_path, data_path)
    assert duplicated["images"] == 2 * original["images"]
    assert duplicated["accuracy_interval"] == pytest.approx(original["accuracy_interval"])


@pytest.fixture(scope="module")
def flight_messages(model_path, flight_path):
    return run_json_lines("classify", model_path, flight_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "segments",
    [
        FLIGHT_SEGMENTS,
        [("forest", 2, 3.5), ("field", 3.5, 4)],  # mislabelled, and not aligned with the scenes
        [("field", 9.04, 9.6), ("city", 0, 0.4)],  # needs a seek, and a label from the lead-in
    ],
)
def test_replay_matches_classify(model_path, flight_messages, write_segments, segments):
    results = run_json("evaluate", model_path, write_segments(*segments))
    frames = [
        (ground_truth, message["best"], message["label"])
        for message in flight_messages
        for ground_truth, start_s, end_s in segments
        if start_s <= message["frame"] / 25 < (end_s or 99)
    ]
    assert (results["images"], results["recordings"]) == (len(frames), 1)
    correct_count = sum(best == ground_truth for ground_truth, best, _ in frames)
    assert results["accuracy"] == pytest.approx(correct_count / len(frames))
    is_label_wrong = [label != ground_truth for ground_truth, _, label in frames if label]
    assert results["replay"]["seconds"] == pytest.approx(len(frames) / 25)
    assert results["replay"]["answered"] == pytest.approx(len(is_label_wrong) / len(frames))
    assert results["replay"]["wrong_s"] == pytest.approx(sum(is_label_wrong) / 25)


def test_copy_of_video_counts_as_same_recording(model_path, flight_path, tmp_path):
    shutil.copy(flight_path, tmp_path / "copy.avi")
    write_flight_video(tmp_path / "other.avi", ("city",), 0.4)
    rows = [f"{file},city,0,0.2\n" for file in (flight_path, "copy.avi", "other.avi")]
    (tmp_path / "labels.csv").write_text("file,label,start,end\n" + "".join(rows))
    results = run_json("evaluate", model_path, tmp_path / "labels.csv")
    assert (results["images"], results["recordings"]) == (15, 2)


@pytest.mark.slow
def test_temporal_filter_spans_segments_in_one_pass(model_path, tmp_path, monkeypatch):
    write_flight_video(tmp_path / "a.avi", scene_duration_s=0.6)
    rows = [f"a.avi,{name},{0.6 * i:g},{0.6 * (i + 1):g}\n" for i, name in enumerate(CLASSES)]
    (tmp_path / "labels.csv").write_text("file,label,start,end\n" + "".join(rows))
    create_context, frame_widths = Model.create_context, []

    def record_width(model, frame, view):
        frame_widths.append(frame.width)
        return create_context(model, frame, view)

    monkeypatch.setattr(Model, "create_context", record_width)
    replay = run_json("evaluate", model_path, tmp_path / "labels.csv")["replay"]
    assert frame_widths.count(320) == 60
    assert (replay["switches"], replay["missed_switches"]) == (3, 0)
    assert 0 < replay["median_switch_delay_s"] <= replay["longest_switch_delay_s"] <= 0.5


def test_segment_after_end_of_video_is_rejected(model_path, write_segments):
    csv_path = write_segments(("coast", "1:30:00", ""), ("city", 0, 1))
    assert "5400 s" in run_failing("evaluate", model_path, csv_path)


@pytest.mark.slow
def test_corruptions_depend_only_on_seed_and_pixels(model_path, write_test_data, monkeypatch):
    data_path, draws = write_test_data(image_count=2), []

    def cover_lens(pixels, rng):
        draws.append(rng.random())
        return 0 * pixels

    def evaluate(*flags):
        draws.clear()
        return run_json("evaluate", model_path, data_path, "--corruptions", *flags), set(draws)

    monkeypatch.setitem(EVALUATION_CORRUPTIONS, "cap", cover_lens)
    results, first_draws = evaluate()
    assert list(results["corruptions"]) == ["none", *EVALUATION_CORRUPTIONS]
    assert results["corruptions"]["none"]["accuracy"] == results["accuracy"] == 1
    expected = {"images": 8, "accuracy": 0.25, "answered": 0, "answered_accuracy": None}
    assert results["corruptions"]["cap"] == expected
    (data_path / "city/0.png").rename(data_path / "city/renamed.png")
    renamed_results, renamed_draws = evaluate()
    assert renamed_results["corruptions"] == results["corruptions"]
    assert renamed_draws == first_draws and len(first_draws) == 8
    assert not evaluate("--seed", "1")[1] & first_draws


@pytest.mark.slow
def test_text_output_needs_no_slow_import(model_path, write_segments):
    slow = {"matplotlib", "onnx", "sklearn", "statsmodels"}
    code = f"import sys, scenewise.commands.main as m; print(m.main(), {slow} & set(sys.modules))"
    csv_path = write_segments(("city", 2.6, 3), ("coast", 3, 3.4))
    command = [sys.executable, "-c", code, "evaluate", model_path, csv_path, "--corruptions"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"100\.0%.* 20 images.* 1 recording.* 20\.7% to 100\.0%", output)
    for value in ("1 of 1", "flight.avi", "haze, 50%", "'field', 'forest'"):
        assert value in output
    assert output.endswith("0 set()\n")
