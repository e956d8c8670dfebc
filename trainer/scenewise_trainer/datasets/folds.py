"""Stratified group k-fold cross-validation: groups stay whole, and classes are spread evenly."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scenewise_trainer.datasets.samples import SampleTable

FOLD_COUNT = 5
SPLIT_COUNT = FOLD_COUNT + 1  # split i holds out fold i, so the last split trains on all samples


@dataclass(frozen=True)
class Folds:
    """The assignment of samples to folds. Every array has shape (sample_count,).

    A calibration sample is held out by a split that trains on its class. It is also scored if that
    split trains on no sample of its group.
    """

    sample_folds: NDArray[np.int64]
    groups: NDArray[np.int64]  # each group counts as one independent observation
    is_calibration_sample: NDArray[np.bool_]
    is_scored: NDArray[np.bool_]

    def get_training_mask(self, split_index: int) -> NDArray[np.bool_]:
        """Return a boolean mask of the samples on which split `split_index` trains."""
        return self.sample_folds != split_index


def get_splits_trained_on(fold: int) -> list[int]:
    """Return the indices of the splits whose training data includes `fold`."""
    return [split_index for split_index in range(SPLIT_COUNT) if split_index != fold]


def make_folds(samples: SampleTable, original_groups: NDArray, seed: int) -> Folds:
    """Return the folds of `samples`. `original_groups` are the IDs before near-duplicates merge.

    A class that lies in a single group cannot be scored. If fewer than two classes can be, as with
    a single flight, no sample is scored. Each class is then cut into consecutive runs of samples,
    which serve as its folds and groups.
    """
    labels, groups = samples.labels, samples.groups
    class_members = [np.flatnonzero(labels == index) for index in range(len(samples.classes))]
    # Only merged groups are reassigned, so that a few near-duplicates do not change every score.
    is_unmerged = np.bincount(original_groups)[original_groups] == np.bincount(groups)[groups]
    fixed_folds = np.where(is_unmerged, assign_folds(labels, original_groups, seed), -1)
    folds = assign_folds(labels, groups, seed, fixed_folds)
    is_class_scored = np.array([len(set(folds[members])) > 1 for members in class_members])
    if is_class_scored.sum() >= 2:
        return Folds(folds, groups, is_class_scored[labels], is_class_scored[labels])
    for members in class_members:
        folds[members] = np.arange(len(members)) * FOLD_COUNT // len(members)
    all_samples = np.ones(len(labels), bool)
    return Folds(folds, labels * FOLD_COUNT + folds, all_samples, ~all_samples)


def assign_folds(
    labels: NDArray, groups: NDArray, seed: int, fixed_folds: NDArray | int = -1
) -> NDArray[np.int64]:
    """Return the fold of each sample, shape (sample_count,).

    Groups are assigned greedily, largest first, each to the fold that has the smallest fraction of
    the group's classes. `seed` orders groups of equal size. `fixed_folds` holds the fold of each
    sample that already has one, and −1 for the others.
    """
    _, groups = np.unique(groups, return_inverse=True)
    counts = np.zeros((groups.max() + 1, labels.max() + 1))  # (group, class)
    np.add.at(counts, (groups, labels), 1)
    fractions = counts / np.maximum(counts.sum(axis=0), 1)  # of each class's samples
    group_folds = np.empty(len(counts), np.int64)
    group_folds[groups] = fixed_folds
    loads = np.array([fractions[group_folds == fold].sum(axis=0) for fold in range(FOLD_COUNT)])
    unassigned = np.random.default_rng(seed).permutation(np.flatnonzero(group_folds < 0))
    for group in unassigned[np.argsort(-counts.sum(axis=1)[unassigned], kind="stable")]:
        group_folds[group] = np.argmin(loads @ (fractions[group] / fractions[group].sum() + 1e-9))
        loads[group_folds[group]] += fractions[group]
    return group_folds[groups]
