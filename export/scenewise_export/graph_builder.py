"""Builds ONNX graphs one node at a time.

Tensor names are derived from the order in which nodes and constants are added. Model files record
checksums of their graphs, so a change to that order or to the names invalidates them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

# Pinned, so that a newer trainer never writes a graph that an older board rejects.
IR_VERSION = 8
OPSETS = {"": 17, "ai.onnx.ml": 3}
# x86 without VNNI adds pairs of uint8 × int8 products in 16 bits, which larger weights overflow.
MAX_INT8_WEIGHT = 63
_MIN_LINKED_BYTES = 1024


def make_model(graph: onnx.GraphProto, opsets: dict[str, int]) -> onnx.ModelProto:
    """Return `graph` as a model with IR_VERSION, or with a later one if `opsets` require it."""
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    ir_version = max(IR_VERSION, helper.find_min_ir_version_for(imports))
    return helper.make_model(graph, ir_version=ir_version, opset_imports=imports)


def quantize_weights(weights: NDArray, axis: int) -> tuple[NDArray[np.int8], NDArray]:
    """Return integers within ±MAX_INT8_WEIGHT, and scales, whose product approximates `weights`.

    The weights along `axis` share one scale, so the scales have length 1 on that axis.
    """
    scales = np.maximum(np.abs(weights).max(axis, keepdims=True), 1e-20) / MAX_INT8_WEIGHT
    return np.rint(weights / scales).astype(np.int8), scales


def link_int8_weights(graph: bytes, source: bytes, source_name: str) -> bytes:
    """Return `graph` with its int8 tensors as ONNX external data inside the file `source_name`.

    `source` is that file's content: another graph with the same tensors.
    """
    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        if tensor.data_type == tensor.INT8 and len(data := tensor.raw_data) >= _MIN_LINKED_BYTES:
            set_external_data(tensor, source_name, source.index(data), len(data))
            tensor.ClearField("raw_data")
    return model.SerializeToString()


class GraphBuilder:
    """Collects the nodes of one graph, whose first input is the tensor named by `input`.

    A string among a node's inputs is the name of a tensor. Any other value becomes a constant.
    """

    input = "input"

    def __init__(
        self,
        input_shape: list[int | None],
        opsets: dict[str, int] = OPSETS,
        input_type: int = TensorProto.FLOAT,
    ) -> None:
        self._batch_size, self._opsets = input_shape[0], opsets
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self.add_input(self.input, input_shape, input_type)

    def add_input(
        self, name: str, shape: Sequence[int | None], element_type: int = TensorProto.FLOAT
    ) -> str:
        """Declare a graph input, and return its name. None in `shape` is a dynamic dimension."""
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        return self.add_multi_output(1, operator, *inputs, **attributes)[0]

    def add_multi_output(
        self, output_count: int, operator: str, *inputs: str | ArrayLike, **attributes: Any
    ) -> list[str]:
        """Add a node that has `output_count` outputs, and return their names."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [f"{operator}_{len(self._nodes)}" + "_" * index for index in range(output_count)]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def embed_model(self, model: onnx.ModelProto, input: str) -> list[str]:
        """Add the nodes of `model`, fed by the tensor `input`, and return its outputs' names."""
        graph = onnx.compose.add_prefix_graph(model.graph, f"part{len(self._nodes)}_")
        self._nodes += [helper.make_node("Identity", [input], [graph.input[0].name]), *graph.node]
        self._constants += graph.initializer
        return [output.name for output in graph.output]

    def serialize(self, output: str, width: int, element_type: int = TensorProto.FLOAT) -> bytes:
        """Return the checked model whose only output is `output`, of shape (batch, `width`)."""
        shape = [self._batch_size, width]
        model = self.build_model(helper.make_tensor_value_info(output, element_type, shape))
        onnx.checker.check_model(model)
        return model.SerializeToString()

    def build_model(self, *outputs: onnx.ValueInfoProto) -> onnx.ModelProto:
        """Return an unchecked model of the nodes that have been added so far."""
        graph = helper.make_graph(self._nodes, "scenewise", self._inputs, outputs, self._constants)
        return make_model(graph, self._opsets)

    def _add_constant(self, value: ArrayLike) -> str:
        """Add `value` as float32 or int64, unless it has a quantized type. Return its name."""
        array = np.asarray(value)
        if array.dtype not in (np.int8, np.uint8, np.int32):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name
