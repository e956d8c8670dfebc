"""Classes that a user has declared featureless, such as calm water, which resemble a covered lens.

The classifier cannot tell the two apart: it is trained to ignore exposure and haze, and takes most
gray tape for water. So a frame must also match the appearance of one of the class's own samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import hypot, log

import numpy as np
from numpy.typing import NDArray

from scenewise.decision.results import Prediction
from scenewise.imaging.resize import ResizedImage
from scenewise.model_format.archive import ModelFile
from scenewise.quality.occlusion import PATCH_COUNT, Thumbnail, fit_shading

APPEARANCE_LENGTH = 5
# Each component is divided by its tolerance, so two images match within a distance of 1.
# Model files store vectors in these units: a change here needs new array names.
_LOG_BRIGHTNESS_TOLERANCE = 0.4
_TINT_TOLERANCE = 0.09  # of red or blue minus green, relative to the brightness
_SHADING_TOLERANCE = 0.02  # of the shading's standard deviation, relative to the brightness
_UNIFORM_DISTANCE = 2  # for an image of one exact color, which no sensor produces
_BRIGHTNESS_OFFSET = 16  # intensity levels, since ratios of dark intensities are mostly noise


def compute_appearance_vector(image: ResizedImage, thumbnail: Thumbnail) -> list[float]:
    """Return the scaled brightness, two tints, shading and uniformity of a textureless image."""
    red, green, blue = image[:, 1::4].mean(axis=(1, 2)).tolist()
    brightness = (red + green + blue) / 3 + _BRIGHTNESS_OFFSET
    linear, quadratic, _ = fit_shading(thumbnail[:PATCH_COUNT].astype(float))
    return [
        log(brightness) / _LOG_BRIGHTNESS_TOLERANCE,
        (red - green) / brightness / _TINT_TOLERANCE,
        (blue - green) / brightness / _TINT_TOLERANCE,
        hypot(linear, quadratic) / brightness / _SHADING_TOLERANCE,
        _UNIFORM_DISTANCE * float(np.ptp(thumbnail[PATCH_COUNT:]) == 0),
    ]


@dataclass(frozen=True)
class FeaturelessClasses:
    appearances: dict[str, NDArray[np.float32]]  # by class name: (sample, APPEARANCE_LENGTH)

    def clear_false_cover(
        self, prediction: Prediction, compute_appearance: Callable[[], NDArray | list[float]]
    ) -> None:
        """Remove the fault `covered` from a prediction that is really of a featureless class.

        The frame must be in-distribution, and its appearance vector, which is computed only if
        needed, must lie within a distance of 1 from a training sample of the predicted class.
        """
        is_candidate = prediction.image_fault == "covered" and prediction.novelty <= 1
        if is_candidate and prediction.best in self.appearances:
            differences = self.appearances[prediction.best] - compute_appearance()
            if (np.square(differences).sum(axis=1) <= 1).any():
                prediction.image_fault = None

    def save(self, file: ModelFile) -> None:
        """Add the class names and their appearance vectors to `file`."""
        file.manifest.featureless = list(self.appearances)
        for index, vectors in enumerate(self.appearances.values()):
            file.arrays[f"looks{index}"] = vectors

    @classmethod
    def load(cls, file: ModelFile) -> "FeaturelessClasses":
        """Return the featureless classes of `file`, which may be none."""
        names = file.manifest.featureless or []
        return cls({name: file.arrays[f"looks{index}"] for index, name in enumerate(names)})
