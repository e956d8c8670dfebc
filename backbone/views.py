"""Random augmented views of stored images.

A view is a row of parameters, so the teachers and the student can each render it at their own size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

STORED_SIZE = 192  # pixels
MIN_CROP = 0.5  # of an image's side
HAZE_INTENSITY = 0.78


class Views(NamedTuple):
    """The parameters of augmented views. Each field has one row per view."""

    image_index: Tensor
    affine: Tensor  # (view, 2, 3), from the view's x and y to the image's, all from −1 to 1
    lighting: Tensor  # gain, gamma, saturation and haze
    occluder: Tensor  # the arguments of `_add_occluder`

    def select(self, rows: Tensor) -> "Views":
        """Return the views at the indices `rows`."""
        return Views(*(field[rows] for field in self))

    def mirror(self, is_mirrored: Tensor) -> "Views":
        """Return a copy that is flipped horizontally where `is_mirrored` is true."""
        affine = self.affine.clone()
        affine[:, :, 0] *= torch.where(is_mirrored, -1, 1)[:, None]
        return self._replace(affine=affine)


def sample_views(image_index: Tensor, is_overhead: Tensor) -> Views:
    """Return one view for each index. Those with `is_overhead` are rotated by any quarter turn."""
    count, device = len(image_index), image_index.device

    def sample_uniform(
        low: float, high: float, probability: float = 1.0, default: float = 0.0
    ) -> Tensor:
        values = torch.rand(count, device=device) * (high - low) + low
        return torch.where(torch.rand(count, device=device) < probability, values, default)

    crop, aspect = sample_uniform(MIN_CROP, 1.08), sample_uniform(-0.2, 0.2).exp()
    width, height = (crop * aspect).clamp(max=1), (crop / aspect).clamp(max=1)
    is_rotated = is_overhead | (sample_uniform(0, 1) < 0.025)
    quarter_turns = is_rotated * sample_uniform(0, 4).floor()
    angle = sample_uniform(-0.2, 0.2, probability=0.2) + quarter_turns * torch.pi / 2
    cos, sin = angle.cos(), angle.sin()
    x_row = width * cos, -width * sin, sample_uniform(-1, 1) * (1 - width)
    y_row = height * sin, height * cos, sample_uniform(-1, 1) * (1 - height)
    is_color = sample_uniform(0, 1) > 0.04
    lighting = (
        sample_uniform(-0.9, 0.35, probability=0.3).exp(),
        sample_uniform(-0.4, 0.4, probability=0.3).exp(),
        sample_uniform(0.4, 1.4, probability=0.3, default=1) * is_color,
        sample_uniform(0, 0.55, probability=0.08),
    )
    occluder = (
        sample_uniform(0.85, 1.4, probability=0.06).clamp(max=1),  # opacity
        *(sample_uniform(-0.1, 1.1) for _ in "xy"),  # center
        *(sample_uniform(-2, 0).exp() for _ in "xy"),  # radii
        sample_uniform(0, 0.9) ** 2,  # intensity
        sample_uniform(-0.1, 0.5),  # red less green, relative to the intensity
        sample_uniform(1, 4).exp(),  # sharpness of the edge
        sample_uniform(0, 6.3),  # phase of the edge's ripple
    )
    affine = torch.stack([*x_row, *y_row], 1).view(count, 2, 3)
    return Views(image_index, affine, torch.stack(lighting, 1), torch.stack(occluder, 1))


def render_views(images: Tensor, views: Views, size: int) -> Tensor:
    """Return float RGB from 0 to 255, with shape (view, 3, size, size).

    `images` is uint8 with shape (image, STORED_SIZE, STORED_SIZE, 3).
    """
    sources = images[views.image_index].permute(0, 3, 1, 2) / 255
    grid = torch.nn.functional.affine_grid(
        views.affine, [len(sources), 3, size, size], align_corners=False
    )
    pixels = torch.nn.functional.grid_sample(
        sources, grid, padding_mode="reflection", align_corners=False
    )
    gain, gamma, saturation, haze = views.lighting[:, :, None, None, None].unbind(1)
    pixels = pixels**gamma * gain
    pixels = pixels.mean(1, keepdim=True).lerp(pixels, saturation)
    pixels = pixels + (HAZE_INTENSITY - pixels) * haze
    x, y = ((grid + 1) / 2)[:, None].unbind(-1)
    return _add_occluder(pixels, x, y, views.occluder).clamp(0, 1) * 255


def _add_occluder(pixels: Tensor, x: Tensor, y: Tensor, occluder: Tensor) -> Tensor:
    """Overlay a shaded ellipse with an uneven edge, like mud or a finger on the lens."""
    parameters = occluder[:, :, None, None, None].unbind(1)
    opacity, center_x, center_y, radius_x, radius_y, intensity, tint, sharpness, phase = parameters
    ripple = torch.sin(11 * x + phase) * torch.sin(9 * y + 3 * phase)
    ripple = ripple + 0.5 * torch.sin(23 * x + 19 * y + 5 * phase)
    radius = torch.hypot((x - center_x) / radius_x, (y - center_y) / radius_y)
    alpha = opacity * torch.sigmoid(2 * sharpness * (1 - radius + 0.08 * ripple))
    color = 1 + tint * (1 - torch.arange(3, device=x.device))[:, None, None]
    return pixels.lerp(intensity * (1 + 0.07 * ripple) * color, alpha)
