"""Fit the six splits. Five hold out one fold each; the last uses all the data, and is the model."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from scenewise_export.heads.classification import FittedHead
from scenewise_trainer.datasets.folds import SPLIT_COUNT
from scenewise_trainer.fitting.blocks import FittedBlocks, fit_blocks, get_fitted_parameters
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.evidence import LABEL_RADIUS, FittedEvidence, fit_evidence
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.heads import fit_head, needs_rows
from scenewise_trainer.fitting.training_sets import TrainingSetBuilder
from scenewise_trainer.fitting.tuning import tune_recipes
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.recipe import Recipe

HeadT = TypeVar("HeadT")


@dataclass(frozen=True)
class FittedSplit(Generic[HeadT]):
    """Everything that one cross-validation split fitted on its training folds."""

    recipe: Recipe  # with this split's tuned values
    blocks: FittedBlocks
    classes: NDArray[np.int64]  # the indices of the classes in its training folds
    head: HeadT
    evidence: FittedEvidence

    @property
    def fitted_parameters(self) -> dict[str, Any]:
        """Each block's fitted parameters, by block name."""
        return get_fitted_parameters(self.blocks)


LabelSplit = FittedSplit[FittedHead]


def fit_splits(context: FittingContext) -> list[LabelSplit]:
    """Return every split of a model that gives one label for the whole image."""
    recipe, labels = context.dataset.recipe, context.dataset.samples.labels
    blocks = fit_blocks(context)
    loader = FeatureLoader(context.dataset, blocks, context.cluster, context.folds)
    recipes = tune_recipes(loader, context.folds.groups)
    is_variant_used = find_used_variants(recipe, recipes)
    is_linear = recipe.classifier.kind == "linear"
    builder = TrainingSetBuilder(loader, is_variant_used, with_covariance=is_linear)
    evidence = fit_evidence(loader, recipes, labels, LABEL_RADIUS)

    def fit_split(index: int) -> tuple[NDArray, FittedHead]:
        """Return the split's classes and head. Every rank has its other parts already."""
        data = builder.build(index)
        if tables:
            sample_indices, features = tables[index]
            is_used = np.resize(is_variant_used[index], len(sample_indices))
            row_labels = np.searchsorted(data.classes, labels[sample_indices[is_used]])
            data = replace(data, features=features[is_used], labels=row_labels)
        return data.classes, fit_head(recipes[index], data, loader, index, context.seed)

    with time_stage("Fitting classifiers"):
        tables = loader.gather_training_rows(include_augmented=True) if needs_rows(recipe) else {}
        classes, heads = zip(*context.cluster.map(fit_split, range(SPLIT_COUNT)), strict=True)
    return list(map(FittedSplit, recipes, blocks, classes, heads, evidence))


def find_used_variants(extraction_recipe: Recipe, split_recipes: list[Recipe]) -> NDArray[np.bool_]:
    """Return whether each split trains on each extracted variant, as (split, variant).

    Variant 0 is the original sample. Tuning may have dropped the kinds of the others.
    """
    kinds = extraction_recipe.augment.kind_sequence
    return np.array([[True, *np.isin(kinds, recipe.augment.kinds)] for recipe in split_recipes])
