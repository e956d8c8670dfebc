"""Fit each split's texture dictionary and lag order, on its training samples alone."""

import numpy as np
from numpy.typing import NDArray

from scenewise.features.blocks import Causality
from scenewise.features.causality import compute_covariance, compute_lagged_moments
from scenewise.features.dictionary import TextureDictionary
from scenewise_trainer.datasets.folds import FOLD_COUNT, SPLIT_COUNT, get_splits_trained_on
from scenewise_trainer.fitting.blocks import BlockTrainingData
from scenewise_trainer.fitting.granger_statistics import select_lag_order

_MIN_VARIANCE = 1e-4  # whitening must not amplify a direction in which nothing varies


def fit_dictionaries(block: Causality, data: BlockTrainingData) -> list[TextureDictionary]:
    """Return each split's dictionary, whose textures are learned or are the recipe's HSI ranges."""
    if block.is_learned:
        names = tuple(f"T{index + 1}" for index in range(block.textures))
        fold_products = _sum_cell_products(data)
        is_training_fold = np.arange(SPLIT_COUNT)[:, None] != np.arange(FOLD_COUNT)
        textures = [
            _compute_principal_textures(fold_products[fold_mask].sum(axis=0), block.textures)
            for fold_mask in is_training_fold
        ]
    else:
        names = tuple(block.ranges)
        textures = [np.array(list(block.ranges.values()), np.float32)] * SPLIT_COUNT
    lags = _select_lags(block, textures, data) if block.lag == "auto" else [block.lag] * SPLIT_COUNT
    return [TextureDictionary(names, *fitted) for fitted in zip(textures, lags, strict=True)]


def _compute_principal_textures(products: NDArray, count: int) -> NDArray[np.float32]:
    """Return `count` whitened principal components, each followed by its bias.

    `products` is the sum of v vᵀ over cells, where v is a cell's channels followed by 1.
    """
    moments = products / products[-1, -1]
    mean = moments[-1, :-1]
    variances, vectors = np.linalg.eigh(moments[:-1, :-1] - np.outer(mean, mean))
    components = (vectors / np.sqrt(np.maximum(variances, _MIN_VARIANCE))).T[::-1][:count]
    signs = np.sign(components @ np.arange(1, len(mean) + 1))  # those from `eigh` are arbitrary
    components *= signs[:, None]
    return np.column_stack([components, -components @ mean]).astype(np.float32, order="C")


def _sum_cell_products(data: BlockTrainingData) -> NDArray:
    """Return each fold's sum of v vᵀ over cells, where v is a cell's channels followed by 1."""
    channel_count, cell_count = len(data.blank_descriptor), data.blank_descriptor[0].size
    products = np.zeros((FOLD_COUNT, channel_count + 1, channel_count + 1))
    vectors = np.ones((channel_count + 1, cell_count))
    for sample_index, cells in data.iter_descriptors():
        vectors[:-1] = cells.reshape(channel_count, -1)
        products[data.folds.sample_folds[sample_index]] += vectors @ vectors.T
    data.cluster.allreduce_sum(products)
    return products


def _select_lags(block: Causality, textures: list[NDArray], data: BlockTrainingData) -> list[int]:
    """Return each split's lag order, given its `textures`.

    It is the best order for one average training frame, since inference regresses single frames.
    """
    max_lag, texture_count = block.get_max_lag(data.dataset.recipe.side), len(textures[0])
    scan_order = block.get_scan_orders(data.blank_descriptor)[0]
    size = texture_count * (max_lag + 1)
    covariance_sums = np.zeros((SPLIT_COUNT, size, size))
    for sample_index, cells in data.iter_descriptors():
        for split_index in get_splits_trained_on(data.folds.sample_folds[sample_index]):
            series = block.compute_series(cells, textures[split_index])[:, scan_order]
            moments = compute_lagged_moments(series, max_lag)
            covariance_sums[split_index] += compute_covariance(moments, block.variance_floor)
    data.cluster.allreduce_sum(covariance_sums)
    step_count = len(scan_order) - max_lag
    return [select_lag_order(total, texture_count, step_count) for total in covariance_sums]
