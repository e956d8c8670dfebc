import json
import re
import shutil

import cv2
import numpy as np
import pytest

import scenewise
from scenewise.common.formatting import format_percent
from scenewise.media.recording import VideoReader
from scenewise.media.video.seeking import FrameCursor
from scenewise_trainer.datasets import sample_loader
from scenewise_trainer.report import page, plots, texture_patches
from tests.support.evaluation import ReportPage, run_json
from tests.support.recipes import QUICK_RECIPE
from tests.support.videos import FPS, decode_frame_number, write_numbered_video

# Class names that need escaping, each with the synthetic class of its images.
SPECIAL_NAMES = {'<b>"x"</b>': "city", "$x_1$": "coast", "_x": "field", "森 غابة &amp;": "forest"}
NO_CAUSALITY_RECIPE = "[blocks.energies]\n[classifier]\nshrinkage = 0.15\n"


@pytest.fixture
def evaluate(model_path, tmp_path):
    """A function that evaluates with `--json` and `--report`, and returns both outputs."""

    def evaluate(data_path, *flags):
        flags = "--report", tmp_path / "a.html", *flags
        return run_json("evaluate", model_path, data_path, *flags), ReportPage(tmp_path / "a.html")

    return evaluate


@pytest.fixture
def train(run_training, tmp_path):
    """A function that trains with `--json` and `--report`, and returns both outputs."""

    def train(data_path, *flags, recipe=QUICK_RECIPE):
        flags = "--copies=0", "--json", "--report", tmp_path / "a.html", *flags
        result = run_training(data_path, *flags, recipe=recipe)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout), ReportPage(tmp_path / "a.html")

    return train


@pytest.mark.filterwarnings("error:Glyph")
def test_class_names_are_escaped_and_page_is_self_contained(train, synthetic_dataset, tmp_path):
    rows = [
        '{},"{}"\n'.format(synthetic_dataset / source / f"{index}.png", name.replace('"', '""'))
        for name, source in SPECIAL_NAMES.items()
        for index in range(8)
    ]
    rows.append(f"{synthetic_dataset / 'city/9.png'},$x_1$\n")  # mislabelled
    (tmp_path / "data.csv").write_text("file,label\n" + "".join(rows), "utf-8")
    results, report = train(tmp_path / "data.csv")

    for section in ("classes", "confusion", "graphs"):
        assert set(SPECIAL_NAMES) <= set(report.texts[section])
    for section in ("tau", "fitness"):
        assert set(SPECIAL_NAMES) <= set(report.plot_texts[section])
    assert {'<b>"x"</b>', "$x_1$"} <= set(report.texts["mistakes"])
    assert '<b>"x"' not in report.html
    assert report.urls and all(url.startswith(("data:", "#")) for url in report.urls)
    for value in (format_percent(results["accuracy"]), f"{results['frame_ms']:.2f} ms"):
        assert value in report.texts["top"]
    assert f"{results['calibration_error']:.3f}" in report.texts["calibration"]
    assert len(report.images["textures"]) == 2 * len(results["causality"]["textures"])


@pytest.mark.slow
@pytest.mark.usefixtures("no_causality_plots")
def test_error_thumbnail_shows_model_view(evaluate, write_test_data):
    data_path = write_test_data({"city": "city", "coast": "coast"}, 2)
    mislabelled_path = (data_path / "coast/0.png").rename(data_path / "city/mislabelled.png")
    upright = cv2.imread(str(mislabelled_path))
    for path in data_path.glob("*/*"):
        cv2.imwrite(str(path), np.rot90(cv2.imread(str(path))))
    results, report = evaluate(data_path, "--rotate", 90)
    assert [error["file"] for error in results["mistakes"]] == [str(mislabelled_path)]
    thumbnail, heatmap = report.images["mistakes"]
    assert heatmap.shape == thumbnail.shape
    assert np.ptp(heatmap.astype(int), axis=2).max() > 100  # tinted over a gray background
    assert cv2.absdiff(thumbnail, cv2.resize(upright, thumbnail.shape[:2])).mean() < 5


