"""`make demo`, from training to the printed labels."""

import os
import re
import subprocess
import sys

import pytest

from scenewise_trainer.datasets import synthetic
from tests.support.bundles import DEPLOY_DIRECTORY

pytestmark = pytest.mark.slow

# The default method's blocks and bundled network, with few features and no tuning or augmentation.
RECIPE = """
extends = "hybrid"
blocks.causality = { textures = 3, weight = 0.35 }
blocks.energies = { bands = 1, weight = 0.35 }
blocks.network = { layers = ["stage1.4"], grid_layers = ["stage1.4"] }
selector.generations = 3
classifier.shrinkage = 0.2
augment.copies = 0
"""


def run_demo(directory, **variables):
    env = os.environ | {"DATA": "", "SOURCE": "", "METHOD": ""} | variables
    env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(directory / "empty")}  # it needs no download
    command = [sys.executable, DEPLOY_DIRECTORY / "demo.py"]
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)


def test_demo_labels_every_scene_and_reports_synthetic_data(tmp_path):
    (tmp_path / "quick.toml").write_text(RECIPE)
    result = run_demo(tmp_path, METHOD="quick.toml")
    assert result.returncode == 0, result.stderr
    assert "synthetic" in result.stdout
    assert all(name in result.stdout.splitlines()[-1] for name in synthetic.CLASSES)
    assert re.search(r"scene: coast .* light: day .* terrain: .* \| allowed", result.stdout)
    assert re.search(r"light: dusk .* not allowed", result.stdout)
    assert (tmp_path / "build/demo/painted.mp4").stat().st_size


def test_demo_uses_the_default_method_and_reports_a_training_error(tmp_path):
    result = run_demo(tmp_path, DATA="no such directory")
    assert "--method hybrid" in result.stdout
    assert result.returncode and "no such directory" in result.stderr
    assert "Traceback" not in result.stderr
