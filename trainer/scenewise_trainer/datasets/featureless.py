"""Support for `--featureless`, which declares classes that resemble a covered lens."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scenewise.common.formatting import format_count
from scenewise.common.sanitization import escape_unprintable
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.media.file_discovery import format_path
from scenewise.quality.low_texture import FeaturelessClasses
from scenewise_trainer.datasets.samples import SampleTable

log = logging.getLogger(__name__)

_QUANTIZATION_STEP = 0.25  # of appearance vectors, so that similar samples add no new vectors


def check_featureless_classes(featureless_classes: Sequence[str], classes: Sequence[str]) -> None:
    """Raise if one of `featureless_classes` is not in `classes`."""
    for name in featureless_classes:
        if name not in classes:
            raise ScenewiseError(
                f"No class {name!r} to declare featureless. {format_suggestion(name, classes)}"
            )


def fit_featureless(
    samples: SampleTable, featureless_classes: Sequence[str], is_selected: NDArray | bool = True
) -> FeaturelessClasses:
    """Return the distinct quantized appearance vectors of each of `featureless_classes`.

    `is_selected` is a boolean mask of the samples to use. Black and white samples are never used.
    """
    is_used = is_selected & np.array([fault in (None, "covered") for fault in samples.image_faults])
    quantized = np.rint(samples.appearance_vectors / _QUANTIZATION_STEP) * _QUANTIZATION_STEP
    vectors_by_class = {
        name: np.unique(quantized[is_used & (samples.labels == class_index)], axis=0)
        for class_index, name in enumerate(samples.classes)
        if name in featureless_classes
    }
    return FeaturelessClasses(vectors_by_class)


def warn_about_image_faults(samples: SampleTable, featureless_classes: Sequence[str]) -> None:
    """Warn about black or white samples, and covered samples outside `featureless_classes`."""
    blank_files: list[Path] = []
    covered_files_by_class: dict[str, list[Path]] = defaultdict(list)
    for file, label, fault in zip(samples.files, samples.labels, samples.image_faults, strict=True):
        if fault == "covered":
            covered_files_by_class[samples.classes[label]].append(file)
        elif fault:
            blank_files.append(file)
    if blank_files:
        log.warning(
            "The data has %s, the first in %r. The model is trained on such frames, but reports "
            "them as `blind`. Remove them.",
            format_count(len(blank_files), "black or white sample"),
            format_path(blank_files[0]),
        )
    for name, files in covered_files_by_class.items():
        if name not in featureless_classes:
            log.warning(
                "The class %r has %s without visible structure, the first in %r. The model is "
                "trained on such frames, but reports them as `blind (covered)`. If the lens was "
                "covered, remove them. If the scene really looks like this, add --featureless %s",
                name,
                format_count(len(files), "sample"),
                format_path(files[0]),
                shlex.quote(escape_unprintable(name)),
            )
