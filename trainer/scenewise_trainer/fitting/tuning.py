"""Hyperparameter tuning: the shrinkage, the augmentation kinds and the blocks' weights.

Each split tunes on its own training folds, so its held-out fold cannot influence the choice. The
recipe's value stays unless the data shows that another is better.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from scenewise_trainer.datasets.folds import SPLIT_COUNT
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.inner_cross_validation import InnerCrossValidator
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.recipe import Recipe

MAX_FEATURE_COUNT = 512
SAMPLE_COUNT, MIN_SAMPLES_PER_CLASS = 1600, 5  # whichever gives more samples
SHRINKAGES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7)
WEIGHT_FACTORS = (0.5, 2)
# Penalties are in units of loss, of which 0.01 is about one percentage point of accuracy.
CHANGE_PENALTY = 0.0005
DROPPED_KIND_PENALTY = 0.002  # for the lost robustness, which clean held-out images cannot measure
# Divided by the number of groups, since the standard error over a few groups is itself uncertain.
SMALL_SAMPLE_PENALTY = 0.25
_HEADING_KINDS = ("crop", "roll")  # `any_heading` needs them, even if they do not lower the loss


@time_stage("Tuning hyperparameters")
def tune_recipes(loader: FeatureLoader, sample_groups: NDArray) -> list[Recipe]:
    """Return, for each split, the dataset's recipe with the best values for its `tuned` keys."""
    recipe, samples = loader.dataset.recipe, loader.dataset.samples
    if not set(recipe.tuned) - {"max_aspect"}:
        return [recipe] * SPLIT_COUNT
    stride = math.ceil(sum(loader.block_sizes) / MAX_FEATURE_COUNT)
    selection = samples.select_balanced_subset(SAMPLE_COUNT, MIN_SAMPLES_PER_CLASS)
    tables = loader.gather_training_rows(selection, include_augmented=True, stride=stride)
    variant_kinds = [None, *recipe.augment.kind_sequence]

    def tune_split(split_index: int) -> Recipe:
        row_samples, rows = tables.pop(split_index)
        sample_indices = row_samples[:: len(variant_kinds)]
        rows = rows.reshape(len(sample_indices), len(variant_kinds), -1)
        labels, sample_folds = samples.labels[sample_indices], loader.sample_folds[sample_indices]
        validator = InnerCrossValidator(rows, variant_kinds, stride, labels, sample_folds)

        def compute_losses(candidate: Recipe) -> NDArray:
            weights, _ = loader.compute_weights(candidate, split_index)
            shrinkage, kinds = candidate.classifier.shrinkage, candidate.augment.kinds
            return validator.compute_losses(shrinkage, weights[::stride], kinds)

        groups = sample_groups[sample_indices][validator.is_scored]
        if len(set(groups)) < 2:
            return recipe
        return _CoordinateSearch(recipe, compute_losses, groups).find_best_recipe()

    return loader.cluster.map(tune_split, range(SPLIT_COUNT))


class _CoordinateSearch:
    """Optimizes one hyperparameter after another, starting from `recipe`.

    `compute_losses` returns a held-out loss for each sample, and `groups` has their groups.
    """

    def __init__(
        self, recipe: Recipe, compute_losses: Callable[[Recipe], NDArray], groups: NDArray
    ) -> None:
        self._best, self._compute_losses = recipe, compute_losses
        self._groups = np.unique(groups, return_inverse=True)[1]
        self._cached_losses: dict[str, NDArray] = {}

    def find_best_recipe(self) -> Recipe:
        """Run the search, and return the recipe that it ends on."""
        self._tune_key("classifier.shrinkage", SHRINKAGES)
        if "augment.kinds" in self._best.tuned:
            self._drop_harmful_kinds()
        for name, block in self._best.blocks.enabled.items():
            weights = [block.weight * factor for factor in WEIGHT_FACTORS]
            self._tune_key(f"blocks.{name}.weight", weights)
        return self._best

    def _tune_key(self, key: str, values: Iterable[float]) -> None:
        """Try `values` for a dotted `key`, unless the recipe pins it."""
        if key in self._best.tuned:
            self._accept_best(self._best.replace_value(key, value) for value in values)

    def _drop_harmful_kinds(self) -> None:
        """Try dropping the most harmful augmentation kind, then the two most harmful, and so on.

        Kinds are dropped together because several insignificant harms can add up.
        """
        initial_recipe, augment = self._best, self._best.augment

        def drop_kinds(kinds: Collection[str]) -> Recipe:
            return replace(initial_recipe, augment=augment.drop_kinds(kinds))

        required = _HEADING_KINDS if augment.any_heading else ()
        kinds = [kind for kind in dict.fromkeys(augment.kind_sequence) if kind not in required]
        kinds.sort(key=lambda kind: -self._compute_gains(drop_kinds([kind])).mean())
        for count in range(len(kinds)):
            self._accept_best([drop_kinds(kinds[: count + 1])])
        dropped_kinds = [kind for kind in kinds if kind not in self._best.augment.kinds]
        for kind in dropped_kinds[::-1]:  # restore any that was only ranked among harmful ones
            restored_recipe = drop_kinds(set(dropped_kinds) - {kind})
            if self._compute_gains(restored_recipe).mean() > -DROPPED_KIND_PENALTY:
                self._best = restored_recipe
                dropped_kinds.remove(kind)

    def _accept_best(self, candidates: Iterable[Recipe]) -> None:
        self._best = max([self._best, *candidates], key=self._compute_penalized_gain)

    def _compute_penalized_gain(self, candidate: Recipe) -> float:
        """Return the mean gain, minus its standard error over groups and the penalties.

        A candidate that drops an augmentation kind must exceed twice the standard error.
        """
        if candidate == self._best:
            return 0
        gains = self._compute_gains(candidate)
        margin = np.linalg.norm(np.bincount(self._groups, gains - gains.mean())) / len(gains)
        dropped_kinds = {*self._best.augment.kind_sequence} - {*candidate.augment.kind_sequence}
        if dropped_kinds:
            margin = 2 * margin + SMALL_SAMPLE_PENALTY / (self._groups.max() + 1)
        return gains.mean() - margin - CHANGE_PENALTY - DROPPED_KIND_PENALTY * len(dropped_kinds)

    def _compute_gains(self, candidate: Recipe) -> NDArray:
        """Return how much lower each sample's loss is than under the best recipe so far."""
        return self._get_losses(self._best) - self._get_losses(candidate)

    def _get_losses(self, recipe: Recipe) -> NDArray:
        key = repr(recipe)  # a recipe contains dictionaries, so it is not hashable
        if key not in self._cached_losses:
            self._cached_losses[key] = self._compute_losses(recipe)
        return self._cached_losses[key]
