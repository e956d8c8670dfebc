"""Post-training quantization of the student to static int8.

`scenewise_export.backbones.distilled` documents the resulting tensors, and exports them to ONNX.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from backbone.architecture import PIXEL_MEAN, PIXEL_STD, Block, ConvNorm, Student
from scenewise.features.patches import PATCH_SIZE
from scenewise_export.graph_builder import MAX_INT8_WEIGHT

RELU6_SCALE = 6 / 255  # with a zero point of 0, saturation applies ReLU6
CLIP_QUANTILE = 0.99999
MEAN_HEADROOM = 1.25  # images give few samples of a mean, so its range is widened
HESSIAN_DAMPING = 0.01


class Activation(NamedTuple):
    """One tensor's values on the calibration images, and its quantization scale."""

    expected: Tensor  # in the float network
    actual: Tensor  # in the quantized network
    scale: float


@torch.no_grad()
def quantize_student(student: Student, pixels: Tensor) -> dict[str, Tensor]:
    """Return the int8 network's tensors by name, calibrated on `pixels`.

    `pixels` is uint8 RGB with shape (image, 3, INPUT_SIZE, INPUT_SIZE).
    """
    quantizer = Quantizer()
    patches = functional.pixel_unshuffle(pixels.float(), PATCH_SIZE)
    x = quantizer.add_layer("stem", student.stem, Activation(patches, patches, 1.0))
    for stage_index, stage in enumerate(student.stages):
        for block_index, block in enumerate(stage):
            x = quantizer.add_block(f"stage{stage_index}.{block_index}", block, x)
    quantizer.add_layer("head", student.expand, x)
    return quantizer.tensors


class Quantizer:
    """Quantizes layers in order, so that each corrects the mean error of those before it."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def add_block(self, name: str, block: Block, x: Activation) -> Activation:
        """Quantize a block's layers and its residual addition, and return its output."""
        *inner_layers, last_layer = zip(block.layer_names, block.layers, strict=True)
        y = x
        for layer_name, layer in inner_layers:
            y = self.add_layer(f"{name}.{layer_name}", layer, y)
        # The three scales of an addition differ by powers of two, so that every sum is exact before
        # it is rounded. See _TIE_BREAK_FACTOR in scenewise_export.backbones.distilled.
        base_scale = x.scale if block.is_residual else None
        y = self.add_layer(f"{name}.{last_layer[0]}", last_layer[1], y, base_scale)
        if not block.is_residual:
            return y
        expected = x.expected + y.expected
        scale, zero_point = calibrate_range(expected, base_scale)
        return self._add_activation(f"{name}.sum", expected, x.actual + y.actual, scale, zero_point)

    def add_layer(
        self, name: str, layer: ConvNorm, x: Activation, base_scale: float | None = None
    ) -> Activation:
        """Quantize a convolution and return its output. `base_scale` is for `calibrate_range`."""
        weight, bias = fold_batch_norm(layer)
        if name == "stem":  # fold in the input normalization, so it takes raw pixels
            weight = weight / PIXEL_STD
            bias = bias - PIXEL_MEAN * weight.sum((1, 2, 3))
        conv = layer.conv
        geometry = {"stride": conv.stride, "padding": conv.padding, "groups": conv.groups}
        expected = functional.conv2d(x.expected, weight, bias, **geometry)

        # The second bound keeps the bias of a nearly dead channel far inside int32.
        scales = (weight.flatten(1).abs().amax(1) / MAX_INT8_WEIGHT).maximum(
            bias.abs() / x.scale / 2**22 + 1e-12
        )
        weight = weight / scales[:, None, None, None]
        if conv.groups == 1:
            columns = functional.unfold(x.actual, conv.kernel_size, 1, conv.padding, conv.stride)
            covariance = torch.cov(columns.transpose(0, 1).flatten(1))
            weight = round_with_error_feedback(weight.flatten(1), covariance).view_as(weight)
        weight = weight.round()
        actual = functional.conv2d(x.actual, weight * scales[:, None, None, None], **geometry)
        bias = ((expected - actual).mean((0, 2, 3)) / (scales * x.scale)).round()
        actual += (bias * scales * x.scale)[:, None, None]
        self.tensors |= {
            f"{name}.weight": weight.to(torch.int8),
            f"{name}.weight_scale": scales,
            f"{name}.bias": bias.to(torch.int32),
            f"{name}.stride": torch.tensor(conv.stride[0]),
        }
        if layer.has_activation:
            return self._add_activation(name, functional.relu6(expected), actual, RELU6_SCALE, 0)
        return self._add_activation(name, expected, actual, *calibrate_range(expected, base_scale))

    def _add_activation(
        self, name: str, expected: Tensor, actual: Tensor, scale: float, zero_point: int
    ) -> Activation:
        """Record the quantization of an output and of its spatial mean, and round `actual`."""
        limits = -zero_point * scale, (255 - zero_point) * scale
        means = (MEAN_HEADROOM * expected.mean((2, 3))).clamp(*limits)
        ranges = {name: (scale, zero_point), f"{name}.mean": calibrate_range(means)}
        for prefix, (tensor_scale, tensor_zero_point) in ranges.items():
            self.tensors[f"{prefix}.scale"] = torch.tensor(tensor_scale)
            self.tensors[f"{prefix}.zero_point"] = torch.tensor(tensor_zero_point).to(torch.uint8)
        return Activation(expected, (actual.clamp(*limits) / scale).round() * scale, scale)


def fold_batch_norm(layer: ConvNorm) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the one convolution that equals `layer` before ReLU6."""
    norm = layer.norm
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    return layer.conv.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


def calibrate_range(values: Tensor, base_scale: float | None = None) -> tuple[float, int]:
    """Return the scale and zero point with which uint8 covers `values`, except outliers.

    With `base_scale`, the scale is that times a power of two.
    """
    values = values.flatten()
    rank = round((1 - CLIP_QUANTILE) * len(values)) + 1
    low = min(float(values.topk(rank, largest=False).values[-1]), 0)
    high = max(float(values.topk(rank).values[-1]), 1e-6)
    scale = (high - low) / 255
    if base_scale:
        # Rounding down clips at most a tenth of the range.
        scale = base_scale * 2 ** float(torch.tensor(0.9 * scale / base_scale).log2().ceil())
    # Even, so that a tie rounds the same whether the zero point is added before or after.
    return scale, 2 * round(-127 * low / (high - low))


def round_with_error_feedback(weight: Tensor, input_covariance: Tensor) -> Tensor:
    """Return `weight` (output, input) as integers within ±MAX_INT8_WEIGHT.

    This is GPTQ (Frantar and others, 2023). Columns are rounded one at a time, and the later
    columns are adjusted to cancel each one's effect on the layer's output.
    """
    identity = torch.eye(len(input_covariance), dtype=torch.float64)
    damping = HESSIAN_DAMPING * input_covariance.diagonal().mean() + 1e-12
    factor = torch.linalg.cholesky((input_covariance + damping * identity).inverse(), upper=True)
    weight = weight.to(torch.float64, copy=True)
    for column in range(weight.shape[1]):
        rounded = weight[:, column].round().clamp(-MAX_INT8_WEIGHT, MAX_INT8_WEIGHT)
        error = (weight[:, column] - rounded) / factor[column, column]
        weight[:, column:] -= torch.outer(error, factor[column, column:])
    return weight.round().float()
