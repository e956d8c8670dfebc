"""The `accurate` method, with its real weights."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import scenewise
from scenewise.inference.model import Model
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.datasets.synthetic import draw_landscape
from tests.support.datasets import write_class_directories
from tests.support.recipes import HYBRID_RECIPE

CLASSES = ("city", "coast")
# `side` differs from the large network's input size, which adds a Resize node to its graph.
RECIPE = HYBRID_RECIPE.replace('"hybrid"', '"accurate"') + "blocks.network.weight = 1\nside = 160"


@pytest.fixture(scope="module")
def accurate_path(large_weights, train_model, build_shared):
    """The path of a model of the smallest valid dataset, since DINOv2 is slow on a CPU."""
    images = ((name, draw_landscape(name, seed)) for name in CLASSES for seed in range(5))
    data = build_shared("accurate", lambda directory: write_class_directories(directory, images))
    return train_model(data, "--copies=1", recipe=RECIPE).model_path


@pytest.fixture(scope="module")
def accurate_file(accurate_path):
    return ModelFile.read(accurate_path)


def load_with_modified_node(file, operator, modify_node):
    """Return the model after `modify_node(node, initializers)` on the first such operator."""
    network = onnx.load_from_string(file.graphs["large_network"])
    node = next(node for node in network.graph.node if node.op_type == operator)
    modify_node(node, {tensor.name: tensor for tensor in network.graph.initializer})
    return Model(replace(file, graphs=file.graphs | {"large_network": network.SerializeToString()}))


def build_operand_scaler(factor):
    """Return a `modify_node` function that multiplies the node's second input by `factor`."""

    def scale_operand(node, initializers):
        tensor = initializers[node.input[1]]
        tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * np.float32(factor)).tobytes()

    return scale_operand


def test_model_labels_new_images_and_needs_format_4(accurate_path):
    model = scenewise.load(accurate_path)
    for name in CLASSES:
        assert model.classify(draw_landscape(name, 99)).best == name
    assert model.file.manifest.format_version == 4
    assert len(model.file.graphs["large_network"]) < 25e6
    assert len(model.file.graphs["large_network_float"]) < 3e6


def test_providers_get_a_float_graph_that_gives_the_same_labels(accurate_path):
    model = scenewise.load(accurate_path, provider="cpu,graph=float")
    assert b"Quantize" not in model.file.graphs["large_network_float"]
    assert model.extractor.extractor_by_block["large_network"].uses_float_graph
    for name in CLASSES:
        assert model.classify(draw_landscape(name, 99)).best == name


def test_sum_of_two_int8_products_cannot_overflow_16_bits(accurate_file):
    tensors = onnx.load_from_string(accurate_file.graphs["large_network"]).graph.initializer
    int8_tensors = [tensor for tensor in tensors if tensor.data_type == tensor.INT8]
    max_weight = max(int(np.abs(onnx.numpy_helper.to_array(x)).max()) for x in int8_tensors)
    assert 0 < 2 * 255 * max_weight < 2**15


@pytest.mark.parametrize("factor", [1 - 1e-6, 1 + 1e-6, 1 + 1e-5])
def test_self_test_tolerates_rounding_of_other_machines(accurate_file, factor):
    model = load_with_modified_node(accurate_file, "Div", build_operand_scaler(factor))
    outputs = model.compute_self_test_vector(model.file.arrays["probe"])
    assert np.abs(outputs - model.file.arrays["probe_outputs"]).max() > 0.05
    assert model.run_self_test() is None


@pytest.mark.parametrize(
    ("operator", "modify_node"),
    [
        ("Div", build_operand_scaler(1.4)),
        ("Resize", lambda node, _: setattr(node.attribute[0], "s", b"nearest")),
        ("Softmax", lambda node, _: node.attribute.append(onnx.helper.make_attribute("axis", 2))),
        ("Erf", lambda node, _: setattr(node, "op_type", "Sigmoid")),
    ],
)
def test_self_test_detects_one_faulty_operator(accurate_file, operator, modify_node):
    assert load_with_modified_node(accurate_file, operator, modify_node).run_self_test()
