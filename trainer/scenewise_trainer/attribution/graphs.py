"""Extracts weights and feature maps from a model's ONNX graphs.

Graphs are traced backwards from their outputs, so this works on every released model file.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from scenewise.backends.onnx_session import create_cpu_session
from scenewise.features.patches import pack_patches

_MAX_EXTRA_TOKENS = 8  # a class token and registers, which precede a transformer's patch tokens


class _Graph:
    """An ONNX graph that can be searched, and run with other outputs than its own."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._graph = model, model.graph
        self._producers = {name: node for node in model.graph.node for name in node.output}

    def _find_only_node(self, op_type: str) -> onnx.NodeProto:
        (node,) = (node for node in self._graph.node if node.op_type == op_type)
        return node

    def _get_constant(self, name: str) -> NDArray:
        tensor = next(tensor for tensor in self._graph.initializer if tensor.name == name)
        return numpy_helper.to_array(tensor)

    def _set_outputs(self, names: Sequence[str]) -> None:
        """Replace the graph's outputs with these tensors, and create the session for `_run`."""
        del self._graph.output[:]
        self._graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        self._session = create_cpu_session(self._model.SerializeToString())

    def _run(self, sample: NDArray) -> list[NDArray]:
        """Return the outputs as float64. Neither `sample` nor the outputs have a batch axis."""
        outputs = self._session.run(None, {self._graph.input[0].name: sample[None]})
        return [output[0].astype(float) for output in outputs]


class LinearHead(_Graph):
    """A linear classifier, as logits = (weights · (features − means) + biases) / divisor.

    Softmax ignores a common offset, so the parameters are centered: the logits sum to zero.
    `weights` has shape (classes, features).
    """

    def __init__(self, serialized_graph: bytes) -> None:
        super().__init__(onnx.load_from_string(serialized_graph))
        node = self._find_only_node("LinearClassifier")
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        biases = np.array(attributes["intercepts"])
        weights = np.reshape(attributes["coefficients"], (len(biases), -1))
        means = np.zeros(weights.shape[1])
        feature_count = self._graph.input[0].type.tensor_type.shape.dim[1].dim_value
        while node.input[0] in self._producers:  # back through standardization and selection
            node = self._producers[node.input[0]]
            if node.op_type == "Sub":
                means = means + self._get_constant(node.input[1])
            elif node.op_type == "Mul":
                weights = weights * self._get_constant(node.input[1])
            elif node.op_type == "Gather":
                padded = np.zeros((len(weights) + 1, feature_count))
                padded[:, self._get_constant(node.input[1])] = [means, *weights]
                means, weights = padded[0], padded[1:]
        self.means = means
        self.weights, self.biases = weights - weights.mean(axis=0), biases - biases.mean()
        division = self._producers[self._find_only_node("Softmax").input[0]]
        self._set_outputs([division.input[1]])

    def compute_divisor(self, features: NDArray) -> float:
        """Return the temperature times the damping factor of an out-of-distribution frame."""
        return self._run(features)[0].item()


class UnpooledNetwork(_Graph):
    """A float network block's graph, with its outputs taken before global average pooling."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        last_node, self.feature_indices = self._producers[self._graph.output[0].name], None
        if last_node.op_type in ("Gather", "GatherElements"):  # it drops padding channels
            self.feature_indices = self._get_constant(last_node.input[1]).ravel()
            last_node = self._producers[last_node.input[0]]
        self._layers = list(self._trace_layers(last_node.output[0]))
        self._output_names = list(dict.fromkeys(name for name, _ in self._layers))
        self._set_outputs(self._output_names)

    def compute_layers(self, image: NDArray) -> list[NDArray]:
        """Return each layer, with shape (channels, positions).

        The concatenated channel means, at `feature_indices` unless that is None, are the features.
        """
        tensors = dict(zip(self._output_names, self._run(image), strict=True))
        return [
            tensors[name].reshape((len(tensors[name]), -1) if is_pooled else (-1, 1))
            for name, is_pooled in self._layers
        ]

    def _trace_layers(self, tensor_name: str) -> Iterator[tuple[str, bool]]:
        """Yield (name, is_pooled) for each tensor that is concatenated to form `tensor_name`."""
        node = self._producers[tensor_name]
        joins_channels = node.op_type == "Concat" and node.attribute[0].i == 1
        if not all(name in self._producers for name in node.input):
            yield tensor_name, False
        elif joins_channels or node.op_type == "Flatten":
            for input_name in node.input:
                yield from self._trace_layers(input_name)
        elif node.op_type != "GlobalAveragePool":
            yield tensor_name, False
        elif self._producers[node.input[0]].op_type == node.op_type:  # the network's own pooling
            yield from self._trace_layers(node.input[0])
        else:
            yield node.input[0], True


class UnpooledInt8Network(_Graph):
    """The distilled int8 network, with its outputs taken before global average pooling.

    Its graph ends in Mul(Cast(Flatten(Concat(uint8 means)))).
    """

    feature_indices = None  # every channel is a feature

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        output_name, producers = self._graph.output[0].name, self._producers
        feature_scale = self._get_constant(producers[output_name].input[1])
        quantizers = [producers[name] for name in self._find_only_node("Concat").input]
        self._gains = [feature_scale / self._get_constant(node.input[1]) for node in quantizers]
        map_names = [producers[node.input[0]].input[0] for node in quantizers]
        self._set_outputs([output_name, *map_names])

    def compute_layers(self, image: NDArray) -> list[NDArray]:
        """Return each layer, with shape (channels, positions).

        Each channel is shifted so that its mean equals the quantized feature.
        """
        takes_patches = self._graph.input[0].type.tensor_type.elem_type == TensorProto.UINT8
        features, *feature_maps = self._run(pack_patches(image)[0] if takes_patches else image)
        layer_features = np.split(features, np.cumsum([*map(len, feature_maps)])[:-1])
        layers = []
        for feature_map, gain, means in zip(feature_maps, self._gains, layer_features, strict=True):
            layer = gain * feature_map.reshape(len(feature_map), -1)
            layers.append(layer + (means - layer.mean(axis=1))[:, None])
        return layers


def unpool_network(serialized_graph: bytes) -> UnpooledNetwork | UnpooledInt8Network:
    """Return a runner for the feature maps of a network block."""
    model = onnx.load_from_string(serialized_graph)
    # A float graph ends in a Concat or a GatherElements.
    is_int8 = model.graph.node[-1].op_type == "Mul"
    return UnpooledInt8Network(model) if is_int8 else UnpooledNetwork(model)


def infer_map_size(position_count: int) -> int:
    """Return the side of the square map that a layer's last positions form, or 0 if there is none.

    Any positions before the map are a transformer's extra tokens.
    """
    size = math.isqrt(position_count)
    return size if size > 1 and position_count - size**2 <= min(_MAX_EXTRA_TOKENS, size) else 0
