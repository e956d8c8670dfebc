"""Converts segmentation masks to the class of each cell of a grid."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.errors import ScenewiseError
from scenewise.imaging.view import View
from scenewise.media.file_discovery import format_path
from scenewise_trainer.datasets.legend import Legend
from scenewise_trainer.datasets.mask_decoder import decode_mask

NO_CLASS = -1  # marks a cell that no class covers by more than half


class Mask(NamedTuple):
    class_map: NDArray[np.uint8]  # (height, width): the class index plus 1, or 0 where unlabelled
    unknown_value_counts: Counter[str]  # pixels of the 20 most common values not in the legend


@dataclass(frozen=True)
class MaskReader:
    """Reads the masks of a grid model with one legend, grid shape and view."""

    legend: Legend
    classes: tuple[str, ...]  # the legend's other labels count as unlabelled
    grid_shape: tuple[int, int]  # rows and columns
    view: View

    def read(self, path: Path) -> Mask:
        """Return the mask at `path`, at its own resolution and without the view applied."""
        value_indices, keys_by_value = decode_mask(path, self.legend)
        pixel_counts = np.bincount(value_indices.ravel(), minlength=len(keys_by_value)).tolist()
        class_numbers = {name: index + 1 for index, name in enumerate(self.classes)}
        lookup_table, unknown_counts = [], Counter[str]()
        for keys, pixel_count in zip(keys_by_value, pixel_counts, strict=True):
            label = next((self.legend[key] for key in keys if key in self.legend), "")
            lookup_table.append(class_numbers.get(label, 0))
            if keys and pixel_count and not label:
                unknown_counts[keys[0]] += pixel_count
        class_map = np.array(lookup_table, np.uint8)[value_indices]
        return Mask(class_map, Counter(dict(unknown_counts.most_common(20))))

    def apply_view(self, class_map: NDArray) -> NDArray[np.uint8]:
        """Return `class_map` rotated and cropped to the view's region, at least 1 × 1 pixels."""
        class_map = np.rot90(class_map, -self.view.rotate // 90)
        left, top, right, bottom = np.multiply(self.view.region, class_map.shape[::-1] * 2)
        rows = slice(int(top), max(round(bottom), int(top) + 1))
        columns = slice(int(left), max(round(right), int(left) + 1))
        return np.ascontiguousarray(class_map[rows, columns])

    def compute_cell_classes(self, class_map: NDArray) -> NDArray[np.int16]:
        """Return the index of the class that covers more than half of each cell, or NO_CLASS.

        `class_map` already has the view applied. The result has shape `grid_shape`.
        """
        cells = np.full(self.grid_shape, NO_CLASS, np.int16)
        for class_index in np.flatnonzero(np.bincount(class_map.ravel())[1:]).tolist():
            indicator = (class_map == class_index + 1).astype(np.float32)
            fractions = cv2.resize(indicator, self.grid_shape[::-1], interpolation=cv2.INTER_AREA)
            cells[fractions > 0.5 + 1e-5] = class_index
        return cells

    def read_ground_truth(self, path: Path, width: int, height: int) -> NDArray[np.int16]:
        """Return the cell classes of the mask at `path`, whose upright image has the given size."""
        class_map = self.read(path).class_map
        check_mask_aspect_ratio(path, class_map, width, height)
        return self.compute_cell_classes(self.apply_view(class_map))


def check_mask_aspect_ratio(path: Path, mask: NDArray, width: int, height: int) -> None:
    """Raise unless `mask` has the aspect ratio of its `width` × `height` image, within rounding."""
    rows, columns = mask.shape
    if abs(rows * width - columns * height) <= max(width, height, rows, columns):
        return
    remedy = "Export it again at the image's size, or correct that line of the CSV."
    if abs(columns * width - rows * height) <= max(width, height):  # its transpose would match
        remedy = "It may have been drawn without the image's EXIF orientation: rotate it upright."
    raise ScenewiseError(
        f"The mask {format_path(path)} is {columns}×{rows}, but its image is {width}×{height}. "
        + remedy
    )
