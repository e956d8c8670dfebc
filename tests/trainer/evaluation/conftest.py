import shutil

import cv2
import pytest

from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from tests.support.synthetic_data import write_flight_video

HELD_OUT_COUNT = 8  # images per class


def write_held_out_images(directory):
    for name in CLASSES:
        for index in range(HELD_OUT_COUNT):
            cv2.imwrite(str(directory / f"{name}{index}.png"), draw_landscape(name, 100 + index))


def write_flight(directory):
    write_flight_video(directory / "flight.avi", scene_duration_s=3)


@pytest.fixture
def write_test_data(build_shared, tmp_path):
    """A function that writes class directories of images that no shared model was trained on.

    Its argument maps each directory's name to the synthetic class that fills it. By default, there
    is one directory for each class.
    """
    source_directory = build_shared("held-out", write_held_out_images)

    def write_test_data(source_classes=None, image_count=5):
        for name, source in (source_classes or {name: name for name in CLASSES}).items():
            (directory := tmp_path / "data" / name).mkdir(parents=True)
            for index in range(image_count):
                shutil.copy(source_directory / f"{source}{index}.png", directory / f"{index}.png")
        return tmp_path / "data"

    return write_test_data


@pytest.fixture(scope="session")
def flight_path(build_shared):
    """A video with three seconds each of city, coast, field and forest, at 25 fps."""
    return build_shared("evaluation-flight", write_flight) / "flight.avi"


@pytest.fixture
def write_segments(flight_path, tmp_path):
    """A function that writes a label CSV from (label, start, end) segments of `flight_path`."""

    def write_segments(*segments):
        rows = [f"{flight_path},{label},{start},{end}\n" for label, start, end in segments]
        (tmp_path / "flight.csv").write_text("file,label,start,end\n" + "".join(rows))
        return tmp_path / "flight.csv"

    return write_segments


@pytest.fixture
def no_causality_plots(monkeypatch):
    """Replace the causality plots, which take most of a report's time, with placeholders."""
    for name in ("plot_tau", "plot_causal_graph", "plot_fitness"):
        monkeypatch.setattr(f"scenewise_trainer.report.plots.{name}", lambda *_: "plot")