@pytest.mark.slow
@pytest.mark.usefixtures("no_causality_plots")
def test_report_has_replay_and_corruptions(evaluate, write_segments):
    csv_path = write_segments(("city", 2.5, 3.5), (r"$\rho$", 3.6, 4))
    results, report = evaluate(csv_path, "--corruptions")
    assert results["replay"]["seconds"] == pytest.approx(1.4, abs=0.04)
    assert results["corruptions"]["none"]["images"] == 2
    assert f"{results['replay']['longest_wrong_s']:.2f} s" in report.texts["replay"]
    assert set(results["corruptions"]) <= set(report.texts["corruptions"])
    assert any(r"'$\rho$'" in text for text in report.texts["top"])
    thumbnail, _ = report.images["mistakes"][::2]  # one per pair of classes, of 23 wrong frames
    blue, _, red = thumbnail[-20:].mean(axis=(0, 1))
    assert blue > 2 * red  # the coast, and not the city at which the video starts


@pytest.mark.slow
@pytest.mark.usefixtures("no_causality_plots")
def test_groups_are_named_and_ranked(evaluate, write_test_data, flight_path):
    data_path = write_test_data({"city": "city", "coast": "coast"}, 7)
    shutil.copy(data_path / "city/6.png", data_path / "city/copy.png")
    rows = [
        *(f"coast/{index}.png,city,<Bay> Road," for index in range(5)),
        "coast/5.png,city,North,",
        *(f"city/{index}.png,city,north," for index in range(4)),
        *(f"city/{stem}.png,city,," for stem in (4, 5, 6, "copy")),
        f"{flight_path},city,,0.2",
    ]
    (csv_path := data_path / "labels.csv").write_text("file,label,group,end\n" + "\n".join(rows))
    results, report = evaluate(csv_path)
    bay, north, *correct_groups, ungrouped = results["groups"]
    assert (bay["name"], bay["wrong"], bay["mix_up"]) == ("<Bay> Road", 5, ["city", "coast"])
    assert (north["name"], north["images"], north["accuracy"]) == ("North", 5, 0.8)
    sizes = {(row["file"], row["files"], row["images"]) for row in correct_groups}
    assert sizes == {(str(flight_path), 1, 5), (str(data_path / "city/6.png"), 2, 2)}
    assert (ungrouped["file"], ungrouped["images"], ungrouped["mix_up"]) == (None, 2, None)
    assert len(results["mistakes"]) == bay["wrong"] + 1
    assert {"<Bay> Road", "North", "flight.avi", "and 1 more"} <= set(report.texts["groups"])
    sections = list(report.texts)
    assert sections.index("groups") < sections.index("mistakes") < sections.index("tau")


def test_cross_validation_keeps_group_names(train, write_test_data):
    csv_path = write_test_data({"city": "city", "coast": "coast"}, 8) / "labels.csv"
    rows = [f"{name}/{i}.png,{name},Day {i // 4}" for name in ("city", "coast") for i in range(8)]
    csv_path.write_text("file,label,group\n" + "\n".join(rows))
    results, _ = train(csv_path, recipe=NO_CAUSALITY_RECIPE)
    assert {row["name"] for row in results["groups"]} == {"Day 0", "Day 1"}


@pytest.mark.slow
def test_nearby_frames_are_read_without_seeking(tmp_path, monkeypatch):
    numbers, seek, seeks = [403, 7, 8, 30, 400], FrameCursor.seek, []
    monkeypatch.setattr(FrameCursor, "seek", lambda cursor, to_s: seeks.append(seek(cursor, to_s)))
    with VideoReader(write_numbered_video(tmp_path / "a.mp4")) as video:
        frames = sample_loader._read_frames_at(video, [(n / FPS, n) for n in numbers])
        decoded_numbers = {number: decode_frame_number(frame) for number, frame in frames}
    assert decoded_numbers == {number: number for number in numbers}
    assert len(seeks) == 2


def test_one_video_does_not_fill_texture_strip():
    files = ["flight.mp4"] * 7 + ["a.jpg", "b.jpg", "below_minimum.jpg"]
    assert texture_patches.select_strongest(np.arange(9, -1, -1), files, 0) == [0, 7, 8, 1, 2, 3]


@pytest.mark.usefixtures("no_causality_plots")
def test_patches_of_hsi_range_have_its_color(train, write_test_data):
    data_path = write_test_data({"coast": "coast", "forest": "forest"})
    results, report = train(data_path, recipe='extends = "granger"\nselector.generations = 3')
    names = re.findall(r'alt="(\w+: \w+)"', report.html)
    strips = dict(zip(names, report.images["textures"], strict=True))
    assert "rock" in results["causality"]["textures"]
    assert "rock: high" not in strips
    for name, channel in (("sky: high", 0), ("forest: high", 1), ("sky: low", 1)):
        assert strips[name].mean(axis=(0, 1)).argmax() == channel


