"""`make test-reference`: our DINOv2 graph against its publisher's code. It needs PyTorch."""

from functools import partialmethod

import numpy as np
import pytest
import torch
import transformers

from scenewise.backends.onnx_session import OnnxSession
from scenewise_export.backbones.dinov2 import _TransformerBuilder, build_dinov2_graph
from scenewise_export.backbones.feature_graph import GraphSpec
from scenewise_export.backbones.registry import NETWORKS
from scenewise_export.backbones.weights import IMAGENET_MEAN, IMAGENET_STD
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape

BLOCKS = (0, 7, 9, 11)
LAYERS = [f"{block}.{kind}" for block in BLOCKS for kind in ("class", "patches")]
WEIGHTS = NETWORKS["dinov2-small"].weights


@pytest.fixture(scope="module")
def reference_model():
    return transformers.Dinov2Model.from_pretrained(WEIGHTS.repository, revision=WEIGHTS.revision)


def compute_reference_layers(reference_model, image):
    """Return the class token and the mean patch token of each of BLOCKS, as (layer, channel)."""
    x = ((image.T - IMAGENET_MEAN) / IMAGENET_STD).T.astype(np.float32)[None]
    with torch.no_grad():
        states = reference_model(torch.tensor(x), output_hidden_states=True).hidden_states
        tokens = [reference_model.layernorm(states[block + 1])[0].numpy() for block in BLOCKS]
    return np.array([layer for rows in tokens for layer in (rows[0], rows[1:].mean(axis=0))])


@pytest.mark.parametrize("size", [112, 224])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("unrounded", 1e-3), ("float", 0.35), ("int8", 0.35)]
)
def test_each_layer_matches_transformers(reference_model, monkeypatch, size, precision, tolerance):
    if precision == "unrounded":
        add_matmul = partialmethod(_TransformerBuilder.add, "MatMul")
        monkeypatch.setattr(_TransformerBuilder, "_add_quantized_matmul", add_matmul)
    spec, errors = GraphSpec(size, size, LAYERS, is_float=precision == "float"), []
    graph = OnnxSession(build_dinov2_graph(WEIGHTS.load_tensors(), spec).graph)
    for name in CLASSES:
        image = draw_landscape(name, 0, size, size).transpose(2, 0, 1)[::-1].astype(np.float32, "C")
        expected = compute_reference_layers(reference_model, image)
        actual = graph(image[None]).reshape(expected.shape)
        errors.append(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))
    print(f"{size=} {precision}: the largest relative error of a layer is {np.max(errors):.2g}")
    assert np.max(errors) < tolerance
