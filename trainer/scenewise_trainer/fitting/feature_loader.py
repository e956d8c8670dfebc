"""Compute features from cached descriptors, for several cross-validation splits in one pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.features.plan import FeaturePlan
from scenewise_trainer.datasets.folds import SPLIT_COUNT, Folds, get_splits_trained_on
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.fitting.blocks import FittedBlocks, get_fitted_parameters
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.recipe import Recipe

_BATCH_ROW_COUNT = 512  # enough for matrix products to reach their full speed


class FeatureBatch(NamedTuple):
    """The features of some rows of one fold. A row is a sample, or an augmented variant of one.

    Blocks with fitted parameters give different features in each split. The features of the other
    blocks are shared between the splits, and are computed only once.
    """

    fold: int
    sample_indices: NDArray[np.int64]
    variant_indices: NDArray[np.int64]  # 0 for the original sample
    split_features: dict[int, NDArray[np.float32]]  # by split index, each (row, feature)
    shared_features: NDArray[np.float32]  # (row, feature)
    feature_order: NDArray[np.int64]  # permutes (split, shared) features into the model's order

    def assemble_features(self, split_index: int, stride: int = 1) -> NDArray[np.float32]:
        """Return every `stride`-th feature of a split in the model's order, as (row, feature)."""
        features = np.hstack([self.split_features[split_index], self.shared_features])
        return features.take(self.feature_order[::stride], axis=1)


class FeatureTable(NamedTuple):
    """The gathered training rows of one split."""

    sample_indices: NDArray[np.int64]  # of each row
    features: NDArray[np.float32]  # (row, feature)


class FeatureLoader:
    """Computes the features of this rank's share of `dataset`, under each split's fitted blocks.

    Without `folds`, no sample is in a fold, so that every split trains on all of them.
    """

    def __init__(
        self,
        dataset: DescriptorDataset,
        blocks_by_split: list[FittedBlocks],
        cluster: Cluster,
        folds: Folds | None = None,
    ) -> None:
        self.dataset, self.blocks_by_split, self.cluster = dataset, blocks_by_split, cluster
        self.sample_folds = folds.sample_folds if folds else np.full(len(dataset.samples), -1)
        parameters = [get_fitted_parameters(blocks) for blocks in blocks_by_split]
        self._plans = [FeaturePlan(dataset.extractor, values) for values in parameters]
        is_fitted = {name: values is not None for name, values in parameters[0].items()}
        self._fitted_names = [name for name in is_fitted if is_fitted[name]]
        self._shared_names = [name for name in is_fitted if not is_fitted[name]]
        self.block_sizes = [
            len(self._plans[0].compute_block(name, dataset.blank_descriptors)) for name in is_fitted
        ]
        self.is_split_feature = np.repeat(list(is_fitted.values()), self.block_sizes)
        self.feature_order = np.argsort(np.argsort(~self.is_split_feature, kind="stable"))

    def compute_weights(self, recipe: Recipe, split_index: int) -> tuple[NDArray, NDArray]:
        """Return each feature's weight in a split, and whether its classifier reads the feature."""
        sizes, blocks = self.block_sizes, self.blocks_by_split[split_index].values()
        weights = np.repeat([block.weight for block in recipe.blocks.enabled.values()], sizes)
        is_selected = np.full(len(weights), recipe.classifier.kind != "nearest-tau")
        for block, end, size in zip(blocks, np.cumsum(sizes), sizes, strict=True):
            block.adjust_features(weights[end - size : end], is_selected[end - size : end])
        return weights, is_selected

    def iter_batches(
        self,
        get_splits: Callable[[int], Sequence[int]] = get_splits_trained_on,
        include_augmented: bool = False,
        selection: NDArray | None = None,
    ) -> Iterator[FeatureBatch]:
        """Yield this rank's rows in batches, with features for the splits `get_splits(fold)`.

        `include_augmented` and `selection` choose the rows, as in `DescriptorDataset.iter_rows`.
        """
        pending_rows: dict[int, list[tuple[int, int, NDArray]]] = defaultdict(list)
        for sample, variant, descriptors in self.dataset.iter_rows(include_augmented, selection):
            fold = int(self.sample_folds[sample])
            parts = [
                self._plans[split_index].compute_block(name, descriptors)
                for split_index in get_splits(fold)
                for name in self._fitted_names
            ]
            parts += [self._plans[0].compute_block(n, descriptors) for n in self._shared_names]
            pending_rows[fold].append((sample, variant, np.concatenate(parts)))
            if len(pending_rows[fold]) == _BATCH_ROW_COUNT:
                yield self._build_batch(fold, get_splits(fold), pending_rows.pop(fold))
        for fold, rows in pending_rows.items():
            yield self._build_batch(fold, get_splits(fold), rows)

    def gather_training_rows(
        self, selection: NDArray | None = None, include_augmented: bool = False, stride: int = 1
    ) -> dict[int, FeatureTable]:
        """Return all ranks' training rows for each split that `cluster.map` gives to this rank.

        The rows have every `stride`-th feature. They are sorted by sample and then by variant, so
        their order does not depend on the number of ranks.
        """
        local_tables: dict[int, list[FeatureTable]] = defaultdict(list)
        for batch in self.iter_batches(get_splits_trained_on, include_augmented, selection):
            for split_index in batch.split_features:
                features = batch.assemble_features(split_index, stride)
                local_tables[split_index].append(FeatureTable(batch.sample_indices, features))
        tables = {}
        for split_index in range(SPLIT_COUNT):
            owner_rank = self.cluster.get_owner_rank(split_index)
            if by_rank := self.cluster.gather_to(owner_rank, local_tables.pop(split_index, [])):
                sample_indices, features = map(np.concatenate, zip(*chain(*by_rank), strict=True))
                order = np.argsort(sample_indices, kind="stable")
                tables[split_index] = FeatureTable(sample_indices[order], features[order])
        return tables

    def _build_batch(self, fold: int, splits: Sequence[int], rows: list[tuple]) -> FeatureBatch:
        """Return a batch of `rows`, each a sample index, a variant index and its features."""
        samples, variants, features = map(np.array, zip(*rows, strict=True))
        split_ends = self.is_split_feature.sum() * np.arange(1, len(splits) + 1)
        *split_parts, shared = np.hsplit(features, split_ends)
        by_split = dict(zip(splits, split_parts, strict=True))
        return FeatureBatch(fold, samples, variants, by_split, shared, self.feature_order)
