"""Trains the student to predict the targets, with Muon for its matrices and AdamW for the rest."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from backbone.architecture import INPUT_SIZE, ConvNorm, Student
from backbone.targets import TOKEN_SCALE, Targets
from backbone.views import Views, render_views

log = logging.getLogger(__name__)

PEAK_LEARNING_RATE, WEIGHT_DECAY = 0.004, 0.03
WARMUP_STEPS, DECAY_FRACTION = 200, 0.8  # the rate falls linearly over that fraction of the steps
TOKEN_LOSS_WEIGHT = 0.4
VALIDATION_STRIDE = 97  # every 97th image is held out, with all its views
_REPORT_COUNT = 10


@dataclass(frozen=True)
class TrainingData:
    """The stored images, their augmented views, and the targets of each view."""

    images: Tensor
    views: Views
    targets: Targets

    def build_batch(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return pixels, embeddings and tokens for the views at `rows`.

        It adds what the teachers did not see: mirroring, white balance and sensor noise.
        """

        def sample_uniform(*shape: int) -> Tensor:
            return torch.rand(len(rows), *shape, device=rows.device)

        is_mirrored = sample_uniform() < 0.5
        pixels = render_views(self.images, self.views.select(rows).mirror(is_mirrored), INPUT_SIZE)
        gain = (0.95 + 0.1 * sample_uniform(3, 1, 1)) * (0.9 + 0.2 * sample_uniform(1, 1, 1))
        pixels = pixels * gain + torch.randn_like(pixels) * 8 * sample_uniform(1, 1, 1) ** 5
        tokens = self.targets.tokens[rows] / TOKEN_SCALE
        tokens = torch.where(is_mirrored[:, None, None, None], tokens.flip(3), tokens)
        return pixels.clamp(0, 255), self.targets.embeddings[rows].float(), tokens


def train_student(data: TrainingData, step_count: int, batch_size: int) -> Student:
    """Return the trained student, on the CPU and in evaluation mode."""
    device = data.images.device
    student, is_gpu = Student().to(device), device.type == "cuda"
    is_held_out = data.views.image_index % VALIDATION_STRIDE == 0
    training_rows, validation_rows = (~is_held_out).nonzero()[:, 0], is_held_out.nonzero()[:, 0]

    def compute_losses(rows: Tensor) -> Tensor:
        """Return the mean squared errors of the embeddings and of the tokens."""
        pixels, *expected = data.build_batch(rows)
        with torch.autocast(device.type, torch.bfloat16, enabled=is_gpu):
            actual = student(pixels)
        pairs = zip(actual, expected, strict=True)
        return torch.stack([functional.mse_loss(a.float(), e) for a, e in pairs])

    compute_training_losses = torch.compile(compute_losses, dynamic=False, disable=not is_gpu)
    optimizer = _Optimizer(student)
    for step in range(step_count):
        rows = training_rows[torch.randint(len(training_rows), (batch_size,), device=device)]
        losses = compute_training_losses(rows)
        (losses[0] + TOKEN_LOSS_WEIGHT * losses[1]).backward()
        optimizer.update_weights(compute_learning_rate(step, step_count))
        if (step + 1) % max(step_count // _REPORT_COUNT, 1) == 0:
            log.info("Step %d: embedding loss %.3f, token loss %.3f", step + 1, *losses.tolist())

    student.eval().requires_grad_(False)
    total = sum(compute_losses(rows) * len(rows) for rows in validation_rows.split(batch_size))
    held_out_losses = (torch.as_tensor(total) / len(validation_rows)).tolist()
    log.info("Held out: embedding loss %.3f, token loss %.3f", *held_out_losses)
    return student.cpu()


def compute_learning_rate(step: int, step_count: int) -> float:
    """Return the rate at `step`: a linear warmup, a plateau, and a linear decay to zero."""
    warmup = (step + 10) / WARMUP_STEPS
    return PEAK_LEARNING_RATE * min(warmup, 1, (1 - step / step_count) / DECAY_FRACTION)


class _Optimizer:
    """Muon for the dense convolution kernels, flattened to matrices, and AdamW for the rest."""

    def __init__(self, student: Student) -> None:
        convolutions = [layer.conv for layer in student.modules() if isinstance(layer, ConvNorm)]
        self._student = student
        self._matrices: dict[Tensor, nn.Parameter] = {
            conv.weight: nn.Parameter(conv.weight.detach().view(conv.out_channels, -1))
            for conv in convolutions
            if conv.groups == 1
        }
        others = [tensor for tensor in student.parameters() if tensor not in self._matrices]
        groups = [
            {"params": [p for p in others if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in others if p.ndim == 1], "weight_decay": 0},
        ]
        self._optimizers = (
            torch.optim.Muon(
                self._matrices.values(), weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
            ),
            torch.optim.AdamW(groups, betas=(0.9, 0.98)),
        )

    def update_weights(self, learning_rate: float) -> None:
        """Apply the student's gradients, and clear them."""
        for kernel, matrix in self._matrices.items():
            matrix.grad = kernel.grad.reshape(matrix.shape)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        self._student.zero_grad()
