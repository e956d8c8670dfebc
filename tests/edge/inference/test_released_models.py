"""A model file of any released format must load completely and pass its self-test.

The files in tests/models were trained on synthetic landscapes, and the grids on the scenes of
tests/support/grids.py. Add a file for each new format, and never change or remove one. The network
in format1-network.model has random weights.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import scenewise
from scenewise.model_format.archive import ModelFile
from scenewise.model_format.manifest import FORMAT_VERSION, Manifest
from scenewise_trainer.datasets import synthetic
from tests.support import grids

MODEL_DIRECTORY = Path(__file__).parents[2] / "models"
MODEL_PATHS = sorted(MODEL_DIRECTORY.glob("*.model"))


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
def test_released_model_loads(path):
    model = scenewise.load(path)
    assert model.classes == (("ground", "sky", "water") if model.grid_shape else synthetic.CLASSES)


def test_released_grid_labels_the_right_cells():
    pixels, mask = grids.generate_scene(100)
    grid = scenewise.load(MODEL_DIRECTORY / "format2-grid.model").classify(pixels).grid
    assert np.mean(grid.label == grids.compute_cell_labels(mask)) > 0.9


def test_current_format_has_a_released_file():
    assert FORMAT_VERSION in [ModelFile.read(path).manifest.format_version for path in MODEL_PATHS]


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
def test_manifest_round_trips_with_keys_of_a_later_release(path):
    with zipfile.ZipFile(path) as archive:
        values = json.loads(archive.read("manifest.json")) | {"added_later": [1]}
    assert Manifest.from_json(values).to_json() == values
    del values["thresholds"]
    with pytest.raises(KeyError, match="thresholds"):
        Manifest.from_json(values)
