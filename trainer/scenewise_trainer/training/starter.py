"""The starter model: fitted parts and the bundled network, both shipped in the package.

`python -m scenewise_trainer.training.starter MODEL` replaces the parts with a `hybrid` model's.
"""

import sys
import tempfile
from pathlib import Path

from scenewise.common.atomic_write import FileType, check_writable, write_atomic
from scenewise.common.config_parser import parse_config
from scenewise.errors import ScenewiseError
from scenewise.features.blocks import Network
from scenewise.inference.model_set import load
from scenewise.model_format.archive import MODEL_FILE_TYPE, ModelFile
from scenewise.model_format.manifest import Manifest
from scenewise_export.backbones.registry import build_network

STARTER_PARTS_PATH = Path(__file__).with_name("starter.zip")  # a model file without its network


def _is_starter_model(path: Path) -> bool:
    """Return whether `path` has only this release's fitted parts, so replacing it loses nothing."""
    try:
        file = ModelFile.read(path)
    except ScenewiseError:
        return False
    parts = ModelFile.read(STARTER_PARTS_PATH)
    return file.manifest == parts.manifest and file.graphs.items() >= parts.graphs.items()


STARTER_FILE_TYPE = FileType("this release's starter model", _is_starter_model)


def write_starter_model(output_path: Path) -> Manifest:
    """Build the network, write the starter model to `output_path`, and return its manifest.

    The model must first pass its self-test, which proves that the parts match this network.
    """
    check_writable(output_path, STARTER_FILE_TYPE)
    file = ModelFile.read(STARTER_PARTS_PATH)
    recipe = file.manifest.recipe
    network = parse_config(Network, recipe["blocks"]["network"], str(STARTER_PARTS_PATH))
    file.graphs |= build_network(network, recipe["side"]).graphs
    content = file.to_bytes()
    with tempfile.TemporaryDirectory() as directory:
        write_atomic(temporary_path := Path(directory, "starter.model"), content)
        load(temporary_path)
    write_atomic(output_path, content, STARTER_FILE_TYPE)
    return file.manifest


if __name__ == "__main__":
    model_file = ModelFile.read(sys.argv[1])
    model_file.graphs = {"classifier": model_file.graphs["classifier"]}
    write_atomic(STARTER_PARTS_PATH, model_file.to_bytes(), MODEL_FILE_TYPE)
