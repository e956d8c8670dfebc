"""NumPy references for our network: in float, and in integer arithmetic from its int8 weights."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

FLOAT_WEIGHTS = Path(__file__).parents[2] / "backbone" / "small.safetensors"
INVERTED_BLOCK = ("expand", "depthwise", "project")
# Each block's stage, index and convolutions. The first block of a stage has stride 2.
BLOCKS = [
    (0, 0, ("conv",)),
    (0, 1, ("expand", "project")),
    *((1, index, INVERTED_BLOCK) for index in range(5)),
    *((2, index, INVERTED_BLOCK) for index in range(4)),
]


def convolve(x, kernel, stride):
    """`x` is (channel, row, column). A kernel with one input channel is depthwise."""
    size = kernel.shape[2]
    padded = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2])
    windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
    if kernel.shape[1] == 1:
        return np.einsum("cyxij,cij->cyx", windows, kernel[:, 0])
    return np.einsum("cyxij,ocij->oyx", windows, kernel, optimize=True)


def run_layers(image, apply_layer, add):
    """Return each layer's output by name, for an RGB `image` of shape (3, size, size).

    `apply_layer(x, name, key, stride)` and `add(x, y, block)` supply the arithmetic. `name` is a
    layer's prefix in the int8 weights, and `key` is its prefix in the float weights.
    """
    size = image.shape[1] // 4
    patches = image.reshape(3, size, 4, size, 4).transpose(0, 2, 4, 1, 3).reshape(48, size, size)
    outputs = {"stem": (x := apply_layer(patches, "stem", "stem", 1))}
    for stage, index, kinds in BLOCKS:
        block, y = f"stage{stage}.{index}", x
        for position, kind in enumerate(kinds):
            stride = 2 if index == 0 and kind in ("conv", "depthwise") else 1
            key = f"stages.{stage}.{index}.layers.{position}"
            outputs[f"{block}.{kind}"] = y = apply_layer(y, f"{block}.{kind}", key, stride)
        outputs[block] = x = add(x, y, block) if index else y
    return outputs | {"head": apply_layer(x, "head", "expand", 1)}


def run_float_network(image, path=FLOAT_WEIGHTS):
    """Return each layer's float64 output by name."""
    weights = {key: value.astype(float) for key, value in load_file(path).items()}

    def apply_layer(x, name, key, stride):
        gain, bias, mean, variance = (
            weights[f"{key}.norm.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        y = convolve(x, weights[f"{key}.conv.weight"], stride)
        y = (y - mean) / np.sqrt(variance + 1e-5) * gain + bias
        return y if name.endswith("project") else y.clip(0, 6)

    return run_layers((image - 128) / 64, apply_layer, lambda x, y, _: x + y)


def run_int8_network(image, tensors):
    """Return each layer's quantized output. Internally, a tensor is (value − zero point, name)."""

    def quantize(values, name):
        zero_point = int(tensors[f"{name}.zero_point"])
        return (np.rint(values) + zero_point).clip(0, 255).astype(float) - zero_point, name

    def apply_layer(x, name, _, stride):
        values, scale = (x, 1) if name == "stem" else (x[0], tensors[f"{x[1]}.scale"])
        sums = convolve(values, tensors[f"{name}.weight"].astype(float), stride)
        sums += tensors[f"{name}.bias"][:, None, None]
        multipliers = np.float32(scale) * tensors[f"{name}.weight_scale"] / tensors[f"{name}.scale"]
        return quantize(sums.astype(np.float32) * multipliers[:, None, None], name)

    def add(x, y, block):
        total = sum(values * float(tensors[f"{name}.scale"]) for values, name in (x, y))
        total /= float(tensors[f"{block}.sum.scale"])
        rounded = np.trunc(total + np.copysign(0.5, total))  # ties round away from zero
        return quantize(rounded, f"{block}.sum")

    return {
        layer: values + int(tensors[f"{name}.zero_point"])
        for layer, (values, name) in run_layers(image.astype(float), apply_layer, add).items()
    }
