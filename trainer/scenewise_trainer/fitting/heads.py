"""Fit one split's classification head: feature selection, classifier and novelty statistics."""

import numpy as np
from numpy.typing import NDArray

from scenewise_export.heads.classification import FittedHead
from scenewise_export.heads.estimators import NearestTauClassifier
from scenewise_trainer.fitting.causality import FittedCausality
from scenewise_trainer.fitting.estimators import fit_estimator
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.information_gain import select_best_features
from scenewise_trainer.fitting.lda import compute_standardization, compute_variance_floor, solve_lda
from scenewise_trainer.fitting.training_sets import TrainingSet
from scenewise_trainer.recipe import Recipe

_VARIANCE_PRIOR_SAMPLE_COUNT = 20  # a class of this size takes half its variances from the others


def needs_rows(recipe: Recipe) -> bool:
    """Return whether `fit_head` needs the training rows, and not only their statistics."""
    fits_from_statistics = recipe.classifier.kind in ("linear", "nearest-tau")
    return recipe.selector.kind == "information-gain" or not fits_from_statistics


def fit_head(
    recipe: Recipe, data: TrainingSet, loader: FeatureLoader, split_index: int, seed: int
) -> FittedHead:
    """Return the uncalibrated head of one split, whose training set is `data`."""
    weights, is_selected = loader.compute_weights(recipe, split_index)
    columns = np.flatnonzero(is_selected)
    if recipe.selector.kind == "information-gain":
        assert data.features is not None and data.labels is not None
        best = select_best_features(data.features[:, columns], data.labels, recipe.selector.keep)
        columns = columns[best]

    offset, scale = compute_standardization(data.means, data.variances.mean(axis=0), weights, None)
    offset, scale = offset[columns], scale[columns]

    if recipe.classifier.kind == "nearest-tau":
        causality = loader.blocks_by_split[split_index]["causality"]  # the recipe's only block
        assert isinstance(causality, FittedCausality)
        offset, scale = np.zeros_like(offset), np.ones_like(scale)
        estimator = NearestTauClassifier(causality.tau[:, columns], causality.masks[:, columns])
    elif recipe.classifier.kind == "linear":
        means, covariance = data.means[:, columns], data.covariance[np.ix_(columns, columns)]
        shrinkage = recipe.classifier.shrinkage
        estimator = solve_lda(means, covariance, offset, scale, shrinkage).to_estimator()
    else:
        assert data.features is not None and data.labels is not None
        rows = (data.features[:, columns] - offset) * scale
        estimator = fit_estimator(recipe.classifier, rows, data.labels, seed)

    precisions = compute_novelty_precisions(data, weights)
    return FittedHead(columns, offset, scale, estimator, data.means, precisions)


def compute_novelty_precisions(data: TrainingSet, feature_weights: NDArray) -> NDArray:
    """Return the factors of the squared differences in the novelty distance, as (class, feature).

    Each is the feature's share of the squared weights, divided by its variance in that class.
    """
    pooled_variances = data.variances.mean(axis=0)
    variances = shrink_class_variances(data.variances, data.sample_counts, pooled_variances)
    floor = compute_variance_floor(pooled_variances + data.means.var(axis=0))
    return feature_weights**2 / (feature_weights**2).sum() / (variances + floor)


def shrink_class_variances(variances: NDArray, sample_counts: NDArray, pooled: NDArray) -> NDArray:
    """Return `variances` (class, feature) shrunk towards `pooled`, most for small classes."""
    class_shares = (sample_counts / (sample_counts + _VARIANCE_PRIOR_SAMPLE_COUNT))[:, None]
    return class_shares * variances + (1 - class_shares) * pooled
