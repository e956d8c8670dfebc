"""Small ONNX networks with random weights, such as a user might export."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

KERNEL = np.random.default_rng(0).normal(0, 0.2, (6, 3, 4, 4)).astype(np.float32)
NODES = """
    convolved = Conv <strides = [4, 4]> (image, kernel)
    stage2 = Relu(convolved)
    stage3 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (stage2)
"""
LARGE_NETWORK_RECIPE = """
extends = "texture"
[blocks.large_network]
file = "tiny.onnx"
layers = ["stage2"]
resize = 64
mean = [0.5, 0.5, 0.5]
std = [0.25, 0.25, 0.25]
"""


def build_tiny_network(inputs="float[1, 3, 64, 64] image", before="", after="", opset=18):
    """Return a model whose layers are `convolved`, `stage2` and `stage3`, computed from `image`.

    `inputs` declares its inputs, and `before` and `after` add nodes, all in ONNX's text format.
    """
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>
        tiny ({inputs}) => (float[1, 6, h, w] stage3) {{ {before} {NODES} {after} }}"""
    )
    model.graph.initializer.append(numpy_helper.from_array(KERNEL, "kernel"))
    return model
