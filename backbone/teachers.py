"""The two teacher networks, and their features for a batch of views."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Dinov2Model, SiglipVisionModel
from transformers import logging as transformers_logging

from backbone.architecture import TOKEN_GRID_SIZE
from scenewise.errors import ScenewiseError
from scenewise_export.backbones.weights import IMAGENET_MEAN, IMAGENET_STD

DINOV2, SIGLIP = "facebook/dinov2-base", "google/siglip2-base-patch16-224"
TEACHER_INPUT_SIZE = 224  # pixels
_DINOV2_INPUT_SIZE = 196


class TeacherFeatures(NamedTuple):
    # DINOv2's class token, its mean patch token, and SigLIP 2's unit embedding: (view, channel).
    embeddings: tuple[Tensor, Tensor, Tensor]
    tokens: Tensor  # DINOv2's patch tokens: (view, TOKEN_GRID_SIZE, TOKEN_GRID_SIZE, channel)


class Teachers:
    """Both teachers. `dinov2` and `siglip` are Hugging Face hub names or local directories."""

    def __init__(self, dinov2: str, siglip: str, device: torch.device) -> None:
        self._dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        for name in (dinov2, siglip):
            if name.startswith(("/", ".")) and not Path(name).is_dir():
                raise ScenewiseError(f"The teacher's directory {name} does not exist. Check it.")
        transformers_logging.set_verbosity_error()  # or it lists SigLIP 2's unused text tower
        try:
            self._dinov2 = Dinov2Model.from_pretrained(dinov2, dtype=self._dtype).to(device)
            self._siglip = SiglipVisionModel.from_pretrained(siglip, dtype=self._dtype).to(device)
        except OSError as error:
            raise ScenewiseError(
                f"Cannot load the teachers {dinov2} and {siglip}: {error} "
                "Without internet, give their directories as --dinov2 and --siglip."
            ) from None
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]
            for values in (IMAGENET_MEAN, IMAGENET_STD)
        )

    @torch.no_grad()
    def compute_features(self, pixels: Tensor) -> TeacherFeatures:
        """Return both teachers' features of RGB `pixels` (view, 3, 224, 224), from 0 to 255."""
        resized = functional.interpolate(pixels, _DINOV2_INPUT_SIZE, mode="bilinear")
        normalized = ((resized - self._mean) / self._std).to(self._dtype)
        tokens = self._dinov2(normalized).last_hidden_state.float()
        semantic = self._siglip((pixels / 127.5 - 1).to(self._dtype)).pooler_output.float()
        size = _DINOV2_INPUT_SIZE // self._dinov2.config.patch_size
        maps = tokens[:, 1:].unflatten(1, (size, size)).permute(0, 3, 1, 2)
        return TeacherFeatures(
            (tokens[:, 0], tokens[:, 1:].mean(1), functional.normalize(semantic)),
            functional.adaptive_avg_pool2d(maps, TOKEN_GRID_SIZE).permute(0, 2, 3, 1),
        )
