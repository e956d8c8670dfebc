"""Detects lossy copies and neighboring frames of training samples, by a model's signatures."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from scenewise.imaging.resize import ResizedImage
from scenewise.model_format.archive import ModelFile
from scenewise.quality.low_texture import compute_appearance_vector
from scenewise.quality.occlusion import detect_image_fault
from scenewise_trainer.datasets.samples import SampleTable, subsample_evenly
from scenewise_trainer.datasets.suggestion_names import parse_recording_id
from scenewise_trainer.grouping.covariance_descriptor import SIGNATURE_LENGTH
from scenewise_trainer.grouping.near_duplicates import MIN_SEQUENCE_LENGTH, SAME_VIEW_DISTANCE

SAMPLES_ARRAY, MEAN_ARRAY = "trained_samples", "trained_mean"
_LEGACY_ARRAY = "trained_views"  # of older models: float16 signatures of video frames
MAX_SAMPLE_COUNT = 4096  # at about 250 bytes each, once compressed
_QUANTIZATION_STEP = 1 / 32
# The amount that quantization adds to a squared distance.
_QUANTIZATION_VARIANCE = SIGNATURE_LENGTH * _QUANTIZATION_STEP**2 / 12
_VIEW_DISTANCE = SAME_VIEW_DISTANCE - 0.02  # minus twice the standard error of quantization
# The samples of a trimmed video fall between the original's, and their median distance was up to
# 0.53 on three videos. Twelve separate dash-camera clips were at least 0.61 apart.
_SEQUENCE_DISTANCE = 0.57
# Lossy compression moves a small image's signature as far as unrelated images lie apart, but it
# preserves the mean brightness, the two tints and the shading: the start of the appearance vector.
_COPY_DISTANCE = 0.8
_APPEARANCE_TOLERANCES = np.array([0.015, 0.1, 0.1, 0.15])
_APPEARANCE_SIZE = len(_APPEARANCE_TOLERANCES)
# In model files, `look` is the appearance, and `is_footage` marks a frame of a sequence.
_ROW_DTYPE = np.dtype(
    [("signature", "i1", SIGNATURE_LENGTH), ("look", "<f4", _APPEARANCE_SIZE), ("is_footage", "?")]
)


class Match(IntEnum):
    """How closely an image matches the training data."""

    NONE = 0
    SIMILAR = 1  # to a training sequence; it counts only if most of its video or group matches too
    DUPLICATE = 2  # a lossy copy of a training sample, or the same view


def is_mostly_matched(matches: Sequence[Match]) -> bool:
    """Return whether more than half of `matches` are SIMILAR or DUPLICATE."""
    return 2 * matches.count(Match.NONE) < len(matches)


def build_signature_arrays(samples: SampleTable) -> dict[str, NDArray]:
    """Return the model file's arrays of quantized signatures.

    They hold at most MAX_SAMPLE_COUNT evenly spaced samples that have no image fault.
    """
    indices = subsample_evenly(np.flatnonzero(~samples.has_image_fault), MAX_SAMPLE_COUNT)
    if not len(indices):
        return {}
    is_in_sequence = ~np.isnan(samples.timestamps_s)
    is_in_sequence |= [bool(parse_recording_id(file)) for file in samples.files]
    is_in_sequence |= np.bincount(samples.groups)[samples.groups] >= MIN_SEQUENCE_LENGTH
    signatures = samples.signatures[indices]
    mean = signatures.mean(axis=0, dtype=np.float32)
    rows = np.empty(len(indices), _ROW_DTYPE)
    rows["signature"] = np.round((signatures - mean) / _QUANTIZATION_STEP).clip(-128, 127)
    rows["look"] = samples.appearance_vectors[indices, :_APPEARANCE_SIZE]
    rows["is_footage"] = is_in_sequence[indices]
    return {SAMPLES_ARRAY: rows, MEAN_ARRAY: mean}


class SignatureIndex:
    """Searches the signatures of the training samples in a model file."""

    def __init__(self, model_file: ModelFile) -> None:
        arrays = model_file.arrays
        if (rows := arrays.get(SAMPLES_ARRAY)) is not None:
            residuals = rows["signature"] * np.float32(_QUANTIZATION_STEP)
            self._signatures, bias = residuals + arrays[MEAN_ARRAY], _QUANTIZATION_VARIANCE
            self._appearances, self._is_in_sequence = rows["look"], rows["is_footage"]
        else:
            signatures = arrays.get(_LEGACY_ARRAY, np.empty((0, SIGNATURE_LENGTH)))
            self._signatures, bias = signatures.astype(np.float32), 0
            self._appearances = np.full((len(signatures), _APPEARANCE_SIZE), np.inf)
            self._is_in_sequence = np.ones(len(signatures), bool)
        self._squared_norms = np.square(self._signatures).sum(axis=1) - bias

    def find_match(self, signature: NDArray, image: ResizedImage) -> Match:
        """Return the closest match of a frame. Both arguments must be in the model's own view."""
        query = signature.astype(np.float32)
        squared_distances = self._squared_norms - 2 * (self._signatures @ query) + query @ query
        _, thumbnail = detect_image_fault(image)
        appearance = compute_appearance_vector(image, thumbnail)[:_APPEARANCE_SIZE]
        deviations = (self._appearances - appearance) / _APPEARANCE_TOLERANCES
        limits = np.where(np.linalg.norm(deviations, axis=1) < 1, _COPY_DISTANCE, _VIEW_DISTANCE)
        if (squared_distances < limits**2).any():
            return Match.DUPLICATE
        is_similar = (squared_distances[self._is_in_sequence] < _SEQUENCE_DISTANCE**2).any()
        return Match.SIMILAR if is_similar else Match.NONE
