"""Reads directories of unlabelled images into one tensor."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scenewise.errors import BadFrame, ScenewiseError
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.media.file_discovery import find_media, is_video
from scenewise.media.images.reader import read_image

log = logging.getLogger(__name__)


def find_images(directory: Path) -> list[Path]:
    """Return the image files at any depth under `directory`, in a fixed order."""
    if not directory.is_dir():
        raise ScenewiseError(f"{directory} is not a directory. Name a directory of images.")
    if not (paths := [path for path in find_media(directory) if not is_video(path)]):
        raise ScenewiseError(f"{directory} has no images. Name a directory that has some.")
    return paths


def read_images(paths: Sequence[Path], size: int) -> Tensor:
    """Return uint8 RGB with shape (image, size, size, 3). Unreadable files are logged and skipped.

    Each image is resized to a square, as the board resizes a frame.
    """

    def read_resized(path: Path) -> NDArray[np.uint8] | None:
        try:
            image = resize_frame(read_image(path), View(), size)
        except BadFrame as error:
            log.warning("Skipping %s: %s", path, error)
            return None
        return np.rint(image).astype(np.uint8).transpose(1, 2, 0)

    with ThreadPoolExecutor() as executor:
        images = [image for image in executor.map(read_resized, paths) if image is not None]
    if not images:
        raise ScenewiseError(f"None of the {len(paths)} image files can be read. Replace them.")
    return torch.from_numpy(np.ascontiguousarray(images))
