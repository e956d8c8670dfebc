import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from sklearn.metrics import jaccard_score

from scenewise.batch.grid_overlay import build_palette
from scenewise.common.formatting import format_percent
from tests.support.evaluation import ReportPage, run_failing, run_json, run_json_lines
from tests.support.grids import compute_cell_labels, generate_scene, write_mask_dataset

SEEDS = range(100, 108)


@pytest.fixture
def csv_path(tmp_path):
    """A mask CSV of images that `grid_model_path` was not trained on."""
    return write_mask_dataset(tmp_path / "new", SEEDS)


def test_metrics_match_classify_against_masks(grid_model_path, csv_path):
    masks = [generate_scene(seed)[1] for seed in (0, *SEEDS[1:])]  # the first is of another image
    cv2.imwrite(str(csv_path.with_name("mask100.png")), masks[0])
    image_paths = [csv_path.with_name(f"picture{seed}.png") for seed in SEEDS]
    grids = [row["grid"] for row in run_json_lines("classify", grid_model_path, *image_paths)]
    ground_truth = np.array([compute_cell_labels(mask) for mask in masks])
    is_scored = ground_truth.astype(bool)
    best = np.array([grid["best"] for grid in grids], object)[is_scored]
    labels = np.array([grid["label"] for grid in grids], object)[is_scored]
    ground_truth, is_ok = ground_truth[is_scored], labels.astype(bool)

    results = run_json("evaluate", grid_model_path, csv_path, "--corruptions")
    assert (results["images"], results["cells"]) == (8, len(ground_truth))
    assert results["accuracy"] == pytest.approx(np.mean(best == ground_truth))
    assert results["answered"] == pytest.approx(is_ok.mean())
    assert results["answered_accuracy"] == pytest.approx(np.mean((labels == ground_truth)[is_ok]))
    ious = jaccard_score(ground_truth, best, labels=list(results["classes"]), average=None)
    assert [row["iou"] for row in results["classes"].values()] == pytest.approx(ious)
    for name, row in results["classes"].items():
        assert row["ok_count"] == np.sum(labels == name)
        if row["ok_count"]:
            precision = np.mean(ground_truth[labels == name] == name)
            assert row["ok_precision"] == pytest.approx(precision)
    wrong_count = (labels != ground_truth)[is_ok].sum()
    assert sum(group["wrong"] for group in results["groups"]) == wrong_count > 0
    assert results["groups"][0]["name"] == "drive50"
    assert Path(results["mistakes"][0]["file"]) == image_paths[0]
    assert results["corruptions"]["none"]["accuracy"] == results["accuracy"]
    assert not [name for name in results["corruptions"] if "roll" in name]


def test_training_images_and_their_groups_are_excluded(grid_model_path, csv_path):
    training_files = [grid_model_path.with_name(name) for name in ("picture0.png", "mask0.png")]
    csv_path.write_text(csv_path.read_text() + "{},{},drive50\n".format(*training_files))
    results = run_json("evaluate", grid_model_path, csv_path)
    assert (results["images"], results["trained_on"]["related"]) == (6, 2)


@pytest.mark.usefixtures("no_causality_plots")
def test_report_overlays_ground_truth_and_labels(grid_model_path, csv_path, tmp_path):
    for file in csv_path.parent.glob("*.png"):
        cv2.imwrite(str(file), np.rot90(cv2.imread(str(file), cv2.IMREAD_UNCHANGED)))
    flags = "--rotate", 90, "--report", tmp_path / "a.html"
    results = run_json("evaluate", grid_model_path, csv_path, *flags)
    page = ReportPage(tmp_path / "a.html")
    assert results["accuracy"] > 0.9
    assert format_percent(results["classes"]["water"]["iou"]) in page.texts["classes"]
    sky_colors = [image[10:20, 160:170].mean((0, 1)) for image in page.images["overlays"][:4]]
    tint = np.array(build_palette(list(results["classes"]))["sky"])
    for color in sky_colors[1:]:
        assert color == pytest.approx(0.55 * sky_colors[0] + 0.45 * tint, abs=8)


@pytest.mark.usefixtures("no_causality_plots")
def test_comparison_with_missing_class_and_coarser_grid(
    grid_model_path, csv_path, run_training, tmp_path
):
    dry_path = write_mask_dataset(tmp_path / "dry", range(10))
    for file in dry_path.parent.glob("mask*"):
        cv2.imwrite(str(file), cv2.imread(str(file), 0).clip(0, 1))  # water becomes ground
    flags = "--method=texture --copies=0 --grid=6x4 --region=0,0,0.5,1 --json".split()
    legend_path, report_path = dry_path.with_name("legend.csv"), tmp_path / "a.html"
    training = run_training(dry_path, "--legend", legend_path, "--report", report_path, *flags)
    results, dry_model_path = json.loads(training.stdout), training.model_path
    assert (results["grid"]["columns"], list(results["classes"])) == (6, ["ground", "sky"])
    assert len(ReportPage(report_path).images["overlays"]) == 20

    command = "evaluate", dry_model_path, csv_path, "--against", grid_model_path
    results = run_json(*command, exit_code=3)
    water = results["against"]["classes"]["water"]["stills"]
    assert water["cells"] == results["foreign"]["water"]["images"] > 0
    assert water["accuracy"]["old"] > 0.7 and water["accuracy"]["new"] == 0

    results = run_json("evaluate", grid_model_path, csv_path, "--against", dry_model_path)
    sky = results["against"]["classes"]["sky"]["stills"]
    assert sky["accuracy"]["old"] == pytest.approx(0.5, abs=0.1)  # its region is the left half


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("evaluate {grid} {directory}", "file,mask"),
        ("evaluate {grid} {csv} --against {label}", "--against {label}"),
        ("evaluate {grid} {grid.parent}/pairs.csv", "--include-trained"),
        ("evaluate {grid} {csv}", "128×192"),
        ("explain {grid} {directory}/picture100.png --out {directory}/a.png", "--annotate"),
        ("suggest {directory} --model {grid} --out {directory}/out", "--model"),
    ],
)
def test_invalid_arguments_are_rejected(grid_model_path, model_path, csv_path, command, expected):
    cv2.imwrite(str(csv_path.with_name("mask100.png")), generate_scene(100)[1].T)
    paths = {"grid": grid_model_path, "label": model_path, "csv": csv_path}
    error = run_failing(*command.format(directory=csv_path.parent, **paths).split())
    assert expected.format(**paths) in error


def test_csv_and_geojson_outputs_have_cover(grid_model_path, tmp_path):
    video_path = tmp_path / "a.avi"
    writer = cv2.VideoWriter(str(video_path), cv2.VideoWriter.fourcc(*"MJPG"), 5, (192, 128))
    writer.write(generate_scene(100)[0])
    writer.release()
    (tmp_path / "a.srt").write_text("1\n0:00:00,0 --> 0:00:01,0\n[latitude: 1.5] [longitude: 2.5]")
    flags = "--csv", tmp_path / "a.csv", "--geojson", tmp_path / "a.json"
    message = run_json("classify", grid_model_path, video_path, *flags)
    (feature,) = json.loads((tmp_path / "a.json").read_text())["features"]
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    expected = pytest.approx(message["grid"]["cover"]["water"], abs=1e-6)
    assert float(row["cover_water"]) == feature["properties"]["cover_water"] == expected != 0
