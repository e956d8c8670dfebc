"""Fit each split's exemplars and fault detectors, on bounded subsets of its training folds."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge

from scenewise.inference.evidence import FAULTS, FaultDetectors
from scenewise.inference.exemplars import Exemplars, embed_features
from scenewise_trainer.datasets.folds import SPLIT_COUNT
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.lda import compute_variance_floor
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.recipe import Recipe

MAX_EXEMPLARS, MAX_DIMENSIONS = 640, 256  # inference may have to search them all for a frame
MAX_CANDIDATES = 8192  # samples among which the exemplars are chosen
# A radius is a root-mean-square distance, in standard deviations of the augmented features.
LABEL_RADIUS, DISTANCE_RATIO = 0.84, 2 / 3  # the ratio test is Lowe's (2004)
GRID_RADIUS = 0.6  # a grid's frame has no single class, so it gets no ratio test
_LEVELS_PER_DEVIATION = 24  # for a feature of weight 1; int8 then holds five standard deviations

DETECTOR_SAMPLE_COUNT = 700
_AUGMENTATION_STRIDE = 3  # each of those samples contributes every third augmented variant
NEGATIVE_WEIGHT, RIDGE_PENALTY = 0.2, 0.3  # the clean rows weigh 1 − NEGATIVE_WEIGHT
_MIN_SAMPLES_PER_CLASS = 5


@dataclass(frozen=True)
class FittedEvidence:
    """The fitted parts of an `Evidence`, before calibration."""

    exemplars: Exemplars
    detectors: FaultDetectors


@time_stage("Fitting the evidence")
def fit_evidence(
    loader: FeatureLoader, recipes: list[Recipe], exemplar_labels: NDArray, radius: float
) -> list[FittedEvidence]:
    """Return each split's exemplars and fault detectors.

    `recipes` has each split's tuned recipe, and `exemplar_labels` each sample's label in the
    nearest-neighbor test. A frame within `radius` of an exemplar counts as near it.
    """
    samples, augment = loader.dataset.samples, loader.dataset.recipe.augment
    stride = math.ceil(sum(loader.block_sizes) / MAX_DIMENSIONS)
    is_candidate = samples.select_balanced_subset(MAX_CANDIDATES, _MIN_SAMPLES_PER_CLASS)
    candidate_tables = loader.gather_training_rows(is_candidate, stride=stride)

    sample_indices, variants = np.indices((len(samples), augment.variant_count))
    faults = variants - 1 - augment.copies  # an index into FAULTS, or negative for a clean variant
    is_on_stride = (sample_indices + variants) % _AUGMENTATION_STRIDE == 0
    is_sampled = samples.select_balanced_subset(DETECTOR_SAMPLE_COUNT, _MIN_SAMPLES_PER_CLASS)
    selection = ((variants == 0) | (faults >= 0) | is_on_stride) & is_sampled[:, None]
    detector_tables = loader.gather_training_rows(selection)
    # The large network runs only on the original image, so its features cannot show a fault.
    shows_faults = [name != "large_network" for name in loader.dataset.extractor.blocks]
    is_detector_input = np.repeat(shows_faults, loader.block_sizes)

    def fit_split(index: int) -> FittedEvidence:
        rows = detector_tables.pop(index).features
        row_faults = faults[selection & (loader.sample_folds != index)[:, None]]
        detectors = _fit_fault_detectors(rows, row_faults, is_detector_input)
        weights, _ = loader.compute_weights(recipes[index], index)
        clean_rows = rows[row_faults < 0][:, ::stride]
        exemplars = _create_exemplars(clean_rows, weights[::stride], stride, radius)
        candidates, candidate_rows = candidate_tables.pop(index)
        exemplars = add_exemplars(exemplars, candidate_rows, exemplar_labels[candidates])
        return FittedEvidence(exemplars, detectors)

    return loader.cluster.map(fit_split, range(SPLIT_COUNT))


def fit_detector(clean_rows: NDArray, negative_rows: NDArray) -> NDArray:
    """Return the coefficients of a regularized Fisher discriminant, followed by its bias.

    Its mean output is 0 on `clean_rows` and 1 on `negative_rows`, which are (row, feature). It is
    zero everywhere if no feature separates the two.
    """
    if not (clean_rows.size and negative_rows.size):
        return np.zeros(clean_rows.shape[1] + 1)
    offsets, scales = _compute_column_scaling(clean_rows)
    rows = (np.vstack([clean_rows, negative_rows]) - offsets) * scales
    counts = [len(clean_rows), len(negative_rows)]
    row_weights = np.repeat(np.divide([1 - NEGATIVE_WEIGHT, NEGATIVE_WEIGHT], counts), counts)
    ridge = Ridge(RIDGE_PENALTY, solver="cholesky", copy_X=False)
    coefficients = ridge.fit(rows, np.repeat([0, 1], counts), row_weights).coef_ * scales
    coefficients /= max(coefficients @ (negative_rows.mean(axis=0) - offsets), 1e-9)
    return np.append(coefficients, -coefficients @ offsets)


def select_farthest_points(points: NDArray, labels: NDArray, count: int) -> NDArray[np.int64]:
    """Return the indices of at most `count` points that cover the rest (Gonzalez, 1985).

    `points` is int8, with shape (point, dimension). The first point of every label is selected.
    """
    if len(points) <= count:
        return np.arange(len(points))
    points = points.astype(np.float32)  # every product and sum of int8 values is exact in it
    norms, distances = (points**2).sum(axis=1), np.full(len(points), np.inf)
    selected = np.unique(labels, return_index=True)[1].tolist()
    for position in range(count):
        if position == len(selected):
            selected.append(int(distances.argmax()))
        index = selected[position]
        distances = np.minimum(distances, norms - 2 * (points @ points[index]) + norms[index])
    return np.unique(selected)


def add_exemplars(exemplars: Exemplars, rows: NDArray, labels: NDArray) -> Exemplars:
    """Return `exemplars` with `rows` added, and then thinned to at most MAX_EXEMPLARS.

    `rows` has shape (row, feature), and holds every `exemplars.stride`-th feature.
    """
    embedded = [embed_features(row, 1, exemplars.offsets, exemplars.scales) for row in rows]
    points = np.vstack([exemplars.points, *np.rint(embedded).astype(np.int8)])
    labels = np.append(exemplars.labels, labels).astype(np.int16)
    selected = select_farthest_points(points, labels, MAX_EXEMPLARS)
    return replace(exemplars, points=points[selected], labels=labels[selected])


def _fit_fault_detectors(rows: NDArray, row_faults: NDArray, is_input: NDArray) -> FaultDetectors:
    """Return a detector for each of FAULTS, which reads only the features that `is_input` marks.

    `row_faults` has each row's index into FAULTS, and is negative for a clean row.
    """
    detectors = np.zeros((len(FAULTS), rows.shape[1] + 1), np.float32)
    clean_rows = rows[row_faults < 0][:, is_input]
    for fault, detector in enumerate(detectors):
        negative_rows = rows[row_faults == fault][:, is_input]
        detector[np.append(is_input, True)] = fit_detector(clean_rows, negative_rows)
    return FaultDetectors(detectors[:, :-1].copy(), detectors[:, -1].copy())


def _create_exemplars(rows: NDArray, weights: NDArray, stride: int, radius: float) -> Exemplars:
    """Return the int8 embedding and its distance limits, with no exemplar yet.

    `rows` are clean training rows. They and the feature `weights` hold every `stride`-th feature.
    """
    offsets, scales = _compute_column_scaling(rows)
    levels = _LEVELS_PER_DEVIATION * weights / weights.max()
    embedded_radius = round(radius * float(np.linalg.norm(levels)), 2)
    points, labels = np.empty((0, len(offsets)), np.int8), np.empty(0, np.int16)
    scales = (scales * levels).astype(np.float32)
    return Exemplars(offsets, scales, points, labels, stride, embedded_radius, DISTANCE_RATIO)


def _compute_column_scaling(rows: NDArray) -> tuple[NDArray, NDArray]:
    """Return each column's mean, and the reciprocal of its floored standard deviation."""
    variances = rows.var(axis=0)
    return rows.mean(axis=0), 1 / np.sqrt(variances + compute_variance_floor(variances, 0.1))
