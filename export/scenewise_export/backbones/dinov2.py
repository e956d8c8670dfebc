"""DINOv2 as an ONNX graph with int8 matrix products, built from its published weights."""

import cv2
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from scenewise_export.backbones.feature_graph import FeatureGraph, GraphSpec, build_feature_graph
from scenewise_export.backbones.onnx_import import Backbone
from scenewise_export.backbones.weights import IMAGENET_MEAN, IMAGENET_STD, Tensors
from scenewise_export.graph_builder import GraphBuilder, quantize_weights

PATCH_SIZE = 14  # pixels
_HEAD_WIDTH = 64
_NORM_EPSILON = 1e-6


def build_dinov2_graph(weights: Tensors, spec: GraphSpec) -> FeatureGraph:
    """Return the feature graph for `spec`, with the input size rounded to whole patches.

    Transformer block N offers two layers, both normalized: "N.class" is its class token, and
    "N.patches" is the feature map of its patch tokens.
    """
    graph = _TransformerBuilder(weights, round(spec.input_size / PATCH_SIZE), spec.is_float)
    x, layers = graph.add_embeddings(), {}
    for index in range(sum(key.endswith("norm1.weight") for key in weights)):
        x = graph.add("Add", x, graph.add_attention(x, f"encoder.layer.{index}"))
        x = graph.add("Add", x, graph.add_mlp(x, f"encoder.layer.{index}"))
        for kind, tensor in graph.add_block_outputs(x).items():
            layers[f"{index}.{kind}"] = tensor, graph.width
    backbone = Backbone(graph.build_model(), graph.input_size, IMAGENET_MEAN, IMAGENET_STD, layers)
    return build_feature_graph(backbone, spec)


class _TransformerBuilder(GraphBuilder):
    """Adds a vision transformer's layers. Tokens are (1, token, channel), class token first.

    `block`, `name` and `norm` are prefixes of keys in `weights`.
    """

    def __init__(self, weights: Tensors, grid_size: int, is_float: bool) -> None:
        self.input_size = grid_size * PATCH_SIZE
        super().__init__([1, 3, self.input_size, self.input_size])
        self._weights, self._grid_size, self._is_float = weights, grid_size, is_float
        self.width = len(weights["layernorm.weight"])

    def add_embeddings(self) -> str:
        """Add the input's tokens, with position embeddings interpolated to the patch grid."""
        size = self._grid_size
        x = self.add("Reshape", self.input, [3, size, PATCH_SIZE, size, PATCH_SIZE])
        x = self.add("Reshape", self.add("Transpose", x, perm=[1, 3, 0, 2, 4]), [1, size**2, -1])
        kernel, bias = self._get_weight_and_bias("embeddings.patch_embeddings.projection")
        class_position, *patch_positions = self._weights["embeddings.position_embeddings"][0]
        table = np.reshape(patch_positions, (round(len(patch_positions) ** 0.5), -1, self.width))
        positions = [
            cv2.resize(channel, (size, size), interpolation=cv2.INTER_CUBIC).ravel()
            for channel in np.ascontiguousarray(table.transpose(2, 0, 1))
        ]
        x = self.add("MatMul", x, kernel.reshape(self.width, -1).T)
        x = self.add("Add", x, np.transpose(positions) + bias)
        return self.add("Concat", self._weights["embeddings.cls_token"] + class_position, x, axis=1)

    def add_attention(self, x: str, block: str) -> str:
        """Add a block's self-attention branch, without the residual connection."""
        x, heads = self._add_layer_norm(x), {}
        for role in ("query", "key", "value"):
            gain = _HEAD_WIDTH**-0.5 if role == "query" else 1.0
            y = self._add_linear(x, f"{block}.attention.attention.{role}", f"{block}.norm1", gain)
            y = self.add("Reshape", y, [0, 0, -1, _HEAD_WIDTH])
            axes = [0, 2, 3, 1] if role == "key" else [0, 2, 1, 3]
            heads[role] = self.add("Transpose", y, perm=axes)
        scores = self.add("Softmax", self.add("MatMul", heads["query"], heads["key"]))
        y = self.add("Transpose", self.add("MatMul", scores, heads["value"]), perm=[0, 2, 1, 3])
        gain = self._weights[f"{block}.layer_scale1.lambda1"]
        y = self.add("Reshape", y, [0, 0, -1])
        return self._add_linear(y, f"{block}.attention.output.dense", None, gain)

    def add_mlp(self, x: str, block: str) -> str:
        """Add a block's feed-forward branch, without the residual connection."""
        y = self._add_linear(self._add_layer_norm(x), f"{block}.mlp.fc1", f"{block}.norm2", 1.0)
        # GELU, in the form that ONNX Runtime fuses.
        gate = self.add("Add", self.add("Erf", self.add("Div", y, np.sqrt(2))), 1.0)
        y = self.add("Mul", self.add("Mul", y, gate), 0.5)
        gain = self._weights[f"{block}.layer_scale2.lambda1"]
        return self._add_linear(y, f"{block}.mlp.fc2", None, gain)

    def add_block_outputs(self, x: str) -> dict[str, str]:
        """Apply the final layer norm to `x`, and return its class token and its patch map."""
        gain, bias = self._get_weight_and_bias("layernorm")
        x = self.add("LayerNormalization", x, gain, bias, epsilon=_NORM_EPSILON)
        patches = self.add("Slice", x, [1], [1 + self._grid_size**2], [1])
        patches = self.add("Transpose", patches, perm=[0, 2, 1])
        return {
            "class": self.add("Gather", x, 0, axis=1),
            "patches": self.add("Reshape", patches, [1, -1, self._grid_size, self._grid_size]),
        }

    def _add_layer_norm(self, x: str) -> str:
        """Omit the gain, which would widen the range to quantize. `_add_linear` applies it."""
        return self.add("LayerNormalization", x, np.ones(self.width), epsilon=_NORM_EPSILON)

    def _add_linear(self, x: str, name: str, norm: str | None, gain: NDArray | float) -> str:
        """Add a linear layer, folding in the preceding `norm`'s parameters and an output `gain`."""
        kernel, bias = self._get_weight_and_bias(name)
        if norm:
            scale, shift = self._get_weight_and_bias(norm)
            kernel, bias = kernel * scale, bias + kernel @ shift
        return self.add("Add", self._add_quantized_matmul(x, kernel.T * gain), bias * gain)

    def _add_quantized_matmul(self, x: str, matrix: NDArray) -> str:
        """Add x @ `matrix` with int8 weights. The int8 graph also quantizes `x`, dynamically."""
        integers, (scales,) = quantize_weights(matrix, axis=0)
        if self._is_float:  # the same rounded weights, because the classifier is fitted to those
            rounded = self.add("Mul", self.add("Cast", integers, to=TensorProto.FLOAT), scales)
            return self.add("MatMul", x, rounded)
        x, x_scale, x_zero_point = self.add_multi_output(3, "DynamicQuantizeLinear", x)
        sums = self.add("MatMulInteger", x, integers, x_zero_point, np.zeros(len(scales), np.int8))
        sums = self.add("Cast", sums, to=TensorProto.FLOAT)
        return self.add("Mul", sums, self.add("Mul", x_scale, scales))

    def _get_weight_and_bias(self, name: str) -> tuple[NDArray, NDArray]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
