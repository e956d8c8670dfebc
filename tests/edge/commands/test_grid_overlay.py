from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from scenewise.batch.annotate import open_annotated_video
from scenewise.batch.classification import LabelledFrame
from scenewise.batch.grid_overlay import build_palette
from scenewise.decision.grid import CellScores
from scenewise.decision.results import Prediction
from scenewise.decision.thresholds import apply_thresholds
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.media.recording import VideoReader
from scenewise.transport.label_message import LabelMessage

VIEW = View(90, (0, 0.25, 1, 0.75))


def build_labelled_frame(is_second_model):
    """Return a gray frame with a 2×2 grid: land and an unlabelled cell, above two of water."""
    scores = np.array([[[1, 0], [0.6, 0.4]], [[0, 1], [0, 1]]], np.float32)
    cells = CellScores(("land", "water"), scores, VIEW.region)
    prediction = Prediction(cells.compute_cover(), 0, None, cells)
    result = apply_thresholds(prediction, {"land": 0.9, "water": 0.9})
    results = {"": result}
    if is_second_model:
        results = {"plain": replace(result, grid=None), "terrain": result}
    message = LabelMessage.from_results(results, dict.fromkeys(results, ""))
    return LabelledFrame(Path("a.png"), Frame(np.full((480, 640, 3), 100, np.uint8)), message)


@pytest.mark.parametrize("is_second_model", [False, True])
def test_annotate_tints_labelled_cells_within_the_region(is_second_model, tmp_path):
    with open_annotated_video(tmp_path / "a.mp4", VIEW, 100) as write_frame:
        write_frame(build_labelled_frame(is_second_model))
    with VideoReader(tmp_path / "a.mp4") as video:
        ((_, frame),) = video.read_frames()
    land, water = 55 + 0.45 * np.array([*build_palette(["land", "water"]).values()])
    expected = {(240, 120): land, (240, 360): [100] * 3, (400, 120): water, (540, 120): [100] * 3}
    for coordinates, color in expected.items():
        assert frame.pixels[coordinates] == pytest.approx(color, abs=6)


def test_palette_colors_are_distinct():
    assert len(set(build_palette([*map(str, range(60))]).values())) == 60
