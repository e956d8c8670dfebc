"""Prepare the recipe, the targets and the folds for training a grid model."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from scenewise.errors import ScenewiseError
from scenewise_trainer.datasets.folds import FOLD_COUNT, Folds, assign_folds
from scenewise_trainer.datasets.masks import NO_CLASS
from scenewise_trainer.extraction.aspect_ratio import FULL_FRAME_MAX_ASPECT
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.extraction.extractor import GROUND_TRUTH_KEY
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.recipe import Recipe

DEFAULT_GRID_SHAPE = (8, 12)  # rows and columns
MAX_CELLS_PER_SIDE = 48
SHRINKAGE = 0.05  # low, since there are far more cells than images


def adapt_recipe_to_grid(recipe: Recipe) -> Recipe:
    """Return `recipe` for the whole view, with a grid's defaults for the keys that it would tune.

    Raise ScenewiseError if the recipe cannot train a grid.
    """
    has_maps = recipe.blocks.causality or recipe.blocks.energies or recipe.blocks.networks
    is_linear = recipe.classifier.kind == "linear" and recipe.selector.kind != "information-gain"
    if not (is_linear and has_maps):
        raise ScenewiseError(
            "A grid needs the linear classifier, on the filter bank or a network. Use --method "
            "texture, hybrid or accurate, or a recipe that extends one."
        )
    if "max_aspect" not in recipe.tuned and recipe.max_aspect != FULL_FRAME_MAX_ASPECT:
        raise ScenewiseError(
            f"`max_aspect` is {recipe.max_aspect:g}, but a grid covers the whole view. "
            "Remove the key, and crop with --region."
        )
    augment = recipe.augment.drop_kinds(["mirror"]) if "augment.kinds" in recipe.tuned else None
    if augment and augment.copies:
        # Mirroring does not help a grid, and would confuse classes such as left and right lane.
        recipe = replace(recipe, augment=augment)
    if "classifier.shrinkage" in recipe.tuned:
        recipe = recipe.replace_value("classifier.shrinkage", SHRINKAGE)
    return replace(recipe, max_aspect=FULL_FRAME_MAX_ASPECT, tuned=())


def gather_cell_labels(dataset: DescriptorDataset, cluster: Cluster) -> NDArray[np.int16]:
    """Return each cell's class index or NO_CLASS, as (sample, row, column), on every rank."""
    grid_shape = dataset.blank_descriptors[GROUND_TRUTH_KEY].shape
    cell_labels = np.zeros((len(dataset.samples), *grid_shape), np.int16)
    for sample_index, _, descriptors in dataset.iter_rows():
        cell_labels[sample_index] = descriptors[GROUND_TRUTH_KEY]
    cluster.allreduce_sum(cell_labels)
    return cell_labels


def assign_frame_labels(cell_labels: NDArray, class_count: int) -> NDArray[np.int64]:
    """Return the class with the most cells in each frame, which τ and the novelty are fitted to.

    Every class needs a row of τ. So a class that dominates no frame gets the frame in which it has
    most cells, among those whose own class has another frame.
    """
    cell_counts = np.array(
        [np.bincount(cells[cells != NO_CLASS], minlength=class_count) for cells in cell_labels]
    )
    labels = cell_counts.argmax(axis=1)
    for label in sorted(set(range(class_count)) - set(labels)):
        is_reassignable = np.bincount(labels)[labels] > 1
        labels[np.where(is_reassignable, cell_counts[:, label], -1).argmax()] = label
    return labels


def make_grid_folds(groups: NDArray, seed: int) -> Folds:
    """Return folds that keep each of the samples' `groups` whole.

    With a single group, consecutive segments of it become the folds, and no sample is scored.
    """
    all_samples = np.ones(len(groups), bool)
    if len(set(groups)) > 1:
        sample_folds = assign_folds(np.zeros_like(groups), groups, seed)
        return Folds(sample_folds, groups, all_samples, all_samples)
    segments = np.arange(len(groups)) * FOLD_COUNT // len(groups)
    return Folds(segments, segments, all_samples, ~all_samples)
