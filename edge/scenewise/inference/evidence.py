"""Out-of-distribution tests that adjust a prediction after the classifier.

A frame close to the training exemplars of its class is in-distribution. Elsewhere, only classes
that generalized to held-out groups are. A covered or sideways camera makes any frame
out-of-distribution. docs/methods.md describes the method under "Evidence".
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import truediv

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.decision.results import Prediction
from scenewise.imaging.resize import ResizedImage
from scenewise.inference.exemplars import Exemplars
from scenewise.model_format.archive import ModelFile
from scenewise.model_format.manifest import EvidenceEntry

FAULTS = ("covered", "sideways")  # the order of the fault detectors
MAX_NOVELTY = 1e6  # far out of distribution, but finite, so that JSON can hold it
# A frame that the cover detector flags is out-of-distribution. It is `covered` if these hold too:
MAX_COVERED_NOVELTY = 1.2  # from the classifier
FEATURELESS_FRACTIONS = (0.2, 0.85)  # of its patches; a uniform frame is left to `occlusion.py`
_MAX_LAPLACIAN = 6.0  # the mean magnitude in a featureless patch, in intensity levels at 64×64


@dataclass(frozen=True)
class FaultDetectors:
    """Linear scores that average 0 on clean training images, and 1 on those with the fault."""

    weights: NDArray[np.float32]  # (fault, feature)
    biases: NDArray[np.float32]

    def compute_scores(self, features: NDArray) -> NDArray[np.float32]:
        """Return one score per item of `FAULTS`, along the last axis."""
        return features @ self.weights.T + self.biases


@dataclass(frozen=True)
class Evidence:
    """The fitted parameters of the tests. Each list has one item per class."""

    classes: tuple[str, ...]
    exemplars: Exemplars
    detectors: FaultDetectors
    fault_limits: list[list[float]]  # (predicted class, fault)
    thresholds: list[float]  # as fitted, whatever the user has set since
    generalizes: list[bool]  # whether the class may be `ok` far from its exemplars

    def apply(
        self, prediction: Prediction, features: NDArray[np.float32], image: ResizedImage
    ) -> None:
        """Update the novelty, scores and image fault of `prediction` for this frame."""
        fault_scores = self.detectors.compute_scores(features).tolist()
        is_known_scene = prediction.novelty <= MAX_COVERED_NOVELTY
        compute_novelty = partial(self.exemplars.compute_novelty, features)
        covered, sideways = self.update(prediction, fault_scores, compute_novelty)
        # The detector also fires on unseen scenes, so it is not enough to report a cover.
        if covered > max(1, sideways) and is_known_scene and _is_partly_featureless(image):
            prediction.image_fault = "covered"

    def update(
        self,
        prediction: Prediction,
        fault_scores: list[float],
        compute_novelty: Callable[[int], float],
    ) -> list[float]:
        """Update the novelty and scores, and return each fault's score over its limit.

        `compute_novelty` maps a class index to the frame's novelty among that class's exemplars.
        """
        best_index = self.classes.index(prediction.best)
        if not prediction.cells:
            self._test_neighbors(prediction, best_index, compute_novelty)
        elif not any(self.generalizes):  # a grid's exemplars all have the label 0
            prediction.novelty = min(compute_novelty(0), MAX_NOVELTY)
        if prediction.image_fault:  # a featureless class may yet explain it
            return [0.0] * len(FAULTS)
        ratios = [*map(truediv, fault_scores, self.fault_limits[best_index])]
        if max(ratios) > 1:
            prediction.novelty = max(prediction.novelty, *ratios)
        return ratios

    def save(self, file: ModelFile) -> None:
        """Add the arrays and manifest entries to `file`."""
        self.exemplars.save(file)
        file.arrays["fault_weights"] = self.detectors.weights
        file.arrays["fault_biases"] = self.detectors.biases
        file.manifest.evidence = EvidenceEntry(
            fault_limits=self.fault_limits, thresholds=self.thresholds, generalizes=self.generalizes
        )

    @classmethod
    def load(cls, file: ModelFile) -> "Evidence | None":
        """Return the evidence in `file`, or None for format 3 and older."""
        if file.manifest.evidence is None:
            return None
        detectors = FaultDetectors(file.arrays["fault_weights"], file.arrays["fault_biases"])
        classes = tuple(file.manifest.classes)
        return cls(classes, Exemplars.load(file), detectors, **file.manifest.evidence)

    def _test_neighbors(
        self, prediction: Prediction, best_index: int, compute_novelty: Callable[[int], float]
    ) -> None:
        """Apply the nearest-neighbor test to the predicted class.

        If the frame is near that class's exemplars, it becomes in-distribution and its score is
        raised to the fitted threshold. If not, a class that does not generalize is rejected.
        """
        name, threshold = self.classes[best_index], self.thresholds[best_index]
        is_confident = prediction.scores[name] >= threshold
        if self.generalizes[best_index] and is_confident and prediction.novelty <= 1:
            return  # the search could change nothing
        novelty = min(compute_novelty(best_index), MAX_NOVELTY)
        if novelty <= 1 or not self.generalizes[best_index]:
            prediction.novelty = novelty
        if novelty <= 1 and not is_confident:
            scale = (1 - threshold) / (1 - prediction.scores[name])
            prediction.scores = {key: scale * value for key, value in prediction.scores.items()}
            prediction.scores[name] = threshold


def _is_partly_featureless(image: ResizedImage) -> bool:
    """Return whether some but not all of `image` lacks texture, as behind a partial cover."""
    green = cv2.resize(image[1], (64, 64), interpolation=cv2.INTER_AREA)
    patches = cv2.resize(np.abs(cv2.Laplacian(green, -1)), (16, 16), interpolation=cv2.INTER_AREA)
    lowest, highest = FEATURELESS_FRACTIONS
    return bool(lowest <= np.mean(patches < _MAX_LAPLACIAN) <= highest)
