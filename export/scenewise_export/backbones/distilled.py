"""Our distilled network as an ONNX graph, in static int8 or in float. See docs/backbone.md.

Its weights file has these tensors for each convolution NAME:

    NAME.weight         int8 (output, input / groups, k, k)
    NAME.weight_scale   float32 (output)
    NAME.bias           int32 (output), in units of weight_scale × the input's scale
    NAME.stride         a scalar

The output of each convolution, and of each residual addition BLOCK.sum, has `.scale` and
`.zero_point`. Its spatial mean has `.mean.scale` and `.mean.zero_point`. ReLU6 needs no operator,
because the outputs that have it are quantized to the range from 0 to 6.

A level is a quantized value: an integer from 0 to 255, whatever its type.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from scenewise.features.networks import UINT8_FEATURE_SCALE, FeatureMapLayout
from scenewise.features.patches import PATCH_SIZE
from scenewise_export.backbones.feature_graph import FeatureGraph, GraphSpec, select_layers
from scenewise_export.backbones.weights import Tensors
from scenewise_export.graph_builder import GraphBuilder

_CONVOLUTIONS = ("conv", "expand", "depthwise", "project")  # of a block, in order
# An addition's scales differ by powers of two, so many sums lie halfway between two levels. x86
# rounds those to even, and Arm does not. This factor on the scale moves them all away from zero.
_TIE_BREAK_FACTOR = np.float32(1 - 2**-11)


class _Activation(NamedTuple):
    """One layer's output, with shape (1, channels, size, size)."""

    tensor: str  # uint8 in the int8 graph
    name: str | None  # the prefix of its scale and zero point; None for raw pixels
    channels: int
    size: int


def build_distilled_graph(tensors: Tensors, spec: GraphSpec) -> FeatureGraph:
    """Return the feature graph for `spec`, truncated after the last layer that it reads.

    Without maps, the output is float32: the level of each channel mean × UINT8_FEATURE_SCALE. With
    maps it is uint8: the levels of the means, and then each map in channels-last order.
    """
    layer_names = _list_layers(tensors)
    mean_layers, map_layers = select_layers(spec, layer_names)
    graph = (_FloatBuilder if spec.is_float else _Int8Builder)(tensors, spec)
    last_index = max(map(layer_names.index, mean_layers + map_layers))
    layers = graph.add_layers(layer_names[: last_index + 1])
    means = graph.add_means([layers[name] for name in mean_layers])
    mean_count = sum(layers[name].channels for name in mean_layers)
    if not map_layers:
        x = graph.add("Mul", graph.cast_levels(means, TensorProto.FLOAT), UINT8_FEATURE_SCALE)
        return FeatureGraph(graph.serialize(x, mean_count))

    maps = [layers[name] for name in map_layers]
    levels = graph.add("Concat", means, *map(graph.add_flat_map, maps), axis=1)
    output = graph.cast_levels(levels, TensorProto.UINT8)
    width = mean_count + sum(layer.channels * layer.size**2 for layer in maps)
    pooled_graph = build_distilled_graph(tensors, replace(spec, map_layers=()))
    shapes = tuple((layer.channels, layer.size) for layer in maps)
    layout = FeatureMapLayout(mean_count, pooled_graph.sha256, shapes, is_uint8=True)
    return FeatureGraph(graph.serialize(output, width, TensorProto.UINT8), layout)


def _list_layers(tensors: Tensors) -> list[str]:
    """Return the layers' names in order of execution. A block's name denotes its output."""
    blocks = {key.rsplit(".", 2)[0] for key in tensors if key.endswith(".weight")}
    names = ["stem"]
    for block in sorted(blocks - {"stem", "head"}):
        convolutions = [f"{block}.{kind}" for kind in _CONVOLUTIONS]
        names += [*(name for name in convolutions if f"{name}.weight" in tensors), block]
    return [*names, "head"]


