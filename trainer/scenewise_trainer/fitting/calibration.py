"""Fit a temperature, confidence thresholds, and novelty and fault limits to held-out outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from scenewise.inference.evidence import FAULTS, Evidence
from scenewise.inference.model import override_thresholds
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.evidence import FittedEvidence
from scenewise_trainer.fitting.thresholds import (
    Criterion,
    HeldOutLogits,
    Thresholds,
    fit_confidence,
)

IN_DISTRIBUTION_FRACTION = 0.99  # of held-out samples lie within the novelty limit
# For each of `evidence.FAULTS`, the fraction of clean held-out samples that may exceed its limit:
FALSE_ALARM_RATES = (0.008, 0.004)
CLASS_FALSE_ALARM_RATE = 0.05  # so that a class that resembles a fault, such as night, is labelled
MIN_FAULT_LIMIT = 0.3  # clean samples average 0, and the synthetic negatives 1
MIN_NEAR_LIMIT = 0.6  # so that a model still labels the frames between its training frames


@dataclass(frozen=True)
class Calibration:
    """The values that turn one split's raw outputs into scores, novelty and labels."""

    temperature: float
    novelty_limit: float
    fault_limits: list[list[float]]  # (class, fault)
    thresholds: list[float]  # by class
    new_location_thresholds: Thresholds
    near_limit: float = 1.0  # multiplies the limits of the nearest-neighbor test
    cell_cover_limit: float = np.inf  # a grid cell with a higher cover score gets no label

    def resolve_thresholds(
        self, classes: Sequence[str], overrides: Mapping[str, float]
    ) -> dict[str, float]:
        """Return each class's threshold by name: its override, or else the fitted one."""
        return override_thresholds(dict(zip(classes, self.thresholds, strict=True)), overrides)

    def build_evidence(self, classes: tuple[str, ...], fitted: FittedEvidence) -> Evidence:
        """Return the `Evidence` that inference uses, from its `fitted` parts and these limits."""
        generalizes = [value is not None for value in self.new_location_thresholds.by_class]
        radius = self.near_limit * fitted.exemplars.radius
        ratio = self.near_limit * fitted.exemplars.ratio
        exemplars = replace(fitted.exemplars, radius=radius, ratio=ratio)
        limits = self.fault_limits, self.thresholds
        return Evidence(classes, exemplars, fitted.detectors, *limits, generalizes)


class HeldOutOutputs:
    """Each sample's uncalibrated outputs, from the split that held it out.

    Each rank fills in its own samples, and then calls `allreduce`. `logit_shape` is one sample's.
    """

    def __init__(self, context: FittingContext, logit_shape: tuple[int, ...]) -> None:
        self.context, sample_count = context, len(context.dataset.samples)
        self.logits = np.zeros((sample_count, *logit_shape), np.float32)
        self.distances, self.exemplar_novelties = np.zeros((2, sample_count))
        self.fault_scores = np.zeros((sample_count, len(FAULTS)))

    def record_evidence(self, index: int, fitted: FittedEvidence, row: NDArray, label: int) -> None:
        """Store a sample's fault scores, and its novelty among the exemplars of `label`.

        `row` holds the features of the sample at `index`.
        """
        self.exemplar_novelties[index] = fitted.exemplars.compute_novelty(row, label)
        self.fault_scores[index] = fitted.detectors.compute_scores(row)

    def allreduce(self) -> None:
        """Give every rank the outputs of all samples."""
        arrays = self.logits, self.distances, self.exemplar_novelties, self.fault_scores
        self.context.cluster.allreduce_sum(*arrays)

    def fit_calibration(
        self, is_used: NDArray, held_out: HeldOutLogits, criterion: Criterion, fallback: float
    ) -> Calibration:
        """Return the calibration for the `is_used` samples, whose logits are in `held_out`.

        A class that meets `criterion` at no threshold gets the threshold `fallback`.
        """
        samples, folds = self.context.dataset.samples, self.context.folds
        is_featureless = np.isin(samples.classes, self.context.featureless_classes)[samples.labels]
        has_no_fault = is_featureless | ~samples.has_image_fault
        novelty_limit = fit_novelty_limit(self.distances[is_used], len(set(folds.groups[is_used])))
        is_clean = is_used & has_no_fault
        fault_limits = fit_fault_limits(
            self.fault_scores[is_clean], samples.labels[is_clean], len(samples.classes)
        )
        has_no_fault &= (self.fault_scores <= np.array(fault_limits)[samples.labels]).all(axis=1)
        is_usable = has_no_fault & (self.distances <= novelty_limit) & folds.is_scored
        temperature, new_location = fit_confidence(
            held_out, folds.groups, is_usable, self.context.target_precision, criterion
        )
        thresholds = new_location.fill_unsupported(fallback)
        return Calibration(temperature, novelty_limit, fault_limits, thresholds, new_location)


def fit_novelty_limit(distances: NDArray, group_count: int) -> float:
    """Return the distance from the nearest class mean up to which a frame is in distribution.

    It is a quantile of the held-out `distances`. With few groups, the quantile is lowered by about
    one group, since the farthest group is no evidence of what is in distribution.
    """
    fraction = min(IN_DISTRIBUTION_FRACTION, group_count / (group_count + 1))
    return max(float(np.quantile(distances, fraction)), 1e-3)


def fit_near_limit(novelties: NDArray, is_wrong: NDArray, target_precision: float) -> float:
    """Return the largest limit on the exemplar novelty, up to 1, that meets `target_precision`.

    `novelties` and `is_wrong` have an entry for each held-out prediction.
    """
    limits = np.linspace(MIN_NEAR_LIMIT, 1, 21).round(2)
    is_near = novelties <= limits[:, None]
    is_precise = (is_near & is_wrong).sum(axis=1) <= (1 - target_precision) * is_near.sum(axis=1)
    return float(limits[is_precise].max(initial=MIN_NEAR_LIMIT))


def fit_fault_limits(scores: NDArray, labels: NDArray, class_count: int) -> list[list[float]]:
    """Return the fault limits as (class, fault), from clean samples' scores as (sample, fault)."""
    limits = np.full((class_count, len(FALSE_ALARM_RATES)), MIN_FAULT_LIMIT)
    for label in np.unique(labels):
        class_limits = np.quantile(scores[labels == label], 1 - CLASS_FALSE_ALARM_RATE, axis=0)
        limits[label] = np.maximum(limits[label], class_limits)
    if len(scores):
        pooled_limits = np.quantile(scores, 1 - np.array(FALSE_ALARM_RATES), axis=0).diagonal()
        limits = np.maximum(limits, pooled_limits)
    return limits.round(3).tolist()  # so that they do not depend on the number of ranks
