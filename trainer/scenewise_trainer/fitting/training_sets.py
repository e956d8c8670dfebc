"""The statistics of every split's training data, from one pass over the features."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from scenewise_trainer.datasets.folds import FOLD_COUNT, SPLIT_COUNT
from scenewise_trainer.fitting.feature_loader import FeatureBatch, FeatureLoader
from scenewise_trainer.fitting.sufficient_statistics import SufficientStatistics
from scenewise_trainer.mpi.stage_timer import time_stage


@dataclass(frozen=True)
class TrainingSet:
    """One split's training data, with its augmented samples. Absent classes are left out."""

    classes: NDArray[np.int64]  # indices among the dataset's classes
    sample_counts: NDArray  # (class,), not counting augmented samples
    means: NDArray  # (class, feature)
    variances: NDArray  # (class, feature)
    covariance: NDArray  # as in `ClassMoments`, with equal weight for each class
    features: NDArray[np.float32] | None = None  # (row, feature), if statistics do not suffice
    labels: NDArray[np.int64] | None = None  # of those rows, as indices into `classes`


class TrainingSetBuilder:
    """Sums the features of all splits. Every rank must construct it.

    `is_variant_used` has shape (split, variant), and marks the variants that each split trains on.
    Features that the splits share are summed only once if possible: in one part for each fold, for
    the variants that all splits use, and in one more part for each split, for its other variants.
    """

    @time_stage("Accumulating statistics")
    def __init__(
        self, loader: FeatureLoader, is_variant_used: NDArray, with_covariance: bool
    ) -> None:
        self._loader, self._is_variant_used = loader, is_variant_used
        self._labels, self._with_covariance = loader.dataset.samples.labels, with_covariance
        # Every class has the same total weight, so that a large class cannot dominate a small one.
        self._sample_weights = 1 / np.bincount(self._labels)[self._labels]
        class_count = len(loader.dataset.samples.classes)
        split_size, shared_size = loader.is_split_feature.sum(), (~loader.is_split_feature).sum()
        part_count = FOLD_COUNT + SPLIT_COUNT * (is_variant_used != is_variant_used[0]).any()
        create = partial(SufficientStatistics.create, variances=True, covariance=with_covariance)
        self._split_statistics = create((SPLIT_COUNT, class_count, split_size))
        self._shared_statistics = create((part_count, class_count, shared_size))
        self._cross_products = np.zeros((SPLIT_COUNT, split_size * with_covariance, shared_size))
        for batch in loader.iter_batches(include_augmented=True):
            self._add_batch(batch)
        self._split_statistics.allreduce(loader.cluster)
        self._shared_statistics.allreduce(loader.cluster)
        loader.cluster.allreduce_sum(*self._cross_products)

    def build(self, split_index: int) -> TrainingSet:
        """Return a split's training set without its rows, with features in the model's order."""
        is_training = self._loader.sample_folds != split_index
        classes, sample_counts = np.unique(self._labels[is_training], return_counts=True)
        is_this_split = np.arange(SPLIT_COUNT) == split_index
        is_part_used = np.append(~is_this_split[:FOLD_COUNT], is_this_split)
        part_count, order = len(self._shared_statistics.weights), self._loader.feature_order
        split = self._split_statistics.compute_moments(is_this_split)
        shared = self._shared_statistics.compute_moments(is_part_used[:part_count])
        means = np.hstack([split.means, shared.means])[np.ix_(classes, order)]
        variances = np.hstack([split.variances, shared.variances])[np.ix_(classes, order)]
        if not self._with_covariance:
            return TrainingSet(classes, sample_counts, means, variances, np.empty((0, 0)))
        cross = self._cross_products[split_index] - split.means.T * split.weights @ shared.means
        cross /= split.weights.sum()
        # `order` keeps the sequence within each diagonal block, so its lower triangle stays lower.
        covariance = np.block([[split.covariance, cross], [cross.T, shared.covariance]])
        covariance = covariance.take(order, axis=0)  # two statements, to hold one copy fewer
        return TrainingSet(classes, sample_counts, means, variances, covariance.take(order, axis=1))

    def _add_batch(self, batch: FeatureBatch) -> None:
        """Add the rows of `batch` to the statistics of each split that trains on them."""
        labels = self._labels[batch.sample_indices]
        weights = self._sample_weights[batch.sample_indices]
        is_used = self._is_variant_used[:, batch.variant_indices]  # (split, row)
        is_used_by_all = is_used.all(axis=0)

        def add_rows(sums: SufficientStatistics, part: int, rows: NDArray, mask: NDArray) -> None:
            sums.add(part, rows[mask], labels[mask], weights[mask])

        shared_features = batch.shared_features.astype(np.float64)
        add_rows(self._shared_statistics, batch.fold, shared_features, is_used_by_all)
        for index, features in batch.split_features.items():
            is_extra = is_used[index] & ~is_used_by_all
            add_rows(self._shared_statistics, FOLD_COUNT + index, shared_features, is_extra)
            add_rows(self._split_statistics, index, features, is_used[index])
            if self._cross_products.size:
                weighted_features = features * (weights * is_used[index])[:, None]
                self._cross_products[index] += weighted_features.T @ shared_features
