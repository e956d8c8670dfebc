"""The nearest-neighbour test: whether a frame is close to training images of one class only."""

from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import INT, input_array, kernel
from scenewise.model_format.archive import ModelFile
from scenewise.model_format.manifest import ExemplarsEntry

MAX_COORDINATE = 127  # so that exemplars fit int8
_ARRAYS = ("offsets", "scales", "points", "labels")


@dataclass(frozen=True)
class Exemplars:
    """Training images as int8 points, in the space that `embed_features` maps features to."""

    offsets: NDArray[np.float32]  # (dimension,)
    scales: NDArray[np.float32]
    points: NDArray[np.int8]  # (exemplar, dimension)
    labels: NDArray[np.int16]  # class indices
    stride: int  # the dimensions are features[::stride]
    radius: float  # the largest distance to the nearest exemplar of the predicted class
    ratio: float  # the largest ratio of that distance to the nearest one of another class

    def compute_novelty(self, features: NDArray[np.float32], label: int) -> float:
        """Return the distance to the class `label`, divided by its limit. Up to 1 is near."""
        point = embed_features(features, self.stride, self.offsets, self.scales)
        same_class, other_class = _find_nearest(point, self.points, self.labels, label)
        # 1 is added so that equal exemplars of two classes do not divide by zero.
        return sqrt(same_class + 1) / min(self.radius, self.ratio * sqrt(other_class + 1))

    def save(self, file: ModelFile) -> None:
        """Add the arrays and the manifest entry to `file`."""
        file.arrays |= {f"exemplar_{name}": getattr(self, name) for name in _ARRAYS}
        entry = ExemplarsEntry(stride=self.stride, radius=self.radius, ratio=self.ratio)
        file.manifest.exemplars = entry

    @classmethod
    def load(cls, file: ModelFile) -> "Exemplars":
        """Return the exemplars in `file`. Raise KeyError if it has none."""
        if file.manifest.exemplars is None:
            raise KeyError("exemplars")
        offsets, scales, points, labels = (file.arrays[f"exemplar_{name}"] for name in _ARRAYS)
        return cls(offsets, scales, points, labels, **file.manifest.exemplars)


@kernel((input_array("float32", 1), INT, input_array("float32", 1), input_array("float32", 1)))
def embed_features(features: NDArray, stride: int, offsets: NDArray, scales: NDArray) -> NDArray:
    """Return (features[::stride] − offsets) × scales, clipped to ±MAX_COORDINATE."""
    point = np.empty(len(offsets), np.float32)
    for index in range(len(point)):
        coordinate = (features[index * stride] - offsets[index]) * scales[index]
        point[index] = min(max(coordinate, -MAX_COORDINATE), MAX_COORDINATE)
    return point


@kernel((input_array("float32", 1), input_array("int8", 2), input_array("int16", 1), INT))
def _find_nearest(
    point: NDArray, points: NDArray, labels: NDArray, label: int
) -> tuple[float, float]:
    """Return the least squared distance to an exemplar of `label`, and to one of another class."""
    same_class = other_class = np.float32(1e30)
    for index in range(len(points)):
        total = np.float32(0)
        for dimension in range(len(point)):
            difference = point[dimension] - np.float32(points[index, dimension])
            total += difference * difference
        if labels[index] == label:
            same_class = min(same_class, total)
        else:
            other_class = min(other_class, total)
    return float(same_class), float(other_class)
