"""Random augmentation of training images, which imitates the conditions of a vehicle's camera."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from scenewise_trainer.augmentation import corruptions
from scenewise_trainer.augmentation.corruptions import Pixels, add_gaussian_noise, warp_affine
from scenewise_trainer.recipe import AugmentationKind, AugmentationSettings

AUGMENTATION_SIZE = 256  # a fixed image size gives a blur the same effect for every camera


@dataclass(frozen=True)
class MaskedImage:
    """An image and its optional mask. Geometric transforms apply to both."""

    pixels: Pixels
    mask: NDArray | None = None

    def warp(self, degrees: float, **options: Any) -> "MaskedImage":
        """Return the image and mask after `warp_affine` with these arguments."""
        mask = self.mask
        if mask is not None:
            mask = warp_affine(mask, degrees, interpolation=cv2.INTER_NEAREST, **options)
        return MaskedImage(warp_affine(self.pixels, degrees, **options), mask)

    def mirror(self) -> "MaskedImage":
        """Return the image and mask flipped horizontally."""
        mask = None if self.mask is None else cv2.flip(self.mask, 1)
        return MaskedImage(cv2.flip(self.pixels, 1), mask)

    def corrupt(self, corruption: Callable[..., Pixels], *arguments: object) -> "MaskedImage":
        """Return `corruption(pixels, *arguments)` with the unchanged mask."""
        return MaskedImage(corruption(self.pixels, *arguments), self.mask)


def _apply_random_roll(image: MaskedImage, rng: Generator) -> MaskedImage:
    border = rng.choice([cv2.BORDER_REFLECT, cv2.BORDER_REFLECT, cv2.BORDER_CONSTANT])
    return image.warp(rng.choice([-1, 1]) * rng.uniform(6, 22), border=int(border))


def _apply_random_crop(image: MaskedImage, rng: Generator) -> MaskedImage:
    zoom = rng.uniform(1, 1.5, 2)  # x and y differ, which also changes the aspect ratio
    shift = (zoom - 1) * rng.uniform(-0.5, 0.5, 2)
    # Within one pixel of the edge, replication equals reflection, and it is five times as fast.
    return image.warp(0, zoom=tuple(zoom), shift=tuple(shift), border=cv2.BORDER_REPLICATE)


def _apply_random_exposure(image: MaskedImage, rng: Generator) -> MaskedImage:
    white_balance = rng.uniform(0.85, 1.15, 3)
    brightness = np.exp(rng.uniform(np.log(0.25), np.log(1.4)))
    return image.corrupt(corruptions.apply_gain, white_balance * brightness)


def _apply_random_haze(image: MaskedImage, rng: Generator) -> MaskedImage:
    """Return a random crop of `image`, with haze and JPEG artifacts."""
    image = _apply_random_crop(image, rng)
    image = image.corrupt(corruptions.add_haze, rng.uniform(0.1, 0.6), rng.uniform(150, 250))
    return image.corrupt(corruptions.compress_jpeg, int(rng.integers(20, 90)))


_TRANSFORMS: dict[AugmentationKind, Callable[[MaskedImage, Generator], MaskedImage]] = {
    "crop": _apply_random_crop,
    "roll": _apply_random_roll,
    "noise": lambda image, rng: image.corrupt(add_gaussian_noise, rng.uniform(8, 35), rng),
    "blur": lambda image, rng: image.corrupt(corruptions.apply_blur, rng.uniform(0.8, 2.6)),
    "exposure": _apply_random_exposure,
    "specks": lambda image, rng: _apply_random_roll(image, rng).corrupt(
        corruptions.add_salt_and_pepper, rng.uniform(0, 0.14), rng
    ),
    "haze": _apply_random_haze,
    "mirror": lambda image, _: image.mirror(),
}


def generate_augmented_samples(
    original: MaskedImage, settings: AugmentationSettings, rng: Generator
) -> Iterator[MaskedImage]:
    """Yield `settings.copies` augmented samples of a square image of AUGMENTATION_SIZE pixels."""
    for kind in settings.kind_sequence:
        image = original.warp(rng.uniform(0, 360)) if settings.any_heading else original
        yield _TRANSFORMS[kind](image, rng)
