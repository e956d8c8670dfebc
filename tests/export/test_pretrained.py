"""Fetching pretrained weights, and building MobileNetV3 from them."""

import hashlib
import os
from dataclasses import replace

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest

from scenewise.backends.onnx_session import OnnxSession
from scenewise.errors import ScenewiseError
from scenewise.features.blocks import Network
from scenewise_export.backbones.registry import NETWORKS, build_network
from scenewise_trainer.datasets.synthetic import draw_landscape

WEIGHTS = replace(
    NETWORKS["mobilenetv3-small"].weights, sha256=hashlib.sha256(b"weights").hexdigest()
)


@pytest.fixture
def cached_path(tmp_path, monkeypatch):
    """The path that the weights would have in an empty hub cache, with the hub offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / f"models--{WEIGHTS.repository.replace('/', '--')}"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    return snapshot / "model.safetensors"


@pytest.mark.usefixtures("cached_path")
def test_missing_weights_error_names_both_remedies():
    with pytest.raises(ScenewiseError, match=r"scenewise fetch.*--method hybrid"):
        WEIGHTS.fetch_file()


def test_cached_weights_work_offline_and_are_verified(cached_path):
    cached_path.write_bytes(b"weights")
    assert WEIGHTS.fetch_file() == cached_path
    cached_path.write_bytes(b"weigh")
    with pytest.raises(ScenewiseError, match=r"corrupted.*scenewise fetch"):
        WEIGHTS.fetch_file()


@pytest.mark.usefixtures("cached_path")
def test_download_with_wrong_checksum_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "download").write_bytes(b"other weights")
    by_revision = {WEIGHTS.revision: tmp_path / "download"}
    target = "scenewise_export.backbones.weights.hf_hub_download"
    monkeypatch.setattr(target, lambda *_, revision, **__: by_revision[revision])
    with pytest.raises(ScenewiseError, match=r"download .*checksum"):
        WEIGHTS.fetch_file()


def test_bundled_weights_are_verified(tmp_path):
    weights = NETWORKS["scenewise-small"].weights
    (tmp_path / "truncated").write_bytes(weights.fetch_file().read_bytes()[:-1])
    for name in ("truncated", "missing"):
        with pytest.raises(ScenewiseError, match=f"{name} .*checksum"):
            replace(weights, path=tmp_path / name).fetch_file()


def compute_peer_layers(image):
    """Return the channel means after each depthwise convolution of an independent ONNX export."""
    model = onnx.load(os.environ["SCENEWISE_PEER"])
    nodes, names = list(model.graph.node), []
    for index, node in enumerate(nodes):
        if any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute):
            activations = (n for n in nodes[index:] if n.op_type in ("Relu", "HardSwish", "Mul"))
            names.append(next(activations).output[0])
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = ((image / 255 - mean) / std).astype(np.float32)[None]
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [layer.mean(axis=(0, 2, 3)) for layer in session.run(names, {"x": x})]


@pytest.mark.slow
@pytest.mark.skipif("SCENEWISE_PEER" not in os.environ, reason="needs SCENEWISE_PEER, an ONNX file")
@pytest.mark.parametrize("size", [100, 160])
def test_mobilenet_matches_independent_export_at_every_layer(size):
    layers = tuple("0.0 1.0 1.1 2.0 2.1 2.2 3.0 3.1 4.0 4.1 4.2".split())
    image = draw_landscape("city", 0, size, size).transpose(2, 0, 1)[::-1].astype(np.float32, "C")
    graph = build_network(Network(layers=layers), size).graphs["network"]
    actual = OnnxSession(graph)(image[None])[0]
    np.testing.assert_allclose(actual, np.concatenate(compute_peer_layers(image)), 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("block", "pattern"),
    [
        (Network(name="mobilenet-small"), "'mobilenet-small'.*'mobilenetv3-small'"),
        (Network(layers=("9.9",)), "'9.9'.*4.2"),
        (Network(layers=()), "`layers`.*4.2"),
        (Network(name="scenewise-small", layers=("2.1",)), 'name = "mobilenetv3-small"'),
        (Network(name="scenewise-small", layers=("stage2.9",)), "'stage2.9'.*'stage2"),
    ],
)
def test_unknown_network_or_layer_error_suggests_valid_names(block, pattern):
    with pytest.raises(ScenewiseError, match=pattern):
        build_network(block, 64)
