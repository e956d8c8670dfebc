"""MobileNetV3 as an ONNX graph, built from timm's weights."""

import numpy as np
from numpy.typing import NDArray

from scenewise_export.backbones.feature_graph import FeatureGraph, GraphSpec, build_feature_graph
from scenewise_export.backbones.onnx_import import Backbone
from scenewise_export.backbones.weights import IMAGENET_MEAN, IMAGENET_STD, Tensors
from scenewise_export.graph_builder import GraphBuilder

_NORM_EPSILON = 1e-5
# ONNX Runtime keeps a tensor in its fast blocked layout only if its channels fill whole blocks.
_CHANNEL_BLOCK_SIZE = 16


def build_mobilenet_graph(
    weights: Tensors, spec: GraphSpec, strides: tuple[int, ...], relu_stage_count: int
) -> FeatureGraph:
    """Return the feature graph for `spec`.

    The layers are the activations after the depthwise convolutions, named as in timm: "4.1" is that
    of blocks.4.1. `strides` has the stride of each stage's first block. The first
    `relu_stage_count` stages use ReLU, and the others use hard swish.
    """
    blocks = sorted(key[7:10] for key in weights if key.endswith("conv_dw.weight"))
    graph, layers = _MobileNetBuilder(weights, spec.input_size), {}
    x = graph.add_stem()
    for block in blocks:
        stage, prefix = int(block[0]), f"blocks.{block}."
        activation = "Relu" if stage < relu_stage_count else "HardSwish"
        stride = strides[stage] if block.endswith(".0") else 1
        has_expansion = f"{prefix}conv_pwl.weight" in weights  # all but the first block
        norms = iter(f"{prefix}bn{number}" for number in (1, 2, 3))
        block_input = x
        if has_expansion:
            x = graph.add(activation, graph.add_convolution(x, f"{prefix}conv_pw", next(norms)))
        x = graph.add(activation, graph.add_convolution(x, f"{prefix}conv_dw", next(norms), stride))
        layers[block] = x, len(weights[f"{prefix}conv_dw.weight"])
        if f"{prefix}se.conv_reduce.weight" in weights:
            x = graph.add_squeeze_excitation(x, f"{prefix}se")
        projection = f"{prefix}conv_pwl" if has_expansion else f"{prefix}conv_pw"
        if not has_expansion and stride > 1:  # only the next block's expansion reads its output
            graph.defer_convolution(projection, next(norms))
            continue
        x = graph.add_convolution(x, projection, next(norms))
        input_channels = weights[f"{prefix}conv_pw.weight"].shape[1]
        if stride == 1 and len(weights[f"{projection}.weight"]) == input_channels:
            x = graph.add("Add", x, block_input)
    backbone = Backbone(graph.build_model(), spec.input_size, IMAGENET_MEAN, np.ones(3), layers)
    return build_feature_graph(backbone, spec)


class _MobileNetBuilder(GraphBuilder):
    """Adds MobileNetV3's layers. `name` and `norm` are prefixes of keys in `weights`."""

    def __init__(self, weights: Tensors, input_size: int) -> None:
        super().__init__([1, 3, input_size, input_size])
        self._weights = dict(weights)
        self._map_size = input_size  # of the latest convolution's output
        self._deferred: tuple[NDArray, NDArray] | None = None

    def add_stem(self) -> str:
        """Add the first layer, with the division by IMAGENET_STD folded into its weights."""
        kernel = self._weights["conv_stem.weight"]
        self._weights["conv_stem.weight"] = kernel / IMAGENET_STD[:, None, None]
        return self.add("HardSwish", self.add_convolution(self.input, "conv_stem", "bn1", stride=2))

    def defer_convolution(self, name: str, norm: str) -> None:
        """Fold a pointwise convolution into the next one, which follows it with no activation."""
        self._deferred = self._fold_batch_norm(name, norm)

    def add_convolution(self, x: str, name: str, norm: str | None = None, stride: int = 1) -> str:
        """Add a convolution whose channels are zero-padded to a multiple of _CHANNEL_BLOCK_SIZE."""
        kernel, bias = self._fold_batch_norm(name, norm)
        if self._deferred:
            (deferred_kernel, deferred_bias), self._deferred = self._deferred, None
            bias = bias + kernel[:, :, 0, 0] @ deferred_bias
            kernel = np.tensordot(kernel[:, :, 0, 0], deferred_kernel, 1)
        output_channels, input_channels, kernel_size, _ = kernel.shape
        output_padding = -output_channels % _CHANNEL_BLOCK_SIZE
        input_padding = -input_channels % _CHANNEL_BLOCK_SIZE if kernel_size == 1 else 0
        self._map_size = -(-self._map_size // stride)
        return self.add(
            "Conv",
            x,
            np.pad(kernel, [(0, output_padding), (0, input_padding), (0, 0), (0, 0)]),
            np.pad(bias, (0, output_padding)),
            strides=[stride] * 2,
            pads=[kernel_size // 2] * 4,
            group=output_channels + output_padding if input_channels == 1 else 1,
        )

    def add_squeeze_excitation(self, x: str, name: str) -> str:
        """Add a squeeze-and-excitation layer, and return `x` multiplied by its gate."""
        mean = self.add("GlobalAveragePool", x)
        squeezed = self.add("Relu", self.add_convolution(mean, f"{name}.conv_reduce"))
        expanded = self.add_convolution(squeezed, f"{name}.conv_expand")
        gate = self.add(  # resized, because broadcasting would leave the blocked layout
            "Resize",
            self.add("HardSigmoid", expanded, alpha=1 / 6),
            "",
            [1.0, 1.0, self._map_size, self._map_size],
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        return self.add("Mul", x, gate)

    def _fold_batch_norm(self, name: str, norm: str | None) -> tuple[NDArray, NDArray]:
        """Return a convolution's kernel and bias, with the batch normalization `norm` folded in."""
        kernel = self._weights[f"{name}.weight"]
        if not norm:
            return kernel, self._weights[f"{name}.bias"]
        gain, bias, mean, variance = (
            self._weights[f"{norm}.{key}"]
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / np.sqrt(variance + _NORM_EPSILON)
        return kernel * gain[:, None, None, None], bias - gain * mean
