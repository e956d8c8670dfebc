"""Score every image's cells with the split that held it out, and calibrate each split on them."""

from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from scenewise.decision.grid import NEVER_LABELLED, CellScores
from scenewise.features.plan import FeaturePlan
from scenewise.imaging.view import Region
from scenewise_export.heads.grid import FittedGridHead, compute_cover_damping
from scenewise_trainer.datasets.folds import SPLIT_COUNT, get_splits_trained_on
from scenewise_trainer.datasets.masks import NO_CLASS
from scenewise_trainer.datasets.samples import subsample_evenly
from scenewise_trainer.evaluation.cells import build_grid_prediction
from scenewise_trainer.extraction.extractor import GROUND_TRUTH_KEY
from scenewise_trainer.fitting.calibration import MIN_FAULT_LIMIT, Calibration, HeldOutOutputs
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.thresholds import CELL_CLASS_CRITERION, HeldOutLogits, fit_confidence
from scenewise_trainer.fitting.validation import ValidationResult, predict_held_out
from scenewise_trainer.grid.cell_features import build_head_inputs
from scenewise_trainer.grid.fitting import GridSplit
from scenewise_trainer.mpi.stage_timer import time_stage

CELL_FALSE_ALARM_RATE = 0.007  # the fraction of clean held-out cells that may count as covered
_CALIBRATION_CELL_COUNT = 50_000
_RECALIBRATION_FRAME_COUNT = 48
_PARITY_FRAME_COUNT = 8


@time_stage("Validating")
def validate_grid_splits(
    splits: list[GridSplit], context: FittingContext, cell_labels: NDArray, region: Region
) -> ValidationResult[FittedGridHead]:
    """Return the calibrations and held-out predictions of a grid model's splits.

    `cell_labels` is the ground truth as (sample, row, column), and `region` is the part of the
    frame that the grid covers. The target precision applies to the cells that get a label.
    """
    dataset, folds, cluster = context.dataset, context.folds, context.cluster
    plans = [FeaturePlan(dataset.extractor, split.fitted_parameters) for split in splits]
    classes = dataset.samples.classes
    outputs = HeldOutOutputs(context, (cell_labels[0].size, len(classes)))
    cover_scores, parity_inputs = np.zeros(outputs.logits.shape[:2], np.float32), []
    for index, _, descriptors in dataset.iter_rows():
        split = splits[fold := folds.sample_folds[index]]
        inputs = build_head_inputs(dataset, plans[fold], descriptors)
        outputs.logits[index], cover_scores[index] = split.head.score_cells(inputs)
        outputs.distances[index] = split.head.compute_distance(inputs)
        outputs.record_evidence(index, split.evidence, inputs[0], label=0)
        if index < _PARITY_FRAME_COUNT:
            parity_inputs.append(build_head_inputs(dataset, plans[-1], descriptors))
    outputs.allreduce()
    cluster.allreduce_sum(cover_scores)

    def calibrate_split(split_index: int) -> Calibration:
        is_used = folds.get_training_mask(split_index)
        cells = _sample_cell_logits(outputs.logits, cell_labels, is_used)
        calibration = outputs.fit_calibration(is_used, cells, CELL_CLASS_CRITERION, NEVER_LABELLED)
        cover_limit = float(np.quantile(cover_scores[is_used], 1 - CELL_FALSE_ALARM_RATE))
        return replace(calibration, cell_cover_limit=round(max(cover_limit, MIN_FAULT_LIMIT), 3))

    def decode_scores(index: int, calibration: Calibration) -> tuple[dict[str, float], CellScores]:
        damping = compute_cover_damping(cover_scores[index], calibration.cell_cover_limit)
        scores = softmax(outputs.logits[index] / (calibration.temperature * damping), axis=1)
        cells = CellScores(classes, scores.reshape(*cell_labels[0].shape, -1), region)
        return cells.compute_cover(), cells

    calibrations = cluster.map(calibrate_split, range(SPLIT_COUNT))
    calibrations = _recalibrate_unsupported(calibrations, splits, context)
    scored = () if cluster.rank else predict_held_out(outputs, splits, calibrations, decode_scores)
    predictions = [
        build_grid_prediction(frame_prediction, cell_labels[index], cells)
        for index, cells, frame_prediction in scored
    ]
    parity_inputs = [*chain(*cluster.allgather(parity_inputs))]
    return ValidationResult(splits, calibrations, predictions, parity_inputs)


def _recalibrate_unsupported(
    calibrations: list[Calibration], splits: list[GridSplit], context: FittingContext
) -> list[Calibration]:
    """Refit the temperature and thresholds of the splits with no threshold for a new location.

    Such a split labels only frames near its training images. So it is calibrated on augmented
    variants of those images, which simulate such frames.
    """
    is_supported = [bool(fitted.new_location_thresholds.group_count) for fitted in calibrations]
    if all(is_supported):
        return calibrations
    dataset, folds, cluster = context.dataset, context.folds, context.cluster
    samples, variant_count = dataset.samples, 1 + dataset.recipe.augment.copies
    sample_indices = subsample_evenly(np.arange(len(samples)), _RECALIBRATION_FRAME_COUNT)
    frames = np.arange(len(sample_indices))
    selection = np.zeros((len(samples), variant_count), bool)
    selection[sample_indices, frames % variant_count] = True
    labels = np.zeros((len(frames), dataset.blank_descriptors[GROUND_TRUTH_KEY].size), np.int16)
    logits = np.zeros((SPLIT_COUNT, *labels.shape, len(samples.classes)), np.float32)
    plans = [FeaturePlan(dataset.extractor, split.fitted_parameters) for split in splits]
    for sample, _, descriptors in dataset.iter_rows(selection=selection):
        frame = np.searchsorted(sample_indices, sample)
        labels[frame] = descriptors[GROUND_TRUTH_KEY].ravel()
        for index in get_splits_trained_on(folds.sample_folds[sample]):
            if not is_supported[index]:
                inputs = build_head_inputs(dataset, plans[index], descriptors)
                logits[index, frame], _ = splits[index].head.score_cells(inputs)
    cluster.allreduce_sum(logits, labels)

    def recalibrate_split(index: int) -> Calibration:
        if is_supported[index]:
            return calibrations[index]
        is_used = folds.get_training_mask(index)[sample_indices]
        cells = _sample_cell_logits(logits[index], labels, is_used)
        temperature, thresholds = fit_confidence(  # each frame counts as a group
            cells, frames, is_used, context.target_precision, CELL_CLASS_CRITERION
        )
        by_class = thresholds.fill_unsupported(NEVER_LABELLED)
        return replace(calibrations[index], temperature=temperature, thresholds=by_class)

    return cluster.map(recalibrate_split, range(SPLIT_COUNT))


def _sample_cell_logits(logits: NDArray, cell_labels: NDArray, is_used: NDArray) -> HeldOutLogits:
    """Return a bounded sample of the `is_used` frames' cells whose class the classifier has.

    `logits` has shape (frame, cell, class).
    """
    labels = cell_labels.reshape(len(cell_labels), -1)
    is_known_class = np.isfinite(np.take_along_axis(logits, labels[:, :, None], axis=2)[:, :, 0])
    indices = np.argwhere(is_used[:, None] & is_known_class & (labels != NO_CLASS))
    frames, cells = np.random.default_rng(0).permutation(indices)[:_CALIBRATION_CELL_COUNT].T
    return HeldOutLogits(logits[frames, cells].astype(float), labels[frames, cells], frames)
