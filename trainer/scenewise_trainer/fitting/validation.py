"""Score every sample with the split that held it out, and calibrate each split on those scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
from scipy.special import softmax

from scenewise.decision.grid import CellScores
from scenewise.decision.results import Prediction, Result
from scenewise.decision.thresholds import apply_thresholds
from scenewise_export.heads.classification import FittedHead
from scenewise_trainer.datasets.featureless import fit_featureless
from scenewise_trainer.datasets.folds import FOLD_COUNT, SPLIT_COUNT
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.fitting.calibration import Calibration, HeldOutOutputs, fit_near_limit
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.cross_validation import FittedSplit, HeadT, LabelSplit
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.thresholds import LABEL_CLASS_CRITERION, HeldOutLogits
from scenewise_trainer.mpi.stage_timer import time_stage

_PARITY_SAMPLE_COUNT, _PARITY_SAMPLES_PER_CLASS = 400, 5

_Cells = TypeVar("_Cells", CellScores, None)


@dataclass(frozen=True)
class ValidationResult(Generic[HeadT]):
    """The splits of a model, with their calibrations and their held-out predictions."""

    splits: list[FittedSplit[HeadT]]  # the last is fitted to all the data
    calibrations: list[Calibration]  # by split
    predictions: Sequence[SamplePrediction]  # empty except on the root rank
    # The last split's head inputs for some samples, on which its exported graph is checked.
    parity_inputs: list[Any]


LabelValidation = ValidationResult[FittedHead]


@time_stage("Validating")
def validate_splits(splits: list[LabelSplit], context: FittingContext) -> LabelValidation:
    """Return the calibrations and held-out predictions of a whole-image model's splits.

    Each split is calibrated without its held-out fold, so that its confidence is scored fairly too.
    """
    samples, folds, cluster = context.dataset.samples, context.folds, context.cluster
    loader = FeatureLoader(context.dataset, [split.blocks for split in splits], cluster, folds)
    outputs = HeldOutOutputs(context, (len(samples.classes),))
    for batch in loader.iter_batches(lambda fold: [fold]):
        split, rows = splits[batch.fold], batch.assemble_features(batch.fold)
        indices = batch.sample_indices
        outputs.logits[indices] = -np.inf  # for the classes that the split lacks
        outputs.logits[np.ix_(indices, split.classes)] = split.head.compute_logits(rows)
        outputs.distances[indices] = split.head.compute_distances(rows)
        for index, row in zip(indices, rows, strict=True):
            outputs.record_evidence(index, split.evidence, row, outputs.logits[index].argmax())
    outputs.allreduce()

    def calibrate_split(split_index: int) -> Calibration:
        is_used = folds.is_calibration_sample & folds.get_training_mask(split_index)
        logits, labels = outputs.logits[is_used].astype(float), samples.labels[is_used]
        held_out = HeldOutLogits(logits, labels, np.flatnonzero(is_used))
        # A class with no threshold for a new location is predicted only near its exemplars, where
        # its threshold is the target precision.
        precision = context.target_precision
        calibration = outputs.fit_calibration(is_used, held_out, LABEL_CLASS_CRITERION, precision)
        is_wrong = logits.argmax(axis=1) != labels
        near_limit = fit_near_limit(outputs.exemplar_novelties[is_used], is_wrong, precision)
        return replace(calibration, near_limit=near_limit)

    def decode_scores(index: int, calibration: Calibration) -> tuple[dict[str, float], None]:
        scores = softmax(outputs.logits[index].astype(float) / calibration.temperature)
        return dict(zip(samples.classes, scores.tolist(), strict=True)), None

    calibrations = cluster.map(calibrate_split, range(SPLIT_COUNT))
    scored = () if cluster.rank else predict_held_out(outputs, splits, calibrations, decode_scores)
    predictions = [prediction for *_, prediction in scored]
    selection = samples.select_balanced_subset(_PARITY_SAMPLE_COUNT, _PARITY_SAMPLES_PER_CLASS)
    batches = loader.iter_batches(lambda _: [SPLIT_COUNT - 1], selection=selection)
    local_inputs = [row for batch in batches for row in batch.assemble_features(SPLIT_COUNT - 1)]
    parity_inputs = [*chain(*cluster.allgather(local_inputs))]
    return ValidationResult(splits, calibrations, predictions, parity_inputs)


def predict_held_out(
    outputs: HeldOutOutputs,
    splits: Sequence[FittedSplit],
    calibrations: list[Calibration],
    decode_scores: Callable[[int, Calibration], tuple[dict[str, float], _Cells]],
) -> Iterator[tuple[int, _Cells, SamplePrediction]]:
    """Yield each scored sample's index, its cells if it has any, and its held-out prediction.

    The prediction equals what the exported model of that split would give for the image.
    `decode_scores` returns a sample's scores by class, and its cells, under a calibration.
    """
    context, samples = outputs.context, outputs.context.dataset.samples
    for fold, calibration in enumerate(calibrations[:FOLD_COUNT]):
        thresholds = calibration.resolve_thresholds(samples.classes, context.threshold_overrides)
        evidence = calibration.build_evidence(samples.classes, splits[fold].evidence)
        is_training = context.folds.get_training_mask(fold)
        featureless = fit_featureless(samples, context.featureless_classes, is_training)
        for index in np.flatnonzero(context.folds.is_scored & ~is_training).tolist():
            scores, cells = decode_scores(index, calibration)
            novelty = outputs.distances.item(index) / calibration.novelty_limit
            prediction = Prediction(scores, novelty, samples.image_faults[index], cells)
            exemplar_novelty = outputs.exemplar_novelties.item(index) / calibration.near_limit
            fault_scores = outputs.fault_scores[index].tolist()
            evidence.update(prediction, fault_scores, lambda _: exemplar_novelty)  # noqa: B023
            appearance = samples.appearance_vectors[index]
            featureless.clear_false_cover(prediction, lambda: appearance)  # noqa: B023
            result = apply_thresholds(prediction, thresholds)
            yield index, cells, _build_sample_prediction(samples, index, result)


def _build_sample_prediction(samples: SampleTable, index: int, result: Result) -> SamplePrediction:
    time_s = None if np.isnan(samples.timestamps_s[index]) else float(samples.timestamps_s[index])
    label, group = samples.classes[samples.labels[index]], int(samples.groups[index])
    topic, group_name = samples.topics[index], samples.group_names[index]
    return SamplePrediction(samples.files[index], time_s, label, group, result, topic, group_name)