class _NetworkBuilder(GraphBuilder, ABC):
    """Adds the network's layers. Subclasses implement int8 or float arithmetic."""

    LEVEL_TYPE: int  # the ONNX element type of tensors that hold levels

    def __init__(self, tensors: Tensors, spec: GraphSpec) -> None:
        self._tensors = tensors
        size, channels = round(spec.input_size / PATCH_SIZE), 3 * PATCH_SIZE**2
        if size * PATCH_SIZE == spec.image_size and not spec.is_float:
            # ONNX Runtime's integer convolutions have channels last, so it drops this Transpose.
            super().__init__([1, size, size, channels], input_type=TensorProto.UINT8)
            patches = self.add("Transpose", self.input, perm=[0, 3, 1, 2])
        else:
            super().__init__([1, 3, spec.image_size, spec.image_size])
            patches = self._quantize(self._add_patches(spec.image_size, size), None)
        self._patches = _Activation(patches, None, channels, size)

    def add_layers(self, names: Sequence[str]) -> dict[str, _Activation]:
        """Add `names`, which must be a prefix of `_list_layers`, and return their outputs."""
        layers = {}
        x = block_input = self._patches
        for name in names:
            if f"{name}.weight" in self._tensors:
                x = self._add_convolution(name, x)
            elif f"{name}.sum.scale" in self._tensors:
                total = self.add("Add", self._dequantize(block_input), self._dequantize(x))
                x = x._replace(tensor=self._quantize(total, f"{name}.sum"), name=f"{name}.sum")
            if not name.endswith(_CONVOLUTIONS):
                block_input = x
            layers[name] = x
        return layers

    def cast_levels(self, levels: str, element_type: int) -> str:
        """Return `levels` as `element_type`, adding a Cast node only if the type differs."""
        if element_type == self.LEVEL_TYPE:
            return levels
        return self.add("Cast", levels, to=element_type)

    def add_means(self, layers: Sequence[_Activation]) -> str:
        """Return a tensor (1, channels) of the layers' channel means, quantized to 0–255."""
        means = []
        for layer in layers:
            mean = self.add("GlobalAveragePool", self._dequantize(layer))
            means.append(self._convert_to_levels(mean, f"{layer.name}.mean"))
        return self.add("Flatten", self.add("Concat", *means, axis=1))

    def add_flat_map(self, layer: _Activation) -> str:
        """Return a tensor (1, size × size × channels) of the layer's map, quantized to 0–255."""
        return self.add("Flatten", self.add("Transpose", layer.tensor, perm=[0, 2, 3, 1]))

    def _add_patches(self, image_size: int, size: int) -> str:
        """Return the float image as `size` × `size` patches, with channels first."""
        x, input_size = self.input, size * PATCH_SIZE
        if input_size != image_size:
            x = self.add("Resize", x, "", "", [1, 3, input_size, input_size], mode="linear")
        x = self.add("Reshape", x, [3, size, PATCH_SIZE, size, PATCH_SIZE])
        x = self.add("Transpose", x, perm=[0, 2, 4, 1, 3])
        return self.add("Reshape", x, [1, -1, size, size])

    def _add_convolution(self, name: str, x: _Activation) -> _Activation:
        weight, scales, bias, stride = (
            self._tensors[f"{name}.{key}"] for key in ("weight", "weight_scale", "bias", "stride")
        )
        channels, group_size, kernel_size, _ = weight.shape
        y = self.add(
            "Conv",
            self._dequantize(x),
            self._dequantize_constant(weight, scales),
            self._dequantize_constant(bias, scales * self._get_quantization(x.name)[0]),
            kernel_shape=[kernel_size] * 2,
            strides=[int(stride)] * 2,
            pads=[kernel_size // 2] * 4,
            group=x.channels // group_size,
        )
        return _Activation(self._quantize(y, name), name, channels, -(-x.size // int(stride)))

    def _get_quantization(self, name: str | None) -> tuple[NDArray, NDArray]:
        """Return the scale and zero point of the activation `name`."""
        if name is None:
            return np.array(1, np.float32), np.array(0, np.uint8)
        return self._tensors[f"{name}.scale"], self._tensors[f"{name}.zero_point"]

    @abstractmethod
    def _quantize(self, tensor: str, name: str | None) -> str:
        """Convert a float tensor to this graph's representation of the activation `name`."""

    @abstractmethod
    def _convert_to_levels(self, tensor: str, name: str | None) -> str:
        """Convert a float tensor to the levels of the activation `name`, as LEVEL_TYPE."""

    @abstractmethod
    def _dequantize(self, layer: _Activation) -> str:
        """Return `layer` as a float tensor."""

    @abstractmethod
    def _dequantize_constant(self, values: NDArray, scales: NDArray) -> str:
        """Return the float tensor `values` × `scales`, with one scale per output channel."""


class _Int8Builder(_NetworkBuilder):
    """Uses QuantizeLinear and DequantizeLinear, which ONNX Runtime fuses into integer operators."""

    LEVEL_TYPE = TensorProto.UINT8

    def _quantize(self, tensor: str, name: str | None) -> str:
        scale, zero_point = self._get_quantization(name)
        if name and name.endswith(".sum"):
            scale = scale * _TIE_BREAK_FACTOR
        return self.add("QuantizeLinear", tensor, scale, zero_point)

    _convert_to_levels = _quantize

    def _dequantize(self, layer: _Activation) -> str:
        return self.add("DequantizeLinear", layer.tensor, *self._get_quantization(layer.name))

    def _dequantize_constant(self, values: NDArray, scales: NDArray) -> str:
        zero_points = np.zeros(len(values), values.dtype)
        return self.add("DequantizeLinear", values, scales, zero_points, axis=0)


class _FloatBuilder(_NetworkBuilder):
    """Uses the same weights and ranges, but rounds activations only in the graph's output."""

    LEVEL_TYPE = TensorProto.FLOAT  # TensorRT allows uint8 only for a graph's inputs and outputs

    def add_flat_map(self, layer: _Activation) -> str:
        levels = self._convert_to_levels(layer.tensor, layer.name)
        return super().add_flat_map(layer._replace(tensor=levels))

    def _quantize(self, tensor: str, name: str | None) -> str:
        scale, zero_point = self._get_quantization(name)
        return self.add("Clip", tensor, scale * -int(zero_point), scale * (255 - int(zero_point)))

    def _convert_to_levels(self, tensor: str, name: str | None) -> str:
        scale, zero_point = self._get_quantization(name)
        levels = self.add("Add", self.add("Div", tensor, scale), float(zero_point))
        return self.add("Clip", self.add("Round", levels), 0.0, 255.0)

    def _dequantize(self, layer: _Activation) -> str:
        return layer.tensor

    def _dequantize_constant(self, values: NDArray, scales: NDArray) -> str:
        scales = scales.reshape(-1, *[1] * (values.ndim - 1))
        return self.add("Mul", self.add("Cast", values, to=TensorProto.FLOAT), scales)
