"""Cross-validation within one split's training folds, fast enough to compare many settings.

It fits LDA to an evenly spaced subset of the features, from statistics that are summed once for
each fold and augmentation kind. That ranks the settings much as the full classifier would.
"""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from scenewise_trainer.fitting.lda import fit_lda
from scenewise_trainer.fitting.sufficient_statistics import SufficientStatistics
from scenewise_trainer.fitting.temperature import fit_temperature

_MAX_COMPETING_CLASSES = 7  # the others have negligible probability, and would only cost time


class InnerCrossValidator:
    """Scores hyperparameters by leaving out each of the samples' folds in turn.

    `rows` has shape (sample, variant, feature), and holds every `stride`-th feature of the model.
    `kinds` has each variant's augmentation kind, with None for the first, the original.
    `labels` and `folds` are indexed by sample.
    """

    def __init__(
        self,
        rows: NDArray,
        kinds: Sequence[str | None],
        stride: int,
        labels: NDArray,
        folds: NDArray,
    ) -> None:
        self._kinds, self._stride = list(dict.fromkeys(kinds)), stride
        rows = rows - rows[:, 0].mean(axis=0)  # centered, so that float32 is precise enough
        self._original_rows, self._sample_folds = rows[:, 0].copy(), folds
        classes, self._labels = np.unique(labels, return_inverse=True)
        self._class_count = len(classes)
        by_fold = {fold: self._sum_by_kind(rows, kinds, folds == fold) for fold in np.unique(folds)}
        totals = [sum(arrays) for arrays in zip(*by_fold.values(), strict=True)]
        self._training_statistics = {
            fold: SufficientStatistics(*map(np.subtract, totals, statistics))
            for fold, statistics in by_fold.items()
        }
        # A sample can be scored if the other folds contain its class and at least one more.
        self.is_scored = np.zeros(len(labels), bool)
        for fold, statistics in self._training_statistics.items():
            if (has_class := statistics.weights[0] > 0).sum() > 1:
                self.is_scored |= (folds == fold) & has_class[self._labels]

    def compute_losses(
        self, shrinkage: float, feature_weights: NDArray, kinds: Collection[str]
    ) -> NDArray:
        """Return the held-out loss, from 0 to 1, of each sample that `is_scored` marks.

        The classifiers train on the original samples and on the augmentations in `kinds`.
        """
        is_kind_used = [kind is None or kind in kinds for kind in self._kinds]
        # A subset of the features needs less shrinkage than the full set.
        shrinkage /= self._stride * (1 - shrinkage) + shrinkage
        logits = np.full((len(self._labels), self._class_count), -np.inf)
        for fold in np.unique(self._sample_folds[self.is_scored]):
            moments = self._training_statistics[fold].compute_moments(is_kind_used)
            priors = (moments.weights > 0).astype(np.float32)
            coefficients, intercepts = fit_lda(moments, priors, shrinkage, feature_weights)
            is_held_out = self._sample_folds == fold
            logits[is_held_out] = self._original_rows[is_held_out] @ coefficients.T + intercepts
        return _compute_brier_losses(logits[self.is_scored], self._labels[self.is_scored])

    def _sum_by_kind(
        self, rows: NDArray, variant_kinds: Sequence[str | None], is_in_fold: NDArray
    ) -> SufficientStatistics:
        """Return one fold's statistics, with a part for each kind and balanced class weights."""
        shape = len(self._kinds), self._class_count, rows.shape[2]
        statistics = SufficientStatistics.create(shape, variances=False, dtype=np.float32)
        labels = self._labels[is_in_fold]
        weights = (1 / np.bincount(self._labels)[labels]).astype(np.float32)
        for variant, kind in enumerate(variant_kinds):
            statistics.add(self._kinds.index(kind), rows[is_in_fold, variant], labels, weights)
        return statistics


def _compute_brier_losses(logits: NDArray, labels: NDArray) -> NDArray:
    """Return half of each row's Brier score after temperature scaling. Overwrites `logits`."""
    true_entries = np.arange(len(labels)), labels
    true_logits, logits[true_entries] = logits[true_entries], -np.inf
    competing_logits = np.sort(logits, axis=1)[:, 1:][:, -_MAX_COMPETING_CLASSES:]
    top_logits = np.column_stack([true_logits, competing_logits])  # the true class is now 0
    scores = softmax(top_logits / fit_temperature(top_logits, np.zeros_like(labels)), axis=1)
    return (1 - 2 * scores[:, 0] + (scores**2).sum(axis=1)) / 2
