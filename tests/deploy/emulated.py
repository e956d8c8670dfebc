"""`make test-arm`: the aarch64 bundle on an emulated Cortex-A72. Too slow for `make test`.

MODEL names the model. Without it, the default method is trained on synthetic landscapes.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from scenewise.model_format.archive import ModelFile
from tests.support.bundles import build_unpacked_bundle, install_bundle, run_program
from tests.support.loopback import build_raw_message

pytestmark = pytest.mark.timeout(3600)
MAX_REAL_IMAGE_COUNT = 300
HOST_COMMAND = [sys.executable, "-m", "scenewise"]


@pytest.fixture(scope="module")
def release(synthetic_dataset, train_model, tmp_path_factory):
    """The directory of the installed aarch64 release."""
    directory = tmp_path_factory.mktemp("arm")
    run_program(Path(__file__).with_name("arm_python.sh"), directory / "system")
    python = directory / "system/usr/bin/python3"
    model = os.environ.get("MODEL") or train_model(synthetic_dataset, "--method=hybrid").model_path
    python_version = run_program(python, "-V").stdout.split()[1]
    bundle = build_unpacked_bundle(Path(model).resolve(), "aarch64", python_version, directory)
    output = install_bundle(bundle, directory / "board", python).stdout
    print(output)
    assert "aarch64 cortex-a72" in output and re.search(r"^ok +model ", output, re.M)
    release = directory / "board/opt/scenewise/current"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(release / "cache"))
        patch.delenv("PYTHONPATH", raising=False)  # it would shadow the installed package
        yield release
    shutil.rmtree(directory)


def has_dynamic_int8(release):
    """Dynamic quantization rounds differently on each processor. Static quantization does not."""
    graphs = ModelFile.read(release / "scenes.model").graphs.values()
    return any(b"DynamicQuantizeLinear" in graph for graph in graphs)


def classify_images(command, release, image_paths):
    result = run_program(*command, "classify", release / "scenes.model", *image_paths, "--json")
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_image_labels_match_the_host(release, synthetic_dataset):
    image_paths = sorted(synthetic_dataset.rglob("*.png"))
    if real_data := os.environ.get("SCENEWISE_DATA"):
        real_paths = sorted(Path(real_data).resolve().rglob("*.jpg"))
        image_paths += real_paths[:: len(real_paths) // MAX_REAL_IMAGE_COUNT + 1]
    if is_dynamic := has_dynamic_int8(release):  # such a model takes seconds per emulated image
        image_paths = image_paths[::12]
    host_results = classify_images(HOST_COMMAND, release, image_paths)
    arm_results = classify_images([release / "bin/scenewise"], release, image_paths)
    assert len(host_results) == len(image_paths)
    max_error = match_count = 0
    for host, arm in zip(host_results, arm_results, strict=True):
        match_count += all(host[key] == arm[key] for key in ("file", "status", "label", "best"))
        errors = (abs(score - arm["scores"][name]) for name, score in host["scores"].items())
        max_error = max(max_error, *errors)
    print(f"{match_count} of {len(image_paths)} labels match; scores differ by {max_error:.1e}")
    assert match_count >= len(image_paths) * (0.9 if is_dynamic else 1)
    assert max_error < (0.15 if is_dynamic else 1e-2)


def test_stream_labels_match_the_host(release, rig, coast_image, coast_path):
    (expected,) = classify_images(HOST_COMMAND, release, [coast_path])
    flags = ["--frames", rig.frames_endpoint, "--labels", rig.labels_endpoint]
    flags += ["--timeout", "30", "--network-rate=0"]
    rig.start_process(release / "bin/scenewise", "run", release / "scenes.model", *flags)
    sender, reader = rig.connect_peers()
    sender.send(build_raw_message(coast_image))
    tolerance = 0.15 if has_dynamic_int8(release) else 1e-2
    actual = reader.receive_matching(frame=0)
    assert actual["scores"] == pytest.approx(expected["scores"], abs=tolerance)
