"""Our distilled network's graphs, against NumPy references."""

from collections import Counter

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from scenewise.backends.execution_provider import FLOAT_ON_CPU
from scenewise.features.blocks import Network
from scenewise_export.backbones.registry import NETWORKS, build_network
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from tests.support.backbone_reference import run_float_network, run_int8_network

NAME = "scenewise-small"
LAYERS = NETWORKS[NAME].default_layers


def draw_image(size, seed=0):
    bgr = cv2.resize(draw_landscape(CLASSES[seed % len(CLASSES)], seed), (size, size))
    return bgr.transpose(2, 0, 1)[::-1].astype(np.float32, "C")


def load_extractor(size=128, provider=None, layers=LAYERS, **settings):
    block = Network(name=NAME, layers=layers, **settings)
    parts = build_network(block, size, with_maps="grid_layers" in settings)
    return block.create_extractor(parts.graphs, provider), parts


def count_optimized_operators(graph, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "graph.onnx"), 3
    onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(tmp_path / "graph.onnx").graph.node)


@pytest.mark.parametrize("size", [64, 100, 128])
def test_every_layer_matches_integer_reference(size):
    image = draw_image(size)
    expected = run_int8_network(image, NETWORKS[NAME].weights.load_tensors())
    extractor, parts = load_extractor(size, grid_layers=tuple(expected))
    assert parts.maps.shapes == tuple(layer.shape[:2] for layer in expected.values())
    channels_last = [layer.transpose(1, 2, 0).ravel() for layer in expected.values()]
    np.testing.assert_array_equal(extractor(image)[parts.maps.means :], np.hstack(channels_last))


@pytest.mark.slow
@pytest.mark.parametrize("provider", [None, FLOAT_ON_CPU], ids=["int8", "float"])
def test_features_correlate_with_float_reference(provider):
    """Each layer's features are its means, up to that layer's scale and zero point."""
    extractor, _ = load_extractor(provider=provider, layers=(*LAYERS, "head"))
    images = [draw_image(128, seed) for seed in range(8)]
    outputs = [*map(run_float_network, images)]
    actual, start = np.array([*map(extractor, images)]), 0
    for layer in (*LAYERS, "head"):
        expected = np.array([output[layer].mean(axis=(1, 2)) for output in outputs])
        columns = actual[:, start : start + expected.shape[1]]
        centered = [(means - means.mean(axis=0)).ravel() for means in (columns, expected)]
        assert np.corrcoef(*centered)[0, 1] > 0.99, layer
        start += expected.shape[1]
    assert start == actual.shape[1]


@pytest.mark.parametrize("provider", [None, FLOAT_ON_CPU], ids=["int8", "float"])
def test_grid_graph_contains_features_of_pooled_graph(provider):
    pooled_extractor, _ = load_extractor(provider=provider)
    grid_extractor, parts = load_extractor(provider=provider, grid_layers=("stage0.1", "head"))
    image = draw_image(128)
    assert parts.maps.pooled_sha256 == pooled_extractor.sha256
    descriptor = grid_extractor(image)
    assert descriptor.dtype == np.uint8
    means = parts.maps.extract_means(descriptor)
    np.testing.assert_array_equal(means, pooled_extractor(image), strict=True)


def test_resize_setting_enlarges_input():
    image = draw_image(64)
    enlarged = np.array([cv2.resize(plane, (128, 128)) for plane in image])
    actual, expected = load_extractor(64, resize=128)[0](image), load_extractor()[0](enlarged)
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("settings", [{}, {"grid_layers": ("stage0.1", "stage1.0")}])
def test_optimized_graph_is_all_integer_and_truncated(settings, tmp_path):
    _, parts = load_extractor(layers=("stem", "stage1.1.depthwise"), **settings)
    operators = count_optimized_operators(parts.graphs["network"], tmp_path)
    assert (operators["QLinearConv"], operators["QLinearGlobalAveragePool"]) == (9, 2)
    assert not operators.keys() & {"Conv", "Add", "QuantizeLinear", "DequantizeLinear"}
    assert operators["Transpose"] <= 1  # of the pooled means


def test_float_graph_has_no_int8_operators_and_shares_large_weights():
    graphs = load_extractor()[1].graphs
    operators = {node.op_type for node in onnx.load_from_string(graphs["network_float"]).graph.node}
    assert not [name for name in operators if "uantize" in name or "Integer" in name]
    assert len(graphs["network_float"]) < len(graphs["network"]) / 5


@pytest.mark.parametrize("with_maps", [False, True])
def test_float_graph_has_no_intermediate_uint8_tensor(with_maps):
    """TensorRT rejects one."""
    block = Network(name=NAME, layers=("stage1.4", "stage2.3"))
    model = onnx.load_from_string(build_network(block, 128, with_maps).graphs["network_float"])
    tensors = onnx.shape_inference.infer_shapes(model).graph.value_info
    assert {tensor.type.tensor_type.elem_type for tensor in tensors} == {onnx.TensorProto.FLOAT}


def test_sum_of_two_products_fits_16_bits():
    tensors = NETWORKS[NAME].weights.load_tensors()
    max_weight = max(int(np.abs(tensors[key]).max()) for key in tensors if key.endswith(".weight"))
    assert 0 < 2 * 255 * max_weight < 2**15