@pytest.mark.usefixtures("no_causality_plots")
def test_graph_has_strongest_selected_and_significant_links(model, monkeypatch):
    causality = model.file.manifest.causality
    tau, masks, p_values = np.zeros((3, 4, len(causality["columns"])))
    links = ["T2 -> T1 (columns)", "T3 -> T7 (rows)", "T1 -> T2 (rows)", "T4 -> T5 (rows)"]
    columns = [causality["columns"].index(link) for link in links]
    tau[2, columns], masks[2, columns] = [1, 2, 3, 4], [1, 1, 0, 1]
    p_values[2, columns[-1]] = 0.2
    arrays = {"tau": tau, "masks": masks > 0, "p_values": p_values, "fitness": None}
    monkeypatch.setattr(plots, "plot_causal_graph", lambda textures, links: links)
    (graph,) = page._plot_causality(causality | arrays, model, ["field"])["graphs"]
    assert graph["plot"] == [(1, 2, 6, 1), (0, 1, 0, 0.5)]


@pytest.mark.slow
def test_only_classes_with_lowest_f1_are_plotted(evaluate, write_test_data, monkeypatch):
    monkeypatch.setattr(page, "MAX_PLOTTED_CLASSES", 2)
    data_path = write_test_data({"city": "city", "field": "forest", "forest": "forest"}, 2)
    _, report = evaluate(data_path)
    assert "city" in report.texts["classes"]
    for texts in (report.texts["confusion"], report.plot_texts["tau"]):
        assert {"city", "coast", "field", "forest"} & set(texts) == {"field", "forest"}


def test_only_lowest_fitness_curves_are_named():
    names = [f"class{index:02}" for index in range(12)]
    with plots.use_style():
        svg = plots.plot_fitness(np.linspace(0, np.arange(12) / 12, 5, axis=1), names)
    assert [name for name in names if name in svg] == names[: plots.MAX_NAMED_CURVES]


def test_report_without_causality_or_scored_samples(train, write_segments):
    csv_path = write_segments(("city", 0, 3), ("coast", 3, 6))
    results, report = train(csv_path, recipe=NO_CAUSALITY_RECIPE)
    assert (results["images"], results["causality"]) == (0, None)
    assert list(report.texts) == ["top"]
    assert any("'city', 'coast'" in text for text in report.texts["top"])


def test_model_stores_metrics_and_survives_failed_report(
    run_training, write_test_data, tmp_path, monkeypatch
):
    data_path = write_test_data({"city": "city", "coast": "coast"})
    flags = "--copies=0", "--threshold=city=1", "--precision=0.8"
    first_run = run_training(data_path, *flags, "--json", output_path=tmp_path / "first.model")
    results = json.loads(first_run.stdout)
    validation = first_run.load_model().file.manifest.validation
    assert validation == {key: results[key] for key in validation}
    assert validation["classes"]["city"]["answered"] < validation["classes"]["coast"]["answered"]

    monkeypatch.setattr(plots, "plot_calibration", lambda *_: 1 / 0)
    report_path = tmp_path / "report.html"
    second_run = run_training(data_path.rename(tmp_path / "moved"), *flags, "--report", report_path)
    assert second_run.exit_code == 1
    assert str(report_path) in second_run.stderr and "ZeroDivisionError" in second_run.stderr
    assert scenewise.load(second_run.model_path).id == results["model"]
    assert not report_path.exists()


@pytest.mark.slow
@pytest.mark.usefixtures("no_causality_plots")
def test_report_is_written_after_images_are_deleted(evaluate, write_test_data, monkeypatch):
    data_path, render_page = write_test_data({"city": "coast"}, 2), page.render_page

    def delete_and_render(*arguments):
        shutil.rmtree(data_path)
        return render_page(*arguments)

    monkeypatch.setattr(page, "render_page", delete_and_render)
    _, report = evaluate(data_path)
    assert "coast" in report.texts["mistakes"]
    assert not report.images


@pytest.mark.slow
@pytest.mark.usefixtures("no_causality_plots")
def test_ok_precision_counts_labels_on_unknown_classes(evaluate, write_test_data):
    data_path = write_test_data({"city": "city", "town": "city"}, 3)
    results, report = evaluate(data_path, "--threshold", "city=0")
    city = results["classes"]["city"]
    assert city["ok_count"] == 2 * results["foreign"]["town"]["taken_for"]["city"]
    assert (city["ok_precision"], city["precision"]) == (0.5, 1)
    assert {"Coverage", "50.0%", str(city["ok_count"])} <= set(report.texts["classes"])
