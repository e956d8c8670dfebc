"""The student network. It has only convolutions, ReLU6 and additions, so it can run in int8."""

from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from scenewise.errors import ScenewiseError
from scenewise.features.patches import PATCH_SIZE

INPUT_SIZE = 128  # pixels, in training
PIXEL_MEAN, PIXEL_STD = 128, 64
STEM_CHANNELS, HEAD_CHANNELS = 32, 576
EMBEDDING_SIZE = 384
TOKEN_CHANNELS, TOKEN_GRID_SIZE = 96, 8


class BlockSpec(NamedTuple):
    """The structure of one block.

    `conv` is one 3×3 convolution, `fused` is 3×3 then 1×1, and `inverted` is 1×1, depthwise 3×3,
    then 1×1.
    """

    kind: Literal["conv", "fused", "inverted"]
    output_channels: int
    hidden_channels: int = 0
    stride: int = 1


# The stages' outputs have strides 8, 16 and 32.
STAGES = (
    [BlockSpec("conv", 48, stride=2), BlockSpec("fused", 48, 48)],
    [BlockSpec("inverted", 80, 192, stride=2), *[BlockSpec("inverted", 80, 224)] * 4],
    [BlockSpec("inverted", 160, 384, stride=2), *[BlockSpec("inverted", 160, 480)] * 3],
)


class ConvNorm(nn.Module):
    """A convolution, batch normalization and, if `has_activation`, ReLU6."""

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        has_activation: bool = True,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2
        self.conv = nn.Conv2d(
            input_channels, output_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
        self.norm = nn.BatchNorm2d(output_channels, momentum=0.05)
        self.has_activation = has_activation

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return functional.relu6(x) if self.has_activation else x


class Block(nn.Module):
    """One block. `layer_names` has the name of each of `layers` in the quantized weights."""

    def __init__(self, input_channels: int, spec: BlockSpec) -> None:
        super().__init__()
        kind, output_channels, hidden, stride = spec
        if kind == "conv":
            layers = {"conv": ConvNorm(input_channels, output_channels, 3, stride)}
        elif kind == "fused":
            layers = {"expand": ConvNorm(input_channels, hidden, 3, stride)}
        else:
            layers = {
                "expand": ConvNorm(input_channels, hidden),
                "depthwise": ConvNorm(hidden, hidden, 3, stride, groups=hidden),
            }
        if kind != "conv":
            layers["project"] = ConvNorm(hidden, output_channels, has_activation=False)
        self.layer_names, self.layers = tuple(layers), nn.Sequential(*layers.values())
        self.is_residual = kind != "conv" and stride == 1 and input_channels == output_channels
        if self.is_residual:
            nn.init.constant_(layers["project"].norm.weight, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.is_residual else self.layers(x)


class Student(nn.Module):
    """The whole network. The layers after `expand` serve only to predict the teachers' targets."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvNorm(3 * PATCH_SIZE**2, STEM_CHANNELS)
        self.stages, channels = nn.ModuleList(), STEM_CHANNELS
        for specs in STAGES:
            self.stages.append(stage := nn.Sequential())
            for spec in specs:
                stage.append(Block(channels, spec))
                channels = spec.output_channels
        self.expand = ConvNorm(channels, HEAD_CHANNELS)
        self.hidden = ConvNorm(HEAD_CHANNELS, HEAD_CHANNELS)
        self.embed = nn.Linear(HEAD_CHANNELS, EMBEDDING_SIZE)
        self.patch_fine = nn.Conv2d(STAGES[1][-1].output_channels, TOKEN_CHANNELS, 1)
        self.patch_coarse = nn.Conv2d(channels, TOKEN_CHANNELS, 1)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return embeddings (batch, EMBEDDING_SIZE) and tokens (batch, TOKEN_CHANNELS, 8, 8).

        `pixels` is RGB from 0 to 255, with shape (batch, 3, INPUT_SIZE, INPUT_SIZE).
        """
        x = functional.pixel_unshuffle((pixels - PIXEL_MEAN) / PIXEL_STD, PATCH_SIZE)
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        fine = self.stages[1](self.stages[0](x))
        coarse = self.stages[2](fine)
        pooled = self.expand(coarse).mean((2, 3), keepdim=True)
        upsampled = functional.interpolate(
            self.patch_coarse(coarse), TOKEN_GRID_SIZE, mode="bilinear"
        )
        return self.embed(self.hidden(pooled).flatten(1)), self.patch_fine(fine) + upsampled


def save_student(student: Student, path: Path) -> None:
    """Write the weights as float16, without batch normalization's step counters."""
    state = student.state_dict()
    save_file({key: value.half().contiguous() for key, value in state.items() if value.ndim}, path)


def load_student(path: Path) -> Student:
    """Return the student that `save_student` wrote, in evaluation mode."""
    student = Student().eval().requires_grad_(False)
    try:
        student.load_state_dict(load_file(path))
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = "its tensors have other names or shapes" if type(error) is RuntimeError else error
        raise ScenewiseError(
            f"Cannot load the student's float weights from {path}: {cause}. "
            "Name a file such as backbone/small.safetensors."
        ) from None
    return student
